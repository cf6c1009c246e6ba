//! Names the result of a `setup` by all that it is given, so that it runs again only after a change.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use lazaret_image::Digest;
use serde_json::json;
use walkdir::{DirEntry, WalkDir};

use crate::config::{AgentConfig, Config, Setup};
use crate::refusal::{Refusal, Result};

/// This is a stored format: a change to it makes every setup run again.
pub(super) fn name(
    config: &Config,
    agent: &AgentConfig,
    setup: &Setup,
    base: Digest,
) -> Result<String> {
    let folder = setup.files.as_ref().or(agent.files.as_ref()).map(|path| config.resolve(path));
    let files = folder.map(|folder| files(config, &folder)).transpose()?;
    let secrets: Vec<_> =
        setup.secrets.iter().map(|(name, bound)| (name, bound.secret())).collect();
    let mut recipe =
        json!([1, base, setup.command, agent.env, setup.env, setup.egress, secrets, files]);
    // What a VM is measured with must not have been made where a host could change it.
    if agent.tier == lazaret_runtime::Tier::Confidential {
        recipe = json!([recipe, "confidential", config.confidential().map(|tee| tee.simulated)]);
    }
    Ok(format!("setup {}", Digest::of(recipe.to_string().as_bytes())))
}

/// A digest of each entry that the sandbox's copy of `folder` has.
fn files(config: &Config, folder: &Path) -> Result<Vec<Digest>> {
    let folder = folder.canonicalize().map_err(|error| Refusal::file(folder, error))?;
    let hidden = config.hidden().into_iter().chain([config.state_folder()]);
    let hidden: Vec<_> = hidden.flat_map(|path| path.canonicalize()).collect();
    let is_shown = |entry: &DirEntry| {
        let name = entry.file_name().as_encoded_bytes();
        let left_out = matches!(name, b".git" | b".env") || name.starts_with(b".env.");
        entry.depth() == 0 || !(left_out || hidden.iter().any(|path| path == entry.path()))
    };
    let describe = |entry: walkdir::Result<DirEntry>| {
        let entry = entry?;
        let (path, found) = (entry.path(), entry.metadata()?);
        let (kind, content) = if found.is_file() {
            let kind = if found.mode() & 0o111 == 0 { "file" } else { "program" };
            (kind, Digest::of_reader(File::open(path)?)?)
        } else if found.is_symlink() {
            ("link", Digest::of(path.read_link()?.as_os_str().as_encoded_bytes()))
        } else {
            ("other", Digest::of(&[]))
        };
        let name = path.strip_prefix(&folder).unwrap_or(path).as_os_str().as_encoded_bytes();
        Ok(Digest::of(&[format!("{kind} {content} ").as_bytes(), name].concat()))
    };
    let entries = WalkDir::new(&folder).sort_by_file_name().into_iter().filter_entry(is_shown);
    let digests: std::io::Result<_> = entries.map(describe).collect();
    digests.map_err(|error| Refusal::file(&folder, error))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_name_does_not_follow_the_order_of_the_file() {
        let table = r#"
            env = { B = "2", A = "1" }
            setup = { command = ["make"], env = { D = "4", C = "3" }, egress = ["GET https://h/*"] }
        "#;
        let (agent, base): (AgentConfig, _) = (toml::from_str(table).unwrap(), Digest::of(b""));
        let stored = format!(
            r#"[1,"{base}",["make"],{{"A":"1","B":"2"}},{{"C":"3","D":"4"}},["GET https://h/*"],[],null]"#
        );
        let named = name(&Config::default(), &agent, agent.setup.as_ref().unwrap(), base);
        assert_eq!(named.unwrap(), format!("setup {}", Digest::of(stored.as_bytes())));
    }
}

//! `policies`: the Cedar files that refine the rules.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use lazaret_policy::{Caller, Deed, PolicyFile, Rulebook, Ruling};
use lazaret_provenance::Hash;
use lazaret_runtime::Tier;
use schemars::JsonSchema;
use serde::Deserialize;

use super::{AgentConfig, Config, Source};
use crate::refusal::{Kind, Refusal, Result};
use crate::text;

#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(transparent)]
pub(crate) struct PolicyFiles {
    written: Vec<PathBuf>,
    #[serde(skip)]
    rulebook: Arc<Rulebook>,
    /// Each one's name and text.
    #[serde(skip)]
    files: Arc<Vec<[String; 2]>>,
    #[serde(skip)]
    digest: Option<Hash>,
    #[serde(skip)]
    edition: Option<Hash>,
    #[serde(skip)]
    named: Arc<Vec<[String; 2]>>,
}

impl AgentConfig {
    /// What policies see of it.
    pub(crate) fn facts(&self) -> lazaret_policy::Agent<'_> {
        let tier = match self.tier {
            _ if self.url.is_some() => "remote",
            Tier::Gvisor => "gvisor",
            Tier::Microvm => "microvm",
            Tier::Confidential => "confidential",
            _ => "process",
        };
        let profile = self.profile.as_deref();
        lazaret_policy::Agent { name: &self.name, tags: &self.tags, profile, tier }
    }
}

impl Config {
    pub(super) fn load_policies(&mut self) -> Result<()> {
        // Taken first, so that an edit in between is found later and not lost.
        self.policies.named = self.read_named_files().into();
        self.policies.edition = Some(self.edition_with(self.named_files()));
        let files = self.policy_files()?;
        if files.is_empty() {
            return Ok(());
        }
        // As a failed export leaves it, and it would forbid nothing.
        if let Some(empty) = files.iter().find(|file| file.text.trim().is_empty()) {
            let message =
                format!("{} is empty; if that is meant, write a comment in it", empty.name);
            return Err(self.source.mistake(&["policies"], message));
        }
        let names = self.all_sandboxed().map(|agent| &agent.name).chain(&self.submissions.expected);
        let agents: Vec<_> = names.map(String::as_str).collect();
        self.policies.rulebook = Rulebook::load(&files, &agents)
            .map(Arc::new)
            .map_err(|mistake| Kind::Usage.refuse("invalid_policy", mistake))?;
        self.policies.digest = Some(digest(parts(&files)));
        self.policies.files = Arc::new(files.into_iter().map(|it| [it.name, it.text]).collect());
        Ok(())
    }

    fn policy_files(&self) -> Result<Vec<PolicyFile>> {
        let read = || {
            let (mut files, mut seen) = (Vec::new(), Vec::new());
            for written in &self.policies.written {
                for (name, path) in cedar_files(written, &self.resolve(written))? {
                    if !seen.contains(&path) {
                        let text = text::read(&path)?.replace("\r\n", "\n").replace('\r', "\n");
                        files.push(PolicyFile { name: name.display().to_string(), text });
                        seen.push(path);
                    }
                }
            }
            Ok(files)
        };
        read().map_err(|refusal: Refusal| self.source.mistake(&["policies"], refusal))
    }

    pub(super) fn cedar_files(&self) -> &[[String; 2]] {
        &self.policies.files
    }

    pub(crate) fn rulebook(&self) -> &Rulebook {
        &self.policies.rulebook
    }

    /// What the profile and the policies say to an action that the short rules allow.
    pub(crate) fn rule_on(&self, agent: &AgentConfig, caller: &Caller, deed: &Deed<'_>) -> Ruling {
        self.beyond_profile(agent, deed.effect)
            .unwrap_or_else(|| self.rulebook().rule_on(&agent.facts(), caller, deed))
    }

    pub(crate) fn policies_may_ask(&self) -> bool {
        self.rulebook().may_ask()
    }

    /// Of the policy files' names and text. `None` if there are none.
    pub(crate) fn policy_digest(&self) -> Option<Hash> {
        self.policies.digest
    }

    /// Stands for the file's text, and that of its policies and manifests, as they were loaded.
    pub(crate) fn edition(&self) -> Option<Hash> {
        self.policies.edition
    }

    /// The same as they are now. `None` if the file itself cannot be read.
    pub(crate) fn edition_on_disk(&self) -> Option<Hash> {
        let source = Source::read(self.source.path()).ok()?;
        if source.text() == self.source.text() {
            return Some(self.read_edition());
        }
        // The edit may name other files, and the mending of one of those must be noticed.
        let edited: Self = source.parse().unwrap_or_default();
        Some(Self { source, ..edited }.read_edition())
    }

    /// The name and text of each manifest and policy, as they were loaded.
    pub(crate) fn named_files(&self) -> &[[String; 2]] {
        &self.policies.named
    }

    fn read_named_files(&self) -> Vec<[String; 2]> {
        let manifests = self.all_sandboxed().filter_map(|agent| agent.manifest.as_ref());
        let read = |path: &PathBuf| {
            [path.display().to_string(), text::read(&self.resolve(path)).unwrap_or_default()]
        };
        let policies = self.policy_files().unwrap_or_default().into_iter();
        manifests.map(read).chain(policies.map(|file| [file.name, file.text])).collect()
    }

    fn edition_with(&self, named: &[[String; 2]]) -> Hash {
        digest([self.source.text()].into_iter().chain(named.iter().flatten().map(String::as_str)))
    }

    fn read_edition(&self) -> Hash {
        self.edition_with(&self.read_named_files())
    }
}

fn parts(files: &[PolicyFile]) -> impl Iterator<Item = &str> {
    files.iter().flat_map(|file| [file.name.as_str(), &file.text])
}

fn digest<'a>(parts: impl Iterator<Item = &'a str>) -> Hash {
    let hashes: Vec<_> = parts.map(|part| Hash::of(&[part.as_bytes()]).0).collect();
    Hash::of(&[hashes.as_flattened()])
}

/// The file itself, or the `.cedar` files in and under a folder; each with the name to show.
fn cedar_files(written: &Path, path: &Path) -> Result<Vec<(PathBuf, PathBuf)>> {
    if !path.is_dir() {
        return Ok(vec![(written.into(), path.into())]);
    }
    // Editors' drafts start with a dot, and so do the second copies in a Kubernetes volume.
    let shown = |entry: &walkdir::DirEntry| !is_hidden(entry.path());
    let walk = walkdir::WalkDir::new(path).min_depth(1).sort_by_file_name();
    let mut files = Vec::new();
    for entry in walk.follow_links(true).into_iter().filter_entry(shown) {
        let file = match entry {
            Ok(entry) => entry.into_path(),
            Err(error) if error.path().is_some_and(is_hidden) => continue,
            Err(error) => return Err(Refusal::file(path, error)),
        };
        if file.extension().is_some_and(|end| end.eq_ignore_ascii_case("cedar")) && !file.is_dir() {
            files.push((written.join(file.strip_prefix(path).unwrap_or(&file)), file));
        }
    }
    match files.is_empty() {
        true => Err(Refusal::file(path, "the folder has no .cedar file")),
        false => Ok(files),
    }
}

fn is_hidden(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
}

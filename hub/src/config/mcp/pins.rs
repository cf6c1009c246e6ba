//! The lock file beside the configuration, which holds each tool as the operator has accepted it.

use std::collections::BTreeMap;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use lazaret_identity::json;
use lazaret_provenance::Hash;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::refusal::{Refusal, Result};
use crate::text;

const VERSION: u32 = 1;
pub(crate) const LONGEST_TOOL_NAME: usize = 128;

/// One server's tools, by name.
pub(crate) type Tools = BTreeMap<String, Definition>;

/// All that a server says about one tool.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Definition {
    #[schemars(with = "String")]
    pub(crate) digest: Hash,
    pub(crate) definition: Value,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct LockFile {
    version: u32,
    pub(crate) servers: BTreeMap<String, Tools>,
}

impl Definition {
    /// With its name, or else why no agent could be offered it.
    pub(crate) fn of(definition: Value) -> Result<(String, Self), String> {
        let name = definition.get("name").and_then(Value::as_str).unwrap_or_default().to_owned();
        if !(1..=LONGEST_TOOL_NAME).contains(&name.len())
            || !name.chars().all(super::is_tool_character)
        {
            let rule = "a tool's name has up to 128 letters, digits, `_`, `-` and `.`";
            return Err(format!("{}: {rule}", text::quote(&name)));
        }
        // Not JCS, which would round a large number in a schema and so hide a change to it.
        let mut sorted = definition.clone();
        sorted.sort_all_objects();
        let read = Self { digest: Hash::of(&[sorted.to_string().as_bytes()]), definition };
        read.typed().map_err(|error| format!("`{name}`: {error}"))?;
        Ok((name, read))
    }

    pub(crate) fn typed(&self) -> serde_json::Result<rmcp::model::Tool> {
        serde_json::from_str(&self.definition.to_string())
    }

    pub(crate) fn description(&self) -> &str {
        self.definition.get("description").and_then(Value::as_str).unwrap_or_default()
    }
}

impl LockFile {
    pub(crate) fn beside(config: &Path) -> PathBuf {
        config.with_extension("mcp.lock")
    }

    /// A file that does not exist pins nothing.
    pub(crate) fn read(path: &Path) -> Result<Self> {
        if matches!(path.try_exists(), Ok(false)) {
            return Ok(Self { version: VERSION, servers: BTreeMap::new() });
        }
        Self::parse(&text::read(path)?).map_err(|cause| {
            Refusal::file(
                path,
                format!("{cause}; restore it, or delete it and run `lazaret mcp pin`"),
            )
        })
    }

    fn parse(text: &str) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let Versioned { version } =
            json::parse(text.as_bytes()).map_err(|error| error.to_string())?;
        if version != VERSION {
            return Err(format!("it is of version {version}, and this hub reads {VERSION}"));
        }
        let file: Self = json::parse(text.as_bytes()).map_err(|error| error.to_string())?;
        for (server, tools) in &file.servers {
            for (tool, pinned) in tools {
                let (name, actual) = Definition::of(pinned.definition.clone())?;
                if (&name, actual.digest) != (tool, pinned.digest) {
                    let tool = text::quote(&format!("{server}.{tool}"));
                    return Err(format!("the definition of {tool} does not match its digest"));
                }
            }
        }
        Ok(file)
    }

    /// Replaces the file in one step, and only with one that the hub can read again.
    pub(crate) fn write(&self, path: &Path) -> Result<()> {
        let text = serde_json::to_string_pretty(self).map_err(Refusal::internal)? + "\n";
        Self::parse(&text).map_err(|cause| Refusal::file(path, cause))?;
        let replace = || {
            let mut draft = tempfile::NamedTempFile::new_in(path.with_file_name("."))?;
            draft.write_all(text.as_bytes())?;
            draft.as_file().set_permissions(std::fs::Permissions::from_mode(0o644))?;
            draft.as_file().sync_all()?;
            draft.persist(path).map(drop).map_err(|failed| failed.error)
        };
        replace().map_err(|error: std::io::Error| Refusal::file(path, error))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn digest(text: &str) -> Hash {
        Definition::of(serde_json::from_str(text).unwrap()).unwrap().1.digest
    }

    #[test]
    fn a_digest_covers_every_member_but_not_their_order() {
        let plain = digest(r#"{"name":"a","inputSchema":{"b":1,"maximum":9007199254740992}}"#);
        assert_eq!(
            plain,
            digest(r#"{"inputSchema":{"maximum":9007199254740992,"b":1},"name":"a"}"#)
        );
        for changed in [
            r#"{"name":"a","inputSchema":{"b":1,"maximum":9007199254740993}}"#,
            r#"{"name":"a","inputSchema":{"b":1,"maximum":9007199254740992},"unheardOf":1}"#,
        ] {
            assert_ne!(plain, digest(changed));
        }
    }
}

//! What a partner asks for. Its keys are those of an agent's table that say what the code needs,
//! and none of those that say how far it is trusted.

use std::collections::BTreeMap;
use std::path::Path;

use lazaret_broker::Rule;
use lazaret_image::Reference;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use url::Url;

use crate::config::{Config, Source};
use crate::refusal::{Kind, Refusal, Result};
use crate::text;

/// What a remote agent's `credential` is called among the secrets.
pub(super) const CREDENTIAL: &str = "credential";
const LONGEST_DESCRIPTION: usize = 2000;
/// Keys of an agent's table that somebody may well copy into a manifest.
const OPERATORS: &[&str] = &[
    "tier",
    "limits",
    "profile",
    "mounts",
    "public",
    "allow_private",
    "attestation",
    "must_attest",
    "tags",
    "budget",
    "task_budget",
    "concurrency",
    "pool",
    "prestart",
    "retries",
    "snapshot",
    "gpus",
    "driver",
    "setup",
    "endpoint",
    "files",
];

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct Manifest {
    pub(crate) name: String,
    description: String,
    version: Option<String>,
    protocol: Option<Protocol>,
    command: Option<Vec<String>>,
    args: Option<Vec<String>>,
    pub(crate) image: Option<String>,
    pub(crate) url: Option<Url>,
    signer: Option<String>,
    sandbox_per: Option<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    env: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) egress: Vec<Rule>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) secrets: BTreeMap<String, Wanted>,
    pub(super) credential: Option<Wanted>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) tools: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) models: Vec<String>,
    /// AgentBound's.
    pub(super) permissions: Option<Vec<String>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(rename = "SubmittedProtocol")]
enum Protocol {
    Command,
    A2a,
}

/// Where a secret is to be sent.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Wanted {
    /// Only a suggestion: the operator says which secret it is.
    pub(super) secret: Option<String>,
    hosts: Option<Vec<String>>,
    header: Option<String>,
    query: Option<String>,
    prefix: Option<String>,
}

pub(super) fn invalid(message: impl std::fmt::Display) -> Refusal {
    Kind::Usage.refuse("invalid_manifest", message)
}

impl Manifest {
    /// Reads TOML or JSON.
    pub(crate) fn read(path: &Path) -> Result<Self> {
        let source = Source::read(path)?;
        let (text, shown) = (source.text(), path.display());
        let from_json = |error| invalid(format!("{shown}: {error}"));
        let keys: Vec<String> = match text.trim_start().starts_with('{') {
            true => lazaret_identity::json::parse::<serde_json::Map<_, _>>(text.as_bytes())
                .map(|members| members.keys().cloned().collect())
                .map_err(from_json)?,
            false => source.table(&[]).keys().cloned().collect(),
        };
        if let Some(key) = keys.iter().find(|key| OPERATORS.contains(&key.as_str())) {
            let message = format!("`{key}` is not a partner's to set; leave it out");
            return Err(invalid(source.mistake(&[key], message)));
        }
        match text.trim_start().starts_with('{') {
            true => lazaret_identity::json::parse(text.as_bytes()).map_err(from_json),
            false => source.parse().map_err(invalid),
        }
    }

    /// Refuses what no hub could run. It says nothing of this one's configuration.
    pub(crate) fn check(&self, has_files: bool) -> Result<()> {
        let program = self.command.iter().flatten().next();
        let mut hosts = self.secrets.values().flat_map(|wanted| wanted.hosts.iter().flatten());
        let rules = [
            (self.name.is_empty(), "add a `name`"),
            (
                self.description.len() > LONGEST_DESCRIPTION,
                "a `description` has 2000 bytes at most",
            ),
            (self.url.is_some() && has_files, "a remote agent has no files; leave out `url`"),
            (
                self.url.is_none() && self.image.is_none() && !has_files,
                "it has no code: submit files, an `image` or a `url`",
            ),
            (
                program.is_some_and(|program| program.starts_with('~')),
                "`command` cannot start in the hub's home folder; your files are at /agent",
            ),
            (hosts.any(|host| !host.is_ascii()), "write a secret's `hosts` in ASCII, as xn--…"),
        ];
        if let Some((_, message)) = rules.into_iter().find(|(broken, _)| *broken) {
            return Err(invalid(message));
        }
        self.reference()?;
        let mut bound = self.clone();
        for (_, wanted) in bound.wanted_mut() {
            wanted.secret.get_or_insert_with(|| "unbound".into());
        }
        Config::check_alone(&self.name, bound.table()?, self.permissions.as_deref())
    }

    /// Its image, which is never a path or a tag.
    pub(super) fn reference(&self) -> Result<Option<Reference>> {
        let Some(written) = &self.image else { return Ok(None) };
        let pinned = written.parse::<Reference>().ok().filter(|reference| !reference.is_tag());
        pinned.map(Some).ok_or_else(|| {
            let written = text::quote(written);
            invalid(format!("the image {written} must be NAME@sha256:…, in a registry"))
        })
    }

    /// Each secret that it asks for, by its variable.
    pub(super) fn wanted_mut(&mut self) -> impl Iterator<Item = (&str, &mut Wanted)> {
        let sent = self.credential.iter_mut().map(|wanted| (CREDENTIAL, wanted));
        self.secrets.iter_mut().map(|(variable, wanted)| (variable.as_str(), wanted)).chain(sent)
    }

    /// What the operator can withhold.
    pub(super) fn grantable(&self) -> Vec<String> {
        let named = self.tools.iter().chain(&self.models).chain(self.secrets.keys()).cloned();
        let sent = self.credential.iter().map(|_| CREDENTIAL.to_owned());
        self.egress.iter().map(Rule::to_string).chain(named).chain(sent).collect()
    }

    /// As an agent's table.
    pub(super) fn table(&self) -> Result<toml::Table> {
        let mut table = toml::Table::try_from(self).map_err(Refusal::internal)?;
        table.retain(|key, _| !["name", "permissions"].contains(&key));
        Ok(table)
    }
}

//! `[log]` and `[retention]`, and what the log keeps of the configuration itself.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::time::Duration;

use lazaret_provenance::{VerifierKey, WitnessKey};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};
use url::Url;

use super::{Config, Span};
use crate::refusal::Result;
use crate::store::Blob;

/// What decides admission and actions. Commands, variables and hooks may hold secrets, and are left out.
const RULES: [&str; 6] = ["attestation", "budgets", "labels", "models", "profiles", "submissions"];
const RULES_OF_AGENTS: [&str; 15] = [
    "attestation",
    "budget",
    "calls",
    "commands",
    "egress",
    "limits",
    "models",
    "must_attest",
    "peer",
    "profile",
    "public",
    "secrets",
    "task_budget",
    "tier",
    "tools",
];

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct LogConfig {
    /// Anyone may read its checkpoints, tiles and proofs.
    pub(crate) public: bool,
    pub(crate) witnesses: BTreeMap<String, WitnessConfig>,
    pub(crate) witness_every: Span,
    /// The keys of the logs that this hub cosigns.
    #[schemars(with = "Vec<String>")]
    witness_for: Vec<Parsed<VerifierKey>>,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct WitnessConfig {
    pub(crate) url: Url,
    #[schemars(with = "String")]
    pub(crate) key: Parsed<WitnessKey>,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct Retention {
    /// `None` keeps them until they are erased.
    pub(crate) payloads: Option<Span>,
    pub(crate) recordings: Span,
}

#[derive(Debug, Clone)]
pub(crate) struct Parsed<T>(pub(crate) T);

impl<'de, T: FromStr<Err = lazaret_provenance::Error>> Deserialize<'de> for Parsed<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map(Self).map_err(serde::de::Error::custom)
    }
}

impl Default for LogConfig {
    fn default() -> Self {
        let (witnesses, witness_for) = Default::default();
        Self { public: true, witnesses, witness_every: Span(Duration::from_secs(10)), witness_for }
    }
}

impl Default for Retention {
    fn default() -> Self {
        Self { payloads: None, recordings: Span(Duration::from_hours(7 * 24)) }
    }
}

impl LogConfig {
    pub(crate) fn witnessed_logs(&self) -> Vec<VerifierKey> {
        self.witness_for.iter().map(|key| key.0.clone()).collect()
    }
}

impl Config {
    pub(super) fn check_provenance(&self) -> Result<()> {
        for (name, WitnessConfig { url, .. }) in &self.log.witnesses {
            let mistake =
                |why: String| self.source.mistake(&["log", "witnesses", name, "url"], why);
            if !super::is_plain(url) {
                return Err(mistake(super::PLAIN_URL.into()));
            }
            self.written_client()?.check(url).map_err(|error| mistake(error.to_string()))?;
        }
        let spans = [
            (["log", "witness_every"], Some(self.log.witness_every)),
            (["retention", "payloads"], self.retention.payloads),
            (["retention", "recordings"], Some(self.retention.recordings)),
        ];
        let is_short = |span: &Option<Span>| span.is_some_and(|span| span.0.as_secs() == 0);
        match spans.iter().find(|(_, span)| is_short(span)) {
            Some((keys, _)) => Err(self.source.mistake(keys, "it must be 1s or more")),
            None => Ok(()),
        }
    }

    /// The text of the rules and policies. Its digest is their version.
    pub(crate) fn policy_text(&self) -> Blob {
        let make = || {
            let mut rules = self.source.table(&[]);
            for (_, tables) in
                rules.iter_mut().filter(|(name, _)| ["agents", "mcp"].contains(&&***name))
            {
                let tables = tables.as_table_mut().into_iter().flatten();
                for table in tables.filter_map(|(_, table)| table.as_table_mut()) {
                    table.retain(|key, _| RULES_OF_AGENTS.contains(&key));
                }
            }
            rules.retain(|key, _| RULES.contains(&key) || ["agents", "mcp"].contains(&key));
            let mut text = serde_json::json!({
                "v": 1,
                "rules": rules.to_string(),
                "cedar": self.cedar_files(),
                "cedar_digest": self.policy_digest(),
            });
            text.sort_all_objects();
            Blob::of(text.to_string())
        };
        self.policy_text.get_or_init(make).clone()
    }

    /// That of one attestation policy, as a file of its own.
    pub(crate) fn attestation_text(&self, name: &str) -> String {
        self.source.table(&["attestation", name]).to_string()
    }
}

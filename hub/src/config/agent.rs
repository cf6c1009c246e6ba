//! One `[agents.NAME]` table.

pub(super) mod interpreter;

use std::collections::BTreeMap;
use std::num::NonZeroU16;
use std::path::PathBuf;
use std::sync::Arc;

use lazaret_broker::SecretBinding;
use lazaret_runtime::Tier;
use schemars::JsonSchema;
use serde::Deserialize;
use url::Url;

use super::{Budget, Config, Egress, ImageSource, Limits, RemoteCredential, Setup, Signer};
use crate::refusal::Result;
use crate::submissions::Origin;
use crate::text;

#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct AgentConfig {
    /// The table's own name.
    #[serde(skip)]
    pub(crate) name: String,
    /// Set for an agent that a partner has submitted, and that the file does not name.
    #[serde(skip)]
    pub(crate) submitted: Option<Arc<Origin>>,
    pub(crate) description: String,
    pub(crate) version: Option<String>,
    pub(crate) tags: Vec<String>,
    pub(crate) attestation: Option<String>,
    pub(crate) public: bool,
    pub(crate) limits: Limits,
    /// Tasks that run at once. Others wait their turn.
    pub(crate) concurrency: Option<NonZeroU16>,
    deduplicate: Option<bool>,
    /// For all of its tasks together.
    pub(crate) budget: Budget,
    pub(crate) task_budget: Budget,
    /// How often a command is run again after it or the hub has crashed.
    pub(crate) retries: u8,
    receipts: Option<bool>,

    pub(crate) command: Vec<String>,
    pub(crate) image: Option<ImageSource>,
    /// In place of the image's own, after its entrypoint.
    pub(crate) args: Option<Vec<String>>,
    #[serde(deserialize_with = "Setup::read")]
    #[schemars(with = "Option<super::schema::WrittenSetup>")]
    pub(crate) setup: Option<Setup>,
    /// Whether microVMs are restored from one snapshot, and not each booted.
    pub(crate) snapshot: Option<bool>,
    pub(crate) protocol: Protocol,
    pub(crate) files: Option<PathBuf>,
    pub(crate) mounts: Vec<PathBuf>,
    pub(crate) env: BTreeMap<String, String>,
    pub(crate) tier: Tier,
    pub(crate) gpus: Option<u8>,
    pub(crate) driver: Option<super::gpus::Driver>,
    pub(crate) egress: Vec<Egress>,
    pub(crate) secrets: BTreeMap<String, SecretBinding>,
    pub(crate) tools: Vec<super::mcp::ToolRule>,
    /// The names of the `[models]` that it may call.
    pub(crate) models: Vec<String>,
    pub(super) calls: Vec<super::calls::CallRule>,
    /// Keep what its actions are answered, so that a task can be replayed.
    pub(crate) record: bool,
    pub(crate) profile: Option<String>,
    pub(crate) manifest: Option<PathBuf>,
    pub(crate) prestart: bool,
    /// Sandboxes kept ready.
    pub(crate) pool: Option<u16>,
    pub(crate) sandbox_per: Option<SandboxPer>,
    pub(crate) commands: interpreter::Commands,

    pub(crate) url: Option<Url>,
    pub(crate) endpoint: Option<Url>,
    pub(crate) signer: Option<Signer>,
    pub(crate) credential: Option<RemoteCredential>,
    pub(crate) peer: Option<super::PeerConfig>,
    /// The policy that the agent itself must satisfy. `attestation` is for its callers.
    pub(crate) must_attest: Option<String>,
    /// The only methods of an ANP agent that callers may use.
    pub(crate) methods: Vec<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Protocol {
    #[default]
    Command,
    A2a,
    Anp,
    Interpreter,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum SandboxPer {
    Task,
    Context,
    Caller,
}

/// A task's output is held in memory and stored in one row, which SQLite caps at a gigabyte.
const LARGEST_OUTPUT: u64 = 128 << 20;

/// Keys that would do nothing on another kind of agent, which is never passed over in silence.
const REMOTE_ONLY: &[&str] =
    &["endpoint", "signer", "credential", "methods", "must_attest", "peer"];
const SERVER_ONLY: &[&str] = &["limits.idle", "limits.age", "limits.sandboxes"];
const INTERPRETER_ONLY: &[&str] = &["commands", "limits.contexts"];
const SANDBOX_ONLY: &[&str] = &[
    "command",
    "image",
    "args",
    "setup",
    "snapshot",
    "files",
    "mounts",
    "env",
    "tier",
    "gpus",
    "driver",
    "egress",
    "secrets",
    "tools",
    "models",
    "calls",
    "record",
    "limits.calls",
    "profile",
    "manifest",
    "prestart",
    "retries",
    "pool",
    "sandbox_per",
    "limits.memory",
    "limits.processes",
    "limits.disk",
    "limits.cpus",
    "limits.io",
    "limits.suspend",
    "limits.saved",
];

impl AgentConfig {
    pub(crate) fn deduplicates(&self) -> bool {
        self.deduplicate.unwrap_or(true)
    }

    /// Whether its callers get them. The operator always does.
    pub(crate) fn gives_receipts(&self) -> bool {
        self.receipts.unwrap_or(true)
    }

    pub(crate) fn is_command(&self) -> bool {
        self.url.is_none() && self.protocol == Protocol::Command
    }

    /// Whether a task is a conversation with an agent that has tasks of its own.
    pub(crate) fn converses(&self) -> bool {
        self.url.is_some() || self.protocol == Protocol::A2a
    }

    pub(crate) fn is_anp(&self) -> bool {
        self.protocol == Protocol::Anp
    }

    /// What no single value can tell about itself.
    pub(super) fn check(&self, name: &str, config: &Config) -> Result<()> {
        let written = config.source.table(&["agents", name]);
        match self.mistake(name, config, &written) {
            Some((key, message)) => {
                let keys: Vec<_> = ["agents", name].into_iter().chain(key.split('.')).collect();
                Err(config.source.mistake(&keys, message))
            }
            None => Ok(()),
        }
    }

    fn mistake(
        &self,
        name: &str,
        config: &Config,
        written: &toml::Table,
    ) -> Option<(&'static str, String)> {
        let (kind, foreign) = match (&self.url, self.protocol) {
            (Some(_), Protocol::Anp) => {
                ("a remote agent over ANP", [SANDBOX_ONLY, SERVER_ONLY, &["must_attest", "peer"]])
            }
            (Some(_), Protocol::A2a) => {
                ("a remote agent over A2A", [SANDBOX_ONLY, SERVER_ONLY, &["methods"]])
            }
            (Some(_), Protocol::Command) => {
                ("a remote agent over A2A", [SANDBOX_ONLY, SERVER_ONLY, &["methods", "protocol"]])
            }
            (_, Protocol::Interpreter) => {
                let others =
                    &["url", "command", "args", "prestart", "retries", "record", "limits.input"];
                ("an interpreter", [REMOTE_ONLY, others, &[]])
            }
            (None, Protocol::Anp) => {
                let advice = "an ANP agent is remote: add the `url` of its Agent Description";
                return Some(("protocol", advice.into()));
            }
            (None, Protocol::A2a) => {
                ("an A2A server", [REMOTE_ONLY, &["prestart", "retries"], &[]])
            }
            (None, Protocol::Command) => {
                ("a command", [REMOTE_ONLY, SERVER_ONLY, &["limits.input"]])
            }
        };
        let is_written = |key: &&str| match key.split_once('.') {
            Some((table, key)) => written.get(table).is_some_and(|table| table.get(key).is_some()),
            None => written.contains_key(*key),
        };
        let of_interpreters = if self.is_interpreter() { &[] } else { INTERPRETER_ONLY };
        if let Some(key) = foreign.concat().iter().chain(of_interpreters).copied().find(is_written)
        {
            return Some((key, format!("`{key}` does not apply to {kind}")));
        }
        if let Some(variable) = self.secrets.keys().find(|name| self.env.contains_key(*name)) {
            return Some(("env", format!("`{variable}` is both in `env` and in `secrets`")));
        }
        if let Some(Setup { secrets, env, .. }) = &self.setup
            && let Some(variable) = secrets.keys().find(|name| env.contains_key(*name))
        {
            return Some(("setup.env", format!("`{variable}` is both in `env` and in `secrets`")));
        }
        let bound =
            self.secrets.values().flat_map(SecretBinding::secrets).map(|name| ("secrets", name));
        let in_setup = self.setup.iter().flat_map(|setup| setup.secrets.values());
        let bound = bound
            .chain(in_setup.flat_map(SecretBinding::secrets).map(|name| ("setup.secrets", name)));
        let sent =
            self.credential.iter().map(|credential| ("credential", credential.secret.as_str()));
        for (key, secret) in bound.chain(sent) {
            if let Err(refusal) = crate::secrets::check_name(secret) {
                return Some((key, refusal.message));
            }
        }
        for (key, name) in [("attestation", &self.attestation), ("must_attest", &self.must_attest)]
        {
            if let Some(Err(refusal)) = name.as_ref().map(|name| config.policy(name)) {
                return Some((key, refusal.message));
            }
        }
        let shared = self.sandbox_per.is_some_and(|per| per != SandboxPer::Task);
        let unfit = |url: &Option<Url>| url.as_ref().is_some_and(|url| !super::is_plain(url));
        let by_document =
            matches!(&self.signer, Some(Signer::Did(did)) if did.document_url().is_some());
        let rules = [
            (by_document && !self.is_anp(), "signer", "pin a key: a did:key, a did:jwk or a JWK".into()),
            (is_written(&"methods") && self.methods.is_empty(), "methods", "name at least one, or leave it out to allow all".into()),
            (!text::is_name(name), "", format!("`{name}` cannot name an agent: {}", text::NAME_RULE)),
            (self.description.trim().is_empty(), "description", "add a `description`: the agent's card needs one".into()),
            (self.url.is_none() && self.image.is_none() && self.command.is_empty() && !self.is_interpreter(), "command", "add a `command` or an `image`, or a `url` for a remote agent".into()),
            (is_written(&"command") && self.command.is_empty(), "command", "name a program, or leave it out to run the image's own".into()),
            (self.args.is_some() && !self.command.is_empty(), "args", "`args` follow an image's entrypoint, which `command` replaces; put them in `command`".into()),
            (self.image.is_none() && self.setup.is_some(), "setup", "`setup` changes an image; add an `image`".into()),
            (self.setup.as_ref().is_some_and(|setup| setup.command.is_empty()), "setup", "`setup` needs a command".into()),
            (self.image.is_some() && !self.mounts.is_empty(), "mounts", "an agent with an `image` sees nothing of the host; use `files` or `setup`".into()),
            (unfit(&self.url), "url", super::PLAIN_URL.into()),
            (unfit(&self.endpoint), "endpoint", super::PLAIN_URL.into()),
            (self.must_attest.is_some() && self.endpoint.is_some(), "endpoint", "an agent that must attest takes sealed calls at its `url`; leave this out".into()),
            (self.is_command() && shared, "sandbox_per", "a command gets a new sandbox for each task; only `protocol = \"a2a\"` can keep one".into()),
            (self.limits.resolve().output > LARGEST_OUTPUT, "limits.output", "it can be 128MiB at most".into()),
            (self.snapshot == Some(true) && self.tier == Tier::Confidential, "snapshot", "a confidential VM cannot be restored from a snapshot: the host cannot read its memory, and each must attest for itself".into()),
            (self.snapshot == Some(true) && self.gpus.is_some(), "snapshot", "a snapshot cannot hold a GPU's state".into()),
            (self.public && self.attestation.is_some(), "public", "a public agent cannot demand attestation, which needs a DID".into()),
        ];
        rules.into_iter().find(|(broken, ..)| *broken).map(|(_, key, message)| (key, message))
    }
}

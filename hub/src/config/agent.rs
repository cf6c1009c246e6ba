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
    /// What it does, for its card.
    pub(crate) description: String,
    /// Its version, for its card.
    pub(crate) version: Option<String>,
    /// Tags for its card and the directory, which policies see too.
    pub(crate) tags: Vec<String>,
    /// The policy under `[attestation]` that its callers must satisfy.
    pub(crate) attestation: Option<String>,
    /// Callers need no credential.
    pub(crate) public: bool,
    /// Bounds on its tasks and sandboxes.
    pub(crate) limits: Limits,
    /// Tasks that run at once. Others wait their turn.
    pub(crate) concurrency: Option<NonZeroU16>,
    /// Treat a repeated `messageId` as a retry. On by default.
    deduplicate: Option<bool>,
    /// For all of its tasks together.
    pub(crate) budget: Budget,
    /// For each task by itself.
    pub(crate) task_budget: Budget,
    /// How often a command is run again after it or the hub has crashed.
    pub(crate) retries: u8,
    /// Its callers get receipts. On by default.
    receipts: Option<bool>,

    /// The program and its arguments, as the sandbox sees them.
    pub(crate) command: Vec<String>,
    pub(crate) image: Option<ImageSource>,
    /// In place of the image's own, after its entrypoint.
    pub(crate) args: Option<Vec<String>>,
    /// A command that changes the image, once.
    #[serde(deserialize_with = "Setup::read")]
    #[schemars(with = "Option<super::schema::WrittenSetup>")]
    pub(crate) setup: Option<Setup>,
    /// Whether microVMs are restored from one snapshot, and not each booted.
    pub(crate) snapshot: Option<bool>,
    /// How the hub speaks to it. By default it is a command: text in, text out.
    pub(crate) protocol: Protocol,
    /// A folder, read-only at /agent.
    pub(crate) files: Option<PathBuf>,
    /// Host paths, read-only at the same place. Not with an `image`.
    pub(crate) mounts: Vec<PathBuf>,
    /// Variables for its environment.
    pub(crate) env: BTreeMap<String, String>,
    /// The sandbox's boundary. `microvm` and `confidential` need an `image`.
    pub(crate) tier: Tier,
    /// How many GPUs each of its virtual machines gets.
    pub(crate) gpus: Option<u8>,
    /// What loads the GPUs' driver.
    pub(crate) driver: Option<super::gpus::Driver>,
    /// What it may reach, such as `GET https://api.example.com/items/*`. All else is denied.
    pub(crate) egress: Vec<Egress>,
    /// Variables that hold a placeholder, which the broker swaps for a secret.
    pub(crate) secrets: BTreeMap<String, SecretBinding>,
    /// The tools of `[mcp]` servers that it may call.
    pub(crate) tools: Vec<super::mcp::ToolRule>,
    /// The names of the `[models]` that it may call.
    pub(crate) models: Vec<String>,
    /// The agents that it may call.
    pub(super) calls: Vec<super::calls::CallRule>,
    /// Keep what its actions are answered, so that a task can be replayed.
    pub(crate) record: bool,
    /// The table under `[profiles]` that sets its tier and limits.
    pub(crate) profile: Option<String>,
    /// A file in which its author declares what it needs.
    pub(crate) manifest: Option<PathBuf>,
    /// Start the command in the pool, where it waits on standard input.
    pub(crate) prestart: bool,
    /// Sandboxes kept ready.
    pub(crate) pool: Option<u16>,
    /// Which tasks share a sandbox. Callers never do.
    pub(crate) sandbox_per: Option<SandboxPer>,
    /// For an interpreter: the rules for what callers send it to run.
    pub(crate) commands: interpreter::Commands,

    /// The address of a remote agent, in place of `command`.
    pub(crate) url: Option<Url>,
    /// Where calls go, if the remote agent's card names another origin than `url`.
    pub(crate) endpoint: Option<Url>,
    /// Who must have signed the remote agent's card: a DID, or a public JWK.
    pub(crate) signer: Option<Signer>,
    /// A stored secret to send to the remote agent.
    pub(crate) credential: Option<RemoteCredential>,
    /// For an agent on another hub: the credential that it has issued to this one.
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

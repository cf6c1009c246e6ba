//! `[hooks.NAME]` and `[approvals]`: who else has a say.

use std::time::Duration;

use lazaret_policy::Effect;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use url::Url;

use super::remote::Header;
use super::{Config, RemoteCredential, Span, is_plain};
use crate::refusal::Result;
use crate::text;

pub(crate) const LONGEST_HOOK: Duration = Duration::from_mins(5);
const LONGEST_APPROVAL: Duration = Duration::from_hours(30 * 24);

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Hook {
    on: Vec<Moment>,
    /// Every agent, if it is left out.
    agents: Option<Vec<String>>,
    effects: Option<Vec<Effect>>,
    #[serde(default)]
    pub(crate) command: Vec<String>,
    pub(crate) url: Option<Url>,
    pub(crate) credential: Option<RemoteCredential>,
    timeout: Option<Span>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Moment {
    BeforeAction,
    AfterAction,
    TaskStart,
    TaskEnd,
    ConfigChange,
    Alert,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct Approvals {
    pub(crate) expires: Span,
    pub(crate) webhook: Option<Url>,
    pub(crate) credential: Option<RemoteCredential>,
    /// The headers that may differ when a request is sent again, beside the usual ones.
    pub(crate) volatile: Vec<Header>,
}

impl Default for Approvals {
    fn default() -> Self {
        let expires = Span(Duration::from_hours(1));
        Self { expires, webhook: None, credential: None, volatile: Vec::new() }
    }
}

impl Hook {
    pub(crate) fn timeout(&self) -> Duration {
        self.timeout.map_or(Duration::from_secs(5), |span| span.0)
    }

    pub(crate) fn watches(&self, agent: &str) -> bool {
        self.agents.as_ref().is_none_or(|agents| agents.iter().any(|name| name == agent))
    }

    pub(crate) fn applies(&self, moment: Moment, agent: Option<&str>, to: Option<Effect>) -> bool {
        self.on.contains(&moment)
            && agent.is_none_or(|agent| self.watches(agent))
            && self.effects.as_ref().zip(to).is_none_or(|(effects, to)| effects.contains(&to))
    }
}

impl Config {
    pub(super) fn check_hooks(&self) -> Result<()> {
        for (name, hook) in &self.hooks {
            let unknown = hook.agents.iter().flatten().find_map(|agent| self.knows(agent).err());
            let rules = [
                (
                    !text::is_name(name),
                    "",
                    format!("`{name}` cannot name a hook: {}", text::NAME_RULE),
                ),
                (hook.on.is_empty(), "on", "name at least one moment".into()),
                (
                    hook.command.is_empty() == hook.url.is_none(),
                    "",
                    "a hook has either a `command` or a `url`".into(),
                ),
                (
                    hook.url.as_ref().is_some_and(|url| !is_plain(url)),
                    "url",
                    super::PLAIN_URL.into(),
                ),
                (
                    hook.url.is_none() && hook.credential.is_some(),
                    "credential",
                    "only a `url` is sent a credential".into(),
                ),
                (
                    hook.timeout() > LONGEST_HOOK,
                    "timeout",
                    "it can be 5m at most; answer `ask` to wait for a person".into(),
                ),
                (
                    unknown.is_some(),
                    "agents",
                    unknown.map(|refusal| refusal.message).unwrap_or_default(),
                ),
            ];
            if let Some((_, key, message)) = rules.into_iter().find(|(broken, ..)| *broken) {
                return Err(self.source.mistake(&["hooks", name, key], message));
            }
            if let Some(Err(error)) = hook.url.as_ref().map(|url| self.check_written(url)) {
                return Err(self.source.mistake(&["hooks", name, "url"], error));
            }
        }
        if self.approvals.expires.0 > LONGEST_APPROVAL {
            return Err(self.source.mistake(&["approvals", "expires"], "it can be 30d at most"));
        }
        match self.approvals.webhook.as_ref().map(|url| self.check_written(url)) {
            Some(Err(error)) => Err(self.source.mistake(&["approvals", "webhook"], error)),
            _ => Ok(()),
        }
    }

    pub(super) fn check_written(&self, url: &Url) -> Result<(), String> {
        let client = self.written_client().map_err(|refusal| refusal.message)?;
        client.check(url).map_err(|error| error.to_string())
    }
}

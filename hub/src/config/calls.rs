//! An agent's `calls`, and the `peer` of one that is on another hub.

use std::path::PathBuf;

use lazaret_policy::Effect;
use schemars::JsonSchema;
use serde::Deserialize;

use super::{AgentConfig, Config, Money};
use crate::refusal::Result;

/// An agent's name alone, or a table with one.
#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "toml::Value")]
pub(crate) struct CallRule(pub(crate) Callee);

#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "CallTable")]
pub(crate) struct Callee {
    pub(crate) agent: String,
    pub(crate) effect: Option<Effect>,
    #[serde(default)]
    pub(crate) ask: bool,
    pub(crate) cost: Option<Money>,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct PeerConfig {
    /// The one that the other hub has issued to this hub's DID.
    pub(crate) credential: PathBuf,
    /// The other hub's agents that this one may call in turn, if not all that the credential names.
    pub(crate) scope: Option<Vec<String>>,
}

impl TryFrom<toml::Value> for CallRule {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        match value {
            toml::Value::String(agent) => Ok(Self(Callee { agent, ..Callee::default() })),
            table => table.try_into().map(Self).map_err(|error| error.message().to_owned()),
        }
    }
}

impl AgentConfig {
    pub(crate) fn callees(&self) -> impl Iterator<Item = &Callee> {
        self.calls.iter().map(|rule| &rule.0)
    }

    /// Its name on its own hub, if its `url` is that of an agent on one.
    pub(crate) fn name_on_peer(&self) -> Option<&str> {
        let path = self.url.as_ref()?.path().trim_end_matches('/');
        path.rsplit_once("/agents/").map(|(_, name)| name).filter(|name| crate::text::is_name(name))
    }
}

impl Config {
    pub(super) fn check_calls(&self) -> Result<()> {
        for (name, agent) in &self.agents {
            let mistake = |key, why: &str| Err(self.source.mistake(&["agents", name, key], why));
            for Callee { agent: callee, .. } in agent.callees() {
                if let Err(refusal) = self.knows(callee) {
                    return mistake("calls", &refusal.message);
                }
                if callee == name {
                    return mistake("calls", "an agent cannot call itself");
                }
                if self.agents.get(callee).is_some_and(|it| it.attestation.is_some()) {
                    let why = format!(
                        "`{callee}` demands attestation, and a caller's is never handed down"
                    );
                    return mistake("calls", &why);
                }
            }
            if agent.peer.is_some() && agent.name_on_peer().is_none() {
                return mistake("url", "with `peer`, it must end in /agents/NAME/");
            }
            if agent.peer.is_some() && (agent.credential.is_some() || agent.must_attest.is_some()) {
                return mistake("peer", "it takes the place of `credential` and `must_attest`");
            }
        }
        Ok(())
    }
}

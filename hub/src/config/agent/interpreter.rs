//! What is particular to `protocol = "interpreter"`.

use std::sync::LazyLock;

use lazaret_runtime::Tier;
use schemars::JsonSchema;
use serde::Deserialize;

use super::{AgentConfig, Protocol};
use crate::config::mcp::{Definition, Tools};
use crate::config::{Config, Money};
use crate::refusal::Result;

const DESCRIPTION: &str = "Runs Python, JavaScript, a shell script or a command in a sandbox. Files, \
    installed packages and Python variables last for as long as calls give the same context.";

/// An interpreter's tools, as another agent has them.
pub(crate) static INTERPRETER_TOOLS: LazyLock<Tools> = LazyLock::new(|| {
    let definitions = crate::agents::tools::interpreter_definitions();
    definitions.filter_map(|definition| Definition::of(definition).ok()).collect()
});

/// What the short rules say of each of an interpreter's commands.
#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct Commands {
    pub(crate) ask: bool,
    pub(crate) cost: Option<Money>,
}

impl AgentConfig {
    pub(crate) fn is_interpreter(&self) -> bool {
        self.protocol == Protocol::Interpreter
    }
}

impl Config {
    pub(crate) fn interpreter(&self, name: &str) -> Option<&AgentConfig> {
        self.agents.get(name).filter(|agent| agent.is_interpreter())
    }

    /// The interpreters that an agent's `tools` name.
    pub(crate) fn interpreters_of<'a>(
        &'a self,
        agent: &'a AgentConfig,
    ) -> impl Iterator<Item = &'a AgentConfig> {
        agent.tools.iter().filter_map(|rule| self.interpreter(rule.server()))
    }

    /// An agent's callers would otherwise reach an interpreter without the proof that it demands.
    pub(in crate::config) fn check_lent(&self, agent: &AgentConfig) -> Result<()> {
        for AgentConfig { name, attestation, .. } in self.interpreters_of(agent) {
            if let Some(policy) = attestation.as_ref().filter(|_| *attestation != agent.attestation)
            {
                let message = format!(
                    "the interpreter `{name}` serves only callers that satisfy `{policy}`, so this \
                     agent needs that `attestation` too"
                );
                return Err(self.mistake_in(agent, "tools", message));
            }
        }
        Ok(())
    }

    /// Comes after the profiles, whose lesser tier must not pass for one that was written.
    pub(in crate::config) fn settle_interpreters(&mut self) -> Result<()> {
        for (name, agent) in self.agents.iter_mut().filter(|(_, agent)| agent.is_interpreter()) {
            let written = self.source.table(&["agents", name]);
            if !written.contains_key("tier") && !agent.tier.is_vm() {
                agent.tier = Tier::Microvm;
            }
            if !written.contains_key("description") {
                agent.description = DESCRIPTION.into();
            }
        }
        for (name, agent) in self.agents.iter().filter(|(_, agent)| agent.is_interpreter()) {
            let (key, message) = if self.mcp.contains_key(name) {
                ("", "an MCP server has this name too, and `tools` could mean either")
            } else if self.interpreters_of(agent).next().is_some() {
                ("tools", "an interpreter cannot use an interpreter")
            } else if agent.tier.is_vm() && agent.image.is_none() && agent.url.is_none() {
                let message = "an interpreter runs in a VM, which needs an `image` such as \
                               \"python:3.13-slim\"; or write a lower `tier`, which shields the host \
                               less from its callers' code";
                ("protocol", message)
            } else {
                continue;
            };
            return Err(self.mistake_in(agent, key, message));
        }
        self.agents.values().try_for_each(|agent| self.check_lent(agent))
    }
}

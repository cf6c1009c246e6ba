//! `[profiles.NAME]`: the least tier, the most resources and the gravest effect for a class of risk.

use std::fmt::Display;

use lazaret_policy::{Effect, Ruling, Verdict};
use lazaret_runtime::Tier;
use schemars::JsonSchema;
use serde::Deserialize;

use super::{AgentConfig, Budget, Config, Limits};
use crate::refusal::{Refusal, Result};

/// The profile of whatever names none.
const DEFAULT: &str = "default";
const WEAKEST_FIRST: [Tier; 4] = [Tier::Process, Tier::Gvisor, Tier::Microvm, Tier::Confidential];

#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct Profile {
    tier: Tier,
    limits: Limits,
    effect: Option<Effect>,
    /// These two are for each agent that writes none.
    pub(super) budget: Budget,
    pub(super) task_budget: Budget,
}

fn strength(tier: Tier) -> Option<usize> {
    WEAKEST_FIRST.iter().position(|known| *known == tier)
}

impl Config {
    pub(super) fn apply_profiles(&mut self) -> Result<()> {
        let settled = self.all_sandboxed().map(|agent| self.under_profile(agent));
        let settled = settled.collect::<Result<Vec<_>>>()?;
        for (agent, settled) in self.all_sandboxed_mut().zip(settled) {
            if let Some((profile, tier, limits)) = settled {
                (agent.profile, agent.tier, agent.limits) = (Some(profile), tier, limits);
            }
        }
        for (name, agent) in &mut self.agents {
            let Some(profile) = agent.profile.as_ref().and_then(|it| self.profiles.get(it)) else {
                continue;
            };
            let written = self.source.table(&["agents", name]);
            if !written.contains_key("budget") {
                agent.budget = profile.budget.clone();
            }
            if !written.contains_key("task_budget") {
                agent.task_budget = profile.task_budget.clone();
            }
        }
        Ok(())
    }

    /// An agent's profile, with the tier and the limits that follow from both tables.
    fn under_profile(&self, agent: &AgentConfig) -> Result<Option<(String, Tier, Limits)>> {
        let default = self.profiles.contains_key(DEFAULT).then_some(DEFAULT);
        let Some(name) = agent.profile.as_deref().or(default).filter(|_| agent.url.is_none())
        else {
            return Ok(None);
        };
        let profile = super::find(&self.profiles, name, "unknown_profile", "profiles")
            .map_err(|refusal| self.mistake_in(agent, "profile", refusal))?;
        let is_written = self.source.table(&agent.table_keys()).contains_key("tier");
        let tier = if is_written { agent.tier } else { profile.tier };
        if strength(tier) < strength(profile.tier) {
            let message = format!("the profile `{name}` demands at least `{}`", profile.tier);
            return Err(self.mistake_in(agent, "tier", message));
        }
        let limits = agent.limits.under(&profile.limits).map_err(|key| {
            let most = self.source.table(&["profiles", name, "limits"]);
            let most = most.get(key).map(toml::Value::to_string).unwrap_or_default();
            let message = format!("the profile `{name}` allows `limits.{key}` up to {most}");
            self.mistake_in(agent, &format!("limits.{key}"), message)
        })?;
        let set = profile.limits.resolve();
        if !tier.is_vm() && (set.cpus.is_some() || set.io.is_some()) {
            let message = format!(
                "the profile `{name}` limits `cpus` or `io`, which the `{tier}` tier cannot hold; \
                 use tier = \"microvm\""
            );
            return Err(self.mistake_in(agent, "profile", message));
        }
        Ok(Some((name.into(), tier, limits)))
    }

    /// Gives a submitted agent all of a profile. A remote one has no tier, and takes the rest.
    pub(super) fn confine(&self, agent: &mut AgentConfig, name: &str) -> Result<()> {
        let profile = super::find(&self.profiles, name, "unknown_profile", "profiles")?;
        (agent.profile, agent.limits) = (Some(name.into()), profile.limits.clone());
        (agent.budget, agent.task_budget) = (profile.budget.clone(), profile.task_budget.clone());
        if let Some((_, tier, limits)) = self.under_profile(agent)? {
            (agent.tier, agent.limits) = (tier, limits);
        }
        let lacking = match &agent.url {
            None if agent.tier.is_vm() && agent.image.is_none() => "an `image` in its manifest",
            Some(_) if profile.tier == Tier::Confidential && agent.must_attest.is_none() => {
                "`--must-attest` for a remote agent"
            }
            _ => return Ok(()),
        };
        let message =
            format!("the profile `{name}` demands `{}`, which needs {lacking}", profile.tier);
        Err(self.mistake_in(agent, "profile", message))
    }

    /// A denial, if the effect is graver than the agent's profile allows.
    pub(super) fn beyond_profile(&self, agent: &AgentConfig, effect: Effect) -> Option<Ruling> {
        // A running task's agent can be older than this configuration, which binds it too.
        let versions = [Some(agent), self.sandboxed(&agent.name)].into_iter().flatten();
        versions.filter_map(|agent| agent.profile.as_ref()).find_map(|name| {
            let gravest = self.profiles.get(name)?.effect.filter(|gravest| effect > *gravest)?;
            Some(Ruling {
                verdict: Verdict::Deny,
                policies: vec![format!("profiles.{name}")],
                reason: format!(
                    "the profile `{name}` allows no effect graver than `{gravest}`, \
                     and this is `{effect}`"
                ),
            })
        })
    }

    /// A mistake at a dotted key in the table of an agent or an MCP server.
    pub(super) fn mistake_in(
        &self,
        agent: &AgentConfig,
        key: &str,
        message: impl Display,
    ) -> Refusal {
        let keys: Vec<_> = agent.table_keys().into_iter().chain(key.split('.')).collect();
        self.source.mistake(&keys, message)
    }
}

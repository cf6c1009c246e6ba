//! `[confidential]`: the hardware behind that tier, and what its evidence must show.

use std::collections::BTreeMap;
use std::path::PathBuf;

use lazaret_attestation::{Hex, Policy};
use lazaret_runtime::{Confidential, Platform, Reference, Tier};
use schemars::JsonSchema;
use serde::Deserialize;
use toml::{Table, Value};

use super::{AgentConfig, Config, Span};
use crate::refusal::Result;

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ConfidentialConfig {
    #[schemars(with = "String")]
    platform: Platform,
    #[serde(default)]
    simulated: bool,
    #[serde(default)]
    emulation: bool,
    qemu: Option<PathBuf>,
    firmware: Option<PathBuf>,
    vcpu: Option<String>,
    quoting: Option<PathBuf>,
    startup: Option<Span>,
    /// By agent, since it follows from the shape of each one's machine.
    #[serde(default)]
    rtmr0: BTreeMap<String, Hex<48>>,
    #[serde(default)]
    #[schemars(with = "Policy")]
    policy: PlatformRules,
}

/// An attestation policy less what the hub works out for each guest: its root, measurement and hub.
#[derive(Debug, Clone, Default, Deserialize)]
pub(crate) struct PlatformRules(Table);

impl PlatformRules {
    /// The whole policy for one guest, and its text.
    pub(crate) fn with(
        &self,
        own: &serde_json::Value,
        has_gpus: bool,
    ) -> Result<(Policy, String), String> {
        let mut table = self.0.clone();
        table.retain(|key, _| has_gpus || key != "gpu");
        merge(&mut table, Table::try_from(own).map_err(|error| error.to_string())?)?;
        // By way of its text, since dates do not survive a table's own conversion.
        let text = table.to_string();
        Ok((toml::from_str(&text).map_err(|error| error.message().to_owned())?, text))
    }
}

fn merge(written: &mut Table, own: Table) -> Result<(), String> {
    for (key, value) in own {
        match (written.get_mut(&key), value) {
            (None, value) => drop(written.insert(key, value)),
            (Some(Value::Table(written)), Value::Table(own)) => merge(written, own)?,
            _ => return Err(format!("the hub sets `{key}` itself, for each guest; remove it")),
        }
    }
    Ok(())
}

impl Config {
    /// With no examiner yet.
    pub(crate) fn confidential(&self) -> Option<Confidential> {
        let written = self.confidential.as_ref()?;
        let mut tier = Confidential::new(written.platform);
        (tier.simulated, tier.emulation) = (written.simulated, written.emulation);
        (tier.program, tier.firmware) =
            (self.program(&written.qemu), self.program(&written.firmware));
        tier.vcpu = written.vcpu.clone().unwrap_or(tier.vcpu);
        tier.quoting = self.program(&written.quoting).unwrap_or(tier.quoting);
        tier.startup = written.startup.map(|span| span.0);
        Some(tier)
    }

    pub(crate) fn confidential_for(&self, agent: &AgentConfig) -> Option<Confidential> {
        let mut tier = self.confidential().filter(|_| agent.tier == Tier::Confidential)?;
        tier.rtmr0 = self.confidential.as_ref()?.rtmr0.get(&agent.name).map(|register| register.0);
        Some(tier)
    }

    pub(crate) fn platform_rules(&self) -> PlatformRules {
        self.confidential.as_ref().map(|written| written.policy.clone()).unwrap_or_default()
    }

    pub(super) fn check_confidential(&self) -> Result<()> {
        let mut users = self.all_sandboxed().filter(|agent| agent.tier == Tier::Confidential);
        let Some(written) = &self.confidential else {
            return users.next().map_or(Ok(()), |agent| {
                let message = r#"add a [confidential] table with platform = "snp" or "tdx""#;
                let [section, name] = agent.table_keys();
                Err(self.source.mistake(&[section, name, "tier"], message))
            });
        };
        let (platform, rules) = (written.platform, &written.policy);
        let (sample, others) = match platform {
            Platform::Snp => (Reference::Snp([0; 48]), &["quoting", "rtmr0"][..]),
            Platform::Tdx => (Reference::Tdx([[0; 48]; 4]), &["vcpu"][..]),
        };
        let table = self.source.table(&["confidential"]);
        let (key, message) = if let Some(key) = others.iter().find(|key| table.contains_key(**key))
        {
            (*key, format!("`{key}` does not apply to platform = \"{}\"", platform.as_str()))
        } else if let Some(name) = written.rtmr0.keys().find(|name| self.sandboxed(name).is_none())
        {
            ("rtmr0", format!("there is no agent {}", crate::text::quote(name)))
        } else if written.emulation && !written.simulated {
            ("emulation", "an emulated processor has no TEE; it needs simulated = true".into())
        } else if let Some(key) =
            rules.0.keys().find(|key| ![platform.as_str(), "gpu"].contains(&key.as_str()))
        {
            ("policy", format!("it takes only `{}` and `gpu`; remove `{key}`", platform.as_str()))
        } else if let Err(cause) = rules.with(&sample.rules(written.simulated, &[0; 32]), true) {
            ("policy", cause)
        } else if !rules.0.contains_key("gpu") && users.any(|agent| agent.gpus.is_some()) {
            (
                "policy",
                "an agent has `gpus`; say which to accept, in [confidential.policy.gpu]".into(),
            )
        } else {
            return Ok(());
        };
        Err(self.source.mistake(&["confidential", key], message))
    }
}

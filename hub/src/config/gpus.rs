//! `[gpus]`: the devices that may be passed through; and an agent's `driver` for them.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use lazaret_runtime::Gpus;
use lazaret_vfio::{Address, Inventory, Rules};
use schemars::JsonSchema;
use serde::Deserialize;

use super::{AgentConfig, Config, Size, Span};
use crate::refusal::Result;

#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct GpusConfig {
    #[schemars(with = "Vec<String>")]
    pub(crate) devices: Vec<Address>,
    per_agent: Option<NonZeroUsize>,
    per_partner: Option<NonZeroUsize>,
    queue: Option<usize>,
    wait: Option<Span>,
    window: Option<Size>,
    qemu: Option<PathBuf>,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Driver {
    command: Vec<String>,
    devices: Option<Vec<String>>,
}

impl GpusConfig {
    pub(crate) fn rules(&self) -> Rules {
        let mut rules = Rules::default();
        rules.per_agent = self.per_agent.map(usize::from);
        rules.per_partner = self.per_partner.map(usize::from);
        rules.queue = self.queue.unwrap_or(rules.queue);
        rules.wait = self.wait.map_or(rules.wait, |wait| wait.0);
        rules
    }
}

impl Config {
    pub(crate) fn gpus_of(&self, agent: &AgentConfig, inventory: &Inventory) -> Option<Gpus> {
        let (count, driver) = agent.gpus.zip(agent.driver.clone())?;
        let mut gpus = Gpus::new(count, inventory.clone(), &agent.name, driver.command);
        gpus.devices = driver.devices.unwrap_or(gpus.devices);
        gpus.window = self.gpus.window.map_or(gpus.window, |window| window.0);
        gpus.program = self.gpus_program();
        Some(gpus)
    }

    pub(crate) fn gpus_program(&self) -> Option<PathBuf> {
        self.program(&self.gpus.qemu).or_else(|| self.microvm_qemu())
    }

    pub(super) fn check_gpus(&self) -> Result<()> {
        let listed = self.gpus.devices.len();
        for agent in self.agents.values() {
            let (key, message) = match (agent.gpus, &agent.driver) {
                (None, Some(_)) => ("driver", "`driver` is for an agent with `gpus`".into()),
                (None, None) => continue,
                _ if !agent.tier.is_vm() => {
                    ("gpus", r#"GPUs need tier = "microvm" or "confidential""#.into())
                }
                (Some(0), _) => ("gpus", "ask for at least one, or leave it out".into()),
                (Some(count), _) if usize::from(count) > listed && !self.cluster.workers => {
                    ("gpus", format!("`devices` under [gpus] lists {listed}"))
                }
                (_, None) => (
                    "gpus",
                    r#"name the program that loads their driver: driver.command = ["…"]"#.into(),
                ),
                _ if agent.pool.is_some_and(|size| size > 0) => {
                    ("pool", "a warm sandbox would keep its GPUs from every other agent".into())
                }
                _ => continue,
            };
            let message: String = message;
            return Err(self.source.mistake(&["agents", &agent.name, key], message));
        }
        Ok(())
    }
}

//! Sandboxes as the operator sees them.

use std::path::PathBuf;

use chrono::{DateTime, Utc};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::commands::Command;
use super::resident::Resident;
use super::{Checkpoint, Residents};
use crate::agents::Used;
use crate::log::Restored;
use crate::refusal::Result;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Condition {
    Running,
    /// On disk, just as it was when it last ran.
    Paused,
    /// It ended unsaved, and only earlier checkpoints are left.
    Stopped,
    Archived,
    Gone,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Sandbox")]
pub(crate) struct Listed {
    pub(crate) name: String,
    pub(crate) agent: String,
    pub(crate) state: Condition,
    pub(crate) tier: String,
    /// Whether a checkpoint holds the machine's memory, or only the workspace.
    pub(crate) saves_memory: bool,
    /// `caller`, `operator`, or `command` for one that runs a single task.
    pub(crate) kind: String,
    pub(crate) partner: Option<String>,
    pub(crate) context: Option<String>,
    pub(crate) tasks: Vec<String>,
    pub(crate) checkpoints: usize,
    /// The checkpoint that it was last saved to or restored from.
    pub(crate) base: Option<u32>,
    /// Bytes on disk.
    pub(crate) saved: u64,
    /// A path, or an object's URL.
    pub(crate) archive: Option<PathBuf>,
    /// In a cluster, the one that has it, if that is serving.
    pub(crate) replica: Option<String>,
    pub(crate) worker: Option<String>,
    pub(crate) created: DateTime<Utc>,
    /// Since the hub started.
    pub(crate) usage: Option<Used>,
}

/// What an operation did, and the sandbox after it.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Done {
    #[serde(rename = "sandbox")]
    pub(crate) after: Listed,
    /// The checkpoint that was saved to or restored from.
    pub(crate) checkpoint: Option<u32>,
    /// Nothing had changed, so nothing was written.
    pub(crate) skipped: bool,
    pub(crate) restored: Option<Restored>,
    /// Says so where the operation could not take in the machine's memory.
    pub(crate) note: Option<String>,
}

impl Residents {
    /// Oldest first.
    pub(crate) fn list(&self) -> Vec<Listed> {
        let commands = self.index().commands.clone();
        let mut all: Vec<_> = self.all().iter().map(|resident| resident.listed()).collect();
        all.extend(commands.into_iter().map(|(name, command)| command.listed(name)));
        all.sort_by_key(|listed| listed.created);
        all
    }

    pub(crate) fn checkpoints(&self, name: &str) -> Result<Vec<Checkpoint>> {
        Ok(self.find(name)?.state().record.checkpoints.clone())
    }
}

impl Resident {
    pub(super) fn listed(&self) -> Listed {
        let (used, state) = (self.used(), self.state());
        let (record, owner) = (&state.record, state.record.owner.as_ref());
        let ran = record.ran + state.running().map(|now| now.started.elapsed()).unwrap_or_default();
        Listed {
            name: self.name.clone(),
            agent: self.agent.clone(),
            state: match (state.running(), record.current) {
                _ if state.gone => Condition::Gone,
                (Some(_), _) => Condition::Running,
                _ if record.archived => Condition::Archived,
                (None, Some(_)) => Condition::Paused,
                (None, None) => Condition::Stopped,
            },
            tier: record.tier.clone(),
            saves_memory: record.saves_memory,
            kind: if owner.is_some() { "caller" } else { "operator" }.into(),
            partner: owner.and_then(|owner| owner.partner.clone()),
            context: owner.and_then(|owner| owner.context.clone()),
            tasks: self.occupants.tasks(),
            checkpoints: record.checkpoints.len(),
            base: record.base,
            saved: record.checkpoints.iter().map(|one| one.size).sum(),
            archive: match &record.object {
                Some(object) => {
                    Some(self.all.store.object_url(object).unwrap_or(object.clone()).into())
                }
                None => record.archived.then(|| self.all.shelf.archive(&self.name)),
            },
            replica: None,
            worker: state.running().and_then(|running| running.facts.worker.clone()),
            created: record.created,
            usage: used.cpu_us.map(|_| used.over(ran)),
        }
    }
}

impl Command {
    pub(super) fn listed(self, name: String) -> Listed {
        Listed {
            name,
            agent: self.agent,
            state: Condition::Running,
            tier: self.tier.to_string(),
            saves_memory: false,
            kind: "command".into(),
            partner: self.partner,
            context: None,
            tasks: vec![self.task],
            checkpoints: 0,
            base: None,
            saved: 0,
            archive: None,
            replica: None,
            worker: self.worker,
            created: self.started,
            usage: None,
        }
    }
}

impl Done {
    pub(super) fn of(after: Listed) -> Self {
        Self { after, checkpoint: None, skipped: false, restored: None, note: None }
    }

    pub(super) fn saved(after: Listed, checkpoint: u32, skipped: bool) -> Self {
        let note = (!after.saves_memory).then(|| {
            format!("the {} tier cannot save memory, so this holds the workspace only", after.tier)
        });
        Self { checkpoint: Some(checkpoint), skipped, note, ..Self::of(after) }
    }

    pub(super) fn restored(after: Listed, checkpoint: Option<u32>, how: Option<Restored>) -> Self {
        let cause = match how {
            Some(Restored::Workspace) => Some("the checkpoint holds no memory"),
            Some(Restored::StaleMemory) => Some("the agent has changed since its memory was saved"),
            Some(Restored::Memory) | None => None,
        };
        let note = cause.map(|cause| {
            format!("{cause}, so only the workspace is back and the program has started afresh")
        });
        Self { checkpoint, restored: how, note, ..Self::of(after) }
    }
}

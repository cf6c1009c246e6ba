//! Sandboxes, checkpoints and usage as tables.

use std::time::Duration;

use crate::agents::{Checkpoint, Listed};
use crate::cli::output::{listing, or_dash, size, time, word};
use crate::store::TaskUsage;

/// Enough of a name to tell sandboxes apart.
const SHOWN: usize = 12;

fn span(micros: u64) -> String {
    format!("{:.3} s", Duration::from_micros(micros).as_secs_f64())
}

fn holds(memory: bool) -> String {
    if memory { "memory" } else { "workspace" }.into()
}

pub(super) fn sandboxes(all: &[Listed]) -> String {
    let row = |one: &Listed| {
        [
            one.name.chars().take(SHOWN).collect(),
            one.agent.clone(),
            word(one.state),
            one.tier.clone(),
            or_dash((one.kind != "command").then(|| holds(one.saves_memory))),
            one.tasks.len().to_string(),
            or_dash((one.checkpoints > 0).then(|| size(one.saved))),
            one.partner.clone().unwrap_or_else(|| one.kind.clone()),
            or_dash(one.context.clone()),
        ]
    };
    let header = ["NAME", "AGENT", "STATE", "TIER", "SAVES", "TASKS", "ON DISK", "FOR", "CONTEXT"];
    listing(header, all.iter().map(row))
}

pub(super) fn checkpoints(all: &[Checkpoint]) -> String {
    let row = |one: &Checkpoint| {
        let by = if one.pinned { "operator" } else { "hub" };
        [one.number.to_string(), time(one.created), holds(one.memory), size(one.size), by.into()]
    };
    listing(["NUMBER", "MADE", "HOLDS", "SIZE", "KEPT BY"], all.iter().map(row))
}

pub(super) fn usage(all: &[TaskUsage]) -> String {
    let row = |TaskUsage { task, agent, state, usage, .. }: &TaskUsage| {
        [
            task.clone(),
            agent.clone(),
            state.trim_start_matches("TASK_STATE_").to_lowercase(),
            span(usage.wall_us),
            or_dash(usage.cpu_us.map(span)),
            or_dash(usage.peak_memory.map(size)),
            or_dash(usage.read.map(size)),
            or_dash(usage.written.map(size)),
            if usage.shared { "its shared sandbox" } else { "the task" }.into(),
        ]
    };
    let header = ["TASK", "AGENT", "STATE", "TIME", "CPU", "PEAK", "READ", "WRITTEN", "USED BY"];
    listing(header, all.iter().map(row))
}

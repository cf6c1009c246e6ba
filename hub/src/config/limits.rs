//! An agent's `limits`.

use std::convert::identity;
use std::num::{NonZeroU8, NonZeroU16};
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use super::{Size, Span};

#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Limits {
    /// The work on one message.
    timeout: Option<Span>,
    /// All of a sandbox's processes, and the files in its writable folders.
    memory: Option<Size>,
    /// Processes and threads at once.
    processes: Option<u32>,
    /// New processes in ten seconds.
    forks: Option<u32>,
    /// The writable folders together.
    disk: Option<Size>,
    /// What one task produces; at most 128MiB.
    output: Option<Size>,
    /// The processors of a virtual machine.
    cpus: Option<NonZeroU8>,
    /// Bytes a second from each disk of a virtual machine.
    io: Option<Size>,
    /// How long a task waits for its caller.
    input: Option<Span>,
    /// How long a sandbox is kept with no task.
    idle: Option<Span>,
    /// After running this long, a sandbox takes no new task.
    age: Option<Span>,
    /// How many sandboxes may be running, beside the pool.
    sandboxes: Option<NonZeroU16>,
    /// How long a microVM's tasks wait for input before it goes to disk.
    suspend: Option<Span>,
    /// How many microVMs may be on disk for that reason.
    suspended: Option<u16>,
    /// How many checkpoints may be kept of one sandbox.
    checkpoints: Option<NonZeroU16>,
    /// How many of an interpreter's contexts each partner may have.
    contexts: Option<NonZeroU16>,
    /// How long a saved sandbox stays on disk unused.
    saved: Option<Span>,
    /// How many other tasks one task may start.
    calls: Option<u8>,
    /// How many calls may follow one from another.
    depth: Option<u8>,
}

/// One limit, with a profile's as its default and its ceiling.
fn capped<T: Copy, Amount: Ord>(
    key: &'static str,
    own: Option<T>,
    most: Option<T>,
    amount: fn(T) -> Amount,
) -> Result<Option<T>, &'static str> {
    match own.zip(most) {
        Some((own, most)) if amount(own) > amount(most) => Err(key),
        _ => Ok(own.or(most)),
    }
}

impl Limits {
    /// These under a profile's, or else the first key that exceeds it.
    pub(super) fn under(&self, most: &Self) -> Result<Self, &'static str> {
        Ok(Self {
            timeout: capped("timeout", self.timeout, most.timeout, |it| it.0)?,
            memory: capped("memory", self.memory, most.memory, |it| it.0)?,
            processes: capped("processes", self.processes, most.processes, identity)?,
            forks: capped("forks", self.forks, most.forks, identity)?,
            disk: capped("disk", self.disk, most.disk, |it| it.0)?,
            output: capped("output", self.output, most.output, |it| it.0)?,
            cpus: capped("cpus", self.cpus, most.cpus, identity)?,
            io: capped("io", self.io, most.io, |it| it.0)?,
            input: capped("input", self.input, most.input, |it| it.0)?,
            idle: capped("idle", self.idle, most.idle, |it| it.0)?,
            age: capped("age", self.age, most.age, |it| it.0)?,
            sandboxes: capped("sandboxes", self.sandboxes, most.sandboxes, identity)?,
            suspend: capped("suspend", self.suspend, most.suspend, |it| it.0)?,
            suspended: capped("suspended", self.suspended, most.suspended, identity)?,
            checkpoints: capped("checkpoints", self.checkpoints, most.checkpoints, identity)?,
            contexts: capped("contexts", self.contexts, most.contexts, identity)?,
            saved: capped("saved", self.saved, most.saved, |it| it.0)?,
            calls: capped("calls", self.calls, most.calls, identity)?,
            depth: capped("depth", self.depth, most.depth, identity)?,
        })
    }

    pub(super) fn keep_to_one_process(&mut self) {
        self.processes = Some(self.processes.map_or(1, |written| written.min(1)));
    }

    pub(crate) fn resolve(&self) -> lazaret_runtime::Limits {
        let mut limits = lazaret_runtime::Limits::default();
        limits.timeout = self.timeout.map_or(limits.timeout, |span| span.0);
        limits.memory = self.memory.map_or(limits.memory, |size| size.0);
        limits.processes = self.processes.unwrap_or(limits.processes);
        limits.forks = self.forks.unwrap_or(limits.forks);
        limits.disk = self.disk.map_or(limits.disk, |size| size.0);
        limits.output = self.output.map_or(limits.output, |size| size.0);
        limits.cpus = self.cpus.map(u8::from);
        limits.io = self.io.map(|size| size.0);
        limits
    }

    /// How long a task may wait for its caller.
    pub(crate) fn input(&self) -> Duration {
        self.input.map_or(Duration::from_hours(1), |span| span.0)
    }

    /// How long a shared sandbox is kept with no task.
    pub(crate) fn idle(&self) -> Duration {
        self.idle.map_or(Duration::from_mins(10), |span| span.0)
    }

    /// How long a sandbox takes messages at all.
    pub(crate) fn age(&self) -> Duration {
        self.age.map_or(Duration::from_hours(12), |span| span.0)
    }

    /// How many servers of one agent may be alive.
    pub(crate) fn sandboxes(&self) -> usize {
        self.sandboxes.map_or(32, u16::from).into()
    }

    /// How long all of a sandbox's tasks wait for input before its memory goes to disk.
    pub(crate) fn suspend(&self) -> Duration {
        self.suspend.map_or(Duration::from_secs(30), |span| span.0)
    }

    /// How many sandboxes of one agent may be on disk for that reason.
    pub(crate) fn suspended(&self) -> usize {
        self.suspended.unwrap_or(64).into()
    }

    /// How many of an interpreter's contexts one partner may have.
    pub(crate) fn contexts(&self) -> usize {
        self.contexts.map_or(64, u16::from).into()
    }

    /// How many checkpoints the operator may keep of one sandbox, and a caller of its context.
    pub(crate) fn checkpoints(&self) -> usize {
        self.checkpoints.map_or(8, u16::from).into()
    }

    /// How many tasks one of its tasks may start.
    pub(crate) fn calls(&self) -> u32 {
        self.calls.unwrap_or(32).into()
    }

    /// How many calls may follow one from another below one of its tasks.
    pub(crate) fn depth(&self) -> u8 {
        self.depth.unwrap_or(4)
    }

    /// How long what the operator has saved is kept unused.
    pub(crate) fn saved(&self) -> Duration {
        self.saved.map_or(Duration::from_hours(7 * 24), |span| span.0)
    }
}

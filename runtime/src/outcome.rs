//! How a command or a server ended, in words fit for a task's status.

use std::fmt;
use std::time::Duration;

use lazaret_guest_protocol::{End, FORK_WINDOW, Resource};

use crate::Limits;

/// How a command or a server ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// It exited with this code.
    Exited(i32),
    /// This signal killed it.
    Signalled(i32),
    /// It was stopped at a limit.
    LimitExceeded(Limit),
    /// One of its processes made the system call of this name, which ends a sandbox.
    Forbidden(String),
    /// The hub ended it, with [`Server::kill`](crate::Server::kill) or [`Run::halt`](crate::Run::halt).
    Killed,
    /// The sandbox itself failed, or broke the protocol.
    Fault(String),
}

/// A limit that ended a task, with its value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Limit {
    /// [`Limits::timeout`].
    Time(Duration),
    /// [`Limits::memory`].
    Memory(u64),
    /// [`Limits::processes`].
    Processes(u32),
    /// [`Limits::forks`].
    Forks(u32),
    /// [`Limits::disk`].
    Disk(u64),
    /// [`Limits::output`].
    Output(u64),
    /// The fixed number of files that a task may return.
    OutputFiles(usize),
}

impl Outcome {
    pub(crate) fn exceeded(resource: Resource, limits: &Limits) -> Self {
        Self::LimitExceeded(match resource {
            Resource::Memory => Limit::Memory(limits.memory),
            Resource::Processes => Limit::Processes(limits.processes),
            Resource::Disk => Limit::Disk(limits.disk),
        })
    }

    pub(crate) fn reported(end: End, limits: &Limits) -> Self {
        match end {
            End::Exited(code) => Self::Exited(code.into()),
            End::Signalled(signal) => Self::Signalled(signal.into()),
            End::Exceeded(resource) => Self::exceeded(resource, limits),
            End::Failed(reason) => Self::Fault(printable(&reason)),
            End::Forbidden(call) if could_name_a_call(&call) => Self::Forbidden(call),
            End::Forbidden(_) => Self::Forbidden("unknown".into()),
            End::ForkStorm => Self::LimitExceeded(Limit::Forks(limits.forks)),
        }
    }

    /// The guest sent `what`, which the protocol does not allow.
    pub(crate) fn violation(what: impl fmt::Display) -> Self {
        Self::Fault(format!("its guest sent {what}"))
    }
}

/// The name goes into the log and to hooks as it is.
fn could_name_a_call(name: &str) -> bool {
    (1..=24).contains(&name.len())
        && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'))
}

/// A guest's words, made safe for a terminal and a log.
pub(crate) fn printable(text: &str) -> String {
    printable_within(300, text)
}

pub(crate) fn printable_within(most: usize, text: &str) -> String {
    text.chars().take(most).map(|c| if c.is_control() { '?' } else { c }).collect()
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exited(code) => write!(f, "the agent exited with code {code}"),
            Self::Signalled(signal) => write!(f, "the agent was killed by signal {signal}"),
            Self::LimitExceeded(limit) => write!(f, "the agent exceeded its {limit}"),
            Self::Forbidden(call) => write!(f, "the agent made the forbidden system call `{call}`"),
            Self::Killed => f.write_str("the sandbox was killed"),
            Self::Fault(reason) => write!(f, "the sandbox failed: {reason}"),
        }
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Time(time) => write!(f, "time limit of {time:?} (limits.timeout)"),
            Self::Memory(bytes) => write!(f, "memory limit of {} (limits.memory)", size(bytes)),
            Self::Processes(count) => write!(f, "process limit of {count} (limits.processes)"),
            Self::Forks(count) => {
                write!(f, "limit of {count} new processes in {FORK_WINDOW} s (limits.forks)")
            }
            Self::Disk(bytes) => write!(f, "disk limit of {} (limits.disk)", size(bytes)),
            Self::Output(bytes) => write!(f, "output limit of {} (limits.output)", size(bytes)),
            Self::OutputFiles(count) => write!(f, "output limit of {count} files"),
        }
    }
}

pub(crate) fn size(bytes: u64) -> String {
    [(1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB")]
        .into_iter()
        .find(|(unit, _)| bytes.is_multiple_of(*unit))
        .map_or_else(|| format!("{bytes} bytes"), |(unit, name)| format!("{} {name}", bytes / unit))
}

//! What a task or a sandbox has used, as the host measured it. This is a stored format.

use std::time::Duration;

use lazaret_runtime::Usage;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A figure that the host cannot measure is `None`, never zero.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Used {
    pub(crate) wall_us: u64,
    pub(crate) cpu_us: Option<u64>,
    pub(crate) peak_memory: Option<u64>,
    pub(crate) read: Option<u64>,
    pub(crate) written: Option<u64>,
    /// The sandbox serves other tasks too. These figures are then the whole sandbox's while the task
    /// was there, and the peak is the highest since the sandbox started.
    pub(crate) shared: bool,
}

fn micros(time: Duration) -> u64 {
    time.as_micros().try_into().unwrap_or(u64::MAX)
}

impl Used {
    pub(crate) fn of(usage: Option<Usage>) -> Self {
        usage.map_or_else(Self::default, |usage| Self {
            cpu_us: Some(micros(usage.cpu)),
            peak_memory: Some(usage.peak_memory),
            read: usage.read,
            written: usage.written,
            ..Self::default()
        })
    }

    pub(crate) fn over(self, wall: Duration) -> Self {
        Self { wall_us: micros(wall), ..self }
    }

    /// This and a later stretch together.
    pub(crate) fn plus(self, later: Self) -> Self {
        let sum = |a: Option<u64>, b: Option<u64>| {
            a.or(b).map(|_| a.unwrap_or(0).saturating_add(b.unwrap_or(0)))
        };
        Self {
            wall_us: self.wall_us.saturating_add(later.wall_us),
            cpu_us: sum(self.cpu_us, later.cpu_us),
            peak_memory: self.peak_memory.max(later.peak_memory),
            read: sum(self.read, later.read),
            written: sum(self.written, later.written),
            shared: self.shared || later.shared,
        }
    }

    /// What has been added to an earlier reading of the same sandbox.
    pub(super) fn since(self, earlier: Self) -> Self {
        let more =
            |now: Option<u64>, then: Option<u64>| Some(now?.saturating_sub(then.unwrap_or(0)));
        Self {
            cpu_us: more(self.cpu_us, earlier.cpu_us),
            read: more(self.read, earlier.read),
            written: more(self.written, earlier.written),
            ..self
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stretches_add_up_and_what_was_never_measured_stays_so() {
        let used =
            |cpu, peak| Used { cpu_us: Some(cpu), peak_memory: Some(peak), ..Used::default() };
        let both = used(3, 70).plus(Used::of(None)).plus(used(4, 50));
        assert_eq!((both, both.read), (used(7, 70), None));
        assert_eq!(both.since(used(3, 70)), used(4, 70));
    }
}

//! What a sandbox has used. The host measures it, so a guest cannot make it up.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use crate::tier::Machine;

/// What a sandbox has used. On tiers with a hypervisor, that program's own use is part of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct Usage {
    /// Processor time.
    pub cpu: Duration,
    /// The most bytes of memory at any time in its life.
    pub peak_memory: u64,
    /// Bytes that its processes have read, if the hub may see that.
    pub read: Option<u64>,
    /// Bytes that they have written.
    pub written: Option<u64>,
}

impl Usage {
    /// What was used after `earlier`. The peak stays that of the sandbox's whole life.
    pub fn since(&self, earlier: &Self) -> Self {
        let less =
            |now: Option<u64>, then: Option<u64>| Some(now?.saturating_sub(then.unwrap_or(0)));
        Self {
            cpu: self.cpu.saturating_sub(earlier.cpu),
            peak_memory: self.peak_memory,
            read: less(self.read, earlier.read),
            written: less(self.written, earlier.written),
        }
    }
}

/// Reads a machine for as long as there is one, and remembers the highest readings: processes that
/// are killed take their counts with them.
pub(crate) struct Meter(Mutex<Readings>);

struct Readings {
    machine: Option<Weak<dyn Machine>>,
    start: Usage,
    highest: Usage,
}

impl Meter {
    pub(crate) fn new(machine: &Arc<dyn Machine>) -> Arc<Self> {
        let (start, highest) = Default::default();
        Arc::new(Self(Mutex::new(Readings {
            machine: Some(Arc::downgrade(machine)),
            start,
            highest,
        })))
    }

    pub(crate) fn read(&self) -> Usage {
        let readings = self.refreshed();
        readings.highest.since(&readings.start)
    }

    pub(crate) fn count_from_now(&self) {
        let mut readings = self.refreshed();
        readings.start = readings.highest;
    }

    /// Takes the last reading.
    pub(crate) fn stop(&self) {
        self.refreshed().machine = None;
    }

    fn refreshed(&self) -> MutexGuard<'_, Readings> {
        let mut readings = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(machine) = readings.machine.as_ref().and_then(Weak::upgrade) {
            let (now, before) = (machine.usage(), readings.highest);
            readings.highest = Usage {
                cpu: now.cpu.max(before.cpu),
                peak_memory: now.peak_memory.max(before.peak_memory),
                read: now.read.max(before.read),
                written: now.written.max(before.written),
            };
        }
        readings
    }
}

impl fmt::Debug for Meter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Meter").finish_non_exhaustive()
    }
}

//! The last hour in steps of a few seconds, so that the console has charts with no Prometheus.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use chrono::{DateTime, Utc};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::locked::Locked;

pub(crate) const STEP: Duration = Duration::from_secs(5);
const MOST_SAMPLES: usize = 720;
/// A step's percentiles are of its first tasks, if it has more than this.
const MOST_TIMED: usize = 16_384;

static HISTORY: Mutex<History> = Mutex::new(History::new());

/// What happened in one step, and how things stood at its end.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Sample {
    pub(crate) time: DateTime<Utc>,
    pub(crate) completed: u32,
    /// Tasks that failed, or were canceled or rejected.
    pub(crate) failed: u32,
    /// Requests that admission denied.
    pub(crate) refusals: u32,
    /// Actions that were denied.
    pub(crate) blocks: u32,
    /// Of the tasks that ended, in milliseconds.
    pub(crate) p50_ms: Option<f64>,
    pub(crate) p95_ms: Option<f64>,
    #[serde(flatten)]
    pub(crate) levels: Levels,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Levels {
    /// Tasks that have not ended.
    pub(crate) live: u32,
    /// Warm sandboxes, and how many there should be.
    pub(crate) pool_ready: u32,
    pub(crate) pool_size: u32,
    pub(crate) gpus_leased: u32,
    pub(crate) gpus: u32,
}

struct History {
    samples: VecDeque<Sample>,
    completed: u32,
    failed: u32,
    refusals: u32,
    blocks: u32,
    durations: Vec<Duration>,
}

impl History {
    const fn new() -> Self {
        Self {
            samples: VecDeque::new(),
            completed: 0,
            failed: 0,
            refusals: 0,
            blocks: 0,
            durations: Vec::new(),
        }
    }

    fn summary(&mut self, levels: Levels) -> Sample {
        self.durations.sort_unstable();
        let Self { completed, failed, refusals, blocks, ref durations, .. } = *self;
        let percentile = |percent: usize| {
            let rank = (durations.len() * percent).div_ceil(100).checked_sub(1)?;
            Some(durations.get(rank)?.as_micros() as f64 / 1e3)
        };
        let (time, p50_ms, p95_ms) = (Utc::now(), percentile(50), percentile(95));
        Sample { time, completed, failed, refusals, blocks, p50_ms, p95_ms, levels }
    }
}

fn history() -> MutexGuard<'static, History> {
    HISTORY.locked()
}

fn count(counter: &mut u32) {
    *counter = counter.saturating_add(1);
}

pub(super) fn task_ended(is_completed: bool, lasted: Option<Duration>) {
    let History { completed, failed, durations, .. } = &mut *history();
    count(if is_completed { completed } else { failed });
    durations.extend(lasted.filter(|_| durations.len() < MOST_TIMED));
}

pub(super) fn refused() {
    count(&mut history().refusals);
}

pub(super) fn blocked() {
    count(&mut history().blocks);
}

/// The step that has not ended yet.
pub(crate) fn so_far(levels: Levels) -> Sample {
    history().summary(levels)
}

/// Ends a step.
pub(crate) fn sample(levels: Levels) {
    let mut history = history();
    let (sample, mut samples) = (history.summary(levels), std::mem::take(&mut history.samples));
    samples.drain(..samples.len().saturating_sub(MOST_SAMPLES - 1));
    samples.push_back(sample);
    *history = History { samples, ..History::new() };
}

/// Oldest first.
pub(crate) fn after(time: Option<DateTime<Utc>>) -> Vec<Sample> {
    history().samples.iter().filter(|sample| Some(sample.time) > time).cloned().collect()
}

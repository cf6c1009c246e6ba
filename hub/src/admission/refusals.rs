//! Puts refusals in the log, at a bounded rate: anyone can be refused, and the disk is finite.

use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use tokio::time::Instant;

use super::{Admission, Caller};
use crate::agents::Agent;
use crate::locked::Locked;
use crate::log::Event;
use crate::refusal::Result;

/// Strangers and known callers each have this many entries a second, so a flood of strangers
/// cannot hide what a partner was refused.
const PER_SECOND: u32 = 50;

#[derive(Debug)]
pub(super) struct Budget(Mutex<Window>);

#[derive(Debug)]
struct Window {
    start: Instant,
    strangers: u32,
    known: u32,
    skipped: u64,
}

impl Budget {
    pub(super) fn new() -> Self {
        Self(Mutex::new(Window { start: Instant::now(), strangers: 0, known: 0, skipped: 0 }))
    }

    fn window(&self) -> MutexGuard<'_, Window> {
        self.0.locked()
    }

    fn take(&self, known: bool, can_store: bool) -> bool {
        let mut window = self.window();
        if window.start.elapsed() >= Duration::from_secs(1) {
            *window = Window { start: Instant::now(), strangers: 0, known: 0, ..*window };
        }
        let used = if known { &mut window.known } else { &mut window.strangers };
        let room = can_store && *used < PER_SECOND;
        *used += u32::from(room);
        window.skipped += u64::from(!room);
        room
    }
}

impl Admission {
    /// Runs `check`, and logs its refusal if it refuses.
    pub(super) async fn recording<T>(
        &self,
        agent: Option<&Agent>,
        check: impl AsyncFnOnce(&mut Option<Caller>) -> Result<T>,
    ) -> Result<T> {
        let mut known = None;
        let outcome = check(&mut known).await;
        let outcome = outcome.inspect_err(|it| crate::telemetry::metrics::refused(&it.code));
        if let Err(refusal) = &outcome
            && self.refusals.take(known.is_some(), self.store.is_current())
        {
            let agent = agent.map(|agent| agent.name.as_str());
            let event = Event::Refusal { code: &refusal.code, agent, caller: known.as_ref() };
            // The request is refused either way, and the store has reported its own failure.
            let _ = self.store.log(event.entry()?).await;
        }
        outcome
    }

    /// Logs how many refusals went unrecorded since the last call.
    pub(crate) async fn record_skipped_refusals(&self) -> Result<()> {
        let count = std::mem::take(&mut self.refusals.window().skipped);
        if count == 0 {
            return Ok(());
        }
        self.store.log(Event::RefusalsSkipped { count }.entry()?).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_flood_of_strangers_is_counted_and_hides_no_partner() {
        let budget = Budget::new();
        assert_eq!((0..200).filter(|_| budget.take(false, true)).count(), PER_SECOND as usize);
        assert!(budget.take(true, true));
        tokio::time::advance(Duration::from_secs(1)).await;
        assert!(budget.take(false, true));
        assert_eq!(budget.window().skipped, 150);
    }
}

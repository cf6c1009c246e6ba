//! What happens to a resident when nobody asks: it is checkpointed or suspended while its tasks wait,
//! and ended when it is idle, old or expired, or its caller has been revoked.

use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, Utc};
use lazaret_runtime::Outcome;
use tokio::time::{Instant, sleep_until};

use super::resident::{Held, Resident, State};
use crate::agents::Observer;
use crate::config::Limits;
use crate::log::{By, Operation};
use crate::refusal::Result;

/// How long after a chore has failed it is tried again.
const RETRY: Duration = Duration::from_secs(10);
/// A pause is costly and a guest can make it fail, so the wait doubles from a second up to this.
const LONGEST_WAIT: Duration = Duration::from_mins(10);
/// One that has reached its age is ended unsaved after this many failed pauses.
const MOST_FAILURES: u32 = 3;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Chore {
    /// Checkpoint the workspace of one whose tasks all wait.
    Settle,
    Pause(By),
    /// Give it no more tasks, and fail those that wait.
    Age,
    /// Remove one that only its caller had a use for.
    Discard,
    Delete(By),
}

fn after(time: DateTime<Utc>, wait: Duration) -> Instant {
    Instant::now() + wait.saturating_sub((Utc::now() - time).to_std().unwrap_or_default())
}

impl Resident {
    pub(super) fn look_after(self: &Arc<Self>) {
        if !std::mem::replace(&mut self.state().has_caretaker, true) {
            let stopping = self.all.stopping.clone();
            let this = self.clone();
            tokio::spawn(async move {
                let mut changes = this.all.admission.changes();
                while !this.state().gone && !stopping.is_cancelled() {
                    changes.mark_unchanged();
                    let (due, running) = (this.next_chore(), this.running());
                    let unloaded = running.map(|running| running.unloaded.clone());
                    let unloaded = unloaded.filter(|token| !token.is_cancelled());
                    tokio::select! {
                        () = this.changed.notified() => {}
                        Ok(()) = changes.changed() => {}
                        () = stopping.cancelled() => {}
                        () = async { unloaded.unwrap_or_default().cancelled_owned().await } => {}
                        () = sleep_until(due.map_or_else(Instant::now, |(at, _)| at)), if due.is_some() => {
                            this.do_chore().await;
                        }
                    }
                }
            });
        }
    }

    async fn do_chore(self: &Arc<Self>) {
        let held = self.hold().await;
        let done = match self.due_chore() {
            None => Ok(()),
            Some(Chore::Settle) => {
                held.settle().await;
                Ok(())
            }
            Some(Chore::Pause(By::Waiting)) if !self.may_suspend() => {
                drop(held);
                return self.all.stopping.run_until_cancelled(self.pass_time()).await.unwrap_or(());
            }
            Some(Chore::Pause(by)) => held.try_to_pause(by).await,
            Some(Chore::Age) => Ok(()),
            Some(Chore::Discard) => held.remove().await,
            Some(Chore::Delete(by)) => held.delete(by).await,
        };
        drop(held);
        if let Err(refusal) = done {
            tracing::error!(sandbox = self.name, "cannot put a sandbox away: {refusal}");
            self.all.stopping.run_until_cancelled(tokio::time::sleep(RETRY)).await;
        }
    }

    /// Waits for another try, or for a change that may bring another chore.
    async fn pass_time(&self) {
        let _ = tokio::time::timeout(RETRY, self.changed.notified()).await;
    }

    /// The chore that is due now. Before one that ends it, its home is closed in the same step, so
    /// that no task can come in between.
    fn due_chore(&self) -> Option<Chore> {
        let mut index = self.all.index();
        let (_, chore) = self.next_chore().filter(|(at, _)| *at <= Instant::now())?;
        if matches!(chore, Chore::Age | Chore::Discard | Chore::Delete(_)) {
            index.retire(self);
        }
        if chore == Chore::Age {
            self.aged.cancel();
        }
        (!self.all.stopping.is_cancelled()).then_some(chore)
    }

    fn next_chore(&self) -> Option<(Instant, Chore)> {
        let (limits, now, state) = (self.limits(), Instant::now(), self.state());
        let (record, (working, resting)) = (&state.record, self.occupants.count());
        let is_empty = working + resting == 0;
        let is_revoked = || {
            record.owner.as_ref().is_some_and(|owner| self.all.admission.has_revoked(&owner.pass))
        };
        if state.gone {
            return None;
        }
        // Its tasks end by themselves, and one of them may stand on another credential.
        if is_empty && is_revoked() {
            return Some((now, Chore::Delete(By::Revocation)));
        }
        let Some(running) = state.running() else {
            return is_empty.then(|| expiry(&state, &limits)).flatten();
        };
        let pause = |at: Instant, by| {
            let retry = state.failed.map(|(times, last)| {
                last + LONGEST_WAIT.min(Duration::from_millis(500) * 2u32.saturating_pow(times))
            });
            (retry.map_or(at, |retry| retry.max(at)), Chore::Pause(by))
        };
        let is_busy = working + state.arriving + state.unfinished + state.visitors > 0;
        let can_move = !record.is_sealed() && !matches!(self.observer, Observer::Author(_));
        if state.is_leaving && !is_busy && can_move && (record.at_home || record.kept || !is_empty)
        {
            return Some(pause(now, By::Drain));
        }
        if record.owner.is_none() {
            return (state.visitors == 0).then(|| pause(running.expires, By::Age));
        }
        let chore = if is_busy {
            None
        } else if is_empty {
            let wanted = record.at_home && !running.unloaded.is_cancelled();
            let last = wanted
                .then_some(record.used)
                .max(state.visited)
                .filter(|_| !state.evicted && !state.is_leaving);
            let at = last.map_or(now, |last| after(last, limits.idle()));
            Some(if record.kept { pause(at, By::Idle) } else { (at, Chore::Discard) })
        } else if matches!(self.observer, Observer::Author(_)) || record.is_sealed() {
            None
        } else if record.saves_memory {
            Some(pause(after(record.used, limits.suspend()), By::Waiting))
        } else {
            (!state.settled).then_some((now, Chore::Settle))
        };
        let age = (!self.aged.is_cancelled()).then_some((running.expires, Chore::Age));
        age.into_iter().chain(chore).min_by_key(|(at, _)| *at)
    }

    /// Whether the agent may have one more on disk for a task that waits.
    fn may_suspend(&self) -> bool {
        let is_suspended = |one: &&Arc<Self>| {
            one.agent == self.agent && one.running().is_none() && !one.state().record.kept
        };
        self.all.all().iter().filter(is_suspended).count() < self.limits().suspended()
    }
}

/// When one that is not running and has no task is removed.
fn expiry(State { record, .. }: &State, limits: &Limits) -> Option<(Instant, Chore)> {
    if record.archived {
        return None;
    }
    Some(if record.kept && !record.checkpoints.is_empty() {
        (after(record.used, limits.saved()), Chore::Delete(By::Expiry))
    } else if record.at_home && record.current.is_some() {
        (after(record.used, limits.idle()), Chore::Discard)
    } else {
        (Instant::now(), Chore::Discard)
    })
}

impl Held {
    /// Checkpoints the workspace, if that is all that can be saved and every task here waits. If it
    /// fails the tasks go on waiting, and only a restart would lose them.
    pub(super) async fn settle(&self) {
        let is_due = {
            let state = self.state();
            let saves_files = !state.record.saves_memory && !state.record.is_sealed();
            !state.settled && saves_files && state.running().is_some()
        };
        // An author's task ends with its one turn.
        if is_due
            && matches!((self.occupants.count(), &self.observer), ((0, 1..), Observer::Console))
            && let Err(refusal) = self.checkpoint(By::Waiting, false).await
        {
            tracing::error!(sandbox = self.name, "cannot checkpoint a workspace: {refusal}");
        }
        self.state().settled |= is_due && self.occupants.count().0 == 0;
    }

    async fn try_to_pause(&self, by: By) -> Result<()> {
        let Err(refusal) = self.pause(by).await else { return Ok(()) };
        tracing::error!(sandbox = self.name, "cannot pause a sandbox: {refusal}");
        let is_hopeless = self.change(|state| {
            let (times, now) = (state.failed.map_or(1, |(times, _)| times + 1), Instant::now());
            let Some(expires) = state.running().map(|running| running.expires) else {
                return false;
            };
            state.failed = Some((times, now));
            state.reconsider_eviction();
            times >= MOST_FAILURES && expires <= now
        });
        if is_hopeless {
            self.log(Operation::Unsaved).await?;
            self.lose(Outcome::Fault("it reached its age and could not be saved".into()));
        }
        Ok(())
    }

    pub(super) async fn delete(&self, by: By) -> Result<()> {
        self.log(Operation::Delete { by, checkpoint: None }).await?;
        self.remove().await
    }
}

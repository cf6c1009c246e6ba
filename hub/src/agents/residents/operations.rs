//! What the operator can do to a sandbox as a whole. Each is logged before it acts, and runs to its
//! end even if the operator hangs up.

use std::sync::Arc;

use chrono::Utc;
use lazaret_runtime::{Change, Manifest, Outcome, Sandbox, Tier};

use super::Owner;
use super::record::Record;
use super::resident::{Held, Resident};
use super::saving::{Taken, not_running, patiently, sealed};
use super::visits::Visitor;
use super::{Condition, Done, Listed, Residents, Room, in_time, unknown, whole};
use crate::agents::{Observer, Sandboxes};
use crate::log::{By, Operation, Restored};
use crate::refusal::{Kind, Result};
use crate::store::Holder;

impl Residents {
    pub(crate) fn agent_of(&self, name: &str) -> Result<String> {
        Ok(self.find(name)?.agent.clone())
    }

    /// Runs an operation with the sandbox to itself.
    pub(super) async fn operate<T: Send + 'static, F: Future<Output = Result<T>> + Send>(
        &self,
        name: &str,
        operation: impl FnOnce(Held) -> F + Send + 'static,
    ) -> Result<T> {
        let resident = self.find(name)?;
        if resident.is_sealed() {
            return Err(sealed());
        }
        whole(async move {
            let held = resident.hold().await;
            if resident.state().gone {
                return Err(unknown(&resident.name));
            }
            held.visit();
            operation(held).await
        })
        .await
    }

    pub(crate) async fn spawn(self: Arc<Self>, source: Arc<Sandboxes>) -> Result<Done> {
        if source.tier == Tier::Confidential {
            return Err(sealed());
        }
        let room = in_time(&source, self.room(&source, None)).await?;
        let sandbox = source.fresh(None).await?;
        let resident = self.unowned(&source, &sandbox);
        resident.log(Operation::Spawn).await?;
        self.start(&resident, &source, sandbox, None, room).map(Done::of)
    }

    /// One that belongs to no caller. No task can enter it, so it never has a way out.
    fn unowned(self: &Arc<Self>, source: &Sandboxes, sandbox: &Sandbox) -> Arc<Resident> {
        let record = Record::new(&sandbox.facts().id, &source.agent, None, false);
        Resident::new(self, record, Observer::Console)
    }

    pub(super) fn start(
        &self,
        resident: &Arc<Resident>,
        source: &Arc<Sandboxes>,
        sandbox: Sandbox,
        restored: Option<Restored>,
        room: Room,
    ) -> Result<Listed> {
        let mut index = self.index();
        if self.stopping.is_cancelled() {
            return Err(crate::tasks::stopping());
        }
        resident.run_on(source, sandbox, restored, Some(room))?;
        index.add(resident);
        drop(index);
        resident.look_after();
        Ok(resident.listed())
    }

    pub(crate) async fn checkpoint(&self, name: &str) -> Result<Done> {
        self.operate(name, async |held| {
            let Taken { number, skipped } = held.present(true).await?;
            Ok(Done::saved(held.listed(), number, skipped))
        })
        .await
    }

    pub(crate) async fn pause(&self, name: &str) -> Result<Done> {
        self.operate(name, async |held| {
            let Taken { number, skipped } = held.put_away().await?;
            Ok(Done::saved(held.listed(), number, skipped))
        })
        .await
    }

    pub(crate) async fn resume(&self, name: &str, source: Arc<Sandboxes>) -> Result<Done> {
        self.operate(name, async move |held| {
            let was_paused = held.running().is_none();
            let restored =
                held.wake(&source, By::Operator, None).await?.restored.filter(|_| was_paused);
            held.visit();
            let after = held.listed();
            let base = after.base.filter(|_| was_paused);
            Ok(Done::restored(after, base, restored))
        })
        .await
    }

    /// Goes back to a checkpoint, by default the one that it was last saved to or restored from.
    pub(crate) async fn roll_back(
        &self,
        name: &str,
        source: Arc<Sandboxes>,
        checkpoint: Option<u32>,
    ) -> Result<Done> {
        self.operate(name, async move |held| {
            held.check_quiet()?;
            let checkpoint = held.chosen(checkpoint)?;
            held.log(Operation::Rollback { by: None, checkpoint }).await?;
            let made = held.state().record.checkpoint(checkpoint)?.created;
            held.occupants.forget_since(made);
            let restored = held.go_to(&source, checkpoint, None).await?.restored;
            held.visit();
            Ok(Done::restored(held.listed(), Some(checkpoint), restored))
        })
        .await
    }

    /// A new sandbox from a checkpoint, by default one of how it is now.
    pub(crate) async fn fork(
        &self,
        name: &str,
        source: Arc<Sandboxes>,
        checkpoint: Option<u32>,
    ) -> Result<Done> {
        // The fork's place must not be made by evicting what it copies.
        let original = self.find(name)?;
        if original.is_sealed() {
            return Err(sealed());
        }
        let visitor = Visitor::of(original, false);
        let room = in_time(&source, self.room(&source, None)).await?;
        self.operate(name, async move |held| {
            drop(visitor);
            let checkpoint = match checkpoint {
                _ if held.listed().state == Condition::Archived => return Err(not_running()),
                Some(_) => held.chosen(checkpoint)?,
                None => held.present(false).await?.number,
            };
            held.log(Operation::Fork { by: None, checkpoint }).await?;
            let (sandbox, restored) = held.restore(&source, checkpoint).await?;
            let fork = held.all.unowned(&source, &sandbox);
            held.hand_down(&fork, checkpoint).await?;
            let after = held.all.start(&fork, &source, sandbox, Some(restored), room)?;
            Ok(Done::restored(after, Some(checkpoint), Some(restored)))
        })
        .await
    }

    /// What changed in the workspace between two checkpoints: by default, from the last until now.
    pub(crate) async fn diff(
        &self,
        name: &str,
        from: Option<u32>,
        to: Option<u32>,
    ) -> Result<Vec<Change>> {
        self.operate(name, async move |held| {
            let Listed { state, base, .. } = held.listed();
            if state == Condition::Archived {
                return Err(not_running());
            }
            let from = from.or(base);
            held.log(Operation::Diff { from, to }).await?;
            let earlier = match from {
                Some(number) => held.manifest_at(number).await?,
                None => Manifest::default(),
            };
            let later = match (to, held.running()) {
                (None, Some(running)) => patiently(running.server.manifest()).await?,
                _ => held.manifest_at(held.chosen(to)?).await?,
            };
            Ok(later.changes_since(&earlier))
        })
        .await
    }

    /// Ends it unsaved, and fails its tasks. The operator's checkpoints stay.
    pub(crate) async fn kill(&self, name: &str) -> Result<Done> {
        let name = self.name(name)?;
        if let Some(command) = self.kill_command(&name).await? {
            return Ok(Done::of(Listed { state: Condition::Gone, ..command.listed(name) }));
        }
        let resident = self.find(&name)?;
        whole(async move {
            resident.log(Operation::Kill).await?;
            // First without waiting, since its guest may be what holds up another operation.
            resident.lose(Outcome::Killed);
            let held = resident.hold().await;
            resident.lose(Outcome::Killed);
            let stays = {
                let state = held.state();
                state.record.kept && !state.record.checkpoints.is_empty()
            };
            match stays {
                true => held.commit(None, |record| record.current = None).await?,
                false => held.remove().await?,
            }
            Ok(Done::of(held.listed()))
        })
        .await
    }

    /// Pauses it, packs how it is now into one file, and frees its other checkpoints.
    pub(crate) async fn archive(&self, name: &str) -> Result<Done> {
        self.operate(name, async |held| {
            let state = held.listed().state;
            let checkpoint = match state {
                Condition::Running | Condition::Paused => held.put_away().await?.number,
                _ => held.chosen(None)?,
            };
            if state != Condition::Archived {
                held.log(Operation::Archive { checkpoint }).await?;
                held.archive(checkpoint).await?;
            }
            Ok(Done::saved(held.listed(), checkpoint, state == Condition::Archived))
        })
        .await
    }

    /// Kills the sandboxes of some callers, and removes all that is saved of them. Returns how many.
    pub(crate) async fn discard(&self, by: By, is_meant: impl Fn(&Owner) -> bool) -> Result<usize> {
        let mut meant = self.all();
        meant.retain(|resident| resident.state().record.owner.as_ref().is_some_and(&is_meant));
        let count = meant.len();
        for resident in meant {
            whole(async move {
                let held = resident.hold().await;
                let is_gone = resident.state().gone;
                if is_gone { Ok(()) } else { held.delete(by).await }
            })
            .await?;
        }
        Ok(count)
    }

    /// Removes one checkpoint, or kills the sandbox and removes all that is saved of it.
    pub(crate) async fn delete(&self, name: &str, checkpoint: Option<u32>) -> Result<Done> {
        self.operate(name, async move |held| {
            let Some(number) = checkpoint else {
                return held.delete(By::Operator).await.map(|()| Done::of(held.listed()));
            };
            held.chosen(checkpoint)?;
            if held.running().is_none() && held.state().record.current == checkpoint {
                let message = "the sandbox is paused at this checkpoint; resume it first, or leave \
                               out `--checkpoint` to delete all of it";
                return Err(Kind::Failed.refuse("checkpoint_in_use", message));
            }
            let entry = held.entry(Operation::Delete { by: By::Operator, checkpoint })?;
            held.commit(Some(entry), |record| record.keep_only(|other| other != number)).await?;
            held.change(|state| state.settled = false);
            Ok(Done { checkpoint, ..Done::of(held.listed()) })
        })
        .await
    }
}

impl Resident {
    /// Counts as use, so that it is not put away under the operator's hands.
    pub(super) fn visit(&self) {
        self.change(|state| {
            state.record.used = Utc::now();
            state.visited = Some(state.record.used);
        });
    }
}

impl Held {
    /// Gives a new fork this sandbox's labels, and logs where it came from.
    pub(super) async fn hand_down(&self, fork: &Resident, checkpoint: u32) -> Result<()> {
        let labels = self.all.store.labels_of(Holder::Sandbox, &self.name).await?;
        self.all.store.add_labels(&[(Holder::Sandbox, &fork.name)], &labels, None).await?;
        fork.log(Operation::Forked { from: &self.name, checkpoint }).await
    }

    /// A save in the middle of a turn would do the rest of that turn again each time it ran.
    fn check_quiet(&self) -> Result<()> {
        let state = self.state();
        let cause = match (self.occupants.count().0 + state.unfinished, state.visitors) {
            (0, 0) => return Ok(()),
            (0, _) => {
                "a command or a copy is under way in the sandbox; try again when it has ended"
            }
            _ => "a task is working in the sandbox; try again when it has ended or waits for input",
        };
        Err(Kind::Failed.refuse("sandbox_busy", cause))
    }

    /// The checkpoint with this number, or else the latest that counts.
    fn chosen(&self, number: Option<u32>) -> Result<u32> {
        let state = self.state();
        let newest = state.record.checkpoints.last().map(|one| one.number);
        let number = number.or(state.record.base).or(newest).ok_or_else(|| {
            let message = "the sandbox has no checkpoint; `lazaret sandbox checkpoint` makes one";
            Kind::NotFound.refuse("unknown_checkpoint", message)
        })?;
        state.record.checkpoint(number).map(|one| one.number)
    }

    /// A checkpoint of how it is now, whether it is running or paused.
    async fn present(&self, pinned: bool) -> Result<Taken> {
        self.check_quiet()?;
        if self.running().is_some() {
            return self.checkpoint(By::Operator, pinned).await;
        }
        let number = self.state().record.current.ok_or_else(not_running)?;
        if pinned {
            self.check_pins(Some(number))?;
            self.confirm(By::Operator, number, true).await?;
        }
        Ok(Taken { number, skipped: true })
    }

    async fn put_away(&self) -> Result<Taken> {
        if self.running().is_some() {
            self.check_quiet()?;
            return self.pause(By::Operator).await;
        }
        let taken = self.present(false).await?;
        let entry = self.entry(Operation::Pause { by: By::Operator, checkpoint: taken.number })?;
        self.commit(Some(entry), |record| record.kept = true).await.map(|()| taken)
    }
}

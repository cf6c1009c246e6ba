//! Saves a resident to disk and brings it back.

use std::sync::Arc;
use std::time::Duration;

use chrono::Utc;
use lazaret_runtime::{Manifest, Sandbox, Saved, Tier, interpreter};

use super::record::Checkpoint;
use super::resident::{Held, Resident, Running};
use super::{Room, in_time, shelf};
use crate::agents::Sandboxes;
use crate::log::{By, Operation, Restored};
use crate::refusal::{Kind, Refusal, Result};

/// A guest takes part in a save, and must not be able to hold up the hub for ever.
const PATIENCE: Duration = Duration::from_mins(3);
/// How long an interpreter has to write its variables.
const SETTLING: Duration = Duration::from_secs(30);

#[derive(Debug, Clone, Copy)]
pub(super) struct Taken {
    pub(super) number: u32,
    /// Nothing had changed since this earlier checkpoint.
    pub(super) skipped: bool,
}

pub(super) fn not_running() -> Refusal {
    Kind::Failed.refuse(
        "sandbox_not_running",
        "the sandbox is not running; bring it back with `lazaret sandbox resume` or `rollback`",
    )
}

pub(super) fn sealed() -> Refusal {
    Kind::Failed.refuse(
        "sandbox_confidential",
        "a confidential VM cannot be entered, copied from, saved or forked: the host cannot read its \
         memory, and anything put in or taken out would void what it attested; `lazaret sandbox \
         kill` ends it",
    )
}

pub(super) async fn patiently<T>(
    work: impl Future<Output = Result<T, lazaret_runtime::Error>>,
) -> Result<T> {
    let late = |_| {
        Kind::Failed.refuse("sandbox_failed", format!("the sandbox gave no answer in {PATIENCE:?}"))
    };
    Ok(tokio::time::timeout(PATIENCE, work).await.map_err(late)??)
}

impl Resident {
    /// Saves it if anything will come back to it, and ends it.
    pub(super) async fn shut_down(self: &Arc<Self>) -> Result<()> {
        let held = self.hold().await;
        if self.running().is_none() {
            return Ok(());
        }
        if self.is_sealed() || (self.is_empty() && !self.state().record.kept) {
            return held.remove().await;
        }
        let paused = held.pause(By::Shutdown).await;
        self.change(|state| state.halt());
        paused.map(drop)
    }
}

impl Held {
    /// Erases the mark that says the last checkpoint is all there is to it.
    pub(super) async fn unsettle(&self) -> Result<()> {
        let current = self.state().record.current;
        if current.is_some() {
            self.commit(None, |record| record.current = None).await?;
        }
        self.change(|state| state.settled = false);
        Ok(())
    }

    /// Saves the running machine, unless nothing has changed. No task in it may be working.
    pub(super) async fn checkpoint(&self, by: By, pinned: bool) -> Result<Taken> {
        let running = self.running().ok_or_else(not_running)?;
        let record = self.change(|state| {
            state.settled = true;
            state.record.clone()
        });
        if record.begun {
            // Code can stall this. Its files are saved all the same.
            let settling = interpreter::settle(&running.server, !record.saves_memory);
            let _ = tokio::time::timeout(SETTLING, settling).await;
        }
        // Memory changes all the time, so what counts is whether anything has reached it.
        let comparable = if record.saves_memory { record.current } else { record.base };
        if let Some(number) = comparable
            && self.manifest_at(number).await.ok()
                == Some(patiently(running.server.manifest()).await?)
        {
            if pinned {
                self.check_pins(Some(number))?;
            }
            self.confirm(by, number, pinned).await?;
            return Ok(Taken { number, skipped: true });
        }
        if pinned {
            self.check_pins(None)?;
        }
        let (number, memory) = (record.made + 1, record.saves_memory);
        self.log(Operation::Checkpoint { by, checkpoint: number, memory, skipped: false }).await?;
        let saved = async {
            let (shelf, name) = (self.all.shelf.clone(), self.name.clone());
            let place = shelf.checkpoint(&name, number);
            shelf::apart(place.clone(), move || shelf.prepare(&name, number)).await?;
            let memory = patiently(running.server.save(&place)).await?.has_memory();
            let size = shelf::apart(place.clone(), move || Ok(shelf::size(&place))).await?;
            crate::telemetry::metrics::sandbox_saved(&self.state().record.tier, memory, size);
            let checkpoint =
                Checkpoint { number, created: Utc::now(), memory, pinned, named: false, size };
            self.commit(None, |record| {
                record.kept |= pinned;
                record.add(checkpoint.clone());
            })
            .await
        };
        if let Err(refusal) = saved.await {
            self.tidy(record).await;
            return Err(refusal);
        }
        Ok(Taken { number, skipped: false })
    }

    /// Records that an earlier checkpoint is still all there is to it.
    pub(super) async fn confirm(&self, by: By, number: u32, pinned: bool) -> Result<()> {
        let memory = self.state().record.checkpoint(number)?.memory;
        let entry =
            self.entry(Operation::Checkpoint { by, checkpoint: number, memory, skipped: true })?;
        self.commit(Some(entry), |record| {
            record.stand_at(number);
            record.kept |= pinned;
            for checkpoint in record.checkpoints.iter_mut().filter(|one| one.number == number) {
                checkpoint.pinned |= pinned;
            }
        })
        .await
    }

    /// Checks that the operator may keep one more checkpoint, or keeps this one already.
    pub(super) fn check_pins(&self, number: Option<u32>) -> Result<()> {
        let (most, state) = (self.limits().checkpoints(), self.state());
        let pins = state.record.checkpoints.iter().filter(|one| one.pinned);
        if pins.clone().count() < most || pins.clone().any(|one| Some(one.number) == number) {
            return Ok(());
        }
        let message = format!(
            "the sandbox has {most} checkpoints of yours (limits.checkpoints); drop one with \
             `lazaret sandbox delete {} --checkpoint NUMBER`",
            self.name
        );
        Err(Kind::Failed.refuse("too_many_checkpoints", message))
    }

    /// Saves the running machine and ends it. If it cannot be saved, it goes on.
    pub(super) async fn pause(&self, by: By) -> Result<Taken> {
        let taken = self.checkpoint(by, false).await?;
        let entry = self.entry(Operation::Pause { by, checkpoint: taken.number })?;
        self.commit(Some(entry), |record| record.kept |= by == By::Operator).await?;
        self.change(|state| state.halt());
        Ok(taken)
    }

    /// The running machine, restored from the current checkpoint if need be.
    pub(super) async fn wake(
        &self,
        source: &Arc<Sandboxes>,
        by: By,
        room: Option<Room>,
    ) -> Result<Arc<Running>> {
        if let Some(running) = self.running() {
            return Ok(running);
        }
        let resumable = {
            let state = self.state();
            // An archive is where it stands, even if it was killed there.
            state.record.current.or(state.record.base.filter(|_| state.record.archived))
        };
        let checkpoint = resumable.ok_or_else(|| {
            let message = "the sandbox ended after its last checkpoint; `lazaret sandbox rollback` \
                           goes back to one";
            Kind::Failed.refuse("sandbox_stopped", message)
        })?;
        self.log(Operation::Resume { by, checkpoint }).await?;
        self.go_to(source, checkpoint, room).await
    }

    /// Has it run from a checkpoint. A machine that runs it now ends only once the new one is up.
    pub(super) async fn go_to(
        &self,
        source: &Arc<Sandboxes>,
        number: u32,
        mut room: Option<Room>,
    ) -> Result<Arc<Running>> {
        if room.is_none() && !self.state().runs_from(source) {
            let owner = self.owner_key();
            room = Some(in_time(source, self.all.room(source, owner.as_deref())).await?);
        }
        let (sandbox, restored) = self.restore(source, number).await?;
        // A program that starts afresh is not the one that a checkpoint of memory would hold.
        let faithful = restored == Restored::Memory || !source.saves_memory();
        let current = faithful.then_some(number);
        let marks = {
            let state = self.state();
            (state.record.base, state.record.current)
        };
        if marks != (Some(number), current) {
            self.commit(None, |record| (record.base, record.current) = (Some(number), current))
                .await?;
        }
        self.state().settled = faithful;
        self.run_on(source, sandbox, Some(restored), room)
    }

    /// A new machine from one of its checkpoints.
    pub(super) async fn restore(
        &self,
        source: &Sandboxes,
        number: u32,
    ) -> Result<(Sandbox, Restored)> {
        if self.all.stopping.is_cancelled() {
            return Err(crate::tasks::stopping());
        }
        self.unarchive().await?;
        if source.tier == Tier::Confidential {
            return Err(sealed());
        }
        let partner = self.state().record.owner.as_ref().and_then(|owner| owner.partner.clone());
        let (sandbox, restored) =
            source.restore(&self.saved(number).await?, partner.as_deref()).await?;
        if restored == Restored::StaleMemory {
            self.log(Operation::StaleMemory { checkpoint: number }).await?;
        }
        Ok((sandbox, restored))
    }

    pub(super) async fn manifest_at(&self, number: u32) -> Result<Manifest> {
        Ok(self.saved(number).await?.manifest().clone())
    }

    async fn saved(&self, number: u32) -> Result<Saved> {
        self.state().record.checkpoint(number)?;
        let place = self.all.shelf.checkpoint(&self.name, number);
        let opening = tokio::task::spawn_blocking(move || Saved::open(&place));
        Ok(opening.await.map_err(Refusal::internal)??)
    }

    /// Packs one checkpoint into the archive, and frees all the others.
    pub(super) async fn archive(&self, number: u32) -> Result<()> {
        let (shelf, name) = (self.all.shelf.clone(), self.name.clone());
        let file = shelf.archive(&name);
        let size = shelf::apart(file.clone(), move || shelf.pack(&name, number)).await?;
        let object = self.all.store.put_archive(&self.name, &file).await?;
        self.commit(None, |record| {
            record.keep_only(|other| other == number);
            record.stand_at(number);
            record.checkpoints.iter_mut().for_each(|only| only.size = size);
            (record.archived, record.kept, record.object) = (true, true, object.clone());
        })
        .await
    }

    async fn unarchive(&self) -> Result<()> {
        let archived = {
            let state = self.state();
            state.record.checkpoints.first().filter(|_| state.record.archived).map(|one| one.number)
        };
        let Some(number) = archived else { return Ok(()) };
        let (shelf, name, object) =
            (self.all.shelf.clone(), self.name.clone(), self.state().record.object.clone());
        if let Some(object) = object {
            shelf
                .make_folder(&name)
                .map_err(|error| Refusal::file(&shelf.archive(&name), error))?;
            self.all.store.get_archive(&object, &shelf.archive(&name)).await?;
        }
        let size = shelf::apart(shelf.archive(&name), move || shelf.unpack(&name, number)).await?;
        self.commit(None, |record| {
            record.checkpoints.iter_mut().for_each(|only| only.size = size);
            (record.archived, record.object) = (false, None);
        })
        .await
    }
}

//! The sandboxes that outlive one command: those in which an A2A server lives across a caller's
//! tasks, and those that the operator spawns. Each has a name that it keeps whether it is running or
//! saved to disk.
//!
//! One rule keeps a restart from repeating an outside effect: a record names a checkpoint as
//! `current` only while nothing has reached the sandbox since, and that mark is erased on disk
//! before the next turn may start.

mod caretaker;
mod commands;
mod contexts;
mod lease;
mod listing;
mod moving;
mod operations;
mod record;
mod resident;
mod saving;
mod shelf;
mod visits;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};

use futures_util::{StreamExt, stream};
use tokio::sync::OwnedSemaphorePermit;
use tokio_util::sync::CancellationToken;

pub(crate) use commands::Enrolled;
pub(crate) use lease::{Lease, Tenancy};
pub(crate) use listing::{Condition, Done, Listed};
pub(crate) use record::{Checkpoint, Owner};
use record::{Home, Record};
use resident::Resident;
pub(crate) use resident::Running;
use shelf::Shelf;
pub(crate) use visits::Receipt;

use super::Sandboxes;
use crate::admission::Admission;
use crate::locked::Locked;
use crate::refusal::{Kind, Refusal, Result};
use crate::state::Folder;
use crate::store::Store;
use crate::text;

const SAVED_AT_ONCE: usize = 4;
/// The least of a name that may stand for it.
const SHORTEST_NAME: usize = 4;

#[derive(Debug)]
pub(crate) struct Residents {
    store: Store,
    admission: Arc<Admission>,
    shelf: Shelf,
    /// Taken before any resident's own state.
    index: Mutex<Index>,
    stopping: CancellationToken,
}

#[derive(Debug, Default)]
struct Index {
    named: HashMap<String, Arc<Resident>>,
    /// Those that still take new tasks.
    homes: HashMap<Home, Arc<Resident>>,
    commands: HashMap<String, commands::Command>,
}

/// A place among the sandboxes that an agent may have running.
#[derive(Debug)]
struct Room {
    _permit: OwnedSemaphorePermit,
    /// Last, so that waiters wake only when the place is free.
    _leaving: lease::Leaving,
}

impl Residents {
    /// Takes up what earlier hubs saved, and removes what they left half made.
    pub(crate) async fn open(
        folder: &Folder,
        store: Store,
        admission: Arc<Admission>,
    ) -> Result<Arc<Self>> {
        let stored = store.sandboxes().await?;
        let mut records =
            stored.iter().map(|text| Record::read(text)).collect::<Result<Vec<_>>>()?;
        let shelf = Shelf::open(folder.path(), &mut records)?;
        let (index, stopping) = Default::default();
        let this = Arc::new(Self { store, admission, shelf, index, stopping });
        records.sort_by_key(|record| record.used);
        for mut record in records {
            // What it was doing when the hub died is lost, so its context starts anew.
            record.at_home &= record.current.is_some();
            this.index().add(&Resident::stored(&this, record));
        }
        Ok(this)
    }

    /// Starts looking after what was saved. The tasks that wait must be back in their places.
    pub(crate) fn tend(&self) {
        self.all().iter().for_each(Resident::look_after);
    }

    /// Whether this sandbox is saved just as its last turn left it.
    pub(crate) fn is_resumable(&self, name: &str) -> bool {
        self.index().named.get(name).is_some_and(|one| one.state().record.current.is_some())
    }

    /// Saves the sandboxes in which tasks wait or that the operator keeps, and ends the others.
    pub(crate) async fn stop(&self) {
        self.stopping.cancel();
        let stop = async |resident: Arc<Resident>| {
            if let Err(refusal) = resident.shut_down().await {
                tracing::error!(sandbox = resident.name, "cannot save a sandbox: {refusal}");
            }
        };
        let stopping: Vec<_> = self.all().into_iter().map(stop).collect();
        stream::iter(stopping).buffer_unordered(SAVED_AT_ONCE).count().await;
    }

    /// The whole name of the sandbox that the operator means.
    fn name(&self, given: &str) -> Result<String> {
        let index = self.index();
        let all = index.named.keys().chain(index.commands.keys());
        let mut like = all.filter(|name| given.len() >= SHORTEST_NAME && name.starts_with(given));
        match (like.next(), like.next()) {
            (Some(name), None) => Ok(name.clone()),
            (Some(_), Some(_)) => Err(Kind::Usage.refuse(
                "ambiguous_sandbox",
                format!("several names start with {}; give more of it", text::quote(given)),
            )),
            (None, _) => Err(unknown(given)),
        }
    }

    fn find(&self, given: &str) -> Result<Arc<Resident>> {
        let name = self.name(given)?;
        self.index().named.get(&name).cloned().ok_or_else(|| {
            let message = "this sandbox runs one command, and can only be listed and killed; \
                           `lazaret sandbox spawn` makes one like it";
            Kind::Failed.refuse("sandbox_runs_command", message)
        })
    }

    /// Waits until the agent may have one more running, and evicts an idle one if that helps.
    async fn room(&self, source: &Arc<Sandboxes>, newcomer: Option<&str>) -> Result<Room> {
        loop {
            let left = source.left.notified();
            if let Some(room) = self.room_unless(source, newcomer, left).await? {
                return Ok(room);
            }
        }
    }

    async fn room_unless(
        &self,
        source: &Arc<Sandboxes>,
        newcomer: Option<&str>,
        changed: impl Future<Output = ()>,
    ) -> Result<Option<Room>> {
        if source.room.available_permits() == 0 {
            self.evict(|state| state.runs_from(source), newcomer);
        }
        tokio::select! {
            biased;
            permit = source.room.clone().acquire_owned() => {
                let _leaving = lease::Leaving(source.left.clone());
                Ok(Some(Room { _permit: permit.map_err(Refusal::internal)?, _leaving }))
            }
            () = self.stopping.cancelled() => Err(crate::tasks::stopping()),
            () = changed => Ok(None),
        }
    }

    pub(super) fn evict_from_a_gpu(&self) {
        self.evict(|state| state.running().is_some_and(|vm| !vm.facts.gpus.is_empty()), None);
    }

    /// Picks the sandbox that has been idle longest, taking the newcomer's own before anyone else's.
    /// One that would not be saved comes last.
    fn evict(&self, will_do: impl Fn(&resident::State) -> bool, newcomer: Option<&str>) {
        let index = self.index();
        let idle = index.named.values().filter_map(|resident| {
            let state = resident.state();
            let others = Some(state.record.owner.as_ref()?.key.as_str()) != newcomer;
            let is_idle = will_do(&state) && state.visitors == 0 && resident.is_empty();
            let rank = (state.failed.is_some(), !state.evicted, others, state.record.used);
            is_idle.then_some((rank, resident))
        });
        if let Some((_, resident)) = idle.min_by_key(|(rank, _)| *rank) {
            resident.change(|state| state.evicted = true);
        }
    }

    fn all(&self) -> Vec<Arc<Resident>> {
        self.index().named.values().cloned().collect()
    }

    fn index(&self) -> MutexGuard<'_, Index> {
        self.index.locked()
    }
}

impl Index {
    fn add(&mut self, resident: &Arc<Resident>) {
        let home = resident.state().record.home();
        if let Some(before) = home.and_then(|home| self.homes.insert(home, resident.clone())) {
            before.change(|state| state.record.at_home = false);
        }
        self.named.insert(resident.name.clone(), resident.clone());
    }

    /// Gives a sandbox no more tasks.
    fn retire(&mut self, resident: &Resident) {
        resident.change(|state| {
            if let Some(home) = state.record.home() {
                self.homes.remove(&home);
            }
            state.record.at_home = false;
        });
    }
}

fn unknown(name: &str) -> Refusal {
    let message = format!("there is no sandbox {}; see `lazaret sandbox list`", text::quote(name));
    Kind::NotFound.refuse("unknown_sandbox", message)
}

/// Gives up on something that waits for room once the agent's `timeout` has passed.
async fn in_time<T>(source: &Sandboxes, waiting: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(source.limits.resolve().timeout, waiting).await.map_err(|_| {
        Kind::Busy
            .refuse("no_sandbox", "all of the agent's sandboxes stayed busy (limits.sandboxes)")
    })?
}

/// Runs work to its end even if whoever asked for it stops waiting, so nothing is left half done.
async fn whole<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    tokio::spawn(work).await.map_err(Refusal::internal)?
}

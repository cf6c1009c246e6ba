//! One named sandbox: its record, the machine that runs it just now, and the tasks that are in it.

use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Duration;

use chrono::{DateTime, Utc};
use lazaret_provenance::Entry;
use lazaret_runtime::{Event, Facts, Outcome, Sandbox, Server};
use tokio::sync::{Notify, OwnedMutexGuard, SetOnce};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::record::Record;
use super::{Residents, Room, shelf};
use crate::agents::{Gateway, Notice, Observer, Sandboxes, Used};
use crate::config::Limits;
use crate::governance::{Occupants, Presence};
use crate::locked::Locked;
use crate::log::{self, Operation, Restored};
use crate::peer::Connections;
use crate::refusal::{Refusal, Result};

/// The unit in which `/proc` gives processor time.
const TICK: Duration = Duration::from_millis(10);

#[derive(Debug)]
pub(super) struct Resident {
    pub(super) name: String,
    pub(super) agent: String,
    pub(super) all: Arc<Residents>,
    pub(super) occupants: Occupants,
    pub(super) observer: Observer,
    /// Held to save, restore or end it, and to let a turn start.
    turn: Arc<tokio::sync::Mutex<()>>,
    /// Wakes its caretaker.
    pub(super) changed: Notify,
    /// Cancelled once it has served its caller for as long as it may.
    pub(super) aged: CancellationToken,
    state: Mutex<State>,
}

#[derive(Debug)]
pub(super) struct State {
    pub(super) record: Record,
    /// The store has a row for it. One that is never saved costs no write.
    stored: bool,
    running: Option<(Arc<Running>, Room)>,
    /// Set when it ends other than by being saved, for the tasks that are in it then.
    pub(super) lost: Arc<SetOnce<Outcome>>,
    /// What its earlier machines used.
    past: Used,
    /// The last reading of all that it has used, and when that began.
    reading: Option<(Instant, Used)>,
    /// The processor time that an interpreter had used when its last order ended.
    pub(super) accounted: Option<u64>,
    /// The hub has tried to checkpoint it since it last changed.
    pub(super) settled: bool,
    /// Its place is needed.
    pub(super) evicted: bool,
    /// Its worker is being drained.
    pub(super) is_leaving: bool,
    /// The tasks that have a message and wait for their turn.
    pub(super) arriving: usize,
    /// The turns that the hub has cut short, and has yet to hear the end of.
    pub(super) unfinished: usize,
    /// How often in a row the hub has failed to pause it, and when it last did.
    pub(super) failed: Option<(u32, Instant)>,
    /// The operator's commands and copies that are under way.
    pub(super) visitors: usize,
    /// When the operator last used it.
    pub(super) visited: Option<DateTime<Utc>>,
    /// The tasks that go on waiting while the hub stops.
    pub(super) parked: Vec<Presence>,
    pub(super) has_caretaker: bool,
    pub(super) gone: bool,
}

/// One machine, from its start or restoration until it is saved or lost.
#[derive(Debug)]
pub(crate) struct Running {
    pub(crate) server: Arc<Server>,
    pub(crate) connections: Arc<Connections>,
    pub(crate) gateway: Arc<Gateway>,
    pub(crate) facts: Facts,
    pub(crate) restored: Option<Restored>,
    /// When it reaches its maximum age.
    pub(super) expires: Instant,
    pub(super) started: Instant,
    pub(super) unloaded: CancellationToken,
    pub(super) source: Weak<Sandboxes>,
}

/// Proof that nothing else is saving, restoring or ending a resident.
pub(super) struct Held {
    resident: Arc<Resident>,
    _turn: OwnedMutexGuard<()>,
}

impl std::ops::Deref for Held {
    type Target = Arc<Resident>;

    fn deref(&self) -> &Arc<Resident> {
        &self.resident
    }
}

impl State {
    pub(super) fn running(&self) -> Option<&Arc<Running>> {
        self.running.as_ref().map(|(running, _)| running)
    }

    pub(super) fn runs_from(&self, source: &Arc<Sandboxes>) -> bool {
        self.running().is_some_and(|running| running.source.as_ptr() == Arc::as_ptr(source))
    }

    /// Has whoever waits for room look again for a sandbox to evict.
    pub(super) fn reconsider_eviction(&mut self) {
        self.evicted = false;
        if let Some(source) = self.running().and_then(|running| running.source.upgrade()) {
            source.left.notify_waiters();
        }
    }

    /// Ends the machine, and returns its place.
    pub(super) fn halt(&mut self) -> Option<Room> {
        let (running, room) = self.running.take()?;
        self.past = self.past.plus(Used::of(running.server.usage()));
        self.record.ran += running.started.elapsed();
        (self.evicted, self.is_leaving, self.failed) = (false, false, None);
        running.server.kill();
        Some(room)
    }
}

impl Resident {
    pub(super) fn new(all: &Arc<Residents>, record: Record, observer: Observer) -> Arc<Self> {
        let (name, agent) = (record.name.clone(), record.agent.clone());
        let state = State {
            record,
            stored: false,
            running: None,
            lost: Arc::default(),
            past: Used::default(),
            reading: None,
            accounted: None,
            settled: false,
            evicted: false,
            is_leaving: false,
            arriving: 0,
            unfinished: 0,
            failed: None,
            visitors: 0,
            visited: None,
            parked: Vec::new(),
            has_caretaker: false,
            gone: false,
        };
        let (occupants, turn, changed, aged) = Default::default();
        let (all, state) = (all.clone(), Mutex::new(state));
        Arc::new(Self { name, agent, all, occupants, observer, turn, changed, aged, state })
    }

    pub(super) fn stored(all: &Arc<Residents>, record: Record) -> Arc<Self> {
        let resident = Self::new(all, record, Observer::Console);
        resident.state().stored = true;
        resident
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.state.locked()
    }

    pub(super) fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut self.state());
        self.changed.notify_one();
        result
    }

    pub(super) fn running(&self) -> Option<Arc<Running>> {
        self.state().running().cloned()
    }

    pub(super) fn is_sealed(&self) -> bool {
        self.state().record.is_sealed()
    }

    pub(super) fn owner_key(&self) -> Option<String> {
        self.state().record.owner.as_ref().map(|owner| owner.key.clone())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.occupants.count() == (0, 0)
    }

    /// The agent's limits as they are now.
    pub(super) fn limits(&self) -> Limits {
        let config = self.all.admission.changes().borrow().clone();
        config.agents.get(&self.agent).map(|agent| agent.limits.clone()).unwrap_or_default()
    }

    /// All that it has used since the hub started.
    pub(super) fn used(&self) -> Used {
        let (past, running) = {
            let state = self.state();
            (state.past, state.running().cloned())
        };
        let now = Instant::now();
        let used = past.plus(Used::of(running.and_then(|running| running.server.usage())));
        self.state().reading = Some((now, used));
        used
    }

    /// The same for a task that comes or goes. A reading walks `/proc`, so while others are at work,
    /// who will be there for a later one, a very recent one will do.
    pub(super) fn used_lately(&self, others_work: bool) -> Used {
        let now = Instant::now();
        let recent = self.state().reading.filter(|(at, _)| others_work && now < *at + TICK);
        recent.map_or_else(|| self.used(), |(_, used)| used)
    }

    pub(super) async fn hold(self: &Arc<Self>) -> Held {
        Held { _turn: self.turn.clone().lock_owned().await, resident: self.clone() }
    }

    /// Has this machine run it from now on, in place of any other. `room` may be left out only then.
    pub(super) fn run_on(
        self: &Arc<Self>,
        source: &Arc<Sandboxes>,
        sandbox: Sandbox,
        restored: Option<Restored>,
        room: Option<Room>,
    ) -> Result<Arc<Running>> {
        let facts = sandbox.facts().clone();
        if restored.is_some() {
            self.occupants.restore();
        }
        let gateway = source.gateway(&self.name, self.observer.clone(), self.occupants.clone());
        let server = Arc::new(sandbox.serve(gateway.egress())?);
        let running = self.change(|state| {
            let before = state.halt();
            let room = room.or(before).ok_or_else(super::saving::not_running)?;
            let record = &mut state.record;
            (record.tier, record.saves_memory) = (facts.tier.to_string(), source.saves_memory());
            // Age bounds how long one sandbox serves a caller. The operator's starts over.
            let ran = record.owner.as_ref().map(|_| record.ran).unwrap_or_default();
            let started = Instant::now();
            let running = Arc::new(Running {
                connections: Connections::to(server.clone()),
                server,
                gateway: gateway.clone(),
                facts,
                restored,
                expires: started + source.limits.age().saturating_sub(ran),
                started,
                unloaded: source.unloaded.clone(),
                source: Arc::downgrade(source),
            });
            state.running = Some((running.clone(), room));
            Ok::<_, Refusal>(running)
        })?;
        if restored.is_some() {
            // Its other tasks may be waiting for room in which to wake it.
            source.left.notify_waiters();
        }
        tokio::spawn(self.clone().watch(running.clone(), gateway));
        Ok(running)
    }

    /// Relays what the machine prints, and takes its end as a loss unless the hub ended it.
    async fn watch(self: Arc<Self>, running: Arc<Running>, gateway: Arc<Gateway>) {
        let relay = async {
            while let Some(Event::Stdout(bytes) | Event::Stderr(bytes)) =
                running.server.output().await
            {
                gateway.tell(Notice::printed(&bytes)).await;
            }
        };
        let ended = async {
            let outcome = running.server.ended().await;
            if self.running().is_some_and(|now| Arc::ptr_eq(&now, &running)) {
                self.lose(outcome);
            }
        };
        tokio::join!(relay, ended);
    }

    /// Ends the machine unsaved, and with it the tasks that are here.
    pub(super) fn lose(&self, outcome: Outcome) {
        self.all.index().retire(self);
        self.change(|state| {
            state.halt();
            let _ = std::mem::take(&mut state.lost).set(outcome);
        });
    }

    pub(super) fn entry(&self, operation: Operation<'_>) -> Result<Entry> {
        log::Event::Lifecycle { sandbox: &self.name, agent: &self.agent, operation }.entry()
    }

    pub(super) async fn log(&self, operation: Operation<'_>) -> Result<()> {
        self.all.store.log(self.entry(operation)?).await
    }
}

impl Held {
    /// Changes the record on disk, then in memory, and then removes the files that it has let go.
    pub(super) async fn commit(
        &self,
        entry: Option<Entry>,
        change: impl Fn(&mut Record),
    ) -> Result<()> {
        let (mut record, running) = {
            let state = self.state();
            (state.record.clone(), state.running().cloned())
        };
        let (before, object) =
            ((record.checkpoints.clone(), record.archived), record.object.clone());
        change(&mut record);
        record.ran += running.map(|running| running.started.elapsed()).unwrap_or_default();
        let text = serde_json::to_string(&record).map_err(Refusal::internal)?;
        let archive = (object.as_deref(), record.object.as_deref());
        self.all.store.put_sandbox(self.name.clone(), Some(text), archive, entry).await?;
        self.change(|state| {
            change(&mut state.record);
            state.stored = true;
        });
        if (&before.0, before.1) != (&record.checkpoints, record.archived) {
            self.tidy(record).await;
        }
        Ok(())
    }

    /// Ends it, and removes every trace but the log's.
    pub(super) async fn remove(&self) -> Result<()> {
        self.lose(Outcome::Killed);
        let (stored, object) = self.change(|state| (state.stored, state.record.object.clone()));
        if stored {
            self.all
                .store
                .put_sandbox(self.name.clone(), None, (object.as_deref(), None), None)
                .await?;
        }
        self.all.index().named.remove(&self.name);
        let record = self.change(|state| {
            state.gone = true;
            state.record.keep_only(|_| false);
            stored.then(|| state.record.clone())
        });
        if let Some(record) = record {
            self.tidy(record).await;
        }
        if object.is_some() {
            // The hub's housekeeping makes up for a failure.
            let _ = self.all.store.sweep_objects().await;
        }
        Ok(())
    }

    pub(super) async fn tidy(&self, record: Record) {
        let shelf = self.all.shelf.clone();
        let tidy = move || {
            shelf.tidy(&record);
            Ok(())
        };
        let _ = shelf::apart(Default::default(), tidy).await;
    }
}

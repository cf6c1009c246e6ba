//! One task's place in a resident, which it keeps while the sandbox is saved and restored.

use std::sync::Arc;

use chrono::Utc;
use lazaret_runtime::Outcome;
use tokio::sync::{Notify, OwnedMutexGuard, OwnedSemaphorePermit, SetOnce};
use tokio::time::Instant;

use super::record::{Home, Owner, Record};
use super::resident::{Held, Resident, Running};
use super::{Index, Residents, Room, in_time, whole};
use crate::agents::{Observer, Sandboxes, Used};
use crate::governance::{Mandate, Presence};
use crate::log::By;
use crate::refusal::{Kind, Refusal, Result};

/// Whom a task may share its sandbox with.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Tenancy {
    /// Its owner's other tasks.
    Shared,
    Alone,
    /// Alone, and within the half of the sandboxes that strangers may take.
    Anonymous,
}

#[derive(Debug)]
pub(crate) struct Lease {
    pub(super) resident: Arc<Resident>,
    pub(super) source: Arc<Sandboxes>,
    /// `None` only once it is parked.
    presence: Option<Presence>,
    lost: Arc<SetOnce<Outcome>>,
    arriving: bool,
    resting: bool,
    shared: bool,
    /// When the task came, and what the sandbox had used by then.
    came: (Instant, Used),
    /// What the task used before the hub last started.
    earlier: Used,
    _share: Option<OwnedSemaphorePermit>,
    /// Last, so that waiters wake only when the place is free.
    _leaving: Leaving,
}

/// Outlasts the lease of a task that the hub has ended. If that cut a turn short, the sandbox is not
/// saved until this is dropped, since the agent is still in the middle of that turn.
#[derive(Debug)]
pub(crate) struct Aftermath {
    resident: Arc<Resident>,
    unfinished: bool,
}

impl Aftermath {
    /// Gives the sandbox no more tasks.
    pub(crate) fn retire(&self) {
        self.resident.all.index().retire(&self.resident);
    }
}

impl Drop for Aftermath {
    fn drop(&mut self) {
        self.resident.change(|state| state.unfinished -= usize::from(self.unfinished));
    }
}

#[derive(Debug)]
pub(super) struct Leaving(pub(super) Arc<Notify>);

impl Drop for Leaving {
    fn drop(&mut self) {
        self.0.notify_waiters();
    }
}

impl Residents {
    /// A place for a new task. It waits while the agent has all the sandboxes that it may, and none
    /// is idle.
    pub(crate) async fn lease(
        self: &Arc<Self>,
        source: &Arc<Sandboxes>,
        (owner, tenancy): (Owner, Tenancy),
        task: &Arc<Mandate>,
        observer: Observer,
    ) -> Result<Lease> {
        let shared = tenancy == Tenancy::Shared;
        let home = shared.then(|| owner.home(&source.agent));
        let join = |index: &mut Index| {
            let resident = index.at_home(home.as_ref()?, source)?;
            resident.state().record.owner = Some(owner.clone());
            Some(Lease::new(resident, source, task, shared).arriving())
        };
        let leasing = async {
            let share = match tenancy {
                Tenancy::Anonymous => Some(source.strangers.clone().acquire_owned().await),
                _ => None,
            };
            let room = loop {
                let left = source.left.notified();
                if let Some(lease) = join(&mut self.index()) {
                    return Ok(lease);
                }
                if let Some(room) = self.room_unless(source, Some(&owner.key), left).await? {
                    break room;
                }
            };
            // Another task of the same home may be quicker, and may have taken the only GPU.
            let mut fresh = std::pin::pin!(source.fresh(owner.partner.as_deref()));
            let sandbox = loop {
                let changed = source.left.notified();
                if let Some(lease) = join(&mut self.index()) {
                    return Ok(lease);
                }
                tokio::select! {
                    biased;
                    sandbox = &mut fresh => break sandbox?,
                    () = changed => {}
                }
            };
            let mut index = self.index();
            if let Some(lease) = join(&mut index) {
                return Ok(lease);
            }
            let record =
                Record::new(&sandbox.facts().id, &source.agent, Some(owner.clone()), shared);
            let resident = Resident::new(self, record, observer);
            resident.run_on(source, sandbox, None, Some(room))?;
            index.add(&resident);
            source.left.notify_waiters();
            let mut lease = Lease::new(resident.clone(), source, task, shared).arriving();
            lease._share = share.transpose().map_err(Refusal::internal)?;
            resident.look_after();
            Ok(lease)
        };
        let mut lease = in_time(source, leasing).await?;
        let busy = lease.resident.occupants.count().0 + lease.resident.state().arriving;
        lease.came.1 = lease.resident.used_lately(busy > 1);
        Ok(lease)
    }

    /// The place of a task that was waiting in this sandbox when the hub last stopped.
    pub(crate) fn lease_again(
        &self,
        source: &Arc<Sandboxes>,
        name: &str,
        task: &Arc<Mandate>,
        earlier: Used,
    ) -> Option<Lease> {
        let resident = self.index().named.get(name).cloned()?;
        let is_stranger = resident.state().record.owner.as_ref()?.pass.is_anonymous();
        let mut lease = Lease::new(resident, source, task, earlier.shared);
        lease._share =
            is_stranger.then(|| source.strangers.clone().try_acquire_owned().ok()).flatten();
        lease.earlier = earlier;
        Some(lease)
    }
}

impl Index {
    /// The resident of a home, unless it runs an earlier load of the agent.
    fn at_home(&mut self, home: &Home, source: &Arc<Sandboxes>) -> Option<Arc<Resident>> {
        let resident = self.homes.get(home)?.clone();
        let state = resident.state();
        let is_outdated = state.running().is_some() && !state.runs_from(source);
        drop(state);
        if is_outdated {
            self.retire(&resident);
        }
        (!is_outdated).then_some(resident)
    }
}

impl Lease {
    /// The task comes in as one that waits, so it opens no way out before [`Lease::work`].
    fn new(
        resident: Arc<Resident>,
        source: &Arc<Sandboxes>,
        task: &Arc<Mandate>,
        shared: bool,
    ) -> Self {
        let (presence, lost) = resident.change(|state| {
            if state.evicted {
                state.reconsider_eviction();
            }
            state.record.used = Utc::now();
            (resident.occupants.enter(task, true), state.lost.clone())
        });
        Self {
            resident,
            source: source.clone(),
            presence: Some(presence),
            lost,
            arriving: false,
            resting: true,
            shared,
            came: (Instant::now(), Used::default()),
            earlier: Used::default(),
            _share: None,
            _leaving: Leaving(source.left.clone()),
        }
    }

    fn arriving(mut self) -> Self {
        self.set_arriving(true);
        self
    }

    /// Keeps the sandbox from being saved for a task that is only waiting for its turn.
    fn set_arriving(&mut self, arriving: bool) {
        match (std::mem::replace(&mut self.arriving, arriving), arriving) {
            (false, true) => self.resident.state().arriving += 1,
            (true, false) => self.resident.change(|state| state.arriving -= 1),
            _ => {}
        }
    }

    pub(crate) fn name(&self) -> &str {
        &self.resident.name
    }

    /// Gives the sandbox and its tasks one another's labels.
    pub(crate) async fn share_labels(&self) -> Result<()> {
        self.resident.occupants.taint(self.name(), &Default::default(), "sandbox").await
    }

    /// Waits until no other task that must work alone is at work here.
    pub(crate) fn floor(&self) -> impl Future<Output = OwnedMutexGuard<()>> + use<> {
        let occupants = self.resident.occupants.clone();
        async move { occupants.floor().await }
    }

    pub(crate) fn is_resting(&self) -> bool {
        self.resting
    }

    /// Has the sandbox running, with its way out still closed, and keeps it so for this task's turn.
    pub(crate) async fn wake(&mut self) -> Result<Arc<Running>> {
        self.set_arriving(true);
        let woken = self.awake().await.map(|(_, running)| running);
        woken.inspect_err(|_| self.set_arriving(false))
    }

    /// Lets a turn start: the sandbox is running, no save of it counts as current any longer, and
    /// only then is its way out open.
    pub(crate) async fn work(&mut self) -> Result<Arc<Running>> {
        let (mut held, running) = self.awake().await?;
        if held.state().record.current.is_some() {
            held = whole(async move { held.unsettle().await.map(|()| held) }).await?;
        }
        held.state().settled = false;
        self.share_labels().await?;
        self.set_resting(false);
        Ok(running)
    }

    async fn awake(&self) -> Result<(Held, Arc<Running>)> {
        let mut room = None;
        let held = loop {
            let held = self.resident.hold().await;
            if let Some(outcome) = self.lost.get() {
                return Err(Kind::Failed.refuse("sandbox_failed", outcome));
            }
            if let Some(running) = held.running() {
                return Ok((held, running));
            }
            if room.is_some() {
                break held;
            }
            // Without the lock, so that the operator and a revocation need not wait too.
            drop(held);
            room = in_time(&self.source, self.room()).await?;
        };
        let source = self.source.clone();
        let waking = whole(Box::pin(async move {
            held.wake(&source, By::Message, room).await.map(|running| (held, running))
        }));
        // The cause may name the hub's files.
        waking.await.map_err(|refusal| match refusal.kind {
            Kind::Busy | Kind::Internal => refusal,
            _ => {
                give_up_on(&self.resident, &refusal);
                Kind::Failed.refuse("sandbox_failed", "the sandbox could not be resumed")
            }
        })
    }

    /// A place for the sandbox, unless it has been woken or lost meanwhile.
    async fn room(&self) -> Result<Option<Room>> {
        let (Self { resident, source, lost, .. }, owner) = (self, self.resident.owner_key());
        loop {
            let left = source.left.notified();
            if lost.initialized() || resident.running().is_some() {
                return Ok(None);
            }
            let changed = async {
                tokio::select! {
                    () = left => {}
                    _ = lost.wait() => {}
                }
            };
            if let Some(room) = resident.all.room_unless(source, owner.as_deref(), changed).await? {
                return Ok(Some(room));
            }
        }
    }

    /// Closes the way out for this task. Where memory cannot be saved, the workspace is saved now.
    pub(crate) async fn rest(&mut self) {
        if !self.resting {
            self.set_resting(true);
            let resident = self.resident.clone();
            let _ = tokio::spawn(async move { resident.hold().await.settle().await }).await;
        }
    }

    fn set_resting(&mut self, resting: bool) {
        self.resting = resting;
        self.resident.change(|state| {
            state.arriving -= usize::from(std::mem::take(&mut self.arriving));
            state.record.used = Utc::now();
            self.presence.iter().for_each(|presence| presence.set_resting(resting));
        });
    }

    /// Returns when the sandbox has ended without being saved.
    pub(crate) async fn lost(&self) -> Outcome {
        self.lost.wait().await.clone()
    }

    pub(crate) async fn denied_too_often(&self) {
        self.resident.occupants.denied_too_often().await;
    }

    /// Returns when the sandbox has run for as long as it may.
    pub(crate) async fn aged(&self) {
        self.resident.aged.cancelled().await;
    }

    pub(crate) fn used(&self) -> Used {
        let others_work = self.resident.occupants.count().0 > usize::from(!self.resting);
        let here =
            self.resident.used_lately(others_work).since(self.came.1).over(self.came.0.elapsed());
        self.earlier.plus(Used { shared: self.shared, ..here })
    }

    pub(crate) fn aftermath(&self) -> Aftermath {
        let unfinished = !self.resting;
        self.resident.state().unfinished += usize::from(unfinished);
        Aftermath { resident: self.resident.clone(), unfinished }
    }

    /// Whether this machine still runs the sandbox, and will serve another task after this one.
    pub(crate) fn is_outlived_by(&self, machine: &Arc<Running>) -> bool {
        let state = self.resident.state();
        let (working, resting) = self.resident.occupants.count();
        state.running().is_some_and(|now| Arc::ptr_eq(now, machine))
            && (state.record.at_home || working + resting > 1)
    }

    /// Leaves the task in its place while the hub stops, so that the sandbox is saved for it.
    pub(crate) fn park(mut self) {
        let presence = self.presence.take();
        self.resident.state().parked.extend(presence);
    }
}

/// A sandbox that cannot be resumed would otherwise fail its owner's every later task.
fn give_up_on(resident: &Resident, refusal: &Refusal) {
    tracing::error!(sandbox = resident.name, "cannot resume a sandbox: {refusal}");
    resident.lose(Outcome::Fault("it could not be resumed".into()));
}

impl Drop for Lease {
    fn drop(&mut self) {
        let presence = self.presence.take();
        self.resident.change(|state| {
            drop(presence);
            state.arriving -= usize::from(self.arriving);
            state.record.used = Utc::now();
        });
    }
}

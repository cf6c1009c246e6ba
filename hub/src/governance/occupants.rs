//! The tasks in a sandbox. They stay in it while one machine takes over from another, its way out is
//! open only while one of them is working, and they all share its labels.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use chrono::{DateTime, Utc};
use tokio::sync::{Mutex as Floor, OwnedMutexGuard};
use tokio_util::sync::CancellationToken;

use super::{Governor, Journal, Mandate};
use crate::locked::Locked;
use crate::refusal::Result;
use crate::store::{Holder, Labels};

/// Each denial is a log entry for good, so a sandbox that earns more than this loses its tasks.
pub(crate) const MOST_DENIALS: u32 = 1000;

#[derive(Debug, Clone, Default)]
pub(crate) struct Occupants(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    occupancy: Mutex<Occupancy>,
    /// The sandbox's labels that are on disk, once they have been read.
    kept: tokio::sync::Mutex<Option<Labels>>,
    floor: Arc<Floor<()>>,
    /// That of the latest machine.
    journal: Mutex<Weak<Journal>>,
}

#[derive(Debug, Default)]
struct Occupancy {
    /// Oldest first.
    tasks: Vec<Arc<Mandate>>,
    /// Those of the tasks that wait for input.
    resting: HashSet<String>,
    labels: Labels,
    /// It comes from a save, and may have more labels on disk.
    has_unread_labels: bool,
    /// Ends the connections when the last task that was working waits or leaves.
    closed: CancellationToken,
    denials: u32,
    denied_too_often: CancellationToken,
}

/// Keeps the way out open for one task.
#[derive(Debug)]
pub(crate) struct Presence {
    occupants: Occupants,
    task: Arc<Mandate>,
}

impl Occupants {
    pub(crate) fn enter(&self, task: &Arc<Mandate>, resting: bool) -> Presence {
        let journal = self.journal();
        let _page = journal.as_deref().map(Journal::turn_page);
        let mut occupancy = self.lock();
        occupancy.tasks.push(task.clone());
        occupancy.resting.extend(resting.then(|| task.trail.task.clone()));
        occupancy.spread(&Labels::new());
        Presence { occupants: self.clone(), task: task.clone() }
    }

    /// Has this journal turn its page whenever a task comes or goes.
    pub(super) fn keep(&self, journal: &Arc<Journal>) {
        *self.0.journal.locked() = Arc::downgrade(journal);
    }

    fn journal(&self) -> Option<Arc<Journal>> {
        self.0.journal.locked().upgrade()
    }

    /// The sandbox is about to go on from a save.
    pub(crate) fn restore(&self) {
        let are_read = self.0.kept.try_lock().is_ok_and(|kept| kept.is_some());
        self.lock().has_unread_labels = !are_read;
    }

    /// False only if the sandbox is known to hold no labelled data.
    pub(super) fn may_be_labelled(&self, governor: &Governor) -> bool {
        let mut occupancy = self.lock();
        !occupancy.spread(&Labels::new()).is_empty()
            || (occupancy.has_unread_labels && governor.stores.anything_is_labelled())
    }

    /// How many are working, and how many wait for input.
    pub(crate) fn count(&self) -> (usize, usize) {
        let occupancy = self.lock();
        (occupancy.tasks.len() - occupancy.resting.len(), occupancy.resting.len())
    }

    pub(crate) fn all(&self) -> Vec<Arc<Mandate>> {
        self.lock().tasks.clone()
    }

    pub(crate) fn working(&self) -> Vec<Arc<Mandate>> {
        let occupancy = self.lock();
        let works = |task: &&Arc<Mandate>| !occupancy.resting.contains(&task.trail.task);
        occupancy.tasks.iter().filter(works).cloned().collect()
    }

    pub(crate) fn tasks(&self) -> Vec<String> {
        self.lock().tasks.iter().map(|task| task.trail.task.clone()).collect()
    }

    /// What ends a connection that is opened now. `None` if there is no task to open one for.
    pub(crate) fn opening(&self) -> Option<CancellationToken> {
        let occupancy = self.lock();
        (!occupancy.tasks.is_empty()).then(|| occupancy.closed.clone())
    }

    /// Held by a task that must be the only one at work.
    pub(crate) async fn floor(&self) -> OwnedMutexGuard<()> {
        self.0.floor.clone().lock_owned().await
    }

    /// Counts a denial. False if it is one too many.
    pub(super) fn tolerates_denial(&self) -> bool {
        let mut occupancy = self.lock();
        occupancy.denials = occupancy.denials.saturating_add(1);
        if occupancy.denials > MOST_DENIALS {
            occupancy.denied_too_often.cancel();
        }
        occupancy.denials <= MOST_DENIALS
    }

    /// An agent that hangs up while it is being decided about has cost as much as a denial.
    pub(crate) async fn unless_abandoned<T>(&self, deciding: impl Future<Output = T>) -> T {
        struct Waiting<'a>(Option<&'a Occupants>);
        impl Drop for Waiting<'_> {
            fn drop(&mut self) {
                self.0.filter(|sandbox| sandbox.count().0 > 0).map(Occupants::tolerates_denial);
            }
        }
        let mut waiting = Waiting(Some(self));
        let decided = deciding.await;
        waiting.0 = None;
        decided
    }

    pub(crate) async fn denied_too_often(&self) {
        let signal = self.lock().denied_too_often.clone();
        signal.cancelled().await;
    }

    /// The sandbox has gone back to how it was at this time.
    pub(crate) fn forget_since(&self, time: DateTime<Utc>) {
        self.all().iter().for_each(|task| task.forget_since(time));
    }

    /// Gives the sandbox and each of its tasks these labels and one another's, and returns them all.
    pub(super) fn spread(&self, more: &Labels) -> Labels {
        self.lock().spread(more)
    }

    /// The same, on disk too. Only after this may labelled data come in.
    pub(crate) async fn taint(&self, sandbox: &str, more: &Labels, source: &str) -> Result<()> {
        let (all, tasks) = (self.spread(more), self.all());
        let Some(governor) = tasks.first().map(|task| &task.governor) else { return Ok(()) };
        if all.is_empty() && !governor.stores.anything_is_labelled() {
            return Ok(());
        }
        let mut kept = self.0.kept.lock().await;
        let kept = match &mut *kept {
            Some(kept) => kept,
            unread => unread.insert(governor.store.labels_of(Holder::Sandbox, sandbox).await?),
        };
        let all = self.spread(kept);
        self.lock().has_unread_labels = false;
        for task in &tasks {
            task.keep_labels(source).await?;
        }
        if *kept != all {
            governor.store.add_labels(&[(Holder::Sandbox, sandbox)], &all, None).await?;
            *kept = all;
        }
        Ok(())
    }

    fn lock(&self) -> MutexGuard<'_, Occupancy> {
        self.0.occupancy.locked()
    }
}

impl Occupancy {
    fn spread(&mut self, more: &Labels) -> Labels {
        self.labels.extend(more.iter().cloned());
        self.tasks.iter().for_each(|task| self.labels.extend(task.labels()));
        if !self.labels.is_empty() {
            self.tasks.iter().for_each(|task| task.add_labels(&self.labels));
        }
        self.labels.clone()
    }

    fn close_unless_working(&mut self) {
        if self.resting.len() >= self.tasks.len() {
            std::mem::take(&mut self.closed).cancel();
        }
    }
}

impl Presence {
    pub(crate) fn set_resting(&self, resting: bool) {
        let mut occupancy = self.occupants.lock();
        if resting {
            occupancy.resting.insert(self.task.trail.task.clone());
            occupancy.close_unless_working();
        } else {
            occupancy.resting.remove(&self.task.trail.task);
        }
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        let journal = self.occupants.journal();
        let _page = journal.as_deref().map(Journal::turn_page);
        let mut occupancy = self.occupants.lock();
        occupancy.spread(&Labels::new());
        // A task is in an MCP server's sandbox once for each call that it has under way.
        if let Some(at) = occupancy.tasks.iter().position(|task| Arc::ptr_eq(task, &self.task)) {
            occupancy.tasks.remove(at);
        }
        occupancy.resting.remove(&self.task.trail.task);
        occupancy.close_unless_working();
        if occupancy.tasks.is_empty() {
            (occupancy.denials, occupancy.denied_too_often) = Default::default();
        }
    }
}

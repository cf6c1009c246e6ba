//! A hub's one connection that writes. Operations that arrive together share a transaction, and so
//! share its wait for the disk.
//!
//! In a cluster, each replica has one. Most operations touch only their own replica's rows. Those
//! that do not are [contended](Reach::Cluster), and run under one lock that is taken before any row.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use lazaret_provenance::Entry;
use tokio::sync::{Notify, mpsc, oneshot};

use super::log;
use super::replicas::Membership;
use super::sql::{self, Db, Location};
use crate::locked::Locked;
use crate::refusal::{Refusal, Result, store_unavailable};

/// The key of PostgreSQL's advisory lock for contended work.
pub(super) const LOCK: i64 = 0x6c61_7a61_7265_7400;
const LARGEST_GROUP: usize = 256;
/// Each has a savepoint, and PostgreSQL is slow with more than 64 in a transaction.
const MOST_OPERATIONS_SHARED: usize = 60;
/// A caller commits on its own thread only while the disk is quicker than this.
const QUICK: Duration = Duration::from_millis(2);
/// After a commit of so many jobs the next waits a moment for as many, since each rewrites a dozen
/// pages whatever it holds.
const BUSY: usize = 8;
const GATHER: Duration = Duration::from_millis(1);

/// Whose rows an operation reads to decide, or changes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Reach {
    Own,
    Cluster,
}

impl Reach {
    pub(super) fn cluster_if(is_contended: bool) -> Self {
        if is_contended { Self::Cluster } else { Self::Own }
    }
}

/// A transaction. Its entries are appended together, just before it commits.
pub(super) struct Writing<'a> {
    pub(super) db: &'a mut Db,
    pub(super) entries: &'a mut Vec<Entry>,
}

/// Hands an operation's result to its caller. Dropping it instead tells the caller of a failure.
type Reply = Box<dyn FnOnce() + Send>;
type Work = Box<dyn FnOnce(Writing<'_>) -> BoxFuture<'_, sql::Result<Reply>> + Send>;

enum Job {
    Operation(Reach, Work),
    Entries(Box<dyn FnOnce() -> Vec<Entry> + Send>, oneshot::Sender<()>),
}

#[derive(Debug, Clone)]
pub(super) struct Writer {
    jobs: mpsc::Sender<Job>,
    shared: Arc<Shared>,
}

#[derive(Debug, Default)]
struct Shared {
    /// SQLite's connection.
    local: Mutex<Option<Db>>,
    /// The jobs that have been queued and not begun.
    waiting: AtomicUsize,
    is_slow: AtomicBool,
    committed: Notify,
}

/// The jobs that wait, with room to put one back.
struct Queue {
    jobs: mpsc::Receiver<Job>,
    next: Option<Job>,
    shared: Arc<Shared>,
}

impl Writer {
    pub(super) fn start(db: Db, location: Location, member: Arc<Membership>) -> Result<Self> {
        let (shared, (sender, jobs)) = (Arc::<Shared>::default(), mpsc::channel(4 * LARGEST_GROUP));
        let queue = Queue { jobs, next: None, shared: shared.clone() };
        if db.is_shared() {
            tokio::spawn(queue.serve_shared(db, location, member));
        } else {
            *shared.local.locked() = Some(db);
            let thread = std::thread::Builder::new().name("store-writer".into());
            thread.spawn(|| queue.serve_local()).map_err(Refusal::internal)?;
        }
        Ok(Self { jobs: sender, shared })
    }

    /// Runs `operation` in a transaction. Operations run in the order in which they were queued,
    /// and a queued one runs even if its caller stops waiting. It may wait only for the database.
    pub(super) async fn write<T, F>(&self, reach: Reach, operation: F) -> Result<T>
    where
        T: Send + 'static,
        F: FnOnce(Writing<'_>) -> BoxFuture<'_, sql::Result<T>> + Send + 'static,
    {
        let (sender, result) = oneshot::channel();
        let work: Work = Box::new(move |writing| {
            Box::pin(async move {
                let value = operation(writing).await?;
                Ok(Box::new(move || drop(sender.send(value))) as Reply)
            })
        });
        self.submit(Job::Operation(reach, work), result).await
    }

    pub(super) async fn append(
        &self,
        entries: impl FnOnce() -> Vec<Entry> + Send + 'static,
    ) -> Result<()> {
        let (sender, result) = oneshot::channel();
        self.submit(Job::Entries(Box::new(entries), sender), result).await
    }

    /// The same for a caller whose every microsecond counts. If SQLite is idle, it commits on this
    /// thread, which saves waking two others. At most one of the runtime's threads is held up so.
    pub(super) async fn append_at_once(
        &self,
        entries: impl FnOnce() -> Vec<Entry> + Send + 'static,
    ) -> Result<()> {
        let Shared { local, waiting, is_slow, committed } = &*self.shared;
        if tokio::runtime::Handle::current().metrics().num_workers() > 1
            && !is_slow.load(Ordering::Relaxed)
            && let Ok(Some(db)) = local.try_lock().as_deref_mut()
            && waiting.load(Ordering::SeqCst) == 0
        {
            let appended = self.shared.timed(|| log::append(db, entries()).now_or_never());
            committed.notify_one();
            return Ok(appended.ok_or_else(store_unavailable)??);
        }
        self.append(entries).await
    }

    /// Returns after this hub's next commit, or at once if there was one since the last call.
    pub(super) async fn committed(&self) {
        self.shared.committed.notified().await;
    }

    async fn submit<T>(&self, job: Job, result: oneshot::Receiver<T>) -> Result<T> {
        let place = self.jobs.reserve().await.map_err(|_| store_unavailable())?;
        self.shared.waiting.fetch_add(1, Ordering::SeqCst);
        place.send(job);
        result.await.map_err(|_| store_unavailable())
    }
}

impl Shared {
    fn timed<T>(&self, commit: impl FnOnce() -> T) -> T {
        let (started, done) = (Instant::now(), commit());
        self.is_slow.store(started.elapsed() > QUICK, Ordering::Relaxed);
        done
    }

    fn conclude(&self, outcome: sql::Result<Vec<Reply>>) -> bool {
        match outcome {
            Ok(replies) => replies.into_iter().for_each(|reply| reply()),
            Err(error) => {
                tracing::error!("the store could not commit: {error}");
                return false;
            }
        }
        self.committed.notify_one();
        true
    }
}

impl Queue {
    fn take(&mut self) -> Option<Job> {
        let job = self.next.take().or_else(|| self.jobs.try_recv().ok())?;
        self.shared.waiting.fetch_sub(1, Ordering::SeqCst);
        Some(job)
    }

    fn is_contended(&mut self) -> bool {
        self.next = self.next.take().or_else(|| self.jobs.try_recv().ok());
        matches!(self.next, Some(Job::Operation(Reach::Cluster, _)))
    }

    fn serve_local(mut self) {
        let (shared, mut group) = (self.shared.clone(), 0);
        while let first @ Some(_) = self.jobs.blocking_recv() {
            self.next = first;
            if group >= BUSY && shared.waiting.load(Ordering::SeqCst) < group {
                std::thread::sleep(GATHER);
            }
            let mut db = shared.local.locked();
            let Some(db) = db.as_mut() else { return };
            let commit = async {
                db.script("BEGIN IMMEDIATE").await?;
                self.commit_group(db, true).await
            };
            let unready = || Err(sql::Error::data("an operation has waited for something else"));
            let outcome = shared.timed(|| commit.now_or_never()).unwrap_or_else(unready);
            group = outcome.as_ref().map_or(0, Vec::len);
            if !shared.conclude(outcome) {
                // After some errors SQLite has already rolled back, and this one fails.
                let _ = db.script("ROLLBACK").now_or_never();
                if self.next.is_some() {
                    self.take();
                }
            }
        }
    }

    async fn serve_shared(mut self, first: Db, location: Location, member: Arc<Membership>) {
        let mut idle = Some(first);
        loop {
            if self.next.is_none() {
                self.next = self.jobs.recv().await;
            }
            if self.next.is_none() {
                return;
            }
            let is_locked = self.is_contended();
            let begun = match idle.take() {
                Some(mut db) => member.begin(&mut db, is_locked).await.map(|()| db).ok(),
                None => None,
            };
            // The server may have closed an idle connection, so a new one has the last word.
            let begin = async {
                let Some(db) = begun else {
                    let mut db = location.connect().await?;
                    return member.begin(&mut db, is_locked).await.map(|()| db);
                };
                Ok(db)
            };
            match begin.await {
                Ok(mut db) => {
                    let outcome = self.commit_group(&mut db, is_locked).await;
                    idle = self.shared.conclude(outcome).then_some(db);
                }
                Err(error) => {
                    self.shared.conclude(Err(error));
                    while self.take().is_some() {}
                }
            }
        }
    }

    /// Does what waits, in a transaction that has begun.
    async fn commit_group(&mut self, db: &mut Db, is_locked: bool) -> sql::Result<Vec<Reply>> {
        let (mut replies, mut entries, mut operations) = (Vec::<Reply>::new(), Vec::new(), 0);
        while replies.len() < LARGEST_GROUP
            && operations < MOST_OPERATIONS_SHARED
            && (is_locked || (!self.is_contended() && self.next.is_some()))
            && let Some(job) = self.take()
        {
            let work = match job {
                Job::Operation(_, work) => work,
                Job::Entries(more, sender) => {
                    entries.extend(more());
                    replies.push(Box::new(move || sender.send(()).unwrap_or_default()));
                    continue;
                }
            };
            if !db.is_shared() {
                replies.push(work(Writing { db, entries: &mut entries }).await?);
                continue;
            }
            // PostgreSQL refuses some values that callers choose, which must fail nobody else.
            if operations > 0 {
                db.script("RELEASE operation; SAVEPOINT operation").await?;
            }
            operations += 1;
            let before = entries.len();
            match work(Writing { db, entries: &mut entries }).await {
                Ok(reply) => replies.push(reply),
                Err(error) => {
                    tracing::error!("the store could not make a change: {error}");
                    entries.truncate(before);
                    db.script("ROLLBACK TO operation").await?;
                }
            }
        }
        log::append(db, entries).await?;
        db.script("COMMIT").await.map(|_| replies)
    }
}

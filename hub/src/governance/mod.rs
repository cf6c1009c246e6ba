//! Decides what agents may do, outside their sandboxes and the same way every time. Each action
//! takes the one path in `action`: classify, decide, log, perform, filter.

mod accounts;
mod action;
mod aim;
mod alerts;
mod approvals;
mod assess;
mod breakers;
mod decision;
mod denials;
mod dispatch;
mod family;
mod floods;
mod gauge;
mod hooks;
mod journal;
mod labels;
mod ledger;
mod mandate;
mod occupants;
mod permit;
mod pump;
mod replies;
mod reporting;
mod request;
mod stop;
mod subject_token;
mod tape;
mod tokens;
mod transport;
mod turns;
mod undo;

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};
use std::time::Duration;

use tokio::sync::{Notify, watch};
use tokio_util::task::TaskTracker;

use accounts::Accounts;
pub(crate) use action::{Courier, Launch, Scene};
pub(crate) use aim::Aim;
pub(crate) use alerts::Raised;
pub(crate) use assess::{Assessment, assess};
pub(crate) use decision::rule_withdrawn;
pub(crate) use denials::Denied;
pub(crate) use family::{Berth, Loan, Parent, task_in};
pub(crate) use journal::{Journal, Source};
pub(crate) use mandate::{CPU_READING, Mandate, Subject};
pub(crate) use occupants::{MOST_DENIALS, Occupants, Presence};
pub(crate) use permit::{Permit, Permitted};
pub(crate) use replies::whole;
pub(crate) use reporting::task_span;
pub(crate) use request::{Request, is_volatile};
pub(crate) use tape::{Difference, Ended, Player, Recorder, Tape};
pub(crate) use tokens::Tokens;
pub(crate) use turns::{Turn, Turns};
pub(crate) use undo::{Prepared, check_undo};

use crate::admission::{Admission, Changes};
use crate::config::Config;
use crate::locked::Locked;
use crate::refusal::Result;
use crate::secrets::Secrets;
use crate::state::Keys;
use crate::store::{Backlog, Committed, Intent, Store};

/// How long usage may wait for a commit to share. A crash loses no more of it than this.
const LAG: Duration = Duration::from_millis(250);
const HOOKS_AT_ONCE: usize = 32;
/// Asking reads the cgroup's files, which is too slow to do for every agent.
pub(crate) static PROCESSORS: LazyLock<usize> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(2, usize::from));

#[derive(Debug)]
pub(crate) struct Governor {
    store: Store,
    secrets: Secrets,
    keys: Arc<Keys>,
    admission: Arc<Admission>,
    books: Arc<Mutex<Books>>,
    /// Woken when the books have something to store.
    behind: Notify,
    /// Woken when an operator has answered an approval.
    answered: watch::Sender<()>,
    stores: labels::Stores,
    hook_places: Arc<Turns>,
    pub(crate) floods: floods::Floods,
    /// The commits that store what came of writes.
    settling: TaskTracker,
}

#[derive(Debug, Default)]
struct Books {
    accounts: Accounts,
    backlog: Backlog,
    /// The tasks that have not ended, of each partner and of each agent.
    live: [HashMap<String, u32>; 2],
}

/// The configuration that an agent's tasks are held to.
#[derive(Debug, Clone)]
pub(crate) enum Rulebook {
    InForce(Changes),
    /// That of an author's one run.
    Fixed(Arc<Config>),
}

impl Rulebook {
    pub(crate) fn now(&self) -> Arc<Config> {
        match self {
            Self::InForce(changes) => changes.borrow().clone(),
            Self::Fixed(config) => config.clone(),
        }
    }
}

impl Governor {
    pub(crate) async fn open(
        secrets: Secrets,
        keys: Arc<Keys>,
        admission: Arc<Admission>,
    ) -> Result<Arc<Self>> {
        let store = secrets.store.clone();
        store.abandon_effects().await?;
        let books = Books {
            accounts: Accounts::new(store.counters().await?, store.is_shared()),
            ..Books::default()
        };
        let governor = Arc::new(Self {
            stores: labels::Stores::read(&store).await?,
            store,
            secrets,
            keys,
            admission,
            books: Arc::new(books.into()),
            behind: Notify::new(),
            answered: watch::Sender::new(()),
            hook_places: Turns::new(HOOKS_AT_ONCE),
            floods: floods::Floods::new(*PROCESSORS),
            settling: TaskTracker::new(),
        });
        Ok(governor)
    }

    pub(crate) fn keys(&self) -> &Keys {
        &self.keys
    }

    fn books(&self) -> MutexGuard<'_, Books> {
        self.books.locked()
    }

    /// Changes the books, which the next commit then stores.
    fn enter_in_books<T>(&self, change: impl FnOnce(&mut Books) -> T) -> T {
        let result = change(&mut self.books());
        self.behind.notify_one();
        result
    }

    async fn commit(&self, intent: Option<Intent>) -> Result<Committed> {
        if intent.is_some() {
            // Another replica may have revoked its caller, or labelled what it reads.
            self.store.current().await?;
        }
        let (is_charged, has_shares) = {
            let books = self.books();
            (books.accounts.has_unsaved(), books.accounts.has_shares())
        };
        let books = self.books.clone();
        let intent = match intent {
            Some(Intent { entry, approval: None, effect: None, caps })
                if !is_charged && caps.is_empty() =>
            {
                let backlog = move || books.locked().backlog.take_due();
                return self.store.log_action(backlog, entry).await.map(|()| Committed::Yes);
            }
            intent => intent,
        };
        let backlog = move || {
            let mut books = books.locked();
            Backlog {
                counters: books.accounts.take_unsaved(),
                shares: if has_shares { books.accounts.take_shares() } else { HashMap::new() },
                ..std::mem::take(&mut books.backlog)
            }
        };
        let (committed, counts) = self.store.commit_action(backlog, has_shares, intent).await?;
        self.books().accounts.learn(counts);
        Ok(committed)
    }

    /// Takes in what other replicas have spent of partners' and agents' budgets.
    pub(crate) async fn reread_budgets(&self) -> Result<()> {
        let mut counts = self.store.counters().await?;
        counts.retain(|name, _| accounts::is_shared(name));
        self.books().accounts.learn(counts);
        Ok(())
    }

    /// Has whatever waits for an approval look at it again.
    pub(crate) fn reconsider_approvals(&self) {
        self.answered.send_replace(());
    }

    /// Stores whatever usage has not been.
    pub(crate) async fn flush(&self) -> Result<()> {
        let is_behind = {
            let books = self.books();
            books.accounts.has_unsaved() || !books.backlog.is_empty()
        };
        if is_behind { self.commit(None).await.map(drop) } else { Ok(()) }
    }

    /// Stores all that is known, before the hub stops.
    pub(crate) async fn close(&self) -> Result<()> {
        self.settling.close();
        self.settling.wait().await;
        self.flush().await
    }

    /// Flushes for as long as it is polled.
    pub(crate) async fn keep_books(self: Arc<Self>) {
        loop {
            self.behind.notified().await;
            tokio::time::sleep(LAG).await;
            // The store reports its own failures.
            let _ = self.flush().await;
        }
    }

    /// Lets go of what only tasks that have ended could have used.
    pub(crate) async fn tidy(&self) -> Result<()> {
        self.books().accounts.forget_ended();
        tokio::try_join!(self.store.close_stale_approvals(), self.store.forget_replies()).map(drop)
    }
}

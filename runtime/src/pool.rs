//! Keeps an agent's sandboxes ready ahead of time.

use std::collections::VecDeque;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::template::Template;
use crate::{Error, Sandbox, Saved};

const MAX_SIZE: usize = 4096;
/// Part of a launch is spent waiting on the kernel, so two keep a core busier than one.
const REFILLERS: usize = 2;
/// How long the task that took a sandbox has the processors to itself.
const REFILL_DELAY: Duration = Duration::from_millis(10);
const FIRST_RETRY: Duration = Duration::from_millis(100);
const SLOWEST_RETRY: Duration = Duration::from_secs(30);

/// An agent's warm sandboxes. Dropping it destroys those that have not been taken.
pub struct Pool {
    shelf: Arc<Shelf>,
    _refillers: JoinSet<()>,
}

struct Shelf {
    template: Template,
    size: usize,
    warm: Mutex<VecDeque<(Sandbox, OwnedSemaphorePermit)>>,
    vacancies: Arc<Semaphore>,
    running_low: Notify,
}

impl Pool {
    pub(crate) async fn fill(template: Template, size: usize) -> Result<Self, Error> {
        if size > MAX_SIZE {
            let fix = format!("Keep at most {MAX_SIZE} sandboxes ready.");
            return Err(Error::invalid(format!("a pool of {size} is too large"), fix));
        }
        if size > 0 && template.has_gpus() {
            let problem = "a warm sandbox would keep its GPUs from every other agent";
            return Err(Error::invalid(problem, "Remove `pool`."));
        }
        let first = template.prove().await?;
        let shelf = Arc::new(Shelf {
            template,
            size,
            warm: Mutex::default(),
            vacancies: Arc::new(Semaphore::new(size)),
            running_low: Notify::new(),
        });
        shelf.living().extend(first.zip(shelf.vacancies.clone().try_acquire_owned().ok()));
        let mut refillers = JoinSet::new();
        for _ in 0..size.min(REFILLERS) {
            refillers.spawn(shelf.clone().refill());
        }
        Ok(Self { shelf, _refillers: refillers })
    }

    /// A fresh sandbox: a warm one if there is one, else one launched now. How many are in use at
    /// once is for the caller to bound.
    pub async fn take(&self) -> Result<Sandbox, Error> {
        self.take_for(None).await
    }

    /// The same, counting any GPUs against this partner's quota. It waits its turn for them.
    pub async fn take_for(&self, partner: Option<&str>) -> Result<Sandbox, Error> {
        let (taken, left) = {
            let mut warm = self.shelf.living();
            (warm.pop_front(), warm.len())
        };
        // One task alone is no reason to hurry, however small the pool.
        if left * 2 <= self.shelf.size && left + 1 < self.shelf.size {
            self.shelf.running_low.notify_waiters();
        }
        match taken {
            Some((sandbox, _place)) => self.shelf.template.confirm(sandbox).await,
            None => self.shelf.template.launch(partner).await,
        }
    }

    /// A fresh sandbox that is launched now, which leaves the warm ones to others.
    pub async fn launch(&self) -> Result<Sandbox, Error> {
        self.shelf.template.launch(None).await
    }

    /// Whether [`Server::save`](crate::Server::save) keeps running programs, and not only files.
    pub fn saves_memory(&self) -> bool {
        self.shelf.template.saves_memory()
    }

    /// Whether [`Pool::restore`] could bring back the memory of this one.
    pub fn fits(&self, saved: &Saved) -> bool {
        self.shelf.template.fits(saved)
    }

    /// A new sandbox that goes on from where another was saved, to be put to use with
    /// [`Sandbox::serve`]. Fails with [`Error::Stale`] if that one's memory does not fit this pool.
    pub async fn restore(&self, saved: &Saved) -> Result<Sandbox, Error> {
        self.shelf.template.restore(saved).await
    }

    /// A new sandbox that has the files of a saved one before its program starts.
    pub async fn restore_files(&self, saved: &Saved) -> Result<Sandbox, Error> {
        self.restore_files_for(saved, None).await
    }

    /// The same, counting any GPUs against this partner's quota.
    pub async fn restore_files_for(
        &self,
        saved: &Saved,
        partner: Option<&str>,
    ) -> Result<Sandbox, Error> {
        self.shelf.template.restore_files(saved, partner).await
    }

    /// Whether a launch is waiting for GPUs that other sandboxes hold.
    pub fn waits_for_gpus(&self) -> bool {
        self.shelf.template.waits_for_gpus()
    }

    /// How many sandboxes are warm.
    pub fn ready(&self) -> usize {
        self.shelf.living().len()
    }

    /// How many are warm, and how many should be. Unlike [`Pool::ready`], it has none replaced.
    pub fn stock(&self) -> (usize, usize) {
        let warm = self.shelf.warm.lock().unwrap_or_else(PoisonError::into_inner);
        (warm.iter().filter(|(sandbox, _)| sandbox.is_alive()).count(), self.shelf.size)
    }
}

impl Shelf {
    /// The warm sandboxes, less any that died. Those are only replaced once somebody has looked,
    /// so that a server which crashes as it starts is not restarted without end.
    fn living(&self) -> MutexGuard<'_, VecDeque<(Sandbox, OwnedSemaphorePermit)>> {
        let mut warm = self.warm.lock().unwrap_or_else(PoisonError::into_inner);
        warm.retain(|(sandbox, _)| sandbox.is_alive());
        warm
    }

    async fn refill(self: Arc<Self>) {
        let mut retry = FIRST_RETRY;
        loop {
            let was_full = self.vacancies.available_permits() == 0;
            let Ok(place) = self.vacancies.clone().acquire_owned().await else { return };
            if was_full {
                let _ = timeout(REFILL_DELAY, self.running_low.notified()).await;
            }
            match self.template.launch(None).await {
                Ok(sandbox) => {
                    let mut warm = self.warm.lock().unwrap_or_else(PoisonError::into_inner);
                    warm.push_back((sandbox, place));
                    retry = FIRST_RETRY;
                }
                Err(error) => {
                    tracing::warn!(%error, "cannot refill a pool of sandboxes");
                    sleep(retry).await;
                    retry = SLOWEST_RETRY.min(retry * 2);
                }
            }
        }
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool").field("size", &self.shelf.size).finish_non_exhaustive()
    }
}

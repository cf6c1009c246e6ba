//! A place for each caller of one server, so that no session or sandbox is ever shared.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Duration;

use tokio::time::Instant;

use crate::locked::Locked;

const QUICKEST_SWEEP: Duration = Duration::from_millis(250);

pub(super) struct Callers<T> {
    most: usize,
    kept: Mutex<HashMap<String, Kept<T>>>,
}

struct Kept<T> {
    value: Arc<T>,
    users: usize,
    last_used: Instant,
}

/// Keeps a caller's place from being given up.
pub(super) struct InUse<T> {
    callers: Arc<Callers<T>>,
    owner: String,
    pub(super) value: Arc<T>,
}

impl<T: Default + Send + Sync + 'static> Callers<T> {
    /// A place that nobody has used for `idle` is dropped.
    pub(super) fn new(most: usize, idle: Duration) -> Arc<Self> {
        let callers = Arc::new(Self { most, kept: Mutex::default() });
        tokio::spawn(Self::sweep(Arc::downgrade(&callers), idle));
        callers
    }

    async fn sweep(callers: Weak<Self>, idle: Duration) {
        loop {
            tokio::time::sleep(QUICKEST_SWEEP.max(idle / 8)).await;
            let Some(callers) = callers.upgrade() else { return };
            callers.lock().retain(|_, kept| kept.users > 0 || kept.last_used.elapsed() < idle);
        }
    }

    /// Makes room by dropping the place that has been idle longest. `None` if all are in use.
    pub(super) fn enter(self: &Arc<Self>, owner: &str) -> Option<InUse<T>> {
        let mut all = self.lock();
        if !all.contains_key(owner) && all.len() >= self.most {
            let idle = all.iter().filter(|(_, kept)| kept.users == 0);
            let oldest = idle.min_by_key(|(_, kept)| kept.last_used)?.0.clone();
            all.remove(&oldest);
        }
        let new = || Kept { value: Arc::default(), users: 0, last_used: Instant::now() };
        let kept = all.entry(owner.into()).or_insert_with(new);
        kept.users += 1;
        Some(InUse { callers: self.clone(), owner: owner.into(), value: kept.value.clone() })
    }
}

impl<T> Callers<T> {
    fn lock(&self) -> MutexGuard<'_, HashMap<String, Kept<T>>> {
        self.kept.locked()
    }
}

impl<T> Drop for InUse<T> {
    fn drop(&mut self) {
        if let Some(kept) = self.callers.lock().get_mut(&self.owner) {
            (kept.users, kept.last_used) = (kept.users - 1, Instant::now());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const IDLE: Duration = Duration::from_secs(60);

    #[tokio::test(start_paused = true)]
    async fn only_an_idle_place_is_given_up_for_another_caller() {
        let callers = Callers::<u8>::new(2, IDLE);
        let (ada, bob) = (callers.enter("ada").unwrap(), callers.enter("bob").unwrap());
        assert!(callers.enter("eve").is_none());
        assert!(Arc::ptr_eq(&ada.value, &callers.enter("ada").unwrap().value));
        let of_bob = Arc::downgrade(&bob.value);
        drop(bob);
        assert!(callers.enter("eve").is_some());
        assert!(of_bob.upgrade().is_none());
    }

    #[tokio::test(start_paused = true)]
    async fn a_place_ends_once_it_has_been_idle() {
        let callers = Callers::<u8>::new(2, IDLE);
        let ada = callers.enter("ada").unwrap();
        let place = Arc::downgrade(&ada.value);
        tokio::time::sleep(2 * IDLE).await;
        drop(ada);
        tokio::time::sleep(IDLE / 2).await;
        assert!(place.upgrade().is_some());
        tokio::time::sleep(IDLE).await;
        assert!(place.upgrade().is_none());
    }
}

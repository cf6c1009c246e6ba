//! Keeps what was fetched, bounded in size, with one fetch for all who ask at once.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::Instant;

use crate::locked::Locked;
use crate::refusal::{Refusal, Result};

/// A failure is remembered for this long, and nothing in date is fetched again sooner.
const SOONEST: Duration = Duration::from_secs(5);
/// However briefly its publisher lets it be kept.
const SHORTEST_LIFE: Duration = Duration::from_secs(1);
const CAPACITY: usize = 16 << 20;
/// What an entry weighs beside its value.
const OVERHEAD: usize = 1024;

/// When to fetch again what is still in date.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Freshness {
    Usual,
    /// Once it is due, so that one failed fetch does not end the work that rests on it.
    Ahead,
    /// A signature did not fit it, so its owner may have a new key.
    Latest,
}

/// What a fetch brought.
pub(crate) struct Fetched<V> {
    pub(crate) value: V,
    pub(crate) size: usize,
    /// How long its publisher lets it be kept.
    pub(crate) lasts: Option<Duration>,
}

pub(crate) enum Failure {
    /// Nothing was learnt, so a copy that is in date still counts.
    Outage(Refusal),
    /// The publisher answered, and what it says now replaces what it said.
    Answer(Refusal),
}

/// A copy that is in date.
#[derive(Debug)]
pub(crate) struct Held<V> {
    pub(crate) value: Arc<V>,
    pub(crate) fetched: Instant,
    /// When [`Freshness::Ahead`] will fetch it again.
    pub(crate) due: Instant,
}

#[derive(Debug)]
pub(crate) struct Cache<K, V>(Mutex<HashMap<K, Arc<Slot<V>>>>);

#[derive(Debug)]
struct Slot<V> {
    known: Mutex<Option<Known<V>>>,
    fetching: Arc<tokio::sync::Mutex<()>>,
}

#[derive(Debug)]
struct Known<V> {
    outcome: Result<Arc<V>>,
    size: usize,
    fetched: Instant,
    lasts: Duration,
    /// Later than `fetched` if a fetch has since met an outage.
    tried: Instant,
}

impl<K, V> Default for Cache<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<V> Known<V> {
    fn life(&self, most: Duration) -> Duration {
        self.lasts.max(SHORTEST_LIFE).min(most)
    }

    fn is_good(&self, most: Duration) -> bool {
        self.outcome.is_ok() && Instant::now() < self.fetched + self.life(most)
    }

    fn held(&self, most: Duration) -> Result<Held<V>> {
        let (life, fetched) = (self.life(most), self.fetched);
        let due = match self.tried == fetched {
            true => fetched + life * 3 / 4,
            false => (fetched + life).min((self.tried + SOONEST).max(fetched + life * 3 / 4)),
        };
        self.outcome.clone().map(|value| Held { value, fetched, due })
    }

    /// `None` if it is time to fetch.
    fn answer(&self, freshness: Freshness, most: Duration) -> Option<Result<Held<V>>> {
        let (now, held) = (Instant::now(), self.held(most));
        let again = match (&held, freshness) {
            _ if now >= self.fetched + self.life(most) => true,
            (Ok(held), Freshness::Ahead) => now >= held.due,
            (Ok(_), Freshness::Latest) => now >= self.tried + SOONEST,
            _ => false,
        };
        (!again).then_some(held)
    }
}

impl<K: Hash + Eq + Clone, V: Send + Sync + 'static> Cache<K, V> {
    /// A copy that is no older than `most`. If `fetch` declines to start, that is not remembered.
    pub(crate) async fn get<F>(
        &self,
        key: &K,
        freshness: Freshness,
        most: Duration,
        fetch: impl FnOnce() -> Result<F>,
    ) -> Result<Held<V>>
    where
        F: Future<Output = Result<Fetched<V>, Failure>> + Send + 'static,
    {
        let slot = self.slot(key);
        let answer = |slot: &Slot<V>| slot.known.locked().as_ref()?.answer(freshness, most);
        if let Some(answer) = answer(&slot) {
            return answer;
        }
        let turn = slot.fetching.clone().lock_owned().await;
        if let Some(answer) = answer(&slot) {
            return answer;
        }
        let fetching = match fetch() {
            Ok(fetching) => fetching,
            Err(refusal) => {
                if let Some(old) = slot.known.locked().as_mut().filter(|old| old.is_good(most)) {
                    old.tried = Instant::now();
                    return old.held(most);
                }
                self.0.locked().remove(key);
                return Err(refusal);
            }
        };
        // Apart from the request, so that hanging up cannot turn one fetch into many.
        let storing = tokio::spawn(async move {
            let (_turn, outcome) = (turn, fetching.await);
            let (now, mut known) = (Instant::now(), slot.known.locked());
            let new =
                |outcome, size, lasts| Known { outcome, size, fetched: now, lasts, tried: now };
            let next = match (outcome, known.take().filter(|old| old.is_good(most))) {
                (Ok(Fetched { value, size, lasts }), _) => {
                    new(Ok(Arc::new(value)), size, lasts.unwrap_or(Duration::MAX))
                }
                (Err(Failure::Outage(_)), Some(old)) => Known { tried: now, ..old },
                (Err(Failure::Outage(refusal) | Failure::Answer(refusal)), _) => {
                    new(Err(refusal), 0, SOONEST)
                }
            };
            known.insert(next).held(most)
        });
        let held = storing.await.map_err(Refusal::internal)?;
        self.trim();
        held
    }

    fn slot(&self, key: &K) -> Arc<Slot<V>> {
        if let Some(slot) = self.0.locked().get(key) {
            return slot.clone();
        }
        self.trim();
        let empty = || Arc::new(Slot { known: Mutex::new(None), fetching: Arc::default() });
        self.0.locked().entry(key.clone()).or_insert_with(empty).clone()
    }

    /// Drops what was fetched longest ago, until a quarter of the room is free.
    fn trim(&self) {
        let mut slots = self.0.locked();
        let describe = |slot: &Slot<V>| match &*slot.known.locked() {
            Some(known) => (known.tried, OVERHEAD + known.size),
            None => (Instant::now(), OVERHEAD),
        };
        let mut weight: usize = slots.values().map(|slot| describe(slot).1).sum();
        if weight <= CAPACITY {
            return;
        }
        let mut all: Vec<_> =
            slots.iter().map(|(key, slot)| (describe(slot), key.clone())).collect();
        all.sort_unstable_by_key(|((tried, _), _)| *tried);
        for ((_, size), key) in all {
            if weight > CAPACITY * 3 / 4 {
                slots.remove(&key);
                weight = weight.saturating_sub(size);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

    use tokio::time::{advance, sleep};

    use super::*;
    use crate::refusal::Kind;

    const MINUTE: Duration = Duration::from_secs(60);

    /// Each fetch brings its own number.
    #[derive(Default)]
    struct Publisher {
        cache: Cache<u32, u32>,
        fetches: AtomicU32,
    }

    impl Publisher {
        async fn get(
            &self,
            key: u32,
            how: Freshness,
            fail: Option<fn(Refusal) -> Failure>,
        ) -> Option<u32> {
            let fetch = || {
                let value = self.fetches.fetch_add(1, Relaxed) + 1;
                async move {
                    sleep(Duration::from_millis(10)).await;
                    match fail {
                        None => Ok(Fetched { value, size: 1 << 20, lasts: None }),
                        Some(how) => Err(how(Kind::Failed.refuse("down", "down"))),
                    }
                }
            };
            self.cache.get(&key, how, MINUTE, || Ok(fetch())).await.ok().map(|held| *held.value)
        }
    }

    #[tokio::test(start_paused = true)]
    async fn many_callers_share_one_fetch_until_it_is_too_old() {
        let site = Publisher::default();
        let all =
            futures_util::future::join_all((0..20).map(|_| site.get(0, Freshness::Latest, None)));
        assert_eq!(all.await, [Some(1); 20]);
        advance(MINUTE - SOONEST).await;
        assert_eq!(site.get(0, Freshness::Usual, None).await, Some(1));
        advance(SOONEST).await;
        assert_eq!(site.get(0, Freshness::Usual, None).await, Some(2));
    }

    #[tokio::test(start_paused = true)]
    async fn an_outage_leaves_a_copy_only_while_it_is_in_date_and_an_answer_ends_it() {
        let site = Publisher::default();
        site.get(0, Freshness::Usual, None).await;
        advance(MINUTE * 3 / 4).await;
        assert_eq!(site.get(0, Freshness::Ahead, Some(Failure::Outage)).await, Some(1));
        assert_eq!(site.get(0, Freshness::Ahead, None).await, Some(1));
        assert_eq!(site.fetches.load(Relaxed), 2);
        advance(MINUTE / 4).await;
        assert_eq!(site.get(0, Freshness::Usual, Some(Failure::Outage)).await, None);
        assert_eq!(site.get(0, Freshness::Latest, None).await, None);

        advance(SOONEST).await;
        assert_eq!(site.get(0, Freshness::Usual, None).await, Some(4));
        advance(SOONEST).await;
        assert_eq!(site.get(0, Freshness::Latest, Some(Failure::Answer)).await, None);
        assert_eq!(site.get(0, Freshness::Usual, None).await, None);
    }

    #[tokio::test(start_paused = true)]
    async fn the_oldest_copies_make_room() {
        let site = Publisher::default();
        for key in 0..40 {
            site.get(key, Freshness::Usual, None).await;
        }
        let slots = site.cache.0.locked();
        assert!(slots.len() <= 16 && slots.contains_key(&39) && !slots.contains_key(&0));
    }
}

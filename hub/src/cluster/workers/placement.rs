//! Picks the worker for each of an agent's sandboxes: one with its tier, TEE and GPUs, that holds the
//! saved machine if there is one, and otherwise has the most room. The worker itself gives out its
//! places, so that they are fair between partners over all replicas.

use std::cmp::Reverse;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Duration;

use futures_util::future::{BoxFuture, Shared};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use lazaret_runtime::remote::Portable;
use lazaret_runtime::{Platform, Pool, Runtime, Saved, Spec, Tier};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::Fleet;
use super::connection::Connected;
use super::wire::Offer;
use crate::cluster::link::Stream;
use crate::locked::Locked;
use crate::refusal::{Kind, Refusal, Result};

/// How long a better worker has to give a place, before the next is asked too.
const HEAD_START: Duration = Duration::from_millis(50);
/// The same for the one that can bring back a saved machine's memory.
const AFFINITY: Duration = Duration::from_secs(10);
/// How long a worker on which the agent did not load is passed over.
const RETRY: Duration = Duration::from_secs(30);

/// A place on a worker, which its sandbox must keep.
#[derive(Debug)]
pub(crate) struct Seat {
    _held: Stream,
}

/// One agent over all workers.
#[derive(Debug)]
pub(crate) struct Spread {
    fleet: Arc<Fleet>,
    agent: Arc<Portable>,
    needs: Needs,
    /// Of each worker's pool.
    size: usize,
    slots: Mutex<Vec<Slot>>,
    _keeper: AbortOnDropHandle<()>,
}

#[derive(Debug, Clone, Copy)]
struct Needs {
    tier: Tier,
    tee: Option<(Platform, bool)>,
    gpus: u32,
}

/// A pool, or why and when it could not be made.
type Loaded = Result<Arc<Pool>, (Refusal, Instant)>;

/// The agent on one worker.
#[derive(Debug, Clone)]
struct Slot {
    worker: Arc<Connected>,
    pool: Shared<BoxFuture<'static, Loaded>>,
}

impl Needs {
    fn are_met_by(self, offer: &Offer) -> bool {
        offer.tiers.contains(&self.tier)
            && self.tee.is_none_or(|tee| offer.tee == Some(tee))
            && offer.gpus >= self.gpus
    }
}

impl std::fmt::Display for Needs {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the `{}` tier", self.tier)?;
        if let Some((platform, simulated)) = self.tee {
            write!(f, " on {}{}", if simulated { "simulated " } else { "" }, platform.as_str())?;
        }
        if self.gpus > 0 { write!(f, " and {} GPUs", self.gpus) } else { Ok(()) }
    }
}

impl Slot {
    fn loaded(&self) -> Option<Loaded> {
        self.pool.clone().now_or_never()
    }
}

impl Spread {
    /// Proves that a sandbox starts, if a worker that could run one is connected.
    pub(crate) async fn new(
        fleet: &Arc<Fleet>,
        runtime: &Runtime,
        spec: Spec,
        size: usize,
    ) -> Result<Arc<Self>> {
        if fleet.run.get().is_none() {
            let message =
                "sandboxes run on workers, which only a serving hub reaches; run `lazaret serve`";
            return Err(Kind::Failed.refuse("not_serving", message));
        }
        let needs = Needs {
            tier: spec.tier,
            tee: spec.confidential.as_ref().map(|tee| (tee.platform, tee.simulated)),
            gpus: spec.gpus.as_ref().map_or(0, |gpus| gpus.count.into()),
        };
        let (agent, (ready, made)) =
            (runtime.portable(spec).await?, tokio::sync::oneshot::channel());
        let _keeper = AbortOnDropHandle::new(tokio::spawn(keep_warm(fleet.clone(), made)));
        let spread = Arc::new(Self {
            fleet: fleet.clone(),
            agent,
            needs,
            size,
            slots: Mutex::default(),
            _keeper,
        });
        let _ = ready.send(Arc::downgrade(&spread));
        let mut failure = None;
        for worker in spread.suitable() {
            let Ok(loaded) = timeout(fleet.wait, spread.slot(&worker).pool).await else { continue };
            match loaded {
                Ok(_) => return Ok(spread),
                // Any other failure may be the worker's own, and must not keep a hub from starting.
                Err((refusal, _)) => {
                    failure = failure.or(Some(refusal).filter(|it| it.kind == Kind::Usage))
                }
            }
        }
        failure.map_or(Ok(spread), Err)
    }

    pub(crate) fn saves_memory(&self) -> bool {
        self.agent.saves_memory()
    }

    /// How many sandboxes are warm on all workers, and how many should be.
    pub(crate) fn stock(&self) -> (usize, usize) {
        let slots = self.slots().clone();
        let ready = slots.iter().filter_map(|slot| Some(slot.loaded()?.ok()?.stock().0));
        (ready.sum(), slots.len() * self.size)
    }

    fn suitable(&self) -> Vec<Arc<Connected>> {
        let mut workers = self.fleet.now();
        workers.retain(|worker| worker.is_active() && self.needs.are_met_by(&worker.offer));
        workers
    }

    fn slots(&self) -> MutexGuard<'_, Vec<Slot>> {
        let mut slots = self.slots.locked();
        let is_due =
            |slot: &Slot| matches!(slot.loaded(), Some(Err((_, at))) if at.elapsed() > RETRY);
        slots.retain(|slot| slot.worker.is_active() && !is_due(slot));
        slots
    }

    /// Starts loading the agent on a worker, unless that has been done.
    fn slot(&self, worker: &Arc<Connected>) -> Slot {
        let mut slots = self.slots();
        if let Some(slot) = slots.iter().find(|slot| Arc::ptr_eq(&slot.worker, worker)) {
            return slot.clone();
        }
        let (agent, line, size) = (self.agent.clone(), worker.clone(), self.size);
        let loading = AbortOnDropHandle::new(tokio::spawn(async move {
            let pool = agent.pool(line, size).await;
            let pool = pool.inspect_err(|error| tracing::error!("an agent does not load: {error}"));
            pool.map(Arc::new).map_err(|error| (Refusal::from(error), Instant::now()))
        }));
        let pool = loading
            .map(|done| done.unwrap_or_else(|it| Err((Refusal::internal(it), Instant::now()))));
        let slot = Slot { worker: worker.clone(), pool: pool.boxed().shared() };
        slots.push(slot.clone());
        slot
    }

    /// The workers to ask, each with how long to wait first. `Err` if the agent has failed on all.
    fn ranked(&self, saved: Option<&Saved>) -> Result<Vec<(Arc<Connected>, Duration)>> {
        let (slots, suitable, mut ranked) = (self.slots(), self.suitable(), Vec::new());
        for worker in &suitable {
            let slot = slots.iter().find(|slot| Arc::ptr_eq(&slot.worker, worker));
            let Ok(pool) = slot.and_then(Slot::loaded).transpose() else { continue };
            let has_memory = pool.as_ref().zip(saved).is_some_and(|(pool, saved)| pool.fits(saved));
            let load = worker.load();
            let has_room = load.free > 0 && load.free_gpus >= self.needs.gpus;
            // One that has GPUs is kept for those who need them.
            let is_frugal = (self.needs.gpus > 0) == (worker.offer.gpus > 0);
            let is_ready = pool.is_some() || self.size == 0;
            ranked.push((
                Reverse((has_memory, has_room, is_ready, is_frugal, load.free)),
                worker.clone(),
            ));
        }
        if ranked.is_empty() && !suitable.is_empty() {
            let message = "the agent does not load on any worker; the operator's log has the cause";
            return Err(Kind::Failed.refuse("sandbox_failed", message));
        }
        ranked.sort_by_key(|(rank, _)| *rank);
        let mut delay = Duration::ZERO;
        let in_turn = |(Reverse((has_memory, ..)), worker): (Reverse<(bool, _, _, _, _)>, _)| {
            let next = delay + if has_memory { AFFINITY } else { HEAD_START };
            (worker, std::mem::replace(&mut delay, next))
        };
        Ok(ranked.into_iter().map(in_turn).collect())
    }

    /// A place for one sandbox, and the pool of the worker that it is on.
    pub(crate) async fn place(
        &self,
        partner: Option<&str>,
        saved: Option<&Saved>,
    ) -> Result<(Arc<Pool>, Seat)> {
        if self.suitable().is_empty() {
            tracing::warn!("waiting for a worker with {}", self.needs);
        }
        let placing = async {
            loop {
                let Some((worker, seat)) = self.seat(partner.unwrap_or_default(), saved).await?
                else {
                    continue;
                };
                if let Ok(pool) = self.slot(&worker).pool.await {
                    return Ok((pool, seat));
                }
            }
        };
        timeout(self.fleet.wait, placing).await.unwrap_or_else(|_| {
            let (needs, wait) = (self.needs, self.fleet.wait);
            let message = format!("no worker with {needs} had room within {wait:?} (cluster.wait)");
            Err(Kind::Busy.refuse("no_worker", message))
        })
    }

    /// `None` if the workers have changed meanwhile.
    async fn seat(
        &self,
        partner: &str,
        saved: Option<&Saved>,
    ) -> Result<Option<(Arc<Connected>, Seat)>> {
        let mut changes = self.fleet.connected.subscribe();
        let ranked = self.ranked(saved)?;
        ranked.first().inspect(|(best, _)| best.expect_one());
        let ask = async |(worker, delay): (Arc<Connected>, Duration)| {
            if !delay.is_zero() {
                sleep(delay).await;
            }
            let _held = worker.seat(partner).await.ok()?;
            Some((worker, Seat { _held }))
        };
        let mut asking: FuturesUnordered<_> = ranked.into_iter().map(ask).collect();
        loop {
            tokio::select! {
                biased;
                _ = changes.changed() => return Ok(None),
                Some(given) = asking.next() => if given.is_some() {
                    return Ok(given);
                },
            }
        }
    }
}

/// Keeps a pool on each worker that could be given a sandbox, and on no other.
async fn keep_warm(fleet: Arc<Fleet>, made: tokio::sync::oneshot::Receiver<Weak<Spread>>) {
    let (mut changes, Ok(spread)) = (fleet.connected.subscribe(), made.await) else { return };
    while let Some(spread) = spread.upgrade() {
        drop(spread.slots());
        for worker in spread.suitable().iter().filter(|_| spread.size > 0) {
            spread.slot(worker);
        }
        drop(spread);
        let _ = timeout(RETRY, changes.changed()).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_worker_must_have_the_tier_the_very_tee_and_enough_gpus() {
        let real = Some((Platform::Snp, false));
        let needs = Needs { tier: Tier::Confidential, tee: real, gpus: 2 };
        let good = Offer {
            tiers: vec![Tier::Process, Tier::Confidential],
            tee: real,
            gpus: 2,
            sandboxes: 1,
        };
        assert!(needs.are_met_by(&good));
        for lacking in [
            Offer { tiers: vec![Tier::Process, Tier::Microvm], ..good.clone() },
            Offer { tee: Some((Platform::Snp, true)), ..good.clone() },
            Offer { tee: Some((Platform::Tdx, false)), ..good.clone() },
            Offer { tee: None, ..good.clone() },
            Offer { gpus: 1, ..good.clone() },
        ] {
            assert!(!needs.are_met_by(&lacking), "{lacking:?}");
        }
    }
}

//! The one thread that appraises, and each partner's share of it. It runs at a low priority, so that
//! evidence in any amount takes only the time that admitted work leaves over.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::time::Instant;

use crate::locked::Locked;
use crate::refusal::{Kind, Refusal, Result};

/// Of one partner's appraisals, this many may be under way, most of them waiting.
const AT_ONCE: usize = 32;
/// Each caller may be rejected this often in a minute, since each rejection is an entry in the log.
const REJECTIONS: u32 = 60;
/// And a partner may have a vendor asked this often for what the hub has never had.
const FETCHES: u32 = 60;
const MINUTE: Duration = Duration::from_secs(60);

type Job = Box<dyn FnOnce() + Send>;

#[derive(Debug, Default)]
pub(super) struct Queue {
    jobs: OnceLock<mpsc::Sender<Job>>,
    shares: Mutex<HashMap<String, Arc<Share>>>,
    rejections: Counts,
    fetches: Counts,
}

#[derive(Debug)]
struct Share {
    places: Arc<Semaphore>,
    /// With one job each in the queue, partners take turns.
    turn: Arc<tokio::sync::Mutex<()>>,
}

/// One appraisal's place.
pub(crate) struct Place<'a> {
    queue: &'a Queue,
    subject: String,
    share: Arc<Share>,
    _held: OwnedSemaphorePermit,
}

#[derive(Debug, Default)]
struct Counts(Mutex<HashMap<String, (Instant, u32)>>);

impl Counts {
    /// Returns the count within this minute.
    fn add(&self, name: &str, more: u32) -> u32 {
        let mut counts = self.0.locked();
        counts.retain(|_, (start, count)| *count > 0 && start.elapsed() < MINUTE);
        let (_, count) = counts.entry(name.into()).or_insert((Instant::now(), 0));
        *count = count.saturating_add(more);
        *count
    }
}

impl Queue {
    pub(super) fn place(&self, partner: &str, subject: &str) -> Result<Place<'_>> {
        let crowded = |what| {
            Kind::Quota.refuse("too_many_appraisals", format!("{what}; try again in a minute"))
        };
        if self.rejections.add(subject, 0) >= REJECTIONS {
            return Err(crowded("too much of this attester's evidence was rejected"));
        }
        let new =
            || Arc::new(Share { places: Semaphore::new(AT_ONCE).into(), turn: Arc::default() });
        let share = self.shares.locked().entry(partner.into()).or_insert_with(new).clone();
        let held = share.places.clone().try_acquire_owned();
        Ok(Place {
            queue: self,
            subject: subject.into(),
            share,
            _held: held.map_err(|_| crowded("too much of this partner's evidence is waiting"))?,
        })
    }

    /// A made-up report names a chip that its vendor must be asked about, and vendors throttle.
    pub(super) fn may_fetch(&self, partner: &str) -> bool {
        self.fetches.add(partner, 1) <= FETCHES
    }

    fn start() -> mpsc::Sender<Job> {
        let (sender, jobs) = mpsc::channel::<Job>();
        std::thread::spawn(move || {
            // On Linux this is for the calling thread alone. Without it, appraisal only competes.
            #[cfg(target_os = "linux")]
            let _ = rustix::process::nice(10);
            for job in jobs {
                let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(job));
            }
        });
        sender
    }
}

impl Place<'_> {
    pub(crate) fn count_rejection(&self) {
        self.queue.rejections.add(&self.subject, 1);
    }

    pub(crate) async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T> {
        let (turn, (reply, done)) =
            (self.share.turn.clone().lock_owned().await, oneshot::channel());
        let job = Box::new(move || drop((reply.send(work()), turn)));
        self.queue.jobs.get_or_init(Queue::start).send(job).map_err(Refusal::internal)?;
        done.await.map_err(|_| Refusal::internal("an appraisal panicked"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_partner_that_floods_neither_fills_the_queue_nor_keeps_another_waiting() {
        let (queue, order) = (Queue::default(), Arc::new(Mutex::new(String::new())));
        let mut places: Vec<_> =
            (0..AT_ONCE).map(|_| (queue.place("a", "a").unwrap(), 'a')).collect();
        assert!(queue.place("a", "another").is_err());
        places.push((queue.place("b", "b").unwrap(), 'b'));
        let (open, gate) = mpsc::channel::<()>();
        let gate = Arc::new(Mutex::new(gate));
        let jobs = places.iter().map(|(place, name)| {
            let (order, gate, name) = (order.clone(), gate.clone(), *name);
            place.run(move || (gate.lock().unwrap().recv().ok(), order.lock().unwrap().push(name)))
        });
        let jobs = futures_util::future::try_join_all(jobs.map(tokio::task::unconstrained));
        tokio::join!(biased; jobs, async { drop(open) }).0.unwrap();
        assert!(order.lock().unwrap().starts_with("ab"));
    }

    #[tokio::test(start_paused = true)]
    async fn rejections_and_fetches_are_rationed_by_the_minute() {
        let queue = Queue::default();
        (0..REJECTIONS).for_each(|_| queue.place("acme", "rogue").unwrap().count_rejection());
        assert!(queue.place("acme", "rogue").is_err() && queue.place("acme", "honest").is_ok());
        assert_eq!((0..2 * FETCHES).filter(|_| queue.may_fetch("acme")).count(), FETCHES as usize);
        tokio::time::advance(MINUTE).await;
        assert!(queue.place("acme", "rogue").is_ok() && queue.may_fetch("acme"));
    }
}

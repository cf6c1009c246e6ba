//! Makes evidence for whoever asks, no faster than a security processor can bear.

use std::sync::Arc;
use std::time::Duration;

use lazaret_attestation::{Evidence, Role};
use lazaret_identity::Did;
use tokio::sync::{Mutex, Semaphore};
use tokio::time::{Instant, sleep_until};

use super::Bound;
use crate::partner::{Attester, Platform};
use crate::refusal::{Kind, Refusal, Result};

const PAUSE: Duration = Duration::from_millis(100);
const MOST_WAITING: usize = 16;

#[derive(Debug)]
pub(crate) struct Prover {
    attester: Arc<Attester>,
    platform: Platform,
    room: Semaphore,
    /// When the next piece may be started. Held while one is made.
    next: Arc<Mutex<Instant>>,
}

/// A hub's prover, and the TLS key that its evidence is bound to.
#[derive(Debug)]
pub(crate) struct HubProver {
    pub(crate) prover: Prover,
    pub(crate) tls_key: String,
}

impl Prover {
    /// Fails now, and not at the first challenge, if the platform gives no evidence.
    pub(crate) async fn open(attester: Attester, platform: Platform) -> Result<Self> {
        let (room, next) = (Semaphore::new(MOST_WAITING), Arc::new(Mutex::new(Instant::now())));
        let prover = Self { attester: attester.into(), platform, room, next };
        prover.evidence(&Bound::sample()).await?;
        if prover.is_simulated() {
            tracing::warn!("the platform is simulated: its evidence proves nothing");
        }
        Ok(prover)
    }

    fn is_simulated(&self) -> bool {
        self.platform.is_simulated()
    }

    /// What a card says about the platform.
    pub(crate) fn label(&self) -> &'static str {
        if self.is_simulated() { "simulated" } else { "hardware" }
    }

    pub(crate) async fn evidence(&self, bound: &Bound) -> Result<Evidence> {
        let _place = self.room.try_acquire().map_err(|_| {
            Kind::Busy.refuse("too_many_challenges", "too many are waiting for evidence; try again")
        })?;
        let mut next = self.next.clone().lock_owned().await;
        sleep_until(*next).await;
        *next = Instant::now() + PAUSE;
        let (attester, bound) = (self.attester.clone(), bound.clone());
        // The turn goes with the work, so that hanging up does not free it early.
        let work = move || {
            let _turn = next;
            attester.evidence(&bound.binding(None))
        };
        tokio::task::spawn_blocking(work).await.map_err(Refusal::internal)?
    }
}

impl HubProver {
    pub(crate) async fn evidence(&self, hub: &Did, nonce: String) -> Result<Evidence> {
        let (hub, subject, key) = (hub.to_string(), hub.to_string(), self.tls_key.clone());
        self.prover.evidence(&Bound { role: Role::Hub, hub, nonce, subject, key }).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_crowd_is_paced_and_the_rest_of_it_refused() {
        let attester = Attester::new(Platform::Simulated, &[]).unwrap();
        let prover = Prover::open(attester, Platform::Simulated).await.unwrap();
        let (start, bound) = (Instant::now(), Bound::sample());
        let crowd = (0..MOST_WAITING + 3).map(|_| prover.evidence(&bound));
        let answers = futures_util::future::join_all(crowd).await;
        let refused: Vec<_> = answers.into_iter().filter_map(|made| made.err()).collect();
        assert_eq!(
            refused.iter().map(|r| &*r.code).collect::<Vec<_>>(),
            ["too_many_challenges"; 3]
        );
        assert!(start.elapsed() >= PAUSE * MOST_WAITING as u32);
    }
}

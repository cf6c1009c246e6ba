//! Holds a proof, and gets the next one once half its life has passed.

use std::time::Duration;

use chrono::{DateTime, Utc};
use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::refusal::{Kind, Refusal, Result};

/// A peer that fails is left alone this long, however many are asking.
const RETRY: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(crate) struct Renewed<T> {
    lifetime: Duration,
    state: Mutex<State<T>>,
}

#[derive(Debug)]
struct State<T> {
    held: Option<Held<T>>,
    failed: Option<(Refusal, Instant)>,
}

#[derive(Debug)]
struct Held<T> {
    proof: T,
    due: Instant,
    ends: Instant,
}

pub(crate) trait Proof: Clone {
    /// When a date or grace period that it rests on runs out.
    fn valid_until(&self) -> Option<DateTime<Utc>>;
}

impl Proof for lazaret_attestation::Appraisal {
    fn valid_until(&self) -> Option<DateTime<Utc>> {
        self.valid_until()
    }
}

impl<T: Proof> Renewed<T> {
    pub(crate) fn new(lifetime: Duration) -> Self {
        Self { lifetime, state: Mutex::new(State { held: None, failed: None }) }
    }

    /// A proof that has not expired, and when to ask again. `prove` runs only if one is due. A
    /// peer that is merely [busy](Kind::Busy) keeps its proof to the end; any other failure ends it.
    pub(crate) async fn get(&self, prove: impl Future<Output = Result<T>>) -> Result<(T, Instant)> {
        let mut state = self.state.lock().await;
        let asked = Instant::now();
        if let Some(held) = state.held.as_ref().filter(|held| asked < held.due) {
            return Ok((held.proof.clone(), held.due));
        }
        let (refusal, retry) = match state.failed.take().filter(|(_, retry)| asked < *retry) {
            Some(recent) => recent,
            None => match prove.await {
                Ok(proof) => {
                    let left = |end: DateTime<Utc>| (end - Utc::now()).to_std().unwrap_or_default();
                    let left = proof.valid_until().map_or(self.lifetime, left);
                    // A policy's own end is not halved: a new proof would end then too.
                    let (due, ends) =
                        (asked + left.min(self.lifetime / 2), asked + left.min(self.lifetime));
                    state.held = Some(Held { proof: proof.clone(), due, ends });
                    return Ok((proof, due));
                }
                Err(refusal) => (refusal, Instant::now() + RETRY),
            },
        };
        state.failed = Some((refusal.clone(), retry));
        state.held.take_if(|held| refusal.kind != Kind::Busy || Instant::now() >= held.ends);
        let held = state.held.as_ref().ok_or(refusal)?;
        Ok((held.proof.clone(), retry.min(held.ends)))
    }

    /// Drops the proof, if it is still the one that `stale` describes.
    pub(crate) async fn forget(&self, stale: impl FnOnce(&T) -> bool) {
        self.state.lock().await.held.take_if(|held| stale(&held.proof));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LAST_OF_ITS_POLICY: u8 = 9;

    impl Proof for u8 {
        fn valid_until(&self) -> Option<DateTime<Utc>> {
            (*self == LAST_OF_ITS_POLICY).then(Utc::now)
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_proof_ends_with_its_policy() {
        let held = Renewed::new(Duration::from_secs(100));
        assert_eq!(after(0, &held, Ok(LAST_OF_ITS_POLICY)).await, Some(LAST_OF_ITS_POLICY));
        assert_eq!(after(1, &held, Err(Kind::Busy)).await, None);
    }

    async fn after(seconds: u64, held: &Renewed<u8>, next: Result<u8, Kind>) -> Option<u8> {
        tokio::time::advance(Duration::from_secs(seconds)).await;
        let next = async { next.map_err(|kind| kind.refuse("no", "no")) };
        held.get(next).await.ok().map(|(proof, _)| proof)
    }

    #[tokio::test(start_paused = true)]
    async fn a_proof_is_renewed_early_and_outlasts_an_outage_but_not_its_life() {
        let held = Renewed::new(Duration::from_secs(100));
        assert_eq!(after(0, &held, Ok(1)).await, Some(1));
        assert_eq!(after(49, &held, Ok(2)).await, Some(1));
        assert_eq!(after(1, &held, Ok(2)).await, Some(2));
        assert_eq!(after(99, &held, Err(Kind::Busy)).await, Some(2));
        assert_eq!(after(1, &held, Err(Kind::Busy)).await, None);
    }

    #[tokio::test(start_paused = true)]
    async fn a_rejection_ends_a_proof_at_once() {
        let held = Renewed::new(Duration::from_secs(100));
        assert_eq!(after(0, &held, Ok(1)).await, Some(1));
        assert_eq!(after(50, &held, Err(Kind::BadAgent)).await, None);
        assert_eq!(after(0, &held, Ok(2)).await, None);
        assert_eq!(after(1, &held, Ok(2)).await, Some(2));
    }
}

//! Keeps processor time free while a partner asks for more than its share of tasks.
//!
//! Launching sandboxes is most of what a flood of short tasks costs. Taking turns would not be enough:
//! with every processor busy, each step of another partner's task waits for one.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::Turns;
use crate::locked::Locked;

/// How long a refusal counts: longer than its `Retry-After`.
const REMEMBERED: Duration = Duration::from_secs(2);
const LONGEST_REST: Duration = Duration::from_millis(50);

#[derive(Debug)]
pub(crate) struct Floods {
    /// When each partner was last refused for its share.
    refused: Mutex<HashMap<String, Instant>>,
    /// For the launches of all floods together.
    lanes: Arc<Turns>,
}

impl Floods {
    pub(super) fn new(processors: usize) -> Self {
        Self { refused: Mutex::default(), lanes: Turns::new(processors.div_ceil(2)) }
    }

    pub(super) fn note(&self, partner: &str) {
        let mut refused = self.refused.locked();
        refused.retain(|_, at| at.elapsed() < REMEMBERED);
        refused.insert(partner.into(), Instant::now());
    }

    pub(crate) fn has(&self, partner: &str) -> bool {
        self.refused.locked().get(partner).is_some_and(|at| at.elapsed() < REMEMBERED)
    }

    /// Runs a flood's launch in a lane, which then rests for a quarter of the time that took. So the busier
    /// the host, the further apart they are.
    pub(crate) async fn pace<T>(&self, partner: &str, launch: impl Future<Output = T>) -> T {
        let lane = self.lanes.take(partner).await;
        let begun = Instant::now();
        let launched = launch.await;
        let resting = sleep((begun.elapsed() / 4).min(LONGEST_REST));
        tokio::spawn(async move {
            resting.await;
            drop(lane);
        });
        launched
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_a_partner_that_was_just_refused_floods() {
        let floods = Floods::new(2);
        floods.note("loud");
        sleep(REMEMBERED / 2).await;
        assert!(floods.has("loud") && !floods.has("quiet"));
        sleep(REMEMBERED / 2).await;
        assert!(!floods.has("loud"));
        floods.note("another");
        assert_eq!(floods.refused.locked().len(), 1);
    }

    #[tokio::test(start_paused = true)]
    async fn floods_share_half_the_processors_and_rest_between_launches() {
        let (floods, start) = (Floods::new(4), Instant::now());
        let launch = async |(partner, lasts)| {
            let launching = async {
                let begun = start.elapsed().as_millis();
                sleep(Duration::from_millis(lasts)).await;
                begun
            };
            floods.pace(partner, launching).await
        };
        let launches = [("a", 20), ("b", 1000), ("a", 2000), ("a", 10)].map(launch);
        assert_eq!(join_all(launches).await, [0, 0, 25, 1050]);
    }
}

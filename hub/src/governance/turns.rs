//! An agent's or a worker's places for running tasks. A freed one goes to whichever waiting partner has the
//! fewest, so a partner's queue is only ever in its own way.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};

use tokio::sync::oneshot;

use crate::locked::Locked;

/// A flood that holds this many places does not get the last.
const ENOUGH: usize = 3;

#[derive(Debug)]
pub(crate) struct Turns(Mutex<State>);

#[derive(Debug)]
struct State {
    free: usize,
    /// Counts the turns that have been given.
    clock: u64,
    partners: HashMap<String, Share>,
}

#[derive(Debug, Default)]
struct Share {
    holding: usize,
    last_served: u64,
    /// As it was when it last asked.
    is_flood: bool,
    waiting: VecDeque<oneshot::Sender<Turn>>,
}

#[derive(Debug)]
pub(crate) struct Turn(Option<(Arc<Turns>, String)>);

impl Turns {
    pub(crate) fn new(free: usize) -> Arc<Self> {
        Arc::new(Self(Mutex::new(State { free, clock: 0, partners: HashMap::new() })))
    }

    pub(crate) async fn take(self: &Arc<Self>, partner: &str) -> Turn {
        self.take_as(partner, false).await
    }

    /// A flood leaves a place free, for which another partner then need not wait.
    pub(crate) async fn take_as(self: &Arc<Self>, partner: &str, is_flood: bool) -> Turn {
        let (sender, given) = oneshot::channel();
        {
            let mut state = self.lock();
            let share = state.partners.entry(partner.into()).or_default();
            share.is_flood = is_flood;
            share.waiting.retain(|waiter| !waiter.is_closed());
            share.waiting.push_back(sender);
            self.hand_out(&mut state);
        }
        match given.await {
            Ok(turn) => turn,
            Err(_) => std::future::pending().await,
        }
    }

    /// How many places are free, and how many are waited for.
    pub(crate) fn count(&self) -> (usize, usize) {
        let state = self.lock();
        let waiting = state.partners.values().flat_map(|share| &share.waiting);
        (state.free, waiting.filter(|waiter| !waiter.is_closed()).count())
    }

    fn hand_out(self: &Arc<Self>, state: &mut State) {
        while state.free > 0 {
            let is_last = state.free == 1;
            let waiting = state.partners.iter_mut().filter(|(_, share)| {
                let must_leave_it = is_last && share.is_flood && share.holding >= ENOUGH;
                !must_leave_it && !share.waiting.is_empty()
            });
            let next = waiting.min_by_key(|(_, share)| (share.holding, share.last_served));
            let Some((partner, share)) = next else { break };
            let Some(waiter) = share.waiting.pop_front() else { break };
            match waiter.send(Turn(Some((self.clone(), partner.clone())))) {
                Ok(()) => {
                    (state.free, state.clock) = (state.free - 1, state.clock + 1);
                    (share.holding, share.last_served) = (share.holding + 1, state.clock);
                }
                Err(mut unwanted) => unwanted.0 = None,
            }
        }
        state.partners.retain(|_, share| share.holding > 0 || !share.waiting.is_empty());
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.locked()
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let Some((turns, partner)) = self.0.take() else { return };
        let mut state = turns.lock();
        state.free += 1;
        state.partners.entry(partner).and_modify(|share| share.holding -= 1);
        turns.hand_out(&mut state);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_newcomer_goes_before_a_flood_and_a_waiter_that_leaves_loses_no_place() {
        let turns = Turns::new(1);
        let running = turns.take("flood").await;
        let mut waiters = ["flood", "flood", "quiet"].map(|name| Box::pin(turns.take(name)));
        assert!(waiters.iter_mut().all(|waiter| waiter.now_or_never().is_none()));
        let [gone, mut flood, quiet] = waiters;
        drop((gone, running));
        assert!((&mut flood).now_or_never().is_none());
        drop(quiet.now_or_never().unwrap());
        drop(flood.now_or_never().unwrap());
        assert!(turns.lock().partners.is_empty() && turns.lock().free == 1);
    }

    #[test]
    fn a_flood_leaves_the_last_place_unless_there_are_very_few() {
        for (places, taken) in [(1, 1), (3, 3), (4, 3), (32, 31)] {
            let turns = Turns::new(places);
            let ask = |_| turns.take_as("flood", true).now_or_never();
            let held: Vec<_> = (0..40).filter_map(ask).collect();
            assert_eq!(held.len(), taken);
            assert_eq!(turns.take("quiet").now_or_never().is_some(), taken < places);
            // It has stopped flooding.
            assert_eq!(turns.take("flood").now_or_never().is_some(), taken < places);
        }
    }
}

//! Connections that hold something while the hub waits for their peers. When they hold too much,
//! whichever has waited longest is closed, so a peer that is prompt is never in danger.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};

use tokio::sync::Notify;

use crate::locked::Locked;

#[derive(Debug, Default)]
pub(super) struct Line(Mutex<State>);

#[derive(Debug, Default)]
struct State {
    joined: u64,
    weight: usize,
    /// In the order of joining: each one's weight, and what closes its connection.
    places: BTreeMap<u64, (usize, Arc<Notify>)>,
}

#[derive(Debug)]
pub(super) struct Place(Arc<Line>, u64);

impl Line {
    /// Joins at the back. The line may weigh `most`, or else hold this place alone.
    pub(super) fn join(self: &Arc<Self>, oust: &Arc<Notify>, weight: usize, most: usize) -> Place {
        let mut state = self.lock();
        let number = state.joined;
        (state.joined, state.weight) = (number + 1, state.weight + weight);
        state.places.insert(number, (weight, oust.clone()));
        state.trim(most);
        Place(self.clone(), number)
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.locked()
    }
}

impl State {
    fn trim(&mut self, most: usize) {
        while self.weight > most
            && self.places.len() > 1
            && let Some((_, (weight, oust))) = self.places.pop_first()
        {
            self.weight -= weight;
            oust.notify_one();
        }
    }
}

impl Place {
    /// Weighs `more`, up to `heaviest`, and keeps its place in the order.
    pub(super) fn grow(&self, more: usize, heaviest: usize, most: usize) {
        let mut state = self.0.lock();
        let Some((weight, _)) = state.places.get_mut(&self.1) else { return };
        let more = more.min(heaviest.saturating_sub(*weight));
        *weight += more;
        state.weight += more;
        state.trim(most);
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let mut state = self.0.lock();
        if let Some((weight, _)) = state.places.remove(&self.1) {
            state.weight -= weight;
        }
    }
}

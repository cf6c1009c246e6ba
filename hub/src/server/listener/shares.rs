//! A fixed amount that partners draw on. Nobody gets so much that it would hold over three times what
//! is left, unless that is its one unit. So one alone can have three quarters, and a flood leaves something for whoever
//! holds little.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};

use crate::locked::Locked;
use crate::refusal::Kind;

#[derive(Debug)]
pub(super) struct Shares(Mutex<State>);

#[derive(Debug)]
struct State {
    free: usize,
    held: HashMap<String, usize>,
}

#[derive(Debug)]
pub(crate) struct Share {
    of: Arc<Shares>,
    whose: String,
    amount: usize,
}

impl Shares {
    pub(super) fn new(free: usize) -> Arc<Self> {
        Arc::new(Self(Mutex::new(State { free, held: HashMap::new() })))
    }

    /// A share of nothing yet.
    pub(super) fn open(self: &Arc<Self>, whose: &str) -> Share {
        Share { of: self.clone(), whose: whose.into(), amount: 0 }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.locked()
    }
}

impl Share {
    pub(crate) fn amount(&self) -> usize {
        self.amount
    }

    /// Fails as [`Kind::Quota`] if its owner's other shares are the cause, and else as [`Kind::Busy`].
    pub(crate) fn grow_to(&mut self, amount: usize) -> Result<(), Kind> {
        let more = amount.saturating_sub(self.amount);
        if more == 0 {
            return Ok(());
        }
        let state = &mut *self.of.lock();
        let (held, left) = (state.held.get_mut(&self.whose), state.free.checked_sub(more));
        let others = held.as_ref().map_or(0, |held| **held - self.amount);
        if others.saturating_add(amount) > left.unwrap_or(0).saturating_mul(3).max(1) {
            return Err(if others > 0 { Kind::Quota } else { Kind::Busy });
        }
        (state.free, self.amount) = (left.ok_or(Kind::Busy)?, amount);
        match held {
            Some(held) => *held += more,
            None => drop(state.held.insert(self.whose.clone(), more)),
        }
        Ok(())
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let mut state = self.of.lock();
        state.free += self.amount;
        if let Some(held) = state.held.get_mut(&self.whose) {
            *held -= self.amount;
            if *held == 0 {
                state.held.remove(&self.whose);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_flood_leaves_a_quarter_of_what_it_found_and_gives_all_back() {
        let shares = Shares::new(64);
        let one = |whose| {
            let mut share = shares.open(whose);
            share.grow_to(1).map(|()| share)
        };
        let flood = |whose| std::iter::from_fn(|| one(whose).ok()).collect::<Vec<_>>();
        let floods = ["a", "b", "c", "d"].map(flood);
        assert_eq!(floods.each_ref().map(Vec::len), [48, 12, 3, 1]);
        assert_eq!([one("a").err(), one("e").err()], [Some(Kind::Quota), Some(Kind::Busy)]);
        drop(floods);
        assert!(shares.lock().held.is_empty() && shares.open("a").grow_to(48).is_ok());
        assert_eq!(shares.open("a").grow_to(49), Err(Kind::Busy));
    }
}

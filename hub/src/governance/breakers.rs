//! Notices a task that goes round in a loop, or that suddenly sends far too much.

use std::collections::VecDeque;
use std::time::Duration;

use lazaret_provenance::Hash;
use tokio::time::Instant;

use crate::config::Cap;

/// The recent actions that are remembered. A loop with a longer round is left to the budgets.
const MOST_REMEMBERED: usize = 4096;
/// Bytes that leave within this share of a window are counted together.
const SLICES: u32 = 64;

#[derive(Debug, Default)]
pub(super) struct Breakers {
    recent: VecDeque<(Instant, Hash)>,
    sent: VecDeque<(Instant, u64)>,
    /// Why nothing may leave until an operator says so.
    pub(super) frozen: Option<String>,
}

fn within<T>(all: &VecDeque<(Instant, T)>, window: Duration) -> impl Iterator<Item = &T> {
    let now = Instant::now();
    all.iter().rev().take_while(move |(at, _)| now - *at < window).map(|(_, item)| item)
}

fn forget<T>(all: &mut VecDeque<(Instant, T)>, caps: &[Cap]) {
    let longest = caps.iter().filter_map(|cap| cap.per).max().unwrap_or_default();
    let recent = within(all, longest).count();
    all.drain(..all.len() - recent);
}

impl Breakers {
    /// Counts an attempt, and names the cap that it passes. A loop that keeps trying stays broken.
    pub(super) fn repeat<'a>(&mut self, caps: &'a [Cap], action: Hash) -> Option<&'a Cap> {
        forget(&mut self.recent, caps);
        if self.recent.len() == MOST_REMEMBERED {
            self.recent.pop_front();
        }
        self.recent.push_back((Instant::now(), action));
        caps.iter().find(|cap| {
            let same =
                within(&self.recent, cap.per.unwrap_or_default()).filter(|it| **it == action);
            same.count() as u64 > cap.most
        })
    }

    /// Freezes the task if these bytes would pass a cap.
    pub(super) fn foresee(&mut self, caps: &[Cap], bytes: u64) {
        let passed = caps.iter().find(|cap| {
            within(&self.sent, cap.per.unwrap_or_default()).sum::<u64>() + bytes > cap.most
        });
        if let Some(cap) = passed.filter(|_| self.frozen.is_none()) {
            crate::telemetry::metrics::intervened("egress_frozen");
            self.frozen =
                Some(format!("the task is frozen: it tried to send more than {}", cap.written));
        }
    }

    pub(super) fn count(&mut self, caps: &[Cap], bytes: u64) {
        let Some(shortest) = caps.iter().filter_map(|cap| cap.per).min() else { return };
        match self.sent.back_mut() {
            Some((at, sum)) if at.elapsed() < shortest / SLICES => *sum += bytes,
            _ => {
                forget(&mut self.sent, caps);
                self.sent.push_back((Instant::now(), bytes));
            }
        }
    }

    pub(super) fn thaw(&mut self) {
        self.frozen = None;
        self.sent.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn caps(most: u64) -> [Cap; 1] {
        [Cap { most, per: Some(Duration::from_secs(10)), written: String::new() }]
    }

    #[tokio::test(start_paused = true)]
    async fn a_loop_is_broken_until_it_pauses_and_other_actions_go_on() {
        let (mut breakers, caps) = (Breakers::default(), caps(2));
        let mut trips = |byte| breakers.repeat(&caps, Hash([byte; 32])).is_some();
        assert_eq!([1, 2, 1, 2, 1, 3, 1].map(&mut trips), [0, 0, 0, 0, 1, 0, 1].map(|n| n == 1));
        tokio::time::advance(Duration::from_secs(10)).await;
        assert!(!trips(1));
    }

    #[tokio::test(start_paused = true)]
    async fn a_freeze_outlasts_its_window() {
        let (mut breakers, caps) = (Breakers::default(), caps(100));
        for _ in 0..5 {
            breakers.foresee(&caps, 50);
            breakers.count(&caps, 50);
            tokio::time::advance(Duration::from_secs(6)).await;
        }
        assert!(breakers.frozen.is_none());
        breakers.foresee(&caps, 51);
        tokio::time::advance(Duration::from_secs(60)).await;
        breakers.foresee(&caps, 1);
        assert!(breakers.frozen.is_some());
    }
}

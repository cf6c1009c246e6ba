//! Remembers sealed requests until they expire, so that none is carried out twice.

use std::collections::BTreeSet;

use lazaret_provenance::Hash;

use crate::refusal::{Kind, Result};

const MOST: usize = 1 << 20;

#[derive(Debug, Default)]
pub(super) struct Replays {
    seen: BTreeSet<(i64, [u8; 32])>,
    /// The host sets a TEE's clock, and must not revive a request by turning it back.
    latest: i64,
}

impl Replays {
    pub(super) fn admit(&mut self, id: Hash, expires: i64, now: i64) -> Result<()> {
        self.latest = self.latest.max(now);
        while self.seen.first().is_some_and(|(expires, _)| *expires <= self.latest) {
            self.seen.pop_first();
        }
        if self.seen.len() >= MOST {
            return Err(Kind::Busy.refuse("too_many_requests", "too many requests; try again"));
        }
        if expires <= self.latest || !self.seen.insert((expires, id.0)) {
            return Err(Kind::Forbidden.refuse("request_replayed", "the request is used or old"));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn turning_the_clock_back_revives_no_request() {
        let (mut replays, first, second) = (Replays::default(), Hash([1; 32]), Hash([2; 32]));
        assert!(replays.admit(first, 100, 0).is_ok());
        assert!(replays.admit(first, 100, 1).is_err());
        assert!(replays.admit(second, 300, 200).is_ok());
        assert_eq!(replays.seen.len(), 1);
        assert!(replays.admit(first, 100, 1).is_err());
    }
}

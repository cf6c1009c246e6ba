//! Keeps apart what is fetched on each partner's word, so that none can crowd out another's.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use lazaret_identity::credential::StatusList;
use lazaret_identity::{Did, Document};
use tokio::sync::Semaphore;
use tokio::time::Instant;

use super::Cache;
use crate::locked::Locked;
use crate::refusal::{Kind, Result};

/// Whoever may delegate can name any number of DIDs and lists. All that stem from one credential
/// get this many fetches a minute.
const FETCHES: u32 = 300;
const MINUTE: Duration = Duration::from_secs(60);
const AT_ONCE: usize = 32;

/// For each partner or issuer: the lane of what it named itself, and that of its delegates.
#[derive(Debug, Default)]
pub(super) struct Lanes(Mutex<HashMap<Did, [Arc<Lane>; 2]>>);

#[derive(Debug)]
pub(super) struct Lane {
    pub(super) documents: Cache<Did, Document>,
    pub(super) lists: Cache<(Did, String), StatusList>,
    pub(super) fetching: Semaphore,
    /// Held while a list's signature is checked, which can take milliseconds.
    pub(super) checking: Arc<tokio::sync::Mutex<()>>,
    /// When each credential's minute began, and its fetches since.
    counts: Mutex<HashMap<String, (Instant, u32)>>,
}

impl Default for Lane {
    fn default() -> Self {
        let (documents, lists, checking, counts) = Default::default();
        Self { documents, lists, fetching: Semaphore::new(AT_ONCE), checking, counts }
    }
}

impl Lanes {
    pub(super) fn of(&self, partner: &Did, delegated: bool) -> Arc<Lane> {
        let mut lanes = self.0.locked();
        let [own, delegates] = lanes.entry(partner.clone()).or_default();
        if delegated { delegates.clone() } else { own.clone() }
    }
}

impl Lane {
    /// Counts a fetch against the credential with this id.
    pub(super) fn count(&self, credential: &str) -> Result<()> {
        let mut counts = self.counts.locked();
        counts.retain(|_, (start, _)| start.elapsed() < MINUTE);
        let (start, count) = counts.entry(credential.into()).or_insert((Instant::now(), 0));
        *count = count.saturating_add(1);
        if *count > FETCHES {
            let left = MINUTE.saturating_sub(start.elapsed());
            let message =
                "this credential's delegations name too many DIDs and lists; try in a minute";
            return Err(Kind::Quota.refuse("too_many_fetches", message).lasting(left));
        }
        Ok(())
    }
}

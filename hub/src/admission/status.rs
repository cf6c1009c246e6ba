//! The status lists of the hub's own credentials, for others who check them. The hub itself goes by
//! its records.
//!
//! A list is named `KEY-PAGE`, and is signed by the key that signed its credentials.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use bytes::Bytes;
use chrono::{TimeDelta, Utc};
use lazaret_identity::credential::{Format, StatusList};
use lazaret_identity::vouch::Purpose;
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::Admission;
use crate::agents::Site;
use crate::refusal::{Kind, Refusal, Result};

/// How long a verifier may keep a list, and the hub a signed copy in which nothing has changed.
const TTL: Duration = Duration::from_secs(60);
/// So that an old copy cannot be passed off for long.
const VALIDITY: TimeDelta = TimeDelta::hours(1);

/// The lists that were last signed, by URL. Each is for one state of the roster.
#[derive(Debug, Default)]
pub(super) struct Published(Mutex<HashMap<String, (u64, Instant, Bytes)>>);

impl Admission {
    /// A random place, so that a list does not show the order in which partners came.
    pub(super) async fn free_status_entry(&self, key: u32) -> Result<(String, u32)> {
        let mut page = 0;
        loop {
            let list = format!("{key}-{page}");
            let taken = self.store.status_entries(&list).await?;
            let taken: HashSet<_> = taken.into_iter().map(|(index, _)| index).collect();
            while taken.len() < StatusList::ENTRIES as usize / 2 {
                let random = lazaret_identity::random().map_err(Refusal::internal)?;
                let index = u32::from_le_bytes(random) % StatusList::ENTRIES;
                if !taken.contains(&index) {
                    return Ok((list, index));
                }
            }
            page += 1;
        }
    }

    pub(crate) async fn status_list(&self, site: &Site, name: &str) -> Result<Bytes> {
        let unknown = || Kind::NotFound.refuse("not_found", "the hub has no such status list");
        let keys = self.keys.generations(Purpose::Credentials);
        let key = keys
            .iter()
            .find(|key| name.starts_with(&format!("{}-", key.number)))
            .ok_or_else(unknown)?;
        let url = format!("{}/status/{name}", site.url);
        let mut published = self.published.0.lock().await;
        let version = self.in_force().version;
        if let Some((_, _, signed)) =
            published.get(&url).filter(|(of, at, _)| *of == version && at.elapsed() < TTL)
        {
            return Ok(signed.clone());
        }
        let entries = self.store.status_entries(name).await?;
        if entries.is_empty() {
            return Err(unknown());
        }
        let (mut list, now) = (StatusList::new(url.clone()), Utc::now());
        let mut revoked = entries.into_iter().filter(|(_, revoked)| *revoked);
        revoked.try_for_each(|(index, _)| list.revoke(index)).map_err(Refusal::internal)?;
        let signed = list.issue(&key.key, Format::default(), TTL, now, Some(now + VALIDITY));
        let signed = Bytes::from(signed.map_err(Refusal::internal)?.to_string());
        published.insert(url, (version, Instant::now(), signed.clone()));
        Ok(signed)
    }
}

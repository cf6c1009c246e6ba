//! Credentials that their holders have left with the hub, so as to be known by a signature alone.

use chrono::{DateTime, Utc};
use lazaret_provenance::Entry;

use super::Store;
use super::sql::query;
use super::writer::Reach;
use crate::refusal::Result;

/// For each partner, whose issuer could otherwise fill the disk.
pub(super) const MOST: u32 = 10_000;
/// For the delegations of each credential, whose holder could otherwise take its partner's room.
pub(super) const MOST_DELEGATED: u32 = 250;

impl Store {
    /// Replaces what the holder lodged before. False if there is no room.
    pub(crate) async fn lodge(
        &self,
        holder: String,
        partner: String,
        first_id: String,
        credential: String,
        expires: DateTime<Utc>,
        entry: Entry,
    ) -> Result<bool> {
        let lodge = query(
            "INSERT INTO lodged SELECT ?1, ?2, ?3, ?4, ?5
             WHERE (SELECT count(*) < ?6 AND count(*) FILTER (WHERE first_id = ?3) < ?7
                    FROM lodged WHERE partner = ?2 AND holder != ?1)
             ON CONFLICT (holder) DO UPDATE
             SET partner = ?2, first_id = ?3, expires_at = ?4, credential = ?5",
            (holder, partner, first_id, expires, credential, MOST, MOST_DELEGATED),
        );
        self.change_all(Reach::Cluster, vec![lodge], Some(entry)).await
    }

    pub(crate) async fn lodged(&self, holder: &str) -> Result<Option<String>> {
        let find = query("SELECT credential FROM lodged WHERE holder = ?", (holder,));
        Ok(self.readers.first(find).await?)
    }
}

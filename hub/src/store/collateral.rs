//! The vendors' collateral, as files that are authenticated again whenever they are read.

use chrono::{DateTime, Utc};
use lazaret_provenance::Entry;

use super::sql::query;
use super::writer::Reach;
use super::{Store, Topic};
use crate::refusal::Result;

#[derive(Debug, Clone)]
pub(crate) struct StoredCollateral {
    pub(crate) key: String,
    pub(crate) file: Vec<u8>,
    /// `vendor`, `import` or `attester`.
    pub(crate) source: String,
    /// When it arrived, or its vendor last had nothing newer.
    pub(crate) checked: DateTime<Utc>,
    pub(crate) used: DateTime<Utc>,
}

impl Store {
    pub(crate) async fn collateral(&self) -> Result<Vec<StoredCollateral>> {
        let all =
            query("SELECT key, file, source, checked_at, used_at FROM collateral ORDER BY key", ());
        let stored = |(key, file, source, checked, used)| StoredCollateral {
            key,
            file,
            source,
            checked,
            used,
        };
        Ok(self.readers.all(all).await?.into_iter().map(stored).collect())
    }

    /// `entry` records a new edition. False if another replica has stored another than `old`.
    pub(crate) async fn put_collateral(
        &self,
        StoredCollateral { key, file, source, checked, used }: StoredCollateral,
        old: Option<Vec<u8>>,
        entry: Option<Entry>,
    ) -> Result<bool> {
        let put = query(
            "INSERT INTO collateral VALUES (?1, ?2, ?3, ?4, ?5) ON CONFLICT (key) DO UPDATE
             SET file = ?2, source = ?3, checked_at = ?4, used_at = ?5
             WHERE collateral.file = ?6 OR ?7 = 0",
            (key, file, source, checked, used, old, self.is_shared()),
        );
        match entry {
            Some(_) => self.publish(Topic::Collateral, vec![put], entry).await,
            None => self.change_all(Reach::Cluster, vec![put], None).await,
        }
    }

    /// False if there is no such item.
    pub(crate) async fn forget_collateral(&self, key: &str, entry: Entry) -> Result<bool> {
        let forget = query("DELETE FROM collateral WHERE key = ?", (key,));
        self.publish(Topic::Collateral, vec![forget], Some(entry)).await
    }
}

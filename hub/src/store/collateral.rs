//! The vendors' collateral, as files that are authenticated again whenever they are read.

use chrono::{DateTime, Utc};
use lazaret_provenance::Entry;

use super::{Store, time};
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
        let rows = sqlx::query_as(
            "SELECT key, file, source, checked_at, used_at FROM collateral ORDER BY key",
        );
        let stored = |(key, file, source, checked, used)| StoredCollateral {
            key,
            file,
            source,
            checked: time(checked),
            used: time(used),
        };
        Ok(rows.fetch_all(&self.readers).await?.into_iter().map(stored).collect())
    }

    /// `entry` records a new edition.
    pub(crate) async fn put_collateral(
        &self,
        item: StoredCollateral,
        entry: Option<Entry>,
    ) -> Result<()> {
        let query = sqlx::query("REPLACE INTO collateral VALUES (?, ?, ?, ?, ?)");
        let query = query.bind(item.key).bind(item.file).bind(item.source);
        let query = query.bind(item.checked.timestamp_micros()).bind(item.used.timestamp_micros());
        self.change_all(vec![query], entry).await.map(drop)
    }

    /// False if there is no such item.
    pub(crate) async fn forget_collateral(&self, key: &str, entry: Entry) -> Result<bool> {
        let query = sqlx::query("DELETE FROM collateral WHERE key = ?").bind(key.to_owned());
        self.change_all(vec![query], Some(entry)).await
    }
}

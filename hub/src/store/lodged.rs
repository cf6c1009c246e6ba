//! Credentials that their holders have left with the hub, so as to be known by a signature alone.

use chrono::{DateTime, Utc};
use lazaret_provenance::Entry;

use super::{Store, log};
use crate::refusal::Result;

/// For each partner, whose issuer could otherwise fill the disk.
const MOST: u32 = 10_000;
/// For the delegations of each credential, whose holder could otherwise take its partner's room.
const MOST_DELEGATED: u32 = 250;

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
        let query = sqlx::query(
            "REPLACE INTO lodged SELECT ?1, ?2, ?3, ?4, ?5
             WHERE (SELECT count(*) < ?6 AND total(first_id = ?3) < ?7
                    FROM lodged WHERE partner = ?2 AND holder != ?1)",
        );
        let query = query
            .bind(holder)
            .bind(partner)
            .bind(first_id)
            .bind(expires.timestamp_micros())
            .bind(credential);
        let lodge = self.writer.write(move |db| {
            Box::pin(async move {
                let lodged =
                    query.bind(MOST).bind(MOST_DELEGATED).execute(&mut *db).await?.rows_affected()
                        > 0;
                if lodged {
                    log::append(db, &[entry]).await?;
                }
                Ok(lodged)
            })
        });
        lodge.await
    }

    pub(crate) async fn lodged(&self, holder: &str) -> Result<Option<String>> {
        let query = sqlx::query_scalar("SELECT credential FROM lodged WHERE holder = ?");
        Ok(query.bind(holder).fetch_optional(&self.readers).await?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::log::Event;

    #[tokio::test]
    async fn one_credentials_delegates_leave_room_for_others() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(&folder.path().join("db")).await.unwrap();
        let lodge = |holder: u32, first: &str| {
            let entry = Event::RefusalsSkipped { count: 0 }.entry().unwrap();
            store.lodge(
                holder.to_string(),
                "acme".into(),
                first.into(),
                String::new(),
                Utc::now(),
                entry,
            )
        };
        let all =
            futures_util::future::try_join_all((0..=MOST_DELEGATED).map(|n| lodge(n, "rogue")));
        assert_eq!(all.await.unwrap().iter().filter(|lodged| !**lodged).count(), 1);
        assert!(lodge(0, "rogue").await.unwrap() && lodge(MOST, "other").await.unwrap());
    }
}

//! The workers that have joined, and the tokens with which others may.

use chrono::{DateTime, Utc};
use lazaret_provenance::{Entry, Hash};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::sql::query;
use super::writer::{Reach, Writing};
use super::{Store, Topic};
use crate::refusal::Result;

/// What the operator wants of a worker.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Duty {
    Active,
    Draining,
    Revoked,
}

#[derive(Debug, Clone)]
pub(crate) struct StoredWorker {
    pub(crate) name: String,
    pub(crate) key: Vec<u8>,
    pub(crate) duty: Duty,
    pub(crate) joined: DateTime<Utc>,
}

impl Store {
    pub(crate) async fn workers(&self) -> Result<Vec<StoredWorker>> {
        let all = query("SELECT name, key, state, joined_at FROM workers ORDER BY name", ());
        let worker = |(name, key, duty, joined)| StoredWorker { name, key, duty, joined };
        Ok(self.readers.all(all).await?.into_iter().map(worker).collect())
    }

    pub(crate) async fn add_join_token(
        &self,
        digest: Hash,
        uses: u32,
        expires: DateTime<Utc>,
        entry: Entry,
    ) -> Result<()> {
        let queries = vec![
            query("DELETE FROM join_tokens WHERE uses = 0 OR expires_at < ?", (Utc::now(),)),
            query("INSERT INTO join_tokens VALUES (?, ?, ?)", (digest, uses, expires)),
        ];
        self.change_all(Reach::Cluster, queries, Some(entry)).await.map(drop)
    }

    /// Spends a token on a new worker. False unless it is in date and has a use left.
    pub(crate) async fn add_worker(
        &self,
        token: Hash,
        StoredWorker { name, key, duty, joined }: StoredWorker,
        entry: Entry,
    ) -> Result<bool> {
        let usable = "digest = ? AND uses > 0 AND expires_at > ?";
        let find = query(format!("SELECT uses FROM join_tokens WHERE {usable}"), (token, joined));
        // Whoever has no token must not be able to make the hub write.
        if self.readers.first::<u32>(find).await?.is_none() {
            return Ok(false);
        }
        let spend = format!("UPDATE join_tokens SET uses = uses - 1 WHERE {usable}");
        let add = self.writer.write(Reach::Cluster, move |Writing { db, entries }| {
            Box::pin(async move {
                if db.run(query(spend, (token, joined))).await? == 0 {
                    return Ok(false);
                }
                let add = "INSERT INTO workers VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING";
                let is_added = db.run(query(add, (name, key, duty, joined))).await? == 1;
                entries.extend(is_added.then_some(entry));
                Topic::Workers.raise(db).await.map(|()| is_added)
            })
        });
        add.await
    }

    /// False if there is none of this name, or it has been revoked, which is for good.
    pub(crate) async fn set_duty(&self, name: &str, duty: Duty, entry: Entry) -> Result<bool> {
        let set = "UPDATE workers SET state = ? WHERE name = ? AND state != 'revoked'";
        self.publish(Topic::Workers, vec![query(set, (duty, name))], Some(entry)).await
    }
}

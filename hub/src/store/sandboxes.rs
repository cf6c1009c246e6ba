//! The records of saved sandboxes, and what tasks used in sandboxes.

use chrono::{DateTime, Utc};
use lazaret_provenance::Entry;
use serde::{Deserialize, Serialize};

use super::{Store, decode, time};
use crate::agents::Used;
use crate::refusal::Result;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct TaskUsage {
    pub(crate) task: String,
    pub(crate) agent: String,
    pub(crate) partner: Option<String>,
    pub(crate) state: String,
    pub(crate) ended: DateTime<Utc>,
    pub(crate) usage: Used,
}

impl Store {
    pub(crate) async fn sandboxes(&self) -> Result<Vec<String>> {
        Ok(sqlx::query_scalar("SELECT record FROM sandboxes").fetch_all(&self.readers).await?)
    }

    /// Writes a sandbox's record, or with `None` removes it.
    pub(crate) async fn put_sandbox(
        &self,
        name: String,
        record: Option<String>,
        entry: Option<Entry>,
    ) -> Result<()> {
        let query = match record {
            Some(record) => {
                sqlx::query("REPLACE INTO sandboxes VALUES (?, ?)").bind(name).bind(record)
            }
            None => sqlx::query("DELETE FROM sandboxes WHERE name = ?").bind(name),
        };
        self.change_all(vec![query], entry).await.map(drop)
    }

    /// The last `most` tasks that ran in a sandbox and have ended, the newest first.
    pub(crate) async fn task_usage(
        &self,
        agent: Option<&str>,
        most: u32,
    ) -> Result<Vec<TaskUsage>> {
        let rows = sqlx::query_as(
            "SELECT id, agent, partner, state, updated_at, used FROM tasks
             WHERE used IS NOT NULL AND agent = coalesce(?, agent) ORDER BY number DESC LIMIT ?",
        );
        let rows: Vec<(_, _, _, _, _, String)> =
            rows.bind(agent).bind(most).fetch_all(&self.readers).await?;
        let read = |(task, agent, partner, state, ended, used): (_, _, _, _, _, String)| {
            Ok(TaskUsage { task, agent, partner, state, ended: time(ended), usage: decode(&used)? })
        };
        rows.into_iter().map(read).collect()
    }
}

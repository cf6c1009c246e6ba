//! The records of saved sandboxes, and what tasks used in sandboxes.

use chrono::{DateTime, Utc};
use lazaret_provenance::Entry;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::sql::query;
use super::writer::Reach;
use super::{Store, decode, objects};
use crate::agents::Used;
use crate::refusal::Result;

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub(crate) struct TaskUsage {
    pub(crate) task: String,
    pub(crate) agent: String,
    pub(crate) partner: Option<String>,
    pub(crate) state: String,
    pub(crate) ended: DateTime<Utc>,
    pub(crate) usage: Used,
}

impl Store {
    /// This hub's own.
    pub(crate) async fn sandboxes(&self) -> Result<Vec<String>> {
        let own = query("SELECT record FROM sandboxes WHERE replica = ?", (self.replica(),));
        Ok(self.readers.all(own).await?)
    }

    /// Those of other replicas, past and present.
    pub(crate) async fn others_sandboxes(&self) -> Result<Vec<String>> {
        let others = query("SELECT record FROM sandboxes WHERE replica != ?", (self.replica(),));
        Ok(self.readers.all(others).await?)
    }

    /// Takes over a sandbox whose replica has left the cluster, and returns its record.
    pub(crate) async fn adopt_sandbox(&self, name: &str) -> Result<Option<String>> {
        let adopt = query(
            "UPDATE sandboxes SET replica = ?
             WHERE name = ? AND replica NOT IN (SELECT id FROM replicas) RETURNING record",
            (self.replica(), name),
        );
        self.writer.write(Reach::Cluster, |writing| Box::pin(writing.db.first(adopt))).await
    }

    /// Writes a sandbox's record, or with `None` removes it. `archive` is the object that the
    /// record named before, and the one that it names now.
    pub(crate) async fn put_sandbox(
        &self,
        name: String,
        record: Option<String>,
        archive: (Option<&str>, Option<&str>),
        entry: Option<Entry>,
    ) -> Result<()> {
        let mut queries = vec![match record {
            Some(record) => query(
                "INSERT INTO sandboxes VALUES (?1, ?2, ?3) ON CONFLICT (name) DO UPDATE SET record = ?2",
                (&name, record, self.replica()),
            ),
            None => query("DELETE FROM sandboxes WHERE name = ?", (&name,)),
        }];
        if archive.0 != archive.1 {
            queries.extend(archive.0.map(|old| objects::discard(old, &name, true)));
            queries.extend(archive.1.map(objects::keep));
        }
        self.change_all(Reach::Own, queries, entry).await.map(drop)
    }

    /// The last `most` tasks that ran in a sandbox and have ended, the newest first.
    pub(crate) async fn task_usage(
        &self,
        agent: Option<&str>,
        most: u32,
    ) -> Result<Vec<TaskUsage>> {
        let rows = query(
            "SELECT id, agent, partner, state, updated_at, used FROM tasks
             WHERE used IS NOT NULL AND agent = coalesce(?, agent) ORDER BY number DESC LIMIT ?",
            (agent, most),
        );
        let read = |(task, agent, partner, state, ended, used): (_, _, _, _, _, String)| {
            Ok(TaskUsage { task, agent, partner, state, ended, usage: decode(&used)? })
        };
        self.readers.all(rows).await?.into_iter().map(read).collect()
    }
}

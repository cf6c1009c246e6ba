//! The records of submitted agents, and what they have printed for their owners.

use chrono::{DateTime, Utc};
use lazaret_provenance::Entry;
use serde::{Deserialize, Serialize};

use super::sql::query;
use super::writer::{Reach, Writing};
use super::{Store, Topic};
use crate::refusal::{Kind, Result};

/// The bytes that are kept of what one agent has printed, with a charge for each piece.
const KEPT: u32 = 64 << 10;
const LARGEST_PIECE: usize = 32 << 10;

#[derive(Debug)]
pub(crate) struct StoredSubmission {
    pub(crate) name: String,
    pub(crate) owner: String,
    pub(crate) revision: u32,
    pub(crate) held: bool,
    pub(crate) versions: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Printed {
    pub(crate) time: DateTime<Utc>,
    /// `None` while it was starting.
    pub(crate) task: Option<String>,
    pub(crate) text: String,
}

impl Store {
    pub(crate) async fn submissions(&self) -> Result<Vec<StoredSubmission>> {
        let rows = query("SELECT name, owner, revision, held, versions FROM submissions", ());
        let stored = |(name, owner, revision, held, versions)| StoredSubmission {
            name,
            owner,
            revision,
            held,
            versions,
        };
        Ok(self.readers.all(rows).await?.into_iter().map(stored).collect())
    }

    /// Refuses if another replica has changed any record since this `edition` of them was read.
    /// Of the record's shared code, only that of the `kept` versions stays.
    pub(crate) async fn put_submission(
        &self,
        StoredSubmission { name, owner, revision, held, versions }: StoredSubmission,
        (edition, kept): (Option<i64>, &[String]),
        entry: Option<Entry>,
    ) -> Result<()> {
        let mut queries = vec![
            query(
                "INSERT INTO submissions VALUES (?1, ?2, ?3, ?4, ?5)
                 ON CONFLICT (name, owner) DO UPDATE SET revision = ?3, held = ?4, versions = ?5",
                (&name, &owner, revision, held, versions),
            ),
            query(
                "DELETE FROM printed WHERE name = ? AND owner = ? AND ? = 0",
                (&name, &owner, held),
            ),
        ];
        let old = "DELETE FROM submitted_code WHERE name = ? AND owner = ? AND version NOT IN ?";
        queries.extend(self.is_shared().then(|| query(old, (name, owner, kept))));
        let put = self.writer.write(Reach::Cluster, move |Writing { db, entries }| {
            Box::pin(async move {
                if let Some(edition) = edition
                    && Topic::Submissions.edition(db).await? != edition
                {
                    return Ok(false);
                }
                Writing { db, entries }.change_all(queries, entry).await?;
                Topic::Submissions.raise(db).await.map(|()| true)
            })
        });
        let overtaken = "another replica has just changed the submitted agents; try again";
        put.await?.then_some(()).ok_or_else(|| Kind::Busy.refuse("submissions_changed", overtaken))
    }

    /// The versions whose code a cluster's replicas can fetch.
    pub(crate) async fn shared_versions(&self) -> Result<Vec<String>> {
        Ok(self.readers.all(query("SELECT version FROM submitted_code", ())).await?)
    }

    pub(crate) async fn shared_code(&self, version: &str) -> Result<Option<Vec<u8>>> {
        let find = query("SELECT content FROM submitted_code WHERE version = ?", (version,));
        Ok(self.readers.first(find).await?)
    }

    pub(crate) async fn share_code(
        &self,
        version: &str,
        (name, owner): (&str, &str),
        code: &[u8],
    ) -> Result<()> {
        let share = "INSERT INTO submitted_code VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING";
        Ok(self.readers.once::<i64>(query(share, (version, name, owner, code))).await.map(drop)?)
    }

    /// Keeps the end of `text`, unless the sandbox that printed it for a task has ever had a label.
    pub(crate) async fn add_printed(
        &self,
        (name, owner): (&str, &str),
        sandbox_and_task: Option<(&str, &str)>,
        text: &str,
    ) -> Result<()> {
        let start = text.ceil_char_boundary(text.len().saturating_sub(LARGEST_PIECE));
        let (sandbox, task) = sandbox_and_task.unzip();
        let add = query(
            "INSERT INTO printed (name, owner, printed_at, task, text) SELECT ?, ?, ?, ?, ?
             WHERE NOT EXISTS (SELECT 1 FROM labels WHERE kind = 'sandbox' AND holder = ?)",
            (name, owner, Utc::now(), task, text.get(start..), sandbox),
        );
        let trim = query(
            "DELETE FROM printed WHERE number IN (
                 SELECT number FROM (
                     SELECT number, sum(octet_length(text) + 64) OVER (ORDER BY number DESC) AS size
                     FROM printed WHERE name = ? AND owner = ?
                 ) AS it WHERE size > ?
             )",
            (name, owner, KEPT),
        );
        self.change_all(Reach::Cluster, vec![add, trim], None).await.map(drop)
    }

    /// The oldest is first.
    pub(crate) async fn printed(&self, name: &str, owner: &str) -> Result<Vec<Printed>> {
        let rows = "SELECT printed_at, task, text FROM printed WHERE name = ? AND owner = ? ORDER BY number";
        let rows = self.readers.all(query(rows, (name, owner))).await?;
        Ok(rows.into_iter().map(|(time, task, text)| Printed { time, task, text }).collect())
    }
}

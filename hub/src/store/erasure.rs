//! Erases all that ended tasks were given and gave, and the salts that tie the log's hashes to that.

use chrono::{DateTime, Utc};
use lazaret_provenance::{Entry, Salt};
use serde_json::{Value, json};

use super::sql::{self, Db, query};
use super::writer::{Reach, Writing};
use super::{Store, decode, encode};
use crate::log::Trail;
use crate::refusal::Result;
use crate::tasks::PROVENANCE_EXTENSION;

/// Which tasks.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Erasable<'a> {
    Task(&'a str),
    Partner(&'a str),
    EndedBefore(DateTime<Utc>),
}

fn unsalted(trail: &str) -> sql::Result<String> {
    encode(&Trail { salt: Salt([0; 16]), peer_salt: None, ..decode(trail)? })
}

/// A task's ids, its state and its place in the log.
fn bare(head: &str) -> sql::Result<String> {
    let mut task: a2a::Task = decode(head)?;
    let mut place = task.metadata.and_then(|mut all| all.remove(PROVENANCE_EXTENSION));
    if let Some(Value::Object(place)) = &mut place {
        place.remove("salt");
        place.insert("erased".into(), true.into());
    }
    task.metadata = Some([(PROVENANCE_EXTENSION.into(), json!(place))].into());
    task.status.message = None;
    encode(&task)
}

/// False if another replica has just erased them all.
async fn erase(db: &mut Db, tasks: &[String]) -> sql::Result<bool> {
    let rows = "SELECT id, head, trail FROM tasks WHERE id IN ? AND erased = 0";
    let rows: Vec<(String, String, String)> = db.all(query(rows, (tasks,))).await?;
    for (id, head, trail) in &rows {
        let erase = "UPDATE tasks SET erased = 1, waiting = NULL, head = ?, trail = ? WHERE id = ?";
        db.run(query(erase, (bare(head)?, unsalted(trail)?, id))).await?;
    }
    for (table, sealed) in
        [("effects", "reply = NULL, undo = NULL"), ("approvals", "sealed = NULL")]
    {
        let trails = format!("SELECT DISTINCT task, trail FROM {table} WHERE task IN ?");
        for (task, trail) in db.all::<(String, String)>(query(trails, (tasks,))).await? {
            let erase =
                format!("UPDATE {table} SET {sealed}, trail = ? WHERE task = ? AND trail = ?");
            db.run(query(erase, (unsalted(&trail)?, task, trail))).await?;
        }
    }
    for statement in [
        "INSERT INTO garbage SELECT object, id, 0 FROM task_items JOIN tasks ON number = task
         WHERE id IN ? AND object IS NOT NULL ON CONFLICT DO NOTHING",
        "UPDATE garbage SET due_at = 0 WHERE holder IN ?",
        "DELETE FROM task_items WHERE task IN (SELECT number FROM tasks WHERE id IN ?)",
        "DELETE FROM webhooks WHERE task IN ?",
        "DELETE FROM recordings WHERE task IN ?",
        "DELETE FROM printed WHERE task IN ?",
    ] {
        db.run(query(statement, (tasks,))).await?;
    }
    // The id stays taken, so that a late retry does not run the task again.
    db.run(query("UPDATE message_ids SET content = ? WHERE task IN ?", (vec![0u8; 32], tasks)))
        .await?;
    Ok(!rows.is_empty())
}

impl Store {
    /// Some of those that have ended, and are not erased yet.
    pub(crate) async fn erasable(&self, which: Erasable<'_>, most: u32) -> Result<Vec<String>> {
        let mut find = query("SELECT id FROM tasks WHERE ended = 1 AND erased = 0 AND ", ());
        match which {
            Erasable::Task(id) => find.push("id = ?", (id,)),
            Erasable::Partner(partner) => find.push("partner = ?", (partner,)),
            Erasable::EndedBefore(time) => find.push("updated_at < ?", (time,)),
        }
        find.push(" LIMIT ?", (most,));
        Ok(self.readers.all(find).await?)
    }

    /// `None` once its salts have been erased.
    pub(crate) async fn salted_trail(&self, task: &str) -> Result<Option<Trail>> {
        let find = query("SELECT trail FROM tasks WHERE id = ? AND erased = 0", (task,));
        Ok(self.readers.first::<String>(find).await?.as_deref().map(decode).transpose()?)
    }

    pub(crate) async fn unfinished_of(&self, partner: &str) -> Result<u32> {
        let count = query("SELECT count(*) FROM tasks WHERE ended = 0 AND partner = ?", (partner,));
        Ok(self.readers.first(count).await?.unwrap_or(0))
    }

    /// Leaves of each task its ids, its state and its place in the log.
    pub(crate) async fn erase(&self, tasks: &[String], entry: Entry) -> Result<()> {
        let tasks = tasks.to_vec();
        let erase = self.writer.write(Reach::Cluster, move |Writing { db, entries }| {
            Box::pin(async move {
                erase(db, &tasks).await.map(|any| entries.extend(any.then_some(entry)))
            })
        });
        erase.await
    }

    /// Empties SQLite's write-ahead file, which holds earlier copies of what has been erased. False
    /// if a reader has kept that from happening.
    pub(crate) async fn forget_earlier_copies(&self) -> Result<bool> {
        if self.is_shared() {
            return Ok(true);
        }
        let is_busy = self.readers.first(query("PRAGMA wal_checkpoint(TRUNCATE)", ())).await?;
        Ok(is_busy == Some(false))
    }
}

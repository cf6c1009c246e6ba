//! What waits for an operator, and what operators have said.

use chrono::{DateTime, Utc};
use lazaret_provenance::{Entry, Hash};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::sql::{self, Arguments, Db, Query, query};
use super::writer::{Reach, Writing};
use super::{Store, Topic, decode, encode};
use crate::log::{Event, Trail};
use crate::refusal::Result;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Consent {
    Pending,
    Approved,
    Rejected,
    Spent,
    Expired,
    /// Its task ended first.
    Void,
}

/// What an approval is about, with no payload. This is a stored format.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Summary {
    pub(crate) agent: Option<String>,
    pub(crate) partner: Option<String>,
    pub(crate) what: String,
    pub(crate) effect: Option<lazaret_policy::Effect>,
    pub(crate) labels: Vec<String>,
    pub(crate) code: String,
    pub(crate) reason: String,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Approval {
    pub(crate) id: String,
    pub(crate) task: Option<String>,
    pub(crate) state: Consent,
    pub(crate) created: DateTime<Utc>,
    pub(crate) expires: DateTime<Utc>,
    pub(crate) note: Option<String>,
    #[serde(flatten)]
    pub(crate) summary: Summary,
    #[serde(skip)]
    pub(crate) announced: bool,
    #[serde(skip)]
    pub(crate) trail: Option<Trail>,
}

type Time = DateTime<Utc>;
type Row = (String, String, Consent, Time, Time, Option<String>, String, bool, Option<String>);

const STALE: &str = "WHERE state IN ('pending', 'approved') AND (expires_at <= ? OR task != ''
    AND NOT EXISTS (SELECT 1 FROM tasks WHERE tasks.id = approvals.task AND ended = 0))";

fn select(rest: &str, arguments: impl Arguments) -> Query {
    let columns = "id, task, state, created_at, expires_at, note, summary, announced, trail";
    query(format!("SELECT {columns} FROM approvals {rest}"), arguments)
}

fn read(row: Row) -> sql::Result<Approval> {
    let (id, task, state, created, expires, note, summary, announced, trail) = row;
    Ok(Approval {
        id,
        task: Some(task).filter(|task| !task.is_empty()),
        state,
        created,
        expires,
        note,
        summary: decode(&summary)?,
        announced,
        trail: trail.as_deref().map(decode).transpose()?,
    })
}

impl Approval {
    /// The entry that says how it stands.
    fn entry(&self, digest: Option<Hash>) -> sql::Result<Entry> {
        let Summary { what, code, .. } = &self.summary;
        let (approval, state, note) = (self.id.as_str(), self.state, self.note.as_deref());
        crate::telemetry::metrics::approval(state);
        let event = Event::Approval { approval, state, what, code, digest, note };
        let entry = self.trail.as_ref().map_or_else(|| event.entry(), |trail| trail.entry(&event));
        entry.map_err(sql::Error::data)
    }

    /// Returns the entry that must go with it.
    async fn save(&self, db: &mut Db) -> sql::Result<Entry> {
        let save = "UPDATE approvals SET state = ?1, note = ?2,
                        sealed = CASE WHEN ?1 = 'approved' THEN sealed END WHERE id = ?3";
        db.run(query(save, (self.state, self.note.as_ref(), &self.id))).await?;
        self.entry(None)
    }
}

/// Closes those whose time has run out or whose task has ended.
async fn close_stale(writing: &mut Writing<'_>) -> sql::Result<()> {
    let now = Utc::now();
    for row in writing.db.all(select(STALE, (now,))).await? {
        let approval = read(row)?;
        let state = if approval.expires <= now { Consent::Expired } else { Consent::Void };
        writing.entries.push(Approval { state, ..approval }.save(writing.db).await?);
    }
    Ok(())
}

/// Closes all that are open, and returns the entries that say so.
pub(super) async fn void_all(db: &mut Db) -> sql::Result<Vec<Entry>> {
    let mut entries = Vec::new();
    for row in db.all(select("WHERE state IN ('pending', 'approved')", ())).await? {
        entries.push(Approval { state: Consent::Void, ..read(row)? }.save(db).await?);
    }
    Ok(entries)
}

/// Uses an approval up. False unless it is approved, in date, and its task lives.
pub(super) async fn spend(writing: &mut Writing<'_>, id: &str) -> sql::Result<bool> {
    close_stale(writing).await?;
    let found = writing.db.first(select("WHERE id = ? AND state = 'approved'", (id,)));
    let Some(row) = found.await? else { return Ok(false) };
    writing.entries.push(Approval { state: Consent::Spent, ..read(row)? }.save(writing.db).await?);
    Ok(true)
}

impl Store {
    /// The approval that already stands for this request, or else `new`, which is stored unless its
    /// task has had `most`. A refusal stands for good within a task.
    pub(crate) async fn request_approval(
        &self,
        new: Approval,
        digest: Hash,
        sealed: Vec<u8>,
        most: u32,
    ) -> Result<Option<Approval>> {
        let request = self.writer.write(Reach::Cluster, move |mut writing| {
            Box::pin(async move {
                close_stale(&mut writing).await?;
                let (db, task) = (writing.db, new.task.clone().unwrap_or_default());
                let standing = select(
                    "WHERE task = ? AND digest = ? AND (state IN ('pending', 'approved')
                           OR task != '' AND state IN ('rejected', 'expired'))",
                    (&task, digest),
                );
                if let Some(row) = db.first(standing).await? {
                    return read(row).map(Some);
                }
                let open = "SELECT count(*) FROM approvals
                            WHERE task = ? AND (state = 'pending' OR task != '' AND state != 'spent')";
                if db.first(query(open, (&task,))).await? >= Some(most) {
                    return Ok(None);
                }
                let (summary, trail) = (encode(&new.summary)?, new.trail.as_ref().map(encode).transpose()?);
                db.run(query(
                    "INSERT INTO approvals VALUES (?, ?, ?, ?, ?, ?, 0, NULL, ?, ?, ?)",
                    (&new.id, task, digest, new.state, new.created, new.expires, summary, trail, sealed),
                ))
                .await?;
                writing.entries.push(new.entry(Some(digest))?);
                Ok(Some(new))
            })
        });
        request.await
    }

    /// Approves what is pending, or rejects what has not been spent. Returns it as it then stands,
    /// and whether it changed.
    pub(crate) async fn answer_approval(
        &self,
        id: String,
        state: Consent,
        note: Option<String>,
    ) -> Result<Option<(Approval, bool)>> {
        let answer = self.writer.write(Reach::Cluster, move |mut writing| {
            Box::pin(async move {
                close_stale(&mut writing).await?;
                let found = writing.db.first(select("WHERE id = ?", (id,))).await?;
                let Some(before) = found.map(read).transpose()? else { return Ok(None) };
                match (before.state, state) {
                    (Consent::Pending, _) | (Consent::Approved, Consent::Rejected) => {
                        let after = Approval { state, note, ..before };
                        writing.entries.push(after.save(writing.db).await?);
                        Topic::Approvals.raise(writing.db).await.map(|()| Some((after, true)))
                    }
                    _ => Ok(Some((before, false))),
                }
            })
        });
        answer.await
    }

    pub(crate) async fn spend_approval(&self, id: String) -> Result<bool> {
        let spend = self.writer.write(Reach::Cluster, move |mut writing| {
            Box::pin(async move { spend(&mut writing, &id).await })
        });
        spend.await
    }

    pub(crate) async fn close_stale_approvals(&self) -> Result<()> {
        if self.readers.first::<Row>(select(STALE, (Utc::now(),))).await?.is_none() {
            return Ok(());
        }
        let close = self.writer.write(Reach::Cluster, |mut writing| {
            Box::pin(async move { close_stale(&mut writing).await })
        });
        close.await
    }

    pub(crate) async fn mark_announced(&self, id: &str) -> Result<()> {
        let mark = query("UPDATE approvals SET announced = 1 WHERE id = ?", (id,));
        self.change_all(Reach::Cluster, vec![mark], None).await.map(drop)
    }

    pub(crate) async fn approval(&self, id: &str) -> Result<Option<Approval>> {
        Ok(self.readers.first(select("WHERE id = ?", (id,))).await?.map(read).transpose()?)
    }

    pub(crate) async fn held_request(&self, id: &str) -> Result<Option<Vec<u8>>> {
        let find = query("SELECT sealed FROM approvals WHERE id = ?", (id,));
        Ok(self.readers.first(find).await?.flatten())
    }

    /// Those that are pending, the oldest first; or the last `most` of all, the newest first.
    pub(crate) async fn approvals(&self, all: bool, most: u32) -> Result<Vec<Approval>> {
        let rest = match all {
            true => "ORDER BY rowid DESC LIMIT ?",
            false => {
                "WHERE state IN ('pending', 'approved') AND state = 'pending'
                 ORDER BY created_at LIMIT ?"
            }
        };
        let rows = self.readers.all(select(rest, (most,))).await?;
        Ok(rows.into_iter().map(read).collect::<sql::Result<_>>()?)
    }
}

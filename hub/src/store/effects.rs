//! The ledger of each task's writes.

use chrono::{DateTime, Utc};
use lazaret_policy::Effect;
use lazaret_provenance::{Entry, Hash};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::sql::{self, Query, query};
use super::writer::{Reach, Writing};
use super::{Store, decode, encode};
use crate::log::{Event, Trail};
use crate::refusal::Result;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Fate {
    Sending,
    Answered,
    /// It may or may not have happened.
    Unknown,
    /// It certainly did not, and so has no row.
    Unsent,
    Undoing,
    Undone,
    UndoUnknown,
}

/// What a write was, with no payload. This is a stored format.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Write {
    pub(crate) what: String,
    pub(crate) effect: Effect,
    /// The agent or MCP server whose rules and secrets it used.
    pub(crate) by: String,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub(crate) struct StoredEffect {
    pub(crate) number: u32,
    pub(crate) state: Fate,
    pub(crate) made: DateTime<Utc>,
    pub(crate) status: Option<u16>,
    pub(crate) has_undo: bool,
    #[serde(flatten)]
    pub(crate) write: Write,
    #[schemars(with = "Option<String>")]
    pub(crate) key: Option<Hash>,
    #[schemars(with = "String")]
    pub(crate) digest: Hash,
}

/// The parts of an effect that are sealed.
#[derive(Debug, Clone, Default)]
pub(crate) struct Sealed {
    pub(crate) reply: Option<Vec<u8>>,
    pub(crate) undo: Option<Vec<u8>>,
}

fn entry(trail: &Trail, number: u32, state: Fate) -> sql::Result<Entry> {
    trail.entry(&Event::Effect { number, state }).map_err(sql::Error::data)
}

pub(super) fn insert(trail: &Trail, effect: &StoredEffect, replica: &str) -> sql::Result<Query> {
    let StoredEffect { number, key, digest, state, made, write, .. } = effect;
    Ok(query(
        "INSERT INTO effects VALUES (?, ?, ?, ?, ?, ?, ?, ?, NULL, NULL, NULL, ?)",
        (
            &trail.task,
            *number,
            *key,
            *digest,
            *state,
            *made,
            encode(write)?,
            encode(trail)?,
            replica,
        ),
    ))
}

/// Marks what replicas that are gone were in the middle of and, `with_own`, what `me` was.
pub(super) async fn abandon(
    writing: &mut Writing<'_>,
    me: &str,
    with_own: bool,
) -> sql::Result<()> {
    let mut abandon = query(
        "UPDATE effects SET replica = ?1,
             state = CASE WHEN state = 'sending' THEN 'unknown' ELSE 'undo_unknown' END
         WHERE state IN ('sending', 'undoing')",
        (me,),
    );
    if writing.db.is_shared() {
        let whose = " AND (replica NOT IN (SELECT id FROM replicas) OR replica = ?1 AND ?2 = 1)";
        abandon.push(whose, (with_own,));
    }
    abandon.push(" RETURNING trail, number, state", ());
    for (trail, number, state) in writing.db.all::<(String, _, _)>(abandon).await? {
        writing.entries.push(entry(&decode(&trail)?, number, state)?);
    }
    Ok(())
}

impl Store {
    /// Stores what came of a write.
    pub(crate) async fn settle_effect(
        &self,
        trail: &Trail,
        number: u32,
        (state, status): (Fate, Option<u16>),
        Sealed { reply, undo }: Sealed,
    ) -> Result<()> {
        let mut settle = match state {
            Fate::Unsent => query("DELETE FROM effects", ()),
            _ => query(
                "UPDATE effects SET state = ?, status = ?, reply = ?, undo = ?",
                (state, status, reply, undo),
            ),
        };
        settle.push(" WHERE task = ? AND number = ? AND state = 'sending'", (&trail.task, number));
        // An answer is logged with the action's usage.
        let entry = (state != Fate::Answered).then(|| entry(trail, number, state)).transpose()?;
        self.change_all(Reach::Own, vec![settle], entry).await.map(drop)
    }

    /// Moves an effect from one state to another, and logs that. False if it was not in the first.
    pub(crate) async fn move_effect(
        &self,
        trail: &Trail,
        number: u32,
        from: Fate,
        to: Fate,
    ) -> Result<bool> {
        let change = query(
            "UPDATE effects SET state = ?, replica = ? WHERE task = ? AND number = ? AND state = ?",
            (to, self.replica(), &trail.task, number, from),
        );
        self.change_all(Reach::Cluster, vec![change], Some(entry(trail, number, to)?)).await
    }

    /// Marks what this hub was in the middle of when it last stopped.
    pub(crate) async fn abandon_effects(&self) -> Result<()> {
        let me = self.replica().to_owned();
        let abandon = self.writer.write(Reach::Cluster, move |mut writing| {
            Box::pin(async move { abandon(&mut writing, &me, true).await })
        });
        abandon.await
    }

    /// Frees the replies that only one of this hub's tasks that has ended could have asked for.
    pub(crate) async fn forget_replies(&self) -> Result<()> {
        let forget = query(
            "UPDATE effects SET reply = NULL WHERE reply IS NOT NULL AND NOT EXISTS (
                 SELECT 1 FROM tasks WHERE tasks.id = effects.task AND (ended = 0 OR tasks.replica != ?)
             )",
            (self.replica(),),
        );
        self.change_all(Reach::Own, vec![forget], None).await.map(drop)
    }

    pub(crate) async fn effects(&self, task: &str) -> Result<Vec<StoredEffect>> {
        let rows = query(
            "SELECT number, state, made_at, status, undo IS NOT NULL, summary, key, digest
             FROM effects WHERE task = ? ORDER BY number",
            (task,),
        );
        type Row = (u32, Fate, DateTime<Utc>, Option<u16>, bool, String, Option<Hash>, Hash);
        let read = |(number, state, made, status, has_undo, write, key, digest): Row| {
            let write = decode(&write)?;
            Ok(StoredEffect { number, state, made, status, has_undo, write, key, digest })
        };
        self.readers.all(rows).await?.into_iter().map(read).collect()
    }

    pub(crate) async fn sealed_effect(&self, task: &str, number: u32) -> Result<Sealed> {
        let find = "SELECT reply, undo FROM effects WHERE task = ? AND number = ?";
        let row = self.readers.first(query(find, (task, number))).await?;
        Ok(row.map(|(reply, undo)| Sealed { reply, undo }).unwrap_or_default())
    }

    /// For the operator: a task's trail and owner, and whether it has ended.
    pub(crate) async fn task_standing(&self, id: &str) -> Result<Option<(Trail, String, bool)>> {
        let find = query("SELECT trail, owner, ended FROM tasks WHERE id = ?", (id,));
        let row: Option<(String, String, bool)> = self.readers.first(find).await?;
        row.map(|(trail, owner, ended)| Ok((decode(&trail)?, owner, ended))).transpose()
    }
}

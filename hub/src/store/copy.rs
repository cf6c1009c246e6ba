//! Copies a whole store, as of one moment, into an empty one of either kind: for a backup, a restore
//! or a move to PostgreSQL. The copy appears whole or not at all.

use chrono::{DateTime, Utc};
use lazaret_provenance::{Entry, Hash};

use super::objects::{self, Objects};
use super::sql::{Db, Location, Value, query};
use super::writer::LOCK;
use super::{Head, log};
use crate::refusal::{Kind, Refusal, Result};

/// Each table, the key by which it is read, and whether its rows can be large. The log's are apart.
pub(super) const TABLES: &[(&str, &str, bool)] = &[
    ("partners", "role, did", false),
    ("credentials", "rowid", false),
    ("revocations", "issuer, id", false),
    ("lodged", "holder", false),
    ("usage", "name", false),
    ("spent", "stale_at, fingerprint", false),
    ("nonces", "nonce", false),
    ("collateral", "key", true),
    ("secrets", "name", false),
    ("agent_keys", "agent", false),
    ("tasks", "number", false),
    ("task_items", "task, kind, position", true),
    ("task_counts", "owner, agent, state, share", false),
    ("message_ids", "owner, agent, id", false),
    ("sandboxes", "name", false),
    ("webhooks", "task, id", false),
    ("outbox", "number", false),
    ("approvals", "rowid", true),
    ("effects", "task, number", true),
    ("labels", "kind, holder, label", false),
    ("daily_usage", "day, partner, agent, share", false),
    ("submissions", "name, owner", false),
    ("printed", "number", false),
    ("calls", "rowid", false),
    ("kept", "digest", true),
    ("recordings", "task, number", true),
    ("witnessed", "origin", false),
    ("cosigned", "witness", false),
    ("workers", "name", false),
    ("join_tokens", "digest", false),
    ("restores", "restored_at", false),
    ("log_head", "\"only\"", false),
];
/// PostgreSQL's columns that count by themselves.
const COUNTING: [(&str, &str); 7] = [
    ("tasks", "number"),
    ("printed", "number"),
    ("outbox", "number"),
    ("log_entries", "id"),
    ("credentials", "rowid"),
    ("approvals", "rowid"),
    ("calls", "rowid"),
];
const ROWS: u32 = 512;
const LARGE_ROWS: u32 = 8;

/// What makes a copy a store that has gone back in time.
#[derive(Debug)]
pub(crate) struct Restoration {
    pub(crate) time: DateTime<Utc>,
    /// The same tree under a new origin.
    pub(crate) head: Head,
    pub(crate) entry: Entry,
}

struct Copying {
    from: (Db, Objects),
    to: (Db, Objects),
    /// Whose the copy's tasks and sandboxes become.
    replica: String,
}

/// Returns the log's head as it was copied.
pub(crate) async fn copy(
    (from, from_objects): (Location, Objects),
    (to, to_objects): (Location, Objects),
    replica: String,
    restoration: Option<Restoration>,
) -> Result<Head> {
    let copying = async move {
        let (source, target) = (from.migrated().await?, to.migrated().await?);
        let mut copying =
            Copying { from: (source, from_objects), to: (target, to_objects), replica };
        copying.begin(&to).await?;
        for (table, key, is_large) in TABLES {
            copying.table(table, key, if *is_large { LARGE_ROWS } else { ROWS }).await?;
        }
        copying.log().await?;
        copying.finish(restoration).await
    };
    // SQLite blocks its thread.
    let runtime = tokio::runtime::Handle::current();
    tokio::task::spawn_blocking(move || runtime.block_on(copying))
        .await
        .map_err(Refusal::internal)?
}

impl Copying {
    async fn begin(&mut self, to: &Location) -> Result<()> {
        let (source, target) = (&mut self.from.0, &mut self.to.0);
        source.be_patient().await?;
        target.be_patient().await?;
        let reading =
            if source.is_shared() { "BEGIN ISOLATION LEVEL REPEATABLE READ" } else { "BEGIN" };
        source.script(reading).await?;
        let locking = format!("BEGIN; SELECT pg_advisory_xact_lock({LOCK})");
        target.script(if target.is_shared() { &locking } else { "BEGIN IMMEDIATE" }).await?;
        if log::head(target).await?.is_some() {
            let message = format!("{to} already holds a hub's data; use an empty database");
            return Err(Kind::Failed.refuse("store_not_empty", message));
        }
        Ok(())
    }

    async fn table(&mut self, table: &str, key: &str, at_once: u32) -> Result<()> {
        let source = &mut self.from.0;
        let listing = match source.is_shared() {
            false => "SELECT name FROM pragma_table_info(?)",
            true => {
                "SELECT CAST(attname AS TEXT) FROM pg_attribute
                 WHERE attrelid = to_regclass(?) AND attnum > 0 AND NOT attisdropped"
            }
        };
        let keys: Vec<_> = key.split(", ").map(|name| name.trim_matches('"').to_owned()).collect();
        let mut others: Vec<String> = source.all(query(listing, (table,))).await?;
        others.retain(|name| !keys.contains(name));
        let names = [keys.clone(), others].concat();
        let columns = names.iter().map(|name| format!("\"{name}\"")).collect::<Vec<_>>().join(", ");
        let mut after = None::<Vec<Value>>;
        loop {
            let mut page = query(format!("SELECT {columns} FROM {table}"), ());
            if let Some(last) = after {
                page.push(
                    &format!(" WHERE ({key}) > ({})", vec!["?"; last.len()].join(", ")),
                    last,
                );
            }
            page.push(&format!(" ORDER BY {key} LIMIT ?"), (at_once,));
            let mut rows: Vec<Vec<Value>> = self.from.0.all(page).await?;
            let Some(last) = rows.last() else { return Ok(()) };
            after = Some(last.iter().take(keys.len()).cloned().collect());
            for row in &mut rows {
                self.adapt(table, &names, row).await?;
            }
            insert(&mut self.to.0, &format!("{table} ({columns})"), rows).await?;
        }
    }

    /// Gives a row to the copy's replica, and its large body to the copy's objects.
    async fn adapt(&mut self, table: &str, names: &[String], row: &mut [Value]) -> Result<()> {
        let (mut body, mut object, mut is_artifact) = (None, None, false);
        for (name, cell) in names.iter().zip(row) {
            match (table, name.as_str()) {
                (_, "replica") => *cell = (&self.replica).into(),
                ("task_items", "kind") => is_artifact = *cell == super::tasks::ARTIFACT.into(),
                ("task_items", "body") => body = Some(cell),
                ("task_items", "object") => object = Some(cell),
                _ => {}
            }
        }
        let (Some(Value::Text(body)), Some(object)) = (body, object) else { return Ok(()) };
        if let Value::Text(name) = std::mem::replace(object, Value::Null) {
            *body = self.from.1.get(&name).await?;
            // After a move within one bucket, erasure would not reach the old object.
            if self.to.0.is_shared() && self.to.1.takes(body) {
                self.to.0.run(objects::discard(&name, "", false)).await?;
            }
        }
        if is_artifact && self.to.1.takes(body) {
            let name = Objects::name("artifacts", &Hash::of(&[body.as_bytes()]).0);
            self.to.1.put(&name, std::mem::take(body)).await?;
            *object = name.into();
        }
        Ok(())
    }

    /// Numbers the entries by their places, and puts those that have none yet after them.
    async fn log(&mut self) -> Result<()> {
        let (source, target, mut size) = (&mut self.from.0, &mut self.to.0, 0i64);
        loop {
            let page = query(
                "SELECT position + 1, hash, salt, text FROM log_leaves JOIN log_entries ON id = entry
                 WHERE position >= ? ORDER BY position LIMIT ?",
                (size, ROWS),
            );
            let rows: Vec<Vec<Value>> = source.all(page).await?;
            if rows.is_empty() {
                break;
            }
            size += rows.len() as i64;
            insert(target, "log_entries (id, hash, salt, text)", rows).await?;
        }
        target.script("INSERT INTO log_leaves SELECT id - 1, id FROM log_entries").await?;
        if target.is_shared() {
            for (table, column) in COUNTING {
                let sequence = format!("pg_get_serial_sequence('{table}', '{column}')");
                target
                    .script(&format!("SELECT setval({sequence}, max({column})) FROM {table}"))
                    .await?;
            }
        }
        let unplaced = log::unplaced_entries(source).await?;
        Ok(log::append(target, unplaced).await?)
    }

    async fn finish(mut self, restoration: Option<Restoration>) -> Result<Head> {
        let (source, target) = (&mut self.from.0, &mut self.to.0);
        if !source.is_shared() {
            let lately = "SELECT value, unhex(key) FROM spent_lately, json_each(batch)";
            for rows in source.all::<Vec<Value>>(query(lately, ())).await?.chunks(ROWS as usize) {
                insert(target, "spent", rows.into()).await?;
            }
        }
        let head = log::head(source).await?;
        let head =
            head.ok_or_else(|| Kind::Failed.refuse("store_empty", "the store has no log"))?;
        if let Some(Restoration { time, head, entry }) = restoration {
            let void = [
                query("INSERT INTO restores VALUES (?) ON CONFLICT DO NOTHING", (time,)),
                query("DELETE FROM nonces", ()),
                query("DELETE FROM join_tokens", ()),
                query("DELETE FROM cosigned", ()),
                // A task may have gone on and had effects since, so none is taken up or run again.
                query("UPDATE tasks SET waiting = NULL WHERE ended = 0", ()),
                log::set_head(head),
            ];
            for statement in void {
                target.run(statement).await?;
            }
            let mut entries = vec![entry];
            entries.extend(super::approvals::void_all(target).await?);
            log::append(target, entries).await?;
        }
        target.script("COMMIT").await?;
        // Only the main file is taken away.
        if !target.is_shared()
            && target.first(query("PRAGMA wal_checkpoint(TRUNCATE)", ())).await? != Some(false)
        {
            return Err(Refusal::internal("the copy is still in use"));
        }
        Ok(head)
    }
}

async fn insert(db: &mut Db, into: &str, rows: Vec<Vec<Value>>) -> Result<()> {
    let marks = rows.iter().map(|row| format!("({})", vec!["?"; row.len()].join(",")));
    let text = format!("INSERT INTO {into} VALUES {}", marks.collect::<Vec<_>>().join(","));
    Ok(db.run(query(text, rows.into_iter().flatten().collect::<Vec<_>>())).await.map(drop)?)
}

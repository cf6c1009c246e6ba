//! A cluster's replicas. Each holds a lease, by the database's clock. Once another has removed one
//! that ran out, its holder can commit nothing more, and its tasks are there for the taking.

use std::sync::OnceLock;
use std::time::Duration;

use chrono::{DateTime, Utc};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::sql::{self, Db, Location, Pool, query};
use super::writer::{LOCK, Reach, Writing};
use super::{Store, effects};
use crate::refusal::{Refusal, Result};

const NOW: &str = "CAST(extract(epoch FROM clock_timestamp()) * 1000000 AS BIGINT)";

/// A process that wants to be a replica.
#[derive(Debug, Clone)]
pub(crate) struct Applicant {
    /// Of its state folder, in hex.
    pub(crate) id: String,
    /// The same for every process that can lock that very folder, and for no other.
    pub(crate) place: String,
    pub(crate) name: String,
    pub(crate) lease: Duration,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Replica {
    pub(crate) id: String,
    pub(crate) name: String,
    pub(crate) version: String,
    /// `None` while it is not serving.
    pub(crate) address: Option<String>,
    pub(crate) started: DateTime<Utc>,
    pub(crate) expires: DateTime<Utc>,
    /// Those that have not ended.
    pub(crate) tasks: u64,
}

/// This process's part in a cluster, if it has one.
#[derive(Debug)]
pub(super) struct Membership {
    /// With the id of this run.
    joined: OnceLock<(Applicant, String)>,
    fenced: CancellationToken,
    /// A time before which every change is in force here.
    pub(super) confirmed: watch::Sender<Instant>,
    /// Its own, so that no other work can make a renewal late.
    pub(super) pulse: Pool,
}

fn microseconds(span: Duration) -> u64 {
    span.as_micros().try_into().unwrap_or(u64::MAX)
}

impl Membership {
    pub(super) fn new(location: &Location) -> Self {
        let (joined, fenced) = Default::default();
        let (confirmed, pulse) =
            (watch::Sender::new(Instant::now()), Pool::new(location.clone(), 4, ""));
        Self { joined, fenced, confirmed, pulse }
    }

    pub(super) fn has_joined(&self) -> bool {
        self.joined.get().is_some()
    }

    /// Begins a transaction that keeps this replica from being removed until it ends.
    pub(super) async fn begin(&self, db: &mut Db, is_locked: bool) -> sql::Result<()> {
        let lock = format!("SELECT pg_advisory_xact_lock({LOCK});");
        let fence = |(_, run): &(_, String)| {
            format!("SELECT 1 FROM replicas WHERE run = '{run}' FOR KEY SHARE;")
        };
        let checks: Vec<_> =
            is_locked.then_some(lock).into_iter().chain(self.joined.get().map(fence)).collect();
        let script = format!("BEGIN; {} SAVEPOINT operation", checks.concat());
        if db.script(&script).await? == checks.len() {
            return Ok(());
        }
        self.fenced.cancel();
        Err(sql::Error::data("the other replicas have given this one up"))
    }
}

impl Store {
    /// What this hub's own rows have as their `replica`.
    pub(crate) fn replica(&self) -> &str {
        self.member.joined.get().map_or("", |(applicant, _)| &applicant.id)
    }

    /// Takes a lease, and the place of any earlier run in the same folder. If a copy of that folder
    /// has one, this does nothing and returns that replica's name.
    pub(crate) async fn join(&self, applicant: Applicant) -> Result<Option<String>> {
        let run = hex::encode(lazaret_identity::random::<16>().map_err(Refusal::internal)?);
        let Applicant { id, place, name, lease } = &applicant;
        let join = query(
            format!(
                "INSERT INTO replicas VALUES (?1, ?2, ?3, ?4, ?5, NULL, ?6, {NOW} + ?7, 0)
                 ON CONFLICT (id) DO UPDATE SET run = ?2, place = ?3, name = ?4, version = ?5,
                     address = NULL, started_at = ?6, expires_at = excluded.expires_at, seen = 0
                 WHERE replicas.place = ?3 OR replicas.expires_at < {NOW} OR replicas.seen = ?8"
            ),
            (id, &run, place, name, crate::VERSION, Utc::now(), microseconds(*lease), i64::MAX),
        );
        if !self.change_all(Reach::Cluster, vec![join], None).await? {
            let holder = self.readers.first(query("SELECT name FROM replicas WHERE id = ?", (id,)));
            return Ok(Some(holder.await?.unwrap_or_default()));
        }
        let _ = self.member.joined.set((applicant, run));
        Ok(None)
    }

    /// Renews the lease, and tells the others where this replica serves and what it has seen.
    pub(crate) async fn renew(&self, address: Option<&str>, seen: i64) -> Result<()> {
        let Some((Applicant { lease, .. }, run)) = self.member.joined.get() else { return Ok(()) };
        let renew = query(
            format!(
                "UPDATE replicas SET expires_at = {NOW} + ?, address = ?, seen = greatest(seen, ?)
                 WHERE run = ? RETURNING 1"
            ),
            (microseconds(*lease), address, seen, run),
        );
        if self.member.pulse.first::<i64>(renew).await?.is_none() {
            self.member.fenced.cancel();
        }
        Ok(())
    }

    /// Cancelled once the other replicas have given this one up.
    pub(crate) fn fenced(&self) -> &CancellationToken {
        &self.member.fenced
    }

    /// Hands these tasks on. What else it has stays its own for `absence`, if there is anything.
    pub(crate) async fn leave(&self, released: &[String], absence: Duration) -> Result<()> {
        let Some((Applicant { id, .. }, run)) = self.member.joined.get() else { return Ok(()) };
        let queries = vec![
            query("UPDATE tasks SET replica = '' WHERE id IN ? AND replica = ?", (released, id)),
            query("UPDATE outbox SET replica = '' WHERE replica = ?", (id,)),
            query(
                format!(
                    "UPDATE replicas SET run = 'left ' || run, address = NULL, seen = ?,
                         expires_at = {NOW} + ? WHERE run = ?"
                ),
                (i64::MAX, microseconds(absence), run),
            ),
            query(
                "DELETE FROM replicas WHERE id = ?1
                 AND NOT EXISTS (SELECT 1 FROM tasks WHERE ended = 0 AND replica = ?1)
                 AND NOT EXISTS (SELECT 1 FROM homes WHERE replica = ?1)",
                (id,),
            ),
        ];
        self.change_all(Reach::Cluster, queries, None).await.map(drop)
    }

    /// Removes the other replicas whose leases have run out, and returns their names.
    pub(crate) async fn remove_lapsed(&self) -> Result<Vec<(String, u64)>> {
        let lapsed = format!("SELECT id FROM replicas WHERE expires_at < {NOW} AND id != ?");
        if self.readers.first::<String>(query(lapsed.clone(), (self.replica(),))).await?.is_none() {
            return Ok(Vec::new());
        }
        let remove = format!(
            "DELETE FROM replicas WHERE id IN ({lapsed} FOR UPDATE SKIP LOCKED)
             RETURNING name, {NOW} - expires_at"
        );
        let (remove, me) = (query(remove, (self.replica(),)), self.replica().to_owned());
        let removing = self.writer.write(Reach::Cluster, move |mut writing| {
            Box::pin(async move {
                let names = writing.db.all(remove).await?;
                effects::abandon(&mut writing, &me, false).await.map(|()| names)
            })
        });
        removing.await
    }

    /// Takes over up to `most` unfinished tasks that no replica has.
    pub(crate) async fn adopt_tasks(&self, most: u32) -> Result<()> {
        let orphans = "SELECT number FROM tasks WHERE ended = 0
                       AND replica NOT IN (SELECT id FROM replicas) LIMIT ?1";
        if self.readers.first::<i64>(query(orphans, (1u32,))).await?.is_none() {
            return Ok(());
        }
        let adopt = format!(
            "UPDATE tasks SET replica = ?2 WHERE number IN ({orphans} FOR UPDATE SKIP LOCKED)"
        );
        let (adopt, me) = (query(adopt, (most, self.replica())), self.replica().to_owned());
        let adopting = self.writer.write(Reach::Cluster, move |Writing { db, entries }| {
            Box::pin(async move {
                db.run(adopt).await?;
                effects::abandon(&mut Writing { db, entries }, &me, false).await
            })
        });
        adopting.await
    }

    /// The longest running is first.
    pub(crate) async fn replicas(&self) -> Result<Vec<Replica>> {
        if !self.is_shared() {
            return Ok(Vec::new());
        }
        let all = query(
            "SELECT id, name, version, address, started_at, expires_at,
                    (SELECT count(*) FROM tasks WHERE ended = 0 AND replica = replicas.id)
             FROM replicas ORDER BY started_at, id",
            (),
        );
        let replica = |(id, name, version, address, started, expires, tasks)| Replica {
            id,
            name,
            version,
            address,
            started,
            expires,
            tasks,
        };
        Ok(self.readers.all(all).await?.into_iter().map(replica).collect())
    }

    /// Whether it falls to this hub to do what only one replica need do.
    pub(crate) async fn is_foremost(&self) -> Result<bool> {
        let replicas = self.replicas().await?;
        let first = replicas.iter().find(|replica| replica.address.is_some());
        Ok(first.is_none_or(|first| first.id == self.replica()))
    }
}

//! Keeps replicas in step on what they hold in memory.
//!
//! A change raises its topic's edition, and returns once every other replica has that in force or
//! has gone [`STALE`] without hearing from the database. A replica that has, admits nobody.

use std::collections::HashMap;
use std::time::Duration;

use lazaret_provenance::Entry;
use tokio::time::{Instant, sleep, timeout};

use super::Store;
use super::sql::{self, Db, Location, Query, query};
use super::writer::{Reach, Writing};
use crate::refusal::{Result, store_unavailable};

const STALE: Duration = Duration::from_millis(1500);
const CHANNEL: &str = "lazaret";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Topic {
    Roster,
    Secrets,
    Stores,
    Approvals,
    Submissions,
    Collateral,
    Workers,
    /// The files under `keys/`, which the replicas may share.
    Keys,
}

impl Topic {
    pub(crate) const ALL: [Self; 8] = [
        Self::Keys,
        Self::Roster,
        Self::Secrets,
        Self::Stores,
        Self::Approvals,
        Self::Submissions,
        Self::Collateral,
        Self::Workers,
    ];

    fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    pub(super) async fn edition(self, db: &mut Db) -> sql::Result<i64> {
        let find = query("SELECT number FROM editions WHERE topic = ?", (self.name(),));
        Ok(db.first(find).await?.unwrap_or(0))
    }

    /// It must be part of a [contended](Reach::Cluster) operation.
    pub(super) async fn raise(self, db: &mut Db) -> sql::Result<()> {
        if db.is_shared() {
            let raise = "INSERT INTO editions VALUES (?, 1)
                         ON CONFLICT (topic) DO UPDATE SET number = editions.number + 1";
            db.run(query(raise, (self.name(),))).await?;
            db.script(&format!("NOTIFY {CHANNEL}")).await?;
        }
        Ok(())
    }
}

impl Store {
    /// Runs the statements and, if they changed any row, logs the entry and tells the other replicas.
    pub(super) async fn publish(
        &self,
        topic: Topic,
        queries: Vec<Query>,
        entry: Option<Entry>,
    ) -> Result<bool> {
        let change = self.writer.write(Reach::Cluster, move |Writing { db, entries }| {
            Box::pin(async move {
                let is_news = Writing { db, entries }.change_all(queries, entry).await?;
                if is_news {
                    topic.raise(db).await?;
                }
                Ok(is_news)
            })
        });
        change.await
    }

    /// Tells the other replicas of a change that is not in the database.
    pub(crate) async fn announce(&self, topic: Topic) -> Result<()> {
        self.writer.write(Reach::Cluster, move |writing| Box::pin(topic.raise(writing.db))).await
    }

    /// Returns once no other replica acts on less than has been published so far.
    pub(crate) async fn settled(&self) {
        let wait = async {
            let mut published = None;
            while self.is_shared() {
                let behind = query(
                    "SELECT now, EXISTS (SELECT 1 FROM replicas WHERE id != ? AND seen < now)
                     FROM (SELECT coalesce(?, CAST(sum(number) AS BIGINT), 0) AS now FROM editions) AS it",
                    (self.replica(), published),
                );
                match self.readers.first::<(i64, bool)>(behind).await {
                    Ok(Some((_, false))) => break,
                    Ok(Some((now, true))) => published = Some(now),
                    _ => sleep(STALE).await,
                }
                sleep(Duration::from_millis(5)).await;
            }
        };
        let _ = timeout(STALE, wait).await;
    }

    pub(crate) async fn editions(&self) -> Result<HashMap<Topic, i64>> {
        let all = self.member.pulse.all(query("SELECT topic, number FROM editions", ())).await?;
        let all: HashMap<String, i64> = all.into_iter().collect();
        Ok(Topic::ALL.map(|topic| (topic, all.get(&topic.name()).copied().unwrap_or(0))).into())
    }

    /// Calls `changed` when an edition has likely risen, for as long as it is polled. Some are missed.
    pub(crate) async fn hear_of_editions(&self, changed: impl Fn()) {
        while let Location::Postgres(server) = &self.location {
            // Whoever polls the editions reports a lost database.
            let _ = server.listen(CHANNEL, &changed).await;
            sleep(Duration::from_secs(1)).await;
        }
    }

    /// Notes that all editions from before this time are in force here.
    pub(crate) fn confirm(&self, time: Instant) {
        self.member.confirmed.send_replace(time);
    }

    /// Whether what this hub holds in memory can be acted on.
    pub(crate) fn is_current(&self) -> bool {
        !self.member.has_joined() || self.member.confirmed.borrow().elapsed() < STALE
    }

    /// Waits a moment for that, if need be.
    pub(crate) async fn current(&self) -> Result<()> {
        if self.is_current() {
            return Ok(());
        }
        let mut confirmed = self.member.confirmed.subscribe();
        let fresh = confirmed.wait_for(|time| time.elapsed() < STALE);
        // Boxed, since every request and stream holds this future.
        Box::pin(timeout(STALE, fresh)).await.map(drop).map_err(|_| store_unavailable())
    }
}

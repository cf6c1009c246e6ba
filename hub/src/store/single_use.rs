//! What may be used once: signatures, proofs and challenges, and the nonces of attestation.

use std::sync::{Arc, Mutex};

use chrono::{DateTime, TimeDelta, Utc};
use lazaret_identity::SingleUse;
use lazaret_identity::request_signature::LIFETIME;
use tokio::sync::{Notify, oneshot};

use super::Store;
use super::spent::{self, Spent};
use super::sql::{Pool, Query, query};
use super::writer::{Reach, Writer};
use crate::locked::Locked;
use crate::refusal::{Kind, Result, store_unavailable};

/// What is spent is remembered this much longer than it counts, in case the clock steps back.
pub(super) const MARGIN: TimeDelta = TimeDelta::minutes(10);

/// This many in one commit, or one step, show that requests are queueing for the processor anyway.
const BUSY: usize = 3;
const GATHER_STEP: std::time::Duration = std::time::Duration::from_millis(1);
const GATHER_STEPS: usize = 5;

/// Requests that wait to spend something. They share one statement, which costs about what one
/// of them would alone.
#[derive(Debug, Default)]
pub(super) struct Spending {
    waiting: Mutex<Vec<(Vec<SingleUse>, oneshot::Sender<bool>)>>,
    arrived: Notify,
}

impl Spending {
    /// Waits while requests keep coming, since a commit costs as much as several signature checks.
    async fn gather(&self) {
        let count = || self.waiting.locked().len();
        for _ in 0..GATHER_STEPS {
            let before = count();
            tokio::time::sleep(GATHER_STEP).await;
            if count() < before + BUSY {
                return;
            }
        }
    }

    /// Serves for as long as it is polled. `shared` leads to PostgreSQL, if that is the database.
    pub(super) async fn serve(self: Arc<Self>, writer: Writer, shared: Option<Pool>) {
        let (mut busy, mut spent) = (false, Spent::default());
        loop {
            self.arrived.notified().await;
            if busy {
                self.gather().await;
            }
            let waiting = std::mem::take(&mut *self.waiting.locked());
            let (requests, replies): (Vec<_>, Vec<_>) = waiting.into_iter().unzip();
            if requests.is_empty() {
                continue;
            }
            busy = requests.len() >= BUSY;
            // After a failure the replies are dropped, which their requests take as one.
            let fresh;
            (spent, fresh) = match &shared {
                Some(pool) => {
                    (spent, spent::among_replicas(pool, requests).await.unwrap_or_default())
                }
                None => {
                    let spend =
                        writer.write(Reach::Own, |it| Box::pin(spent.spend(it.db, requests)));
                    spend.await.unwrap_or_default()
                }
            };
            for (reply, fresh) in replies.into_iter().zip(fresh) {
                let _ = reply.send(fresh);
            }
        }
    }
}

impl Store {
    /// Records these as spent. False if any of them already was.
    pub(crate) async fn spend(&self, all: Vec<SingleUse>) -> Result<bool> {
        // The record of what was spent after the backup has been lost.
        if let Some(restored) = self.restored
            && all.iter().any(|one| one.stale_after() < restored + LIFETIME)
        {
            let message = format!(
                "the hub was restored at {restored}, and this may have been used before then; sign \
                 anew, and if that is refused too, again after {}",
                restored + LIFETIME
            );
            return Err(Kind::Unauthenticated.refuse("signature_replayed", message));
        }
        self.current().await?;
        let (reply, fresh) = oneshot::channel();
        self.spending.waiting.locked().push((all, reply));
        self.spending.arrived.notify_one();
        fresh.await.map_err(|_| store_unavailable())
    }

    /// Runs a statement that returns a row if it changes one. In a cluster it needs no transaction,
    /// in which it could hold up another replica.
    async fn alone(&self, statement: Query) -> Result<bool> {
        let rows: Vec<i64> = match self.is_shared() {
            true => self.readers.once(statement).await?,
            false => self.writer.write(Reach::Own, |it| Box::pin(it.db.all(statement))).await?,
        };
        Ok(!rows.is_empty())
    }

    pub(crate) async fn issue_nonce(
        &self,
        nonce: String,
        caller: String,
        expires: DateTime<Utc>,
    ) -> Result<()> {
        let issue = "INSERT INTO nonces VALUES (?, ?, ?) RETURNING 1";
        self.alone(query(issue, (nonce, caller, expires))).await.map(drop)
    }

    /// Uses up a nonce. False unless it was issued to this caller, is unused and is in date.
    pub(crate) async fn spend_nonce(
        &self,
        nonce: String,
        caller: String,
        now: DateTime<Utc>,
    ) -> Result<bool> {
        let spend =
            "DELETE FROM nonces WHERE nonce = ? AND caller = ? AND expires_at > ? RETURNING 1";
        self.alone(query(spend, (nonce, caller, now))).await
    }

    /// Forgets what time alone now refuses, and counts that have ended.
    pub(crate) async fn forget_stale(&self, now: DateTime<Utc>) -> Result<()> {
        let statements = [
            "DELETE FROM spent WHERE stale_at < ?",
            "DELETE FROM nonces WHERE expires_at < ?",
            "DELETE FROM lodged WHERE expires_at < ?",
            "DELETE FROM usage WHERE ends_at < ?",
        ];
        let queries = statements.map(|statement| query(statement, (now - MARGIN,)));
        self.change_all(Reach::Cluster, queries.into(), None).await.map(drop)
    }
}

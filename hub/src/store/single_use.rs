//! What may be used once: signatures, proofs and challenges, and the nonces of attestation.

use std::sync::{Arc, Mutex, PoisonError};

use chrono::{DateTime, TimeDelta, Utc};
use lazaret_identity::SingleUse;
use tokio::sync::{Notify, oneshot};

use super::Store;
use super::spent::Spent;
use super::writer::Writer;
use crate::refusal::{Result, store_unavailable};

/// What is spent is remembered this much longer than it counts, in case the clock steps back.
const MARGIN: TimeDelta = TimeDelta::minutes(10);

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
        let count = || self.waiting.lock().unwrap_or_else(PoisonError::into_inner).len();
        for _ in 0..GATHER_STEPS {
            let before = count();
            tokio::time::sleep(GATHER_STEP).await;
            if count() < before + BUSY {
                return;
            }
        }
    }

    /// Serves for as long as it is polled.
    pub(super) async fn serve(self: Arc<Self>, writer: Writer) {
        let (mut busy, mut spent) = (false, Spent::default());
        loop {
            self.arrived.notified().await;
            if busy {
                self.gather().await;
            }
            let waiting =
                std::mem::take(&mut *self.waiting.lock().unwrap_or_else(PoisonError::into_inner));
            let (requests, replies): (Vec<_>, Vec<_>) = waiting.into_iter().unzip();
            if requests.is_empty() {
                continue;
            }
            busy = requests.len() >= BUSY;
            let spend = writer.write(move |db| Box::pin(spent.spend(db, requests)));
            // After a failure the replies are dropped, which their requests take as one.
            let fresh;
            (spent, fresh) = spend.await.unwrap_or_default();
            for (reply, fresh) in replies.into_iter().zip(fresh) {
                let _ = reply.send(fresh);
            }
        }
    }
}

impl Store {
    /// Records these as spent. False if any of them already was.
    pub(crate) async fn spend(&self, all: Vec<SingleUse>) -> Result<bool> {
        let (reply, fresh) = oneshot::channel();
        self.spending.waiting.lock().unwrap_or_else(PoisonError::into_inner).push((all, reply));
        self.spending.arrived.notify_one();
        fresh.await.map_err(|_| store_unavailable())
    }

    pub(crate) async fn issue_nonce(
        &self,
        nonce: String,
        caller: String,
        expires: DateTime<Utc>,
    ) -> Result<()> {
        let query = sqlx::query("INSERT INTO nonces VALUES (?, ?, ?)");
        let query = query.bind(nonce).bind(caller).bind(expires.timestamp_micros());
        self.writer.write(|db| Box::pin(query.execute(db))).await.map(drop)
    }

    /// Uses up a nonce. False unless it was issued to this caller, is unused and is in date.
    pub(crate) async fn spend_nonce(
        &self,
        nonce: String,
        caller: String,
        now: DateTime<Utc>,
    ) -> Result<bool> {
        let query =
            sqlx::query("DELETE FROM nonces WHERE nonce = ? AND caller = ? AND expires_at > ?");
        let query = query.bind(nonce).bind(caller).bind(now.timestamp_micros());
        Ok(self.writer.write(|db| Box::pin(query.execute(db))).await?.rows_affected() == 1)
    }

    /// Forgets what time alone now refuses, and counts that have ended.
    pub(crate) async fn forget_stale(&self, now: DateTime<Utc>) -> Result<()> {
        for statement in [
            "DELETE FROM spent WHERE stale_at < ?",
            "DELETE FROM nonces WHERE expires_at < ?",
            "DELETE FROM lodged WHERE expires_at < ?",
            "DELETE FROM usage WHERE ends_at < ?",
        ] {
            let query = sqlx::query(statement).bind((now - MARGIN).timestamp_micros());
            self.writer.write(|db| Box::pin(query.execute(db))).await?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn of_requests_that_come_together_each_thing_is_spent_by_one() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(&folder.path().join("db")).await.unwrap();
        let until = Utc::now();
        let spend = |names: &str| {
            store.spend(names.bytes().map(|name| SingleUse::new(&[name], until)).collect())
        };
        let together = futures_util::future::try_join_all(["a", "b", "a", "cb", "de"].map(spend));
        assert_eq!(together.await.unwrap(), [true, true, false, false, true]);
        store.forget_stale(until + MARGIN).await.unwrap();
        assert!(!spend("e").await.unwrap());
    }

    #[tokio::test]
    async fn what_is_spent_stays_so_through_indexing_failure_and_restart() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("db");
        let (store, until) = (Store::open(&path).await.unwrap(), Utc::now());
        let one = |number: usize| vec![SingleUse::new(&number.to_le_bytes(), until)];
        let run = |statement: &'static str| {
            store.writer.write(move |db| Box::pin(sqlx::query(statement).execute(db)))
        };
        let many = super::super::spent::MOST_LATELY;
        assert!(store.spend((0..many).flat_map(one).collect()).await.unwrap());
        assert!(!store.spend(one(0)).await.unwrap());
        assert_eq!(run("DELETE FROM spent_lately").await.unwrap().rows_affected(), 0);
        assert!(!store.spend([one(many), one(many)].concat()).await.unwrap());
        assert!(store.spend(one(many)).await.unwrap());

        run("ALTER TABLE spent RENAME TO gone").await.unwrap();
        assert!(store.spend(one(many + 1)).await.is_err());
        run("ALTER TABLE gone RENAME TO spent").await.unwrap();
        assert!(!store.spend(one(many)).await.unwrap());
        assert!(store.spend(one(many + 1)).await.unwrap());

        drop(store);
        let store = Store::open(&path).await.unwrap();
        let again = [0, many, many + 1, many + 2].map(|number| store.spend(one(number)));
        let again = futures_util::future::try_join_all(again).await.unwrap();
        assert_eq!(again, [false, false, false, true]);
    }

    #[tokio::test]
    async fn a_nonce_works_once_for_its_caller_while_in_date() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(&folder.path().join("db")).await.unwrap();
        let (now, later) = (Utc::now(), Utc::now() + TimeDelta::minutes(1));
        store.issue_nonce("n".into(), "alice".into(), later).await.unwrap();
        store.forget_stale(now).await.unwrap();
        let spend = |caller: &str, at| store.spend_nonce("n".into(), caller.into(), at);
        assert!(!spend("bob", now).await.unwrap());
        assert!(!spend("alice", later).await.unwrap());
        assert!(spend("alice", now).await.unwrap());
        assert!(!spend("alice", now).await.unwrap());
    }
}

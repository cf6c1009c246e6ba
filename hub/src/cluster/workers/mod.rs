//! The hub's side of its workers: who may connect, who has, and which of them a sandbox goes to.
//!
//! A worker is given code, images and each sandbox's channel. It is never given a key, a secret or
//! the database, and it can ask a hub for nothing: the hub opens every stream.

mod connection;
mod placement;
pub(crate) mod wire;

use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use chrono::{DateTime, Utc};
use lazaret_runtime::PublicKey;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use connection::Connected;
pub(crate) use placement::Spread;
use wire::{JoinToken, Load, Offer};

use crate::config::ClusterConfig;
use crate::locked::Locked;
use crate::log::Event;
use crate::refusal::{Kind, Refusal, Result};
use crate::store::{Duty, Store};
use crate::text;

const LONGEST_TOKEN: Duration = Duration::from_hours(24 * 366);

#[derive(Debug)]
pub(crate) struct Fleet {
    store: Store,
    key: PublicKey,
    lease: Duration,
    wait: Duration,
    /// Tells this process from other replicas. It is set once workers can connect.
    run: OnceLock<String>,
    /// The addresses of all replicas, for workers to connect to.
    replicas: Mutex<Vec<String>>,
    /// It also wakes when one of them starts or stops draining.
    connected: watch::Sender<Vec<Arc<Connected>>>,
    reading: tokio::sync::Mutex<()>,
}

/// One line of `lazaret worker list`.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Worker")]
pub(crate) struct Listed {
    pub(crate) name: String,
    pub(crate) state: Duty,
    pub(crate) joined: DateTime<Utc>,
    /// These two are there while it is connected to the replica that was asked.
    pub(crate) offer: Option<Offer>,
    pub(crate) load: Option<Load>,
}

impl Fleet {
    pub(super) fn new(store: Store, key: PublicKey, settings: &ClusterConfig) -> Arc<Self> {
        let (run, replicas, connected, reading) = Default::default();
        let (lease, wait) = (settings.lease.0, settings.wait.0);
        Arc::new(Self { store, key, lease, wait, run, replicas, connected, reading })
    }

    pub(super) fn open(&self, address: &str) {
        let _ = self.run.set(format!("{address} {}", uuid::Uuid::new_v4()));
    }

    pub(super) async fn keep_listing_replicas(self: Arc<Self>) {
        while self.store.is_shared() {
            if let Ok(replicas) = self.store.replicas().await {
                *self.replicas.locked() =
                    replicas.into_iter().filter_map(|replica| replica.address).collect();
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    fn now(&self) -> Vec<Arc<Connected>> {
        self.connected.borrow().clone()
    }

    /// Holds those that are connected to what the operator wants of them.
    pub(crate) async fn reread(&self) -> Result<()> {
        let _turn = self.reading.lock().await;
        let (connected, known) = (self.now(), self.store.workers().await?);
        for worker in connected {
            let stored = known.iter().find(|stored| stored.name == worker.name);
            worker.set_duty(stored.map_or(Duty::Revoked, |stored| stored.duty));
        }
        self.connected.send_modify(|_| ());
        Ok(())
    }

    pub(crate) async fn new_token(&self, uses: u32, lifetime: Duration) -> Result<String> {
        if uses == 0 || lifetime.is_zero() || lifetime > LONGEST_TOKEN {
            return Err(
                Kind::Usage.refuse("invalid_terms", "a token has a use, and lasts up to a year")
            );
        }
        let (secret, expires) =
            (lazaret_identity::random().map_err(Refusal::internal)?, Utc::now() + lifetime);
        let entry = Event::JoinTokenIssued { uses, expires }.entry()?;
        self.store.add_join_token(JoinToken::digest(&secret), uses, expires, entry).await?;
        Ok(JoinToken { hub: self.key, secret }.text())
    }

    pub(crate) async fn list(&self) -> Result<Vec<Listed>> {
        let (known, connected) = (self.store.workers().await?, self.now());
        let listed = |stored: crate::store::StoredWorker| {
            let live = connected.iter().rfind(|worker| worker.name == stored.name);
            let (offer, load) = live.map(|worker| (worker.offer.clone(), worker.load())).unzip();
            Listed { name: stored.name, state: stored.duty, joined: stored.joined, offer, load }
        };
        Ok(known.into_iter().map(listed).collect())
    }

    /// Returns the worker's whole name, once every replica has the change in force.
    pub(crate) async fn set_duty(self: Arc<Self>, given: String, state: Duty) -> Result<String> {
        let change = async move {
            let mut known = self.store.workers().await?;
            let is_meant =
                |name: &str| name == given || name.rsplit_once('-').is_some_and(|it| it.0 == given);
            known.retain(|worker| worker.duty != Duty::Revoked && is_meant(&worker.name));
            let (quoted, advice) = (text::quote(&given), "see `lazaret worker list`");
            let [worker] = &known[..] else {
                let count = if known.is_empty() { "no" } else { "more than one" };
                let message =
                    format!("{count} worker that has not been revoked is named {quoted}; {advice}");
                return Err(Kind::NotFound.refuse("unknown_worker", message));
            };
            let entry = Event::Worker { worker: &worker.name, key: None, state }.entry()?;
            self.store.set_duty(&worker.name, state, entry).await?;
            self.reread().await?;
            self.store.settled().await;
            Ok(worker.name.clone())
        };
        // Apart from the request, so that hanging up cannot leave it stored and not in force.
        tokio::spawn(change).await.map_err(Refusal::internal)?
    }

    /// The workers whose idle sandboxes should make way: all of them if it says true, else one.
    pub(crate) fn crowded(&self) -> Vec<(String, bool)> {
        let crowded = self.now().into_iter().filter(|it| !it.is_active() || it.load().waiting > 0);
        crowded.map(|worker| (worker.name.clone(), !worker.is_active())).collect()
    }
}

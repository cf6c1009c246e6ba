//! A hub among others. PostgreSQL coordinates the replicas; one listener, with mutual TLS, takes their
//! forwarded requests and the connections of workers. A lone hub can have workers too.

mod following;
pub(crate) mod link;
mod listener;
mod peers;
pub(crate) mod workers;

use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::signature::Ed25519KeyPair;
use lazaret_provenance::Hash;
use lazaret_runtime::Key;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

pub(crate) use following::follow;
pub(crate) use peers::{Errand, Peers, away};
use workers::Fleet;

use crate::config::ClusterConfig;
use crate::refusal::{Kind, Refusal, Result};
use crate::state::{Folder, Keys};
use crate::store::Store;
use crate::telemetry::metrics;

/// The code with which a replica that the others have given up ends, in order to start again.
pub(crate) const FENCED: &str = "replica_fenced";

#[derive(Debug)]
pub(crate) struct Cluster {
    pub(crate) settings: ClusterConfig,
    pub(crate) peers: Peers,
    pub(crate) fleet: Arc<Fleet>,
    /// `None` unless the store is shared.
    pub(crate) name: Option<String>,
    store: Store,
    key: Arc<dyn Key>,
    /// What its lease says of it: where it serves, and the sum of the editions that it has in force.
    news: watch::Sender<(Option<String>, i64)>,
    /// Since when every renewal has been in time.
    steady: watch::Receiver<Option<Instant>>,
    _pulse: Option<AbortOnDropHandle<()>>,
}

impl Cluster {
    /// Joins the other replicas, if the store is shared.
    pub(crate) async fn open(
        folder: &Folder,
        store: Store,
        keys: &Keys,
        settings: ClusterConfig,
    ) -> Result<Arc<Self>> {
        // Every replica has the root, and so comes to the same key. Ed25519 signs deterministically.
        let seed = Hash::of(&[&keys.root()?.sign(b"lazaret cluster key 1")]);
        let key = Ed25519KeyPair::from_seed_unchecked(&seed.0).map_err(Refusal::internal)?;
        let key: Arc<dyn Key> = Arc::new(key);
        let ((news, heard), (report, steady)) = (watch::channel((None, 0)), watch::channel(None));
        let (mut name, mut _pulse) = (None, None);
        if store.is_shared() {
            name = Some(join(folder, &store, &settings).await?);
            let pulse = pulse(store.clone(), settings.lease.0, heard, report);
            _pulse = Some(AbortOnDropHandle::new(tokio::spawn(pulse)));
        }
        Ok(Arc::new(Self {
            peers: Peers::new(key.clone()),
            fleet: Fleet::new(store.clone(), key.public(), &settings),
            settings,
            name,
            store,
            key,
            news,
            steady,
            _pulse,
        }))
    }

    /// Whether sandboxes run on workers, and none here.
    pub(crate) fn has_workers(&self) -> bool {
        self.settings.workers
    }

    /// Gives up the replicas whose leases have run out. After an outage of the database all have, so
    /// each is first given as long to renew as this one has had.
    pub(crate) async fn remove_lapsed(&self) -> Result<()> {
        if self.steady.borrow().is_some_and(|since| since.elapsed() > self.settings.lease.0) {
            for (name, overdue) in self.store.remove_lapsed().await? {
                let silent = self.settings.lease.0 + Duration::from_micros(overdue);
                metrics::recovered("lost_replica", silent);
                tracing::warn!(
                    replica = name,
                    "a replica's lease has run out; its tasks are taken over"
                );
            }
        }
        Ok(())
    }

    /// The name and address of each other replica that serves.
    pub(crate) async fn others(&self) -> Result<Vec<(String, String)>> {
        let others = self.store.replicas().await?.into_iter();
        let others = others.filter(|replica| replica.id != self.store.replica());
        Ok(others.filter_map(|replica| Some((replica.name, replica.address?))).collect())
    }

    /// Stops renewing, and hands these tasks to the others.
    pub(crate) async fn leave(&self, released: &[String]) -> Result<()> {
        self._pulse.iter().for_each(AbortOnDropHandle::abort);
        self.store.leave(released, self.settings.absence.0).await
    }
}

/// A folder that has moved to another machine must wait for its own lease to run out.
async fn join(folder: &Folder, store: &Store, settings: &ClusterConfig) -> Result<String> {
    let (applicant, since) = (folder.applicant(settings)?, Instant::now());
    while let Some(holder) = store.join(applicant.clone()).await? {
        if since.elapsed() > 2 * settings.lease.0 {
            let message = format!(
                "the replica {holder} runs with a copy of this state folder; remove {}, and share \
                 only keys/",
                folder.path().join("replica").display()
            );
            return Err(Kind::Failed.refuse("replica_duplicated", message));
        }
        sleep(Duration::from_millis(250)).await;
    }
    Ok(applicant.name)
}

async fn pulse(
    store: Store,
    lease: Duration,
    mut news: watch::Receiver<(Option<String>, i64)>,
    steady: watch::Sender<Option<Instant>>,
) {
    let (every, mut last) = ((lease / 5).min(Duration::from_secs(2)), Instant::now());
    let mut failing_since = None;
    while !store.fenced().is_cancelled() {
        let (address, seen) = news.borrow_and_update().clone();
        let renewed = timeout(lease / 2, store.renew(address.as_deref(), seen)).await;
        let is_in_time = matches!(renewed, Ok(Ok(()))) && last.elapsed() < lease / 2;
        if !matches!(renewed, Ok(Ok(()))) {
            failing_since.get_or_insert(last);
        } else if let Some(since) = failing_since.take() {
            metrics::recovered("store_outage", since.elapsed());
        }
        last = Instant::now();
        steady.send_modify(|since| *since = since.or(Some(last)).filter(|_| is_in_time));
        let _ = timeout(every, news.changed()).await;
    }
}

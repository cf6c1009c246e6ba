//! `lazaret worker`: runs sandboxes for a cluster's hubs. It dials each of them and listens on nothing.
//! All that runs for a hub ends with the connection to that hub.

mod identity;
mod serving;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use lazaret_runtime::Runtime;
use lazaret_runtime::remote::Host;
use lazaret_vfio::Inventory;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use identity::Identity;

use crate::cluster::workers::wire::{JoinToken, Load, Offer};
use crate::config::{Config, WorkerConfig, host_name};
use crate::governance::Turns;
use crate::refusal::{Kind, Refusal, Result};
use crate::server::{Stop, raise_file_limit};
use crate::state::Folder;

const REDIAL: Duration = Duration::from_millis(500);
/// Long enough for every hub to have heard that this worker is stopping.
const NOTICE: Duration = Duration::from_secs(1);

struct Worker {
    identity: Identity,
    name: String,
    offer: Offer,
    runtime: Runtime,
    host: Host,
    seats: Arc<Turns>,
    is_stopping: AtomicBool,
    /// The addresses that the hubs have last named.
    named: watch::Sender<BTreeSet<String>>,
    /// The hubs that it is connected to.
    serving: Mutex<HashSet<String>>,
    /// Its name among the hubs, once one has welcomed it.
    welcomed: watch::Sender<Option<String>>,
}

/// Works until told to stop. `ready` is called with its name, once a hub has welcomed it.
pub(crate) async fn run(
    path: &Path,
    token: Option<JoinToken>,
    ready: impl FnOnce(&str),
) -> Result<()> {
    let config = Config::load(path)?;
    let (written, folder) = (config.for_a_worker()?, Folder::beside(config.source.path())?);
    let _lock = folder.try_lock()?.ok_or_else(|| {
        Kind::Failed
            .refuse("already_serving", format!("another process has {}", folder.path().display()))
    })?;
    raise_file_limit();
    let mut stop = Stop::catch()?;
    let worker = Arc::new(Worker::new(&config, written, &folder, token)?);
    let mut dialling = JoinSet::new();
    let announce = async {
        if let Ok(name) = worker.welcomed.subscribe().wait_for(Option::is_some).await {
            ready(name.as_deref().unwrap_or_default());
        }
        std::future::pending().await
    };
    let stopping = async {
        stop.requested().await;
        let patience = written.drain.0;
        tracing::info!(
            "stopping: sandboxes have {patience:?} to end; signal again to end them now"
        );
        worker.is_stopping.store(true, Ordering::Relaxed);
        let emptied = async {
            sleep(NOTICE).await;
            while worker.load().free < worker.offer.sandboxes {
                sleep(Duration::from_millis(50)).await;
            }
        };
        tokio::select! {
            _ = timeout(patience, emptied) => {}
            () = stop.requested() => {}
        }
    };
    let outcome = tokio::select! {
        refusal = worker.keep_dialling(&written.hubs, &mut dialling) => Err(refusal),
        () = stopping => Ok(()),
        never = announce => never,
    };
    dialling.shutdown().await;
    let runtime = worker.runtime.clone();
    drop(worker);
    runtime.close().await;
    outcome
}

impl Worker {
    fn new(
        config: &Config,
        written: &WorkerConfig,
        folder: &Folder,
        token: Option<JoinToken>,
    ) -> Result<Self> {
        let (identity, gpus) =
            (Identity::open(folder, token)?, Inventory::new(lazaret_vfio::Host::local()));
        gpus.configure(&config.gpus.devices, config.gpus.rules())?;
        let mut host = Host::new(gpus);
        (host.microvm, host.gvisor, host.hidden) =
            (config.microvm(), config.gvisor(), config.hidden());
        (host.gpus_program, host.gpus_wait) = (config.gpus_program(), config.gpus.rules().wait);
        host.confidential = config.confidential();
        let offer = Offer {
            tiers: written.tiers.clone(),
            tee: host.confidential.as_ref().map(|tee| (tee.platform, tee.simulated)),
            gpus: host.gpus.capacity() as u32,
            sandboxes: written.sandboxes.get(),
        };
        let of_the_host = || {
            let plain = host_name().replace(|c: char| !c.is_ascii_alphanumeric(), "-");
            Some(plain.chars().take(48).collect::<String>()).filter(|it| crate::text::is_name(it))
        };
        let (is_stopping, named, serving, welcomed) = Default::default();
        Ok(Self {
            name: written.name.clone().or_else(of_the_host).unwrap_or_else(|| "worker".into()),
            runtime: Runtime::open(folder.path())?,
            seats: Turns::new(offer.sandboxes as usize),
            identity,
            offer,
            host,
            is_stopping,
            named,
            serving,
            welcomed,
        })
    }

    fn load(&self) -> Load {
        let (free, waiting) = self.seats.count();
        let free_gpus = self
            .host
            .gpus
            .list()
            .iter()
            .filter(|gpu| {
                matches!(gpu.state, lazaret_vfio::State::Free | lazaret_vfio::State::NeedsReset)
            })
            .count();
        let is_stopping = self.is_stopping.load(Ordering::Relaxed);
        Load {
            free: free as u32,
            waiting: waiting as u32,
            free_gpus: free_gpus as u32,
            is_stopping,
        }
    }

    /// Stays connected to the hubs that were written and to those that they name, until one refuses
    /// it for good.
    async fn keep_dialling(
        self: &Arc<Self>,
        written: &[String],
        dialling: &mut JoinSet<Result<()>>,
    ) -> Refusal {
        let (mut named, mut dialled) = (self.named.subscribe(), HashMap::new());
        loop {
            let wanted: Vec<_> =
                written.iter().chain(&*named.borrow_and_update()).cloned().collect();
            for address in wanted {
                if !dialled.values().any(|other| *other == address) {
                    let (is_written, this) = (written.contains(&address), self.clone());
                    dialled.insert(
                        dialling.spawn(this.attend(address.clone(), is_written)).id(),
                        address,
                    );
                }
            }
            tokio::select! {
                _ = named.changed() => {}
                Some(done) = dialling.join_next_with_id() => match done {
                    Ok((id, Ok(()))) => drop(dialled.remove(&id)),
                    Ok((_, Err(refusal))) => return refusal,
                    Err(panic) => return Refusal::internal(panic),
                },
            }
        }
    }

    async fn attend(self: Arc<Self>, address: String, is_written: bool) -> Result<()> {
        let mut reported = None;
        while is_written || self.named.borrow().contains(&address) {
            let cause = self.serve(&address).await?;
            if let Some(cause) = cause.as_ref().filter(|cause| reported.as_ref() != Some(*cause)) {
                tracing::warn!(hub = address, ?cause, "a hub cannot be reached; trying again");
            }
            reported = cause;
            sleep(if reported.is_some() { REDIAL } else { 4 * REDIAL }).await;
        }
        Ok(())
    }
}

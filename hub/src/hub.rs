//! Puts the hub's parts together over one state folder.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, Utc};
use lazaret_runtime::Runtime;
use lazaret_vfio::{Host, Inventory};
use tokio::sync::Mutex;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use crate::admission::Admission;
use crate::agents::{Residents, Switchboard};
use crate::appraiser::Appraiser;
use crate::cluster::{self, Cluster};
use crate::config::Config;
use crate::console::Console;
use crate::governance::Governor;
use crate::log::witness::{Witness, keep_witnessed};
use crate::log::{Catalog, Sequencer};
use crate::refusal::Result;
use crate::secrets::{Secrets, master};
use crate::state::{Folder, Keys, Lock, Whereabouts};
use crate::store::Store;
use crate::submissions::Submissions;
use crate::tasks::Tasks;

const HOUSEKEEPING: Duration = Duration::from_secs(30);

/// Everything that depends on no more of the configuration than where the store is. So a partner can
/// be revoked, and the log exported, while that file is broken.
#[derive(Debug)]
pub(crate) struct Hub {
    pub(crate) config_path: PathBuf,
    pub(crate) folder: Folder,
    pub(crate) keys: Arc<Keys>,
    pub(crate) store: Store,
    pub(crate) secrets: Secrets,
    pub(crate) log: Arc<Sequencer>,
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) witness: Witness,
    pub(crate) switchboard: Switchboard,
    pub(crate) appraiser: Arc<Appraiser>,
    pub(crate) admission: Arc<Admission>,
    pub(crate) governor: Arc<Governor>,
    pub(crate) tasks: Arc<Tasks>,
    pub(crate) residents: Arc<Residents>,
    pub(crate) submissions: Arc<Submissions>,
    pub(crate) gpus: Inventory,
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) console: Console,
    pub(crate) opened: DateTime<Utc>,
    runtime: Mutex<Option<Runtime>>,
    _following: Option<AbortOnDropHandle<()>>,
    _lock: Lock,
}

impl Hub {
    /// Opens the state, and fails whatever tasks its last owner left that cannot go on.
    pub(crate) async fn open(
        config_path: PathBuf,
        folder: Folder,
        lock: Lock,
        to_serve: Option<&Config>,
    ) -> Result<Arc<Self>> {
        let opened = Utc::now();
        let storage = to_serve.map_or_else(|| Config::load_storage(&config_path), Config::storage);
        let most_tasks = to_serve.map_or(1, |config| config.limits.tasks.get() as usize);
        let Whereabouts { location, objects, cluster } = folder.whereabouts_to_use(storage).await?;
        crate::backup::remove_drafts(&folder);
        let keys = Arc::new(Keys::open(&folder)?);
        let vault = master::unlock(&folder, &config_path).await?;
        let store = Store::open(&location, objects).await?;
        let log = Sequencer::open(store.clone(), keys.clone()).await?;
        let cluster = Cluster::open(&folder, store.clone(), &keys, cluster).await?;
        let secrets = Secrets::new(store.clone(), vault, &config_path);
        let appraiser = Appraiser::new(store.clone());
        let admission = Admission::open(keys.clone(), store.clone(), appraiser.clone()).await?;
        let residents = Residents::open(&folder, store.clone(), admission.clone()).await?;
        let governor = Governor::open(secrets.clone(), keys.clone(), admission.clone()).await?;
        let tasks = Tasks::new(
            store.clone(),
            governor.clone(),
            residents.clone(),
            cluster.clone(),
            most_tasks,
        );
        tasks.recover().await?;
        let submissions = Submissions::open(&folder, store.clone(), admission.clone()).await?;
        let runtime = Mutex::new(None);
        let follow = |hub: &std::sync::Weak<Self>| {
            let following = || tokio::spawn(cluster::follow(hub.clone(), store.clone()));
            store.is_shared().then(following).map(AbortOnDropHandle::new)
        };
        Ok(Arc::new_cyclic(|hub| Self {
            _following: follow(hub),
            catalog: Catalog::new(store.clone(), keys.clone(), log.clone(), folder.log_index()),
            witness: Witness::new(store.clone(), keys.clone()),
            switchboard: Switchboard::new(admission.clone()),
            config_path,
            folder,
            keys,
            store: store.clone(),
            cluster,
            secrets,
            log,
            appraiser,
            admission,
            governor,
            tasks,
            residents,
            submissions,
            gpus: Inventory::new(Host::local()),
            console: Console::default(),
            opened,
            runtime,
            _lock: lock,
        }))
    }

    /// The runtime, opened on first use: most operator commands need no sandbox.
    pub(crate) async fn runtime(&self) -> Result<Runtime> {
        let mut runtime = self.runtime.lock().await;
        match &*runtime {
            Some(open) => Ok(open.clone()),
            None => Ok(runtime.insert(Runtime::open(self.folder.path())?).clone()),
        }
    }

    /// Signs the log, refreshes collateral and tidies the store, until the returned set is dropped.
    pub(crate) fn keep_house(self: &Arc<Self>) -> JoinSet<()> {
        let (mut chores, hub) = (JoinSet::new(), self.clone());
        chores.spawn(self.catalog.clone().run());
        chores.spawn(keep_witnessed(self.catalog.clone(), self.admission.changes()));
        chores.spawn(self.clone().keep_expiring());
        chores.spawn(self.appraiser.clone().keep_up(self.admission.changes()));
        chores.spawn(self.governor.clone().keep_books());
        chores.spawn(async move {
            loop {
                tokio::time::sleep(HOUSEKEEPING).await;
                // The store reports its own failures, and the next round tries again.
                let _ = hub.admission.record_skipped_refusals().await;
                let _ = hub.governor.tidy().await;
                let _ = hub.store.forget_stale(Utc::now()).await;
                let _ = hub.store.sweep_objects().await;
                let config = hub.admission.changes().borrow().clone();
                let _ = hub.tasks.keep_homes(&config, false).await;
                hub.submissions.tidy().await;
            }
        });
        chores
    }

    /// Saves what waits, signs the last entries, and waits until no sandbox is left. Agents must have been dropped.
    pub(crate) async fn close(&self) -> Result<()> {
        self.tasks.drain(async {}).await;
        self.residents.stop().await;
        let left = self.tasks.recover().await;
        let runtime = self.runtime.lock().await.take();
        if let Some(runtime) = runtime {
            runtime.close().await;
        }
        let left = left?;
        self.governor.close().await?;
        self.admission.record_skipped_refusals().await?;
        self.log.checkpoint().await?;
        let config = self.admission.changes().borrow().clone();
        if !config.agents.is_empty() {
            self.tasks.keep_homes(&config, true).await?;
        }
        self.cluster.leave(&left).await
    }
}

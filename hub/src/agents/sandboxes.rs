//! Where an agent's sandboxes come from: its pool, or a save, each with a way to its broker.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::BoxFuture;
use lazaret_broker::{Broker, SecretBinding};
use lazaret_runtime::{Error, Facts, Sandbox, Saved, Tier};
use tokio::sync::{Notify, OnceCell, Semaphore};
use tokio_util::sync::CancellationToken;

use super::deferring::{self, Later};
use super::tools::Toolbox;
use super::{Gateway, GuestRecord, Loader, Observer, Residents, Supply, Switchboard};
use crate::config::{AgentConfig, Limits};
use crate::governance::{Governor, Mandate, Occupants, PROCESSORS, Rulebook, Turns};
use crate::locked::Locked;
use crate::log::{Event, Restored};
use crate::refusal::{Kind, Refusal, Result};
use crate::secrets::Secrets;
use crate::submissions::{Origin, Tap};
use crate::telemetry::metrics;

/// Long enough for a GPU that has been given up to be reset, before the next sandbox is asked.
const GPU_PATIENCE: Duration = Duration::from_secs(3);

#[derive(Debug)]
pub(crate) struct Sandboxes {
    pub(super) agent: String,
    /// `None` until it is prepared, and once it is shut.
    pool: Mutex<Option<Arc<Supply>>>,
    later: Option<Later>,
    saves_memory: bool,
    submitted: Option<Arc<Origin>>,
    pub(super) tier: Tier,
    /// Whether its VMs attest on a simulated platform.
    pub(super) simulated: bool,
    /// Set before any sandbox is launched.
    pub(super) broker: Arc<OnceCell<Broker>>,
    pub(super) secrets: Secrets,
    pub(super) bindings: Arc<BTreeMap<String, SecretBinding>>,
    pub(crate) tools: Arc<Toolbox>,
    pub(super) switchboard: Switchboard,
    pub(super) limits: Limits,
    pub(crate) governor: Arc<Governor>,
    pub(super) rulebook: Rulebook,
    pub(crate) residents: Arc<Residents>,
    /// For launches that only take this host's processors, of which more at once would each be slower.
    launches: Arc<Turns>,
    /// One permit for each resident that may be running.
    pub(super) room: Arc<Semaphore>,
    /// The half of that room which anonymous callers may take.
    pub(super) strangers: Arc<Semaphore>,
    /// Signalled when a resident may have become one that can be evicted.
    pub(super) left: Arc<Notify>,
    /// Cancelled once this load of the agent is gone.
    pub(super) unloaded: CancellationToken,
}

impl Sandboxes {
    /// Proves that one starts.
    pub(super) async fn prepare(
        name: &str,
        config: &AgentConfig,
        loader: &Loader<'_>,
    ) -> Result<Arc<Self>> {
        let mut this = Self::new(name, config, loader, None).await?;
        let (broker, pool, simulated) = supply(name, config, loader).await?;
        (this.saves_memory, this.simulated) = (pool.saves_memory(), simulated);
        (this.broker, this.pool) = (Arc::new(broker.into()), Mutex::new(Some(pool.into())));
        Ok(Arc::new(this))
    }

    /// With no pool or broker yet.
    pub(super) async fn new(
        name: &str,
        config: &AgentConfig,
        loader: &Loader<'_>,
        later: Option<Later>,
    ) -> Result<Self> {
        let most = config.limits.sandboxes();
        Ok(Self {
            agent: name.into(),
            pool: Mutex::new(None),
            later,
            saves_memory: false,
            submitted: config.submitted.clone(),
            tier: config.tier,
            simulated: false,
            broker: Arc::default(),
            bindings: Arc::new(config.secrets.clone()),
            tools: Arc::new(Toolbox::load(config, loader).await?),
            switchboard: loader.switchboard.clone(),
            secrets: loader.hub.secrets.clone(),
            limits: config.limits.clone(),
            governor: loader.hub.governor.clone(),
            rulebook: loader.rulebook.clone(),
            residents: loader.hub.residents.clone(),
            launches: Turns::new(*PROCESSORS),
            room: Arc::new(Semaphore::new(most)),
            strangers: Arc::new(Semaphore::new(most.div_ceil(2))),
            left: Arc::default(),
            unloaded: CancellationToken::new(),
        })
    }

    /// Makes the pool and the broker, if that was put off.
    pub(super) async fn prepared(&self) -> Result<()> {
        let Some(later) = &self.later else { return Ok(()) };
        self.broker.get_or_try_init(|| self.prepare_late(later)).await.map(drop)
    }

    fn prepare_late<'a>(&'a self, later: &'a Later) -> BoxFuture<'a, Result<Broker>> {
        Box::pin(async move {
            let (hub, name) =
                (later.hub.upgrade().ok_or_else(crate::tasks::stopping)?, &self.agent);
            let loader = Loader::without_gpus(&hub, &later.config, true)?;
            let supplied = supply(name, later.config.agent(name)?, &loader).await;
            let (broker, pool, _) = supplied.map_err(|refusal| {
                deferring::forget(&hub);
                Refusal::internal(format!("agent `{name}` does not start: {refusal}"))
            })?;
            *self.pool.locked() = Some(pool.into());
            Ok(broker)
        })
    }

    /// Ends the warm sandboxes and gives no more, however long a request holds an older site.
    pub(crate) fn shut(&self) {
        self.pool.locked().take();
        self.unloaded.cancel();
    }

    fn pool(&self) -> Result<Arc<Supply>> {
        let pool = self.pool.locked().clone();
        pool.ok_or_else(crate::submissions::stopped)
    }

    /// How many sandboxes are warm, and how many should be.
    pub(crate) fn stock(&self) -> (usize, usize) {
        self.pool().map(|supply| supply.stock()).unwrap_or_default()
    }

    /// A fresh sandbox for one use, and the gateway that is to be its only way out.
    pub(crate) async fn take(
        &self,
        partner: Option<&str>,
        observer: Observer,
    ) -> Result<(Sandbox, Arc<Gateway>)> {
        let sandbox = self.fresh(partner).await?;
        let gateway = self.gateway(&sandbox.facts().id, observer, Occupants::default());
        Ok((sandbox, gateway))
    }

    /// The same for a task. If its partner floods the hub, the warm sandboxes are left to others.
    pub(crate) async fn take_for(
        &self,
        mandate: &Mandate,
        observer: Observer,
    ) -> Result<(Sandbox, Arc<Gateway>)> {
        let (floods, partner) = (&self.governor.floods, mandate.partner());
        if self.tier == Tier::Process && floods.has(partner) {
            self.prepared().await?;
            if let Supply::Here(pool) = &*self.pool()? {
                let asked = std::time::Instant::now();
                let launched = Box::pin(floods.pace(partner, pool.launch())).await;
                let sandbox = launched.map_err(Refusal::internal)?;
                metrics::sandbox_launched(&self.tier.to_string(), false, asked.elapsed());
                let gateway = self.gateway(&sandbox.facts().id, observer, Occupants::default());
                return Ok((sandbox, gateway));
            }
        }
        self.take(mandate.pass.caller().partner.as_deref(), observer).await
    }

    pub(super) async fn fresh(&self, partner: Option<&str>) -> Result<Sandbox> {
        Ok(Box::pin(self.launch(partner, None, Refusal::internal)).await?.0)
    }

    /// Has idle sandboxes give up their GPUs while a launch waits for some. Why none can be had, or
    /// why a VM did not attest, may name the host's devices and so goes only to the operator.
    async fn launch(
        &self,
        partner: Option<&str>,
        saved: Option<&Saved>,
        otherwise: fn(Error) -> Refusal,
    ) -> Result<(Sandbox, Option<Restored>)> {
        self.prepared().await?;
        let (supply, asked) = (self.pool()?, std::time::Instant::now());
        let _turn = match (&*supply, self.tier, saved) {
            (Supply::Here(_), Tier::Process, None) => {
                Some(self.launches.take(partner.unwrap_or_default()).await)
            }
            _ => None,
        };
        let make_way = async {
            loop {
                tokio::time::sleep(GPU_PATIENCE).await;
                if supply.waits_for_gpus() {
                    self.residents.evict_from_a_gpu();
                }
            }
        };
        let error = tokio::select! {
            biased;
            launched = supply.launch(partner, saved) => match launched? {
                Ok(sandbox) => {
                    let tier = self.tier.to_string();
                    metrics::sandbox_launched(&tier, saved.is_some(), asked.elapsed());
                    return Ok(sandbox);
                }
                Err(error) => error,
            },
            never = make_way => never,
        };
        let (kind, message) = match &error {
            Error::Unattested(_) => {
                (Kind::Failed, "its confidential VM did not prove what it runs")
            }
            Error::Gpus(_) => (Kind::Busy, "no GPU could be had for it; try again later"),
            _ if matches!(*supply, Supply::Workers(_)) => {
                (Kind::Failed, "its worker could not start a sandbox")
            }
            _ => return Err(otherwise(error)),
        };
        tracing::error!(agent = self.agent, "{error}");
        Err(kind.refuse(error.code(), message))
    }

    pub(super) fn saves_memory(&self) -> bool {
        self.saves_memory
    }

    /// A sandbox with as much of a save as still fits the agent.
    pub(super) async fn restore(
        &self,
        saved: &Saved,
        partner: Option<&str>,
    ) -> Result<(Sandbox, Restored)> {
        let (sandbox, restored) = self.launch(partner, Some(saved), Refusal::from).await?;
        Ok((sandbox, restored.unwrap_or(Restored::Workspace)))
    }

    pub(super) fn gateway(
        &self,
        sandbox: &str,
        observer: Observer,
        occupants: Occupants,
    ) -> Arc<Gateway> {
        let observer = match (observer, &self.submitted) {
            (Observer::Console, Some(origin)) => {
                let (store, owner) = (self.secrets.store.clone(), origin.signer.clone());
                Observer::Tapped(Arc::new(Tap { store, owner, occupants: occupants.clone() }))
            }
            (observer, _) => observer,
        };
        Gateway::new(self, sandbox, observer, occupants)
    }
}

/// An agent's broker, a supply from which one sandbox has started, and whether that is simulated.
async fn supply(
    name: &str,
    config: &AgentConfig,
    loader: &Loader<'_>,
) -> Result<(Broker, Supply, bool)> {
    let keys = super::keys::of(name, &loader.hub.secrets).await?;
    let egress = config.egress.iter().map(|entry| entry.rule.clone()).collect();
    let (secrets, client) = (config.secrets.clone(), loader.config.client_for(config)?);
    let broker = Broker::with_keys(name, egress, secrets, client, &keys);
    let broker = broker.map_err(|error| Kind::Usage.refuse("invalid_config", error))?;

    let spec = super::spec::of(config, &broker, loader).await?;
    // A server takes far more memory than a command that has not started.
    let usual_pool = match (config.gpus, config.is_command()) {
        (Some(_), _) => 0,
        (None, true) => 2,
        (None, false) => 1,
    };
    let simulated = spec.confidential.as_ref().is_some_and(|tier| tier.simulated);
    let size = if loader.serving { config.pool.unwrap_or(usual_pool) } else { 0 };
    Ok((broker, Supply::new(loader.hub, spec, size.into()).await?, simulated))
}

impl Drop for Sandboxes {
    fn drop(&mut self) {
        self.unloaded.cancel();
    }
}

/// The entry that binds a task to a sandbox that is used once.
pub(crate) fn bound_to(facts: &Facts) -> Event<'_> {
    bound_to_resident(&facts.id, facts, None, false)
}

/// The same for a sandbox whose name outlasts the machine that runs it.
pub(crate) fn bound_to_resident<'a>(
    sandbox: &'a str,
    facts: &'a Facts,
    restored: Option<Restored>,
    forgotten: bool,
) -> Event<'a> {
    Event::Sandbox {
        sandbox,
        tier: facts.tier.to_string(),
        worker: facts.worker.as_deref(),
        hypervisor: facts.hypervisor.as_deref(),
        no_boundary: facts.no_boundary,
        code: &facts.code_digest,
        root: &facts.root,
        limits: facts.enforcement.to_string(),
        appraisal: GuestRecord::entry_of(facts),
        gpus: &facts.gpus,
        restored,
        forgotten,
    }
}

//! Takes up a changed configuration. Running tasks keep the agents that they started with, and a
//! configuration that does not load leaves the old one in place.

use std::sync::{Arc, MutexGuard};
use std::time::Duration;

use lazaret_provenance::Hash;
use tokio::signal::unix::Signal;
use tokio::sync::{Mutex, watch};
use tokio_rustls::TlsAcceptor;

use super::{tee, tls};
use crate::agents::Site;
use crate::config::Config;
use crate::hub::Hub;
use crate::locked::Locked;
use crate::log::Event;
use crate::refusal::{Kind, Result};
use crate::store::Keeping;
use crate::submissions::Loaded;

/// An edit counts once the file has read the same twice this far apart, so that one which is
/// half saved does not.
const LOOK: Duration = Duration::from_millis(500);

#[derive(Debug)]
pub(crate) struct Reloader {
    hub: Arc<Hub>,
    pub(super) site: watch::Sender<Arc<Site>>,
    pub(super) tls: watch::Sender<Acceptors>,
    turn: Mutex<()>,
    /// Apart from the turn, so that no slow reload can hold up the end of a submitted agent.
    parts: std::sync::Mutex<Parts>,
}

/// What the site is made of.
#[derive(Debug)]
struct Parts {
    written: Site,
    submitted: Vec<Loaded>,
}

pub(super) struct Acceptors {
    pub(super) partners: Option<TlsAcceptor>,
    operators: Option<TlsAcceptor>,
}

impl std::fmt::Debug for Acceptors {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Acceptors")
    }
}

impl Reloader {
    pub(super) async fn start(
        hub: Arc<Hub>,
        config: Config,
        bound: std::net::SocketAddr,
    ) -> Result<Arc<Self>> {
        let (tls, site) = load(&hub, config, bound, None).await?;
        hub.admission.enforce(&site);
        Ok(Arc::new(Self {
            hub,
            site: watch::Sender::new(site.clone().into()),
            parts: Parts { written: site, submitted: Vec::new() }.into(),
            tls: watch::Sender::new(tls),
            turn: Mutex::new(()),
        }))
    }

    pub(crate) fn site(&self) -> Arc<Site> {
        self.site.borrow().clone()
    }

    pub(crate) fn operators_tls(&self) -> Option<TlsAcceptor> {
        self.tls.borrow().operators.clone()
    }

    /// The configuration in force, less the submitted agents.
    pub(crate) fn written(&self) -> Arc<Config> {
        self.parts().written.config.clone()
    }

    pub(super) fn serve_submitted(&self, submitted: Vec<Loaded>) {
        self.publish(|parts| parts.submitted = submitted);
    }

    fn parts(&self) -> MutexGuard<'_, Parts> {
        self.parts.locked()
    }

    fn publish(&self, change: impl FnOnce(&mut Parts)) -> Arc<Site> {
        let mut parts = self.parts();
        change(&mut parts);
        let site = Arc::new(parts.written.with_submitted(&parts.submitted));
        self.hub.admission.enforce(&site);
        self.site.send_replace(site.clone());
        site
    }

    /// Reads the configuration again, with the agents' files and the certificates that it names.
    pub(crate) async fn reload(&self) -> Result<Arc<Site>> {
        let _turn = self.turn.lock().await;
        let (before, config) = (self.site(), Config::load(&self.hub.config_path)?);
        let old = &before.config;
        let scraped_at = |config: &Config| config.metrics.as_ref().map(|it| it.listen);
        let fixed: [(&[&str], bool); 10] = [
            (&["operators"], config.operators.fixed() == old.operators.fixed()),
            (&["metrics"], scraped_at(&config) == scraped_at(old)),
            (&["database"], config.database == old.database),
            (&["objects"], config.objects == old.objects),
            (&["cluster"], config.cluster == old.cluster),
            (&["listen"], config.listen == old.listen || config.listen == before.bound),
            (&["tls"], config.tls.is_some() == old.tls.is_some()),
            (&["limits", "tasks"], config.limits.tasks == old.limits.tasks),
            (&["limits", "connections"], config.limits.connections == old.limits.connections),
            (&["limits", "buffers"], config.limits.buffers == old.limits.buffers),
        ];
        if let Some((key, _)) = fixed.iter().find(|(_, same)| !same) {
            return Err(config
                .source
                .mistake(key, format!("a change of `{}` needs a restart", key.join("."))));
        }
        self.hub.submissions.check_grants(old, &config)?;
        self.hub.governor.vet_configuration(old, &config).await?;
        let (tls, site) = match load(&self.hub, config, before.bound, Some(&before)).await {
            Ok(loaded) => loaded,
            Err(refusal) => {
                if let Err(lost) = crate::agents::take_gpus(&self.hub, old) {
                    tracing::error!("the GPUs cannot go back to how they were: {lost}");
                }
                return Err(refusal);
            }
        };
        self.tls.send_replace(tls);
        let site = self.publish(|parts| parts.written = site);
        tracing::info!("the configuration was reloaded");
        Ok(site)
    }

    /// The site, brought up to date if the file, a policy or a manifest has changed since.
    pub(crate) async fn current(&self) -> Result<Arc<Site>> {
        let site = self.site();
        match site.config.edition_on_disk() == site.config.edition() {
            true => Ok(site),
            false => self.reload().await,
        }
    }

    /// Reloads on each edit of those files and on each SIGHUP, for as long as it is polled.
    pub(super) async fn watch(self: Arc<Self>, mut hangups: Signal) {
        let mut tried = self.site().config.edition();
        let mut seen = tried;
        loop {
            let outcome = match tokio::time::timeout(LOOK, hangups.recv()).await {
                Ok(_) => self.reload().await,
                Err(_) => {
                    let now = self.site().config.edition_on_disk();
                    let earlier = std::mem::replace(&mut seen, now);
                    if seen != earlier || seen == tried {
                        continue;
                    }
                    tried = seen;
                    self.current().await
                }
            };
            if let Err(refusal) = outcome {
                tracing::error!(
                    "the old configuration stays: {}",
                    crate::text::harmless(&refusal.message)
                );
            }
        }
    }
}

/// The partners' listener's, and the operators'.
fn identities(config: &Config) -> Result<(Option<tls::Identity>, Option<tls::Identity>)> {
    let read = |tls: &Option<_>, table: &[&str]| {
        tls.as_ref().map(|tls| tls::Identity::read(config, table, tls)).transpose()
    };
    Ok((read(&config.tls, &["tls"])?, read(&config.operators.tls, &["operators", "tls"])?))
}

/// As much of loading as needs no state folder, sandbox or network.
pub(crate) fn check(config: Config) -> Result<Arc<Config>> {
    identities(&config)?;
    for (name, agent) in &config.agents {
        let named = [("files", agent.files.as_slice()), ("mounts", &agent.mounts)];
        for (key, path) in named.iter().flat_map(|(key, all)| all.iter().map(move |it| (key, it))) {
            let path = config.resolve(path);
            let missing = |error| format!("{}: {error}", path.display());
            path.metadata()
                .map_err(|it| config.source.mistake(&["agents", name, key], missing(it)))?;
        }
    }
    let listen = config.listen;
    Site::empty(config.into(), listen, None).map(|site| site.config)
}

async fn load(
    hub: &Arc<Hub>,
    config: Config,
    bound: std::net::SocketAddr,
    before: Option<&Site>,
) -> Result<(Acceptors, Site)> {
    hub.submissions.check_names(&config)?;
    hub.secrets.vault.ready()?;
    let sources = hub.secrets.prepare(&config)?;
    let (identity, operators) = identities(&config)?;
    let operators = operators.map(|identity| identity.acceptor(Vec::new())).transpose()?;
    let prover = tee::prover(&config, identity.as_ref()).await?;
    let mut site = Site::load(hub, config, bound, before).await?;
    site.prover = prover.map(Arc::new);
    let acceptor = |identity: tls::Identity| identity.acceptor(site.providers.client_authorities());
    let tls = Acceptors { partners: identity.map(acceptor).transpose()?, operators };
    let digest = Hash::of(&[site.config.source.text().as_bytes()]);
    let kept =
        hub.store.keep(Keeping::default().with("policy", [site.config.policy_text()])).await?;
    hub.store
        .log(Event::ConfigLoaded { digest, edition: site.config.edition(), kept }.entry()?)
        .await?;
    hub.secrets.adopt(sources);
    Ok((tls, site))
}

pub(crate) fn not_serving() -> crate::refusal::Refusal {
    Kind::Failed.refuse("not_serving", "no hub is serving this configuration; run `lazaret serve`")
}

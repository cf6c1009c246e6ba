//! Makes an agent of its table, and proves that it starts.

use std::sync::Arc;
use std::time::Duration;

use lazaret_runtime::Event;
use url::Url;

use super::deferring::Later;
use super::remote::Remote;
use super::{Agent, Backend, Observer, Sandboxes, Switchboard};
use crate::config::{AgentConfig, Config};
use crate::dids::Subject;
use crate::governance::{Rulebook, Turns};
use crate::hub::Hub;
use crate::peer::{Attested, Connections, Demand, Link, PeerHub, Profile, Sealing, Whereabouts};
use crate::refusal::{Kind, Refusal, Result};
use crate::text::keep_last_words;

const DEFAULT_CONCURRENCY: u16 = 32;
/// The least time that a server has to start when it is loaded, while others start beside it.
const STARTUP: Duration = Duration::from_secs(60);

/// Loads the agents of one configuration.
pub(crate) struct Loader<'a> {
    pub(super) hub: &'a Hub,
    pub(super) config: &'a Config,
    pub(super) client: lazaret_net::Client,
    /// Whether the agents are for partners, so that sandboxes are kept ready.
    pub(super) serving: bool,
    pub(super) rulebook: Rulebook,
    pub(crate) switchboard: Switchboard,
}

impl<'a> Loader<'a> {
    pub(crate) fn new(hub: &'a Hub, config: &'a Config, serving: bool) -> Result<Self> {
        // One run must not change the devices under agents that are being served.
        if serving || hub.gpus.capacity() == 0 {
            take_gpus(hub, config)?;
        }
        Self::without_gpus(hub, config, serving)
    }

    /// For a configuration that a reload may have overtaken, and which must not set the GPUs.
    pub(super) fn without_gpus(hub: &'a Hub, config: &'a Config, serving: bool) -> Result<Self> {
        let rulebook = Rulebook::InForce(hub.admission.changes());
        let (client, switchboard) = (config.written_client()?, hub.switchboard.clone());
        Ok(Self { hub, config, client, serving, rulebook, switchboard })
    }

    /// Its agents are held to this configuration and call one another, whatever is being served.
    pub(crate) fn for_one_run(hub: &'a Hub, config: &'a Arc<Config>) -> Result<Self> {
        let switchboard = Switchboard::new(hub.admission.clone());
        Ok(Self {
            rulebook: Rulebook::Fixed(config.clone()),
            switchboard,
            ..Self::new(hub, config, false)?
        })
    }

    /// Prepares an agent, and proves that its sandbox starts.
    pub(crate) async fn load(&self, name: &str) -> Result<Arc<Agent>> {
        self.load_or_defer(name, None).await
    }

    pub(super) async fn load_or_defer(
        &self,
        name: &str,
        later: Option<Later>,
    ) -> Result<Arc<Agent>> {
        let config = self.config.agent(name)?.clone();
        let backend =
            self.backend(name, &config, later).await.map_err(|refusal| match refusal.kind {
                Kind::Usage => {
                    let mistake = self
                        .config
                        .source
                        .mistake(&["agents", name], format!("agent `{name}`: {refusal}"));
                    Refusal { code: refusal.code, ..mistake }
                }
                _ => refusal,
            })?;
        let turns = Turns::new(config.concurrency.map_or(DEFAULT_CONCURRENCY, u16::from).into());
        let rulebook = self.rulebook.clone();
        Ok(Arc::new(Agent { name: name.into(), config, backend, turns, rulebook }))
    }

    /// Who the hub is to an ANP agent.
    fn speaker(&self) -> Result<Box<Subject>> {
        Subject::hub(self.config, &self.hub.keys).map(Box::new).ok_or_else(|| {
            let message = "ANP agents know the hub by its did:wba, which needs a `public_url` that \
                           is https:// and has a host name";
            Kind::Usage.refuse("no_web_did", message)
        })
    }

    pub(super) fn sealing(
        &self,
        name: &str,
        config: &AgentConfig,
        url: &Url,
    ) -> Result<Option<Sealing>> {
        let Some(policy) = &config.must_attest else { return Ok(None) };
        let demand = Demand {
            agent: name.into(),
            url: url.clone(),
            policy: self.config.policy(policy)?.clone(),
            policy_text: self.config.attestation_text(policy),
            signer: config.signer.clone(),
            client: self.client.clone(),
            keys: self.hub.keys.clone(),
            store: self.hub.store.clone(),
            appraiser: self.hub.appraiser.clone(),
        };
        let agent = Arc::new(Attested::new(demand, self.config.attestation_lifetime.0));
        Ok(Some(Sealing { agent, allow_simulated: true }))
    }

    async fn backend(
        &self,
        name: &str,
        config: &AgentConfig,
        later: Option<Later>,
    ) -> Result<Backend> {
        if let Some(url) = &config.url {
            let mut written = [url].into_iter().chain(&config.endpoint);
            written
                .try_for_each(|url| self.client.check(url))
                .map_err(|error| Kind::Usage.refuse(error.code(), error))?;
            let (client, credential) =
                (self.client.clone(), config.credential.clone().map(Box::new));
            let speaker = config.is_anp().then(|| self.speaker()).transpose()?;
            let secrets = self.hub.secrets.clone();
            let sealing = self.sealing(name, config, url)?;
            let hub = PeerHub::load(config, self.config, &self.hub.keys)?;
            let link = Link::Remote { client, credential, secrets, speaker, sealing, hub };
            return Ok(Backend::Remote(Box::new(Remote::new(link, url.clone()))));
        }
        if later.is_some() {
            return Ok(Backend::Command(Sandboxes::new(name, config, self, later).await?.into()));
        }
        let sandboxes = Box::pin(Sandboxes::prepare(name, config, self)).await?;
        if config.is_command() {
            return Ok(Backend::Command(sandboxes));
        }
        if config.is_interpreter() {
            return Ok(Backend::Interpreter(sandboxes));
        }
        let deadline = config.limits.resolve().timeout.max(STARTUP);
        let profile = Box::pin(interview(&sandboxes, deadline)).await?;
        Ok(Backend::Server(sandboxes, Arc::new(profile)))
    }
}

/// Makes a configuration's GPUs and quotas the hub's.
pub(crate) fn take_gpus(hub: &Hub, config: &Config) -> Result<()> {
    let take = || hub.gpus.configure(&config.gpus.devices, config.gpus.rules());
    tokio::task::block_in_place(take).map_err(|error| Refusal {
        code: error.code().into(),
        ..config.source.mistake(&["gpus", "devices"], error)
    })
}

/// Reads a server's card in a sandbox that has no task, and so no egress.
async fn interview(sandboxes: &Sandboxes, deadline: Duration) -> Result<Profile> {
    let (sandbox, gateway) = sandboxes.take(None, Observer::Console).await?;
    let server = Arc::new(sandbox.serve(gateway.egress())?);
    let link = Link::Sandbox(Connections::to(server.clone()));
    let mut printed = Vec::new();
    let listen = async {
        while let Some(Event::Stdout(bytes) | Event::Stderr(bytes)) = server.output().await {
            keep_last_words(&mut printed, &bytes);
        }
        server.ended().await.to_string()
    };
    let ask = async {
        // Wait apart from the fetch, so that a server which never listens is told so.
        while server.connect().await.is_err() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        Profile::fetch(&link, Whereabouts::Sandbox, deadline)
            .await
            .map_err(|refusal| refusal.message)
    };
    let cause = tokio::select! {
        biased;
        ended = listen => ended,
        asked = tokio::time::timeout(deadline, ask) => match asked {
            Ok(Ok(profile)) => return Ok(profile),
            Ok(Err(cause)) => cause,
            Err(_) => format!("it gave no card on 127.0.0.1:$PORT within {deadline:?}"),
        },
    };
    let message =
        format!("its A2A server did not start: {cause}\n{}", String::from_utf8_lossy(&printed));
    Err(Kind::Usage.refuse("agent_did_not_start", message.trim_end()))
}

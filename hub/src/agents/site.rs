//! What partners can reach under one version of the configuration: the hub's public address, and
//! its agents.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::SystemTime;

use futures_util::{StreamExt, TryStreamExt, stream};
use lazaret_image::{Digest, Image};
use lazaret_runtime::Tier;
use url::Url;

use super::deferring::Deferral;
use super::{Agent, Loader, spec};
use crate::config::{AgentConfig, Config, VerifierConfig};
use crate::hub::Hub;
use crate::providers::{KeySet, Providers, Written};
use crate::refusal::{Kind, Refusal, Result};
use crate::resolver::{Fetcher, Resolver};
use crate::text;

const LOADED_AT_ONCE: usize = 4;

#[derive(Debug, Clone)]
pub(crate) struct Site {
    pub(crate) config: Arc<Config>,
    pub(crate) loaded: SystemTime,
    /// The listener's real address.
    pub(crate) bound: SocketAddr,
    /// The public URL, with no slash at its end.
    pub(crate) url: String,
    /// `localhost` in place of a loopback address, which people type interchangeably.
    alias: Option<String>,
    /// The guarded client for URLs that callers give.
    pub(crate) untrusted: lazaret_net::Client,
    /// And for those that the operator wrote.
    pub(crate) written: lazaret_net::Client,
    pub(crate) resolver: Resolver,
    pub(crate) providers: Arc<Providers>,
    /// The keys of each of the configuration's verifiers.
    pub(crate) verifier_keys: Arc<BTreeMap<String, KeySet>>,
    /// Set if the hub runs in a TEE.
    pub(crate) prover: Option<Arc<crate::mutual::HubProver>>,
    /// Each with the fingerprint of what it was loaded from.
    agents: BTreeMap<String, (Arc<Agent>, u64)>,
}

impl Site {
    /// Loads every agent, except those that `before` has unchanged: they keep their sandboxes.
    pub(crate) async fn load(
        hub: &Arc<Hub>,
        config: Config,
        bound: SocketAddr,
        before: Option<&Self>,
    ) -> Result<Self> {
        let site = Self::empty(Arc::new(config), bound, before)?;
        let config = &site.config;
        let loader = Loader::new(hub, config, true)?;
        let deferral = before.is_none().then(|| Deferral::new(hub, config));
        let around = surroundings(config);
        let loading = config.agents.keys().map(async |name| {
            let (fingerprint, _images) = examine(&loader, around, name).await?;
            let agent = match before.and_then(|site| site.agents.get(name)) {
                Some((agent, old)) if *old == fingerprint => agent.clone(),
                _ => {
                    let table = config.agent(name)?;
                    let later = deferral.as_ref().and_then(|it| it.of(table, fingerprint));
                    // Boxed, or the room for it would be set aside for every agent at once.
                    Box::pin(loader.load_or_defer(name, later)).await?
                }
            };
            Ok((name.clone(), (agent, fingerprint)))
        });
        let loading: Vec<_> = loading.collect();
        let agents: Result<_> = stream::iter(loading).buffered(LOADED_AT_ONCE).try_collect().await;
        let site = Self { agents: agents?, ..site.clone() };
        if let Some(deferral) = deferral {
            deferral.remember(site.agents.values().map(|(_, fingerprint)| *fingerprint).collect());
        }
        Ok(site)
    }

    /// One agent and those that it calls, for the operator's one task.
    pub(crate) async fn for_one_run(
        loader: &Loader<'_>,
        config: Arc<Config>,
        name: &str,
    ) -> Result<Self> {
        let mut site = Self::empty(config.clone(), config.listen, None)?;
        let callees = config.agent(name)?.callees().map(|rule| rule.agent.as_str());
        let names: Vec<_> =
            callees.filter(|it| config.agents.contains_key(*it)).chain([name]).collect();
        for name in names {
            site.agents.insert(name.into(), (loader.load(name).await?, 0));
        }
        Ok(site)
    }

    pub(crate) fn empty(
        config: Arc<Config>,
        bound: SocketAddr,
        before: Option<&Self>,
    ) -> Result<Self> {
        let url = config.url(bound)?;
        let alias = config.url(format!("localhost:{}", bound.port())).ok();
        let alias = alias.filter(|_| config.public_url.is_none() && bound.ip().is_loopback());
        let untrusted = config.outbound_client(&config.allow_private_untrusted)?;
        let fetcher = Fetcher { client: untrusted.clone(), setting: "allow_private_untrusted" };
        let written = Fetcher {
            client: config.outbound_client(&config.allow_private)?,
            setting: "allow_private",
        };
        let providers = Arc::new(Providers::load(&config, &url, &written, &fetcher)?);
        let keys_of = |(name, verifier): (&String, &VerifierConfig)| {
            let (setting, keys) = (&["verifiers", name, "keys"], Some(verifier.keys.as_str()));
            let place = Written {
                setting,
                keys,
                issuer: &verifier.issuer,
                read: lazaret_identity::JwkSet::read,
            };
            Ok((name.clone(), KeySet::load(&config, &place, [&written, &fetcher])?))
        };
        let verifier_keys = config.verifiers.iter().map(keys_of).collect::<Result<_>>()?;
        let (did_cache, status_cache) = (config.did_cache.0, config.status_cache.0);
        let resolver =
            Resolver::new(fetcher, did_cache, status_cache, before.map(|site| &site.resolver));
        Ok(Self {
            agents: BTreeMap::new(),
            config,
            loaded: SystemTime::now(),
            bound,
            url,
            alias,
            untrusted,
            written: written.client,
            resolver,
            providers,
            verifier_keys: Arc::new(verifier_keys),
            prover: None,
        })
    }

    /// The fingerprint of the submitted agent that a configuration was made around.
    pub(crate) async fn fingerprint_of(hub: &Hub, config: &Config, name: &str) -> Result<u64> {
        Ok(examine(&Loader::new(hub, config, false)?, surroundings(config), name).await?.0)
    }

    /// Loads that agent.
    pub(crate) async fn load_submitted(
        hub: &Hub,
        config: &Config,
        name: &str,
    ) -> Result<Arc<Agent>> {
        let mut loader = Loader::without_gpus(hub, config, true)?;
        let agent = config.agent(name)?;
        // The MCP servers of a sandboxed one are the operator's, and keep the operator's client.
        if agent.url.is_some() {
            loader.client = config.client_for(agent)?;
        }
        loader.load(name).await
    }

    /// This site with submitted agents too. None takes the place of one that the file names.
    pub(crate) fn with_submitted(&self, submitted: &[(Arc<Agent>, u64)]) -> Self {
        let mut site = Self { loaded: SystemTime::now(), ..self.clone() };
        for loaded @ (agent, _) in submitted {
            if self.config.written_as(&agent.name).is_none() {
                let config = Arc::make_mut(&mut site.config);
                config.agents.insert(agent.name.clone(), agent.config.clone());
                site.agents.insert(agent.name.clone(), loaded.clone());
            }
        }
        site
    }

    pub(crate) fn agents(&self) -> impl Iterator<Item = &Arc<Agent>> {
        self.agents.values().map(|(agent, _)| agent)
    }

    pub(crate) fn agent(&self, name: &str) -> Result<&Arc<Agent>> {
        self.agents.get(name).map(|(agent, _)| agent).ok_or_else(|| {
            Kind::NotFound
                .refuse("unknown_agent", format!("there is no agent {}", text::quote(name)))
        })
    }

    /// The hub's `did:web`, where its public URL can have one.
    pub(crate) fn web_did(&self) -> Option<lazaret_identity::Did> {
        lazaret_identity::Did::web(self.url.strip_prefix("https://")?).ok()
    }

    /// The slash at the end keeps the JS SDK from dropping the last segment.
    pub(crate) fn agent_url(&self, name: &str) -> String {
        format!("{}/agents/{name}/", self.url)
    }

    /// The `host:port` for gRPC. A proxy may not carry it, so there the operator must say.
    pub(super) fn grpc_address(&self) -> Option<String> {
        let url = Url::parse(&self.url)
            .ok()
            .filter(|_| !self.config.behind_proxy && self.prefix().is_empty());
        let own = || {
            Some(format!(
                "{}:{}",
                url.as_ref()?.host_str()?,
                url.as_ref()?.port_or_known_default()?
            ))
        };
        self.config.grpc_address.clone().or_else(own)
    }

    /// The URL that a signature must cover. The request's `Host` only chooses among the hub's own
    /// addresses, so a request signed for another server never verifies here.
    pub(crate) fn target(&self, host: Option<&str>, path_and_query: &str) -> String {
        let named = |url: &&String| url.split_once("://").map(|(_, authority)| authority) == host;
        format!("{}{path_and_query}", self.alias.as_ref().filter(named).unwrap_or(&self.url))
    }

    /// The path of the public URL, which a proxy in front may or may not strip.
    pub(crate) fn prefix(&self) -> &str {
        self.config.public_url.as_ref().map_or("", |url| url.path().trim_end_matches('/'))
    }
}

/// The fingerprint of an agent with its interpreters and MCP servers, and their images, to be held
/// until the agent holds them too.
async fn examine(
    loader: &Loader<'_>,
    surroundings: u64,
    name: &str,
) -> Result<(u64, Vec<Option<Image>>)> {
    let (config, agent) = (loader.config, loader.config.agent(name)?);
    let mut tables: Vec<_> = [agent].into_iter().chain(config.interpreters_of(agent)).collect();
    for user in tables.clone() {
        tables.extend(config.servers_of(user).map(|(_, server)| &server.table));
    }
    let (mut images, mut hasher) = (Vec::new(), DefaultHasher::new());
    surroundings.hash(&mut hasher);
    for table in tables {
        let image = spec::base_image(table, loader).await.map_err(|refusal| {
            let [section, name] = table.table_keys();
            let message = config.source.mistake(&[section, name, "image"], &refusal).message;
            Refusal { message, ..refusal }
        })?;
        let digest = image.as_ref().map(Image::digest);
        tokio::task::block_in_place(|| fingerprint(config, table, digest)).hash(&mut hasher);
        images.push(image);
    }
    Ok((hasher.finish(), images))
}

/// The part of a fingerprint that all agents share.
fn surroundings(config: &Config) -> u64 {
    let mut hasher = DefaultHasher::new();
    let Config { allow_private, tls, proxy, .. } = config;
    (format!("{allow_private:?} {tls:?} {proxy:?}"), config.hidden()).hash(&mut hasher);
    hasher.finish()
}

/// Changes whenever something else that an agent or an MCP server was loaded from does.
fn fingerprint(config: &Config, agent: &AgentConfig, image: Option<Digest>) -> u64 {
    let mut hasher = DefaultHasher::new();
    let written = config.source.table(&agent.table_keys());
    format!("{written:?}").hash(&mut hasher);
    if let Some(origin) = &agent.submitted {
        let reach = format!("{} {:?}", origin.reaches_private, config.allow_private_untrusted);
        (origin.digest, reach).hash(&mut hasher);
    }
    // A profile or a manifest can change these while the table stays as it was written.
    format!("{:?} {:?} {:?}", agent.profile, agent.tier, agent.limits).hash(&mut hasher);
    format!("{:?} {:?}", agent.budget, agent.task_budget).hash(&mut hasher);
    let models: Vec<_> =
        agent.models.iter().map(|it| config.source.table(&["models", it])).collect();
    format!("{models:?}").hash(&mut hasher);
    let server = agent.mcp_name().and_then(|name| config.mcp.get(name));
    server.iter().flat_map(|it| it.pins.values()).for_each(|pin| pin.digest.hash(&mut hasher));
    agent.is_anp().then_some(&config.public_url).hash(&mut hasher);
    let policy = agent.must_attest.as_ref().and_then(|name| config.policy(name).ok());
    policy.map(|policy| (policy.digest(), config.attestation_lifetime.0)).hash(&mut hasher);
    image.hash(&mut hasher);
    let (tier, programs) = match agent.tier {
        Tier::Microvm => {
            let microvm = config.microvm();
            (format!("{microvm:?}"), vec![microvm.kernel, microvm.program, microvm.jailer])
        }
        Tier::Confidential => {
            let files = config.confidential().map(|tier| [tier.program, tier.firmware]);
            let files = files.into_iter().flatten().chain([Some(config.kernel())]);
            (format!("{:?}", config.source.table(&["confidential"])), files.collect())
        }
        Tier::Gvisor => (format!("{:?}", config.gvisor()), vec![config.gvisor().program]),
        _ => Default::default(),
    };
    tier.hash(&mut hasher);
    let gpus = agent.gpus.map(|_| config.source.table(&["gpus"]));
    format!("{gpus:?}").hash(&mut hasher);
    let files = agent.files.as_ref();
    let setup_files = agent.setup.as_ref().and_then(|setup| setup.files.as_ref());
    let credential = agent.peer.as_ref().map(|peer| &peer.credential);
    let roots = config.ca_files.iter().chain(files).chain(setup_files).chain(credential);
    for root in roots.chain(programs.iter().flatten()) {
        let copied = |entry: &walkdir::DirEntry| {
            ![".git", ".lazaret"].iter().any(|name| entry.file_name() == *name)
                && entry.path() != config.source.path()
        };
        let entries = walkdir::WalkDir::new(config.resolve(root)).sort_by_file_name().into_iter();
        for entry in entries.filter_entry(copied).flatten() {
            let file = entry.metadata().ok().filter(|file| !file.is_dir());
            (entry.path(), file.map(|file| (file.len(), file.ctime(), file.ctime_nsec())))
                .hash(&mut hasher);
        }
    }
    hasher.finish()
}

//! `lazaret.toml`. It is strict: nothing unknown or doubtful is passed over.

mod actions;
mod agent;
mod budgets;
mod calls;
mod clients;
mod cluster;
mod confidential;
mod gpus;
mod hooks;
mod images;
mod labels;
mod limits;
mod manifest;
pub(crate) mod mcp;
mod models;
mod operators;
pub(crate) mod policy;
mod profiles;
mod provenance;
mod provider;
mod remote;
pub(crate) mod schema;
pub(crate) mod secrets;
mod source;
mod submitted;
mod tee;
mod tiers;
mod units;
mod verifying;

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZeroU32;
use std::path::{Component, Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

use lazaret_attestation::Policy;
use lazaret_net::PrivateDestination;
use schemars::JsonSchema;
use serde::Deserialize;
use url::{Host, Url};

pub(crate) use actions::{Egress, Undo};
pub(crate) use agent::{AgentConfig, SandboxPer};
pub(crate) use budgets::{Budget, Cap, Money, WhenSpent};
pub(crate) use calls::{Callee, PeerConfig};
pub(crate) use cluster::{ClusterConfig, ObjectsConfig, Storage, WorkerConfig, host_name};
pub(crate) use confidential::PlatformRules;
pub(crate) use hooks::{Hook, LONGEST_HOOK, Moment};
pub(crate) use images::{HeldImage, ImageSource, Setup, local_image};
pub(crate) use labels::{Label, Pattern};
pub(crate) use limits::Limits;
pub(crate) use models::{Api, Model, Prices};
pub(crate) use operators::{OidcConfig, TracesConfig};
pub(crate) use provenance::WitnessConfig;
pub(crate) use provider::ProviderConfig;
pub(crate) use remote::{RemoteCredential, Signer};
pub(crate) use source::Source;
pub(crate) use units::{Quota, Size, Span};
pub(crate) use verifying::{CollateralConfig, VerifierConfig};

use crate::refusal::{Kind, Refusal, Result};
use crate::text;

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct Config {
    /// The partners' address. Off loopback it needs `tls` or `behind_proxy`.
    pub(crate) listen: SocketAddr,
    /// The address that partners use, where it is not `listen`.
    pub(crate) public_url: Option<Url>,
    /// The certificate and key with which partners are served HTTPS.
    pub(crate) tls: Option<Tls>,
    /// The confidential VM that the hub itself runs in.
    pub(crate) tee: Option<tee::Tee>,
    /// A proxy in front ends TLS, so plain HTTP may be served off loopback.
    pub(crate) behind_proxy: bool,
    /// The `host:port` for gRPC, where it is not that of the public URL.
    pub(crate) grpc_address: Option<String>,
    /// The private addresses that rules and URLs in this file may reach.
    pub(crate) allow_private: Vec<PrivateDestination>,
    /// For URLs that come from a caller, and not from this file.
    pub(crate) allow_private_untrusted: Vec<PrivateDestination>,
    /// PEM files of further certificate authorities to trust in what the hub sends.
    pub(crate) ca_files: Vec<PathBuf>,
    /// A company proxy for all that the hub sends.
    pub(crate) proxy: Option<lazaret_net::Proxy>,
    /// How long a bearer token lasts; at most 24h.
    pub(crate) token_lifetime: Span,
    /// How long an EAR token or a remote agent's proof lasts; at most 24h.
    pub(crate) attestation_lifetime: Span,
    /// How long a DID's document or a provider's keys are believed.
    pub(crate) did_cache: Span,
    /// How long an issuer's status list is believed at most.
    pub(crate) status_cache: Span,
    /// Accept the `DIDWba` header of old ANP clients, which binds no method, path or body.
    pub(crate) anp_legacy_header: bool,
    /// Identity providers that vouch for callers: OIDC, SPIFFE or client certificates.
    pub(crate) providers: BTreeMap<String, ProviderConfig>,
    /// Bounds on the hub as a whole.
    pub(crate) limits: HubLimits,
    /// The agents, each served at /agents/NAME/.
    pub(crate) agents: BTreeMap<String, AgentConfig>,
    /// Attestation policies, by the names that agents and partners' terms use.
    attestation: BTreeMap<String, Policy>,
    /// Where the vendors' certificates and revocation lists come from.
    pub(crate) collateral: CollateralConfig,
    /// The policies under which partners can be appraised for other relying parties.
    pub(crate) appraise_for_others: Vec<String>,
    /// Other verifiers whose EAR tokens are believed.
    pub(crate) verifiers: BTreeMap<String, VerifierConfig>,
    /// The hypervisor and kernel of the `microvm` tier.
    microvm: tiers::MicrovmConfig,
    /// The program and platform of the `gvisor` tier.
    gvisor: tiers::GvisorConfig,
    /// The TEE and firmware of the `confidential` tier.
    confidential: Option<confidential::ConfidentialConfig>,
    /// The devices that are passed through to virtual machines.
    pub(crate) gpus: gpus::GpusConfig,
    /// The login for each registry of images, by its host.
    registries: BTreeMap<String, images::RegistryConfig>,
    /// Bounds on an image.
    images: images::ImageBounds,
    /// The files of Cedar policies.
    policies: policy::PolicyFiles,
    /// Risk profiles, which set an agent's tier and limits.
    profiles: BTreeMap<String, profiles::Profile>,
    /// The MCP servers whose tools agents may be given.
    pub(crate) mcp: BTreeMap<String, mcp::ServerConfig>,
    /// The secrets that come from elsewhere than the store.
    pub(crate) secrets: BTreeMap<String, secrets::SecretSource>,
    /// The Vault from which secrets are read.
    pub(crate) vault: Option<secrets::VaultConfig>,
    /// How long an approval waits, and who is told of it.
    pub(crate) approvals: hooks::Approvals,
    /// Your own checks, as programs or URLs.
    pub(crate) hooks: BTreeMap<String, Hook>,
    /// What partners may spend.
    pub(crate) budgets: budgets::Budgets,
    /// Kinds of data: where each comes from, and where it may go.
    pub(crate) labels: BTreeMap<String, Label>,
    /// The language models that agents may be given, with their prices.
    pub(crate) models: BTreeMap<String, Model>,
    /// Bounds on the agents that partners submit.
    pub(crate) submissions: submitted::SubmissionRules,
    /// The log's witnesses, and the logs that this hub witnesses.
    pub(crate) log: provenance::LogConfig,
    /// How long payloads and recordings are kept.
    pub(crate) retention: provenance::Retention,
    /// A PostgreSQL URL, which makes this hub a replica. Without it the store is SQLite.
    pub(crate) database: Option<cluster::Database>,
    /// An S3 bucket for large artifacts and archives.
    pub(crate) objects: Option<ObjectsConfig>,
    /// How replicas and workers find each other.
    pub(crate) cluster: ClusterConfig,
    /// For `lazaret worker`: the hubs that it runs sandboxes for.
    worker: WorkerConfig,
    /// The operators' listener, which serves the web console.
    pub(crate) operators: operators::OperatorsConfig,
    /// A listener for Prometheus.
    pub(crate) metrics: Option<operators::MetricsConfig>,
    /// The OTLP receiver to which traces are sent.
    pub(crate) traces: Option<TracesConfig>,
    #[serde(skip)]
    policy_text: OnceLock<crate::store::Blob>,
    #[serde(skip)]
    written_client: OnceLock<lazaret_net::Client>,
    #[serde(skip)]
    pub(crate) source: Source,
}

#[derive(Debug, Clone, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Tls {
    /// A PEM file with the certificate and its chain.
    pub(crate) certificate: PathBuf,
    /// A PEM file with its private key.
    pub(crate) key: PathBuf,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct HubLimits {
    /// The body of one request.
    pub(crate) request: Size,
    /// Tasks that have not ended, running or waiting.
    pub(crate) tasks: NonZeroU32,
    /// Open connections, and open requests and streams.
    pub(crate) connections: NonZeroU32,
    /// The memory for open requests. Replies that have not been sent may take as much again.
    pub(crate) buffers: Size,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            listen: (Ipv4Addr::LOCALHOST, 7420).into(),
            public_url: None,
            tls: None,
            tee: None,
            behind_proxy: false,
            allow_private: Vec::new(),
            grpc_address: None,
            allow_private_untrusted: Vec::new(),
            ca_files: Vec::new(),
            token_lifetime: Span(Duration::from_mins(15)),
            attestation_lifetime: Span(Duration::from_mins(10)),
            did_cache: Span(Duration::from_mins(5)),
            status_cache: Span(Duration::from_mins(5)),
            anp_legacy_header: false,
            providers: BTreeMap::new(),
            limits: HubLimits::default(),
            agents: BTreeMap::new(),
            attestation: BTreeMap::new(),
            collateral: CollateralConfig::default(),
            appraise_for_others: Vec::new(),
            verifiers: BTreeMap::new(),
            microvm: Default::default(),
            gvisor: Default::default(),
            confidential: None,
            gpus: Default::default(),
            registries: BTreeMap::new(),
            images: Default::default(),
            policies: Default::default(),
            profiles: BTreeMap::new(),
            mcp: BTreeMap::new(),
            secrets: BTreeMap::new(),
            vault: None,
            proxy: None,
            approvals: Default::default(),
            hooks: BTreeMap::new(),
            budgets: Default::default(),
            labels: BTreeMap::new(),
            models: BTreeMap::new(),
            submissions: Default::default(),
            log: Default::default(),
            retention: Default::default(),
            database: None,
            objects: None,
            cluster: Default::default(),
            worker: Default::default(),
            operators: Default::default(),
            metrics: None,
            traces: None,
            policy_text: OnceLock::new(),
            written_client: OnceLock::new(),
            source: Source::default(),
        }
    }
}

impl Default for HubLimits {
    fn default() -> Self {
        let count = |n| NonZeroU32::new(n).unwrap_or(NonZeroU32::MIN);
        let (request, buffers) = (Size(16 << 20), Size(512 << 20));
        Self { request, tasks: count(1024), connections: count(16_384), buffers }
    }
}

pub(crate) const LONGEST_TOKEN: Duration = Duration::from_hours(24);
const LARGEST_REQUEST: u64 = 128 << 20;
/// The first segments of the hub's own routes, which a path prefix would be confused with.
const ROUTES: &[&str] = &[
    "agents",
    "token",
    "challenge",
    "credential",
    "status",
    "verifier",
    "healthz",
    ".well-known",
    "anp",
    "acp",
    "mcp",
    "submissions",
    "log",
    "witness",
];

/// The absolute path of a configuration file that exists.
pub(crate) fn locate(path: &Path) -> Result<PathBuf> {
    if !path.is_file() {
        let path = path.display();
        let advice = "`lazaret init DIR` writes one, and `--config` names another";
        return Err(Kind::Usage.refuse("no_config", format!("there is no file {path}; {advice}")));
    }
    // The folder's links are resolved, and not the file's: state lies beside the name that was given.
    let folder =
        path.with_file_name(".").canonicalize().map_err(|error| Refusal::file(path, error))?;
    Ok(folder.join(path.file_name().unwrap_or_default()))
}

/// Whether a URL's host is this machine, where plain HTTP is safe.
pub(crate) fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Domain(name)) => name == "localhost",
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        None => false,
    }
}

/// Whether nothing would leave this machine in clear.
fn is_safe(url: &Url) -> bool {
    url.scheme() == "https" || (url.scheme() == "http" && is_loopback(url))
}

/// A file, or a safe URL.
fn is_source_of_keys(place: &str) -> bool {
    !place.contains("://") || Url::parse(place).is_ok_and(|url| is_safe(&url))
}

const PLAIN_URL: &str = "it must be http:// or https://, with only a host, a port and a path";

fn is_plain(url: &Url) -> bool {
    let extras = url.query().is_some() || url.fragment().is_some() || url.authority().contains('@');
    matches!(url.scheme(), "http" | "https") && !extras
}

impl Config {
    pub(crate) fn load(path: &Path) -> Result<Self> {
        let source = Source::read(&locate(path)?)?;
        let config: Self = source.parse()?;
        let mut config = Self { source, ..config };
        config.agents.iter_mut().for_each(|(name, agent)| agent.name.clone_from(name));
        config.check_expected()?;
        config.prepare_mcp()?;
        config.apply_profiles()?;
        config.settle_interpreters()?;
        config.load_policies()?;
        config.check_secret_sources()?;
        config.check_address()?;
        config.check_cluster()?;
        config.check_bounds()?;
        config.check_verifying()?;
        config.check_tiers()?;
        config.check_registries()?;
        config.agents.iter().try_for_each(|(name, agent)| agent.check(name, &config))?;
        config.check_manifests()?;
        config.check_confidential()?;
        config.check_gpus()?;
        config.providers.iter().try_for_each(|(name, provider)| provider.check(name, &config))?;
        config.check_tool_undos()?;
        config.check_budgets()?;
        config.check_labels()?;
        config.check_hooks()?;
        config.check_operators()?;
        config.check_calls()?;
        config.check_provenance()?;
        config.equip_with_models()?;
        Ok(config)
    }

    /// A path from the file: `~/` is the home folder, and a relative one starts beside the file.
    pub(crate) fn resolve(&self, path: &Path) -> PathBuf {
        let (mut resolved, rest) = match (path.strip_prefix("~"), std::env::home_dir()) {
            (Ok(rest), Some(home)) => (home, rest),
            _ => (self.source.path().with_file_name(""), path),
        };
        for part in rest.components() {
            match part {
                Component::CurDir => {}
                Component::ParentDir => drop(resolved.pop()),
                part => resolved.push(part),
            }
        }
        resolved
    }

    /// The files that no sandbox may see, beside the state folder.
    pub(crate) fn hidden(&self) -> Vec<PathBuf> {
        let key = self.tls.iter().chain(&self.operators.tls).map(|tls| self.resolve(&tls.key));
        // Replicas may share their keys through a link that leads out of the state folder.
        let keys = self.state_folder().join("keys");
        let shared = keys.is_symlink().then(|| keys.canonicalize().ok()).flatten();
        key.chain([self.source.path().into()]).chain(shared).chain(self.secret_files()).collect()
    }

    /// The public URL of a hub that listens at `bound`, with no slash at its end.
    pub(crate) fn url(&self, bound: impl std::fmt::Display) -> Result<String> {
        let scheme = if self.tls.is_some() { "https" } else { "http" };
        // Parsing drops a default port, as the caller's own URL library will.
        let url = self.public_url.clone().map_or_else(|| format!("{scheme}://{bound}").parse(), Ok);
        let url = url.map_err(|error| self.source.mistake(&["listen"], error))?;
        Ok(url.as_str().trim_end_matches('/').into())
    }

    pub(crate) fn agent(&self, name: &str) -> Result<&AgentConfig> {
        find(&self.agents, name, "unknown_agent", "agents")
    }

    pub(crate) fn policy(&self, name: &str) -> Result<&Policy> {
        find(&self.attestation, name, "unknown_policy", "attestation")
    }

    pub(crate) fn policies(&self) -> impl Iterator<Item = (&String, &Policy)> {
        self.attestation.iter()
    }

    fn check_address(&self) -> Result<()> {
        let mistake = |key, message: &str| Err(self.source.mistake(&[key], message));
        if !self.listen.ip().is_loopback() && self.tls.is_none() && !self.behind_proxy {
            return mistake(
                "listen",
                "plain HTTP is served only on loopback; add `tls = { certificate = \"…\", \
                 key = \"…\" }`, or `behind_proxy = true` if a proxy in front ends TLS",
            );
        }
        if !self.grpc_address.iter().all(|it| cluster::is_address(it)) {
            return mistake("grpc_address", "write it as host:port");
        }
        let Some(url) = &self.public_url else {
            if self.behind_proxy || self.listen.ip().is_unspecified() {
                return mistake(
                    "listen",
                    "add `public_url`: cards and signatures need that address",
                );
            }
            return Ok(());
        };
        if !is_safe(url) {
            return mistake("public_url", "it must start with https://, unless it is on loopback");
        }
        if !is_plain(url) {
            return mistake("public_url", PLAIN_URL);
        }
        match url.path_segments().and_then(|mut segments| segments.next()) {
            Some(first) if ROUTES.contains(&first) => {
                mistake("public_url", &format!("its path cannot start with /{first}"))
            }
            _ => Ok(()),
        }
    }

    fn check_bounds(&self) -> Result<()> {
        let lifetimes = [
            ("token_lifetime", self.token_lifetime),
            ("attestation_lifetime", self.attestation_lifetime),
            ("did_cache", self.did_cache),
            ("status_cache", self.status_cache),
        ];
        for (key, Span(lifetime)) in lifetimes {
            if !(Duration::from_secs(1)..=LONGEST_TOKEN).contains(&lifetime) {
                return Err(self.source.mistake(&[key], "it must be from 1s to 24h"));
            }
        }
        if self.limits.request.0 > LARGEST_REQUEST {
            return Err(self.source.mistake(&["limits", "request"], "it can be 128MiB at most"));
        }
        if self.limits.buffers.0 < 4 * self.limits.request.0.max(1 << 20) {
            let least = "it must be at least 4MiB, and four times limits.request";
            return Err(self.source.mistake(&["limits", "buffers"], least));
        }
        Ok(())
    }
}

fn find<'a, T>(
    tables: &'a BTreeMap<String, T>,
    name: &str,
    code: &'static str,
    section: &str,
) -> Result<&'a T> {
    tables.get(name).ok_or_else(|| {
        let nearest = text::nearest(name, tables.keys().map(String::as_str));
        let name = text::quote(name);
        Kind::Usage.refuse(code, format!("no table under [{section}] is named {name}; {nearest}"))
    })
}

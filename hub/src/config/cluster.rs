//! `database`, `[objects]`, `[cluster]` and `[worker]`: what takes a hub past one machine.

use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZeroU32;
use std::path::Path;
use std::time::Duration;

use lazaret_runtime::Tier;
use schemars::JsonSchema;
use serde::Deserialize;
use url::Url;

use super::{Config, PLAIN_URL, Source, Span, is_loopback, is_plain, locate};
use crate::refusal::Result;
use crate::store::Server;

/// Lets replicas with one configuration each have an address of their own.
const ADDRESS_VARIABLE: &str = "LAZARET_CLUSTER_ADDRESS";

/// A URL that may hold a password, and so is never shown.
#[derive(Clone, PartialEq, Eq, Deserialize, JsonSchema)]
pub(crate) struct Database(String);

#[derive(Debug, Clone, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ObjectsConfig {
    /// `s3://BUCKET/PREFIX`.
    pub(crate) url: Url,
    pub(crate) endpoint: Option<Url>,
    pub(crate) region: Option<String>,
    #[serde(default)]
    plain_http: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct ClusterConfig {
    /// For other replicas and for workers.
    listen: Option<SocketAddr>,
    /// The `host:port` at which those reach this replica.
    address: Option<String>,
    /// Sandboxes run on workers, and none here.
    pub(crate) workers: bool,
    /// How long a replica or a worker may be silent before it is given up.
    pub(crate) lease: Span,
    /// How long a replica that has stopped in good order keeps its saved sandboxes' tasks.
    pub(crate) absence: Span,
    /// How long a task may wait for a worker with room.
    pub(crate) wait: Span,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct WorkerConfig {
    /// One is enough: it names the others.
    pub(crate) hubs: Vec<String>,
    pub(crate) name: Option<String>,
    pub(crate) tiers: Vec<Tier>,
    /// How many may be in use at once.
    pub(crate) sandboxes: NonZeroU32,
    /// How long they may go on after it is told to stop.
    pub(crate) drain: Span,
}

/// What opening the state needs of the configuration.
#[derive(Debug, Default)]
pub(crate) struct Storage {
    pub(crate) database: Option<Server>,
    pub(crate) objects: Option<ObjectsConfig>,
    pub(crate) cluster: ClusterConfig,
}

impl std::fmt::Debug for Database {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Database")
    }
}

impl Default for ClusterConfig {
    fn default() -> Self {
        let [lease, absence, wait] =
            [10, 120, 300].map(|seconds| Span(Duration::from_secs(seconds)));
        Self { listen: None, address: None, workers: false, lease, absence, wait }
    }
}

impl Default for WorkerConfig {
    fn default() -> Self {
        Self {
            hubs: Vec::new(),
            name: None,
            tiers: vec![Tier::Process],
            sandboxes: NonZeroU32::new(64).unwrap_or(NonZeroU32::MIN),
            drain: Span(Duration::from_mins(5)),
        }
    }
}

pub(crate) fn is_address(text: &str) -> bool {
    text.parse::<http::uri::Authority>().is_ok_and(|it| it.port().is_some()) && !text.contains('@')
}

pub(crate) fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}

impl ClusterConfig {
    /// What others are told of a listener that is `bound` so.
    pub(crate) fn advertised(&self, bound: SocketAddr) -> String {
        let written = std::env::var(ADDRESS_VARIABLE).ok().or(self.address.clone());
        written.unwrap_or_else(|| match bound.ip().is_unspecified() {
            true => format!("{}:{}", host_name(), bound.port()),
            false => bound.to_string(),
        })
    }
}

impl Config {
    /// Reads only that, so that a mistake elsewhere in the file does not keep the state from opening.
    pub(crate) fn load_storage(path: &Path) -> Result<Storage> {
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Part {
            database: Option<Database>,
            objects: Option<ObjectsConfig>,
            cluster: ClusterConfig,
        }
        let source = Source::read(&locate(path)?)?;
        let Part { database, objects, cluster } = source.parse()?;
        Self { database, objects, cluster, source, ..Self::default() }.storage()
    }

    pub(crate) fn storage(&self) -> Result<Storage> {
        let parse = |url: &Database| Server::parse(&url.0);
        let database = self.database.as_ref().map(parse).transpose();
        let database = database.map_err(|cause| self.source.mistake(&["database"], cause))?;
        let mistake = |keys: [&str; 2], message| Err(self.source.mistake(&keys, message));
        if let Some(ObjectsConfig { url, endpoint, plain_http, .. }) = &self.objects {
            if url.scheme() != "s3" || url.host().is_none() || url.authority().contains(['@', ':'])
            {
                return mistake(
                    ["objects", "url"],
                    "write it as s3://BUCKET or s3://BUCKET/PREFIX",
                );
            }
            if !endpoint.iter().all(is_plain) {
                return mistake(["objects", "endpoint"], PLAIN_URL);
            }
            if endpoint.iter().any(|it| it.scheme() == "http" && !is_loopback(it) && !plain_http) {
                let message =
                    "artifacts would travel in clear; use https://, or add `plain_http = true`";
                return mistake(["objects", "endpoint"], message);
            }
        }
        let ClusterConfig { address, lease, .. } = &self.cluster;
        if !address.iter().chain(&std::env::var(ADDRESS_VARIABLE).ok()).all(|it| is_address(it)) {
            return mistake(
                ["cluster", "address"],
                "write it, and LAZARET_CLUSTER_ADDRESS, as host:port",
            );
        }
        if !(Duration::from_secs(2)..=Duration::from_mins(10)).contains(&lease.0) {
            return mistake(["cluster", "lease"], "it must be from 2s to 10m");
        }
        Ok(Storage { database, objects: self.objects.clone(), cluster: self.cluster.clone() })
    }

    /// Where to listen for other replicas and for workers, if there can be any.
    pub(crate) fn cluster_listen(&self) -> Option<SocketAddr> {
        let on_this_machine = self.database.as_ref().map(|_| (Ipv4Addr::LOCALHOST, 0).into());
        self.cluster.listen.or(on_this_machine)
    }

    pub(super) fn check_cluster(&self) -> Result<()> {
        self.storage()?;
        let is_alone = self.listen.ip().is_loopback() && !self.behind_proxy;
        let add = r#"add `listen = "0.0.0.0:7421"` under [cluster]"#;
        match (self.cluster.listen, &self.database) {
            (None, _) if self.cluster.workers => Err(self
                .source
                .mistake(&["cluster", "workers"], format!("for workers to connect to, {add}"))),
            (None, Some(_)) if !is_alone => Err(self
                .source
                .mistake(&["database"], format!("replicas must reach one another; {add}"))),
            _ => Ok(()),
        }
    }

    /// The `[worker]` table of a file that is a worker's and not a hub's.
    pub(crate) fn for_a_worker(&self) -> Result<&WorkerConfig> {
        let mistake = |keys: &[&str], message: &str| Err(self.source.mistake(keys, message));
        let own = ["worker", "microvm", "gvisor", "confidential", "gpus"];
        if let Some(key) = self.source.table(&[]).keys().find(|key| !own.contains(&key.as_str())) {
            return mistake(&[key], &format!("a worker's file has only [{}]", own.join("], [")));
        }
        let WorkerConfig { hubs, name, tiers, .. } = &self.worker;
        if hubs.is_empty() || !hubs.iter().all(|hub| is_address(hub)) {
            let message = r#"name a hub's `cluster.listen` under [worker]: hubs = ["HOST:PORT"]"#;
            return mistake(&["worker", "hubs"], message);
        }
        if !name.iter().all(|name| crate::text::is_name(name)) {
            return mistake(&["worker", "name"], crate::text::NAME_RULE);
        }
        if tiers.is_empty() {
            return mistake(&["worker", "tiers"], "name at least one");
        }
        if tiers.contains(&Tier::Confidential) && self.confidential.is_none() {
            return mistake(
                &["worker", "tiers"],
                r#"add a [confidential] table with platform = "snp" or "tdx""#,
            );
        }
        Ok(&self.worker)
    }
}

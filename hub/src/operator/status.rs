//! How the hub stands now: for the console's overview, `lazaret status` and Prometheus.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use chrono::{DateTime, Utc};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Door;
use super::door::Via;
use super::route::{Asked, Download, Foreign, Route, route};
use crate::agents::Site;
use crate::console::Right::See;
use crate::hub::Hub;
use crate::log::Lag;
use crate::refusal::{Refusal, Result};
use crate::server::Reloader;
use crate::store::{Consent, Role};
use crate::telemetry::history::{self, Levels, Sample};
use crate::telemetry::metrics::Scrape;

/// A store that takes longer counts as away. The rest is needed most just then.
const PATIENCE: Duration = Duration::from_secs(3);
const MOST_APPROVALS: u32 = 1000;

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Status {
    pub(crate) hub: String,
    pub(crate) version: String,
    pub(crate) url: String,
    /// In a cluster, the one that answers. All but `stored` is its own.
    pub(crate) replica: Option<String>,
    pub(crate) started: DateTime<Utc>,
    /// Tasks that have not ended, and how many there may be.
    pub(crate) live: usize,
    pub(crate) most_live: usize,
    pub(crate) pools: Vec<Stock>,
    /// How many are in each state.
    pub(crate) sandboxes: BTreeMap<String, u32>,
    pub(crate) gpus: BTreeMap<String, u32>,
    /// `None` while the store cannot be read.
    pub(crate) stored: Option<Stored>,
    /// The seconds between samples.
    pub(crate) step: u64,
    /// Up to an hour, oldest first.
    pub(crate) history: Vec<Sample>,
    /// What has happened since the last of those.
    pub(crate) latest: Sample,
}

/// An agent's warm sandboxes.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Stock {
    pub(crate) agent: String,
    pub(crate) ready: usize,
    pub(crate) size: usize,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "StoredStatus")]
pub(crate) struct Stored {
    pub(crate) approvals_pending: usize,
    /// The age of the oldest, in seconds.
    pub(crate) longest_wait: f64,
    /// Partners and issuers that are neither revoked nor expired.
    pub(crate) partners: usize,
    /// When the first of those expires.
    pub(crate) next_expiry: Option<DateTime<Utc>>,
    pub(crate) log: Lag,
    /// For `partner` and `agent`, and for each thing that is limited, the highest share in use.
    pub(crate) fullest: BTreeMap<String, BTreeMap<String, f64>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Since {
    /// Leave out the samples up to this time.
    after: Option<DateTime<Utc>>,
}

#[rustfmt::skip]
pub(super) fn routes() -> Vec<Route> {
    let openapi = || async { Json(Foreign(super::openapi::document())) };
    vec![
        route("GET /v1/status", (See, "status"), status, "How the hub stands, and its last hour"),
        route("GET /v1/metrics", (See, "metrics"), metrics, "The metrics, in Prometheus's text format"),
        route("GET /v1/openapi.json", (See, "openapi"), openapi, "This document"),
    ]
}

fn pools(site: &Site) -> impl Iterator<Item = Stock> {
    site.agents().filter_map(|agent| {
        let (ready, size) = agent.sandboxes()?.stock();
        Some(Stock { agent: agent.name.clone(), ready, size })
    })
}

/// Counts things by the `state` that JSON gives each.
fn by_state(all: impl IntoIterator<Item = impl Serialize>) -> BTreeMap<String, u32> {
    let mut counts = BTreeMap::new();
    for one in all {
        let state = serde_json::json!(one).get("state").and_then(Value::as_str).map(String::from);
        *counts.entry(state.unwrap_or_default()).or_default() += 1;
    }
    counts
}

/// This host's, if the hub has any, and those that its workers offer.
async fn gpus(hub: &Hub) -> BTreeMap<String, u32> {
    let mut counts = by_state(if hub.gpus.capacity() > 0 { hub.gpus.list() } else { Vec::new() });
    if hub.cluster.has_workers()
        && let Ok(Ok(workers)) = tokio::time::timeout(PATIENCE, hub.cluster.fleet.list()).await
    {
        for (offer, load) in workers.into_iter().filter_map(|it| it.offer.zip(it.load)) {
            let leased = offer.gpus.saturating_sub(load.free_gpus);
            for (state, count) in [("free", load.free_gpus), ("leased", leased)] {
                if offer.gpus > 0 {
                    *counts.entry(state.into()).or_default() += count;
                }
            }
        }
    }
    counts
}

fn levels(hub: &Hub, site: &Site, gpus: &BTreeMap<String, u32>) -> Levels {
    let (ready, size) = pools(site).fold((0, 0), |sum, it| (sum.0 + it.ready, sum.1 + it.size));
    Levels {
        live: hub.tasks.load().0 as u32,
        pool_ready: ready as u32,
        pool_size: size as u32,
        gpus_leased: gpus.get("leased").copied().unwrap_or(0),
        gpus: gpus.values().sum(),
    }
}

/// Takes the samples of the overview's charts, for as long as it is polled.
pub(crate) async fn keep_history(hub: Arc<Hub>, reloader: Arc<Reloader>) {
    loop {
        let gpus = gpus(&hub).await;
        history::sample(levels(&hub, &reloader.site(), &gpus));
        tokio::time::sleep(history::STEP).await;
    }
}

impl Door {
    async fn stored(&self, site: &Site) -> Result<Stored> {
        let (Hub { store, governor, catalog, .. }, now) = (&*self.hub, Utc::now());
        let mut pending = store.approvals(false, MOST_APPROVALS).await?;
        pending.retain(|it| it.state == Consent::Pending && it.expires > now);
        let oldest = pending.iter().map(|it| it.created).min().unwrap_or(now);
        let (mut shares, mut expiries) = (Vec::new(), Vec::new());
        for role in [Role::Partner, Role::Issuer] {
            let mut all = store.partners(role).await?;
            all.retain(|it| it.revoked.is_none() && it.expires > now);
            expiries.extend(all.iter().map(|it| it.expires));
            let theirs = self.shares(&site.config, role, &all).await?;
            shares.extend(theirs.into_iter().flatten().map(|share| ("partner", share)));
        }
        for (name, agent) in &site.config.agents {
            let own = governor.shares("agent", name, &agent.budget);
            shares.extend(own.into_iter().map(|share| ("agent", share)));
        }
        let mut fullest = BTreeMap::<_, BTreeMap<_, f64>>::new();
        for (whose, share) in shares {
            let most =
                fullest.entry(whose.into()).or_default().entry(share.of.clone()).or_default();
            *most = most.max(share.ratio());
        }
        Ok(Stored {
            approvals_pending: pending.len(),
            longest_wait: (now - oldest).as_seconds_f64().max(0.0),
            partners: expiries.len(),
            next_expiry: expiries.into_iter().min(),
            log: catalog.lag().await?,
            fullest,
        })
    }

    async fn status(&self, after: Option<DateTime<Utc>>) -> Result<Status> {
        let (hub, site) = (&self.hub, self.site()?);
        let (stored, gpus) =
            tokio::join!(tokio::time::timeout(PATIENCE, self.stored(&site)), gpus(hub));
        let (live, most_live) = hub.tasks.load();
        Ok(Status {
            hub: hub.keys.did.to_string(),
            version: crate::VERSION.into(),
            url: site.url.clone(),
            replica: hub.cluster.name.clone(),
            started: hub.opened,
            live,
            most_live,
            pools: pools(&site).collect(),
            sandboxes: by_state(hub.residents.list()),
            history: history::after(after),
            latest: history::so_far(levels(hub, &site, &gpus)),
            gpus,
            stored: stored.ok().and_then(Result::ok),
            step: history::STEP.as_secs(),
        })
    }
}

async fn status(State(door): State<Door>, Asked(since): Asked<Since>) -> Result<Json<Status>> {
    door.status(since.after).await.map(Json)
}

async fn metrics(State(door): State<Door>) -> Result<Download> {
    let text = exposition(&door.status(Some(Utc::now())).await?).map_err(Refusal::internal)?;
    Ok(Download::new(prometheus::TEXT_FORMAT, text))
}

/// The same for a listener that serves nothing else.
pub(crate) async fn scrape(
    hub: Arc<Hub>,
    serving: &Arc<Reloader>,
) -> impl axum::response::IntoResponse + use<> {
    metrics(State(Door { hub, serving: Arc::downgrade(serving), via: Via::Console })).await
}

#[rustfmt::skip]
fn exposition(status: &Status) -> prometheus::Result<String> {
    fn states(counts: &BTreeMap<String, u32>) -> impl Iterator<Item = ([&str; 1], f64)> {
        counts.iter().map(|(state, count)| ([state.as_str()], f64::from(*count)))
    }
    let (mut all, one) = (Scrape::new(), |value: f64| [([], value)]);
    let pools = |count: fn(&Stock) -> usize| status.pools.iter().map(move |it| ([it.agent.as_str()], count(it) as f64));
    all.gauge("build_info", ["version"], "Always 1.", [([crate::VERSION], 1.0)])?;
    all.gauge("start_time_seconds", [], "When the hub started, in Unix time.", one(status.started.timestamp() as f64))?;
    all.gauge("store_up", [], "Whether the store can be read.", one(status.stored.is_some().into()))?;
    all.gauge("tasks_live", [], "Tasks that have not ended.", one(status.live as f64))?;
    all.gauge("tasks_limit", [], "The most that there may be.", one(status.most_live as f64))?;
    all.gauge("pool_ready", ["agent"], "Warm sandboxes.", pools(|it| it.ready))?;
    all.gauge("pool_size", ["agent"], "How many there should be.", pools(|it| it.size))?;
    all.gauge("sandboxes", ["state"], "Sandboxes that are in use or saved.", states(&status.sandboxes))?;
    all.gauge("gpus", ["state"], "GPUs that are passed through.", states(&status.gpus))?;
    if let Some(Stored { approvals_pending, longest_wait, partners, next_expiry, log, fullest }) = &status.stored {
        let fullest = fullest.iter().flat_map(|(whose, all)| all.iter().map(|(of, ratio)| ([whose.as_str(), of.as_str()], *ratio)));
        let lag = [(["unsigned"], log.unsigned as f64), (["unindexed"], log.unindexed as f64)];
        all.gauge("quota_use_ratio", ["whose", "of"], "The fullest quota or budget of its kind.", fullest)?;
        all.gauge("approvals_pending", [], "Approvals that wait for an answer.", one(*approvals_pending as f64))?;
        all.gauge("approval_wait_seconds", [], "The age of the oldest.", one(*longest_wait))?;
        all.gauge("partners", [], "Partners and issuers in good standing.", one(*partners as f64))?;
        all.gauge("partner_expiry_seconds", [], "When the first of them expires, in Unix time.", next_expiry.map(|it| ([], it.timestamp() as f64)))?;
        all.gauge("log_entries", [], "Entries under the latest checkpoint.", one(log.entries as f64))?;
        all.gauge("log_lag_entries", ["stage"], "Entries that are committed, and not yet signed or indexed.", lag)?;
        all.gauge("log_lag_seconds", [], "The age of the oldest entry that is not signed.", one(log.seconds))?;
    }
    all.text()
}

//! Lets a hub with many agents serve before all of them have their sandboxes prepared.
//!
//! Only an agent that has started before, exactly as it is now, can wait. So a mistake in a table
//! still keeps the hub from starting.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use lazaret_runtime::Tier;

use super::Site;
use crate::config::{AgentConfig, Config};
use crate::hub::Hub;

/// So many never wait, and show that the host still gives their tier.
const PROVED_FIRST: usize = 16;

/// What it takes to prepare an agent later.
#[derive(Debug)]
pub(super) struct Later {
    pub(super) hub: Weak<Hub>,
    pub(super) config: Arc<Config>,
}

/// Decides which agents wait, at one start of the hub.
pub(super) struct Deferral<'a> {
    hub: &'a Arc<Hub>,
    config: &'a Arc<Config>,
    /// The fingerprints of those that this version of Lazaret has started here.
    known: HashSet<u64>,
    asked: AtomicUsize,
}

fn record(hub: &Hub) -> PathBuf {
    hub.folder.path().join("started-agents.json")
}

/// Nothing but a task needs such an agent's sandbox: a server, for one, has to give its card.
fn is_plain(agent: &AgentConfig) -> bool {
    agent.is_command() && agent.tier == Tier::Process && agent.image.is_none()
}

impl<'a> Deferral<'a> {
    pub(super) fn new(hub: &'a Arc<Hub>, config: &'a Arc<Config>) -> Self {
        let read = || serde_json::from_slice(&std::fs::read(record(hub)).ok()?).ok();
        let own = |(version, known): (String, _)| (version == crate::VERSION).then_some(known);
        let known = read().and_then(own).filter(|_| !hub.cluster.has_workers());
        Self { hub, config, known: known.unwrap_or_default(), asked: AtomicUsize::new(0) }
    }

    pub(super) fn of(&self, agent: &AgentConfig, fingerprint: u64) -> Option<Later> {
        let waits = is_plain(agent)
            && self.asked.fetch_add(1, Ordering::Relaxed) >= PROVED_FIRST
            && self.known.contains(&fingerprint);
        waits.then(|| Later { hub: Arc::downgrade(self.hub), config: self.config.clone() })
    }

    /// Keeps the fingerprints of a site that has loaded, for the next start.
    pub(super) fn remember(self, started: HashSet<u64>) {
        if self.asked.into_inner() > PROVED_FIRST && started != self.known {
            let text = serde_json::json!((crate::VERSION, started)).to_string();
            if let Err(error) = crate::state::replace_private(&record(self.hub), text.as_bytes()) {
                tracing::warn!("the next start will wait for every agent: {error}");
            }
        }
    }
}

/// Has the next start wait for every agent, and so fail for one that cannot be prepared.
pub(super) fn forget(hub: &Hub) {
    // An earlier failure may have removed it.
    let _ = std::fs::remove_file(record(hub));
}

/// Prepares those that have waited, one at a time. A task for one of them does not wait its turn.
pub(crate) fn prepare_deferred(site: &Site) -> impl Future<Output = ()> + use<> {
    let all: Vec<_> = site.agents().filter_map(|it| it.sandboxes().map(Arc::downgrade)).collect();
    async move {
        for sandboxes in all {
            let Some(sandboxes) = sandboxes.upgrade() else { continue };
            // It has said why, and each of its tasks tries again.
            let _ = sandboxes.prepared().await;
        }
    }
}

//! The hub as a setup's requests meet it. They belong to no task, and name the setup's entry.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard};

use lazaret_broker::{Broker, Decision, HubError, Secret, Verdict};
use lazaret_provenance::Hash;
use lazaret_runtime::{Activity, Alert, ByteStream, Egress, Via};
use tokio_util::sync::CancellationToken;

use crate::governance::{Journal, MOST_DENIALS, Raised};
use crate::locked::Locked;
use crate::log::Event;
use crate::secrets::Secrets;
use crate::text::cut;

const DENIALS_SHOWN: usize = 5;

pub(super) struct WayOut {
    pub(super) sandbox: String,
    pub(super) parent: Hash,
    pub(super) simulated: bool,
    pub(super) broker: Broker,
    pub(super) secrets: Secrets,
    pub(super) denials: Mutex<Denials>,
    pub(super) closed: CancellationToken,
    pub(super) journal: Arc<Journal>,
    pub(super) raised: Mutex<Option<Raised>>,
}

#[derive(Default)]
pub(super) struct Denials {
    count: u32,
    pub(super) shown: BTreeSet<String>,
}

impl WayOut {
    pub(super) fn denials(&self) -> MutexGuard<'_, Denials> {
        self.denials.locked()
    }
}

pub(super) struct Connections(pub(super) Arc<WayOut>);

impl Egress for Connections {
    fn connect(&self, via: Via, stream: Box<dyn ByteStream>) {
        let via = match via {
            Via::Proxy => lazaret_broker::Via::Proxy,
            Via::Port(port) => lazaret_broker::Via::Port(port),
        };
        let way_out = self.0.clone();
        let serving = async move { way_out.broker.serve(via, stream, way_out.clone()).await };
        tokio::spawn(self.0.closed.clone().run_until_cancelled_owned(serving));
    }

    fn observe(&self, activity: Activity) {
        self.0.journal.observe(activity);
    }

    fn alert(&self, alert: Alert) {
        let raised = self.0.journal.raise(&alert);
        *self.0.raised.locked() = raised;
    }
}

impl lazaret_broker::Hub for WayOut {
    async fn record(&self, decision: &Decision) -> Result<(), HubError> {
        let Decision { verdict, code, suggestion, .. } = decision;
        let (method, url) = (&cut(&decision.method), &cut(&decision.url));
        if *verdict != Verdict::Allow {
            let mut denials = self.denials();
            denials.count += 1;
            if denials.count > MOST_DENIALS {
                self.closed.cancel();
                return Err("the setup has been denied too often".into());
            }
            if denials.shown.len() < DENIALS_SHOWN {
                let fix = suggestion.iter().map(|fix| {
                    let table = if fix.starts_with("egress") { "setup." } else { "" };
                    format!("\n  to allow it: {table}{}", cut(fix))
                });
                let fix: String = fix.collect();
                denials.shown.insert(format!("\ndenied[{code}]: {method} {url}{fix}"));
            }
        }
        let attempt = &decision.into();
        let event = Event::Egress { sandbox: Some(&self.sandbox), tasks: Vec::new(), attempt };
        let entry = event.entry_for(None, Some(self.parent), self.simulated)?;
        Ok(self.secrets.store.log(entry).await?)
    }

    async fn secret(&self, name: &str) -> Result<Option<Secret>, HubError> {
        Ok(self.secrets.get(name).await?.map(Secret::from))
    }
}

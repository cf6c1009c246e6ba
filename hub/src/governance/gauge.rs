//! Measures one action while it is under way, and logs what it used when it is over.

use std::sync::{Arc, Mutex};

use bytes::Bytes;
use http::StatusCode;
use lazaret_broker::{Form, Meter, Veto};
use lazaret_provenance::Hash;

use super::Scene;
use super::accounts::{Charge, Line};
use super::tokens::{Call, Reader};
use crate::config::{Config, Money};
use crate::locked::Locked;
use crate::log::Event;
use crate::store::{Labels, Totals};
use crate::telemetry::trace::Span;

#[derive(Debug)]
pub(super) struct Gauge {
    pub(super) scene: Arc<Scene>,
    pub(super) config: Arc<Config>,
    pub(super) entry: Hash,
    pub(super) form: Form,
    /// Where it goes, as a store and as the log has it.
    pub(super) store: String,
    /// Those that it was allowed with.
    pub(super) labels: Labels,
    pub(super) lines: Vec<Line>,
    /// What was taken from the budgets beforehand, and at which microsecond.
    pub(super) paid: (Charge, i64),
    /// The part of that which is the rule's own price.
    pub(super) price: Money,
    pub(super) call: Option<Call>,
    pub(super) span: Span,
    pub(super) tally: Mutex<Tally>,
}

#[derive(Debug, Default)]
pub(super) struct Tally {
    bytes_out: u64,
    bytes_in: u64,
    status: Option<StatusCode>,
    failure: Option<String>,
    unsent: bool,
    reader: Option<Reader>,
    stores_seen: Option<u64>,
}

impl Gauge {
    pub(super) fn answered(&self, status: StatusCode, streamed: bool) {
        let mut tally = self.tally.locked();
        tally.status = Some(status);
        tally.reader = self.call.as_ref().map(|call| call.reader(streamed));
    }

    pub(super) fn failed(&self, veto: &Veto, maybe_sent: bool) {
        let mut tally = self.tally.locked();
        (tally.failure, tally.unsent) = (Some(veto.code().into()), !maybe_sent);
    }

    /// A piece of a model's reply, or `None` at its end. Returns what to pass on.
    pub(super) fn read(&self, chunk: Option<Bytes>) -> Bytes {
        match (&mut self.tally.locked().reader, chunk) {
            (Some(reader), Some(chunk)) => reader.push(chunk),
            (Some(reader), None) => reader.finish(),
            (None, chunk) => chunk.unwrap_or_default(),
        }
    }

    /// What goes out on a WebSocket or a tunnel was not there to be seen when it was allowed.
    fn allow_more(&self, bytes_out: u64) -> Result<(), Veto> {
        if self.scene.occupants.spread(&Labels::new()) != self.labels {
            let message = "this work has taken in labelled data since the connection was opened";
            return Err(Veto::new("label_forbids", message));
        }
        if let Some(why) = self.scene.foresee(&self.config, bytes_out) {
            return Err(Veto::new("egress_frozen", why));
        }
        let charge = Charge { bytes_out, ..Charge::default() };
        self.scene.take(&self.config, &self.lines, &charge, false).map_err(|spent| spent.veto())
    }
}

impl Meter for Gauge {
    fn outbound(&self, bytes: usize) -> Result<(), Veto> {
        let is_head = self.tally.locked().bytes_out == 0 && self.form == Form::WebSocket;
        if self.form != Form::Http && !is_head {
            self.allow_more(bytes as u64)?;
        }
        self.tally.locked().bytes_out += bytes as u64;
        Ok(())
    }

    fn inbound(&self, bytes: usize) {
        let stores = &self.scene.first.governor.stores;
        let version = stores.version();
        let seen = {
            let mut tally = self.tally.locked();
            tally.bytes_in += bytes as u64;
            tally.stores_seen.replace(version)
        };
        // Other work may have written labelled data there since the reply began.
        if seen == Some(version) {
            return;
        }
        let labels = stores.labels_of(&self.store);
        if !labels.is_empty() && !labels.is_subset(&self.scene.occupants.spread(&Labels::new())) {
            self.scene.occupants.spread(&labels);
            let (scene, source) = (self.scene.clone(), self.store.clone());
            tokio::spawn(async move { scene.taint(&labels, &source).await });
        }
    }
}

impl Drop for Gauge {
    fn drop(&mut self) {
        let Tally { bytes_out, bytes_in, status, failure, unsent, reader, .. } =
            std::mem::take(&mut *self.tally.locked());
        let (paid, taken) = self.paid;
        let refused = unsent || status.is_some_and(|status| !status.is_success());
        let counted = self.call.as_ref().filter(|_| !refused).map(|call| {
            let (seen, complete) = reader.map(|reader| reader.counted()).unwrap_or_default();
            let is_more = seen.cost(&call.prices) > call.estimate.cost(&call.prices);
            let tokens = if complete || is_more { seen } else { call.estimate };
            (tokens, tokens.cost(&call.prices).0, !complete)
        });
        let (tokens, estimated) = counted.map(|(tokens, _, estimated)| (tokens, estimated)).unzip();
        let price = if unsent { 0 } else { self.price.0 };
        let cost = Money(price.saturating_add(counted.map_or(0, |(_, cost, _)| cost)));
        // A tool call's bytes pass no meter.
        let bytes_out = if bytes_out == 0 && !unsent { paid.bytes_out } else { bytes_out };
        status.map(|status| self.span.count("http.response.status_code", status.as_u16().into()));
        failure.iter().for_each(|code| self.span.fail(code));
        let event = Event::ActionEnded {
            action: self.entry,
            status: status.map(|status| status.as_u16()),
            failure: failure.as_deref(),
            wall_us: self.span.elapsed().as_micros().try_into().unwrap_or(u64::MAX),
            bytes_out,
            bytes_in,
            tokens,
            estimated: estimated == Some(true),
            cost: (cost.0 > 0).then_some(cost),
        };
        let (first, tokens) = (&self.scene.first, tokens.unwrap_or_default());
        let (entry, tokens_in, tokens_out) =
            (first.trail.entry(&event), tokens.all_input(), tokens.output);
        let used = Totals {
            actions: 1,
            bytes_out,
            bytes_in,
            tokens_in,
            tokens_out,
            cost,
            ..Totals::default()
        };
        first.governor.enter_in_books(|books| {
            entry.into_iter().for_each(|entry| books.backlog.add_end(entry));
            first.tally(books, used);
            match cost.0.checked_sub(paid.cost) {
                Some(cost) => {
                    books.accounts.add(&self.lines, &Charge { cost, ..Charge::default() })
                }
                None => books.accounts.refund(&self.lines, paid.cost - cost.0, taken),
            }
        });
    }
}

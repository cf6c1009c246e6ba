//! Sends spans to an OTLP receiver over HTTP, through the guarded client. A receiver that is slow or
//! away costs spans, and never holds up a task.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderValue, Method, header};
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::common::v1::InstrumentationScope;
use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::resource::v1::Resource;
use opentelemetry_proto::tonic::trace::v1::{ResourceSpans, ScopeSpans, Span};
use prost::Message;
use tokio::sync::watch;

use super::metrics;
use super::trace::attribute;
use crate::config::{Config, TracesConfig};
use crate::locked::Locked;
use crate::secrets::Secrets;
use crate::text;

const MOST_QUEUED: usize = 8192;
const BATCH: usize = 512;
const INTERVAL: Duration = Duration::from_millis(500);
const DEADLINE: Duration = Duration::from_secs(10);
/// The pauses before a batch is sent again.
const RETRIES: [u64; 3] = [1, 2, 4];
/// How long a hub that is stopping tries to send what is left.
const LAST_CHANCE: Duration = Duration::from_secs(2);

static QUEUE: Mutex<Queue> = Mutex::new(Queue { share: None, spans: Vec::new() });

struct Queue {
    /// Of all traces, those that are kept. `None` while there is no receiver.
    share: Option<f64>,
    spans: Vec<Span>,
}

fn the_queue() -> MutexGuard<'static, Queue> {
    QUEUE.locked()
}

pub(super) fn share() -> Option<f64> {
    the_queue().share
}

pub(super) fn queue(span: Span) {
    let spans = &mut the_queue().spans;
    if spans.len() < MOST_QUEUED { spans.push(span) } else { metrics::spans(false, 1) }
}

#[derive(Debug, Clone)]
pub(crate) struct Exporter {
    config: watch::Receiver<Arc<Config>>,
    secrets: Secrets,
    instance: String,
}

struct Failure {
    cause: String,
    may_pass: bool,
}

impl Exporter {
    pub(crate) fn new(
        config: watch::Receiver<Arc<Config>>,
        secrets: Secrets,
        instance: String,
    ) -> Self {
        let exporter = Self { config, secrets, instance };
        exporter.follow();
        exporter
    }

    fn follow(&self) {
        the_queue().share = self.config.borrow().traces.as_ref().map(|traces| traces.sample);
    }

    /// Exports for as long as it is polled.
    pub(crate) async fn run(mut self) {
        let mut is_failing = false;
        loop {
            let pause = if share().is_some() { INTERVAL } else { Duration::MAX };
            let _ = tokio::time::timeout(pause, self.config.changed()).await;
            self.follow();
            match self.drain(&RETRIES).await {
                Err(cause) if !std::mem::replace(&mut is_failing, true) => {
                    tracing::warn!("spans are being dropped: {}", text::harmless(&cause));
                }
                Ok(count) => is_failing &= count == 0,
                Err(_) => {}
            }
        }
    }

    pub(crate) async fn finish(self) {
        let _ = tokio::time::timeout(LAST_CHANCE, self.drain(&[])).await;
    }

    /// Returns how many spans it has sent.
    async fn drain(&self, retries: &[u64]) -> Result<usize, String> {
        let mut sent = 0;
        loop {
            let batch: Vec<_> = {
                let spans = &mut the_queue().spans;
                spans.drain(..spans.len().min(BATCH)).collect()
            };
            let (config, count) = (self.config.borrow().clone(), batch.len());
            let Some(traces) = config.traces.as_ref().filter(|_| count > 0) else {
                return Ok(sent);
            };
            let (body, mut pauses) = (self.encode(traces, batch), retries.iter());
            let outcome = loop {
                match (self.post(&config, traces, body.clone()).await, pauses.next()) {
                    (Err(Failure { may_pass: true, .. }), Some(&seconds)) => {
                        tokio::time::sleep(Duration::from_secs(seconds)).await;
                    }
                    (outcome, _) => break outcome,
                }
            };
            metrics::spans(outcome.is_ok(), count);
            outcome.map_err(|failure| failure.cause)?;
            sent += count;
        }
    }

    fn encode(&self, traces: &TracesConfig, spans: Vec<Span>) -> Bytes {
        let about = [
            ("service.name", traces.service.as_str()),
            ("service.version", crate::VERSION),
            ("service.instance.id", &self.instance),
        ];
        let attributes = about.map(|(key, text)| attribute(key, Value::StringValue(text.into())));
        let (name, version) = ("lazaret".into(), crate::VERSION.into());
        let scope = Some(InstrumentationScope { name, version, ..Default::default() });
        let all = ResourceSpans {
            resource: Some(Resource { attributes: attributes.into(), ..Default::default() }),
            scope_spans: vec![ScopeSpans { scope, spans, ..Default::default() }],
            ..Default::default()
        };
        ExportTraceServiceRequest { resource_spans: vec![all] }.encode_to_vec().into()
    }

    async fn post(
        &self,
        config: &Config,
        traces: &TracesConfig,
        body: Bytes,
    ) -> Result<(), Failure> {
        let lasting = |cause: String| Failure { cause, may_pass: false };
        let protobuf = HeaderValue::from_static("application/x-protobuf");
        let mut request = lazaret_net::Request::new(Method::POST, traces.url())
            .header(header::CONTENT_TYPE, protobuf)
            .body(body);
        if let Some(credential) = &traces.credential {
            let value = self.secrets.header(credential).await.map_err(lasting)?;
            request = request.header(credential.header.0.clone(), value);
        }
        let client = config.written_client().map_err(|refusal| lasting(refusal.message))?;
        let reply = client.send(request.no_redirects().timeout(DEADLINE)).await;
        let reply = reply.map_err(|error| Failure { cause: error.to_string(), may_pass: true })?;
        let status = reply.status();
        // Read, so that the connection can be used again.
        let _ = reply.bytes().await;
        let may_pass = matches!(status.as_u16(), 429 | 502 | 503 | 504);
        match status.is_success() {
            true => Ok(()),
            false => Err(Failure { cause: format!("the receiver answered {status}"), may_pass }),
        }
    }
}

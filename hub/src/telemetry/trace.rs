//! Spans, and the W3C `traceparent` that ties them to a caller's and to the next agent's.
//!
//! With no exporter there are no spans, and a caller's context is only passed on.

use std::fmt;
use std::sync::Mutex;
use std::time::{Duration, Instant, SystemTime};

use hex::FromHex;
use http::HeaderMap;
use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::common::v1::{AnyValue, KeyValue};
pub(crate) use opentelemetry_proto::tonic::trace::v1::span::SpanKind;
use opentelemetry_proto::tonic::trace::v1::status::StatusCode;
use opentelemetry_proto::tonic::trace::v1::{Span as Record, Status};
use serde::{Deserialize, Serialize};

use super::export;
use crate::locked::Locked;

pub(crate) const TRACEPARENT: &str = "traceparent";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Context {
    trace: [u8; 16],
    span: [u8; 8],
    sampled: bool,
}

/// It ends when it is dropped, if not before.
#[derive(Debug)]
pub(crate) struct Span {
    context: Option<Context>,
    began: Instant,
    /// `None` unless it is to be exported.
    record: Mutex<Option<Box<Record>>>,
}

impl Context {
    /// One that is malformed or repeated counts as none.
    pub(crate) fn of(headers: &HeaderMap) -> Option<Self> {
        let mut values = headers.get_all(TRACEPARENT).iter();
        Self::parse(values.next().filter(|_| values.next().is_none())?.to_str().ok()?)
    }

    fn parse(text: &str) -> Option<Self> {
        fn field<const N: usize>(text: Option<&str>) -> Option<[u8; N]>
        where
            [u8; N]: FromHex,
        {
            FromHex::from_hex(text.filter(|it| !it.contains(char::is_uppercase))?).ok()
        }
        let mut fields = text.trim().split('-');
        let ([version], trace) = (field(fields.next())?, field(fields.next())?);
        let (span, [flags]) = (field(fields.next())?, field(fields.next())?);
        // A later version may add fields.
        let is_valid = version != 0xff && (version > 0 || fields.next().is_none());
        (is_valid && trace != [0; 16] && span != [0; 8]).then_some(Self {
            trace,
            span,
            sampled: flags & 1 == 1,
        })
    }

    pub(crate) fn trace_id(self) -> String {
        hex::encode(self.trace)
    }

    /// Whether the trace is among this share of all. The caller's own flag has no say.
    fn falls_within(trace: [u8; 16], share: f64) -> bool {
        const RANDOM: u128 = 1 << 56;
        share >= 1.0 || ((u128::from_be_bytes(trace) % RANDOM) as f64) < share * RANDOM as f64
    }
}

impl fmt::Display for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (trace, span) = (self.trace_id(), hex::encode(self.span));
        write!(f, "00-{trace}-{span}-0{}", u8::from(self.sampled))
    }
}

pub(super) fn attribute(key: &str, value: Value) -> KeyValue {
    KeyValue { key: key.into(), value: Some(AnyValue { value: Some(value) }), ..Default::default() }
}

impl Span {
    pub(crate) fn start(name: impl fmt::Display, kind: SpanKind, parent: Option<Context>) -> Self {
        let new = |share| {
            let trace = parent.map(|it| it.trace).or_else(|| lazaret_identity::random().ok())?;
            let span = lazaret_identity::random().ok()?;
            Some(Context { trace, span, sampled: Context::falls_within(trace, share) })
        };
        let own = export::share().and_then(new);
        let record = own.filter(|own| own.sampled).map(|own| {
            let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
            Box::new(Record {
                trace_id: own.trace.into(),
                span_id: own.span.into(),
                parent_span_id: parent.map(|parent| parent.span.into()).unwrap_or_default(),
                name: name.to_string(),
                kind: kind.into(),
                start_time_unix_nano: now.as_nanos() as u64,
                ..Record::default()
            })
        });
        Self { context: own.or(parent), began: Instant::now(), record: record.into() }
    }

    pub(crate) fn child(&self, name: impl fmt::Display, kind: SpanKind) -> Self {
        Self::start(name, kind, self.context)
    }

    /// What the next agent is given.
    pub(crate) fn context(&self) -> Option<Context> {
        self.context
    }

    /// The parent of work that this span's agent asks for. The agent may name a span of its own, but
    /// only in this trace, and only if a span of the hub's follows: what an agent chose must never
    /// leave in a header.
    pub(crate) fn parent_for(&self, claimed: Option<Context>) -> Option<Context> {
        let own = self.context?;
        Some(claimed.filter(|it| it.trace == own.trace && export::share().is_some()).unwrap_or(own))
    }

    pub(crate) fn is_recorded(&self) -> bool {
        self.record.locked().is_some()
    }

    pub(crate) fn elapsed(&self) -> Duration {
        self.began.elapsed()
    }

    fn change(&self, change: impl FnOnce(&mut Record)) {
        if let Some(record) = &mut *self.record.locked() {
            change(record);
        }
    }

    pub(crate) fn set(&self, key: &str, value: impl fmt::Display) -> &Self {
        let text = || Value::StringValue(crate::text::cut(&value.to_string()));
        self.change(|record| record.attributes.push(attribute(key, text())));
        self
    }

    pub(crate) fn count(&self, key: &str, value: i64) -> &Self {
        self.change(|record| record.attributes.push(attribute(key, Value::IntValue(value))));
        self
    }

    pub(crate) fn fail(&self, code: &str) {
        let status = || Status { code: StatusCode::Error.into(), message: code.into() };
        self.set("error.type", code).change(|record| record.status = Some(status()));
    }

    pub(crate) fn end(&self) {
        let record = self.record.locked().take();
        if let Some(mut record) = record {
            record.end_time_unix_nano =
                record.start_time_unix_nano + self.elapsed().as_nanos() as u64;
            export::queue(*record);
        }
    }
}

impl Drop for Span {
    fn drop(&mut self) {
        self.end();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GOOD: &str = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01";

    #[test]
    fn only_a_well_formed_context_is_taken_and_it_is_written_anew() {
        let again = |text: &str| Context::parse(text).map(|it| it.to_string());
        let later = format!("cc{}-more", GOOD.trim_start_matches("00"));
        for good in [GOOD, &later, &GOOD.replace("-01", "-ff")] {
            assert_eq!(again(good).as_deref(), Some(GOOD));
        }
        let bad = [
            GOOD.to_uppercase(),
            format!("{GOOD}-more"),
            GOOD.replacen("00", "ff", 1),
            GOOD.replace("00f067aa0ba902b7", "0000000000000000"),
            GOOD.replace("4bf92f3577b34da6a3ce929d0e0e4736", &"0".repeat(32)),
            GOOD.replace("4b", "é"),
            String::new(),
        ];
        assert_eq!(bad.map(|text| again(&text)), [const { None }; 7]);
    }

    #[test]
    fn a_share_of_traces_is_kept() {
        let kept = |share| {
            let traces = (0..=255u8).map(|byte| [byte; 16]);
            traces.filter(|trace| Context::falls_within(*trace, share)).count()
        };
        assert_eq!([0.0, 0.25, 1.0].map(kept), [0, 64, 256]);
    }
}

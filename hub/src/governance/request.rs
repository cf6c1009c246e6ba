//! An action as its agent asked for it, with handles in place of secrets.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use http::{HeaderMap, HeaderName};
use lazaret_broker::Content;
use lazaret_provenance::{Hash, Salt};
use serde_json::{Value, json};

use super::Aim;
use crate::config::Config;

const IDEMPOTENCY_KEY: &str = "idempotency-key";
/// What stock clients change when they send a request again.
const VOLATILE: [&str; 12] = [
    "amz-sdk-invocation-id",
    "amz-sdk-request",
    "b3",
    "baggage",
    "date",
    IDEMPOTENCY_KEY,
    "sentry-trace",
    "traceparent",
    "tracestate",
    "x-request-id",
    "x-stainless-retry-count",
    "x-stripe-client-telemetry",
];

#[derive(Debug, Clone)]
pub(crate) struct Request {
    pub(crate) aim: Aim,
    pub(crate) secrets: Vec<String>,
    pub(crate) headers: HeaderMap,
    pub(crate) content: Option<Content>,
}

/// Whether an approval leaves this header's value open.
pub(crate) fn is_volatile(name: &str, config: &Config) -> bool {
    VOLATILE.contains(&name) || config.approvals.volatile.iter().any(|listed| listed.0 == name)
}

/// Headers and a body, for a person or a hook.
pub(super) fn describe(headers: &HeaderMap, body: Option<&[u8]>) -> serde_json::Map<String, Value> {
    // Each byte as one character, so that no two values are shown alike.
    let text = |value: &[u8]| value.iter().copied().map(char::from).collect::<String>();
    let headers =
        headers.iter().map(|(name, value)| json!([name.as_str(), text(value.as_bytes())]));
    let body = body.map(|body| match str::from_utf8(body) {
        Ok(text) => ("body".into(), text.into()),
        Err(_) => ("body_base64".into(), STANDARD.encode(body).into()),
    });
    [("headers".into(), headers.collect())].into_iter().chain(body).collect()
}

impl Request {
    /// One that is not HTTP, and whose whole content is some JSON.
    pub(crate) fn carrying(aim: Aim, mut content: Value) -> Self {
        content.sort_all_objects();
        let bytes = Bytes::from(content.to_string());
        let content =
            Content { sha256: Hash::of(&[&bytes]).0, len: bytes.len() as u64, bytes: Some(bytes) };
        Self { aim, secrets: Vec::new(), headers: HeaderMap::new(), content: Some(content) }
    }

    /// `None` if it has none, or one too large for memory.
    pub(super) fn body(&self) -> Option<&Bytes> {
        self.content.as_ref()?.bytes.as_ref()
    }

    pub(super) fn is_too_large_to_show(&self) -> bool {
        self.content.as_ref().is_some_and(|content| content.bytes.is_none())
    }

    /// The bytes that the agent chose. A query or a header carries data out as well as a body does.
    pub(super) fn size(&self) -> u64 {
        let headers = self.headers.iter().map(|(name, value)| name.as_str().len() + value.len());
        let url = self.aim.target().map_or(0, |target| target.url().as_str().len());
        (url + headers.sum::<usize>()) as u64 + self.content.as_ref().map_or(0, |body| body.len)
    }

    /// The same for the same request, whenever it is sent within one task.
    pub(super) fn digest(&self, config: &Config, salt: &Salt) -> Hash {
        let counts = |name: &HeaderName| !is_volatile(name.as_str(), config);
        let mut headers: Vec<_> = self.headers.iter().filter(|(name, _)| counts(name)).collect();
        headers.sort_by_key(|(name, _)| name.as_str());
        let mut text =
            format!("{:?} {} {}\n", self.aim.form(), self.aim.method(), self.aim.whole_url())
                .into_bytes();
        for (name, value) in headers {
            text.extend([name.as_ref(), &b":"[..], value.as_bytes(), b"\n"].concat());
        }
        text.push(b'\n');
        text.extend(self.content.iter().filter(|body| body.len > 0).flat_map(|body| body.sha256));
        salt.hash(&text)
    }

    pub(super) fn key(&self, salt: &Salt) -> Option<Hash> {
        let key = self.headers.get(IDEMPOTENCY_KEY)?;
        Some(salt.hash(&[self.aim.store().as_bytes(), b" ", key.as_bytes()].concat()))
    }

    pub(super) fn describe(&self) -> Value {
        let mut all = serde_json::Map::new();
        all.insert("method".into(), self.aim.method().into());
        all.insert("url".into(), self.aim.whole_url().into());
        all.insert("secrets".into(), self.secrets.clone().into());
        all.insert("size".into(), self.content.as_ref().map_or(0, |body| body.len).into());
        all.extend(describe(&self.headers, self.body().map(|body| &body[..])));
        all.into()
    }
}

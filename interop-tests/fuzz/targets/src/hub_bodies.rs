//! What the hub's binary reads of a partner's or an agent's body: its weight, and its events.

#[path = "../../../../hub/src/protocols/parsed.rs"]
mod parsed;
#[path = "../../../../hub/src/sse.rs"]
#[allow(dead_code, reason = "only its reader is needed")]
mod sse;

use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, stream};
use prost::Message as _;
use prost_types::value::Kind;
use prost_types::{ListValue, Struct};
use serde_json::{Value, json};

use crate::refusal::Refusal;
use crate::tasks::{OBJECT_WEIGHT, VALUE_WEIGHT};
use crate::{Parser, Seeds, after, text, texts};

pub(crate) const PARSERS: &[Parser] = &[
    (|| texts([json!({ "a": [{}, [], "\\\"{[,", 1], "b": null })]), weighed_json),
    (requests, weighed_request),
    (|| after(2, ["\u{feff}: a\r\n\r\nid: 1\ndata: é\r\n\r\ndata\rdata:  b\n\r"]), events),
];

fn json_weight(value: &Value) -> usize {
    let (own, inner): (_, Vec<_>) = match value {
        Value::Object(members) => (OBJECT_WEIGHT, members.values().collect()),
        Value::Array(values) => (VALUE_WEIGHT, values.iter().collect()),
        _ => return 0,
    };
    let commas = inner.len().saturating_sub(1);
    own + commas * VALUE_WEIGHT + inner.into_iter().map(json_weight).sum::<usize>()
}

/// The weight is that of what the parser then builds.
fn weighed_json(input: &[u8]) -> Option<()> {
    let weight = parsed::weight(input);
    assert_eq!(weight, json_weight(&lazaret_identity::json::parse(input).ok()?));
    Some(())
}

/// The fields of A2A's `SendMessageRequest` that repeat or nest.
#[derive(prost::Message)]
struct Request {
    #[prost(message, optional, tag = "2")]
    message: Option<Message>,
    #[prost(message, optional, tag = "3")]
    configuration: Option<Configuration>,
    #[prost(message, optional, tag = "4")]
    metadata: Option<Struct>,
}

#[derive(prost::Message)]
struct Configuration {
    #[prost(string, repeated, tag = "1")]
    modes: Vec<String>,
}

#[derive(prost::Message)]
struct Message {
    #[prost(message, repeated, tag = "5")]
    parts: Vec<Part>,
    #[prost(message, optional, tag = "6")]
    metadata: Option<Struct>,
    #[prost(string, repeated, tag = "7")]
    extensions: Vec<String>,
}

#[derive(prost::Message)]
struct Part {
    #[prost(message, optional, tag = "4")]
    data: Option<prost_types::Value>,
    #[prost(message, optional, tag = "5")]
    metadata: Option<Struct>,
}

fn requests() -> Seeds {
    let value = |kind| prost_types::Value { kind: Some(kind) };
    let object = |inner| Struct { fields: [("a".into(), inner)].into() };
    let values = vec![value(Kind::NumberValue(1.0)), value(Kind::StructValue(Struct::default()))];
    let list = value(Kind::ListValue(ListValue { values }));
    let metadata = || Some(object(list.clone()));
    let parts = vec![Part { data: Some(list.clone()), metadata: metadata() }];
    let message = Some(Message { parts, metadata: metadata(), extensions: vec!["a".into()] });
    let configuration = Some(Configuration { modes: vec!["a".into()] });
    vec![Request { message, configuration, metadata: metadata() }.encode_to_vec()]
}

fn object_weight(object: &Struct) -> usize {
    OBJECT_WEIGHT + object.fields.values().map(value_weight).sum::<usize>()
}

fn value_weight(value: &prost_types::Value) -> usize {
    let inner = match &value.kind {
        Some(Kind::StructValue(object)) => object_weight(object),
        Some(Kind::ListValue(list)) => list.values.iter().map(value_weight).sum(),
        _ => 0,
    };
    VALUE_WEIGHT + inner
}

/// `prost` builds no more than was weighed.
fn weighed_request(input: &[u8]) -> Option<()> {
    let weight = parsed::weight(&[&[0; 5], input].concat());
    let request = Request::decode(input).ok()?;
    let Message { parts, metadata, extensions } = request.message.unwrap_or_default();
    let strings = extensions.len() + request.configuration.unwrap_or_default().modes.len();
    let objects = parts.iter().map(|part| &part.metadata).chain([&metadata, &request.metadata]);
    let built = parts.len() * OBJECT_WEIGHT
        + strings * VALUE_WEIGHT
        + objects.flatten().map(object_weight).sum::<usize>()
        + parts.iter().flat_map(|part| &part.data).map(value_weight).sum::<usize>();
    assert!(weight >= built, "{weight} for {built}");
    Some(())
}

/// HTML's rules for an event stream, except that any line may start with a byte order mark.
fn standard_events(stream: &[u8]) -> Vec<String> {
    let stream = String::from_utf8_lossy(stream).replace("\r\n", "\n").replace('\r', "\n");
    let (mut events, mut data) = (Vec::new(), Vec::new());
    for line in stream.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n')) {
        let line = line.strip_prefix('\u{feff}').unwrap_or(line);
        if let ("data", value) = line.split_once(':').unwrap_or((line, "")) {
            data.push(value.strip_prefix(' ').unwrap_or(value));
        } else if line.is_empty() && !data.is_empty() {
            events.push(std::mem::take(&mut data).join("\n"));
        }
    }
    events
}

/// The first byte gives the size of the chunks. The events are the standard's, up to one that is
/// too large or is not text.
fn events(input: &[u8]) -> Option<()> {
    const LARGEST: usize = 64;
    let (size, body) = input.split_first()?;
    let chunks = body.chunks(usize::from(*size) + 1).map(|chunk| Ok(Bytes::from(chunk.to_vec())));
    let read = sse::data(stream::iter(chunks.collect::<Vec<_>>()), LARGEST, |_| Refusal);
    let read: Vec<_> = read.collect().now_or_never().unwrap();
    let sound: Vec<_> = read.iter().cloned().map_while(Result::ok).collect();
    assert!(sound.iter().all(|event| event.len() <= LARGEST));
    if sound.len() < read.len() {
        assert!(body.len() > LARGEST || text(body).is_none());
        assert!(standard_events(body).starts_with(&sound));
        return None;
    }
    assert_eq!(sound, standard_events(body));
    (!sound.is_empty()).then_some(())
}

//! The strict JSON reader, and the canonical forms of JSON and JSON-LD.

use lazaret_identity::{jcs, json};
use lazaret_ssi::{Hash, canonical_nquads, check_plain};
use serde_json::{Map, Value};

use crate::{Parser, credentials, texts};

pub(crate) const PARSERS: &[Parser] = &[
    (|| texts([MIXED, r#"{"a":1,"b":2}"#, "\u{feff} 1.0E+2"]), strict),
    (|| texts([MIXED]), canonical),
];
/// A target of its own, since it is far slower.
pub(crate) const LINKED_DATA: &[Parser] =
    &[(|| texts([credentials::unsigned(), LINKED.parse().unwrap()]), linked_data)];

const MIXED: &str = r#"{"a":[1,-0.5e3,1e21,null,true],"\u0062":{"a":"\"é\ud83d\ude00:"},"":[[]]}"#;
const LINKED: &str = r#"{"@context":{"@vocab":"urn:v:"},"@type":"T","a":[{"b":1.5},{"b":1.5}],
    "c":{"@id":"urn:c%C3%A9","d":[true,"e",7]}}"#;

/// How many members it has in all, and how deep it goes.
fn shape(value: &Value) -> (usize, usize) {
    let (own, inner): (_, Vec<_>) = match value {
        Value::Array(items) => (0, items.iter().collect()),
        Value::Object(members) => (members.len(), members.values().collect()),
        _ => return (0, 0),
    };
    inner.into_iter().map(shape).fold((own, 1), |all, one| (all.0 + one.0, all.1.max(one.1 + 1)))
}

/// No member is lost, to a second of its name or to a name that `serde_json` reserves.
fn strict(input: &[u8]) -> Option<()> {
    let value: Value = json::parse(input).ok()?;
    let (mut colons, mut quoted, mut bytes) = (0, false, input.iter());
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            b'"' => quoted = !quoted,
            b':' if !quoted => colons += 1,
            _ => {}
        }
    }
    let (members, depth) = shape(&value);
    assert!(members == colons && depth <= json::MAX_DEPTH);
    assert_eq!(json::parse(value.to_string().as_bytes()), Ok(value));
    Some(())
}

fn means_the_same(one: &Value, other: &Value) -> bool {
    match (one, other) {
        (Value::Number(a), Value::Number(b)) => a.as_f64().is_some() && a.as_f64() == b.as_f64(),
        (Value::Array(a), Value::Array(b)) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| means_the_same(a, b))
        }
        (Value::Object(a), Value::Object(b)) => {
            a.len() == b.len() && a.iter().all(|(name, a)| means_the_same(a, &b[name]))
        }
        _ => one == other,
    }
}

fn canonical(input: &[u8]) -> Option<()> {
    let value = json::parse(input).ok()?;
    let bytes = jcs::canonical(&value).ok()?;
    let again = json::parse(&bytes).unwrap();
    assert!(means_the_same(&value, &again));
    assert_eq!(jcs::canonical(&again), Ok(bytes));
    Some(())
}

/// The statements are sorted and distinct, and do not depend on the order of a set.
fn linked_data(input: &[u8]) -> Option<()> {
    let mut document: Map<_, _> = json::parse(input).ok()?;
    let is_plain = check_plain(&document).is_ok();
    let quads = canonical_nquads(&document, Hash::Sha256).ok()?;
    assert!(quads.split_terminator('\n').is_sorted_by(|a, b| a < b), "{quads}");
    assert!(quads.split_terminator('\n').all(|line| line.ends_with(" .")), "{quads}");
    let sets = document.iter_mut().filter(|(name, _)| is_plain && !name.starts_with('@'));
    sets.filter_map(|(_, value)| value.as_array_mut()).for_each(|set| set.reverse());
    assert_eq!(canonical_nquads(&document, Hash::Sha256).ok()?, quads);
    Some(())
}

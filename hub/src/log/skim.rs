//! Reads an entry for the index, which has no use for its digests and figures. They are most of it.

use lazaret_provenance::Record;
use serde::Deserializer as _;
use serde::de::{IgnoredAny, MapAccess, Visitor};
use serde_json::{Map, Value};

use crate::store::Leaf;

const PASSED_OVER: &[&str] = &[
    "artifact",
    "content",
    "credential",
    "files",
    "kept",
    "message",
    "parent",
    "parts",
    "programs",
    "request",
    "result",
    "sandbox",
    "usage",
    "v",
];

struct Members;

impl<'de> Visitor<'de> for Members {
    type Value = Value;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("an entry")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut all: A) -> Result<Value, A::Error> {
        let mut kept = Map::new();
        while let Some(name) = all.next_key::<&str>()? {
            match PASSED_OVER.contains(&name) {
                true => all.next_value::<IgnoredAny>().map(drop)?,
                false => drop(kept.insert(name.into(), all.next_value()?)),
            }
        }
        Ok(kept.into())
    }
}

pub(super) fn skim(leaf: &Leaf) -> Record {
    let members = serde_json::Deserializer::from_str(&leaf.entry.text).deserialize_map(Members);
    members.map_or_else(|_| leaf.record(), |members| Record { hash: leaf.hash, members })
}

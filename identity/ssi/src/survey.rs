//! A look over a document before the JSON-LD processor, which has no limits of its own, sees it.

use std::collections::HashSet;
use std::sync::LazyLock;

use serde_json::{Map, Value};

use crate::Error;
use crate::contexts::{BUILT_IN, Entry, items};
use crate::error::quote;
use crate::meter::{Meter, at_most};

const MAX_DEPTH: usize = 16;

/// The others say what RDF cannot hold (`@index`) or what credentials do without (`@list`).
const KEYWORDS: [&str; 9] =
    ["@graph", "@id", "@included", "@language", "@nest", "@reverse", "@set", "@type", "@value"];

static SCOPED: LazyLock<HashSet<&str>> = LazyLock::new(|| {
    let terms = BUILT_IN.iter().flat_map(|context| &context.terms);
    terms.filter(|term| term.scoped).map(|term| term.name.as_str()).collect()
});

/// The keys under which a string may be read as an IRI.
static OF_IRIS: LazyLock<HashSet<&str>> = LazyLock::new(|| {
    let terms = BUILT_IN.iter().flat_map(|context| &context.terms).filter(|term| {
        matches!(term.meaning.as_str(), "@id" | "@type")
            || matches!(term.coercion.as_deref(), Some("@id" | "@vocab"))
    });
    terms.map(|term| term.name.as_str()).chain(["@id", "@set", "@type"]).collect()
});

/// The processor decodes an IRI's escapes to compare it, and panics unless that gives UTF-8.
fn check_escapes(iri: &str) -> Result<(), Error> {
    let mut decoded = Vec::new();
    for part in iri.as_bytes().split(|byte| *byte == b'%').skip(1) {
        let escape = part.split_at_checked(2);
        match escape.and_then(|(digits, rest)| Some((hex::decode(digits).ok()?, rest))) {
            Some((byte, rest)) => decoded.extend(byte.iter().chain(rest)),
            None => decoded.push(b'%'),
        }
    }
    let refusal = |_| Error::JsonLd(format!("the escapes in {} are not UTF-8", quote(iri)));
    String::from_utf8(decoded).map(drop).map_err(refusal)
}

struct Survey {
    contexts: Meter,
    /// The processor copies the whole active context for each of these.
    scopes: Meter,
    values: Meter,
    text: Meter,
    scalars: usize,
}

/// Checks a document's contexts, keywords and size. Returns how many strings, numbers and
/// booleans must reach its RDF.
pub(crate) fn survey(document: &Map<String, Value>) -> Result<usize, Error> {
    let mut survey = Survey {
        contexts: Meter::new(20, "contexts"),
        scopes: Meter::new(96, "objects and uses of scoped terms"),
        values: Meter::new(1024, "values"),
        text: Meter::new(256 * 1024, "bytes of text"),
        scalars: 0,
    };
    survey.object(document, 1)?;
    Ok(survey.scalars)
}

impl Survey {
    fn object(&mut self, object: &Map<String, Value>, depth: usize) -> Result<(), Error> {
        self.scopes.add(1)?;
        let before = self.scalars;
        for (key, value) in object {
            self.text.add(key.len())?;
            if key == "@context" {
                self.scopes.add(1)?;
                for entry in items(value) {
                    self.contexts.add(1)?;
                    if let Entry::Vocabulary(iri) = Entry::read(entry)? {
                        check_escapes(iri)?;
                    }
                }
                continue;
            }
            if key.starts_with('@') && !KEYWORDS.contains(&key.as_str()) {
                return Err(Error::JsonLd(format!("the keyword {} is not supported", quote(key))));
            }
            // The processor compares IRIs in normal form, so it would merge two such properties.
            if key.contains('%') || key.split('/').any(|part| matches!(part, "." | "..")) {
                return Err(Error::JsonLd(format!("the key {} is not in normal form", quote(key))));
            }
            self.value(key, value, depth + 1)?;
        }
        if object.contains_key("@value") {
            // Its type or language is a part of the one literal.
            self.scalars = before + 1;
        }
        Ok(())
    }

    fn value(&mut self, key: &str, value: &Value, depth: usize) -> Result<(), Error> {
        at_most(depth, MAX_DEPTH, "levels of nesting")?;
        self.values.add(1)?;
        self.scopes.add(SCOPED.contains(key).into())?;
        match value {
            Value::Null => {
                return Err(Error::JsonLd(format!("the null in {} would be dropped", quote(key))));
            }
            Value::Object(object) => return self.object(object, depth),
            Value::Array(array) => {
                return array.iter().try_for_each(|item| self.value(key, item, depth + 1));
            }
            Value::String(text) => {
                self.text.add(text.len())?;
                self.scopes.add(SCOPED.contains(text.as_str()).into())?;
                if OF_IRIS.contains(key) {
                    check_escapes(text)?;
                }
            }
            Value::Number(number) => self.text.add(number.as_str().len())?,
            Value::Bool(_) => {}
        }
        self.scalars += 1;
        Ok(())
    }
}

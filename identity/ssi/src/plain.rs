//! Makes it safe to read as JSON a document whose signature covers only its RDF.
//!
//! JSON-LD has many ways to write the same statements, and the holder may choose among them. These
//! rules leave one name and one place for each. A term counts if any of the document's contexts
//! defines it in any scope, which can only refuse more.

use std::collections::{HashMap, HashSet};
use std::sync::LazyLock;

use serde_json::{Map, Value};

use crate::contexts::{BUILT_IN, CREDENTIALS_V1, CREDENTIALS_V2, Entry, Term, items};
use crate::error::{child, quote};
use crate::{Error, number, survey};

/// The one name for each IRI or keyword that a built-in context has a term for.
static NAMES: LazyLock<HashMap<&str, &str>> = LazyLock::new(|| {
    let terms = BUILT_IN.iter().flat_map(|context| &context.terms);
    terms.rev().map(|term| (term.meaning.as_str(), term.name.as_str())).collect()
});

#[derive(Default)]
struct Check<'a> {
    terms: HashMap<&'static str, Vec<&'static Term>>,
    vocabularies: Vec<&'a str>,
    /// Every place at which each id appears.
    mentions: HashMap<&'a str, Vec<Mention>>,
}

struct Mention {
    pointer: String,
    /// Whether anything is said here beside the id.
    describes: bool,
}

/// Refuses a document that a holder could have rewritten, keeping its RDF, so that it reads
/// differently. Call it on all that goes to [`canonical_nquads`](crate::canonical_nquads) and is
/// then read, a proof's options included.
///
/// Honest issuers differ in four things, so the holder can still change them:
///
/// - the order of an array;
/// - a lone value, or an array of that one value;
/// - an IRI as a string, or as `{"id": IRI}`, where a term takes IRIs;
/// - the context list, where no name changes, and an empty array, which can be removed.
///
/// So take a member of an unexpected shape as an error, never as absent, and give no meaning to
/// an order, to the context list, or to the difference between an empty array and none.
pub fn check_plain(document: &Map<String, Value>) -> Result<(), Error> {
    survey::survey(document)?;
    let mut check = Check::default();
    check.contexts(document)?;
    check.node(document, "")?;
    check.places(document)
}

fn require(holds: bool, pointer: &str, why: &'static str) -> Result<(), Error> {
    if holds { Ok(()) } else { Err(Error::NotPlain { pointer: quote(pointer), why }) }
}

impl<'a> Check<'a> {
    fn contexts(&mut self, document: &'a Map<String, Value>) -> Result<(), Error> {
        const AT: &str = "/@context";
        let entries = document.get("@context").map(items).unwrap_or_default();
        // These two protect `id` and `type`, which the other rules rely on.
        let first = entries.first().and_then(Value::as_str);
        let based = matches!(first, Some(CREDENTIALS_V1 | CREDENTIALS_V2));
        require(based, AT, "the first context must be that of VC 1.1 or 2.0")?;
        // VC 1.1 reserves the dates of 2.0 under the same IRIs, but its readers ignore them.
        let downgraded = first == Some(CREDENTIALS_V1)
            && (document.contains_key("validFrom") || document.contains_key("validUntil"))
            && !document.contains_key("issuanceDate");
        require(!downgraded, AT, "a credential with the dates of VC 2.0 must have its context")?;

        for entry in entries {
            match Entry::read(entry)? {
                Entry::Vocabulary(iri) => self.vocabularies.push(iri),
                Entry::BuiltIn(context) => {
                    self.vocabularies.extend(context.vocabularies.iter().map(String::as_str));
                    for term in &context.terms {
                        self.terms.entry(&term.name).or_default().push(term);
                    }
                }
            }
        }
        self.vocabularies.iter().try_for_each(|iri| {
            require(iri.ends_with(['#', '/']), AT, "a vocabulary must end in `#` or `/`")?;
            self.written_out(iri, AT)
        })
    }

    fn node(&mut self, node: &'a Map<String, Value>, at: &str) -> Result<(), Error> {
        for (key, value) in node {
            if at.is_empty() && key == "@context" {
                continue;
            }
            let member = child(at, key);
            self.name(key, &member)?;
            match value {
                Value::String(id) if key == "id" => self.mention(id, at, node.len() > 1)?,
                Value::Array(array) => self.array(key, array, &member)?,
                _ => self.value(key, value, &member)?,
            }
        }
        Ok(())
    }

    fn array(&mut self, key: &str, array: &'a [Value], at: &str) -> Result<(), Error> {
        require(!array.is_empty(), at, "an empty array is not signed")?;
        let mut seen = HashSet::new();
        for (index, item) in array.iter().enumerate() {
            let at = format!("{at}/{index}");
            // Objects without an id are distinct nodes, however alike.
            let identity = item.get("id").unwrap_or(item);
            let first = identity.is_object() || seen.insert(identity);
            require(first, &at, "a repeated value is signed only once")?;
            self.value(key, item, &at)?;
        }
        Ok(())
    }

    fn value(&mut self, key: &str, value: &'a Value, at: &str) -> Result<(), Error> {
        let terms = self.terms.get(key).into_iter().flatten();
        let coercions: Vec<&str> = terms.filter_map(|term| term.coercion.as_deref()).collect();
        if key == "type" || coercions.contains(&"@vocab") {
            return self.name(value.as_str().unwrap_or_default(), at);
        }
        match value {
            Value::Object(node) => self.node(node, at),
            Value::Array(_) => require(false, at, "an array in an array is signed as if flat"),
            Value::Number(n) => require(
                number::is_shortest(n.as_str()),
                at,
                "a number must be in its simplest form",
            ),
            Value::String(id) if coercions.contains(&"@id") => self.mention(id, at, false),
            Value::String(text) if !coercions.is_empty() => {
                let quoted = text.parse::<f64>().is_ok() || text.parse::<bool>().is_ok();
                require(!quoted, at, "a typed number or boolean must not be in quotes")
            }
            _ => Ok(()),
        }
    }

    /// A key or a type. With no delimiter in it, there is one way to split its IRI.
    fn name(&self, name: &str, at: &str) -> Result<(), Error> {
        let simple = name.starts_with(|c: char| c.is_alphanumeric() || c == '_')
            && name.chars().all(|c| c.is_alphanumeric() || matches!(c, '_' | '-' | '.'));
        require(simple, at, "a name must be a simple term, not a keyword or an IRI")?;
        let defined = self.terms.get(name).into_iter().flatten().map(|term| term.meaning.clone());
        let implied = self.vocabularies.iter().map(|vocabulary| format!("{vocabulary}{name}"));
        let mut meanings = defined.chain(implied);
        let usual = meanings.all(|iri| NAMES.get(iri.as_str()).is_none_or(|usual| *usual == name));
        require(usual, at, "this is an alias for what has another name")
    }

    fn written_out(&self, iri: &str, at: &str) -> Result<(), Error> {
        let (scheme, rest) = iri.split_once(':').unwrap_or_default();
        require(scheme != "_", at, "a blank node's id is not signed")?;
        let compact = self.terms.contains_key(scheme) && !rest.starts_with("//");
        require(!compact, at, "an IRI must be written in full")
    }

    fn mention(&mut self, id: &'a str, at: &str, describes: bool) -> Result<(), Error> {
        self.written_out(id, at)?;
        self.mentions.entry(id).or_default().push(Mention { pointer: at.into(), describes });
        Ok(())
    }

    /// What is said of a node can be moved to any other mention of it, or the node made the root.
    /// A credential's subject is often its issuer too, so that has one fixed place.
    fn places(&self, document: &Map<String, Value>) -> Result<(), Error> {
        let subjects: Vec<String> = match document.get("credentialSubject") {
            Some(Value::Array(all)) => {
                (0..all.len()).map(|index| format!("/credentialSubject/{index}")).collect()
            }
            _ => vec!["/credentialSubject".into()],
        };
        let repeated = self.mentions.values().filter(|mentions| mentions.len() > 1);
        let movable = repeated.flatten().filter(|m| m.describes && !subjects.contains(&m.pointer));
        match movable.map(|mention| &mention.pointer).min() {
            Some(at) => require(false, at, "a node that is described here appears elsewhere too"),
            None => Ok(()),
        }
    }
}

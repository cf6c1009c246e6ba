//! Turns expanded JSON-LD into RDF statements.
//!
//! `ssi`'s own conversion skips what it cannot express, and writes numbers and control characters
//! otherwise than issuers do. Here whatever cannot be expressed is an error.

use std::collections::{BTreeSet, HashMap};

use ssi_json_ld::object::Literal;
use ssi_json_ld::{ExpandedDocument, Id, Node, Object, ValidId, Value};

use crate::error::quote;
use crate::meter::Meter;
use crate::{Error, number};

const RDF_TYPE: &str = "<http://www.w3.org/1999/02/22-rdf-syntax-ns#type>";
const XSD_BOOLEAN: &str = "http://www.w3.org/2001/XMLSchema#boolean";
const XSD_STRING: &str = "http://www.w3.org/2001/XMLSchema#string";

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Term {
    Blank(usize),
    /// An IRI or a literal, as N-Quads writes it.
    Written(String),
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Quad {
    pub(crate) subject: Term,
    pub(crate) predicate: String,
    pub(crate) object: Term,
    pub(crate) graph: Option<Term>,
}

struct Dataset {
    quads: Vec<Quad>,
    /// A long IRI is repeated in every statement about it.
    size: Meter,
    labels: HashMap<String, usize>,
    blanks: usize,
    scalars: usize,
}

/// The statements of a document whose JSON held `scalars` strings, numbers and booleans.
pub(crate) fn of(document: &ExpandedDocument, scalars: usize) -> Result<BTreeSet<Quad>, Error> {
    let size = Meter::new(512 * 1024, "bytes of RDF");
    let mut dataset =
        Dataset { quads: vec![], size, labels: HashMap::new(), blanks: 0, scalars: 0 };
    for object in document.objects() {
        dataset.root(object.as_node(), None)?;
    }
    // Even in its strict mode the processor drops some values without a word.
    if dataset.scalars != scalars {
        return Err(Error::JsonLd(
            "a value would be dropped, such as an id that looks like a keyword".into(),
        ));
    }
    Ok(dataset.quads.into_iter().collect())
}

impl Dataset {
    /// Something that no property points to, which leaves no trace unless it is described.
    fn root(&mut self, node: Option<&Node>, graph: Option<&Term>) -> Result<(), Error> {
        let before = self.quads.len();
        node.map(|node| self.node(node, graph)).transpose()?;
        if self.quads.len() == before {
            return Err(Error::JsonLd("a graph's member says nothing and would be dropped".into()));
        }
        Ok(())
    }

    fn node(&mut self, node: &Node, graph: Option<&Term>) -> Result<Term, Error> {
        let subject = match &node.id {
            Some(id) => self.id(id)?,
            None => self.blank(None),
        };
        for class in node.types() {
            let class = self.id(class)?;
            self.add(subject.clone(), RDF_TYPE.into(), class, graph)?;
        }
        for (property, objects) in node.properties.iter() {
            let predicate = iri(property)?;
            for object in objects {
                let object = self.object(object, graph)?;
                self.add(subject.clone(), predicate.clone(), object, graph)?;
            }
        }
        for (property, others) in node.reverse_properties.iter().flat_map(|all| all.iter()) {
            for other in others {
                let other = self.node(other, graph)?;
                self.add(other, iri(property)?, subject.clone(), graph)?;
            }
        }
        for member in node.graph.iter().flatten() {
            self.root(member.as_node(), Some(&subject))?;
        }
        for included in node.included.iter().flatten() {
            self.root(Some(included), graph)?;
        }
        Ok(subject)
    }

    fn object(&mut self, object: &Object, graph: Option<&Term>) -> Result<Term, Error> {
        match object {
            Object::Node(node) => self.node(node, graph),
            Object::Value(value) => {
                self.scalars += 1;
                literal(value).map(Term::Written)
            }
            Object::List(_) => Err(Error::JsonLd("ordered lists are not supported".into())),
        }
    }

    fn id(&mut self, id: &Id) -> Result<Term, Error> {
        self.scalars += 1;
        match id {
            Id::Valid(ValidId::Blank(label)) => Ok(self.blank(Some(label.as_str()))),
            _ => iri(id).map(Term::Written),
        }
    }

    fn blank(&mut self, label: Option<&str>) -> Term {
        self.blanks += 1;
        let fresh = self.blanks;
        Term::Blank(label.map_or(fresh, |label| *self.labels.entry(label.into()).or_insert(fresh)))
    }

    fn add(
        &mut self,
        subject: Term,
        predicate: String,
        object: Term,
        graph: Option<&Term>,
    ) -> Result<(), Error> {
        self.size.add(predicate.len())?;
        for term in [&subject, &object].into_iter().chain(graph) {
            if let Term::Written(text) = term {
                self.size.add(text.len())?;
            }
        }
        self.quads.push(Quad { subject, predicate, object, graph: graph.cloned() });
        Ok(())
    }
}

fn iri(id: &Id) -> Result<String, Error> {
    match id {
        Id::Valid(ValidId::Iri(iri)) => Ok(format!("<{iri}>")),
        _ => Err(Error::JsonLd(format!("{} is not an absolute IRI", quote(id.as_str())))),
    }
}

fn literal(value: &Value) -> Result<String, Error> {
    let unsupported = |what| Err(Error::JsonLd(format!("{what} is not supported")));
    let (literal, datatype) = match value {
        Value::Literal(literal, datatype) => (literal, datatype.as_ref().map(|iri| iri.as_str())),
        Value::LangString(text) => {
            return match text.language().and_then(|tag| tag.as_well_formed()) {
                Some(tag) => {
                    Ok(format!("{}@{}", escape(text.as_str()), tag.as_str().to_lowercase()))
                }
                None => unsupported("a malformed language tag"),
            };
        }
        Value::Json(_) => return unsupported("a JSON literal"),
    };
    let (text, natural) = match literal {
        Literal::Null => return unsupported("a null value"),
        Literal::Boolean(truth) => (truth.to_string(), XSD_BOOLEAN),
        Literal::Number(n) => number::literal(n.as_str(), datatype == Some(number::XSD_DOUBLE))?,
        Literal::String(text) => (text.to_string(), XSD_STRING),
    };
    Ok(match datatype.unwrap_or(natural) {
        XSD_STRING => escape(&text),
        datatype => format!("{}^^<{datatype}>", escape(&text)),
    })
}

/// A string in canonical N-Quads.
fn escape(text: &str) -> String {
    let mut out = String::from('"');
    for c in text.chars() {
        match c {
            '"' | '\\' => out.extend(['\\', c]),
            '\u{8}' => out.push_str("\\b"),
            '\t' => out.push_str("\\t"),
            '\n' => out.push_str("\\n"),
            '\u{c}' => out.push_str("\\f"),
            '\r' => out.push_str("\\r"),
            _ if c.is_ascii_control() => out.push_str(&format!("\\u{:04X}", u32::from(c))),
            _ => out.push(c),
        }
    }
    out + "\""
}

//! Why a document was refused.

/// Why a document was refused. Text taken from the document is escaped and cut short.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// It names a context that is not built in.
    #[error("the context {0} is not built in, and none is fetched")]
    UnknownContext(String),
    /// It defines terms of its own.
    #[error(r#"a context must be a built-in URL or exactly {{"@vocab": IRI}}"#)]
    InlineContext,
    /// It would cost too much to process.
    #[error("the document is too complex: the limit is {limit} {what}")]
    TooComplex {
        /// What was counted.
        what: &'static str,
        /// How many are allowed.
        limit: usize,
    },
    /// It is not JSON-LD, or a part of it would not reach the RDF that is signed.
    #[error("the document cannot be turned into RDF: {0}")]
    JsonLd(String),
    /// Its RDF could be written as JSON that reads differently.
    #[error("the document is not plain JSON at {pointer}: {why}")]
    NotPlain {
        /// The JSON pointer of the member, in quotes.
        pointer: String,
        /// The rule that it breaks.
        why: &'static str,
    },
    /// An SD-JWT's payload and disclosures do not fit together.
    #[error("the SD-JWT is invalid: {0}")]
    Disclosure(String),
}

pub(crate) fn quote(text: &str) -> String {
    const MAX_CHARS: usize = 120;
    let mut chars = text.chars();
    let start: String = chars.by_ref().take(MAX_CHARS).collect();
    format!("`{}{}`", start.escape_debug(), if chars.next().is_some() { "…" } else { "" })
}

/// Extends a JSON pointer by one key.
pub(crate) fn child(pointer: &str, key: &str) -> String {
    format!("{pointer}/{}", key.replace('~', "~0").replace('/', "~1"))
}

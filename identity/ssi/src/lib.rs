//! What a signature covers in a JSON-LD credential or an SD-JWT. No signature is checked here.
//!
//! `ssi` supplies JSON-LD expansion and the W3C contexts. Nothing is ever fetched.

#![forbid(unsafe_code)]

mod contexts;
mod disclosure;
mod error;
mod expansion;
mod meter;
mod number;
mod plain;
mod quads;
mod rdfc;
mod survey;

use serde_json::{Map, Value};

pub use disclosure::{Disclosed, disclose, sd_hash};
pub use error::Error;
pub use plain::check_plain;
pub use rdfc::Hash;

/// The RDFC-1.0 form of a JSON-LD document, as `eddsa-rdfc-2022` and `ecdsa-rdfc-2019` hash it.
///
/// Contexts must be built in, or be exactly `{"@vocab": IRI}`. Whatever would be left out of the
/// RDF is an error. The work is bounded but takes milliseconds, so keep it off async threads.
pub fn canonical_nquads(document: &Map<String, Value>, hash: Hash) -> Result<String, Error> {
    let scalars = survey::survey(document)?;
    let quads = expansion::expand(document, |expanded| quads::of(expanded, scalars))?;
    rdfc::canonicalize(&quads, hash)
}

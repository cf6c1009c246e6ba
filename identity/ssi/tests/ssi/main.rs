//! What a signature covers, and everything that is refused because it would not.

#![allow(clippy::unwrap_used, clippy::indexing_slicing)]

mod bounds;
mod canonical;
mod disclosures;
mod plain;

use lazaret_ssi::{Error, Hash, canonical_nquads};
use serde_json::{Value, json};

const V2: &str = "https://www.w3.org/ns/credentials/v2";
const VOCABULARY: &str = "https://example.com/terms#";

/// A credential that says `claims` about one subject.
fn about(mut claims: Value) -> Value {
    claims["id"] = json!("did:example:holder");
    json!({
        "@context": [V2, { "@vocab": VOCABULARY }],
        "id": "urn:example:1",
        "type": ["VerifiableCredential"],
        "issuer": "did:example:issuer",
        "validUntil": "2030-01-01T00:00:00Z",
        "credentialSubject": claims,
    })
}

/// A document with no terms but the vocabulary's.
fn bare(mut members: Value) -> Value {
    members["@context"] = json!({ "@vocab": VOCABULARY });
    members
}

fn canonical(document: &Value) -> Result<String, Error> {
    canonical_nquads(document.as_object().unwrap(), Hash::Sha256)
}

#[track_caller]
fn refused<T: std::fmt::Debug>(result: Result<T, Error>, cause: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(cause), "`{message}` does not say `{cause}`");
}

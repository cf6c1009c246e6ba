//! What ANP adds to the standards that it builds on.

mod challenge;
mod legacy;
mod listing;

use chrono::{DateTime, Utc};
use serde_json::{Map, Value};

pub use challenge::{challenged_nonce, sign_request};
pub use legacy::LegacyHeader;
pub use listing::{Listing, bound_did};

use crate::data_integrity::{self, Subject};
use crate::{Error, Jwk};

/// The name of ANP's scheme in `Authorization` and `WWW-Authenticate`.
pub const SCHEME: &str = "DIDWba";

/// Checks that `key` made the `eddsa-jcs-2022` proof of `signed`, under whatever name.
pub fn verify_proof(
    signed: &Map<String, Value>,
    key: &Jwk,
    now: DateTime<Utc>,
) -> Result<(), Error> {
    let signer = |_: &str| key.clone().into_curve_key();
    data_integrity::verify_by(signed, signer, Subject::Anp, now).map(drop)
}

/// What follows the scheme in a header's value, if the scheme is ANP's.
fn after_scheme(header: &str) -> Option<&str> {
    let (scheme, rest) = header.trim().split_once(' ')?;
    scheme.eq_ignore_ascii_case(SCHEME).then_some(rest)
}

/// Reads `name="value", …`, with the names in lower case. `None` if a name comes twice.
fn parameters(mut rest: &str) -> Option<Vec<(String, &str)>> {
    const MOST: usize = 16;
    let mut found = Vec::new();
    while !rest.is_empty() {
        let (name, after) = rest.split_once('=')?;
        let (value, after) = match after.strip_prefix('"') {
            Some(quoted) => quoted.split_once('"')?,
            None => after.split_at(after.find(',').unwrap_or(after.len())),
        };
        let name = name.trim().to_ascii_lowercase();
        if found.len() == MOST || found.iter().any(|(seen, _)| *seen == name) {
            return None;
        }
        found.push((name, value));
        rest = match after.trim() {
            "" => "",
            more => more.strip_prefix(',')?,
        };
    }
    Some(found)
}

//! Identity's checks, each against input that only that check refuses.

#![allow(clippy::unwrap_used, clippy::indexing_slicing)]

mod anp;
mod chains;
mod credentials;
mod dids;
mod documents;
mod dpop;
mod issuing;
mod jwts;
mod keys;
mod presentations;
mod proofs;
mod requests;
mod sd_jwts;
mod sealing;
mod status;
mod tokens;

use chrono::{DateTime, TimeDelta, Utc};
use lazaret_identity::SigningKey;

fn key(seed: u8) -> SigningKey {
    SigningKey::from_seed(&[seed; 32]).unwrap()
}

fn at(seconds: i64) -> DateTime<Utc> {
    "2026-06-01T00:00:00Z".parse::<DateTime<Utc>>().unwrap() + TimeDelta::seconds(seconds)
}

/// Asserts a refusal for this cause, so that no other check can stand in for the one under test.
#[track_caller]
fn refused<T: std::fmt::Debug>(result: Result<T, lazaret_identity::Error>, cause: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(cause), "`{message}` does not say `{cause}`");
}

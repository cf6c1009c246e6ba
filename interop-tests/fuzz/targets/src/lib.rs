//! What must hold of each parser whatever its input, and valid inputs to start from.
//!
//! A target is a few related parsers, and an input's first byte chooses among them. Where a
//! signature would stop every mutation, one parser takes the input as it is, and another has it
//! signed first.

// The files that are included from the hub bring unit tests, which are the hub's to run.
#![cfg(not(test))]
#![forbid(unsafe_code)]
#![allow(clippy::unwrap_used, clippy::indexing_slicing, reason = "a panic is how a check fails")]

mod a2a_requests;
mod agent_cards;
mod cloud_tokens;
mod credentials;
mod dids;
mod egress_rules;
mod evidence;
mod gpu_evidence;
mod guest_messages;
mod hub;
mod hub_bodies;
mod images;
mod json;
mod kernels;
mod log_bundles;
mod measurements;
mod model_calls;
mod names;
mod request_signatures;
mod seals;
mod tokens;
mod unpacking;
mod websockets;

use std::fmt::{Debug, Display};
use std::str::FromStr;
use std::sync::LazyLock;

use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::rsa::KeySize;
use aws_lc_rs::signature::{KeyPair, RSA_PKCS1_SHA256, RsaKeyPair};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use chrono::{DateTime, Utc};
use hub::{config, refusal, state, tasks, text};
use lazaret_identity::SigningKey;
use serde_json::Value;

/// A function that makes valid inputs, and one that checks any input. That gives `Some` if the input
/// was accepted, and panics if a promise was broken.
type Parser = (fn() -> Seeds, fn(&[u8]) -> Option<()>);
type Seeds = Vec<Vec<u8>>;

const TARGETS: [(&str, &[Parser]); 22] = [
    ("a2a_requests", a2a_requests::PARSERS),
    ("agent_cards", agent_cards::PARSERS),
    ("cloud_tokens", cloud_tokens::PARSERS),
    ("credentials", credentials::PARSERS),
    ("dids", dids::PARSERS),
    ("egress_rules", egress_rules::PARSERS),
    ("evidence", evidence::PARSERS),
    ("gpu_evidence", gpu_evidence::PARSERS),
    ("guest_messages", guest_messages::PARSERS),
    ("hub_bodies", hub_bodies::PARSERS),
    ("images", images::PARSERS),
    ("json", json::PARSERS),
    ("kernels", kernels::PARSERS),
    ("linked_data", json::LINKED_DATA),
    ("log_bundles", log_bundles::PARSERS),
    ("measurements", measurements::PARSERS),
    ("model_calls", model_calls::PARSERS),
    ("names", names::PARSERS),
    ("request_signatures", request_signatures::PARSERS),
    ("seals", seals::PARSERS),
    ("tokens", tokens::PARSERS),
    ("websockets", websockets::PARSERS),
];

/// The name of each target.
pub fn names() -> impl Iterator<Item = &'static str> {
    TARGETS.into_iter().map(|(name, _)| name)
}

/// Checks one input, and says whether it was accepted.
pub fn check(target: &str, input: &[u8]) -> bool {
    let Some((choice, input)) = input.split_first() else { return false };
    let parsers = parsers(target);
    parsers[usize::from(*choice) % parsers.len()].1(input).is_some()
}

/// Writes the target's seeds into the folder that `LAZARET_FUZZ_SEEDS` names, if it is set.
pub fn write_seeds(target: &str) {
    let Some(folder) = std::env::var_os("LAZARET_FUZZ_SEEDS") else { return };
    for (number, seed) in seeds(target).iter().enumerate() {
        std::fs::write(std::path::Path::new(&folder).join(format!("seed-{number}")), seed).unwrap();
    }
}

fn parsers(target: &str) -> &'static [Parser] {
    TARGETS.iter().find(|(name, _)| *name == target).unwrap().1
}

/// Inputs that the target accepts.
pub fn seeds(target: &str) -> Seeds {
    (0..).zip(parsers(target)).flat_map(|(choice, (seeds, _))| after(choice, seeds())).collect()
}

/// Each seed with a byte before it.
fn after(choice: u8, seeds: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Seeds {
    seeds.into_iter().map(|seed| [&[choice], seed.as_ref()].concat()).collect()
}

fn texts(seeds: impl IntoIterator<Item = impl ToString>) -> Seeds {
    seeds.into_iter().map(|seed| seed.to_string().into_bytes()).collect()
}

fn text(input: &[u8]) -> Option<&str> {
    std::str::from_utf8(input).ok()
}

/// Parses the input, and checks that what it prints is read as the same again.
fn round_trip<T: FromStr<Err: Debug> + Display + PartialEq + Debug>(input: &[u8]) -> Option<T> {
    let value: T = text(input)?.parse().ok()?;
    assert_eq!(value.to_string().parse::<T>().unwrap(), value);
    Some(value)
}

fn key(number: usize) -> &'static SigningKey {
    static KEYS: LazyLock<[SigningKey; 4]> =
        LazyLock::new(|| [0, 1, 2, 3].map(|seed| SigningKey::from_seed(&[seed; 32]).unwrap()));
    &KEYS[number]
}

static RSA: LazyLock<RsaKeyPair> =
    LazyLock::new(|| RsaKeyPair::generate(KeySize::Rsa2048).unwrap());

fn rsa_modulus() -> String {
    base64url(&RSA.public_key().as_ref()[9..][..256])
}

fn rsa_signature(message: &[u8]) -> Vec<u8> {
    let mut signature = vec![0; 256];
    RSA.sign(&RSA_PKCS1_SHA256, &SystemRandom::new(), message, &mut signature).unwrap();
    signature
}

fn words(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

const NOW: DateTime<Utc> = DateTime::from_timestamp(1_800_000_000, 0).unwrap();

fn base64url(bytes: impl AsRef<[u8]>) -> String {
    URL_SAFE_NO_PAD.encode(bytes)
}

/// Takes a header and claims on a line each, and has key 1 sign them as a compact JWS.
fn signed_token(input: &[u8]) -> Option<String> {
    let (header, claims) = text(input)?.split_once('\n')?;
    let signed = format!("{}.{}", base64url(header), base64url(claims));
    Some(format!("{signed}.{}", base64url(key(1).sign(signed.as_bytes()))))
}

/// The input for [`signed_token`].
fn token_parts(typ: &str, claims: &Value) -> Vec<u8> {
    let header = serde_json::json!({ "alg": "EdDSA", "kid": key(1).key_id(), "typ": typ });
    format!("{header}\n{claims}").into()
}

//! The document of a `did:web` or `did:wba`: which keys speak for it, and for what.

use std::sync::{Arc, Mutex, PoisonError};

use chrono::{DateTime, Utc};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::data_integrity::{self, Subject};
use crate::error::quote;
use crate::public_key::base58;
use crate::{Curve, Did, Error, Jwk, PublicKey, SigningKey, anp, json};

pub(crate) const AUTHENTICATION: &str = "authentication";
pub(crate) const ASSERTION: &str = "assertionMethod";
pub(crate) const CONTEXT: [&str; 3] = [
    "https://www.w3.org/ns/did/v1",
    "https://w3id.org/security/data-integrity/v2",
    "https://w3id.org/security/multikey/v1",
];

/// A key's id as it was asked for, the purpose, and the key.
type Found = (String, &'static str, PublicKey);

/// A document that belongs to its DID and is in force. Fetching it is the caller's part.
#[derive(Debug, Clone)]
pub struct Document {
    did: Did,
    members: Map<String, Value>,
    /// The keys that have been found, since every signed request asks for one.
    found: Arc<Mutex<Vec<Found>>>,
}

impl Document {
    /// The largest document that is read, in bytes.
    pub const MAX_SIZE: usize = 64 * 1024;

    /// Checks the bytes that were fetched from the DID's own URL.
    pub fn check(did: &Did, bytes: &[u8], now: DateTime<Utc>) -> Result<Self, Error> {
        let problem = |what: &str| Error::Document(format!("the document of {did} {what}"));
        if bytes.len() > Self::MAX_SIZE {
            return Err(problem("is too large"));
        }
        let members: Map<_, _> =
            json::parse(bytes).map_err(|cause| problem(&format!("cannot be read: {cause}")))?;
        let text = |name: &str| members.get(name).and_then(Value::as_str);
        if text("id") != Some(did.as_str()) {
            return Err(problem(&format!("has the id {}", quote(text("id").unwrap_or_default()))));
        }
        if members.get("deactivated").is_some_and(|flag| *flag != false) {
            return Err(Error::Deactivated {
                successor: text("successorDid").and_then(|next| next.parse().ok()),
            });
        }
        let document = Self { did: did.clone(), members, found: Arc::default() };
        if let Some(thumbprint) = did.bound_thumbprint() {
            let (_, key) = (document.verify_assertion(&document.members, now))
                .map_err(|cause| problem(&format!("is not proved by its key: {cause}")))?;
            if key.ed25519_thumbprint() != thumbprint {
                return Err(problem("is proved by another key than the one in the DID"));
            }
        }
        Ok(document)
    }

    /// The document that a `did:key` or `did:jwk` stands for.
    pub fn implied(did: &Did) -> Result<Self, Error> {
        Ok(Self { did: did.clone(), members: listing(did, &did.key()?), found: Arc::default() })
    }

    /// A document that lists only this key, for its owner to check its own signatures by.
    pub fn of_key(key: &SigningKey) -> Self {
        let members = listing_as(key.did(), key.key_id(), key.public());
        Self { did: key.did().clone(), members, found: Arc::default() }
    }

    /// Writes the document of a new `did:web` for `key`. `location` is a host, with any port and
    /// path.
    pub fn write_web(location: &str, key: &SigningKey) -> Result<(Did, Value), Error> {
        let did = Did::web(location)?;
        let document = listing(&did, key.public());
        Ok((did, document.into()))
    }

    /// Writes the document of a new `did:wba` that is bound to `key`, with its proof.
    pub fn write_wba(
        location: &str,
        key: SigningKey,
        now: DateTime<Utc>,
    ) -> Result<(Did, Value), Error> {
        let did = anp::bound_did(location, key.public())?;
        let document =
            data_integrity::sign(listing(&did, key.public()), &key.known_as(&did.key_id())?, now)?;
        Ok((did, document.into()))
    }

    /// Its members, which [`Self::check`] takes again as JSON.
    pub fn members(&self) -> &Map<String, Value> {
        &self.members
    }

    /// Whose document it is.
    pub fn did(&self) -> &Did {
        &self.did
    }

    /// The key with this id, if the document lists it under `authentication`.
    pub fn authentication_key(&self, key_id: &str) -> Result<PublicKey, Error> {
        self.key(key_id, AUTHENTICATION)
    }

    /// The key with this id, if the document lists it under `assertionMethod`.
    pub fn assertion_key(&self, key_id: &str) -> Result<PublicKey, Error> {
        self.key(key_id, ASSERTION)
    }

    /// Checks that this DID asserts `signed` with an `eddsa-jcs-2022` proof, spelt as the W3C or
    /// as the ANP SDK does. Returns the key and its id.
    pub fn verify_assertion(
        &self,
        signed: &Map<String, Value>,
        now: DateTime<Utc>,
    ) -> Result<(String, PublicKey), Error> {
        data_integrity::verify_by(signed, |id| self.assertion_key(id), Subject::Anp, now)
    }

    pub(crate) fn key(&self, key_id: &str, purpose: &'static str) -> Result<PublicKey, Error> {
        let mut found = self.found.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((.., key)) =
            found.iter().find(|(id, listed, _)| id == key_id && *listed == purpose)
        {
            return Ok(key.clone());
        }
        self.find(key_id, purpose).inspect(|key| found.push((key_id.into(), purpose, key.clone())))
    }

    /// The key for a signature that names none. Trying several would let one key pass for another.
    pub(crate) fn only_key(&self, purpose: &'static str) -> Result<PublicKey, Error> {
        let listed = json::one_or_many(self.members.get(purpose));
        let [entry] = listed else {
            let (did, count) = (&self.did, listed.len());
            return Err(Error::UnlistedKey(format!(
                "the JWT has no `kid`, and {did} lists {count} keys under `{purpose}`"
            )));
        };
        self.key(entry.get("id").unwrap_or(entry).as_str().unwrap_or_default(), purpose)
    }

    /// Only the key that is asked for is read, so the document may hold others of any kind.
    fn find(&self, key_id: &str, purpose: &str) -> Result<PublicKey, Error> {
        let problem = |what: &str| Error::UnlistedKey(format!("the key {} {what}", quote(key_id)));
        let fragment = |id: &'_ str| {
            id.strip_prefix(self.did.as_str()).unwrap_or(id).strip_prefix('#').map(String::from)
        };
        let wanted = fragment(key_id).ok_or_else(|| problem("belongs to another DID"))?;
        let is_wanted = |entry: &&Value| {
            entry.get("id").unwrap_or(entry).as_str().and_then(fragment).as_ref() == Some(&wanted)
        };
        let entries = |name: &str| {
            self.members.get(name).and_then(Value::as_array).into_iter().flatten().filter(is_wanted)
        };

        let listed: Vec<_> = entries(purpose).collect();
        if listed.is_empty() {
            return Err(problem(&format!("is not listed under `{purpose}`")));
        }
        let mut methods = listed
            .into_iter()
            .chain(entries("verificationMethod"))
            .filter(|entry| entry.is_object());
        let method = methods.next().ok_or_else(|| problem("is listed, and never defined"))?;
        if methods.any(|other| other != method) {
            return Err(problem("is defined twice"));
        }
        material(method).map_err(|cause| problem(&format!("cannot be used: {cause}")))
    }
}

fn material(method: &Value) -> Result<PublicKey, Error> {
    let text = |name: &str| method.get(name).and_then(Value::as_str);
    match (
        method.get("publicKeyJwk"),
        text("publicKeyMultibase"),
        text("publicKeyBase58"),
        text("type"),
    ) {
        (Some(jwk), None, None, _) => {
            Jwk::deserialize(jwk).map_err(|cause| Error::Key(cause.to_string()))?.into_curve_key()
        }
        (None, Some(multibase), None, _) => PublicKey::from_multibase(multibase),
        (None, None, Some(point), Some("Ed25519VerificationKey2018")) => {
            PublicKey::ed25519(&base58(point)?)
        }
        (None, None, Some(point), Some("EcdsaSecp256k1VerificationKey2019")) => {
            PublicKey::new(Curve::Secp256k1, &base58(point)?)
        }
        _ => Err(Error::Key("it needs one `publicKeyJwk` or `publicKeyMultibase`".into())),
    }
}

/// `example.com:8443/a/b` is written `example.com%3A8443:a:b`.
pub(crate) fn method_specific(location: &str) -> String {
    location
        .trim_start_matches("https://")
        .trim_end_matches('/')
        .replace(':', "%3A")
        .replace('/', ":")
}

/// The verification method that defines `key` under this id.
pub(crate) fn multikey(did: &Did, id: &str, key: &PublicKey) -> Value {
    let key = key.to_multibase();
    json!({ "id": id, "type": "Multikey", "controller": did, "publicKeyMultibase": key })
}

fn listing(did: &Did, key: &PublicKey) -> Map<String, Value> {
    listing_as(did, &did.key_id(), key)
}

fn listing_as(did: &Did, id: &str, key: &PublicKey) -> Map<String, Value> {
    Map::from_iter([
        ("@context".into(), json!(CONTEXT)),
        ("id".into(), json!(did)),
        ("verificationMethod".into(), json!([multikey(did, id, key)])),
        (AUTHENTICATION.into(), json!([id])),
        (ASSERTION.into(), json!([id])),
    ])
}

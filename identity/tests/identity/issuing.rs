//! Writes what other people's tools would, with no check of its own. Key 1 issues, key 2 holds
//! and key 3 is the hub.

use aws_lc_rs::digest::{SHA256, SHA384, digest};
use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{self, EcdsaKeyPair, KeyPair};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use lazaret_identity::credential::{Chain, Claims};
use lazaret_identity::{Curve, Did, Document, Error, PublicKey, SigningKey, jcs};
use lazaret_ssi::{Hash, canonical_nquads};
use serde_json::{Value, json};

use crate::{at, key};

pub(crate) const V1: &str = "https://www.w3.org/2018/credentials/v1";
pub(crate) const V2: &str = "https://www.w3.org/ns/credentials/v2";
pub(crate) const TERMS: &str = "https://www.w3.org/ns/credentials/undefined-terms/v2";
pub(crate) const WEB: &str = "did:web:example.com";

pub(crate) fn base64url(bytes: impl AsRef<[u8]>) -> String {
    URL_SAFE_NO_PAD.encode(bytes)
}

pub(crate) fn sha256(text: &str) -> String {
    base64url(digest(&SHA256, text.as_bytes()))
}

/// A JSON merge patch: members are merged, and a null removes one.
pub(crate) fn patched(mut target: Value, patch: Value) -> Value {
    let (Some(members), Some(changes)) = (target.as_object_mut(), patch.as_object()) else {
        return patch;
    };
    for (name, change) in changes {
        let old = members.remove(name).unwrap_or_default();
        if !change.is_null() {
            members.insert(name.clone(), patched(old, change.clone()));
        }
    }
    target
}

/// A credential that counts for the first hundred seconds.
pub(crate) fn unsigned(patch: Value) -> Value {
    let credential = json!({
        "@context": [V2, TERMS],
        "id": "urn:test:1",
        "type": ["VerifiableCredential", "LazaretPartnerCredential"],
        "issuer": key(1).did(),
        "validFrom": at(0),
        "validUntil": at(100),
        "credentialSubject": { "id": key(2).did(), "hub": key(3).did(), "agents": ["a", "b"] },
    });
    patched(credential, patch)
}

/// A Data Integrity proof by any key, in the suite that `options` names.
pub(crate) fn proved_by(
    mut document: Value,
    options: Value,
    hash: Hash,
    sign: impl Fn(&[u8]) -> Vec<u8>,
) -> Value {
    let usual = json!({ "type": "DataIntegrityProof", "proofPurpose": "assertionMethod", "@context": document["@context"] });
    let mut proof = patched(usual, options);
    let hashes = [&proof, &document].map(|part| {
        let canonical = match proof["cryptosuite"].as_str().unwrap().contains("rdfc") {
            true => canonical_nquads(part.as_object().unwrap(), hash).unwrap().into_bytes(),
            false => jcs::canonical(part).unwrap(),
        };
        digest(if hash == Hash::Sha384 { &SHA384 } else { &SHA256 }, &canonical).as_ref().to_vec()
    });
    proof["proofValue"] = format!("z{}", bs58::encode(sign(&hashes.concat())).into_string()).into();
    if proof["cryptosuite"].as_str().unwrap().contains("rdfc") {
        proof.as_object_mut().unwrap().remove("@context");
    }
    document["proof"] = proof;
    document
}

pub(crate) fn proved(document: Value, key: &SigningKey, options: Value) -> Value {
    let usual = json!({ "cryptosuite": "eddsa-jcs-2022", "verificationMethod": key.key_id() });
    proved_by(document, patched(usual, options), Hash::Sha256, |bytes| key.sign(bytes))
}

pub(crate) fn jws(
    header: &Value,
    claims: impl ToString,
    sign: impl Fn(&[u8]) -> Vec<u8>,
) -> String {
    let signed = format!("{}.{}", base64url(header.to_string()), base64url(claims.to_string()));
    format!("{signed}.{}", base64url(sign(signed.as_bytes())))
}

pub(crate) fn jwt(key: &SigningKey, header: Value, claims: impl ToString) -> String {
    let header = patched(json!({ "alg": "EdDSA", "kid": key.key_id() }), header);
    jws(&header, claims, |bytes| key.sign(bytes))
}

/// A new key on P-256, P-384 or secp256k1.
pub(crate) struct Ecdsa {
    pair: EcdsaKeyPair,
    pub(crate) did: Did,
    pub(crate) jwk: Value,
}

impl Ecdsa {
    pub(crate) fn new(curve: Curve) -> Self {
        let (scheme, name) = match curve {
            Curve::P256 => (&signature::ECDSA_P256_SHA256_FIXED_SIGNING, "P-256"),
            Curve::P384 => (&signature::ECDSA_P384_SHA384_FIXED_SIGNING, "P-384"),
            _ => (&signature::ECDSA_P256K1_SHA256_FIXED_SIGNING, "secp256k1"),
        };
        let pair = EcdsaKeyPair::generate(scheme).unwrap();
        let point = pair.public_key().as_ref();
        let (x, y) = point[1..].split_at(point.len() / 2);
        let jwk = json!({ "kty": "EC", "crv": name, "x": base64url(x), "y": base64url(y) });
        Self { did: Did::of(&PublicKey::new(curve, point).unwrap()), jwk, pair }
    }

    pub(crate) fn sign(&self, bytes: &[u8]) -> Vec<u8> {
        self.pair.sign(&SystemRandom::new(), bytes).unwrap().as_ref().into()
    }
}

pub(crate) fn implied(seed: u8) -> Document {
    Document::implied(key(seed).did()).unwrap()
}

/// The key of a seed, as [`web_document`] names it.
pub(crate) fn web_key(seed: u8) -> SigningKey {
    key(seed).known_as(&format!("{WEB}#{seed}")).unwrap()
}

pub(crate) fn web_document(authentication: &[u8], assertion: &[u8]) -> Document {
    let method =
        |seed: &u8| json!({ "id": format!("#{seed}"), "publicKeyJwk": key(*seed).public_jwk() });
    let [authentication, assertion] =
        [authentication, assertion].map(|seeds| seeds.iter().map(method).collect::<Value>());
    let document =
        json!({ "id": WEB, "authentication": authentication, "assertionMethod": assertion });
    Document::check(&WEB.parse().unwrap(), document.to_string().as_bytes(), at(0)).unwrap()
}

/// What one credential says, once `issuer` is found to have signed it.
pub(crate) fn verified_by(
    credential: impl ToString,
    issuer: &Document,
    seconds: i64,
) -> Result<Claims, Error> {
    let chain = Chain::read(credential.to_string().as_bytes())?;
    Ok(chain.links().next().unwrap().verify(issuer, at(seconds))?.claims().clone())
}

pub(crate) fn verified(credential: impl ToString) -> Result<Claims, Error> {
    verified_by(credential, &implied(1), 0)
}

//! JWS, JWT, JWK Sets, DPoP proofs and JWE.

use std::sync::LazyLock;

use http::Method;
use lazaret_identity::jwe::{self, Header, OpeningKey, SharedKey};
use lazaret_identity::{JwkSet, Jwt, dpop, json, jws};
use serde_json::{Value, json};

use crate::{NOW, Parser, Seeds, base64url, key, signed_token, text, texts, token_parts};

pub(crate) const PARSERS: &[Parser] = &[
    (|| texts([token()]), only_what_was_signed_verifies),
    (|| vec![token_parts("JWT", &claims())], signed_claims),
    (|| texts([key_set()]), other_keys),
    (proofs, signed_proof),
    (|| texts([SharedKey::new([1; 32]).seal(Header::new(), SEALED).unwrap()]), sealed),
    (agreed_headers, agreed_header),
];

const SEALED: &[u8] = b"sealed";
const URL: &str = "https://hub.example/a";
static RECIPIENT: LazyLock<OpeningKey> = LazyLock::new(|| OpeningKey::generate().unwrap());

fn claims() -> Value {
    let (hub, now) = (key(0).did(), NOW.timestamp());
    json!({ "iss": hub, "aud": hub, "nbf": now, "exp": now + 9 })
}

fn token() -> String {
    jws::sign(key(1), "JWT", &claims()).unwrap()
}

fn key_set() -> Value {
    let mut own = key(1).public_jwk();
    (own["kid"], own["key_ops"]) = (key(1).key_id().into(), json!(["verify"]));
    let rsa = json!({ "kty": "RSA", "use": "sig", "e": "AQAB", "n": base64url([0xc1; 256]) });
    json!({ "keys": [own, rsa] })
}

/// The claims, as the reader of the hub's own tokens and that of others' each accept them.
fn verified(token: &str) -> [Option<Value>; 2] {
    static KEYS: LazyLock<JwkSet> =
        LazyLock::new(|| JwkSet::read(key_set().to_string().as_bytes()).unwrap());
    let hub = key(0).did();
    let others = Jwt::read(token).ok().filter(|jwt| jwt.verify(&KEYS, hub.as_str(), NOW).is_ok());
    let own = jws::verify_jwt(token, "JWT", &[key(1).did().clone()], hub, NOW).ok();
    [own, others.map(|jwt| jwt.claims().clone().into())]
}

/// A token has one spelling.
fn only_what_was_signed_verifies(input: &[u8]) -> Option<()> {
    verified(text(input)?).into_iter().flatten().next()?;
    assert_eq!(text(input)?, token());
    Some(())
}

fn signed_claims(input: &[u8]) -> Option<()> {
    let accepted = verified(&signed_token(input)?);
    for claims in accepted.iter().flatten() {
        assert!(claims["exp"].as_f64().unwrap() > NOW.timestamp() as f64);
        assert!(claims["aud"].to_string().contains(key(0).did().as_str()));
    }
    accepted.iter().all(Option::is_some).then_some(())
}

fn other_keys(input: &[u8]) -> Option<()> {
    let (keys, token) = (JwkSet::read_spiffe(input).ok()?, token());
    let verify = |token| Jwt::read(token).unwrap().verify(&keys, key(0).did().as_str(), NOW).ok();
    let forged = format!("{}.{}", token.rsplit_once('.')?.0, base64url(key(2).sign(b"")));
    assert_eq!(verify(&forged), None);
    verify(&token).map(drop)
}

fn proofs() -> Seeds {
    let header = json!({ "alg": "EdDSA", "typ": "dpop+jwt", "jwk": key(1).public_jwk() });
    let claims = json!({ "htm": "GET", "htu": URL, "iat": NOW.timestamp(), "jti": "1" });
    texts([format!("{header}\n{claims}")])
}

/// A proof is for one request, and one key has one thumbprint.
fn signed_proof(input: &[u8]) -> Option<()> {
    let verify = |input, method, url: &str| {
        dpop::Proof::verify(&signed_token(input)?, &method, &url.parse().unwrap(), None, NOW).ok()
    };
    let (proof, first) = (verify(input, Method::GET, URL)?, proofs().remove(0));
    assert!(proof.single_use().stale_after() >= NOW);
    assert_eq!(proof.thumbprint(), verify(&first, Method::GET, URL).unwrap().thumbprint());
    assert!(verify(input, Method::PUT, URL).is_none());
    assert!(verify(input, Method::GET, "https://hub.example/b").is_none());
    Some(())
}

fn sealed(input: &[u8]) -> Option<()> {
    let opened = SharedKey::new([1; 32]).open(text(input)?).ok()?;
    assert!(opened.plaintext == SEALED && opened.header.len() == 2);
    Some(())
}

fn agreed_headers() -> Seeds {
    let header = json::parse(br#"{"apu":"YQ","apv":"Yg"}"#).unwrap();
    let sealed = jwe::seal(RECIPIENT.public(), header, SEALED).unwrap();
    texts([Value::from(RECIPIENT.open(&sealed).unwrap().header)])
}

/// What is sealed under a header opens, and not once that header has taken the place of its own.
fn agreed_header(input: &[u8]) -> Option<()> {
    let sealed = jwe::seal(RECIPIENT.public(), json::parse(input).ok()?, SEALED).ok()?;
    let swapped = format!("{}.{}", base64url(input), sealed.split_once('.')?.1);
    assert!(RECIPIENT.open(&swapped).is_err());
    assert_eq!(RECIPIENT.open(&sealed).ok()?.plaintext, SEALED);
    Some(())
}

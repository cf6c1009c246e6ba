use http::Method;
use lazaret_identity::dpop::Proof;
use lazaret_identity::{Curve, Error};
use serde_json::{Value, json};

use crate::issuing::*;
use crate::{at, key, refused};

fn claims(patch: Value) -> Value {
    let claims = json!({
        "htm": "POST", "htu": "https://hub.example/agents/a/", "iat": at(0).timestamp(),
        "jti": "1", "ath": sha256("token"),
    });
    patched(claims, patch)
}

fn verify(proof: &str) -> Result<Proof, Error> {
    let target = "https://hub.example/agents/a/?page=2".parse().unwrap();
    Proof::verify(proof, &Method::POST, &target, Some("token"), at(0))
}

fn check(seed: u8, header: Value, patch: Value) -> Result<Proof, Error> {
    let usual = json!({ "typ": "dpop+jwt", "jwk": key(seed).public_jwk() });
    verify(&jwt(&key(seed), patched(usual, header), claims(patch)))
}

#[test]
fn names_its_key_by_the_rfc_7638_thumbprint() {
    let ed25519 = format!(r#"{{"crv":"Ed25519","kty":"OKP","x":{}}}"#, key(1).public_jwk()["x"]);
    assert_eq!(check(1, json!({}), json!({})).unwrap().thumbprint(), sha256(&ed25519));

    let ecdsa = Ecdsa::new(Curve::P256);
    let header = json!({ "typ": "dpop+jwt", "alg": "ES256", "jwk": ecdsa.jwk });
    let proof = verify(&jws(&header, claims(json!({})), |bytes| ecdsa.sign(bytes))).unwrap();
    let members =
        format!(r#"{{"crv":"P-256","kty":"EC","x":{},"y":{}}}"#, ecdsa.jwk["x"], ecdsa.jwk["y"]);
    assert_eq!(proof.thumbprint(), sha256(&members));
}

#[test]
fn is_for_one_request_token_and_moment() {
    for patch in [
        json!({ "htu": "https://HUB.example:443/agents/a/" }),
        json!({ "iat": at(-300).timestamp() }),
        json!({ "iat": at(60).timestamp() }),
    ] {
        check(1, json!({}), patch).unwrap();
    }
    for (patch, cause) in [
        (json!({ "htm": "GET" }), "not for POST"),
        (json!({ "htu": "https://hub.example/agents/b/" }), "not for POST"),
        (json!({ "htu": "https://hub.example:8443/agents/a/" }), "not for POST"),
        (json!({ "htu": "http://hub.example:443/agents/a/" }), "not for POST"),
        (json!({ "htu": "https://other.example/agents/a/" }), "not for POST"),
        (json!({ "htu": "/agents/a/" }), "not for POST"),
        (json!({ "ath": sha256("another") }), "`ath`"),
        (json!({ "ath": null }), "`ath`"),
        (json!({ "iat": at(-301).timestamp() }), "`iat`"),
        (json!({ "iat": at(61).timestamp() }), "`iat`"),
        (json!({ "iat": null }), "`iat`"),
        (json!({ "jti": "" }), "`jti`"),
    ] {
        refused(check(1, json!({}), patch), cause);
    }
}

#[test]
fn must_be_signed_by_the_public_key_in_its_header() {
    // Serde would read a list as a struct, and then every key would have the same thumbprint.
    let listed = json!(["OKP", "Ed25519", null, key(1).public_jwk()["x"], null, null, null, null]);
    for (header, cause) in [
        (json!({ "typ": "JWT" }), "`typ`"),
        (json!({ "alg": "none" }), "does not match"),
        (json!({ "jwk": key(2).public_jwk() }), "does not match"),
        (json!({ "jwk": null }), "no `jwk`"),
        (json!({ "jwk": { "d": "private" } }), "private key"),
        (json!({ "jwk": listed }), "expected a map"),
    ] {
        refused(check(1, header, json!({})), cause);
    }
}

#[test]
fn is_remembered_by_its_key_and_jti_for_as_long_as_it_counts() {
    let once = |seed, patch| check(seed, json!({}), patch).unwrap().single_use();
    let first = once(1, json!({}));
    assert_eq!(first.stale_after(), at(300));
    assert_eq!(once(1, json!({ "iat": at(1).timestamp() })).fingerprint(), first.fingerprint());
    assert_ne!(once(1, json!({ "jti": "2" })).fingerprint(), first.fingerprint());
    assert_ne!(once(2, json!({})).fingerprint(), first.fingerprint());
}

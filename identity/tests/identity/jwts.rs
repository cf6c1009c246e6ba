use aws_lc_rs::hmac;
use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::rsa::{KeyPair, KeySize};
use aws_lc_rs::signature::{self, KeyPair as _};
use chrono::{DateTime, TimeDelta, Utc};
use lazaret_identity::{Error, JwkSet, Jwt};
use serde_json::{Value, json};

use crate::issuing::*;
use crate::{at, key, refused};

fn claims(patch: Value) -> Value {
    patched(json!({ "aud": "hub", "exp": at(100).timestamp() }), patch)
}

fn set(keys: &[Value]) -> Result<JwkSet, Error> {
    JwkSet::read(json!({ "keys": keys }).to_string().as_bytes())
}

fn check(token: &str, keys: &[Value]) -> Result<DateTime<Utc>, Error> {
    Jwt::read(token)?.verify(&set(keys)?, "hub", at(0))
}

#[test]
fn the_kid_picks_the_key_and_two_keys_need_one() {
    let both = [key(1).public_jwk(), key(2).public_jwk()];
    let token = |seed, header| jwt(&key(seed), header, claims(json!({})));
    assert_eq!(check(&token(2, json!({})), &both), Ok(at(100)));
    assert_eq!(check(&token(1, json!({ "kid": null })), &both[..1]), Ok(at(100)));
    refused(check(&token(1, json!({ "kid": null })), &both), "no `kid`");
    refused(check(&token(1, json!({ "kid": key(2).key_id() })), &both), "does not match");
    refused(check(&token(9, json!({})), &both), "has no key");
    let own_key = json!({ "kid": null, "jwk": key(9).public_jwk() });
    refused(check(&token(9, own_key), &both[..1]), "does not match");
}

#[test]
fn needs_its_audience_and_time() {
    let with = |patch| check(&jwt(&key(1), json!({}), claims(patch)), &[key(1).public_jwk()]);
    let now = at(0).timestamp() as f64;
    let fractional = json!({ "nbf": now - 0.25, "exp": now + 0.5, "aud": ["other", "hub"] });
    assert_eq!(with(fractional), Ok(at(0) + TimeDelta::milliseconds(500)));
    for (patch, cause) in [
        (json!({ "aud": "other" }), "audience"),
        (json!({ "aud": null }), "audience"),
        (json!({ "nbf": now + 5.5 }), "counts only from"),
        (json!({ "nbf": "soon" }), "time in seconds"),
        (json!({ "exp": now }), "expired"),
        (json!({ "exp": 1e300 }), "time in seconds"),
        (json!({ "exp": null }), "no `exp`"),
    ] {
        refused(with(patch), cause);
    }
}

#[test]
fn the_token_cannot_choose_a_weaker_check() {
    let keys = [patched(key(1).public_jwk(), json!({ "alg": null }))];
    let secret = hmac::Key::new(hmac::HMAC_SHA256, key(1).public().as_bytes());
    let good = jwt(&key(1), json!({ "alg": "Ed25519" }), claims(json!({})));
    check(&good, &keys).unwrap();
    for (token, cause) in [
        (jws(&json!({ "alg": "none" }), claims(json!({})), |_| vec![]), "does not match"),
        (jwt(&key(1), json!({ "alg": "none" }), claims(json!({}))), "does not match"),
        (
            jws(&json!({ "alg": "HS256" }), claims(json!({})), |bytes| {
                hmac::sign(&secret, bytes).as_ref().into()
            }),
            "does not match",
        ),
        (jwt(&key(1), json!({ "crit": ["b64"] }), claims(json!({}))), "critical"),
        (jwt(&key(1), json!({}), r#"{"aud": "other", "aud": "hub"}"#), "appears twice"),
        (format!("{good}.e30"), "not a JWS"),
    ] {
        refused(check(&token, &keys), cause);
    }
}

#[test]
fn an_rsa_key_takes_the_algorithm_that_its_set_names() {
    let pair = KeyPair::generate(KeySize::Rsa2048).unwrap();
    // In PKCS #1, the modulus follows nine bytes of framing and the exponent is last.
    let public = pair.public_key().as_ref();
    let [n, e] = [&public[9..265], &public[267..]].map(base64url);
    let jwk = json!({ "kty": "RSA", "n": n, "e": e });
    for (alg, padding) in [
        ("RS256", &signature::RSA_PKCS1_SHA256),
        ("RS384", &signature::RSA_PKCS1_SHA384),
        ("RS512", &signature::RSA_PKCS1_SHA512),
        ("PS256", &signature::RSA_PSS_SHA256),
        ("PS384", &signature::RSA_PSS_SHA384),
        ("PS512", &signature::RSA_PSS_SHA512),
    ] {
        let token = jws(&json!({ "alg": alg }), claims(json!({})), |bytes| {
            let mut signature = vec![0; 256];
            pair.sign(padding, &SystemRandom::new(), bytes, &mut signature).unwrap();
            signature
        });
        check(&token, std::slice::from_ref(&jwk)).unwrap();
        let pinned = check(&token, &[patched(jwk.clone(), json!({ "alg": "RS256" }))]);
        assert_eq!(pinned.is_ok(), alg == "RS256");
    }
}

#[test]
fn a_set_passes_over_keys_that_are_not_for_its_tokens() {
    let with = |patch| patched(key(1).public_jwk(), patch);
    let unusable = [
        with(json!({ "use": "enc" })),
        with(json!({ "use": "jwt-svid" })),
        with(json!({ "use": ["enc"] })),
        with(json!({ "key_ops": ["encrypt"] })),
        with(json!({ "d": "private" })),
        json!({ "kty": "oct", "k": "c2VjcmV0" }),
    ];
    refused(set(&unusable), "no usable");
    let token = jwt(&key(2), json!({ "kid": null }), claims(json!({})));
    let usable = patched(key(2).public_jwk(), json!({ "key_ops": ["verify"] }));
    check(&token, &[&unusable[..], &[usable]].concat()).unwrap();

    let bundle = |purpose| {
        JwkSet::read_spiffe(
            json!({ "keys": [with(json!({ "use": purpose }))] }).to_string().as_bytes(),
        )
    };
    bundle("jwt-svid").unwrap();
    refused(bundle("x509-svid"), "no usable");
}

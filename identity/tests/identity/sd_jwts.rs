use lazaret_identity::credential::Presentation;
use lazaret_identity::{Document, Error, SigningKey};
use serde_json::{Value, json};

use crate::issuing::*;
use crate::{at, key, refused};

fn disclosure(parts: Value) -> String {
    base64url(parts.to_string())
}

fn issued(patch: Value, disclosures: &[&str]) -> String {
    let claims = json!({
        "vct": "LazaretPartnerCredential", "iss": key(1).did(), "exp": at(100).timestamp(),
        "cnf": { "jwk": key(2).public_jwk() }, "hub": key(3).did(), "agents": ["a"],
    });
    let token = jwt(&key(1), json!({ "typ": "dc+sd-jwt" }), patched(claims, patch));
    disclosures.iter().fold(token + "~", |all, next| all + next + "~")
}

fn binding(presented: &str, key: &SigningKey, header: Value, patch: Value) -> String {
    let claims = json!({ "nonce": "n", "aud": "hub", "iat": at(0).timestamp(), "sd_hash": sha256(presented) });
    jwt(key, patched(json!({ "typ": "kb+jwt", "kid": null }), header), patched(claims, patch))
}

fn present(presented: &str, binding: &str, holder: &Document) -> Result<(), Error> {
    Presentation::read(format!("{presented}{binding}").as_bytes())?.verify(holder, &["hub"], at(0))
}

#[test]
fn a_holder_shows_some_of_its_agents_under_the_same_name() {
    let [a, b, c] = ["a", "b", "c"].map(|agent| disclosure(json!(["salt", agent])));
    let agents = json!({ "agents": [{ "...": sha256(&a) }, { "...": sha256(&b) }] });
    let all = verified(issued(agents.clone(), &[&a, &b])).unwrap();
    let some = verified(issued(agents.clone(), &[&b])).unwrap();
    assert_eq!((all.agents, some.agents), (vec!["a".into(), "b".into()], vec!["b".into()]));
    assert_eq!(all.id, some.id);
    refused(verified(issued(agents, &[&c])), "no digest refers");
}

#[test]
fn a_limit_must_not_be_disclosable() {
    for (name, value) in [
        ("budget", json!({ "tasks": 1 })),
        ("status", json!({ "status_list": { "uri": "https://example.com/1", "idx": 0 } })),
        ("nbf", json!(0)),
        ("expirationDate", json!(at(50))),
        ("jti", json!("urn:test:1")),
    ] {
        let limit = disclosure(json!(["salt", name, value]));
        refused(
            verified(issued(json!({ "_sd": [sha256(&limit)] }), &[&limit])),
            "must not be selectively",
        );
    }
    let tasks = disclosure(json!(["salt", "tasks", 1]));
    let nested = json!({ "budget": { "_sd": [sha256(&tasks)] } });
    refused(verified(issued(nested.clone(), &[&tasks])), "must not be selectively");
    refused(verified(issued(nested, &[])), "missing field `tasks`");
}

#[test]
fn refuses_another_type_and_duplicate_keys_in_a_disclosure() {
    refused(verified(issued(json!({ "vct": "Passport" }), &[])), "`vct`");
    let twice = base64url(r#"["salt", "team", {"a": 1, "a": 2}]"#);
    refused(verified(issued(json!({ "_sd": [sha256(&twice)] }), &[&twice])), "appears twice");
}

#[test]
fn the_holder_is_whoever_has_the_confirmed_key() {
    let holder = |patch| verified(issued(patch, &[])).map(|claims| claims.subject.to_string());
    let as_jwk = format!("did:jwk:{}", base64url(key(2).public_jwk().to_string()));
    assert_eq!(holder(json!({ "sub": key(9).did() })).unwrap(), key(2).did().as_str());
    assert_eq!(holder(json!({ "sub": as_jwk })).unwrap(), as_jwk);
    assert_eq!(holder(json!({ "cnf": { "jwk": null, "kid": web_key(4).key_id() } })).unwrap(), WEB);
    refused(holder(json!({ "sub": key(2).did(), "cnf": { "jwk": null, "jkt": "x" } })), "`cnf`");
}

#[test]
fn key_binding_covers_the_disclosures_the_verifier_and_the_time() {
    let team = disclosure(json!(["salt", "team", "blue"]));
    let [shown, withheld] =
        [&[&*team][..], &[]].map(|shown| issued(json!({ "_sd": [sha256(&team)] }), shown));
    let check = |seed, header, patch| {
        present(&shown, &binding(&shown, &key(seed), header, patch), &implied(2))
    };
    check(2, json!({}), json!({})).unwrap();
    check(2, json!({ "kid": "a wallet's own name" }), json!({})).unwrap();
    refused(check(9, json!({}), json!({})), "does not match");
    refused(check(2, json!({ "typ": "JWT" }), json!({})), "no key binding");
    refused(present(&shown, "", &implied(2)), "no key binding");
    for (patch, cause) in [
        (json!({ "sd_hash": sha256(&withheld) }), "`sd_hash`"),
        (json!({ "aud": "another" }), "`aud`"),
        (json!({ "nonce": null }), "`nonce`"),
        (json!({ "iat": at(-301).timestamp() }), "`iat`"),
        (json!({ "iat": null }), "`iat`"),
    ] {
        refused(check(2, json!({}), patch), cause);
    }
}

#[test]
fn only_the_confirmed_key_of_a_did_binds() {
    let shown = issued(json!({ "cnf": { "jwk": null, "kid": web_key(4).key_id() } }), &[]);
    let check = |seed, header| {
        present(
            &shown,
            &binding(&shown, &key(seed), header, json!({})),
            &web_document(&[4, 5], &[]),
        )
    };
    check(4, json!({})).unwrap();
    refused(check(5, json!({ "kid": web_key(5).key_id() })), "does not match");
}

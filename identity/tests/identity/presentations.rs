use lazaret_identity::credential::{MAX_SIZE, Presentation};
use lazaret_identity::{Document, Error, SigningKey};
use serde_json::{Value, json};

use crate::issuing::*;
use crate::{at, key, refused};

fn body(holder: &str, patch: Value) -> Value {
    let credential =
        proved(unsigned(json!({ "credentialSubject": { "id": holder } })), &key(1), json!({}));
    let body = json!({ "@context": [V2], "type": ["VerifiablePresentation"], "holder": holder, "verifiableCredential": [credential] });
    patched(body, patch)
}

/// One presentation with each kind of proof and as each kind of JWT.
fn forms(
    body: Value,
    key: &SigningKey,
    challenge: Option<&str>,
    audience: Option<&str>,
) -> [String; 4] {
    let proof = |suite| {
        let options = json!({ "cryptosuite": suite, "proofPurpose": "authentication", "challenge": challenge, "domain": audience });
        proved(body.clone(), key, patched(json!({}), options)).to_string()
    };
    let claims = json!({ "nonce": challenge, "aud": audience });
    [
        proof("eddsa-jcs-2022"),
        proof("eddsa-rdfc-2022"),
        jwt(key, json!({ "typ": "vp+jwt" }), patched(body.clone(), claims.clone())),
        jwt(key, json!({}), patched(json!({ "vp": body }), claims)),
    ]
}

fn check(written: &str, holder: &Document) -> Result<Presentation, Error> {
    let presentation = Presentation::read(written.as_bytes())?;
    presentation.verify(holder, &["hub", "https://hub.example"], at(0)).map(|()| presentation)
}

fn held(patch: Value) -> Value {
    body(key(2).did().as_str(), patch)
}

#[test]
fn gives_its_challenge_and_credentials() {
    for written in forms(held(json!({})), &key(2), Some("n"), Some("https://hub.example")) {
        let presentation = check(&written, &implied(2)).unwrap();
        assert_eq!(presentation.challenge(), "n");
        presentation.chain().links().next().unwrap().verify(&implied(1), at(0)).unwrap();
    }
}

#[test]
fn only_the_credentials_subject_can_present_it() {
    let impostor = key(9).known_as(key(2).key_id()).unwrap();
    for (patch, signer, resolved, cause) in [
        (json!({ "holder": null }), key(9), 2, "not a key of"),
        (json!({ "holder": null }), key(9), 9, "its holder is not"),
        (json!({}), impostor, 2, "does not match"),
        (json!({ "holder": key(9).did() }), key(2), 2, "must be the credential's subject"),
    ] {
        for written in forms(held(patch), &signer, Some("n"), Some("hub")) {
            refused(check(&written, &implied(resolved)), cause);
        }
    }
    for written in forms(body(WEB, json!({})), &web_key(4), Some("n"), Some("hub")) {
        check(&written, &web_document(&[4], &[])).unwrap();
        refused(check(&written, &web_document(&[5], &[4])), "not listed under `authentication`");
    }
}

#[test]
fn needs_this_verifier_and_a_signed_challenge() {
    for (challenge, audience, cause) in [
        (Some("n"), Some("another"), "`domain` or `aud`"),
        (Some("n"), None, "`domain` or `aud`"),
        (None, Some("hub"), "it has no"),
    ] {
        for written in forms(held(json!({})), &key(2), challenge, audience) {
            refused(check(&written, &implied(2)), cause);
        }
    }
    for written in &forms(held(json!({})), &key(2), Some("stale"), Some("hub"))[..2] {
        refused(check(&written.replace("\"stale\"", "\"fresh\""), &implied(2)), "does not match");
    }
}

#[test]
fn nothing_else_that_the_holder_signed_passes_for_one() {
    let claims = |patch| patched(held(json!({ "nonce": "n", "aud": "hub" })), patch);
    let token = |typ, patch| jwt(&key(2), json!({ "typ": typ }), claims(patch));
    let asserted = proved(held(json!({})), &key(2), json!({ "challenge": "n", "domain": "hub" }));
    for (written, cause) in [
        (asserted.to_string(), "`proofPurpose`"),
        (token("vc+jwt", json!({})), "no presentation"),
        (token("vp+jwt", json!({ "type": "VerifiableCredential" })), "`type`"),
        (token("vp+jwt", json!({ "iss": key(9).did() })), "must be the credential's subject"),
        (token("vp+jwt", json!({ "exp": at(0).timestamp() })), "expired"),
        (token("vp+jwt", json!({ "verifiableCredential": [] })), "no credential"),
        (token("vp+jwt", json!({ "name": "a".repeat(2 * MAX_SIZE) })), "too large"),
    ] {
        refused(check(&written, &implied(2)), cause);
    }
}

use lazaret_identity::credential::{Budget, Claims, Format, MAX_SIZE, StatusEntry};
use lazaret_identity::{Curve, Document};
use serde_json::{Value, json};

use crate::issuing::*;
use crate::{at, key, refused};

fn claims() -> Claims {
    let [issuer, holder, hub] = [1, 2, 3].map(|seed| key(seed).did().clone());
    Claims::new(
        "urn:test:1".into(),
        issuer,
        holder,
        hub,
        vec!["a".into(), "b".into()],
        at(0)..at(100),
    )
}

fn signed(patch: Value) -> Value {
    proved(unsigned(patch), &key(1), json!({}))
}

fn vc_jwt(patch: Value) -> String {
    jwt(&key(1), json!({ "typ": "vc+jwt" }), unsigned(patch))
}

/// The claims of a VC 1.1 JWT, in which registered claims stand in for the credential's own.
fn registered(patch: Value) -> Value {
    let moved = json!({
        "@context": [V1], "id": null, "issuer": null, "validFrom": null, "validUntil": null,
        "credentialSubject": { "id": null },
    });
    let claims = json!({
        "iss": key(1).did(), "sub": key(2).did(), "jti": "urn:test:1",
        "nbf": at(0).timestamp(), "exp": at(100).timestamp(), "vc": unsigned(moved),
    });
    patched(claims, patch)
}

fn entry(patch: Value) -> Value {
    let entry = json!({
        "type": "BitstringStatusListEntry", "statusPurpose": "revocation",
        "statusListIndex": "7", "statusListCredential": "https://example.com/1",
    });
    patched(entry, patch)
}

#[test]
fn reads_back_what_it_issues_and_only_while_in_date() {
    let mut claims = claims();
    (claims.budget, claims.depth) = (Some(Budget::of_tasks(3)), 2);
    claims.status = vec![StatusEntry::revocation("https://example.com/1".into(), 7)];
    for format in [Format::DataIntegrity, Format::Jwt] {
        let credential = claims.issue(&key(1), format).unwrap();
        let check = |seconds| verified_by(&credential, &implied(1), seconds);
        assert_eq!(check(-5).unwrap(), claims);
        assert_eq!(check(99).unwrap(), claims);
        assert_eq!(check(100).unwrap_err().code(), "credential_expired");
        assert_eq!(check(-6).unwrap_err().code(), "credential_not_yet_valid");
        refused(claims.issue(&key(9), format), "the key is that of");
    }
}

#[test]
fn every_form_gives_the_same_claims() {
    let old = json!({
        "@context": [V1, "https://w3id.org/security/data-integrity/v2", TERMS],
        "validFrom": null, "validUntil": null, "issuanceDate": at(0), "expirationDate": at(100),
    });
    let rdfc = json!({ "cryptosuite": "eddsa-rdfc-2022" });
    let token = vc_jwt(json!({}));
    let (start, end) = token.split_at(60);
    for written in [
        signed(json!({ "issuer": { "id": key(1).did(), "name": "Acme" } })).to_string(),
        signed(json!({ "validUntil": "2026-06-01T02:01:40+02:00" })).to_string(),
        signed(old.clone()).to_string(),
        proved(unsigned(json!({})), &key(1), rdfc.clone()).to_string(),
        proved(unsigned(old), &key(1), rdfc).to_string(),
        format!("\u{feff}{start}\r\n{end}\n"),
        json!({ "type": "EnvelopedVerifiableCredential", "id": format!("data:application/vc+jwt,{token}") }).to_string(),
        jwt(&key(1), json!({ "typ": "JWT", "kid": null }), registered(json!({}))),
        jwt(&key(1), json!({ "kid": key(1).did() }), registered(json!({ "aud": key(3).did() }))),
    ] {
        assert_eq!(verified(&written), Ok(claims()), "{written}");
    }
}

#[test]
fn a_jwt_is_checked_by_the_algorithm_of_its_key() {
    for (curve, alg) in
        [(Curve::P256, "ES256"), (Curve::P384, "ES384"), (Curve::Secp256k1, "ES256K")]
    {
        let issuer = Ecdsa::new(curve);
        let check = |alg| {
            let token =
                jws(&json!({ "alg": alg }), registered(json!({ "iss": issuer.did })), |bytes| {
                    issuer.sign(bytes)
                });
            verified_by(token, &Document::implied(&issuer.did).unwrap(), 0)
        };
        assert_eq!(check(alg).unwrap().issuer, issuer.did);
        refused(check("EdDSA"), "does not match");
    }
    refused(
        verified(jws(&json!({ "alg": "none" }), registered(json!({})), |_| vec![])),
        "does not match",
    );
}

#[test]
fn the_issuer_must_control_the_signing_key() {
    let forms = |issuer: &str, key| {
        let credential = unsigned(json!({ "issuer": issuer }));
        [
            jwt(&key, json!({ "typ": "vc+jwt" }), &credential),
            proved(credential, &key, json!({})).to_string(),
        ]
    };
    for forged in forms(key(1).did().as_str(), key(9)) {
        refused(verified(&forged), "which is not a key of");
        refused(verified_by(&forged, &implied(9), 0), "its issuer is not");
    }
    for forged in forms(key(1).did().as_str(), key(9).known_as(key(1).key_id()).unwrap()) {
        refused(verified(forged), "does not match");
    }
    for credential in forms(WEB, web_key(4)) {
        verified_by(&credential, &web_document(&[], &[4, 5]), 0).unwrap();
        refused(
            verified_by(&credential, &web_document(&[4], &[5]), 0),
            "not listed under `assertionMethod`",
        );
    }
}

#[test]
fn two_keys_and_no_kid_is_refused() {
    let token = jwt(&key(4), json!({ "kid": null }), registered(json!({ "iss": WEB })));
    verified_by(&token, &web_document(&[5], &[4]), 0).unwrap();
    refused(verified_by(&token, &web_document(&[], &[4, 5]), 0), "no `kid`");
}

#[test]
fn refuses_other_documents_from_the_same_issuer() {
    let about = |patch| json!({ "credentialSubject": patch });
    let subject = &unsigned(json!({}))["credentialSubject"];
    for (patch, cause) in [
        (json!({ "type": ["VerifiableCredential"] }), "LazaretPartnerCredential"),
        (json!({ "type": ["LazaretPartnerCredential"] }), "VerifiableCredential"),
        (json!({ "@context": [TERMS, V2] }), "`@context`"),
        (json!({ "validUntil": null }), "never expires"),
        (json!({ "validUntil": "+200000-01-01T00:00:00Z" }), "`validUntil`"),
        (json!({ "validFrom": [at(50)] }), "`validFrom`"),
        (json!({ "id": "a".repeat(257) }), "at most 256"),
        (about(json!([subject, subject])), "one `credentialSubject`"),
        (about(json!({ "id": null })), "credentialSubject.id"),
        (about(json!({ "hub": null })), "`hub`"),
        (about(json!({ "agents": ["a", 1] })), "`agents`"),
        (about(json!({ "depth": 8 })), "at most 7"),
        (about(json!({ "budget": { "tasks": 1, "euros": 5 } })), "unknown field"),
        (about(json!({ "budget": [{ "tasks": 1 }] })), "`budget`"),
        (about(json!({ "budget": { "tasks": -1 } })), "`budget`"),
        (json!({ "name": "a".repeat(MAX_SIZE) }), "larger than"),
    ] {
        refused(verified(signed(patch.clone())), cause);
        refused(verified(vc_jwt(patch)), cause);
    }
    refused(verified(vc_jwt(json!({})) + &" ".repeat(4 * MAX_SIZE)), "larger than");
    for typ in ["at+jwt", "vp+jwt", "dc+sd-jwt"] {
        refused(
            verified(jwt(&key(1), json!({ "typ": typ }), unsigned(json!({})))),
            "no credential",
        );
    }
}

#[test]
fn a_jwt_and_its_credential_must_agree() {
    let other = key(9).did().clone();
    for claim in ["iss", "sub", "jti"] {
        refused(verified(vc_jwt(json!({ claim: other }))), "the credential says");
    }
    refused(verified(vc_jwt(json!({ "aud": other }))), "`aud`");
    let until =
        |seconds| verified(vc_jwt(json!({ "exp": at(seconds).timestamp() }))).unwrap().valid_until;
    assert_eq!((until(50), until(200)), (at(50), at(100)));
    refused(verified(vc_jwt(json!({ "nbf": at(50).timestamp() }))), "is valid from");
    let fractional = verified(vc_jwt(json!({ "nbf": at(0).timestamp() as f64 + 0.5 }))).unwrap();
    assert_eq!(fractional.valid_from.unwrap().timestamp_subsec_millis(), 500);
}

#[test]
fn no_status_entry_goes_unseen() {
    let status = |entries| {
        verified(signed(json!({ "credentialStatus": entries }))).map(|claims| claims.status)
    };
    let expected = [StatusEntry::revocation("https://example.com/1".into(), 7)];
    assert_eq!(status(entry(json!({ "statusListIndex": 7 }))).unwrap(), expected);
    assert_eq!(
        status(json!([entry(json!({ "statusPurpose": "refresh" })), entry(json!({}))])).unwrap(),
        expected
    );
    let beside = registered(json!({ "credentialStatus": entry(json!({})) }));
    assert_eq!(verified(jwt(&key(1), json!({}), beside)).unwrap().status, expected);
    for (entries, cause) in [
        (entry(json!({ "type": "RevocationList2020Status" })), "BitstringStatusListEntry"),
        (entry(json!({ "statusSize": 2 })), "one bit"),
        (entry(json!({ "statusPurpose": "message" })), "`statusPurpose`"),
        (entry(json!({ "statusListIndex": "-1" })), "whole number"),
        (entry(json!({ "statusListCredential": "a".repeat(513) })), "512 bytes"),
        (vec![entry(json!({})); 3].into(), "more than 2"),
    ] {
        refused(status(entries), cause);
    }
}

#[test]
fn refuses_duplicate_keys_in_every_part() {
    let twice = |document: Value| {
        document.to_string().replace(r#""agents":"#, r#""agents":["all"],"agents":"#)
    };
    refused(verified(twice(signed(json!({})))), "appears twice");
    refused(
        verified(jwt(&key(1), json!({ "typ": "vc+jwt" }), twice(unsigned(json!({}))))),
        "appears twice",
    );
    let header = base64url(r#"{"alg":"EdDSA","x":1,"x":2}"#);
    refused(verified(format!("{header}.e30.")), "appears twice");
}

#[test]
fn a_credential_with_no_id_keeps_one_name_however_it_is_written() {
    let id = |written: String| verified(written).unwrap().id;
    let unnamed = id(signed(json!({ "id": null })).to_string());
    assert_eq!(id(vc_jwt(json!({ "id": null }))), unnamed);
    assert_ne!(id(vc_jwt(json!({ "id": null, "validUntil": at(99) }))), unnamed);
}

#[test]
fn no_damaged_byte_changes_what_is_believed() {
    for written in [signed(json!({})).to_string(), vc_jwt(json!({}))] {
        for at in 0..written.len() {
            let mut damaged = written.clone().into_bytes();
            damaged[at] ^= 1;
            assert!(
                verified(String::from_utf8(damaged).unwrap()).is_err(),
                "byte {at} of {written}"
            );
        }
    }
}

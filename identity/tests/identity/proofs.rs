use lazaret_identity::{Curve, Document, SigningKey, data_integrity};
use lazaret_ssi::Hash;
use lazaret_testkit::shared_json;
use serde_json::{Value, json};

use crate::issuing::*;
use crate::{at, key, refused};

const SUITES: [&str; 2] = ["eddsa-jcs-2022", "eddsa-rdfc-2022"];

fn signed(suite: &str, options: Value) -> Value {
    let limited = unsigned(json!({ "credentialSubject": { "budget": { "tasks": 1 } } }));
    proved(limited, &key(1), patched(json!({ "cryptosuite": suite }), options))
}

#[test]
fn verifies_the_w3c_vectors() {
    for path in [
        "vc-di-eddsa/eddsa-jcs-2022/signedJCS.json",
        "vc-di-eddsa/eddsa-rdfc-2022/signedDataInt.json",
        "vc-di-ecdsa/ecdsa-jcs-2019-p256/signedJCSECDSAP256.json",
        "vc-di-ecdsa/ecdsa-rdfc-2019-p256/signedECDSAP256.json",
    ] {
        let Some(mut signed) = shared_json(&format!("vectors/{path}")) else { return };
        let signer = data_integrity::verify(signed.as_object().unwrap(), at(0)).unwrap();
        assert_eq!(signed["proof"]["verificationMethod"], signer.key_id());
        signed["credentialSubject"]["alumniOf"] = json!("Another school");
        refused(data_integrity::verify(signed.as_object().unwrap(), at(0)), "does not match");
    }
}

#[test]
fn makes_the_w3c_proof() {
    let Some(signed) = shared_json("vectors/vc-di-eddsa/eddsa-jcs-2022/signedJCS.json") else {
        return;
    };
    let pair = shared_json("vectors/vc-di-eddsa/keyPair.json").unwrap();
    let private = pair["privateKeyMultibase"].as_str().unwrap().trim_start_matches('z');
    let seed = bs58::decode(private).into_vec().unwrap();
    let key = SigningKey::from_seed(seed[2..].try_into().unwrap()).unwrap();

    let mut unsigned = signed.as_object().unwrap().clone();
    let created = unsigned.remove("proof").unwrap()["created"].as_str().unwrap().parse().unwrap();
    assert_eq!(Value::from(data_integrity::sign(unsigned, &key, created).unwrap()), signed);
}

#[test]
fn a_suite_takes_only_its_own_curves_and_their_hashes() {
    let check = |curve, suite, hash| {
        let issuer = Ecdsa::new(curve);
        let options = json!({ "cryptosuite": suite, "verificationMethod": issuer.did.key_id() });
        let credential =
            proved_by(unsigned(json!({ "issuer": issuer.did })), options, hash, |bytes| {
                issuer.sign(bytes)
            });
        verified_by(credential, &Document::implied(&issuer.did).unwrap(), 0)
    };
    for suite in ["ecdsa-jcs-2019", "ecdsa-rdfc-2019"] {
        check(Curve::P256, suite, Hash::Sha256).unwrap();
        check(Curve::P384, suite, Hash::Sha384).unwrap();
        refused(check(Curve::P384, suite, Hash::Sha256), "does not match");
        refused(check(Curve::Secp256k1, suite, Hash::Sha256), "is not for a secp256k1 key");
    }
    refused(check(Curve::P256, "eddsa-jcs-2022", Hash::Sha256), "is not for a P-256 key");
}

#[test]
fn a_date_is_hashed_as_written() {
    for suite in SUITES {
        let mut credential = signed(suite, json!({ "created": "2026-06-01T00:00:00+00:00" }));
        verified(&credential).unwrap();
        credential["proof"]["created"] = json!("2026-06-01T00:00:00Z");
        refused(verified(credential), "does not match");
    }
}

#[test]
fn refuses_any_change_after_signing() {
    for suite in SUITES {
        let credential = signed(suite, json!({ "expires": at(50) }));
        let value = credential["proof"]["proofValue"].as_str().unwrap();
        let as_anp = base64url(bs58::decode(value.strip_prefix('z').unwrap()).into_vec().unwrap());
        for (patch, cause) in [
            (json!({ "credentialSubject": { "agents": ["a", "b", "c"] } }), "does not match"),
            (json!({ "credentialSubject": { "budget": null } }), "does not match"),
            (json!({ "validUntil": at(101) }), "does not match"),
            (json!({ "proof": { "expires": null } }), "does not match"),
            (json!({ "proof": { "proofValue": as_anp } }), "does not match"),
            (json!({ "proof": null }), "there is no `proof`"),
            (json!({ "proof": [credential["proof"], credential["proof"]] }), "one object"),
        ] {
            refused(verified(patched(credential.clone(), patch)), cause);
        }
    }
}

#[test]
fn checks_the_options_that_were_signed() {
    for (options, cause) in [
        (json!({ "proofPurpose": "authentication" }), "`proofPurpose`"),
        (json!({ "type": "Ed25519Signature2020" }), "`type`"),
        (json!({ "cryptosuite": "bbs-2023" }), "`cryptosuite`"),
        (json!({ "created": "yesterday" }), "`created`"),
        (json!({ "expires": at(0) }), "it expired"),
        (json!({ "@context": [V2] }), "`@context`"),
    ] {
        refused(verified(signed(SUITES[0], options)), cause);
    }
    assert_eq!(
        verified(signed(SUITES[0], json!({ "expires": at(50) }))).unwrap().valid_until,
        at(50)
    );
}

#[test]
fn a_holder_cannot_respell_a_limit_out_of_sight() {
    let credential = signed(SUITES[1], json!({ "expires": at(50) }));
    let budget = "https://www.w3.org/ns/credentials/undefined-term#budget";
    let expires = json!({ "@value": at(50), "@type": "http://www.w3.org/2001/XMLSchema#dateTime" });
    for patch in [
        json!({ "credentialSubject": { "budget": null, budget: { "tasks": 1 } } }),
        json!({ "proof": { "expires": null, "https://w3id.org/security#expiration": expires } }),
    ] {
        refused(verified(patched(credential.clone(), patch)), "not plain JSON");
    }
    let foreign = json!({ "@context": [V2, TERMS, "https://example.com/context"] });
    refused(verified(patched(credential, foreign)), "none is fetched");
}

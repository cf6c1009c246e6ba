use aws_lc_rs::digest::{SHA256, SHA384, digest};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use lazaret_ssi::{Disclosed, Error, disclose, sd_hash};
use serde_json::{Value, json};

use crate::refused;

/// A disclosure and its digest.
fn hidden(parts: Value) -> (String, String) {
    let encoded = URL_SAFE_NO_PAD.encode(parts.to_string());
    let digest = URL_SAFE_NO_PAD.encode(digest(&SHA256, encoded.as_bytes()));
    (encoded, digest)
}

fn apply(payload: &Value, disclosures: &[&str]) -> Result<Disclosed, Error> {
    disclose(payload.as_object().unwrap().clone(), disclosures)
}

#[test]
fn puts_back_what_is_disclosed_and_leaves_no_trace_of_the_rest() {
    let (first, second) = (hidden(json!(["1", "a"])), hidden(json!(["2", "b"])));
    let list = hidden(json!(["3", "a/gents", [{ "...": first.1 }, { "...": second.1 }, "c"]]));
    let payload = json!({ "_sd_alg": "sha-256", "iss": "i", "_sd": [list.1, "decoy"] });

    let shown = apply(&payload, &[&second.0, &list.0]).unwrap();
    assert_eq!(Value::from(shown.claims), json!({ "iss": "i", "a/gents": ["b", "c"] }));
    assert_eq!(shown.pointers, ["/a~1gents", "/a~1gents/0"]);
    assert_eq!(Value::from(apply(&payload, &[]).unwrap().claims), json!({ "iss": "i" }));
    refused(apply(&payload, &[&second.0]), "no digest refers");
    refused(apply(&payload, &[&list.0, &list.0]), "disclosure is repeated");
}

#[test]
fn hashes_with_the_algorithm_that_the_issuer_names() {
    let (encoded, short) = hidden(json!(["1", "a", 1]));
    let long = URL_SAFE_NO_PAD.encode(digest(&SHA384, encoded.as_bytes()));
    let payload = |name, digest| json!({ "_sd_alg": name, "_sd": [digest] });
    assert_eq!(apply(&payload("sha-384", &long), &[&encoded]).unwrap().claims["a"], 1);
    assert_eq!(sd_hash(payload("sha-384", &long).as_object().unwrap(), &encoded).unwrap(), long);
    refused(apply(&payload("sha-384", &short), &[&encoded]), "no digest refers");
    refused(apply(&payload("md5", &short), &[]), "not supported");
}

#[test]
fn refuses_a_malformed_payload() {
    for (payload, cause) in [
        (json!({ "_sd": ["d", "d"] }), "is repeated"),
        (json!({ "_sd": ["d"], "a": [{ "...": "d" }] }), "is repeated"),
        (json!({ "_sd": "d" }), "not an array"),
        (json!({ "_sd": [1] }), "not a string"),
        (json!({ "a": { "...": "d" } }), "stand alone"),
        (json!({ "a": [{ "...": "d", "b": 1 }] }), "stand alone"),
    ] {
        refused(apply(&payload, &[]), cause);
    }
}

#[test]
fn refuses_a_disclosure_that_does_not_fit_its_place() {
    for (parts, cause) in [
        (json!(["s", "exp", 9]), "already exists"),
        (json!(["s", "_sd", []]), "reserved"),
        (json!(["s", "...", "d"]), "reserved"),
        (json!(["s", "_sd_alg", "md5"]), "reserved"),
        (json!(["s", "$serde_json::private::Number", "1"]), "reserved"),
        (json!(["s", 1]), "has no name"),
        (json!([1, "a", 1]), "neither"),
        (json!(["s", "a", 1, 2]), "neither"),
        (json!({ "a": 1 }), "not a JSON array"),
    ] {
        let (encoded, digest) = hidden(parts);
        refused(apply(&json!({ "exp": 1, "_sd": [digest] }), &[&encoded]), cause);
    }
    let (encoded, digest) = hidden(json!(["s", "a", 1]));
    refused(apply(&json!({ "a": [{ "...": digest }] }), &[&encoded]), "has a name");
    refused(apply(&json!({}), &["!"]), "base64url");
}

#[test]
fn bounds_the_number_and_depth_of_disclosures() {
    refused(apply(&json!({}), &[""; 257]), "256 disclosures");
    refused(apply(&json!({ "a".repeat(1024): 1 }), &[]), "path");
    let (mut payload, mut nested) = (json!({}), Vec::new());
    for _ in 0..65 {
        let (encoded, digest) = hidden(json!(["s", "a", payload]));
        nested.push(encoded);
        payload = json!({ "_sd": [digest] });
    }
    refused(apply(&payload, &nested.iter().map(String::as_str).collect::<Vec<_>>()), "nesting");
}

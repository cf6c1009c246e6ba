//! The documents that the hub writes for ANP, and its signatures beside the official SDK's.

use chrono::DateTime;
use http::{HeaderMap, Method};
use lazaret_identity::anp::{Listing, bound_did, sign_request, verify_proof};
use lazaret_identity::request_signature::Request;
use lazaret_identity::{Did, Document, Error, Jwk};
use lazaret_testkit::shared_json;
use serde_json::{Map, Value, json};

use crate::{at, key};

fn read(did: &Did, members: Map<String, Value>) -> Result<Document, Error> {
    Document::check(did, Value::Object(members).to_string().as_bytes(), at(0))
}

fn listing() -> Listing {
    Listing { asserting: vec![("cards-1".into(), key(2).public().clone())], ..Listing::default() }
}

#[test]
fn each_key_is_listed_for_its_own_purpose_alone() {
    let (requests, cards) = (key(1), key(2));
    let web = Did::web("a.example").unwrap();
    let bound = bound_did("a.example/x", requests.public()).unwrap();
    let authenticating = [("key-1".into(), requests.public().clone())];
    let of_web = read(&web, listing().web(&web, &authenticating)).unwrap();
    let of_bound = read(&bound, listing().bound(&bound, &requests, None, at(0)).unwrap()).unwrap();

    assert!(of_web.assertion_key("#key-1").is_err());
    for document in [of_web, of_bound] {
        assert_eq!(document.authentication_key("#key-1").as_ref(), Ok(requests.public()));
        assert_eq!(document.assertion_key("#cards-1").as_ref(), Ok(cards.public()));
        assert!(document.authentication_key("#cards-1").is_err());
    }
}

#[test]
fn a_did_whose_key_was_replaced_names_its_successor_and_signs_no_request() {
    let [old, new] = [1, 3].map(|seed| bound_did("a.example/x", key(seed).public()).unwrap());
    let retired = Listing::default().bound(&old, &key(1), Some(&new), at(0)).unwrap();
    let withdrawn = Listing::default().withdrawn(&old, key(1).public(), &new);

    assert_eq!(verify_proof(&retired, &key(1).public().clone().into(), at(0)), Ok(()));
    assert_eq!((withdrawn.get("proof"), &withdrawn["assertionMethod"]), (None, &json!([])));
    for document in [retired, withdrawn] {
        assert_eq!(document["authentication"], json!([]));
        let successor = Some(new.clone());
        assert_eq!(read(&old, document).unwrap_err(), Error::Deactivated { successor });
    }
}

#[test]
fn the_sdks_dids_and_proofs_follow_from_their_keys() {
    for name in ["sdk-did", "sdk-did-leading-z", "w3c-did"] {
        let Some(vector) = shared_json(&format!("vectors/anp/{name}.json")) else { return };
        let (did, mut members): (Did, _) =
            (vector["id"].as_str().unwrap().parse().unwrap(), vector.as_object().unwrap().clone());
        let own = read(&did, members.clone()).unwrap().assertion_key("#key-1").unwrap();
        let url = did.document_url().unwrap();
        assert_eq!(bound_did(url.rsplit_once("/e1_").unwrap().0, &own), Ok(did), "{name}");

        let [own, other] = [own, key(1).public().clone()].map(Jwk::from);
        assert_eq!(verify_proof(&members, &own, at(0)), Ok(()), "{name}");
        assert_eq!(verify_proof(&members, &other, at(0)).unwrap_err().code(), "invalid_proof");
        members.insert("service".into(), json!([{ "id": "#added" }]));
        assert_eq!(verify_proof(&members, &own, at(0)).unwrap_err().code(), "invalid_proof");
    }
}

/// The SDK's verifier accepts only its own spelling of `Signature-Input`.
#[test]
fn a_request_is_signed_in_the_sdks_own_words() {
    let Some(vector) = shared_json("vectors/anp/sdk-requests.json") else { return };
    let signer = key(1).known_as(&format!("{}#key-1", vector["did"].as_str().unwrap())).unwrap();
    for sent in vector["requests"].as_array().unwrap() {
        let text = |pointer| sent.pointer(pointer).and_then(Value::as_str);
        let input = text("/headers/Signature-Input").unwrap();
        let parameter = |name| input.split(';').find_map(|part| part.strip_prefix(name)).unwrap();
        let created = DateTime::from_timestamp(parameter("created=").parse().unwrap(), 0).unwrap();
        let request = Request {
            method: &text("/method").unwrap().parse::<Method>().unwrap(),
            target: &text("/url").unwrap().parse().unwrap(),
            headers: &HeaderMap::new(),
            body: text("/body").unwrap().as_bytes(),
        };
        let nonce = Some(parameter("nonce=").trim_matches('"'));
        let ours = sign_request(request, &[], &signer, nonce, created).unwrap();

        assert_eq!(ours["signature-input"], input);
        let digest = ours.get("content-digest").map(|value| value.to_str().unwrap());
        assert_eq!(digest, text("/headers/Content-Digest"));
    }
}

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use http::{HeaderMap, Method};
use lazaret_identity::request_signature::{Request, verify};
use lazaret_identity::{Did, Document, Jwk, data_integrity};
use lazaret_testkit::shared_json;
use serde_json::{Value, json};

use crate::{at, key};

const WEB: &str = "did:web:example.com";

fn check(document: &Value) -> Result<Document, &'static str> {
    let did = document["id"].as_str().unwrap().parse().unwrap();
    Document::check(&did, document.to_string().as_bytes(), at(0)).map_err(|error| error.code())
}

fn method(id: &str, seed: u8) -> Value {
    json!({ "id": id, "type": "JsonWebKey2020", "publicKeyJwk": key(seed).public_jwk() })
}

#[test]
fn an_escaped_colon_is_a_port_and_a_plain_one_a_path() {
    for (did, url) in [
        (WEB, "https://example.com/.well-known/did.json"),
        ("did:web:example.com%3A3000", "https://example.com:3000/.well-known/did.json"),
        ("did:web:example.com:3000", "https://example.com/3000/did.json"),
        ("did:wba:localhost%3a8443:user:a%40b", "https://localhost:8443/user/a%40b/did.json"),
    ] {
        assert_eq!(did.parse::<Did>().unwrap().document_url().unwrap(), url);
    }
}

#[test]
fn a_name_cannot_lead_elsewhere_than_it_seems_to() {
    let hosts = [
        "127.0.0.1",
        "2130706433",
        "0x7f.0x1",
        "%5B%3A%3A1%5D",
        "a.example%40b.example",
        "a.example/b",
        "a.example%3A0",
        "",
    ];
    let paths = [
        "a.example:..",
        "a.example:%2E%2e",
        "a.example::b",
        "a.example:b%2Fc",
        "a.example:b?c",
        "a.example:b#c",
        "a.example:%",
    ];
    for name in hosts.into_iter().chain(paths) {
        assert!(format!("did:web:{name}").parse::<Did>().is_err(), "{name}");
    }
    assert!("did:wba:a.example:k1_abc".parse::<Did>().is_err());
}

#[test]
fn reads_the_published_keys_of_every_supported_curve() {
    let (mut read, mut refused) = (0, 0);
    for name in ["nist-curves", "secp256k1"] {
        let Some(vectors) = shared_json(&format!("vectors/did-key/{name}.json")) else { return };
        for (did, vector) in vectors.as_object().unwrap() {
            let method = vector.get("verificationMethod").unwrap_or(&vector["verificationKeyPair"]);
            let jwk = &method["publicKeyJwk"];
            let Ok(key) = did.parse::<Did>().and_then(|did| did.key()) else {
                assert_eq!(jwk["crv"], "P-521");
                refused += 1;
                continue;
            };
            assert_eq!(Did::of(&key).as_str(), did);
            if let Some(point) = method["publicKeyBase58"].as_str() {
                assert_eq!(key.as_bytes(), bs58::decode(point).into_vec().unwrap());
            } else {
                assert_eq!(Jwk::from(key.clone()), serde_json::from_value(jwk.clone()).unwrap());
                let same: Did =
                    format!("did:jwk:{}", URL_SAFE_NO_PAD.encode(jwk.to_string())).parse().unwrap();
                assert_eq!(same.key().unwrap(), key);
            }
            read += 1;
        }
    }
    assert_eq!((read, refused), (11, 2));
}

#[test]
fn a_jwk_must_be_a_public_signing_key_on_its_curve() {
    let coordinate = URL_SAFE_NO_PAD.encode([7; 32]);
    let with = |name: &str, value: &str| {
        let mut jwk = key(1).public_jwk();
        jwk[name] = json!(value);
        jwk
    };
    let off_curve = json!({ "kty": "EC", "crv": "P-256", "x": coordinate, "y": coordinate });
    for (jwk, cause) in
        [(with("d", "AA"), "private"), (with("use", "enc"), "`use`"), (off_curve, "not a point")]
    {
        let did = format!("did:jwk:{}", URL_SAFE_NO_PAD.encode(jwk.to_string()));
        assert!(did.parse::<Did>().unwrap_err().to_string().contains(cause), "{cause}");
    }
}

#[test]
fn a_key_counts_only_where_it_is_listed_for_authentication() {
    let unusable =
        json!({ "id": "#x", "type": "X25519KeyAgreementKey2019", "publicKeyBase58": "?" });
    let document = check(&json!({
        "id": WEB,
        "verificationMethod": [
            unusable, method("#relative", 1), method(&format!("{WEB}#absolute"), 2), method("#asserts", 3),
            method("#twice", 1), method("#twice", 2), method("did:web:other.example#foreign", 1), 7,
        ],
        "authentication": [
            format!("{WEB}#relative"), "#absolute", method("#embedded", 4), "#twice", "#undefined", "#x",
            "did:web:other.example#foreign",
        ],
        "assertionMethod": ["#asserts"],
    }))
    .unwrap();
    let found = |name: &str| document.authentication_key(&format!("{WEB}#{name}"));
    for (name, seed) in [("relative", 1), ("absolute", 2), ("embedded", 4)] {
        assert_eq!(&found(name).unwrap(), key(seed).public());
    }
    for name in ["asserts", "twice", "undefined", "x", "foreign", "missing"] {
        assert_eq!(found(name).unwrap_err().code(), "invalid_verification_method", "{name}");
    }
    assert!(Did::from_key_id(WEB).is_err());
}

#[test]
fn a_document_of_another_did_or_a_deactivated_one_is_refused() {
    let other = json!({ "id": "did:web:other.example" }).to_string();
    assert_eq!(
        Document::check(&WEB.parse().unwrap(), other.as_bytes(), at(0)).unwrap_err().code(),
        "invalid_did_document"
    );
    assert_eq!(check(&json!({ "id": WEB, "deactivated": true })).unwrap_err(), "did_deactivated");
    let superseded =
        json!({ "id": WEB, "deactivated": true, "successorDid": "did:web:new.example" });
    assert_eq!(check(&superseded).unwrap_err(), "did_superseded");
    assert!(check(&json!({ "id": WEB, "deactivated": false })).is_ok());
}

#[test]
fn an_e1_document_must_be_proved_by_the_key_in_its_did() {
    let (did, good) = Document::write_wba("example.com:8443/ada", key(1), at(0)).unwrap();
    assert!(did.as_str().starts_with("did:wba:example.com%3A8443:ada:e1_") && check(&good).is_ok());

    // The server's owner adds a key of its own: with the old proof, with none, and with its own.
    let mut taken = good;
    taken["verificationMethod"].as_array_mut().unwrap().push(method("#new", 2));
    taken["assertionMethod"].as_array_mut().unwrap().push(json!("#new"));
    let mut unproved = taken.as_object().unwrap().clone();
    unproved.remove("proof");
    let reproved = data_integrity::sign(
        unproved.clone(),
        &key(2).known_as(&format!("{did}#new")).unwrap(),
        at(0),
    );
    for document in [taken, unproved.into(), reproved.unwrap().into()] {
        assert_eq!(check(&document).unwrap_err(), "invalid_did_document");
    }
}

#[test]
fn reads_the_anp_sdks_documents_and_requests() {
    let Some(sent) = shared_json("vectors/anp/sdk-requests.json") else { return };
    let documents = ["sdk-did", "w3c-did", "sdk-did-leading-z"]
        .map(|name| check(&shared_json(&format!("vectors/anp/{name}.json")).unwrap()).unwrap());
    let now = chrono::DateTime::from_timestamp(1_798_187_965, 0).unwrap();
    for request in sent["requests"].as_array().unwrap() {
        let text = |name: &str| request[name].as_str().unwrap();
        let headers = request["headers"].as_object().unwrap().iter();
        let headers: HeaderMap = headers
            .map(|(k, v)| (k.parse().unwrap(), v.as_str().unwrap().parse().unwrap()))
            .collect();
        let (method, target) =
            (text("method").parse::<Method>().unwrap(), text("url").parse().unwrap());
        let request = Request {
            method: &method,
            target: &target,
            headers: &headers,
            body: text("body").as_bytes(),
        };
        assert_eq!(
            verify(request, &[], &[&documents[0]], now).unwrap()[0].signer().as_str(),
            sent["did"]
        );
        assert!(verify(request, &[], &[&documents[2]], now).is_err());
    }
}

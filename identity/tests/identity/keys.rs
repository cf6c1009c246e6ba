use lazaret_identity::{Did, SigningKey};
use lazaret_testkit::shared_json;

use crate::key;

#[test]
fn derives_the_published_dids() {
    let Some(vectors) = shared_json("vectors/did-key/ed25519-x25519.json") else { return };
    assert!(vectors.as_object().unwrap().len() > 1);
    for (did, vector) in vectors.as_object().unwrap() {
        let hex = vector["seed"].as_str().unwrap();
        let byte = |i: usize| u8::from_str_radix(hex.get(2 * i..2 * i + 2).unwrap(), 16).unwrap();
        let key = SigningKey::from_seed(&std::array::from_fn(byte)).unwrap();
        assert_eq!(key.did().as_str(), did);
        assert_eq!(&did.parse::<Did>().unwrap().key().unwrap(), key.public());
    }
}

#[test]
fn says_what_is_wrong_with_a_did() {
    let whole = key(1).did().to_string();
    for (text, cause) in [
        ("alice", "not a DID"),
        ("did:example:1", "not a did:key"),
        ("did:key:z0OIl", "base58"),
        // The neutral point, for which anyone can sign.
        ("did:key:z6MkeXATEjyXENzBXBxgC5EHk2JE5aqd7qMGGtDpLUH1e2Sj", "anyone can sign"),
        (whole.get(..40).unwrap(), "no usable key"),
    ] {
        assert!(text.parse::<Did>().unwrap_err().to_string().contains(cause), "{text}");
    }
    assert!(Did::from_key_id(&format!("{whole}#other")).is_err());
}

#[test]
fn reads_key_files_as_people_save_them() {
    let pem = key(1).to_pem().unwrap();
    for text in [pem.replace('\n', "\r\n"), format!("\u{feff}{}", *pem), pem.trim().to_owned()] {
        assert_eq!(SigningKey::from_pem(&text).unwrap().did(), key(1).did());
    }
    let cut = SigningKey::from_pem(pem.get(..50).unwrap()).unwrap_err();
    assert!(cut.to_string().contains("cut short"));
}

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use lazaret_identity::jwe::{self, Header, OpeningKey, SharedKey};
use serde_json::json;

use crate::{key, refused};

#[test]
fn only_the_recipient_opens_a_message_and_only_unchanged() {
    let (ours, other) = (OpeningKey::generate().unwrap(), OpeningKey::generate().unwrap());
    let sealed = jwe::seal(ours.public(), Header::new(), b"secret").unwrap();
    assert_eq!(ours.open(&sealed).unwrap().plaintext, b"secret");
    refused(other.open(&sealed), "another key");
    for at in 0..sealed.len() {
        let mut changed = sealed.clone().into_bytes();
        changed[at] ^= 1;
        assert!(ours.open(&String::from_utf8(changed).unwrap()).is_err(), "byte {at}");
        assert!(ours.open(sealed.get(..at).unwrap()).is_err(), "cut at {at}");
    }
    refused(jwe::seal(key(1).public(), Header::new(), b""), "P-256");
}

#[test]
fn other_algorithms_and_headers_that_change_the_meaning_are_refused() {
    let (shared, ours) = (SharedKey::new([7; 32]), OpeningKey::generate().unwrap());
    refused(ours.open(&shared.seal(Header::new(), b"").unwrap()), "must use ECDH-ES");
    for name in ["crit", "zip"] {
        let header = Header::from_iter([(name.into(), json!("DEF"))]);
        refused(shared.open(&shared.seal(header, b"").unwrap()), "not supported");
    }
    let one = URL_SAFE_NO_PAD.encode([1; 32]);
    let epk = json!({ "kty": "EC", "crv": "P-256", "x": one, "y": one });
    let header = json!({ "alg": "ECDH-ES", "enc": "A256GCM", "epk": epk }).to_string();
    let [header, iv, tag] =
        [header.as_bytes(), &[0; 12], &[0; 16]].map(|part| URL_SAFE_NO_PAD.encode(part));
    refused(ours.open(&format!("{header}..{iv}..{tag}")), "not a point");
}

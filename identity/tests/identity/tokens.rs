use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use lazaret_identity::jws;
use lazaret_identity::vouch::{Purpose, VouchedKeys};
use serde_json::{Value, json};

use crate::{at, key};

fn claims() -> Value {
    json!({ "iss": key(1).did(), "aud": key(1).did(), "exp": at(10).timestamp() })
}

fn check(token: &str, seconds: i64) -> Result<Value, String> {
    jws::verify_jwt(token, "at+jwt", &[key(2).did().clone()], key(1).did(), at(seconds))
        .map_err(|error| error.to_string())
}

#[test]
fn a_token_needs_its_key_type_hub_and_time() {
    let good = jws::sign(&key(2), "at+jwt", &claims()).unwrap();
    assert_eq!(check(&good, 9).unwrap(), claims());
    assert!(check(&good, 10).unwrap_err().contains("expired"));

    let refusal = |signer, typ, claims: Value| {
        check(&jws::sign(&key(signer), typ, &claims).unwrap(), 0).unwrap_err()
    };
    assert!(refusal(3, "at+jwt", claims()).contains("not trusted"));
    assert!(refusal(2, "eat+jwt", claims()).contains("its type"));
    for name in ["iss", "aud"] {
        let mut other = claims();
        other[name] = json!(key(4).did());
        assert!(refusal(2, "at+jwt", other).contains("another hub"));
    }
    let forever = json!({ "iss": key(1).did(), "aud": key(1).did() });
    assert!(refusal(2, "at+jwt", forever).contains("exp"));
}

#[test]
fn a_changed_token_is_refused() {
    let good = jws::sign(&key(2), "at+jwt", &claims()).unwrap();
    let parts: Vec<_> = good.split('.').collect();
    let mut longer = claims();
    longer["exp"] = json!(at(9999).timestamp());
    let changed = [parts[0], &URL_SAFE_NO_PAD.encode(longer.to_string()), parts[2]].join(".");
    assert!(check(&changed, 0).unwrap_err().contains("does not match"));

    for header in [json!({"alg": "none"}), json!({"alg": "EdDSA", "crit": ["b64"]})] {
        let mut header = header;
        (header["kid"], header["typ"]) = (json!(key(2).did().key_id()), json!("at+jwt"));
        let signed = format!("{}.{}", URL_SAFE_NO_PAD.encode(header.to_string()), parts[1]);
        let token = format!("{signed}.{}", URL_SAFE_NO_PAD.encode(key(2).sign(signed.as_bytes())));
        assert!(check(&token, 0).unwrap_err().contains("must use EdDSA"));
    }
}

#[test]
fn only_the_root_vouches_for_keys() {
    let statement = VouchedKeys::sign(&key(1), &[(Purpose::Cards, key(2).did())]).unwrap();
    let vouched = VouchedKeys::verify(&statement, key(1).did()).unwrap();
    assert_eq!(vouched.keys(Purpose::Cards), [key(2).did().clone()]);
    assert!(vouched.keys(Purpose::Tokens).is_empty());
    assert!(VouchedKeys::verify(&statement, key(2).did()).is_err());
}

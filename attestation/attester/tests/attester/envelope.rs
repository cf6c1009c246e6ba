//! The envelope's JSON, and what it refuses.

use lazaret_attester::{Evidence, Kind};

#[test]
fn the_envelope_has_a_fixed_form() {
    let evidence = Evidence::new(Kind::SevSnp, vec![0xfb, 0xff]).with_collateral([vec![1]]);
    let json = r#"{"version":1,"kind":"sev-snp","report":"+/8=","collateral":["AQ=="]}"#;
    assert_eq!(serde_json::to_string(&evidence).unwrap(), json);
    assert_eq!(Evidence::from_json(json.as_bytes()).unwrap(), evidence);
}

#[test]
fn what_is_not_understood_is_named() {
    for (json, says) in [
        (r#"{"parts":[],"version":2}"#, "version 2 is not supported"),
        (r#"{"version":1,"kind":"cca","report":""}"#, "unknown variant `cca`"),
        (r#"{"kind":"tdx","report":""}"#, "missing field `version`"),
        (r#"{"version":1,"kind":"tdx","report":"!"}"#, "not standard base64"),
        (r#"{"version":1,"kind":"tdx","report":"","gpu":""}"#, "unknown field `gpu`"),
        (r#"{"version":1,"kind":"tdx","report":"","report":""}"#, "duplicate field `report`"),
    ] {
        let error = Evidence::from_json(json.as_bytes()).unwrap_err();
        assert!(error.to_string().contains(says), "{json}: {error}");
    }
    let embedded = r#"{"version":2,"kind":"tdx","report":""}"#;
    assert!(serde_json::from_str::<Evidence>(embedded).is_err());
}

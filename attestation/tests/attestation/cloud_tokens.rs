//! Tokens in the shapes that Google and Microsoft publish, signed here with the test root's key.

use std::sync::LazyLock;

use aws_lc_rs::signature::RsaKeyPair;
use base64::{
    Engine,
    engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD},
};
use lazaret_attestation::{
    Code, Evidence, Kind, Measured, NamedBytes, appraise, appraise_with_keys,
    cloud::{ConfidentialSpacePolicy, IssuerKeys, MaaPolicy, TokenClaims, verify_token},
    inspect,
};
use serde_json::{Value, json};

use crate::{
    cloud_vtpm::{DATA, codes, modulus, runtime_claims, sign},
    simulation::{BINDING, flipped, now, parse, policy, starting},
};

const PROVIDER: &str = "https://shared.attest.example";
static KEY: LazyLock<RsaKeyPair> = LazyLock::new(|| {
    RsaKeyPair::from_pkcs8(include_bytes!("../../attester/test-root/snp-root.pk8")).unwrap()
});

fn google() -> Value {
    json!({
        "iss": "https://confidentialcomputing.googleapis.com", "aud": "lazaret/attestation/v1",
        "nbf": now().timestamp() + 60, "exp": now().timestamp() + 1,
        "eat_nonce": URL_SAFE_NO_PAD.encode(DATA), "dbgstat": "disabled-since-boot",
        "hwmodel": "GCP_INTEL_TDX", "swname": "CONFIDENTIAL_SPACE", "secboot": true,
        "submods": {
            "confidential_space": { "support_attributes": ["LATEST", "STABLE", "USABLE"] },
            "container": { "image_digest": image("ab"), "cmd_override": null, "env_override": null },
            "gce": { "project_id": "acme" },
        },
    })
}

fn azure(tdx: bool, nested: bool) -> Value {
    let mut claims = match tdx {
        true => json!({
            "x-ms-attestation-type": "tdxvm", "tdx_mrtd": "6d".repeat(48),
            "tdx_td_attributes_debug": false, "attester_tcb_status": "UpToDate",
        }),
        false => json!({
            "x-ms-attestation-type": "sevsnpvm", "x-ms-sevsnpvm-launchmeasurement": "6d".repeat(48),
            "x-ms-sevsnpvm-is-debuggable": false, "x-ms-sevsnpvm-migration-allowed": false,
            "x-ms-sevsnpvm-vmpl": 0,
        }),
    };
    claims["x-ms-compliance-status"] = "azure-compliant-cvm".into();
    claims["x-ms-runtime"] = runtime_claims(&[1], &DATA);
    if nested {
        let guests_own = runtime_claims(&[1], &[0; 64]);
        claims = json!({ "x-ms-attestation-type": "azurevm", "x-ms-isolation-tee": claims, "x-ms-runtime": guests_own });
    }
    claims["iss"] = PROVIDER.into();
    (claims["nbf"], claims["exp"]) = (now().timestamp().into(), (now().timestamp() + 1).into());
    claims
}

fn image(byte: &str) -> String {
    format!("sha256:{}", byte.repeat(32))
}

fn google_table(more: &str) -> Result<ConfidentialSpacePolicy, toml::de::Error> {
    toml::from_str(&format!("images = ['{}']\nhardware = ['GCP_INTEL_TDX']\n{more}", image("AB")))
}

fn maa_table(issuer: &str, more: &str) -> Result<MaaPolicy, toml::de::Error> {
    toml::from_str(&format!("issuers = ['{issuer}']\nparavisors = ['{}']\n{more}", "6d".repeat(48)))
}

fn signed(header: &Value, claims: &Value) -> Vec<u8> {
    let text = [header, claims].map(|part| URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
    format!("{text}.{}", URL_SAFE_NO_PAD.encode(sign(&KEY, text.as_bytes()))).into_bytes()
}

fn token(claims: &Value) -> Vec<u8> {
    signed(&json!({ "alg": "RS256", "kid": "k", "jku": "https://elsewhere.example/certs" }), claims)
}

/// Google gives the key's numbers, and Azure a certificate.
fn keys(kind: Kind) -> IssuerKeys {
    let (url, key) = if kind == Kind::Maa {
        let certificate = STANDARD.encode(lazaret_attester::test_root::SNP);
        (format!("{PROVIDER}/certs"), json!({ "kid": "k", "kty": "RSA", "x5c": [certificate] }))
    } else {
        let n = URL_SAFE_NO_PAD.encode(modulus(&KEY));
        let url = google_table("").unwrap().keys_url().to_owned();
        (url, json!({ "kid": "k", "kty": "RSA", "n": n, "e": "AQAB" }))
    };
    IssuerKeys::read(&url, json!({ "keys": [key] }).to_string().as_bytes()).unwrap()
}

fn verify(kind: Kind, token: Vec<u8>) -> Result<TokenClaims, Code> {
    verify_token(&Evidence::new(kind, token), &keys(kind), now()).map_err(|reason| reason.code)
}

fn changed(mut claims: Value, pointer: &str, value: Value) -> Value {
    *claims.pointer_mut(pointer).unwrap() = value;
    claims
}

/// Each claim is tried with a wrong value and with none.
fn assert_refused(kind: Kind, claims: &Value, cases: &[(&str, Value, Code)]) {
    for (pointer, value, code) in cases {
        let with = |value| verify(kind, token(&changed(claims.clone(), pointer, value)));
        assert_eq!(with(value.clone()), Err(*code), "{pointer}");
        assert!(with(Value::Null).is_err(), "{pointer}");
    }
}

#[test]
fn a_sound_token_gives_the_report_data_and_names_its_cloud() {
    let listed = changed(google(), "/eat_nonce", json!([URL_SAFE_NO_PAD.encode(DATA)]));
    let mut sound = vec![
        (Kind::ConfidentialSpace, google(), "google"),
        (Kind::ConfidentialSpace, listed, "google"),
    ];
    sound.extend((0..4).map(|form| (Kind::Maa, azure(form < 2, form % 2 == 0), "azure")));
    for (kind, claims, cloud) in sound {
        let claims = verify(kind, [token(&claims), b"\n".to_vec()].concat()).unwrap();
        assert_eq!((claims.report_data().0, claims.trusting()), (DATA, cloud));
        assert_eq!(serde_json::to_value(claims).unwrap()["trusting"], cloud);
    }
}

#[test]
fn googles_claims_are_each_checked() {
    let nonce = URL_SAFE_NO_PAD.encode(DATA);
    let cases = [
        ("/iss", PROVIDER.into(), Code::CloudToken),
        ("/aud", "https://sts.googleapis.com".into(), Code::CloudToken),
        ("/nbf", (now().timestamp() + 61).into(), Code::CloudToken),
        ("/exp", now().timestamp().into(), Code::CloudToken),
        ("/exp", i64::MAX.into(), Code::CloudToken),
        ("/dbgstat", "enabled".into(), Code::Debug),
        ("/swname", "GCE".into(), Code::GuestConfiguration),
        ("/secboot", false.into(), Code::GuestConfiguration),
        ("/submods/confidential_space/support_attributes", json!(["USABLE"]), Code::TcbOutOfDate),
        ("/eat_nonce", json!([nonce, nonce]), Code::BindingMismatch),
        ("/eat_nonce", "AAAAAAAAAAAA".into(), Code::BindingMismatch),
    ];
    assert_refused(Kind::ConfidentialSpace, &google(), &cases);
}

#[test]
fn azures_claims_are_each_checked() {
    let snp = [
        ("/iss", "https://other.attest.example".into(), Code::CloudToken),
        ("/x-ms-attestation-type", "sgx".into(), Code::EvidenceUnsupported),
        ("/x-ms-sevsnpvm-is-debuggable", true.into(), Code::Debug),
        ("/x-ms-sevsnpvm-migration-allowed", true.into(), Code::Migratable),
        ("/x-ms-sevsnpvm-vmpl", 2.into(), Code::VmplMismatch),
        ("/x-ms-compliance-status", "azure-compliant-uvm".into(), Code::PlatformConfiguration),
        ("/x-ms-runtime/user-data", "d7".into(), Code::CloudToken),
    ];
    assert_refused(Kind::Maa, &azure(false, false), &snp);
    let tdx = [
        ("/x-ms-isolation-tee/tdx_td_attributes_debug", true.into(), Code::Debug),
        ("/x-ms-isolation-tee/attester_tcb_status", "OutOfDate".into(), Code::TcbStatus),
    ];
    assert_refused(Kind::Maa, &azure(true, true), &tdx);
}

#[test]
fn only_the_issuers_signature_counts() {
    let (kind, whole) = (Kind::ConfidentialSpace, token(&google()));
    let keys = keys(kind);
    let flips = (0..whole.len() * 8).map(|bit| flipped(&whole, bit));
    for token in flips.chain((0..whole.len()).map(|length| whole[..length].to_vec())) {
        assert!(verify_token(&Evidence::new(kind, token), &keys, now()).is_err());
    }
    for (header, code) in [
        (json!({ "alg": "none", "kid": "k" }), Code::CloudToken),
        (json!({ "alg": "RS256", "kid": "k", "crit": ["x"] }), Code::CloudToken),
        (json!({ "alg": "RS256", "kid": "new" }), Code::CollateralMissing),
    ] {
        assert_eq!(verify(kind, signed(&header, &google())), Err(code));
    }
    assert_eq!(verify(Kind::Tdx, whole), Err(Code::CloudToken));
    let huge = changed(google(), "/hwmodel", "a".repeat(64 << 10).into());
    assert_eq!(verify(kind, token(&huge)), Err(Code::CloudToken));
    for document in ["", r#"{"keys":[{"kid":"k","x5c":["AAAA"]}]}"#] {
        assert!(IssuerKeys::read(PROVIDER, document.as_bytes()).is_err());
    }
}

#[test]
fn googles_table_refuses_what_it_does_not_name() {
    let (command, env) = ("/submods/container/cmd_override", "/submods/container/env_override");
    for (pointer, value, more, outcome) in [
        (command, json!([]), "projects = ['acme']", Ok(Measured::Workload)),
        (command, json!([]), "projects = ['other']", Err(Code::LaunchIdentity)),
        (command, json!(["sh"]), "", Err(Code::GuestConfiguration)),
        (command, json!(["sh"]), "allow_command_override = true", Ok(Measured::Boot)),
        (env, json!({ "HUB": "x" }), "env_overrides = ['HUB']", Ok(Measured::Workload)),
        (
            env,
            json!({ "LD_PRELOAD": "x" }),
            "env_overrides = ['HUB']",
            Err(Code::GuestConfiguration),
        ),
        ("/hwmodel", "GCP_AMD_SEV".into(), "", Err(Code::PlatformNotAllowed)),
        ("/submods/container/image_digest", image("cd").into(), "", Err(Code::MeasurementMismatch)),
    ] {
        let verified = verify(Kind::ConfidentialSpace, token(&changed(google(), pointer, value)));
        let Ok(TokenClaims::ConfidentialSpace(claims)) = verified else { panic!("{verified:?}") };
        assert_eq!(
            codes(google_table(more).unwrap().judge(&claims)),
            outcome.map_err(|code| vec![code])
        );
    }
}

#[test]
fn azures_table_refuses_what_it_does_not_name() {
    let boot = "/x-ms-runtime/vm-configuration/secure-boot";
    for (pointer, value, issuer, more, outcome) in [
        (boot, true.into(), PROVIDER, "", Ok(Measured::Firmware)),
        (boot, true.into(), "https://other.example", "", Err(Code::UntrustedRoot)),
        (boot, false.into(), PROVIDER, "", Err(Code::GuestConfiguration)),
        (boot, false.into(), PROVIDER, "allow_insecure_boot = true", Ok(Measured::Firmware)),
        ("/tdx_mrtd", "00".repeat(48).into(), PROVIDER, "", Err(Code::MeasurementMismatch)),
    ] {
        let verified = verify(Kind::Maa, token(&changed(azure(true, false), pointer, value)));
        let Ok(TokenClaims::Maa(claims)) = verified else { panic!("{verified:?}") };
        assert_eq!(
            codes(maa_table(issuer, more).unwrap().judge(&claims)),
            outcome.map_err(|code| vec![code])
        );
    }
    let evidence = Evidence::new(Kind::Maa, token(&azure(true, false)));
    let url =
        |issuer| maa_table(issuer, "").unwrap().keys_url(&evidence).map_err(|reason| reason.code);
    assert_eq!(url(PROVIDER), Ok(format!("{PROVIDER}/certs")));
    assert_eq!(url("https://shared.attest"), Err(Code::UntrustedRoot));
}

#[test]
fn the_tables_are_strict_and_all_of_them_is_digested() {
    for issuer in ["http://a.example", "https://", "https://a.example/", "https://*.example"] {
        assert!(maa_table(issuer, "").is_err(), "{issuer}");
    }
    assert!(maa_table(PROVIDER, "jku = true").is_err());
    assert!(google_table("projects = []").is_err() && google_table("debug = true").is_err());
    for (image, hardware) in [("latest", "GCP_AMD_SEV"), (&image("ab"), "GCP_SHIELDED_VM")] {
        let table = format!("images = ['{image}']\nhardware = ['{hardware}']");
        assert!(toml::from_str::<ConfidentialSpacePolicy>(&table).is_err());
    }

    let mut fed = Vec::new();
    let mut add = |_: &str, value: &dyn std::fmt::Display| fed.push(value.to_string());
    let more = "projects = ['acme']\nenv_overrides = ['HUB']\nallow_command_override = true";
    google_table(more).unwrap().digest(&mut add);
    maa_table(PROVIDER, "allow_insecure_boot = true").unwrap().digest(&mut add);
    let (image, paravisor) = (image("ab"), "6d".repeat(48));
    assert_eq!(fed, [&image, "GCP_INTEL_TDX", "acme", "HUB", "true", PROVIDER, &paravisor, "true"]);
}

#[test]
fn admission_needs_a_table_for_the_cloud_its_keys_and_the_binding() {
    let data = BINDING.report_data();
    let key = json!({ "kid": "k", "kty": "RSA", "n": URL_SAFE_NO_PAD.encode(modulus(&KEY)), "e": "AQAB" });
    let set = json!({ "keys": [key] }).to_string().into_bytes();
    for (kind, unbound, pointer, binding, cloud, measured) in [
        (
            Kind::ConfidentialSpace,
            google(),
            "/eat_nonce",
            URL_SAFE_NO_PAD.encode(data),
            "google",
            Measured::Workload,
        ),
        (
            Kind::Maa,
            azure(false, false),
            "/x-ms-runtime/user-data",
            hex::encode(data),
            "azure",
            Measured::Firmware,
        ),
    ] {
        let good = Evidence::new(kind, token(&changed(unbound.clone(), pointer, binding.into())));
        let own =
            starting(&inspect(good.report(), &[NamedBytes::new("keys", &set[..])], None, now()));
        let judge = |evidence: &Evidence, policy| {
            appraise_with_keys(evidence, &BINDING, &[policy], Some(&keys(kind)), now())
        };
        let appraisal = judge(&good, &own).unwrap();
        assert_eq!((appraisal.trusting(), appraisal.measured()), (Some(cloud), measured));
        assert_eq!(appraisal.valid_until().unwrap().timestamp(), now().timestamp() + 1);

        let hardware_only = policy("");
        assert_eq!(judge(&good, &hardware_only).unwrap_err().codes(), ["platform_not_allowed"]);
        assert!(hardware_only.keys_url(&good).is_err() && own.keys_url(&good).unwrap().is_some());
        assert_eq!(
            judge(&Evidence::new(kind, token(&unbound)), &own).unwrap_err().codes(),
            ["binding_mismatch"]
        );
        let with_own_keys = good.with_collateral([set.clone()]);
        assert_eq!(
            appraise(&with_own_keys, &BINDING, &[&own], now()).unwrap_err().codes(),
            ["collateral_missing"]
        );
    }
    let maa = |issuer: &str| {
        parse(&format!("maa = {{ issuers = ['{issuer}'], paravisors = ['{}'] }}", "6d".repeat(48)))
    };
    assert_ne!(maa(PROVIDER).digest(), maa("https://other.example").digest());
}

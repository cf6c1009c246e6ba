//! The claims in Google's and Azure's tokens, and their issuers' keys. Nothing is fetched.

use std::sync::LazyLock;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use lazaret_attestation::cloud::{IssuerKeys, verify_token};
use lazaret_attestation::{Evidence, Kind, Policy, appraise_with_keys};
use lazaret_attester::test_root;
use serde_json::{Value, json};

use crate::evidence::BINDING;
use crate::{NOW, Parser, Seeds, base64url, rsa_modulus, rsa_signature, text, texts};

pub(crate) const PARSERS: &[Parser] =
    &[(|| texts([google_claims()]), google), (azure_claims, azure), (|| texts([keys()]), key_set)];

const GOOGLE: &str = "https://confidentialcomputing.googleapis.com";
const AZURE: &str = "https://attest.test";

static POLICY: LazyLock<Policy> = LazyLock::new(|| {
    let policy = json!({
        "accept_measured": ["firmware", "boot", "workload"],
        "confidential_space": {
            "images": [image()], "hardware": ["GCP_INTEL_TDX"], "env_overrides": ["A"],
        },
        "maa": { "issuers": [AZURE], "paravisors": ["66".repeat(48)] },
    });
    serde_json::from_value(policy).unwrap()
});

fn image() -> String {
    format!("sha256:{}", "77".repeat(32))
}

fn user_data() -> String {
    BINDING.report_data().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// `@` stands for the issuer's key, which is made anew for each run.
fn keys() -> String {
    let other = json!({ "kid": "other", "x5c": [STANDARD.encode(test_root::SNP)] });
    json!({ "keys": [{ "kid": "k", "kty": "RSA", "n": "@", "e": "AQAB" }, other] }).to_string()
}

fn token(claims: &[u8]) -> String {
    let signed = format!("{}.{}", base64url(r#"{"alg":"RS256","kid":"k"}"#), base64url(claims));
    format!("{signed}.{}", base64url(rsa_signature(signed.as_bytes())))
}

/// Has the issuer sign the claims, and gives them if they are admitted, which they are only in date.
fn admitted(kind: Kind, claims: &[u8]) -> Option<Value> {
    let evidence = Evidence::new(kind, token(claims).into());
    let url = POLICY.keys_url(&evidence).ok()?.unwrap();
    assert!(url == format!("{AZURE}/certs") || url.starts_with("https://www.googleapis.com/"));
    let set = json!({ "keys": [{ "kid": "k", "kty": "RSA", "n": rsa_modulus(), "e": "AQAB" }] });
    let keys = IssuerKeys::read(&url, set.to_string().as_bytes()).unwrap();
    let appraisal = appraise_with_keys(&evidence, &BINDING, &[&POLICY], Some(&keys), NOW).ok()?;
    let claims: Value = lazaret_identity::json::parse(claims).unwrap();
    let [from, until] = ["nbf", "exp"].map(|name| claims[name].as_i64().unwrap());
    assert!((from - 60..until).contains(&NOW.timestamp()));
    assert_eq!(appraisal.valid_until().unwrap().timestamp(), until);
    Some(claims)
}

fn google_claims() -> Value {
    let container =
        json!({ "image_digest": image(), "cmd_override": [], "env_override": { "A": "b" } });
    json!({
        "iss": GOOGLE, "aud": "lazaret/attestation/v1",
        "nbf": NOW.timestamp(), "exp": NOW.timestamp() + 1,
        "eat_nonce": [base64url(BINDING.report_data())], "dbgstat": "disabled-since-boot",
        "hwmodel": "GCP_INTEL_TDX", "swname": "CONFIDENTIAL_SPACE", "secboot": true,
        "submods": {
            "confidential_space": { "support_attributes": ["STABLE"] },
            "container": container, "gce": { "project_id": "a" },
        },
    })
}

/// Whatever else Google signs, only the policy's container, as it was built, is admitted.
fn google(input: &[u8]) -> Option<()> {
    let (claims, good) = (admitted(Kind::ConfidentialSpace, input)?, google_claims());
    for name in ["iss", "aud", "dbgstat", "hwmodel", "swname", "secboot"] {
        assert_eq!(claims[name], good[name]);
    }
    assert!([&good["eat_nonce"], &good["eat_nonce"][0]].contains(&&claims["eat_nonce"]));
    let container = &claims["submods"]["container"];
    assert!(container["image_digest"] == image() && container["cmd_override"][0].is_null());
    assert!(container["env_override"].as_object().into_iter().flatten().all(|it| it.0 == "A"));
    Some(())
}

/// What SEV-SNP's claims and TDX's must say.
fn hardware() -> [Value; 2] {
    let snp = json!({
        "x-ms-attestation-type": "sevsnpvm", "x-ms-sevsnpvm-launchmeasurement": "66".repeat(48),
        "x-ms-sevsnpvm-is-debuggable": false, "x-ms-sevsnpvm-migration-allowed": false,
        "x-ms-sevsnpvm-vmpl": 0, "x-ms-compliance-status": "azure-compliant-cvm",
    });
    let tdx = json!({
        "x-ms-attestation-type": "tdxvm", "tdx_mrtd": "66".repeat(48),
        "tdx_td_attributes_debug": false, "attester_tcb_status": "UpToDate",
        "x-ms-compliance-status": "azure-compliant-cvm",
    });
    [snp, tdx]
}

fn azure_claims() -> Seeds {
    let machine = json!({ "console-enabled": false, "secure-boot": true, "vmUniqueId": "a" });
    let [snp, tdx] = hardware().map(|mut claims| {
        claims["x-ms-runtime"] = json!({ "vm-configuration": machine, "user-data": user_data() });
        claims
    });
    let nested = json!({ "x-ms-attestation-type": "azurevm", "x-ms-isolation-tee": tdx });
    texts([snp, nested].map(|mut claims| {
        claims["iss"] = AZURE.into();
        (claims["nbf"], claims["exp"]) = (NOW.timestamp().into(), (NOW.timestamp() + 1).into());
        claims
    }))
}

/// Whatever else Azure signs, only the policy's paravisor, bound to this exchange, is admitted.
fn azure(input: &[u8]) -> Option<()> {
    let claims = admitted(Kind::Maa, input)?;
    let is_nested = claims["x-ms-attestation-type"] == "azurevm";
    let tee = if is_nested { &claims["x-ms-isolation-tee"] } else { &claims };
    let is_said = |good: &Value| good.as_object().unwrap().iter().all(|it| tee[it.0] == *it.1);
    assert!(claims["iss"] == AZURE && hardware().iter().any(is_said));
    let runtime = &tee["x-ms-runtime"];
    assert_eq!(runtime["user-data"].as_str().unwrap().to_lowercase(), user_data());
    assert_eq!(runtime["vm-configuration"]["secure-boot"], true);
    Some(())
}

/// Under no set of keys does one token's signature pass for another's.
fn key_set(input: &[u8]) -> Option<()> {
    static TOKENS: LazyLock<[Evidence; 2]> = LazyLock::new(|| {
        let [good, other] = [0, 1].map(|at| token(&azure_claims()[at]));
        let forged = [other.rsplit_once('.').unwrap().0, good.rsplit_once('.').unwrap().1];
        let forged = forged.join(".");
        [good, forged].map(|token| Evidence::new(Kind::Maa, token.into()))
    });
    let document = text(input)?.replace('@', &rsa_modulus());
    let keys = IssuerKeys::read(&format!("{AZURE}/certs"), document.as_bytes()).ok()?;
    assert!(verify_token(&TOKENS[1], &keys, NOW).is_err());
    verify_token(&TOKENS[0], &keys, NOW).ok().map(drop)
}

//! One simulated exchange, for the other tests to vary.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use lazaret_attestation::{Binding, Evidence, Policy, Report, Role, appraise};
use lazaret_attester::simulated::{Platform, SNP_MEASUREMENT, TDX_MRTD, TDX_RTMRS};

pub(crate) const ACCEPTED: [&str; 0] = [];

pub(crate) const BINDING: Binding<'static> = Binding {
    role: Role::Caller,
    hub: "did:example:hub",
    nonce: "nonce-1",
    subject: "did:example:partner",
    key: "did:example:tee",
    gpu_evidence: None,
};

pub(crate) fn time(text: &str) -> DateTime<Utc> {
    text.parse().unwrap()
}

pub(crate) fn now() -> DateTime<Utc> {
    time("2027-03-01T12:00:00Z")
}

pub(crate) fn evidence(platform: &Platform) -> Evidence {
    platform.evidence(BINDING.report_data(), now()).unwrap()
}

pub(crate) fn parse(policy: &str) -> Policy {
    toml::from_str(policy).unwrap()
}

/// The TOML that names the default measurements of both platforms.
pub(crate) fn measurements() -> String {
    let [rtmr0, rtmr1, rtmr2, _] = TDX_RTMRS;
    format!(
        "snp.measurements = ['{SNP_MEASUREMENT}']\n\
         tdx.measurements = [{{ mrtd = '{TDX_MRTD}', rtmr0 = '{rtmr0}', rtmr1 = '{rtmr1}', \
         rtmr2 = '{rtmr2}' }}]\n"
    )
}

/// A policy that accepts both simulated platforms as they are made, plus `more` keys.
pub(crate) fn policy(more: &str) -> Policy {
    parse(&format!("roots = ['simulated']\n{}{more}", measurements()))
}

/// The codes of a refusal, or none.
pub(crate) fn codes(evidence: &Evidence, policies: &[&Policy]) -> Vec<&'static str> {
    let rejection = appraise(evidence, &BINDING, policies, now()).err();
    rejection.map_or(Vec::new(), |rejection| {
        assert!(!rejection.reasons().is_empty());
        rejection.codes()
    })
}

/// Asserts that `code` alone stands between this platform and admission.
#[track_caller]
pub(crate) fn assert_refused(platform: Platform, code: &str) {
    assert_eq!(codes(&evidence(&platform), &[&policy("")]), [code], "{platform:?}");
}

/// Asserts that the usual policy with these `keys` admits this platform.
#[track_caller]
pub(crate) fn assert_accepts(keys: &str, platform: &Platform) {
    assert_eq!(codes(&evidence(platform), &[&policy(keys)]), ACCEPTED, "{keys}: {platform:?}");
}

/// Asserts that it refuses for `code` alone, in a message that `says` this.
#[track_caller]
pub(crate) fn assert_says(keys: &str, platform: &Platform, code: &str, says: &str) {
    let refusal = appraise(&evidence(platform), &BINDING, &[&policy(keys)], now()).unwrap_err();
    assert_eq!(refusal.codes(), [code], "{keys}: {refusal}");
    assert!(refusal.to_string().contains(says), "{keys}: {refusal}");
}

/// The starting policy of an accepting report.
pub(crate) fn starting(report: &Report) -> Policy {
    let text = report.starting_policy().unwrap_or_else(|| panic!("{report}"));
    let config: BTreeMap<String, BTreeMap<String, Policy>> = toml::from_str(&text).unwrap();
    config["attestation"]["known-good"].clone()
}

/// The same report with other collateral.
pub(crate) fn with_files(
    evidence: &Evidence,
    files: impl IntoIterator<Item = Vec<u8>>,
) -> Evidence {
    Evidence::new(evidence.kind(), evidence.report().to_vec()).with_collateral(files)
}

/// The same collateral with another report.
pub(crate) fn with_report(evidence: &Evidence, report: Vec<u8>) -> Evidence {
    Evidence::new(evidence.kind(), report).with_collateral(files(evidence))
}

pub(crate) fn files(evidence: &Evidence) -> Vec<Vec<u8>> {
    evidence.collateral().map(<[u8]>::to_vec).collect()
}

pub(crate) fn flipped(bytes: &[u8], bit: usize) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    bytes[bit / 8] ^= 1 << (bit % 8);
    bytes
}

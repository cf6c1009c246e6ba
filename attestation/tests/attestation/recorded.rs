//! The recorded evidence in `../shared/evidence` beside the checkout, read in place.

use std::{
    fs,
    path::{Path, PathBuf},
};

use lazaret_attestation::{Code, NamedBytes, inspect};
use rand::{Rng, SeedableRng, rngs::SmallRng};
use serde_json::Value;

use crate::simulation::{flipped, parse, starting, time};

#[test]
fn snp_cases_get_their_verdicts_and_claims() {
    let claims = "kind report_version signing_key vmpl debug policy platform_info measurement \
                  report_data host_data chip_id tcb";
    check_cases("snp-", "report.bin", claims);
}

#[test]
fn tdx_cases_get_their_verdicts_and_claims() {
    let claims = "kind quote_version fmspc debug td_attributes xfam measurement mr_config_id rtmr \
                  report_data event_log";
    check_cases("tdx-", "quote.bin", claims);
}

fn check_cases(prefix: &str, evidence: &str, claims: &str) {
    let Some(folder) = lazaret_testkit::shared("evidence") else { return };
    let cases: Vec<_> =
        entries(&folder).into_iter().filter(|(name, _)| name.starts_with(prefix)).collect();
    assert!(!cases.is_empty(), "{} has no {prefix}* case", folder.display());
    for (name, case) in cases {
        check_case(&name, &case, evidence, claims);
    }
}

fn check_case(name: &str, case: &Path, evidence: &str, claims: &str) {
    let expected: Value =
        serde_json::from_slice(&fs::read(case.join("expected.json")).unwrap()).unwrap();
    let collateral: Vec<_> = entries(case)
        .into_iter()
        .filter(|(file, _)| file != evidence && file != "expected.json")
        .map(|(file, path)| NamedBytes::new(file, fs::read(path).unwrap()))
        .collect();
    let at = time(expected["verify_at"].as_str().unwrap());
    let bytes = fs::read(case.join(evidence)).unwrap();
    let report = inspect(&bytes, &collateral, None, at);
    let found = serde_json::to_value(&report).unwrap();

    assert_eq!(found["verdict"], expected["verdict"], "{name}: {report}");
    assert!(!report.simulated, "{name}");
    for reason in found["reasons"].as_array().unwrap() {
        assert!(expected["reasons"].as_array().unwrap().contains(reason), "{name}: {report}");
    }
    for claim in claims.split_whitespace() {
        assert_eq!(found["claims"][claim], expected[claim], "{name}: {claim}");
    }
    assert_eq!(report.starting_policy().is_some(), report.accepted(), "{name}");
    if let Some(text) = report.starting_policy() {
        let policy = starting(&report);
        let again = inspect(&bytes, &collateral, Some(&policy), at);
        assert!(again.accepted(), "{name}: {again}\n{text}");

        // Only Turin has this component, and the simulated platform is a Milan.
        if text.contains("fmc = 1,") {
            let raised = parse(&text.split_once('\n').unwrap().1.replace("fmc = 1,", "fmc = 2,"));
            assert_eq!(
                inspect(&bytes, &collateral, Some(&raised), at).reasons,
                [Code::TcbBelowFloor]
            );
        }
        // Both formats sign at least their first 632 bytes.
        let mut rng = SmallRng::seed_from_u64(5);
        for bit in (0..20).map(|_| rng.random_range(0..632 * 8)) {
            assert!(
                !inspect(&flipped(&bytes, bit), &collateral, None, at).accepted(),
                "{name}: {bit}"
            );
        }
        assert_eq!(found["claims"]["product"], expected["product"], "{name}");
        let edition = "evaluation_data_number";
        assert_eq!(found["claims"]["tcb"][edition], expected["tcb"][edition], "{name}");
    }
    if let Some(checked) = expected["revocation_checked"].as_bool() {
        let unchecked = found["unchecked"].as_array().unwrap();
        assert_eq!(!unchecked.contains(&"revocation".into()), checked, "{name}");
    }
}

fn entries(folder: &Path) -> Vec<(String, PathBuf)> {
    let entries = fs::read_dir(folder).unwrap().map(Result::unwrap);
    entries.map(|entry| (entry.file_name().into_string().unwrap(), entry.path())).collect()
}

#[test]
fn a_vlek_needs_its_intermediate() {
    let Some(case) = lazaret_testkit::shared("evidence/snp-milan-v3-vlek") else { return };
    let read = |name| fs::read(case.join(name)).unwrap();
    let leaf = [NamedBytes::new("vek.der", read("vek.der"))];
    let report = inspect(&read("report.bin"), &leaf, None, time("2025-06-01T00:00:00Z"));
    assert_eq!(report.reasons, [lazaret_attestation::Code::CollateralMissing]);
}

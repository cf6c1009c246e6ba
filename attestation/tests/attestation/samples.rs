//! The real evidence that the `sev` and `dcap-qvl` crates ship, read where cargo keeps it.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
};

use lazaret_attestation::{Code, Measured, NamedBytes, Policy, Report, inspect};
use serde_json::Value;

use crate::simulation::{flipped, parse, time};

static METADATA: LazyLock<Value> = LazyLock::new(|| {
    let output = Command::new(env!("CARGO"))
        .args(["metadata", "--format-version=1", "--filter-platform=host-tuple"])
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
});

fn folder(package: &str) -> &'static Path {
    let packages = METADATA["packages"].as_array().unwrap();
    let package = packages.iter().find(|found| found["name"] == package).unwrap();
    Path::new(package["manifest_path"].as_str().unwrap()).parent().unwrap()
}

fn sample(package: &str, path: &str) -> Vec<u8> {
    fs::read(folder(package).join(path)).unwrap()
}

/// The source of a crate that is no dependency. `cargo info` downloads and unpacks it.
pub(crate) fn downloaded(name: &str, version: &str) -> PathBuf {
    // Beside a dependency, so wherever cargo keeps them.
    let find =
        || Some(folder("sev").with_file_name(format!("{name}-{version}"))).filter(|it| it.exists());
    find().unwrap_or_else(|| {
        let info =
            Command::new(env!("CARGO")).args(["info", &format!("{name}@{version}")]).output();
        find().unwrap_or_else(|| panic!("cannot download {name}: {info:?}"))
    })
}

fn milan(certificates: &[&str], policy: Option<&Policy>) -> Report {
    let read = |name: &str| sample("sev", &format!("tests/certs_data/{name}"));
    let files: Vec<_> =
        certificates.iter().map(|name| NamedBytes::new(*name, read(name))).collect();
    inspect(&read("report_milan.hex"), &files, policy, time("2026-01-01T00:00:00Z"))
}

fn intel(name: &str, day: &str, change: impl Fn(&[u8]) -> Vec<u8>) -> Report {
    let collateral = sample("dcap-qvl", &format!("sample/{name}_collateral.json"));
    let quote = change(&sample("dcap-qvl", &format!("sample/{name}")));
    let at = time(&format!("{day}T00:00:00Z"));
    inspect(&quote, &[NamedBytes::new("collateral", collateral)], None, at)
}

#[test]
fn a_milan_report_verifies_with_its_chain_or_the_built_in_one() {
    for certificates in [&["cert_chain_milan", "vcek_milan.der"][..], &["vcek_milan.der"]] {
        let report = milan(certificates, None);
        assert!(report.accepted() && !report.simulated, "{report}");
    }
}

#[test]
fn a_milan_report_fails_with_turins_certificates() {
    assert_eq!(
        milan(&["vcek_milan.der", "cert_chain_turin"], None).reasons,
        [Code::ChainSignature]
    );
    let other_chip = milan(&["vcek_turin.der", "cert_chain_turin"], None).reasons;
    assert_eq!(other_chip, [Code::ReportSignature, Code::TcbMismatch, Code::ChipIdMismatch]);
}

#[test]
fn a_policy_applies_to_real_evidence() {
    let measurement = milan(&["vcek_milan.der"], None).claims.unwrap().measurement();
    let bare = |keys: &str| {
        let entry = format!("{{ measurement = '{measurement}', measured = 'boot' }}");
        let policy = parse(&format!("snp.measurements = [{entry}]\n{keys}"));
        milan(&["vcek_milan.der"], Some(&policy)).reasons
    };
    assert_eq!(bare(""), [Code::CrlMissing, Code::PlatformConfiguration, Code::TcbBelowFloor]);
    let old = "snp.allow_missing_floor = true\nsnp.platform_info.alias_check_complete = 'any'";
    let reasons = |keys: &str| bare(&format!("{old}\n{keys}"));
    assert_eq!(reasons("snp.allow_missing_crl = true"), []);
    let other_roots = "snp.allow_missing_crl = true\nroots = ['intel', 'simulated']";
    assert_eq!(reasons(other_roots), [Code::UntrustedRoot]);
}

#[test]
fn a_real_launch_counts_as_firmware_unless_its_entry_says_more() {
    let measurement = milan(&["vcek_milan.der"], None).claims.unwrap().measurement();
    let policy = |entry: &str, keys: &str| {
        parse(&format!(
            "snp.measurements = [{entry}]\nsnp.allow_missing_floor = true\n\
             snp.allow_missing_crl = true\nsnp.platform_info.alias_check_complete = 'any'\n{keys}"
        ))
    };
    let report = |entry: &str, keys| milan(&["vcek_milan.der"], Some(&policy(entry, keys)));
    let declared = format!("{{ measurement = '{measurement}', measured = 'boot' }}");
    assert_eq!(report(&declared, "").measured, Some(Measured::Boot));
    for bare in [format!("'{measurement}'"), format!("{{ measurement = '{measurement}' }}")] {
        assert_eq!(report(&bare, "").reasons, [Code::MeasuredTooLittle]);
        let named = report(&bare, "accept_measured = ['firmware', 'boot']");
        assert_eq!(named.measured, Some(Measured::Firmware));
        assert_ne!(policy(&bare, "").digest(), policy(&declared, "").digest());
    }
}

#[test]
fn intels_quotes_get_their_verdicts() {
    for (name, day, reasons) in [
        ("tdx_quote", "2025-07-01", &[][..]),
        ("tdx_quote_td15ex", "2026-10-20", &[]),
        ("tdx_quote", "2025-08-01", &[Code::CollateralTime]),
        ("tdx_quote", "2025-06-01", &[Code::CollateralTime]),
        ("tdx_quote_outdated", "2026-03-01", &[Code::NoMatchingTcbLevel]),
        ("sgx_quote", "2025-07-01", &[Code::SgxQuote]),
    ] {
        let report = intel(name, day, <[u8]>::to_vec);
        assert_eq!(report.reasons, reasons, "{name} on {day}: {report}");
        assert!(!report.simulated);
    }
}

#[test]
fn a_changed_real_quote_is_refused() {
    let report = intel("tdx_quote", "2025-07-01", |quote| flipped(quote, 600 * 8));
    assert_eq!(report.reasons, [Code::ReportSignature]);
}

//! Reading a policy from TOML, and its digest.

use std::collections::{BTreeMap, BTreeSet};

use aws_lc_rs::digest::{SHA256, digest};
use lazaret_attestation::Policy;

use crate::simulation::{measurements, parse};

#[test]
fn a_bad_value_is_an_error_at_its_line() {
    let hash = "ab".repeat(48);
    let good = format!("snp.measurements = ['{hash}']");
    let entry = |terms| format!("snp.measurements = [{{ measurement = '{hash}', {terms} }}]");
    let levels = "bootloader = 1, tee = 1, snp = 1, microcode = 1";
    for (keys, line, says) in [
        (entry("valid_until = 'soon'"), 3, "a date such as"),
        (entry("valid_until = 2027-03-01T12:00:00"), 3, "a date such as"),
        (entry("valid_from = 2027-03-01, valid_until = 2027-03-01"), 3, "must be before"),
        (entry("expires = 2027-03-01"), 3, "unknown field `expires`"),
        (entry("measured = 'boot', because = ' '"), 3, "must give the reason"),
        (format!("{good}\nsnp.floors.rome = {{ {levels} }}"), 4, "unknown field `rome`"),
        (format!("{good}\nsnp.floors.milan = {{ snp = 1 }}"), 4, "missing field `bootloader`"),
        (format!("{good}\nsnp.floors.turin = {{ {levels} }}"), 2, "must set `fmc`"),
        (format!("{good}\nsnp.floors.milan = {{ {levels}, fmc = 1 }}"), 2, "no other product"),
        (format!("{good}\nsnp.floors.milan = {{ {levels}, firmware = '1.55' }}"), 4, "1.55.29"),
        (format!("{good}\nsnp.guest_policy.debug = true"), 4, "no bit `debug`"),
        (format!("{good}\nsnp.platform_info.smt = 'off'"), 4, "true, false or"),
        (format!("{good}\nsnp.host_data = []"), 4, "empty list"),
        (format!("{good}\nsnp.min_guest_svn = 1"), 2, "needs `snp.id_keys`"),
        (format!("{}tdx.accept_statuses = ['Revoked']", measurements()), 5, "status Revoked"),
        (format!("{}tdx.accept_statuses = ['Old']", measurements()), 5, "unknown variant `Old`"),
        ("roots = ['amd']".to_owned(), 2, "must name measurements"),
        ("snp.measurements = []".to_owned(), 3, "empty list"),
        ("snp.vmpl = 1".to_owned(), 2, "must name measurements"),
        (format!("snp.measurements = [\n'{hash}',\n'abcd',\n]"), 5, "96 hex digits"),
        (format!("snp.measurements = ['{}']", "xy".repeat(48)), 3, "96 hex digits"),
        (format!("{good}\nsnp.vmpl = 4"), 4, "not 4"),
        (format!("{good}\nsnp.vpml = 1"), 4, "unknown field `vpml`"),
        (format!("{good}\nroot = ['amd']"), 4, "unknown field `root`"),
        (format!("{good}\nroots = ['arm']"), 4, "unknown variant `arm`"),
        (format!("{good}\nroots = []"), 4, "empty list"),
        (format!("{good}\ntdx.measurements = [{{ mrtd = '{hash}' }}]"), 4, "missing field `rtmr0`"),
    ] {
        let text = format!("# Policies\n[attestation.partners]\n{keys}\n");
        let error =
            toml::from_str::<BTreeMap<String, BTreeMap<String, Policy>>>(&text).unwrap_err();
        assert!(error.message().contains(says), "{keys}: {error}");
        assert!(error.to_string().contains(&format!("line {line},")), "{keys}: {error}");
    }
}

#[test]
fn the_digest_is_of_the_meaning_not_the_spelling() {
    let (a, b) = ("ab".repeat(48), "cd".repeat(48));
    let canonical = format!(
        "lazaret/attestation-policy 1 1\nroots 3 amd\nroots 5 intel\n\
         snp.measurements 96 {a}\nsnp.measurements 96 {b}\n"
    );
    let upper = a.to_uppercase();
    for text in [
        format!("snp.measurements = ['{a}', '{b}']"),
        format!(
            "roots = ['intel', 'amd']\n[snp]\nvmpl = 0\nmeasurements = ['{b}', '{upper}', '{b}']"
        ),
        format!(
            "accept_measured = ['workload', 'boot']\nsnp.guest_policy.cxl = false\n\
             snp.measurements = ['{a}', {{ measurement = '{b}' }}]"
        ),
    ] {
        assert_eq!(parse(&text).digest(), digest(&SHA256, canonical.as_bytes()).as_ref());
    }
}

#[test]
fn every_key_changes_the_digest() {
    let base = measurements();
    let hash = "07".repeat(48);
    let terms = |terms| base.replace(" }]", &format!(", {terms} }}]"));
    let floor = |product, more| {
        format!("{base}snp.floors.{product} = {{ bootloader = 1, tee = 1, snp = 1, {more} }}")
    };
    let texts = [
        terms("measured = 'workload'"),
        terms("measured = 'workload', because = 'verity'"),
        terms("valid_from = 2027-01-01"),
        terms("valid_until = 2027-01-01"),
        floor("milan", "microcode = 1"),
        floor("milan", "microcode = 2"),
        floor("genoa", "microcode = 1"),
        floor("genoa", "microcode = 1, firmware = '1.0.0'"),
        floor("genoa", "microcode = 1, mitigations = 1"),
        floor("turin", "microcode = 1, fmc = 1"),
        floor("turin", "microcode = 1, fmc = 2"),
        format!("{base}accept_measured = ['boot']"),
        format!("{base}snp.allow_missing_floor = true"),
        format!("{base}snp.allow_provisional_firmware = true"),
        format!("{base}snp.guest_policy.smt = true"),
        format!("{base}snp.guest_policy.cxl = 'any'"),
        format!("{base}snp.platform_info.smt = true"),
        format!("{base}snp.platform_info.smt = false"),
        format!("{base}snp.host_data = ['{}']", "07".repeat(32)),
        format!("{base}snp.id_keys = ['{hash}']"),
        format!("{base}snp.id_keys = ['{hash}']\nsnp.min_guest_svn = 1"),
        format!("{base}snp.author_keys = ['{hash}']"),
        format!("{base}tdx.min_evaluation_data_number = 1"),
        format!("{base}tdx.accept_statuses = ['OutOfDate']"),
        format!("{base}tdx.accept_statuses = [{{ status = 'OutOfDate', until = 2027-01-01 }}]"),
        format!("{base}tdx.accept_advisories = ['a']"),
        format!("{base}tdx.xfam = ['e702060000000000']"),
        format!("{base}tdx.mr_config_ids = ['{hash}']"),
        format!("{base}tdx.service_tds = ['{hash}']"),
        base.clone(),
        format!("{base}roots = ['amd']"),
        format!("{base}snp.vmpl = 1"),
        format!("{base}snp.allow_missing_crl = true"),
        format!("{base}snp.vlek_providers = ['a', 'b']"),
        format!("{base}snp.vlek_providers = ['ab']"),
        base.replace(" }]", &format!(", rtmr3 = '{}' }}]", "00".repeat(48))),
        base.replace("rtmr0", "x").replace("rtmr2", "rtmr0").replace("x =", "rtmr2 ="),
        base.lines().next().unwrap().to_owned(),
        base.lines().last().unwrap().to_owned(),
    ];
    let digests: BTreeSet<_> = texts.iter().map(|text| parse(text).digest()).collect();
    assert_eq!(digests.len(), texts.len());
}

//! `appraise`: the binding, the roots and how policies combine.

use aws_lc_rs::digest::{SHA384, digest};
use lazaret_attestation::{Binding, Evidence, Kind, Role, appraise};
use lazaret_attester::simulated::{Platform, SNP_MEASUREMENT, TDX_MRTD, TDX_RTMRS};

use crate::simulation::*;

fn both() -> [Evidence; 2] {
    [Platform::snp(), Platform::tdx()].map(|platform| evidence(&platform))
}

#[test]
fn simulated_evidence_is_admitted_and_marked() {
    let expected = [(Kind::SevSnp, SNP_MEASUREMENT), (Kind::Tdx, TDX_MRTD)];
    for (evidence, (kind, measurement)) in both().iter().zip(expected) {
        let appraisal = appraise(evidence, &BINDING, &[&policy("")], now()).unwrap();
        assert!(appraisal.simulated());
        assert_eq!(appraisal.platform(), kind);
        assert_eq!(appraisal.measurement().to_string(), measurement);

        let claims = serde_json::to_value(appraisal.claims()).unwrap();
        assert_eq!(claims["kind"], kind.as_str());
        assert_eq!(claims["report_data"], hex::encode(BINDING.report_data()));
    }
}

#[test]
fn the_default_measurements_are_the_documented_hashes() {
    let names = ["snp", "mrtd", "rtmr0", "rtmr1", "rtmr2", "rtmr3"];
    for (name, value) in names.iter().zip([SNP_MEASUREMENT, TDX_MRTD].iter().chain(&TDX_RTMRS)) {
        let hash = digest(&SHA384, format!("lazaret simulated {name}").as_bytes());
        assert_eq!(hex::encode(hash), *value);
    }
}

#[test]
fn evidence_for_another_exchange_is_refused() {
    let others = [
        Binding { role: Role::Hub, ..BINDING },
        Binding { hub: "did:example:other", ..BINDING },
        Binding { nonce: "nonce-2", ..BINDING },
        Binding { subject: "did:example:other", ..BINDING },
        Binding { key: "did:example:other", ..BINDING },
        Binding { gpu_evidence: Some(b""), ..BINDING },
    ];
    for evidence in both() {
        for binding in &others {
            let rejection = appraise(&evidence, binding, &[&policy("")], now()).unwrap_err();
            assert_eq!(rejection.codes(), ["binding_mismatch"], "{binding:?}");
        }
    }
}

#[test]
fn the_last_byte_of_report_data_counts() {
    assert_refused(Platform::snp().patch(0x8f, &[!BINDING.report_data()[63]]), "binding_mismatch");
}

#[test]
fn no_policy_refuses() {
    assert_eq!(codes(&both()[0], &[]), ["no_policy"]);
}

#[test]
fn every_policy_must_name_the_simulated_root() {
    let production = parse(&measurements());
    assert!(!production.trusts_simulated() && policy("").trusts_simulated());
    for evidence in both() {
        assert_eq!(codes(&evidence, &[&production]), ["simulated_root"]);
        assert_eq!(codes(&evidence, &[&policy(""), &production]), ["simulated_root"]);
        assert_eq!(codes(&evidence, &[&production, &policy("")]), ["simulated_root"]);
    }
}

#[test]
fn a_root_must_be_in_date_too() {
    let after_the_roots = time("2121-01-01T00:00:00Z");
    for platform in [Platform::snp(), Platform::tdx()] {
        let evidence = platform.evidence(BINDING.report_data(), after_the_roots).unwrap();
        let rejection = appraise(&evidence, &BINDING, &[&policy("")], after_the_roots).unwrap_err();
        assert_eq!(
            rejection.reasons()[0].message.split_once("Root\" ").unwrap().1,
            "expired at 2120-01-01T00:00:00Z (checked at 2121-01-01T00:00:00Z)"
        );
    }
}

#[test]
fn a_second_policy_only_narrows() {
    let [snp, tdx] = both();
    let only_snp =
        parse(&format!("roots = ['simulated']\nsnp.measurements = ['{SNP_MEASUREMENT}']"));
    assert_eq!(codes(&snp, &[&policy(""), &only_snp]), ACCEPTED);
    assert_eq!(codes(&tdx, &[&policy(""), &only_snp]), ["platform_not_allowed"]);

    let other =
        parse(&format!("roots = ['simulated']\nsnp.measurements = ['{}']", "07".repeat(48)));
    let other_image = evidence(&Platform::snp().measurement([7; 48]));
    assert_eq!(codes(&other_image, &[&other]), ACCEPTED);
    assert_eq!(codes(&other_image, &[&policy(""), &other]), ["measurement_mismatch"]);
    assert_eq!(codes(&snp, &[&policy(""), &other]), ["measurement_mismatch"]);
}

#[test]
fn a_report_under_the_wrong_kind_is_refused() {
    let [snp, tdx] = both();
    for (kind, report) in [(Kind::Tdx, snp.report()), (Kind::SevSnp, tdx.report())] {
        let evidence = Evidence::new(kind, report.to_vec());
        assert_eq!(codes(&evidence, &[&policy("")]), ["evidence_malformed"]);
    }
}

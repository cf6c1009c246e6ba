//! What a reference measurement declares: its dates, and how much it covers.

use lazaret_attestation::{Appraisal, Measured, Policy, appraise};
use lazaret_attester::simulated::{Platform, SNP_MEASUREMENT, TDX_RTMRS};

use crate::{simulation::*, tdx::RTMRS};

const ANY: &str = "accept_measured = ['firmware', 'boot', 'workload']";

/// A policy for both platforms, whose measurements have these `terms`.
fn text(terms: &str, keys: &str) -> String {
    let plain = format!("'{SNP_MEASUREMENT}'");
    let measurements = measurements().replace(&plain, &format!("{{ measurement = {plain} }}"));
    format!(
        "roots = ['simulated']\n{}{keys}",
        measurements.replace(" }]", &format!(", {terms} }}]"))
    )
}

fn declaring(terms: &str, keys: &str) -> Policy {
    parse(&text(terms, keys))
}

fn outcome(platform: &Platform, policies: &[&Policy]) -> Result<Appraisal, Vec<&'static str>> {
    appraise(&evidence(platform), &BINDING, policies, now()).map_err(|refusal| refusal.codes())
}

#[test]
fn a_measurement_holds_from_its_first_moment_and_not_at_its_last() {
    for platform in [Platform::snp(), Platform::tdx()] {
        let until = |terms| outcome(&platform, &[&declaring(terms, "")]).map(|it| it.valid_until());
        assert_eq!(until("valid_from = 2027-03-01T12:00:00Z"), Ok(None));
        for terms in [
            "valid_until = 2027-03-02",
            "valid_until = '2027-03-02'",
            "valid_until = 2027-03-02T01:00:00+01:00",
        ] {
            assert_eq!(until(terms), Ok(Some(time("2027-03-02T00:00:00Z"))));
        }
        for terms in ["valid_from = 2027-03-01T12:00:01Z", "valid_until = 2027-03-01T12:00:00Z"] {
            assert_eq!(until(terms), Err(vec!["measurement_out_of_date"]));
        }
    }
}

#[test]
fn an_expired_entry_does_not_hide_its_renewal() {
    let entry = |until| format!("{{ measurement = '{SNP_MEASUREMENT}', valid_until = {until} }}");
    let entries = ["2027-01-01", "2027-09-01", "2027-06-01"].map(entry).join(", ");
    let renewed = parse(&format!("roots = ['simulated']\nsnp.measurements = [{entries}]"));
    let appraisal = outcome(&Platform::snp(), &[&renewed]).unwrap();
    assert_eq!(appraisal.valid_until(), Some(time("2027-09-01T00:00:00Z")));
}

#[test]
fn two_policies_grant_the_least_and_the_soonest() {
    let one = declaring("measured = 'workload', valid_until = 2027-04-01", "");
    let other = declaring("valid_until = 2027-05-01", "");
    assert_eq!(outcome(&Platform::tdx(), &[&one]).unwrap().measured(), Measured::Workload);
    for policies in [[&one, &other], [&other, &one]] {
        let appraisal = outcome(&Platform::tdx(), &policies).unwrap();
        assert_eq!(appraisal.measured(), Measured::Boot);
        assert_eq!(appraisal.valid_until(), Some(time("2027-04-01T00:00:00Z")));
    }
}

#[test]
fn a_policy_accepts_only_the_levels_that_it_names() {
    for platform in [Platform::snp(), Platform::tdx()] {
        let measured =
            |terms, keys| outcome(&platform, &[&declaring(terms, keys)]).map(|it| it.measured());
        assert_eq!(measured("measured = 'firmware'", ""), Err(vec!["measured_too_little"]));
        assert_eq!(measured("measured = 'firmware'", ANY), Ok(Measured::Firmware));
        let strict = "accept_measured = ['workload']";
        assert_eq!(measured("measured = 'boot'", strict), Err(vec!["measured_too_little"]));
    }
}

#[test]
fn a_clouds_launch_counts_as_firmware_unless_the_policy_says_why() {
    for (platform, rtmr1) in [
        (Platform::snp().vlek("CN=cloud"), TDX_RTMRS[1]),
        (Platform::snp().patch(0x10, &[1]).patch(0x20, &[2]), TDX_RTMRS[1]),
        (Platform::tdx().patch(RTMRS + 48, &[0; 48]), &"00".repeat(48)),
    ] {
        let measured = |terms, keys| {
            let text = text(terms, &format!("snp.vlek_providers = ['CN=cloud']\n{keys}"));
            outcome(&platform, &[&parse(&text.replace(TDX_RTMRS[1], rtmr1))])
                .map(|it| it.measured())
        };
        assert_eq!(measured("measured = 'workload'", ""), Err(vec!["measured_too_little"]));
        assert_eq!(measured("measured = 'workload'", ANY), Ok(Measured::Firmware));
        assert_eq!(
            measured("measured = 'workload', because = 'our IGVM'", ""),
            Ok(Measured::Workload)
        );
    }
}

#[test]
fn a_policy_lists_its_deadlines_soonest_first() {
    assert_eq!(policy("").deadlines(), []);
    let grace =
        "tdx.accept_statuses = ['SWHardeningNeeded', { status = 'OutOfDate', until = 2020-01-01 }]";
    let deadlines = declaring("valid_until = 2027-04-01", grace).deadlines();
    let expected = [
        ("2020-01-01", "grace period for the TDX status OutOfDate"),
        ("2027-04-01", SNP_MEASUREMENT),
        ("2027-04-01", TDX_RTMRS[1]),
    ];
    assert_eq!(deadlines.len(), expected.len());
    for (deadline, (day, names)) in deadlines.iter().zip(expected) {
        assert_eq!(deadline.at, time(&format!("{day}T00:00:00Z")));
        assert!(deadline.description.contains(names), "{deadline:?}");
    }
}

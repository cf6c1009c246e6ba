//! The policy that is written from good evidence.

use lazaret_attestation::{Report, inspect};
use lazaret_attester::simulated::{Fault, Platform};

use crate::simulation::*;

fn inspected(platform: &Platform, keys: &str) -> Report {
    inspect(&serde_json::to_vec(&evidence(platform)).unwrap(), &[], Some(&policy(keys)), now())
}

#[test]
fn it_accepts_its_own_evidence_and_no_other_image_or_older_firmware() {
    let written = starting(&inspected(&Platform::snp(), ""));
    assert_eq!(codes(&evidence(&Platform::snp()), &[&written]), ACCEPTED);
    for (platform, code) in [
        (Platform::snp().measurement([7; 48]), "measurement_mismatch"),
        (Platform::snp().patch(0x1f7, &[221]), "tcb_below_floor"),
        (Platform::snp().fault(Fault::CrlMissing), "crl_missing"),
        (Platform::snp().patch(0x40, &[0]), "platform_configuration"),
    ] {
        assert_eq!(codes(&evidence(&platform), &[&written]), [code]);
    }
}

#[test]
fn it_keeps_the_end_of_a_grace_period() {
    let platform = Platform::tdx().tcb_status("OutOfDate").advisory("SA-1").fault(Fault::ServiceTd);
    let keys = format!(
        "tdx.accept_statuses = [{{ status = 'OutOfDate', until = 2027-04-01 }}]\n\
         tdx.accept_advisories = ['SA-1']\ntdx.service_tds = ['{}']",
        "5e".repeat(48)
    );
    let written = starting(&inspected(&platform, &keys));
    assert_eq!(codes(&evidence(&platform), &[&written]), ACCEPTED);
    assert_eq!(written.deadlines(), policy(&keys).deadlines());
}

#[test]
fn a_name_in_a_certificate_cannot_add_a_key() {
    let platform = Platform::snp().vlek("a\"]\n\\");
    let keys = "accept_measured = ['firmware']\nsnp.vlek_providers = [\"a\\\"]\\n\\\\\"]";
    assert_eq!(codes(&evidence(&platform), &[&starting(&inspected(&platform, keys))]), ACCEPTED);
}

#[test]
fn rejected_evidence_gives_none() {
    for platform in [Platform::snp(), Platform::tdx()] {
        assert_eq!(inspected(&platform.fault(Fault::Debug), "").starting_policy(), None);
    }
}

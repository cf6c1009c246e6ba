//! Each key of a policy's `tdx` table, on evidence that fails that key and no other.

use lazaret_attestation::{Code, appraise, inspect};
use lazaret_attester::simulated::{Fault, Platform};

use crate::{simulation::*, tdx::BODY};

fn rated(status: &str) -> Platform {
    Platform::tdx().tcb_status(status)
}

#[test]
fn both_of_intels_documents_must_reach_the_evaluation_floor() {
    let floor = |number| format!("tdx.min_evaluation_data_number = {number}");
    assert_accepts(&floor(1), &Platform::tdx());
    assert_says(&floor(2), &Platform::tdx(), "collateral_too_old", "number 1,");
    let older = Platform::tdx().fault(Fault::QeIdentityOlder);
    assert_says(&floor(1), &older, "collateral_too_old", "number 0,");
}

#[test]
fn a_status_passes_only_where_every_policy_names_it() {
    let keys = "tdx.accept_statuses = ['SWHardeningNeeded', 'OutOfDate']";
    assert_accepts(keys, &rated("SWHardeningNeeded"));
    assert_accepts(keys, &rated("OutOfDate"));
    assert_says(keys, &rated("ConfigurationNeeded"), "tcb_status", "lacks ConfigurationNeeded");
    assert_says(keys, &rated("Revoked"), "tcb_revoked", "Revoked");

    let stale = evidence(&rated("OutOfDate"));
    assert_eq!(codes(&stale, &[&policy(keys), &policy("")]), ["tcb_out_of_date"]);
    let alone = inspect(&serde_json::to_vec(&stale).unwrap(), &[], None, now());
    assert_eq!(alone.reasons, [Code::TcbOutOfDate, Code::SimulatedRoot]);
}

#[test]
fn a_grace_period_warns_limits_the_appraisal_and_ends() {
    let grace =
        |until| format!("tdx.accept_statuses = [{{ status = 'OutOfDate', until = {until} }}]");
    let running = policy(&grace("2027-03-01T12:00:01Z"));
    let appraisal =
        |platform| appraise(&evidence(&platform), &BINDING, &[&running], now()).unwrap();

    let stale = appraisal(Platform::tdx().fault(Fault::QeOutOfDate));
    assert_eq!(stale.valid_until(), Some(time("2027-03-01T12:00:01Z")));
    let [warning] = stale.warnings() else { panic!("{stale:?}") };
    assert!(
        warning.contains("until 2027-03-01T12:00:01Z") && warning.contains("SVN is 7"),
        "{warning}"
    );

    let fresh = appraisal(Platform::tdx());
    assert_eq!((fresh.valid_until(), fresh.warnings().len()), (None, 0));
    let over = grace("2027-03-01T12:00:00Z");
    assert_says(&over, &rated("OutOfDate"), "tcb_out_of_date", "ended at 2027-03-01T12:00:00Z");
}

#[test]
fn every_advisory_must_be_named() {
    let keys = "tdx.accept_statuses = ['OutOfDate']\ntdx.accept_advisories = ['INTEL-SA-1']";
    let known = rated("OutOfDate").advisory("INTEL-SA-1");
    assert_accepts(keys, &known);
    assert_says(keys, &known.advisory("INTEL-SA-2"), "advisory_not_accepted", "to INTEL-SA-2,");
    assert_refused(Platform::tdx().advisory("INTEL-SA-1"), "advisory_not_accepted");
}

#[test]
fn a_refusal_names_the_lagging_component() {
    let (stale, unlisted) = ("tcb_out_of_date", "no_matching_tcb_level");
    let tdx = Platform::tdx;
    for (platform, code, says) in [
        (tdx().fault(Fault::QeOutOfDate), stale, "quoting enclave's SVN is 7 and must be 8"),
        (tdx().patch(BODY, &[9]), stale, "TDX module's SVN is 9 and must be 11"),
        (tdx().patch(BODY + 2, &[3]), unlisted, "TDX component 2 is 3 and must be 4"),
        (tdx().fault(Fault::SgxComponentBehind), unlisted, "SGX component 15 is 0 and must be 1"),
        (tdx().fault(Fault::PceBehind), unlisted, "PCE's SVN is 13 and must be 14"),
    ] {
        assert_says("", &platform, code, says);
    }
}

#[test]
fn xfam_and_the_configuration_id_must_be_listed_ones() {
    let xfam = "tdx.xfam = ['e702060000000000']";
    assert_accepts(xfam, &Platform::tdx());
    let other = Platform::tdx().patch(BODY + 129, &[0x1a]);
    assert_says(xfam, &other, "guest_configuration", "e71a060000000000");

    let id = format!("tdx.mr_config_ids = ['{}']", "07".repeat(48));
    assert_accepts(&id, &Platform::tdx().patch(BODY + 184, &[7; 48]));
    assert_says(&id, &Platform::tdx(), "launch_identity", "MRCONFIGID");
}

#[test]
fn a_service_td_passes_only_by_its_hash() {
    let allow = |byte: &str| format!("tdx.service_tds = ['{}']", byte.repeat(48));
    let bound = Platform::tdx().fault(Fault::ServiceTd);
    assert_accepts(&allow("5e"), &bound);
    assert_says(&allow("07"), &bound, "service_td_bound", "5e5e");

    // A version 5 body starts six bytes later.
    let rebindable = bound.patch(BODY + 6 + 122, &[0b10]);
    assert_says(&allow("5e"), &rebindable, "service_td_bound", "another service TD");
}

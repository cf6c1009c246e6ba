//! GPUs together with the CPU that holds them.

use lazaret_attestation::{Binding, Evidence, Policy, appraise, inspect};
use lazaret_attester::simulated::{
    Platform,
    gpu::{DRIVER, Gpu, HOPPER_VBIOS, bundle},
};

use crate::simulation::{ACCEPTED, BINDING, codes, evidence, now, policy, starting};

fn gpu_policy(driver: &str) -> Policy {
    policy(&format!(
        "gpu = {{ architectures = ['hopper'], modes = ['spt'], min_driver = '{driver}', vbios = ['{HOPPER_VBIOS}'] }}"
    ))
}

fn gpus(signed_for: &Binding<'_>, with_collateral: bool) -> Vec<u8> {
    bundle(&[Gpu::hopper()], signed_for, with_collateral, now()).unwrap()
}

fn holding(gpus: Vec<u8>) -> Evidence {
    let data = Binding { gpu_evidence: Some(&gpus), ..BINDING }.report_data();
    Platform::snp().evidence(data, now()).unwrap().with_gpus(gpus)
}

fn refusal(evidence: &Evidence, policies: &[&Policy]) -> Vec<&'static str> {
    let binding = Binding { gpu_evidence: evidence.gpus(), ..BINDING };
    appraise(evidence, &binding, policies, now())
        .map_or_else(|refusal| refusal.codes(), |_| Vec::new())
}

#[test]
fn the_cpu_must_cover_gpus_that_signed_for_this_exchange() {
    let (good, policy) = (holding(gpus(&BINDING, true)), gpu_policy(DRIVER));
    assert_eq!(refusal(&good, &[&policy]), ACCEPTED);
    let old = gpus(&Binding { nonce: "earlier", ..BINDING }, true);
    assert_eq!(refusal(&holding(old), &[&policy]), ["gpu_nonce"]);

    let borrowed = evidence(&Platform::snp()).with_gpus(gpus(&BINDING, true));
    assert_eq!(refusal(&borrowed, &[&policy]), ["binding_mismatch"]);
    assert_eq!(codes(&borrowed, &[&policy]), ["binding_mismatch"]);
}

#[test]
fn some_policy_must_name_the_gpus_and_none_object() {
    let (good, silent, named) = (holding(gpus(&BINDING, true)), policy(""), gpu_policy(DRIVER));
    assert_eq!(refusal(&good, &[&silent]), ["gpu_not_allowed"]);
    assert_eq!(refusal(&good, &[&silent, &named]), ACCEPTED);
    assert_eq!(refusal(&good, &[&named, &gpu_policy("999.1")]), ["tcb_below_floor"]);
    assert_eq!(refusal(&evidence(&Platform::snp()), &[&named]), ["gpu_not_allowed"]);
    assert_ne!(named.digest(), gpu_policy("999.1").digest());

    let file = serde_json::to_vec(&good).unwrap();
    assert_eq!(refusal(&good, &[&starting(&inspect(&file, &[], Some(&named), now()))]), ACCEPTED);
}

#[test]
fn their_collateral_may_come_in_the_envelope() {
    let (bare, policy) = (holding(gpus(&BINDING, false)), gpu_policy(DRIVER));
    assert_eq!(refusal(&bare, &[&policy]), ["rim_missing", "ocsp_missing"]);
    assert_eq!(
        refusal(&bare.with_collateral(Gpu::hopper().collateral(now()).unwrap()), &[&policy]),
        ACCEPTED
    );
}

#[test]
fn a_simulated_gpu_alone_is_labelled_and_refused() {
    let report = inspect(&gpus(&BINDING, true), &[], None, now());
    assert!(report.simulated && report.gpus.len() == 1);
    assert_eq!(report.reasons, [lazaret_attestation::Code::SimulatedRoot]);
}

#[test]
fn gpus_alone_satisfy_no_policy_and_say_what_is_unchecked() {
    use lazaret_attestation::{Code, Unchecked};
    let report = inspect(&gpus(&BINDING, true), &[], Some(&gpu_policy(DRIVER)), now());
    assert_eq!(report.reasons, [Code::PlatformNotAllowed]);
    assert!(report.unchecked.starts_with(&[Unchecked::Measurement, Unchecked::ReportData]));
}

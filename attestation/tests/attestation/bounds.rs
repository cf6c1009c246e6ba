//! The limits on how much one piece of evidence can make a verifier read and check.

use base64::{Engine, engine::general_purpose::STANDARD};
use lazaret_attestation::{Reason, gpu, inspect};
use lazaret_attester::simulated::gpu::Gpu;
use serde_json::json;

use crate::gpu::{named, now};

#[track_caller]
fn assert_says(reasons: &[Reason], words: &str) {
    assert!(reasons.iter().any(|reason| reason.message.contains(words)), "{words}: {reasons:?}");
}

#[test]
fn evidence_has_a_size() {
    assert_says(
        &inspect(&vec![b'!'; (8 << 20) + 1], &[], None, now()).details,
        "the limit is 8388608",
    );
    assert_says(
        &gpu::inspect(&vec![b'!'; (4 << 20) + 1], &[], now()).reasons,
        "the limit is 4194304",
    );
}

#[test]
fn a_gpus_collateral_has_a_size_and_a_count() {
    let report = Gpu::hopper().report(&[0; 32]).unwrap();
    let chain = |unit| Gpu::hopper().unit(unit).chain(now()).unwrap();
    let leaf = |unit| chain(unit).split_inclusive("END CERTIFICATE-----").next().unwrap().into();
    let rim =
        |number| Gpu::hopper().driver(&format!("590.{number}")).rims(now()).unwrap()[0].clone();
    for (files, words) in [
        (vec![String::new(); 193], "over the limit of 192 files"),
        (vec!["!".repeat((4 << 20) + 1)], "over the limit of 192 files"),
        ((0..9).map(rim).collect(), "more than 8 manifests"),
        (vec![chain(1).repeat(8)], "over the limit of 24 certificates"),
        ((0..9).map(leaf).collect(), "a chain has 9 certificates"),
    ] {
        assert_says(&gpu::inspect(&report, &named(files), now()).reasons, words);
    }
}

#[test]
fn a_gpus_report_must_ask_for_every_measurement() {
    let mut report = Gpu::hopper().report(&[0; 32]).unwrap();
    report[3] = 1;
    let chain = Gpu::hopper().chain(now()).unwrap();
    let bundle =
        json!([{ "evidence": STANDARD.encode(report), "certificate": STANDARD.encode(chain) }]);
    let findings = gpu::inspect(bundle.to_string().as_bytes(), &[], now());
    assert_says(&findings.reasons, "request for all measurements");
}

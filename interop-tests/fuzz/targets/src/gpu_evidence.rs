//! NVIDIA's evidence: bundles, SPDM reports, certificates, manifests and OCSP responses.

use std::sync::LazyLock;

use lazaret_attestation::NamedBytes;
use lazaret_attestation::gpu::{self, Claims, DriverVersion, StatusQuery, VbiosVersion};
use lazaret_attester::simulated::gpu::{DRIVER, Gpu, HOPPER_VBIOS, bundle};

use crate::evidence::BINDING;
use crate::{NOW, Parser, Seeds, round_trip, texts};

pub(crate) const PARSERS: &[Parser] = &[
    (|| vec![bundle(&[Gpu::hopper()], &BINDING, true, NOW).unwrap()], whole_bundle),
    (|| vec![REPORT.clone()], |input| authentic(input, &CHAIN)),
    (|| vec![CHAIN.clone()], |input| authentic(&REPORT, input)),
    (manifests, manifest),
    (|| vec![Gpu::hopper().ocsp_answer(&QUERY.request(&NONCE), NOW).unwrap()], status),
    (|| texts([DRIVER]), |input| round_trip::<DriverVersion>(input).map(drop)),
    (|| texts([HOPPER_VBIOS]), |input| round_trip::<VbiosVersion>(input).map(drop)),
];

const NONCE: [u8; 16] = [1; 16];
static REPORT: LazyLock<Vec<u8>> =
    LazyLock::new(|| Gpu::hopper().report(&lazaret_attester::gpu::nonce(&BINDING)).unwrap());
static CHAIN: LazyLock<Vec<u8>> = LazyLock::new(|| Gpu::hopper().chain(NOW).unwrap().into());
static QUERY: LazyLock<StatusQuery> = LazyLock::new(|| {
    gpu::needs(&REPORT, &[NamedBytes::new("chain", &**CHAIN)], NOW).unwrap().statuses.remove(0)
});

/// No change to evidence changes what a GPU is found to have said.
fn unchanged(findings: gpu::Findings) -> Option<()> {
    static GOOD: LazyLock<Claims> = LazyLock::new(|| {
        gpu::inspect(&REPORT, &[NamedBytes::new("chain", &**CHAIN)], NOW).claims.remove(0)
    });
    findings.reasons.is_empty().then_some(())?;
    assert!(findings.simulated && findings.claims.len() == 1);
    let mut claims = findings.claims[0].clone();
    claims.measurements_match = false;
    assert_eq!(claims, *GOOD);
    Some(())
}

fn whole_bundle(input: &[u8]) -> Option<()> {
    unchanged(gpu::verify(input, &BINDING, &[], NOW))?;
    assert!(gpu::is_evidence(input));
    Some(())
}

fn authentic(report: &[u8], chain: &[u8]) -> Option<()> {
    unchanged(gpu::inspect(report, &[NamedBytes::new("chain", chain)], NOW))
}

fn manifests() -> Seeds {
    let answer = Gpu::hopper().rim_answer(&format!("NV_GPU_DRIVER_GH100_{DRIVER}"), NOW).unwrap();
    texts(Gpu::hopper().rims(NOW).unwrap().into_iter().chain(answer))
}

/// A manifest that is still authentic still describes this GPU.
fn manifest(input: &[u8]) -> Option<()> {
    assert!(gpu::check_rim(input, None, NOW).ok()?.simulated && gpu::is_collateral(input));
    let files = [NamedBytes::new("chain", &**CHAIN), NamedBytes::new("manifest", input)];
    assert_eq!(gpu::inspect(&REPORT, &files, NOW).reasons, []);
    Some(())
}

fn status(input: &[u8]) -> Option<()> {
    let checked = QUERY.check(input, Some(&NONCE), NOW).ok()?;
    assert!(checked.issued <= NOW && checked.expires <= NOW + chrono::TimeDelta::days(1));
    assert!(QUERY.check(input, Some(&[2; 16]), NOW).is_err());
    Some(())
}

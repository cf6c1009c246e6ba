//! Runs every check on every GPU.

use std::collections::BTreeSet;

use chrono::{DateTime, Utc};

use super::{
    Claims, Findings, Mode, RimQuery, Unchecked, device::Device, inputs::Inputs, ocsp::Response,
    policy::check_rims_given, rim::Rim, spdm::Field,
};
use crate::{Binding, Code, NamedBytes, Reason, reason::require, x509::Certificate};

/// Verifies the bundle of [`Evidence::gpus`](crate::Evidence::gpus) at time `at`: every GPU must
/// have signed the nonce that `binding` gives, and match both its manifests.
///
/// The caller must check that the CPU's report covers these same bytes, and apply a policy.
pub fn verify(
    bundle: &[u8],
    binding: &Binding<'_>,
    collateral: &[NamedBytes],
    at: DateTime<Utc>,
) -> Findings {
    let nonce = lazaret_attester::gpu::nonce(binding);
    let mut findings = examine(Inputs::of_bundle(bundle, collateral), Some(&nonce), at);
    findings.refuse(check_rims_given(&findings.unchecked).err());
    findings
}

/// Verifies a bundle or a bare report (raw, hex or base64) as far as `collateral` allows.
pub fn inspect(evidence: &[u8], collateral: &[NamedBytes], at: DateTime<Utc>) -> Findings {
    examine(Inputs::of_file(evidence, collateral), None, at)
}

fn examine(
    inputs: Result<Inputs, Reason>,
    nonce: Option<&[u8; 32]>,
    at: DateTime<Utc>,
) -> Findings {
    let mut findings = Findings::default();
    let outcome = inputs.and_then(|inputs| run(&mut findings, &inputs, nonce, at));
    findings.refuse(outcome.err());
    findings
}

/// An error is a failure that leaves nothing sound to go on with.
fn run(
    findings: &mut Findings,
    inputs: &Inputs,
    nonce: Option<&[u8; 32]>,
    at: DateTime<Utc>,
) -> Result<(), Reason> {
    let devices: Vec<_> = inputs.gpus.iter().map(Device::authenticate).collect::<Result<_, _>>()?;
    findings.claims = devices.iter().map(|device| device.claims.clone()).collect();
    findings.simulated = devices.iter().any(|device| device.chain.simulated);
    findings.refuse(check_distinct(&findings.claims).err());
    devices.iter().for_each(|device| check_device(findings, device, nonce, at));

    let rims = inputs.rims.iter().map(|file| Rim::authenticate(&file.name, &file.bytes));
    let rims: Vec<_> = rims.collect::<Result<_, _>>()?;
    let mut wanted = Vec::new();
    for (index, device) in devices.iter().enumerate() {
        let queries = device.rim_queries()?;
        let matched = check_references(findings, device, &queries, &rims, at);
        if let Some(claims) = findings.claims.get_mut(index) {
            claims.measurements_match = matched;
        }
        wanted.extend(queries);
    }
    findings.refuse(rims.iter().filter_map(|rim| check_wanted(rim, &wanted).err()));

    let responses = inputs.responses.iter().map(|file| Response::parse(&file.name, &file.bytes));
    let responses: Vec<_> = responses.collect::<Result<_, _>>()?;
    // A GPU makes its own leaf at boot, so no responder knows of it.
    let links = devices.iter().flat_map(|device| device.chain.links().skip(1));
    let mut links: Vec<_> = links.chain(rims.iter().flat_map(|rim| rim.chain.links())).collect();
    links.sort_by_key(|(subject, _)| subject.der());
    links.dedup_by_key(|(subject, _)| subject.der());
    for (subject, issuer) in &links {
        let status = check_status(findings, subject, issuer, &responses, at);
        findings.refuse(status.err());
    }
    // Passing over a file would let its giver believe that it was checked.
    require!(
        responses
            .iter()
            .all(|it| links.iter().any(|(subject, issuer)| it.is_about(subject, issuer))),
        CollateralMismatch,
        "an OCSP response is about none of the GPUs' or manifests' certificates"
    );
    Ok(())
}

fn check_distinct(gpus: &[Claims]) -> Result<(), Reason> {
    let chips: BTreeSet<_> = gpus.iter().map(|gpu| gpu.device).collect();
    require!(chips.len() == gpus.len(), EvidenceMalformed, "the bundle holds one GPU twice");
    Ok(())
}

fn check_device(
    findings: &mut Findings,
    device: &Device<'_>,
    nonce: Option<&[u8; 32]>,
    at: DateTime<Utc>,
) {
    findings.refuse(device.chain.check_dates(at).err());
    findings.refuse(device.check_not_debug().err());
    match nonce {
        Some(nonce) => findings.refuse(device.check_nonce(nonce).err()),
        None => findings.skip(Unchecked::GpuNonce),
    }
    match device.report.field(Field::Fwid) {
        Some(fwid) => findings.refuse(device.check_fwid(fwid).err()),
        None => findings.skip(Unchecked::Fwid),
    }
    if device.claims.mode == Mode::Ppcie {
        findings.skip(Unchecked::Switches);
    }
}

/// Returns whether both manifests were there, and matched.
fn check_references(
    findings: &mut Findings,
    device: &Device<'_>,
    queries: &[RimQuery; 2],
    rims: &[Rim],
    at: DateTime<Utc>,
) -> bool {
    let [driver, vbios] = queries
        .each_ref()
        .map(|query| rims.iter().filter(|rim| query.is_met_by(rim)).collect::<Vec<_>>());
    if driver.is_empty() {
        findings.skip(Unchecked::DriverRim);
    }
    if vbios.is_empty() {
        findings.skip(Unchecked::VbiosRim);
    }
    let mut checks = Vec::new();
    for rim in driver.iter().chain(&vbios) {
        checks.extend([
            check_same_trust(device, rim),
            rim.chain.check_dates(at),
            rim.check_measurements(&device.report),
        ]);
    }
    for rim in &driver {
        checks.extend(vbios.iter().map(|other| rim.check_disjoint(other)));
    }
    let matched = !driver.is_empty() && !vbios.is_empty() && checks.iter().all(Result::is_ok);
    findings.refuse(checks.into_iter().filter_map(Result::err));
    matched
}

/// Anyone can sign a manifest under the test root, so one must never vouch for a real GPU.
fn check_same_trust(device: &Device<'_>, rim: &Rim) -> Result<(), Reason> {
    require!(
        device.chain.simulated == rim.chain.simulated,
        UntrustedRoot,
        "only one of {} and its GPU is simulated",
        rim.name
    );
    Ok(())
}

fn check_wanted(rim: &Rim, wanted: &[RimQuery]) -> Result<(), Reason> {
    if wanted.iter().any(|query| query.is_met_by(rim)) {
        return Ok(());
    }
    let ids: BTreeSet<_> = wanted.iter().map(RimQuery::id).collect();
    let message = format!("{} is {}, and the GPUs need {ids:?}", rim.name, rim.key);
    Err(Reason::new(Code::RimInvalid, message))
}

/// The newest response decides, so an old one from the attester cannot undo a revocation.
fn check_status(
    findings: &mut Findings,
    subject: &Certificate,
    issuer: &Certificate,
    responses: &[Response<'_>],
    at: DateTime<Utc>,
) -> Result<(), Reason> {
    let about: Vec<_> = responses.iter().filter(|it| it.is_about(subject, issuer)).collect();
    about.iter().try_for_each(|response| response.check_signature(issuer, at))?;
    let Some(newest) = about.iter().max_by_key(|it| (it.issued, it.status)) else {
        findings.skip(Unchecked::Ocsp);
        return Ok(());
    };
    newest.check_good(subject)?;
    newest.check_dates(subject, at)
}

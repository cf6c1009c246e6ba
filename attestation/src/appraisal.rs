//! The decision that admission rests on: authentic evidence, made for this exchange, that every
//! policy accepts.

use chrono::{DateTime, Utc};
use lazaret_attester::{Binding, Evidence, Kind};

use crate::{
    Claims, Code, Measured, NamedBytes, Policy, Reason, Rejection,
    cloud::{self, IssuerKeys, VtpmClaims},
    collateral::Collateral,
    findings::Findings,
    gpu,
    policy::{Root, assess},
    reason::require,
    snp, tdx,
};

/// Far above any real quote, padding included.
const MAX_REPORT_BYTES: usize = 64 << 10;

/// Proof that evidence passed [`appraise`].
#[derive(Clone, Debug)]
pub struct Appraisal {
    platform: Kind,
    claims: Claims,
    vtpm: Option<VtpmClaims>,
    gpus: Vec<gpu::Claims>,
    simulated: bool,
    measured: Measured,
    valid_until: Option<DateTime<Utc>>,
    warnings: Vec<String>,
}

impl Appraisal {
    /// The platform that made the evidence.
    pub fn platform(&self) -> Kind {
        self.platform
    }

    /// Whether the evidence is under the test root, and so proves nothing about any machine.
    pub fn simulated(&self) -> bool {
        self.simulated
    }

    /// The cloud on whose word it rests, where no hardware's signature was checked.
    pub fn trusting(&self) -> Option<&'static str> {
        match &self.claims {
            Claims::Token(token) => Some(token.trusting()),
            _ => None,
        }
    }

    /// As [`Claims::measurement`].
    pub fn measurement(&self) -> String {
        self.claims.measurement()
    }

    /// How much of the guest's code the measurement covers: the least that any policy declares.
    pub fn measured(&self) -> Measured {
        self.measured
    }

    /// The soonest end of a policy's validity date or grace period that this rests on. Nothing
    /// issued on its strength should last longer.
    pub fn valid_until(&self) -> Option<DateTime<Utc>> {
        self.valid_until
    }

    /// What the operator should hear, such as a running grace period. Each is one printable line.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// What the CPU's report or the cloud's token says.
    pub fn claims(&self) -> &Claims {
        &self.claims
    }

    /// On Azure, what the paravisor and its vTPM say.
    pub fn vtpm(&self) -> Option<&VtpmClaims> {
        self.vtpm.as_ref()
    }

    /// What each GPU says.
    pub fn gpus(&self) -> &[gpu::Claims] {
        &self.gpus
    }
}

/// Accepts evidence that is authentic at time `at`, was made for `binding`, and satisfies every
/// one of `policies`. An empty list refuses.
///
/// The caller must see that the nonce is fresh and used once, and that the attester holds the key.
pub fn appraise(
    evidence: &Evidence,
    binding: &Binding<'_>,
    policies: &[&Policy],
    at: DateTime<Utc>,
) -> Result<Appraisal, Rejection> {
    appraise_with_keys(evidence, binding, policies, None, at)
}

/// As [`appraise`], which for a cloud's token needs the keys from [`Policy::keys_url`].
pub fn appraise_with_keys(
    evidence: &Evidence,
    binding: &Binding<'_>,
    policies: &[&Policy],
    keys: Option<&IssuerKeys>,
    at: DateTime<Utc>,
) -> Result<Appraisal, Rejection> {
    if policies.is_empty() {
        return Err(Reason::new(Code::NoPolicy, "no policy says which evidence to accept").into());
    }
    let mut findings = verify(evidence, &[], keys, Some(binding), at)?;
    findings.refuse(check_binding(&findings, evidence, binding).err());
    let assessment = assess(policies, &mut findings, at);

    let simulated = findings.simulated();
    let Findings { claims, reasons, vtpm, gpus, .. } = findings;
    if !reasons.is_empty() {
        return Err(Rejection { reasons });
    }
    let measured = assessment.measured.ok_or_else(|| {
        Reason::new(Code::MeasurementMismatch, "no policy vouches for the measurement")
    })?;
    Ok(Appraisal {
        platform: evidence.kind(),
        claims,
        vtpm,
        gpus: gpus.map(|gpus| gpus.claims).unwrap_or_default(),
        simulated,
        measured,
        valid_until: assessment.valid_until,
        warnings: assessment.warnings,
    })
}

/// Runs the verifiers of the platform and its GPUs. An error means that not even the platform's
/// claims could be read.
pub(crate) fn verify(
    evidence: &Evidence,
    files: &[NamedBytes],
    keys: Option<&IssuerKeys>,
    binding: Option<&Binding<'_>>,
    at: DateTime<Utc>,
) -> Result<Findings, Reason> {
    let Some(bundle) = evidence.gpus() else { return verify_platform(evidence, files, keys, at) };
    let (mut for_gpus, files): (Vec<_>, Vec<_>) =
        files.iter().cloned().partition(|file| gpu::is_collateral(&file.bytes));
    let platform = evidence.clone().retaining(|file| {
        let is_theirs = gpu::is_collateral(file);
        for_gpus.extend(is_theirs.then(|| NamedBytes::new("the envelope's collateral", file)));
        !is_theirs
    });
    let mut findings = verify_platform(&platform, &files, keys, at)?;
    findings.add_gpus(match binding {
        Some(binding) => gpu::verify(bundle, binding, &for_gpus, at),
        None => gpu::inspect(bundle, &for_gpus, at),
    });
    Ok(findings)
}

fn verify_platform(
    evidence: &Evidence,
    files: &[NamedBytes],
    keys: Option<&IssuerKeys>,
    at: DateTime<Utc>,
) -> Result<Findings, Reason> {
    let report = evidence.report();
    require!(
        report.len() <= MAX_REPORT_BYTES,
        EvidenceMalformed,
        "the report has {} bytes; the limit is {MAX_REPORT_BYTES}",
        report.len()
    );
    match evidence.kind() {
        Kind::SevSnp => snp::verify(report, &Collateral::read(evidence, files)?, at),
        Kind::Tdx => tdx::verify(report, &Collateral::read(evidence, files)?, at),
        Kind::AzureSnp | Kind::AzureTdx => {
            let (hardware, vtpm) = cloud::open_vtpm(evidence)?;
            Ok(Findings { vtpm: Some(vtpm), ..verify_platform(&hardware, files, None, at)? })
        }
        Kind::ConfidentialSpace | Kind::Maa => {
            let missing =
                || Reason::new(Code::CollateralMissing, "the token needs its issuer's JWK Set");
            let claims = cloud::verify_token(evidence, keys.ok_or_else(missing)?, at)?;
            Ok(Findings::new(Claims::Token(claims.into()), Root::Cloud, Vec::new()))
        }
        kind => Err(Reason::new(Code::EvidenceUnsupported, format!("no verifier reads {kind}"))),
    }
}

fn check_binding(
    findings: &Findings,
    evidence: &Evidence,
    binding: &Binding<'_>,
) -> Result<(), Reason> {
    require!(
        findings.report_data().0 == binding.report_data()
            && evidence.gpus() == binding.gpu_evidence,
        BindingMismatch,
        "the evidence was made for another role, hub, nonce, subject, key or GPU evidence; get a \
         new nonce and make new evidence"
    );
    Ok(())
}

//! Examines evidence for a person, and reports what passed, what failed and what was not checked.

use std::fmt;

use chrono::{DateTime, Utc};
use serde::Serialize;
use serde_json::Value;

use crate::{
    Claims, Code, Measured, NamedBytes, Policy, Reason, Unchecked, appraisal,
    cloud::{self, IssuerKeys, VtpmClaims},
    encoding, gpu,
    policy::{Root, assess, no_gpu_table, starting_policy},
    reason::{add_new, printable},
};

/// The outcome of [`inspect`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    /// Every check that could be made passed.
    Accept,
    /// At least one failed.
    Reject,
}

/// What [`inspect`] found. It is no proof for admission, since no binding was checked.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// Accept or reject.
    pub verdict: Verdict,
    /// The codes of the failures.
    pub reasons: Vec<Code>,
    /// The same failures, each with its message.
    pub details: Vec<Reason>,
    /// What there was nothing to check against.
    pub unchecked: Vec<Unchecked>,
    /// Whether the evidence is under the test root.
    pub simulated: bool,
    /// What the policy declares to be measured, if it accepts.
    pub measured: Option<Measured>,
    /// The soonest end of a validity date or grace period that the acceptance rests on.
    pub valid_until: Option<DateTime<Utc>>,
    /// What the policy accepts only with a warning.
    pub warnings: Vec<String>,
    /// What the evidence says, if it can be read. After a rejection it may be false.
    pub claims: Option<Claims>,
    /// On Azure, what the paravisor and its vTPM say.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vtpm: Option<VtpmClaims>,
    /// What each GPU says.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub gpus: Vec<gpu::Claims>,
}

/// Verifies a report or quote (raw, in hex or in base64), an envelope, a cloud's token with its
/// issuer's JWK Set as `collateral`, or GPUs' evidence alone, at time `at`.
///
/// Without a policy, this accepts what is authentic under a vendor's root, in date, not open to
/// debugging or migration and, on TDX, `UpToDate`. A policy applies as it would in admission.
pub fn inspect(
    evidence: &[u8],
    collateral: &[NamedBytes],
    policy: Option<&Policy>,
    at: DateTime<Utc>,
) -> Report {
    if gpu::is_evidence(evidence) {
        return inspect_gpus(gpu::inspect(evidence, collateral, at), policy);
    }
    let verified = encoding::decode(evidence).and_then(|evidence| {
        let keys = cloud::keys_url(&evidence).zip(collateral.first());
        let keys = keys.map(|(url, file)| IssuerKeys::read(&url, &file.bytes)).transpose()?;
        appraisal::verify(&evidence, collateral, keys.as_ref(), None, at)
    });
    let mut findings = match verified {
        Ok(findings) => findings,
        Err(reason) => return Report::new(vec![reason]),
    };

    findings.unchecked.push(Unchecked::ReportData);
    let assessment = policy.map(|policy| assess(&[policy], &mut findings, at));
    if policy.is_none() {
        let root = if findings.simulated() { Root::Simulated } else { findings.root };
        findings.refuse(root.check_is_vendor().err());
        findings.unchecked.push(Unchecked::Measurement);
        if let Claims::SevSnp(claims) = &findings.claims {
            findings.unchecked.push(Unchecked::Vmpl);
            findings
                .unchecked
                .extend(claims.vlek_provider.as_ref().and(Some(Unchecked::VlekProvider)));
        }
    }
    findings.unchecked.sort();
    let granted = assessment.filter(|_| findings.reasons.is_empty());
    Report {
        measured: granted.as_ref().and_then(|terms| terms.measured),
        valid_until: granted.as_ref().and_then(|terms| terms.valid_until),
        warnings: granted.map(|terms| terms.warnings).unwrap_or_default(),
        simulated: findings.simulated(),
        unchecked: findings.unchecked,
        claims: Some(findings.claims),
        vtpm: findings.vtpm,
        gpus: findings.gpus.map(|gpus| gpus.claims).unwrap_or_default(),
        ..Report::new(findings.reasons)
    }
}

fn inspect_gpus(findings: gpu::Findings, policy: Option<&Policy>) -> Report {
    let mut reasons = findings.reasons.clone();
    let objections = match policy {
        Some(policy) => {
            policy.objections_to_gpus(Some(&findings)).unwrap_or_else(|| vec![no_gpu_table()])
        }
        None => {
            Vec::from_iter(Root::Simulated.check_is_vendor().err().filter(|_| findings.simulated))
        }
    };
    add_new(&mut reasons, objections);
    reasons.extend(policy.map(|_| {
        let message = "GPUs' evidence alone satisfies no policy: give the envelope that has the \
                       CPU's evidence too";
        Reason::new(Code::PlatformNotAllowed, message)
    }));
    let of_gpus = findings.unchecked.into_iter().map(Unchecked::Gpu);
    Report {
        unchecked: [Unchecked::Measurement, Unchecked::ReportData]
            .into_iter()
            .chain(of_gpus)
            .collect(),
        simulated: findings.simulated,
        gpus: findings.claims,
        ..Report::new(reasons)
    }
}

impl Report {
    fn new(details: Vec<Reason>) -> Self {
        Self {
            verdict: if details.is_empty() { Verdict::Accept } else { Verdict::Reject },
            reasons: details.iter().map(|reason| reason.code).collect(),
            details,
            unchecked: Vec::new(),
            simulated: false,
            measured: None,
            valid_until: None,
            warnings: Vec::new(),
            claims: None,
            vtpm: None,
            gpus: Vec::new(),
        }
    }

    /// Whether the verdict is to accept.
    pub fn accepted(&self) -> bool {
        self.verdict == Verdict::Accept
    }

    /// The TOML of an `[attestation.NAME]` table that accepts this evidence, unless it was rejected.
    pub fn starting_policy(&self) -> Option<String> {
        starting_policy(self)
    }
}

/// Several lines for a terminal, without a final newline.
impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.accepted() { "accept" } else { "reject" })?;
        if self.simulated {
            f.write_str(" (simulated: this proves nothing about any machine)")?;
        }
        for reason in &self.details {
            write!(f, "\n  {reason}")?;
        }
        if let Some(measured) = self.measured {
            write!(f, "\nmeasured: {measured}")?;
        }
        if let Some(until) = self.valid_until {
            write!(f, "\nvalid until: {}", one_line(&json(&until)?))?;
        }
        for warning in &self.warnings {
            write!(f, "\nwarning: {warning}")?;
        }
        if !self.unchecked.is_empty() {
            write!(f, "\nunchecked: {}", one_line(&json(&self.unchecked)?))?;
        }
        if self.claims.is_some() || !self.gpus.is_empty() {
            f.write_str(if self.accepted() {
                "\nclaims:"
            } else {
                "\nclaims (not to be trusted):"
            })?;
            self.claims.iter().try_for_each(|claims| write_claims(f, "", &json(claims)?))?;
            self.vtpm.iter().try_for_each(|vtpm| write_claims(f, "vtpm", &json(vtpm)?))?;
            for (index, gpu) in self.gpus.iter().enumerate() {
                write_claims(f, &format!("gpu{index}"), &json(gpu)?)?;
            }
        }
        Ok(())
    }
}

/// The terminal shows what JSON shows, under the same names.
fn json(value: &impl Serialize) -> Result<Value, fmt::Error> {
    serde_json::to_value(value).map_err(|_| fmt::Error)
}

fn write_claims(f: &mut fmt::Formatter<'_>, name: &str, value: &Value) -> fmt::Result {
    match value {
        Value::Object(fields) if !name.contains('.') => {
            fields.iter().try_for_each(|(key, field)| {
                write_claims(f, format!("{name}.{key}").trim_start_matches('.'), field)
            })
        }
        Value::Array(registers) if ["rtmr", "vtpm.pcrs"].contains(&name) => {
            (0..).zip(registers).try_for_each(|(index, register)| {
                write_claims(f, &format!("{}{index}", name.trim_end_matches('s')), register)
            })
        }
        _ => write!(f, "\n  {name:<30} {}", one_line(value)),
    }
}

fn one_line(value: &Value) -> String {
    let parts: Vec<_> = match value {
        Value::String(text) => return printable(text),
        Value::Array(items) if items.is_empty() => return "none".to_owned(),
        Value::Array(items) => items.iter().map(one_line).collect(),
        Value::Object(fields) => {
            fields.iter().map(|(key, field)| format!("{key} {}", one_line(field))).collect()
        }
        other => return other.to_string(),
    };
    parts.join(", ")
}

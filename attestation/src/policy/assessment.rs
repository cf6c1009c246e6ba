//! Applies policies to a verifier's findings, and adds up what they grant.

use std::collections::BTreeSet;

use chrono::{DateTime, Utc};

use super::{Measured, Policy};
use crate::{Code, Reason, Unchecked, cloud::Judgement, findings::Findings, tdx};

/// The terms on which every policy accepts. They mean nothing if there is a reason to refuse.
pub(crate) struct Assessment {
    /// The least that any policy vouches for.
    pub(crate) measured: Option<Measured>,
    pub(crate) valid_until: Option<DateTime<Utc>>,
    pub(crate) warnings: Vec<String>,
    pub(super) at: DateTime<Utc>,
    pub(super) floor_applied: bool,
    reasons: Vec<Reason>,
}

/// Adds the policies' objections to `findings`.
pub(crate) fn assess(
    policies: &[&Policy],
    findings: &mut Findings,
    at: DateTime<Utc>,
) -> Assessment {
    let mut assessment = Assessment {
        measured: None,
        valid_until: None,
        warnings: Vec::new(),
        at,
        floor_applied: false,
        reasons: Vec::new(),
    };
    for policy in policies {
        policy.assess(findings, &mut assessment);
    }
    // An attester could leave its GPUs out, so a policy that is silent on them need not object.
    let on_gpus: Vec<_> = policies
        .iter()
        .filter_map(|policy| policy.objections_to_gpus(findings.gpus.as_ref()))
        .collect();
    assessment.reasons.extend((on_gpus.is_empty() && findings.gpus.is_some()).then(no_gpu_table));
    assessment.reasons.extend(on_gpus.concat());
    if !policies.is_empty() {
        tdx::leave_to_policy(findings);
    }
    if assessment.floor_applied {
        findings.unchecked.retain(|unchecked| *unchecked != Unchecked::TcbFloor);
    }
    findings.refuse(assessment.reasons.drain(..));
    assessment
}

pub(crate) fn no_gpu_table() -> Reason {
    Reason::new(Code::GpuNotAllowed, "the evidence is of GPUs too, and no policy has a `gpu` table")
}

impl Assessment {
    /// Takes what a cloud's table has found.
    pub(super) fn adopt(&mut self, judgement: Judgement, accepted: &BTreeSet<Measured>) {
        match judgement {
            Ok(measured) if accepted.contains(&measured) => self.limit_measured(measured),
            Ok(measured) => {
                let message = format!(
                    "the evidence counts as \"{measured}\", which the policy's `accept_measured` does not name"
                );
                self.reasons.push(Reason::new(Code::MeasuredTooLittle, message));
            }
            Err(reasons) => self.reasons.extend(reasons),
        }
    }

    pub(super) fn check(&mut self, result: Result<(), Reason>) {
        self.reasons.extend(result.err());
    }

    pub(super) fn limit_measured(&mut self, measured: Measured) {
        self.measured = Some(self.measured.map_or(measured, |known| known.min(measured)));
    }

    pub(super) fn limit_time(&mut self, until: Option<DateTime<Utc>>) {
        self.valid_until = self.valid_until.into_iter().chain(until).min();
    }

    pub(super) fn warn(&mut self, warning: String) {
        if !self.warnings.contains(&warning) {
            self.warnings.push(warning);
        }
    }
}

//! A logged appraisal, check by check.

use chrono::{DateTime, Utc};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::log::Row;

/// Each check, and the codes with which it fails.
#[rustfmt::skip]
const CHECKS: [(&str, &str); 11] = [
    ("The evidence is well formed", "evidence_malformed evidence_unsupported sgx_quote event_log_malformed"),
    ("The policy allows the platform", "no_policy platform_not_allowed vlek_not_allowed"),
    ("Its collateral is whole and in date", "collateral_unrecognized collateral_missing collateral_mismatch collateral_signature collateral_time collateral_too_old"),
    ("Its certificates lead to a root that the policy trusts", "untrusted_root simulated_root chain_signature certificate_time signing_key product_mismatch chip_id_mismatch"),
    ("Revocation lists meet the policy", "certificate_revoked crl_missing crl_signature crl_expired"),
    ("The report's signatures verify", "report_signature qe_report qe_identity quote_invalid runtime_claims_mismatch tpm_quote cloud_token"),
    ("The firmware meets the policy", "tcb_mismatch module_identity no_matching_tcb_level tcb_out_of_date tcb_revoked tcb_status tcb_below_floor tcb_provisional mitigation_missing platform_configuration advisory_not_accepted"),
    ("The guest's settings are safe", "debug migratable reserved_bits sept_ve_disable_clear service_td_bound vmpl_mismatch guest_configuration launch_identity"),
    ("The policy vouches for the measurement", "measurement_mismatch measurement_out_of_date measured_too_little event_log_mismatch"),
    ("It is bound to this hub, nonce, caller and key", "binding_mismatch"),
    ("GPUs, if it has any, meet the policy", "gpu_not_allowed gpu_nonce fwid_mismatch rim_missing rim_invalid rim_signature rim_mismatch ocsp_missing ocsp_invalid"),
];

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Appraised {
    /// Its place in the log.
    pub(crate) index: u64,
    pub(crate) time: Option<DateTime<Utc>>,
    pub(crate) agent: Option<String>,
    pub(crate) accepted: bool,
    pub(crate) platform: String,
    /// It was accepted on simulated hardware, and proves nothing.
    pub(crate) simulated: bool,
    pub(crate) measurement: Option<String>,
    /// How much that covers: `firmware`, `boot` or `workload`.
    pub(crate) measured: Option<String>,
    /// Whose word it rests on, beside the vendor's.
    pub(crate) trusting: Option<String>,
    pub(crate) checks: Vec<Check>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Check {
    pub(crate) check: String,
    pub(crate) result: Finding,
    /// The codes with which it failed.
    pub(crate) reasons: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Finding {
    Passed,
    Failed,
    /// It raised no objection, but a verifier that finds one may never come to the rest.
    Unproven,
}

fn is_among(codes: &str, code: &str) -> bool {
    codes.split(' ').any(|one| one == code)
}

impl Appraised {
    pub(super) fn of(Row { index, record, .. }: &Row) -> Self {
        let accepted = record.text("verdict") == Some("accept");
        let check = |check: &str, reasons: Vec<String>| {
            let result = match (reasons.is_empty(), accepted) {
                (false, _) => Finding::Failed,
                (true, true) => Finding::Passed,
                (true, false) => Finding::Unproven,
            };
            Check { check: check.into(), result, reasons }
        };
        let reasons = |fits: &dyn Fn(&str) -> bool| {
            record.texts("reasons").filter(|code| fits(code)).map(String::from).collect::<Vec<_>>()
        };
        // The hub has made none of its own checks on such a one.
        let mut checks = match record.kept_as("token") {
            Some(_) => vec![check("Another verifier's token is accepted", reasons(&|_| true))],
            None => {
                CHECKS.map(|(name, codes)| check(name, reasons(&|it| is_among(codes, it)))).into()
            }
        };
        let others =
            reasons(&|code| !checks.iter().any(|it| it.reasons.iter().any(|it| it == code)));
        checks.extend((!others.is_empty()).then(|| check("Other checks", others)));
        let text = |name| record.text(name).map(String::from);
        Self {
            index: *index,
            time: record.time(),
            agent: text("agent"),
            accepted,
            platform: text("platform").unwrap_or_default(),
            simulated: record.is("simulated"),
            measurement: text("measurement"),
            measured: text("measured"),
            trusting: text("trusting"),
            checks,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_of_the_verifiers_codes_belongs_to_one_check() {
        let source = include_str!("../../../attestation/src/reason.rs");
        let codes =
            source.lines().filter_map(|line| line.split_once(" = \"")?.1.strip_suffix("\","));
        let homes = |code| CHECKS.iter().filter(|(_, codes)| is_among(codes, code)).count();
        let codes: Vec<_> = codes.map(|code| (code, homes(code))).collect();
        assert_eq!(codes.len(), CHECKS.iter().flat_map(|(_, codes)| codes.split(' ')).count());
        assert!(codes.iter().all(|(_, homes)| *homes == 1), "{codes:?}");
    }
}

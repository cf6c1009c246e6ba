//! EAT Attestation Results (draft-ietf-rats-ear-04), as the hub issues and reads its own.

use std::collections::BTreeMap;

use chrono::{DateTime, SubsecRound, Utc};
use lazaret_identity::vouch::Purpose;
use lazaret_identity::{Did, Error, jws};
use lazaret_provenance::Hash;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Admission;
use super::wire::AttestationResult;
use crate::refusal::{Refusal, Result};

const TYP: &str = "eat+jwt";
pub(super) const PROFILE: &str = "tag:ietf.org,2026:rats/ear#04";
const CPU: &str = "cpu";

#[derive(Serialize, Deserialize)]
pub(super) struct Ear {
    eat_profile: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    eat_nonce: Option<String>,
    ear_verifier_id: Value,
    iss: Did,
    aud: String,
    pub(super) sub: Did,
    pub(super) iat: i64,
    pub(super) exp: i64,
    pub(super) cnf: Confirmation,
    submods: BTreeMap<String, Submodule>,
    pub(super) simulated: bool,
    /// How much of the attester's code the evidence covers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    measured: Option<String>,
    /// The cloud or verifier on whose word it rests, if not on the hardware's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    trusting: Option<String>,
    pub(super) lazaret_entry: Hash,
    /// What policies see of the evidence.
    #[serde(default)]
    pub(super) lazaret_platform: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub(super) lazaret_measurement: String,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Confirmation {
    pub(super) kid: String,
}

#[derive(Serialize, Deserialize)]
struct Submodule {
    ear_status: String,
    ear_appraisal_policy_ids: Vec<String>,
    ear_attester_claims: Value,
}

/// What an appraisal found, here or at a verifier that the hub trusts.
pub(super) struct Finding {
    pub(super) subject: Did,
    pub(super) key: Did,
    pub(super) nonce: Option<String>,
    pub(super) policies: Vec<String>,
    pub(super) platform: String,
    pub(super) measurement: Option<String>,
    pub(super) claims: Value,
    pub(super) simulated: bool,
    pub(super) measured: Option<String>,
    pub(super) trusting: Option<String>,
    pub(super) until: DateTime<Utc>,
    /// The appraisal's entry in the log.
    pub(super) entry: Hash,
}

impl Ear {
    pub(super) fn policies(&self) -> &[String] {
        self.submods.get(CPU).map_or(&[], |cpu| &cpu.ear_appraisal_policy_ids)
    }
}

impl Admission {
    /// Checks a token that the hub issued for its own use.
    pub(super) fn read_ear(&self, token: &str) -> Result<Ear, Error> {
        jws::verify_jwt(
            token,
            TYP,
            &self.keys.token_signers(Purpose::Ear),
            &self.keys.did,
            Utc::now(),
        )
    }

    pub(super) fn issue_ear(&self, audience: &str, finding: Finding) -> Result<AttestationResult> {
        let Finding {
            subject,
            key,
            nonce,
            policies,
            platform,
            measurement,
            claims,
            simulated,
            measured,
            trusting,
            until,
            entry,
        } = finding;
        // A relying party that reads only the status must not take a simulation for hardware.
        let ear_status = if simulated { "warning" } else { "affirming" }.into();
        let cpu = Submodule {
            ear_status,
            ear_appraisal_policy_ids: policies,
            ear_attester_claims: claims,
        };
        let ear = Ear {
            eat_profile: PROFILE.into(),
            eat_nonce: nonce,
            ear_verifier_id: serde_json::json!({ "developer": "lazaret", "build": crate::VERSION }),
            iss: self.keys.did.clone(),
            aud: audience.into(),
            sub: subject,
            iat: Utc::now().timestamp(),
            exp: until.timestamp(),
            cnf: Confirmation { kid: key.key_id() },
            submods: [(CPU.into(), cpu)].into(),
            simulated,
            measured,
            trusting,
            lazaret_entry: entry,
            lazaret_platform: platform.clone(),
            lazaret_measurement: measurement.unwrap_or_default(),
        };
        let token =
            jws::sign(&self.keys.current(Purpose::Ear), TYP, &ear).map_err(Refusal::internal)?;
        Ok(AttestationResult {
            token,
            expires: until.trunc_subsecs(0),
            platform,
            simulated,
            measured: ear.measured,
            trusting: ear.trusting,
        })
    }
}

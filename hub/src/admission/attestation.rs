//! The attestation gate: a single-use nonce, evidence bound to it, and an EAR token that is worth
//! something only in requests signed by the attested key.

use chrono::{DateTime, SubsecRound, TimeDelta, Utc};
use http::HeaderMap;
use lazaret_attestation::{Appraisal, Policy, Rejection, Role};
use lazaret_identity::{Did, json};
use lazaret_provenance::Hash;
use serde::de::DeserializeOwned;

use super::ear::Finding;
use super::identity::Identified;
use super::wire::{ATTESTATION, AttestationResult, Challenge, Submission};
use super::{Admission, Inbound, single_header};
use crate::agents::{Agent, Site};
use crate::appraiser::{Case, Place};
use crate::log::Event;
use crate::mutual::{self, Bound};
use crate::refusal::{Kind, Result};

const NONCE_LIFETIME: TimeDelta = TimeDelta::minutes(2);
/// Room for all the collateral that an envelope may hold.
const LARGEST_SUBMISSION: usize = 8 << 20;

/// A good EAR token on a request that its key signed.
#[derive(Debug, Clone, serde::Serialize, serde::Deserialize)]
pub(crate) struct Attested {
    /// The log entry of the appraisal.
    pub(crate) appraisal: Hash,
    pub(crate) simulated: bool,
    pub(super) expires: DateTime<Utc>,
    pub(super) policies: Vec<String>,
    pub(super) facts: lazaret_policy::Attestation,
}

/// Evidence, and what it is offered for: one of the hub's agents, or another audience.
pub(super) struct Evidenced<'a> {
    pub(super) agent: Option<&'a str>,
    pub(super) audience: Option<&'a str>,
    pub(super) submission: Submission,
    pub(super) place: Place<'a>,
    pub(super) policies: Vec<&'a Policy>,
}

/// The agent's policy and the partner's own, all of which must accept.
fn demanded<'a>(agent: &'a Agent, who: &'a Identified) -> impl Iterator<Item = &'a String> {
    agent.config.attestation.iter().chain(&who.terms.attestation)
}

fn policies<'a>(site: &'a Site, agent: &Agent, who: &Identified) -> Result<Vec<&'a Policy>> {
    let policy = |name: &String| {
        site.config.policy(name).map_err(|_| {
            let message = format!("the hub no longer has the policy `{name}`; ask its operator");
            Kind::Forbidden.refuse("unknown_policy", message)
        })
    };
    demanded(agent, who).map(policy).collect()
}

pub(crate) fn policy_id(policy: &Policy) -> String {
    format!("sha256:{}", hex::encode(policy.digest()))
}

pub(super) fn policy_text(site: &Site, id: &str) -> Option<String> {
    let (name, _) = site.config.policies().find(|(_, policy)| policy_id(policy) == id)?;
    Some(site.config.attestation_text(name))
}

pub(super) fn refuse<T>(code: &'static str, message: impl std::fmt::Display) -> Result<T> {
    Err(Kind::Unauthenticated.refuse(code, message))
}

fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    json::parse(body).map_err(|error| {
        Kind::InvalidRequest.refuse("invalid_evidence", format!("not a submission: {error}"))
    })
}

impl Identified {
    /// Evidence is bound to a DID, so a caller that has none cannot attest.
    pub(super) fn did(&self) -> Result<&Did> {
        let message = "attestation is demanded, which only a caller with a DID can give";
        self.grant.basis.holder().ok_or_else(|| Kind::Forbidden.refuse("did_required", message))
    }

    /// Checks that the request shows both keys, and so ties the DID to the TEE.
    pub(super) fn check_signed_with(&self, key: &Did) -> Result<()> {
        let did = self.did()?;
        if key == did || !self.signers.contains(key) || !self.signers.contains(did) {
            return refuse(
                "attested_key_required",
                "sign the request with the DID's key and a second one, made in the TEE",
            );
        }
        Ok(())
    }
}

impl Admission {
    /// Checks the request's EAR token, where a policy demands one.
    pub(super) fn attested(
        &self,
        site: &Site,
        agent: &Agent,
        who: &Identified,
        headers: &HeaderMap,
    ) -> Result<Option<Attested>> {
        let policies = policies(site, agent, who)?;
        if policies.is_empty() {
            return Ok(None);
        }
        let did = who.did()?;
        let Some(token) = single_header(headers, ATTESTATION)? else {
            let advice = "attest first, as `lazaret call --attest auto` does";
            return refuse(
                "attestation_required",
                format!("`{}` demands attestation; {advice}", agent.name),
            );
        };
        let ear = match self.read_ear(token) {
            Ok(ear) if self.is_void(ear.iat) => {
                return refuse(
                    "attestation_expired",
                    "the hub has been restored since; attest again".to_owned(),
                );
            }
            Ok(ear) => ear,
            Err(error @ lazaret_identity::Error::TokenExpired { .. }) => {
                return refuse("attestation_expired", format!("{error}; attest again"));
            }
            Err(error) => return refuse("invalid_attestation", format!("{error}; attest again")),
        };
        if ear.sub != *did {
            return refuse(
                "attestation_wrong_caller",
                "the EAR token was issued to another caller",
            );
        }
        if !who.signers.iter().any(|signer| signer.key_id() == ear.cnf.kid) {
            return refuse("attested_key_required", "the attested key must sign every request");
        }
        if !policies.iter().all(|policy| ear.policies().contains(&policy_id(policy))) {
            return refuse(
                "attestation_wrong_policy",
                "the EAR token is for another policy; attest again",
            );
        }
        let expires = DateTime::from_timestamp(ear.exp, 0).unwrap_or_default();
        Ok(Some(Attested {
            appraisal: ear.lazaret_entry,
            simulated: ear.simulated,
            expires,
            policies: ear.policies().into(),
            facts: lazaret_policy::Attestation {
                platform: ear.lazaret_platform,
                measurement: ear.lazaret_measurement,
                simulated: ear.simulated,
                policies: demanded(agent, who).cloned().collect(),
            },
        }))
    }

    /// Hands out a nonce to a partner that must attest before it may use this agent.
    pub(crate) async fn challenge(
        &self,
        site: &Site,
        agent: &Agent,
        inbound: Inbound<'_>,
    ) -> Result<Challenge> {
        self.recording(Some(agent), async |known| {
            let (who, _) = attester(site, agent, self.identify(site, inbound, known).await?)?;
            self.new_nonce(&who).await
        })
        .await
    }

    pub(super) async fn new_nonce(&self, who: &Identified) -> Result<Challenge> {
        self.rates.take_nonce(&who.terms.partner, who.caller.subject())?;
        let nonce = mutual::new_nonce()?;
        let expires = Utc::now().trunc_subsecs(0) + NONCE_LIFETIME;
        self.store.issue_nonce(nonce.clone(), who.caller.key(Some(&who.terms)), expires).await?;
        Ok(Challenge { nonce, expires })
    }

    /// Answers good evidence with an EAR token for this hub.
    pub(crate) async fn submit_evidence(
        &self,
        site: &Site,
        agent: &Agent,
        inbound: Inbound<'_>,
    ) -> Result<AttestationResult> {
        self.recording(Some(agent), async |known| {
            let (who, policies) =
                attester(site, agent, self.identify(site, inbound, known).await?)?;
            let (place, submission) = self.receive(&who, inbound).await?;
            let asked =
                Evidenced { agent: Some(&agent.name), audience: None, submission, place, policies };
            self.issue_ear(self.keys.did.as_str(), self.appraise(site, &who, asked).await?)
        })
        .await
    }

    /// Takes the caller's place with the appraiser, and reads the body on its thread.
    pub(super) async fn receive<T: DeserializeOwned + Send + 'static>(
        &self,
        who: &Identified,
        inbound: Inbound<'_>,
    ) -> Result<(Place<'_>, T)> {
        let place = self.appraiser.place(&who.terms.partner, who.did()?.as_str())?;
        let read = if inbound.request.body.len() > LARGEST_SUBMISSION {
            let message = format!("a submission has at most {LARGEST_SUBMISSION} bytes");
            Err(Kind::TooLarge.refuse("request_too_large", message))
        } else {
            let body = inbound.request.body.to_vec();
            place.run(move || parse(&body)).await?
        };
        let read = read.inspect_err(|_| place.count_rejection())?;
        Ok((place, read))
    }

    /// Spends the nonce, appraises the evidence, and logs the verdict.
    pub(super) async fn appraise(
        &self,
        site: &Site,
        who: &Identified,
        asked: Evidenced<'_>,
    ) -> Result<Finding> {
        let Evidenced {
            agent,
            audience,
            submission: Submission { nonce, key, evidence },
            place,
            policies,
        } = asked;
        who.check_signed_with(&key).inspect_err(|_| place.count_rejection())?;
        if !self
            .store
            .spend_nonce(nonce.clone(), who.caller.key(Some(&who.terms)), Utc::now())
            .await?
        {
            place.count_rejection();
            return refuse(
                "invalid_nonce",
                "the nonce is used, expired or not this caller's; ask for a new one",
            );
        }
        let (subject, platform, report) =
            (who.did()?.clone(), evidence.kind().as_str(), Hash::of(&[evidence.report()]));
        let ids: Vec<_> = policies.iter().map(|policy| policy_id(policy)).collect();
        let case = Case {
            evidence,
            bound: Bound {
                role: Role::Caller,
                hub: self.keys.did.to_string(),
                nonce: nonce.clone(),
                subject: subject.to_string(),
                key: key.to_string(),
            },
            policies: policies.into_iter().cloned().collect(),
            partner: who.terms.partner.clone(),
        };
        let (outcome, grounds) = self.appraiser.appraise_in(&place, case).await?;
        drop(place);

        let (passed, reasons) = (
            outcome.as_ref().ok(),
            outcome.as_ref().err().map(Rejection::codes).unwrap_or_default(),
        );
        let measured = passed.map(|passed| passed.measured().as_str());
        let trusting = passed.and_then(Appraisal::trusting);
        let texts: Vec<_> = ids.iter().filter_map(|id| policy_text(site, id)).collect();
        let event = Event::Appraisal {
            caller: &who.caller,
            agent,
            audience,
            verdict: if outcome.is_ok() { "accept" } else { "reject" },
            reasons: &reasons,
            policies: &ids,
            evidence: report,
            key: key.as_str(),
            platform,
            measurement: passed.map(Appraisal::measurement),
            measured,
            trusting,
            repeatable: grounds.keep(&self.store, &texts).await?,
        };
        let entry = event.entry_for(None, None, passed.is_some_and(Appraisal::simulated))?;
        let hash = entry.hash();
        self.store.log(entry).await?;

        let appraisal = outcome.as_ref().map_err(|rejection| {
            let code = reasons.first().copied().unwrap_or("evidence_rejected");
            Kind::Forbidden.refuse(code, format!("the evidence was rejected: {rejection}"))
        })?;
        let until = who.terms.expires.min(Utc::now() + site.config.attestation_lifetime.0);
        let until = appraisal.valid_until().into_iter().fold(until, Ord::min);
        let mut claims = serde_json::json!(appraisal.claims());
        if let Some(claims) = claims.as_object_mut() {
            claims.extend(appraisal.vtpm().map(|vtpm| ("vtpm".into(), serde_json::json!(vtpm))));
            let gpus = Some(appraisal.gpus()).filter(|gpus| !gpus.is_empty());
            claims.extend(gpus.map(|gpus| ("gpus".into(), serde_json::json!(gpus))));
        }
        Ok(Finding {
            subject,
            key,
            nonce: Some(nonce),
            policies: ids,
            platform: platform.into(),
            measurement: Some(appraisal.measurement()),
            claims,
            simulated: appraisal.simulated(),
            measured: measured.map(String::from),
            trusting: trusting.map(String::from),
            until,
            entry: hash,
        })
    }
}

/// A partner that may use the agent once it has attested, and the policies that it must satisfy.
pub(super) fn attester<'a>(
    site: &'a Site,
    agent: &Agent,
    who: Option<Identified>,
) -> Result<(Identified, Vec<&'a Policy>)> {
    let who = who.ok_or_else(super::credential_required)?;
    super::check_grant(agent, &who)?;
    super::policies::foresee(&site.config, &agent.config, Some(&who))?;
    let policies = policies(site, agent, &who)?;
    if policies.is_empty() {
        let message = format!("`{}` asks this caller for no attestation", agent.name);
        return Err(Kind::InvalidRequest.refuse("attestation_not_required", message));
    }
    who.did()?;
    Ok((who, policies))
}

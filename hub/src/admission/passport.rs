//! Takes the word of verifiers that the operator trusts, from the tokens that callers bring.

use chrono::{DateTime, Utc};
use lazaret_attestation::{Measured, Policy};
use lazaret_identity::{Did, Error, Jwk, Jwt};
use lazaret_provenance::Hash;
use serde::Deserialize;
use serde_json::Value;

use super::attestation::{attester, policy_id, policy_text, refuse};
use super::ear::{Finding, PROFILE};
use super::identity::Identified;
use super::wire::AttestationResult;
use super::{Admission, Inbound};
use crate::agents::{Agent, Site};
use crate::log::{Event, Repeatable};
use crate::refusal::{Kind, Result};
use crate::resolver::Freshness;
use crate::store::{Blob, Keeping};
use crate::text::quote;

/// The profile of earlier drafts, which spell their claims with dots.
const OLD_PROFILE: &str = "tag:github.com,2023:veraison/ear";

#[derive(Deserialize)]
struct Passport {
    token: String,
}

impl Admission {
    /// Trades a trusted verifier's token for one of the hub's own, which ends no later.
    pub(crate) async fn submit_token(
        &self,
        site: &Site,
        agent: &Agent,
        inbound: Inbound<'_>,
    ) -> Result<AttestationResult> {
        self.recording(Some(agent), async |known| {
            let (who, policies) =
                attester(site, agent, self.identify(site, inbound, known).await?)?;
            let (place, Passport { token }) = self.receive(&who, inbound).await?;
            let finding = self.believe_verifier(site, agent, &who, &policies, token.trim()).await;
            // A verifier's outage is not the caller's doing.
            let finding = finding.inspect_err(|refusal| {
                if refusal.kind != Kind::Busy {
                    place.count_rejection();
                }
            })?;
            self.issue_ear(self.keys.did.as_str(), finding)
        })
        .await
    }

    async fn believe_verifier(
        &self,
        site: &Site,
        agent: &Agent,
        who: &Identified,
        policies: &[&Policy],
        text: &str,
    ) -> Result<Finding> {
        let invalid = |error: Error| match error {
            Error::TokenExpired { .. } => {
                Kind::Unauthenticated.refuse("attestation_expired", error)
            }
            _ => Kind::Unauthenticated.refuse("invalid_attestation", error),
        };
        let token = Jwt::read(text).map_err(invalid)?;
        let mut trusted = site.config.verifiers.iter().zip(site.verifier_keys.values());
        let Some(((name, verifier), keys)) =
            trusted.find(|((_, verifier), _)| token.text("iss") == Some(&verifier.issuer))
        else {
            return refuse(
                "untrusted_verifier",
                "the token's `iss` is no verifier that the hub trusts",
            );
        };
        let audience = token.claims().get("aud");
        let names = |name: &str| {
            audience.is_some_and(|aud| {
                aud == name || aud.as_array().is_some_and(|all| all.contains(&name.into()))
            })
        };
        let own = [self.keys.did.as_str(), &site.url].into_iter().find(|name| names(name));
        let Some(own) = own else {
            return refuse(
                "attestation_wrong_audience",
                format!("the token's `aud` must be {} or {}", self.keys.did, site.url),
            );
        };
        let checked = Utc::now();
        let (expires, ear) = (keys.verify(&token, own).await?.map_err(invalid)?, Foreign(&token));

        let Some(issued) = ear.issued().filter(|_| ear.is_ear()) else {
            return refuse("invalid_attestation", "the token is not an EAR with an `iat`");
        };
        let until = expires
            .min(who.terms.expires)
            .min(issued.min(Utc::now()) + site.config.attestation_lifetime.0);
        if until <= Utc::now() {
            return refuse(
                "attestation_expired",
                format!("the token was issued at {issued}, which is too long ago"),
            );
        }
        let did = who.did()?;
        if token.text("sub") != Some(did.as_str()) {
            return refuse(
                "attestation_wrong_caller",
                "the token's `sub` must be the caller's DID",
            );
        }
        let Some(key) = ear.key() else {
            return refuse("invalid_attestation", "the token's `cnf` must name the attested key");
        };
        who.check_signed_with(&key)?;
        if let Some(status) = ear.objection() {
            return Err(Kind::Forbidden.refuse(
                "evidence_rejected",
                format!("the verifier's status is {}", quote(status)),
            ));
        }
        if ear.simulated() && !policies.iter().all(|policy| policy.trusts_simulated()) {
            return Err(Kind::Forbidden.refuse(
                "simulated_root",
                "the token rests on simulated hardware, which the policy does not name",
            ));
        }
        let named = agent.config.attestation.iter().chain(&who.terms.attestation);
        for (name, policy) in named.zip(policies) {
            let theirs = verifier.policies.get(name);
            let Some(theirs) = theirs.filter(|id| ear.passed(&verifier.cpu_submodule, id)) else {
                let message = format!(
                    "the token's submodule `{}` names no policy that stands for `{name}` here",
                    verifier.cpu_submodule
                );
                return refuse("attestation_wrong_policy", message);
            };
            let has_gpus = match verifier.gpu_submodules.as_slice() {
                [] => ear.lists_gpus(&verifier.cpu_submodule),
                parts => parts.iter().all(|part| ear.passed(part, theirs)),
            };
            if policy.demands_gpus() && !has_gpus {
                let message =
                    format!("`{name}` demands GPUs, and the token does not vouch for them");
                return Err(Kind::Forbidden.refuse("gpu_not_allowed", message));
            }
            if let Some(claim) = token.claims().get("measured")
                && !Measured::deserialize(claim).is_ok_and(|level| policy.accepts_measured(level))
            {
                let message = format!(
                    "the token's `measured` is {}, which `accept_measured` in `{name}` does not name",
                    quote(claim.as_str().unwrap_or("no text"))
                );
                return Err(Kind::Forbidden.refuse("measured_too_little", message));
            }
        }

        let (ids, measured): (Vec<_>, _) =
            (policies.iter().map(|policy| policy_id(policy)).collect(), token.text("measured"));
        let (platform, trusting) = ("verifier", Some(format!("verifier:{name}")));
        let texts = ids.iter().filter_map(|id| policy_text(site, id));
        let keeping = Keeping::default()
            .with("token", [Blob::of(text)])
            .with("keys", [Blob::of(keys.get(Freshness::Usual).await?.document())])
            .with("policies", texts.map(Blob::of));
        let kept = self.store.keep(keeping).await?;
        let event = Event::Appraisal {
            caller: &who.caller,
            agent: Some(&agent.name),
            audience: None,
            verdict: "accept",
            reasons: &[],
            policies: &ids,
            evidence: Hash::of(&[text.as_bytes()]),
            key: key.as_str(),
            platform,
            measurement: None,
            measured,
            trusting: trusting.as_deref(),
            repeatable: Repeatable { at: Some(checked), nonce: None, kept },
        };
        let entry = event.entry_for(None, None, ear.simulated())?;
        let hash = entry.hash();
        self.store.log(entry).await?;
        Ok(Finding {
            subject: did.clone(),
            key,
            nonce: None,
            policies: ids,
            platform: platform.into(),
            measurement: None,
            claims: serde_json::json!({}),
            simulated: ear.simulated(),
            measured: measured.map(String::from),
            trusting,
            until,
            entry: hash,
        })
    }
}

/// The claims of another verifier's token, whose signature is the caller's to check.
struct Foreign<'a>(&'a Jwt);

impl Foreign<'_> {
    fn is_ear(&self) -> bool {
        matches!(self.0.text("eat_profile"), Some(PROFILE | OLD_PROFILE))
    }

    fn issued(&self) -> Option<DateTime<Utc>> {
        DateTime::from_timestamp(self.0.claims().get("iat")?.as_f64()? as i64, 0)
    }

    fn simulated(&self) -> bool {
        self.0.claims().get("simulated").is_some_and(|flag| *flag != false)
    }

    /// The key that it is bound to.
    fn key(&self) -> Option<Did> {
        let confirmation = self.0.claims().get("cnf")?;
        match confirmation.get("jwk") {
            Some(jwk) => Some(Did::of(&Jwk::deserialize(jwk).ok()?.into_curve_key().ok()?)),
            None => Did::from_key_id(confirmation.get("kid")?.as_str()?).ok(),
        }
    }

    fn submodules(&self) -> impl Iterator<Item = &Value> {
        self.0
            .claims()
            .get("submods")
            .and_then(Value::as_object)
            .into_iter()
            .flat_map(|all| all.values())
    }

    /// The first status that is not good, of the whole or of a part.
    fn objection(&self) -> Option<&str> {
        let of_parts =
            self.submodules().map(|part| part.get("ear_status").or(part.get("ear.status")));
        let of_whole = self.0.claims().get("ear_status").map(Some);
        let mut statuses =
            of_parts.chain(of_whole).map(|status| status.and_then(Value::as_str).unwrap_or("none"));
        statuses
            .find(|status| *status != "affirming" && !(*status == "warning" && self.simulated()))
    }

    fn submodule(&self, name: &str) -> Option<&Value> {
        self.0.claims().get("submods")?.get(name)
    }

    fn passed(&self, submodule: &str, policy: &str) -> bool {
        self.submodule(submodule).is_some_and(|part| {
            let listed = part.get("ear_appraisal_policy_ids").and_then(Value::as_array);
            listed
                .into_iter()
                .flatten()
                .chain(part.get("ear.appraisal-policy-id"))
                .any(|id| id == policy)
        })
    }

    /// A hub appraises GPUs with their CPU, and lists them among its claims.
    fn lists_gpus(&self, submodule: &str) -> bool {
        let gpus =
            self.submodule(submodule).and_then(|part| part.pointer("/ear_attester_claims/gpus"));
        gpus.and_then(Value::as_array).is_some_and(|gpus| !gpus.is_empty())
    }
}

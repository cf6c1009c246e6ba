//! The hub as a verifier: it appraises partners for other relying parties.

use lazaret_attestation::Evidence;
use lazaret_identity::Did;
use serde::Deserialize;

use super::attestation::Evidenced;
use super::identity::Identified;
use super::wire::{AttestationResult, Challenge, Submission};
use super::{Admission, Caller, Inbound, credential_required};
use crate::agents::Site;
use crate::refusal::{Kind, Result};
use crate::text::quote;

const LONGEST_AUDIENCE: usize = 1024;

/// A submission whose token is for someone else.
#[derive(Deserialize)]
struct ForAnother {
    nonce: String,
    key: Did,
    evidence: Evidence,
    policy: String,
    audience: String,
}

impl Admission {
    async fn client(
        &self,
        site: &Site,
        inbound: Inbound<'_>,
        known: &mut Option<Caller>,
    ) -> Result<Identified> {
        let who = self.identify(site, inbound, known).await?.ok_or_else(credential_required)?;
        if site.config.appraise_for_others.is_empty() {
            return Err(
                Kind::NotFound.refuse("not_a_verifier", "this hub appraises only for itself")
            );
        }
        who.did().map(drop).map(|()| who)
    }

    pub(crate) async fn verifier_challenge(
        &self,
        site: &Site,
        inbound: Inbound<'_>,
    ) -> Result<Challenge> {
        self.recording(None, async |known| {
            self.new_nonce(&self.client(site, inbound, known).await?).await
        })
        .await
    }

    /// Appraises a partner's evidence under an offered policy, for the audience that it names.
    pub(crate) async fn appraise_for_another(
        &self,
        site: &Site,
        inbound: Inbound<'_>,
    ) -> Result<AttestationResult> {
        self.recording(None, async |known| {
            let who = self.client(site, inbound, known).await?;
            let (place, ForAnother { nonce, key, evidence, policy, audience }) =
                self.receive(&who, inbound).await?;
            if !site.config.appraise_for_others.contains(&policy) {
                place.count_rejection();
                let message = format!(
                    "the hub does not offer the policy {}; GET /verifier lists those that it does",
                    quote(&policy)
                );
                return Err(Kind::Forbidden.refuse("unknown_policy", message));
            }
            if !(1..=LONGEST_AUDIENCE).contains(&audience.len()) {
                place.count_rejection();
                return Err(Kind::InvalidRequest.refuse(
                    "invalid_evidence",
                    format!("`audience` has 1 to {LONGEST_AUDIENCE} bytes"),
                ));
            }
            let policies = vec![site.config.policy(&policy)?];
            let submission = Submission { nonce, key, evidence };
            let asked =
                Evidenced { agent: None, audience: Some(&audience), submission, place, policies };
            self.issue_ear(&audience, self.appraise(site, &who, asked).await?)
        })
        .await
    }
}

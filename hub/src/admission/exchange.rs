//! What a caller can trade its identity for: a token, or being known by its signature alone.

use std::sync::Arc;

use chrono::{DateTime, SubsecRound, TimeDelta, Utc};
use lazaret_identity::credential::Presentation;
use lazaret_identity::vouch::Purpose;
use lazaret_identity::{Did, Document, SingleUse, jws};
use serde::{Deserialize, Serialize};

use super::basis::Grant;
use super::identity::{Identified, Shown, check_binding, dpop_proof};
use super::tokens::Narrowing;
use super::wire::{CREDENTIAL, Lodged, PresentationChallenge, Token};
use super::{Admission, Caller, Inbound, credential_required, single_header};
use crate::agents::Site;
use crate::log::Event;
use crate::providers::Confirmation;
use crate::refusal::{Kind, Refusal, Result};
use crate::resolver::refused;
use crate::text;

const CHALLENGE_TYP: &str = "challenge+jwt";
const CHALLENGE_LIFETIME: TimeDelta = TimeDelta::minutes(2);

/// What is offered for a token.
#[derive(Debug)]
pub(crate) enum Offer {
    /// The request's own signature or client certificate.
    Itself,
    Token(String),
    Presentation(String),
}

/// A challenge is signed and not stored, so that a stranger who asks for many costs no disk.
#[derive(Serialize, Deserialize)]
struct Challenge {
    iss: Did,
    aud: Did,
    exp: i64,
    jti: String,
}

impl Admission {
    /// Issues a token for these agents, or for all that the offer allows. A DPoP proof on the
    /// request binds it.
    pub(crate) async fn issue_token(
        &self,
        site: &Site,
        inbound: Inbound<'_>,
        offer: Offer,
        agents: Option<Vec<String>>,
    ) -> Result<Token> {
        self.recording(None, async |known| {
            let proof = dpop_proof(inbound.request, None)?;
            let mut shown = Shown::default();
            let (who, until) = match offer {
                Offer::Itself => (self.identify_afresh(site, inbound, known).await?, None),
                Offer::Token(token) => {
                    let (grant, held) = self.read_token(site, &token).await?;
                    check_binding(&held, proof.as_ref(), inbound)?;
                    let who = self.confirm(grant, shown, known).await?;
                    (Identified { bound_to: held.bound_to, ..who }, Some(held.expires))
                }
                Offer::Presentation(presentation) => {
                    let (grant, challenge) = self.check_presentation(site, &presentation).await?;
                    shown.single_uses.push(challenge);
                    (self.confirm(grant, shown, known).await?, None)
                }
            };
            let mut narrowing = Narrowing::none(&who);
            narrowing.until = until.into_iter().fold(narrowing.until, Ord::min);
            if let Some(proof) = proof {
                if !self.store.spend(vec![proof.single_use()]).await? {
                    return Err(Kind::Unauthenticated
                        .refuse("invalid_dpop_proof", "the DPoP proof was used before"));
                }
                narrowing.bound_to = Some(Confirmation::Dpop(proof.thumbprint().into()));
            }
            if let Some(mut agents) = agents {
                if let Some(agent) = agents.iter().find(|agent| !who.terms.agents.contains(agent)) {
                    return Err(super::not_granted(agent));
                }
                agents.sort();
                agents.dedup();
                narrowing.agents = agents;
            }
            self.rates.take_token(&who.terms.partner, who.caller.subject())?;
            self.mint(site, &who, narrowing, who.signed_head.as_deref()).await
        })
        .await
    }

    /// A caller that shows its key. One that sent a token could make it last for ever.
    pub(super) async fn identify_afresh(
        &self,
        site: &Site,
        inbound: Inbound<'_>,
        known: &mut Option<Caller>,
    ) -> Result<Identified> {
        let who = self.identify(site, inbound, known).await?.ok_or_else(credential_required)?;
        if who.by_token {
            let message = "a token will not do here; send the credential and sign the request";
            return Err(Kind::Unauthenticated.refuse("holder_signature_required", message));
        }
        Ok(who)
    }

    pub(crate) fn presentation_challenge(&self, site: &Site) -> Result<PresentationChallenge> {
        let (hub, expires) =
            (self.keys.did.clone(), Utc::now().trunc_subsecs(0) + CHALLENGE_LIFETIME);
        let jti = uuid::Uuid::new_v4().simple().to_string();
        let claims = Challenge { iss: hub.clone(), aud: hub, exp: expires.timestamp(), jti };
        let challenge = jws::sign(&self.keys.current(Purpose::Tokens), CHALLENGE_TYP, &claims);
        Ok(PresentationChallenge {
            challenge: challenge.map_err(Refusal::internal)?,
            domain: site.url.clone(),
            expires,
        })
    }

    async fn check_presentation(&self, site: &Site, text: &str) -> Result<(Arc<Grant>, SingleUse)> {
        let presentation =
            Arc::new(Presentation::read(text.as_bytes()).map_err(|error| refused(&error))?);
        let signers = self.keys.token_signers(Purpose::Tokens);
        let challenge = jws::verify_jwt(
            presentation.challenge(),
            CHALLENGE_TYP,
            &signers,
            &self.keys.did,
            Utc::now(),
        );
        let Challenge { jti, exp, .. } = challenge.map_err(|_| {
            let message =
                "the challenge has expired or is not this hub's; POST /challenge gives one";
            Kind::Unauthenticated.refuse("invalid_challenge", message)
        })?;
        let grant = self.check_chain(site, presentation.chain()).await?;
        let holder = presentation.chain().last().subject.clone();
        let dids = [self.keys.did.clone()].into_iter().chain(site.web_did()).map(String::from);
        let names: Vec<_> = [site.url.clone()].into_iter().chain(dids).collect();
        let verify = move |holder: &Document| {
            presentation.verify(
                holder,
                &names.iter().map(String::as_str).collect::<Vec<_>>(),
                Utc::now(),
            )
        };
        self.holders_resolver(&grant.basis).await?.check_slowly(&holder, verify).await?;
        let ends = DateTime::from_timestamp(exp, 0).unwrap_or_default();
        Ok((grant, SingleUse::new(format!("challenge {jti}").as_bytes(), ends)))
    }

    /// Keeps the request's credential, for a holder whose client can send only a signature.
    pub(crate) async fn lodge(&self, site: &Site, inbound: Inbound<'_>) -> Result<Lodged> {
        self.recording(None, async |known| {
            let who = self.identify_afresh(site, inbound, known).await?;
            let chain = single_header(inbound.request.headers, CREDENTIAL)?
                .ok_or_else(credential_required)?;
            let (holder, partner, expires) =
                (who.caller.subject(), &who.terms.partner, who.grant.expires);
            let first = who.grant.basis.credential();
            let entry = Event::CredentialLodged { caller: &who.caller, partner, credential: first };
            if !self
                .store
                .lodge(
                    holder.into(),
                    partner.clone(),
                    first.unwrap_or_default().into(),
                    chain.into(),
                    expires,
                    entry.entry()?,
                )
                .await?
            {
                let message = format!(
                    "too many credentials of {} are lodged; wait for some to expire",
                    text::quote(partner)
                );
                return Err(Kind::Quota.refuse("too_many_lodged", message));
            }
            Ok(Lodged {
                holder: holder.into(),
                agents: who.terms.agents.clone(),
                expires: who.terms.expires,
            })
        })
        .await
    }
}

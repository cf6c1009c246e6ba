//! Proves that a request comes from whom it claims, and that this caller is in good standing.

use std::future::ready;
use std::pin::pin;
use std::sync::Arc;

use chrono::{DateTime, Utc};
use futures_util::future::poll_immediate;
use lazaret_identity::request_signature::{self, Request, Verified};
use lazaret_identity::{Did, Document, Error, SingleUse, dpop};

use super::basis::Grant;
use super::claim::{Claim, HeldToken, Means};
use super::roster::Standing;
use super::signed_head::{SignedHead, kept_document};
use super::wire::PROTECTED;
use super::{Admission, Caller, Inbound, single_header, speaker};
use crate::agents::Site;
use crate::providers::Confirmation;
use crate::refusal::{Kind, Result};
use crate::resolver::{Freshness, is_web, refused};
use crate::store::Keeping;

/// A caller that has proved who it is, and is in good standing.
#[derive(Debug)]
pub(super) struct Identified {
    pub(super) caller: Caller,
    pub(super) grant: Arc<Grant>,
    /// Narrowed to what the grant allows too.
    pub(super) terms: Standing,
    /// Every key that signed this request.
    pub(super) signers: Vec<Did>,
    pub(super) by_token: bool,
    /// What a token that it buys is bound to.
    pub(super) bound_to: Option<Confirmation>,
    /// What is kept of this request, and the document that its signature was checked with.
    pub(super) signed_head: Option<Arc<str>>,
    pub(super) document: Option<Arc<Document>>,
}

impl Identified {
    /// One that has shown nothing more.
    pub(super) fn of(grant: Arc<Grant>, terms: Standing) -> Self {
        let (signers, by_token, bound_to, signed_head, document) = Default::default();
        let caller = grant.basis.caller();
        Self { caller, grant, terms, signers, by_token, bound_to, signed_head, document }
    }

    /// What an entry that rests on it keeps, less the request.
    pub(super) fn keeping(&self) -> Keeping {
        self.grant.keeping.clone().with("holder", self.document.as_deref().and_then(kept_document))
    }
}

/// What a request showed of its keys. It counts once it has been spent.
#[derive(Default)]
pub(super) struct Shown {
    pub(super) signers: Vec<Did>,
    pub(super) single_uses: Vec<SingleUse>,
    pub(super) document: Option<Arc<Document>>,
}

type Verifier =
    fn(Request<'_>, &[&str], &[&Document], DateTime<Utc>) -> Result<Vec<Verified>, Error>;

/// The request's DPoP proof, if it has one. `token` is the one that it must be for.
pub(super) fn dpop_proof(request: Request<'_>, token: Option<&str>) -> Result<Option<dpop::Proof>> {
    let verify =
        |proof| dpop::Proof::verify(proof, request.method, request.target, token, Utc::now());
    single_header(request.headers, "dpop")?.map(verify).transpose().map_err(|error| refused(&error))
}

/// Checks that the sender has the key which a token is bound to.
pub(super) fn check_binding(
    token: &HeldToken,
    proof: Option<&dpop::Proof>,
    inbound: Inbound<'_>,
) -> Result<()> {
    match &token.bound_to {
        Some(Confirmation::Dpop(key)) if proof.is_none_or(|proof| proof.thumbprint() != key) => {
            let message =
                "the token is bound to a key; send it as `DPoP TOKEN`, with a proof by that key";
            Err(Kind::Unauthenticated.refuse("invalid_dpop_proof", message))
        }
        Some(wanted @ Confirmation::Certificate(_))
            if inbound.certificate.is_none_or(|sent| sent.confirmation() != *wanted) =>
        {
            let message =
                "the token is bound to a client certificate, and counts only with that one";
            Err(Kind::Unauthenticated.refuse("invalid_token", message))
        }
        _ => Ok(()),
    }
}

impl Admission {
    /// Checks the request's signatures, and whatever else its claim must be shown by.
    pub(super) async fn shown(
        &self,
        claim: &Claim,
        inbound: Inbound<'_>,
        verify: Verifier,
    ) -> Result<Shown> {
        let (basis, request) = (&claim.grant.basis, inbound.request);
        let check = |documents: &[&Document]| {
            let advice = |error: Error| {
                Kind::Unauthenticated
                    .refuse(error.code(), format!("{error}; sign each request anew, as sent"))
            };
            verify(request, PROTECTED, documents, Utc::now()).map_err(advice)
        };
        let (signatures, document) = match basis.holder().filter(|holder| is_web(holder)) {
            _ if !request_signature::is_signed(request.headers) => (Vec::new(), None),
            None => (check(&[])?, None),
            Some(holder) => {
                let resolver = self.holders_resolver(basis).await?;
                let check = |it: Arc<Document>| ready(check(&[&it]).map(|all| (all, Some(it))));
                resolver.check(holder, check).await?.0
            }
        };
        let mut shown = Shown {
            signers: signatures.iter().map(|signature| signature.signer().clone()).collect(),
            single_uses: signatures.iter().map(Verified::single_use).collect(),
            document,
        };
        let signed = (request.headers, shown.signers.as_slice());
        let is_from = |holder| speaker::is_from(holder, signed, &self.keys.did, Utc::now());
        match &claim.means {
            Means::Signature if basis.holder().map_or(Ok(false), is_from)? => {}
            Means::Signature => {
                let holder = basis.holder().map(Did::as_str).unwrap_or_default();
                let message =
                    format!("the credential belongs to {holder}, whose key must sign the request");
                return Err(Kind::Unauthenticated.refuse("holder_signature_required", message));
            }
            Means::AnpLegacy(header) => {
                let host = request.target.host().unwrap_or_default();
                let check = |document: Arc<Document>| {
                    ready(
                        header.verify(&document, host, Utc::now()).map_err(|error| refused(&error)),
                    )
                };
                let (good, _) =
                    self.holders_resolver(basis).await?.check(header.did(), check).await?;
                shown.single_uses.push(good.single_use());
            }
            Means::Token(token) => {
                let proof = token
                    .as_dpop
                    .as_deref()
                    .map(|text| dpop_proof(request, Some(text)))
                    .transpose()?
                    .flatten();
                if token.as_dpop.is_some() && !matches!(token.bound_to, Some(Confirmation::Dpop(_)))
                {
                    let message = "the token is not bound to a DPoP key; send it as `Bearer TOKEN`";
                    return Err(Kind::Unauthenticated.refuse("invalid_token", message));
                }
                check_binding(token, proof.as_ref(), inbound)?;
                shown.single_uses.extend(proof.map(|proof| proof.single_use()));
            }
            Means::Certificate(_) => {}
        }
        Ok(shown)
    }

    /// Proves who sent the request, and spends its signatures. `None` if it claims to be nobody.
    ///
    /// `known` is set as soon as the sender is certain, so that a later refusal can name it.
    pub(super) async fn identify(
        &self,
        site: &Site,
        inbound: Inbound<'_>,
        known: &mut Option<Caller>,
    ) -> Result<Option<Identified>> {
        let Some(claim) = self.claim(site, inbound).await? else { return Ok(None) };
        let shown = self.shown(&claim, inbound, request_signature::verify).await?;
        let who = self.confirm(claim.grant, shown, known).await?;
        Ok(Some(match claim.means {
            Means::Token(_) => Identified { by_token: true, ..who },
            Means::Certificate(bound_to) => Identified { bound_to, ..who },
            Means::Signature => {
                Identified { signed_head: SignedHead::of(inbound.request).map(Arc::from), ..who }
            }
            Means::AnpLegacy(_) => who,
        }))
    }

    /// Spends what the holder of a grant has shown, and holds the grant to present terms.
    pub(super) async fn confirm(
        &self,
        grant: Arc<Grant>,
        Shown { signers, single_uses, document }: Shown,
        known: &mut Option<Caller>,
    ) -> Result<Identified> {
        if !single_uses.is_empty() && !self.store.spend(single_uses).await? {
            let message =
                "this signature or proof was used before; make a new one, with a new nonce";
            return Err(Kind::Unauthenticated.refuse("signature_replayed", message));
        }
        *known = Some(grant.basis.caller());
        self.store.current().await?;
        let mut terms = self.standing(&grant.basis)?;
        if grant.basis.has_status() {
            let mut status = pin!(self.check_status(&grant.basis, Freshness::Usual));
            if poll_immediate(&mut status).await.transpose()?.is_none() {
                status.await?;
                // A fetch can take seconds.
                terms = self.standing(&grant.basis)?;
            }
        }
        terms
            .agents
            .retain(|agent| grant.agents.as_ref().is_none_or(|named| named.contains(agent)));
        terms.expires = terms.expires.min(grant.expires);
        // Its holder can draw a fetch out until the credential has expired.
        if terms.expires <= Utc::now() {
            let message = format!("the credential expired at {}", terms.expires);
            return Err(Kind::Unauthenticated.refuse("credential_expired", message));
        }
        Ok(Identified { signers, document, ..Identified::of(grant, terms) })
    }
}

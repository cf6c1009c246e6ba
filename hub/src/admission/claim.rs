//! Reads who a request says it is from, and checks all of that but the sender's hold on its key.

use std::sync::Arc;

use chrono::{DateTime, Utc};
use http::header;
use lazaret_identity::anp::LegacyHeader;
use lazaret_identity::{Did, request_signature};

use super::basis::{Basis, Grant};
use super::wire::CREDENTIAL;
use super::{Admission, Inbound, single_header};
use crate::agents::Site;
use crate::providers::{Confirmation, Vouched};
use crate::refusal::{Kind, Result};
use crate::resolver::refused;

pub(super) struct Claim {
    pub(super) grant: Arc<Grant>,
    pub(super) means: Means,
}

/// How the sender shows that a grant is its own.
pub(super) enum Means {
    Signature,
    AnpLegacy(Box<LegacyHeader>),
    Token(HeldToken),
    /// The handshake showed it.
    Certificate(Option<Confirmation>),
}

#[derive(Clone)]
pub(super) struct HeldToken {
    pub(super) bound_to: Option<Confirmation>,
    pub(super) expires: DateTime<Utc>,
    /// The token, if it came under the `DPoP` scheme.
    pub(super) as_dpop: Option<String>,
}

impl Admission {
    /// `None` if the request claims to be nobody that the hub could know.
    pub(super) async fn claim(&self, site: &Site, inbound: Inbound<'_>) -> Result<Option<Claim>> {
        let headers = inbound.request.headers;
        let signed = |grant| Claim { grant, means: Means::Signature };
        match (single_header(headers, "authorization")?, single_header(headers, CREDENTIAL)?) {
            (Some(authorization), None) => self.authorization(site, authorization).await.map(Some),
            (None, Some(chain)) => self.read_chain(site, chain).await.map(signed).map(Some),
            (Some(_), Some(_)) => Err(Kind::Unauthenticated
                .refuse("ambiguous_identity", "send a token or a credential, not both")),
            (None, None) => {
                for did in request_signature::claimed_signers(headers) {
                    if let Some(grant) = self.on_file(site, &did).await? {
                        return Ok(Some(signed(grant)));
                    }
                }
                self.certificate(site, inbound)
            }
        }
    }

    async fn authorization(&self, site: &Site, value: &str) -> Result<Claim> {
        let (scheme, token) = value.split_once(' ').unwrap_or((value, ""));
        let (is, token) = (|name: &str| scheme.eq_ignore_ascii_case(name), token.trim());
        if is("bearer") || is("dpop") {
            let (grant, held) = self.read_token(site, token).await?;
            let as_dpop = is("dpop").then(|| token.into());
            return Ok(Claim { grant, means: Means::Token(HeldToken { as_dpop, ..held }) });
        }
        if is(lazaret_identity::anp::SCHEME) && !site.config.anp_legacy_header {
            let message = "the DIDWba header is turned off here; sign the request as RFC 9421 says";
            return Err(Kind::Unauthenticated.refuse("legacy_header_disabled", message));
        }
        let Some(header) = LegacyHeader::parse(value).map_err(|error| refused(&error))? else {
            let message = "Authorization must be `Bearer TOKEN` or `DPoP TOKEN`";
            return Err(Kind::Unauthenticated.refuse("invalid_token", message));
        };
        let grant =
            self.on_file(site, header.did()).await?.ok_or_else(super::credential_required)?;
        Ok(Claim { grant, means: Means::AnpLegacy(header.into()) })
    }

    /// The grant of a DID that sends no credential: a partner's last, or one that it has lodged.
    async fn on_file(&self, site: &Site, did: &Did) -> Result<Option<Arc<Grant>>> {
        let own = self.roster().latest(did)?.map(|link| {
            let (expires, basis) = (link.until, Basis { links: vec![link], ..Basis::default() });
            Grant::new(basis, None, expires)
        });
        if own.as_ref().is_some_and(|grant| Utc::now() < grant.expires) {
            return Ok(own);
        }
        match self.store.lodged(did.as_str()).await? {
            Some(chain) => self.read_chain(site, &chain).await.map(Some),
            None => Ok(own),
        }
    }

    fn certificate(
        &self,
        site: &Site,
        Inbound { request, certificate }: Inbound<'_>,
    ) -> Result<Option<Claim>> {
        let Some(certificate) = certificate else { return Ok(None) };
        // A browser sends its certificate whichever page makes the request.
        if request.headers.contains_key(header::ORIGIN) {
            let message = "a client certificate alone does not count for a web page; send a token";
            return Err(Kind::Unauthenticated.refuse("credential_required", message));
        }
        let vouched = site.providers.check_certificate(certificate)?;
        let means = Means::Certificate(vouched.bound_to.clone());
        Ok(Some(Claim { grant: self.vouched(vouched)?, means }))
    }

    pub(super) fn vouched(
        &self,
        Vouched { vouch, partner, expires, .. }: Vouched,
    ) -> Result<Arc<Grant>> {
        let link = |did: Did| {
            self.roster().latest(&did)?.ok_or_else(|| {
                let message =
                    format!("the caller is {did}, which is not a partner; ask the hub's operator");
                Kind::Forbidden.refuse("unknown_partner", message)
            })
        };
        let links = partner.map(link).into_iter().collect::<Result<_>>()?;
        Ok(Grant::new(Basis { vouch: Some(vouch), links, ..Basis::default() }, None, expires))
    }
}

//! Checks chains of credentials, and their status, in an order that bounds what anyone can make the
//! hub fetch: the first issuer must be trusted, and each later DID is named by a link that is good.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD_INDIFFERENT as BASE64URL;
use chrono::Utc;
use lazaret_identity::credential::Chain;
use lazaret_identity::{Did, Error};
use tokio::time::Instant;

use super::Admission;
use super::basis::{Basis, Grant, Link};
use super::signed_head::kept_document;
use crate::agents::Site;
use crate::locked::Locked;
use crate::refusal::{Kind, Refusal, Result};
use crate::resolver::{Freshness, Resolver, refused};
use crate::store::{Blob, Keeping};

/// Of the headers' text. What is kept beside each takes less again.
const CACHED_BYTES: usize = 8 << 20;

/// The chains whose signatures were good, by their text; and their size.
#[derive(Debug, Default)]
pub(super) struct Chains(Mutex<(HashMap<String, Believed>, usize)>);

#[derive(Debug, Clone)]
struct Believed {
    grant: Arc<Grant>,
    hub: Did,
    /// When the oldest DID document that it rests on was fetched.
    since: Option<Instant>,
}

impl Chains {
    fn locked(&self) -> MutexGuard<'_, (HashMap<String, Believed>, usize)> {
        self.0.locked()
    }
}

/// Reads a chain as its header carries it: in base64url or, for one JWT, as it is.
pub(crate) fn carried_chain(text: &str) -> Result<Chain, Error> {
    let bytes = if text.contains('.') { Ok(text.into()) } else { BASE64URL.decode(text) };
    Chain::read(&bytes.map_err(|_| Error::Credential("it is not base64url".into()))?)
}

impl Admission {
    pub(super) async fn read_chain(&self, site: &Site, text: &str) -> Result<Arc<Grant>> {
        let in_date = |believed: &&Believed| {
            Utc::now() < believed.grant.expires
                && believed.since.is_none_or(|since| since.elapsed() < site.resolver.did_cache)
        };
        if let Some(believed) = self.chains.locked().0.get(text).filter(in_date) {
            return self.check_hub(site, &believed.hub).map(|()| believed.grant.clone());
        }
        let chain = carried_chain(text).map_err(|error| refused(&error))?;
        let believed = self.believe(site, &chain, text).await?;
        let (all, size) = &mut *self.chains.locked();
        if *size > CACHED_BYTES {
            (*all, *size) = Default::default();
        }
        if all.insert(text.into(), believed.clone()).is_none() {
            *size += text.len().max(believed.grant.keeping.size());
        }
        Ok(believed.grant)
    }

    pub(super) async fn check_chain(&self, site: &Site, chain: &Chain) -> Result<Arc<Grant>> {
        Ok(self.believe(site, chain, &BASE64URL.encode(chain.to_json().to_string())).await?.grant)
    }

    async fn believe(&self, site: &Site, chain: &Chain, text: &str) -> Result<Believed> {
        let (mut links, last): (Vec<Link>, _) =
            (chain.links().map(|link| link.claims().into()).collect(), chain.last());
        // The hub's record outranks the text, so a stolen key of its own can widen nothing.
        if let Some(first) = links.first_mut()
            && let Some(issued) = self.roster().record(first)
        {
            *first = issued.try_into().map_err(Refusal::internal)?;
        }
        let expires = links.iter().map(|link| link.until).fold(last.valid_until, Ord::min);
        let mut basis = Basis { links, ..Basis::default() };
        self.check_hub(site, &last.hub)?;
        // The hub's own credential needs no fetch, and a later refusal can then name its holder.
        if basis.links.len() > 1 || !self.is_own(&chain.first().issuer) {
            self.standing(&basis)?;
        }
        let (mut since, mut keeping) =
            (None, Keeping::default().with("credential", [Blob::of(text)]));
        for (position, link) in chain.links().enumerate() {
            let resolver = match position.checked_sub(1) {
                None if self.is_own(&link.claims().issuer) => site.resolver.clone(),
                None => self.resolver_for(&basis, 0)?,
                Some(above) => {
                    self.check_link_status(&basis, above, Freshness::Usual).await?;
                    self.resolver_for(&basis, above)?
                }
            };
            let (document, fetched) = resolver
                .verify(link)
                .await
                .map_err(|refusal| in_link(&basis, position, refusal))?;
            since = since.into_iter().chain(fetched).min();
            keeping = keeping.with("documents", kept_document(&document));
        }
        basis.kept.clone_from(&keeping.named);
        let grant = Arc::new(Grant { basis, agents: Some(last.agents.clone()), expires, keeping });
        Ok(Believed { grant, hub: last.hub.clone(), since })
    }

    fn is_own(&self, issuer: &Did) -> bool {
        self.keys.counts(lazaret_identity::vouch::Purpose::Credentials, issuer.as_str())
    }

    fn check_hub(&self, site: &Site, named: &Did) -> Result<()> {
        if *named == self.keys.did || site.web_did().as_ref() == Some(named) {
            return Ok(());
        }
        let message =
            format!("the credential is for the hub {named}, and this is {}", self.keys.did);
        Err(Kind::Unauthenticated.refuse("wrong_hub", message))
    }

    /// The resolver for what the link at `position` names. The basis must have had standing.
    fn resolver_for(&self, basis: &Basis, position: usize) -> Result<Resolver> {
        let first = basis.links.first().ok_or_else(super::credential_required)?;
        let partner = if self.is_own(&first.issuer) { &first.subject } else { &first.issuer };
        let credential = (position > 0).then_some(first.id.as_str());
        let in_force = self.in_force();
        let resolver = in_force.resolver.as_ref().ok_or_else(crate::server::not_serving)?;
        Ok(resolver.on_word_of(partner, credential))
    }

    /// The resolver for the holder's document, if it is in good standing.
    pub(super) async fn holders_resolver(&self, basis: &Basis) -> Result<Resolver> {
        self.standing(basis)?;
        self.check_status(basis, Freshness::Usual).await?;
        self.resolver_for(basis, basis.links.len().saturating_sub(1))
    }

    /// Checks that no issuer has revoked its link. Returns when to look again.
    pub(super) async fn check_status(
        &self,
        basis: &Basis,
        freshness: Freshness,
    ) -> Result<Option<Instant>> {
        let mut again = None;
        for position in 0..basis.links.len() {
            again = again
                .into_iter()
                .chain(self.check_link_status(basis, position, freshness).await?)
                .min();
        }
        Ok(again)
    }

    async fn check_link_status(
        &self,
        basis: &Basis,
        position: usize,
        freshness: Freshness,
    ) -> Result<Option<Instant>> {
        let Some(Link { issuer, status, .. }) = basis.links.get(position) else { return Ok(None) };
        let mut again = None;
        for entry in status {
            let due =
                self.resolver_for(basis, position)?.check_status(issuer, entry, freshness).await;
            again = again
                .into_iter()
                .chain([due.map_err(|refusal| in_link(basis, position, refusal))?])
                .min();
        }
        Ok(again)
    }
}

fn in_link(basis: &Basis, position: usize, refusal: Refusal) -> Refusal {
    match basis.links.len() {
        1 => refusal,
        _ => Refusal { message: format!("in link {}, {refusal}", position + 1), ..refusal },
    }
}

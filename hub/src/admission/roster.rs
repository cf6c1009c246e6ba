//! The operator's decisions as they stand, and whether a basis still counts under them.
//!
//! They are held in memory, and read again from the store after each change, at any replica.

use std::collections::HashMap;
use std::sync::Arc;

use chrono::{DateTime, SubsecRound, Utc};
use lazaret_identity::Did;
use lazaret_identity::vouch::Purpose;

use super::basis::{Basis, Link};
use crate::config::Quota;
use crate::providers::Providers;
use crate::refusal::{Kind, Refusal, Result};
use crate::state::Keys;
use crate::store::{Issued, Partner, Role, Store};
use crate::text;

#[derive(Debug)]
pub(super) struct Roster {
    partners: HashMap<String, Arc<Partner>>,
    issuers: HashMap<String, Arc<Partner>>,
    issued: HashMap<String, Arc<Issued>>,
    /// Each partner's last credential.
    latest: HashMap<String, Arc<Issued>>,
    /// Other issuers' credentials, by issuer and id.
    revoked: HashMap<String, HashMap<String, DateTime<Utc>>>,
}

/// The present terms of the partner that answers for a caller.
#[derive(Debug, Clone)]
pub(super) struct Standing {
    /// A partner's or issuer's DID, or `provider:NAME`.
    pub(super) partner: String,
    /// What the operator calls it.
    pub(super) name: Option<String>,
    /// The kind of terms, since one DID can have two.
    pub(super) role: &'static str,
    pub(super) agents: Vec<String>,
    pub(super) attestation: Option<String>,
    pub(super) quota: Option<Quota>,
    pub(super) expires: DateTime<Utc>,
    /// The caller holds the hub's own credential, and not one from further off.
    pub(super) direct: bool,
}

fn refuse<T>(code: &'static str, cause: impl std::fmt::Display) -> Result<T> {
    Err(Kind::Unauthenticated.refuse(code, format!("{cause}; ask the hub's operator")))
}

fn revoked<T>(code: &'static str, what: impl std::fmt::Display, at: DateTime<Utc>) -> Result<T> {
    refuse(code, format!("{what} was revoked at {}", at.trunc_subsecs(0)))
}

impl Roster {
    pub(super) async fn read(store: &Store) -> Result<Self> {
        let by_did =
            |all: Vec<Arc<Partner>>| all.into_iter().map(|one| (one.did.clone(), one)).collect();
        let (issued, partners) =
            tokio::try_join!(store.credentials(None), store.partners(Role::Partner))?;
        let mut revoked = HashMap::<_, HashMap<_, _>>::new();
        for (issuer, id, at) in store.revocations().await? {
            revoked.entry(issuer).or_default().insert(id, at);
        }
        Ok(Self {
            partners: by_did(partners),
            issuers: by_did(store.partners(Role::Issuer).await?),
            latest: issued.iter().map(|one| (one.partner.clone(), one.clone())).collect(),
            issued: issued.into_iter().map(|one| (one.id.clone(), one)).collect(),
            revoked,
        })
    }

    pub(super) fn terms(&self, role: Role, did: &Did) -> Option<&Partner> {
        let all = match role {
            Role::Partner => &self.partners,
            Role::Issuer => &self.issuers,
        };
        all.get(did.as_str()).map(Arc::as_ref)
    }

    /// The credential on which a partner calls when it sends none.
    pub(super) fn latest(&self, did: &Did) -> Result<Option<Link>> {
        let issued = self.latest.get(did.as_str()).map(Arc::as_ref);
        issued.map(Link::try_from).transpose().map_err(Refusal::internal)
    }

    /// The hub's record of a credential that says it is the hub's.
    pub(super) fn record(&self, link: &Link) -> Option<&Issued> {
        self.issued.get(&link.id).map(Arc::as_ref).filter(|issued| {
            issued.issuer == link.issuer.as_str() && issued.partner == link.subject.as_str()
        })
    }

    /// Leaves out status lists, which must be fetched.
    pub(super) fn standing(
        &self,
        basis: &Basis,
        keys: &Keys,
        providers: &Providers,
    ) -> Result<Standing> {
        if let Some(vouch) = &basis.vouch {
            let provider = providers.standing(vouch, basis.holder())?;
            if basis.links.is_empty() {
                return Ok(Standing {
                    partner: format!("provider:{}", vouch.provider),
                    name: None,
                    agents: provider.agents.clone(),
                    attestation: None,
                    quota: provider.quota,
                    role: "provider",
                    expires: DateTime::<Utc>::MAX_UTC,
                    direct: false,
                });
            }
        }
        let Some((first, delegations)) = basis.links.split_first() else {
            return Err(super::credential_required());
        };
        let (role, terms) = self.root(first, keys)?;
        // The record of the hub's own credential has said all about that one.
        let mut others = basis.links.iter().skip((role == Role::Partner).into());
        others.try_for_each(|link| self.check_link(link))?;
        if terms.expires <= Utc::now() {
            let message = format!("the {}'s admission ended at {}", role.name(), terms.expires);
            return refuse("credential_expired", message);
        }
        if delegations.len() > terms.depth.into() {
            let (did, depth) = (&terms.did, terms.depth);
            return refuse(
                "invalid_delegation",
                format!("credentials of {did} may be passed on {depth} times"),
            );
        }
        Ok(Standing {
            partner: terms.did.clone(),
            name: terms.name.clone(),
            agents: terms.agents.clone(),
            attestation: terms.attestation.clone(),
            quota: terms.quota,
            role: role.name(),
            expires: terms.expires,
            direct: role == Role::Partner && delegations.is_empty(),
        })
    }

    /// The terms under which a chain's first credential was issued.
    fn root(&self, first: &Link, keys: &Keys) -> Result<(Role, &Partner)> {
        let (issuer, is_own) =
            (&first.issuer, keys.counts(Purpose::Credentials, first.issuer.as_str()));
        match (self.record(first).zip(self.terms(Role::Partner, &first.subject)), is_own) {
            (Some(_), false) => {
                refuse("credential_revoked", "the key that signed the credential was withdrawn")
            }
            (Some((issued, terms)), true) => match issued.revoked.or(terms.revoked) {
                Some(at) => revoked("credential_revoked", "the credential", at),
                None => Ok((Role::Partner, terms)),
            },
            (None, true) => {
                refuse("unknown_credential", "the hub has no record of this credential")
            }
            (None, false) => match self.terms(Role::Issuer, issuer) {
                None => refuse(
                    "untrusted_issuer",
                    format!("{issuer} is not an issuer that the hub trusts"),
                ),
                Some(terms) => Ok((Role::Issuer, terms)),
            },
        }
    }

    fn check_link(&self, link: &Link) -> Result<()> {
        if let Some(at) = self.revoked.get(link.issuer.as_str()).and_then(|ids| ids.get(&link.id)) {
            return revoked(
                "credential_revoked",
                format!("the credential {}", text::quote(&link.id)),
                *at,
            );
        }
        // Or whoever was revoked could come back in on a friend's credential.
        for (role, did) in [
            (Role::Issuer, &link.issuer),
            (Role::Partner, &link.issuer),
            (Role::Partner, &link.subject),
        ] {
            match (self.terms(role, did), role) {
                (Some(Partner { revoked: Some(at), .. }), Role::Issuer) => {
                    return revoked("issuer_revoked", did, *at);
                }
                (Some(Partner { revoked: Some(at), .. }), _) => {
                    return revoked("partner_revoked", did, *at);
                }
                (Some(Partner { last_revoked: Some(at), .. }), _)
                    if link.from.is_none_or(|from| from <= *at) =>
                {
                    return revoked(
                        "credential_revoked",
                        format!("the credential dates from before {did}"),
                        *at,
                    );
                }
                _ => {}
            }
        }
        Ok(())
    }
}

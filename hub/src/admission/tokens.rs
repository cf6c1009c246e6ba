//! The hub's access tokens. One holds no right of its own: it names what it rests on, and that is
//! checked again on each use.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use chrono::{DateTime, SubsecRound, Utc};
use lazaret_identity::vouch::Purpose;
use lazaret_identity::{Did, Error, jws};
use lazaret_provenance::Hash;
use serde::{Deserialize, Serialize};

use super::basis::{Basis, Grant};
use super::claim::HeldToken;
use super::identity::Identified;
use super::wire::Token;
use super::{Admission, Admitted};
use crate::agents::Site;
use crate::locked::Locked;
use crate::log::Event;
use crate::providers::Confirmation;
use crate::refusal::{Kind, Refusal, Result};
use crate::store::Blob;

const TYP: &str = "at+jwt";
/// Of tokens' text, which is about what their claims take.
const REMEMBERED_BYTES: usize = 2 << 20;
/// So that those which are no longer used do not fill that room.
const REMEMBERED_FOR: std::time::Duration = std::time::Duration::from_mins(1);

#[derive(Serialize, Deserialize)]
struct Claims {
    iss: String,
    aud: String,
    sub: String,
    client_id: String,
    iat: i64,
    exp: i64,
    jti: String,
    scope: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    cnf: Option<Confirmation>,
    basis: Basis,
    /// When streams that it opened must end.
    basis_expires: DateTime<Utc>,
}

/// The hub's own tokens whose signatures were good, by their hash.
#[derive(Default)]
pub(super) struct Tokens(Mutex<Remembered>);

#[derive(Default)]
struct Remembered {
    /// The keys that counted then. All are forgotten when those change.
    signers: Vec<Did>,
    good: HashMap<Hash, (Arc<Grant>, HeldToken)>,
    bytes: usize,
    since: Option<std::time::Instant>,
}

impl std::fmt::Debug for Tokens {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Tokens").finish_non_exhaustive()
    }
}

impl Tokens {
    fn find(&self, token: &str, signers: &[Did]) -> Option<(Arc<Grant>, HeldToken)> {
        let digest = Hash::of(&[token.as_bytes()]);
        let known = self.0.locked();
        let found = known.good.get(&digest).filter(|_| known.signers == signers);
        found.filter(|(_, held)| Utc::now() < held.expires).cloned()
    }

    fn remember(&self, token: &str, signers: Vec<Did>, good: (Arc<Grant>, HeldToken)) {
        let mut known = self.0.locked();
        let is_old = known.since.is_none_or(|since| since.elapsed() > REMEMBERED_FOR);
        if is_old || known.signers != signers || known.bytes > REMEMBERED_BYTES {
            let since = Some(std::time::Instant::now());
            *known = Remembered { signers, since, ..Remembered::default() };
        }
        known.bytes += token.len();
        known.good.insert(Hash::of(&[token.as_bytes()]), good);
    }
}

/// How a new token is narrower than its buyer's rights.
#[derive(Debug)]
pub(super) struct Narrowing {
    pub(super) agents: Vec<String>,
    pub(super) bound_to: Option<Confirmation>,
    pub(super) until: DateTime<Utc>,
}

impl Narrowing {
    pub(super) fn none(who: &Identified) -> Self {
        Self {
            agents: who.terms.agents.clone(),
            bound_to: who.bound_to.clone(),
            until: who.terms.expires,
        }
    }
}

impl Admission {
    /// Checks a token of a provider's or of the hub's own.
    pub(super) async fn read_token(
        &self,
        site: &Site,
        token: &str,
    ) -> Result<(Arc<Grant>, HeldToken)> {
        let signers = self.keys.token_signers(Purpose::Tokens);
        if let Some(known) = self.tokens.find(token, &signers) {
            return Ok(known);
        }
        if let Some(vouched) = site.providers.check_token(token, &self.keys.did).await? {
            let held = HeldToken {
                bound_to: vouched.bound_to.clone(),
                expires: vouched.expires,
                as_dpop: None,
            };
            return Ok((self.vouched(vouched)?, held));
        }
        let refused = |error: Error| {
            let advice = match error {
                Error::Token(_) if !site.config.providers.is_empty() => {
                    "get a new one from the hub, or from a provider that the agent's card names"
                }
                _ => "`lazaret token` prints a new one",
            };
            Kind::Unauthenticated.refuse(error.code(), format!("{error}; {advice}"))
        };
        let claims: Claims =
            jws::verify_jwt(token, TYP, &signers, &self.keys.did, Utc::now()).map_err(refused)?;
        if self.is_void(claims.iat) {
            let message = "the hub has been restored since it issued this token; `lazaret token` prints a new one";
            return Err(Kind::Unauthenticated.refuse("invalid_token", message));
        }
        let agents = Some(claims.scope.split(' ').map(String::from).collect());
        let expires = DateTime::from_timestamp(claims.exp, 0).unwrap_or_default();
        let grant = Grant::new(claims.basis, agents, claims.basis_expires);
        let good = (grant, HeldToken { bound_to: claims.cnf, expires, as_dpop: None });
        self.tokens.remember(token, signers, good.clone());
        Ok(good)
    }

    /// A token for a caller that signed its request, where one would serve it for this agent.
    pub(crate) async fn token_for(
        &self,
        site: &Site,
        admitted: &Admitted,
    ) -> Result<Option<Token>> {
        let signed = |who: &&Identified| !who.by_token && who.bound_to.is_none();
        // One that has had its ration is served, and goes on signing.
        let is_due = |who: &&Identified| {
            self.rates.take_token(&who.terms.partner, who.caller.subject()).is_ok()
        };
        match admitted.who().filter(signed).filter(|_| admitted.attested().is_none()).filter(is_due)
        {
            Some(who) => self.mint(site, who, Narrowing::none(who), None).await.map(Some),
            None => Ok(None),
        }
    }

    /// `request` is the signed head of one that asks for nothing else. It is kept for good.
    pub(super) async fn mint(
        &self,
        site: &Site,
        who: &Identified,
        narrowing: Narrowing,
        request: Option<&str>,
    ) -> Result<Token> {
        let now = Utc::now().trunc_subsecs(0);
        let expires = narrowing.until.min(now + site.config.token_lifetime.0);
        let token_type = if matches!(narrowing.bound_to, Some(Confirmation::Dpop(_))) {
            "DPoP"
        } else {
            "Bearer"
        };
        let claims = Claims {
            iss: self.keys.did.to_string(),
            aud: self.keys.did.to_string(),
            sub: who.caller.subject().into(),
            client_id: who.terms.partner.clone(),
            iat: now.timestamp(),
            exp: expires.timestamp(),
            jti: uuid::Uuid::new_v4().to_string(),
            scope: narrowing.agents.join(" "),
            cnf: narrowing.bound_to,
            basis: who.grant.basis.clone(),
            basis_expires: who.terms.expires,
        };
        let (partner, credential) = (&who.terms.partner, claims.basis.credential());
        let keeping = who.keeping().with("request", request.map(Blob::of));
        let (caller, kept) = (&who.caller, self.store.keep(keeping).await?);
        self.store
            .log(Event::TokenIssued { caller, partner, credential, expires, kept }.entry()?)
            .await?;
        Ok(Token {
            access_token: jws::sign(&self.keys.current(Purpose::Tokens), TYP, &claims)
                .map_err(Refusal::internal)?,
            token_type: token_type.into(),
            expires_in: claims.exp - claims.iat,
            scope: claims.scope,
        })
    }
}

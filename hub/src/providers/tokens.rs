//! OIDC tokens and JWT-SVIDs, by their issuer's JWK Set.

use lazaret_identity::{Did, Error, JwkSet, Jwt};
use serde::Deserialize;
use serde_json::Value;

use super::keys::{KeySet, Reader, Written};
use super::{Confirmation, Provider, Providers, Vouched, is_spiffe_id, more_telling};
use crate::config::{Config, ProviderConfig};
use crate::refusal::{Kind, Refusal, Result};
use crate::resolver::{Fetcher, refused};

const LONGEST_SUBJECT: usize = 2048;

#[derive(Debug)]
pub(super) struct Issuer {
    audience: String,
    keys: KeySet,
}

fn invalid(cause: impl std::fmt::Display) -> Refusal {
    Kind::Unauthenticated.refuse("invalid_token", format!("the token is not valid: {cause}"))
}

impl Issuer {
    pub(super) fn load(
        config: &Config,
        name: &str,
        provider: &ProviderConfig,
        hub_url: &str,
        fetchers: [&Fetcher; 2],
    ) -> Result<Option<Self>> {
        if !provider.issues_tokens() {
            return Ok(None);
        }
        let read: Reader =
            if provider.spiffe.is_some() { JwkSet::read_spiffe } else { JwkSet::read };
        let (keys, issuer) =
            (provider.keys.as_deref(), provider.oidc.as_deref().unwrap_or_default());
        let keys = KeySet::load(
            config,
            &Written { setting: &["providers", name, "keys"], keys, issuer, read },
            fetchers,
        )?;
        Ok(Some(Self { audience: provider.audience.as_deref().unwrap_or(hub_url).into(), keys }))
    }
}

/// A claim may be the value, a list that holds it or, for scopes, words among which it stands.
fn has_claim(token: &Jwt, name: &str, wanted: &str) -> bool {
    let claim = token.claims().get(name);
    if ["scope", "scp"].contains(&name) {
        let held = || {
            let values = claim
                .map(|claim| claim.as_array().map_or(std::slice::from_ref(claim), Vec::as_slice));
            values
                .into_iter()
                .flatten()
                .filter_map(Value::as_str)
                .flat_map(|words| words.split(' '))
        };
        return wanted.split(' ').all(|wanted| held().any(|word| word == wanted));
    }
    match claim {
        Some(Value::String(value)) => value == wanted,
        Some(Value::Array(values)) => values.iter().any(|value| value == wanted),
        Some(Value::Bool(value)) => wanted.parse() == Ok(*value),
        Some(Value::Number(value)) => wanted == value.as_str(),
        _ => false,
    }
}

impl Provider {
    fn would_issue(&self, token: &Jwt) -> bool {
        match (&self.config.oidc, &self.config.spiffe, token.text("sub")) {
            (Some(issuer), ..) => token.text("iss") == Some(issuer),
            (None, Some(domain), Some(id)) => is_spiffe_id(id, domain),
            _ => false,
        }
    }

    async fn check_token(&self, issuer: &Issuer, token: &Jwt) -> Result<Vouched> {
        // An issuer signs other things with the same keys, such as logout tokens.
        let types: &[_] = if self.config.spiffe.is_some() {
            &["jwt", "jose"]
        } else {
            &["jwt", "jose", "at+jwt"]
        };
        if !types.contains(&token.typ().as_str()) || token.claims().contains_key("events") {
            return Err(invalid("it is not an access token"));
        }
        let expires = issuer.keys.verify(token, &issuer.audience).await?;
        let expires = expires.map_err(|error| match error {
            Error::UnlistedKey(cause) => invalid(cause),
            error => refused(&error),
        })?;
        let subject = token.text("sub").filter(|name| (1..=LONGEST_SUBJECT).contains(&name.len()));
        let subject = subject.ok_or_else(|| invalid("it has no `sub`"))?;
        let bound_to = token.claims().get("cnf").map(Confirmation::deserialize).transpose();
        let bound_to =
            bound_to.map_err(|_| invalid("its `cnf` must be one `jkt` or `x5t#S256`"))?;
        if self.config.bound_tokens && bound_to.is_none() {
            return Err(invalid("it must be bound to a DPoP key or a client certificate"));
        }
        let lacking =
            self.config.claims.iter().find(|(name, value)| !has_claim(token, name, value));
        if let Some((name, _)) = lacking {
            let message =
                format!("the token's `{name}` is not what the provider `{}` needs", self.name);
            return Err(Kind::Forbidden.refuse("claim_not_allowed", message));
        }
        self.vouch(&[subject.into()], None, expires, bound_to)
    }
}

impl Providers {
    /// `None` if no provider would have issued it. The first provider that accepts it counts.
    pub(crate) async fn check_token(&self, token: &str, hub: &Did) -> Result<Option<Vouched>> {
        let Some(Ok(token)) = (!self.0.is_empty()).then(|| Jwt::read(token)) else {
            return Ok(None);
        };
        // The hub's token for a workload has a SPIFFE ID as its `sub`, as a JWT-SVID does.
        if token.text("iss") == Some(hub.as_str()) {
            return Ok(None);
        }
        let mut refusal = None;
        for provider in self.0.values() {
            if let Some(issuer) = provider.tokens.as_ref().filter(|_| provider.would_issue(&token))
            {
                match provider.check_token(issuer, &token).await {
                    Ok(vouched) => return Ok(Some(vouched)),
                    Err(next) => refusal = more_telling(refusal, next),
                }
            }
        }
        refusal.map_or(Ok(None), Err)
    }
}

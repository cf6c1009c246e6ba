//! A credential, and the delegations that lead from it to the caller. Each can only narrow.

use std::collections::HashSet;

use chrono::{DateTime, Utc};
use serde_json::Value;

use super::secured::{self, Secured};
use super::{Claims, MAX_DEPTH, MAX_SIZE, malformed, reading};
use crate::data_integrity::Subject;
use crate::error::quote;
use crate::{Document, Error, json};

/// One credential, read and not checked.
#[derive(Debug, Clone)]
pub struct Credential {
    written: Value,
    secured: Secured,
    claims: Claims,
}

/// What a credential's issuer has signed. Whether to trust that issuer, and whether the credential
/// is revoked, are the caller's to check.
#[derive(Debug, Clone)]
pub struct Verified(Claims);

/// Credentials, the first one first, of which each only narrows the one before it. No signature
/// has been checked.
#[derive(Debug, Clone)]
pub struct Chain {
    first: Credential,
    delegations: Vec<Credential>,
}

impl Credential {
    fn read(written: &Value) -> Result<Self, Error> {
        let secured = Secured::read(written)?;
        Ok(Self { claims: reading::claims(&secured)?, written: written.clone(), secured })
    }

    /// What it says, which anyone could have written.
    pub fn claims(&self) -> &Claims {
        &self.claims
    }

    /// Its cryptosuite, or its type of JWT.
    pub fn format(&self) -> String {
        self.secured.format()
    }

    /// Checks its dates, and that a key which the issuer lists for assertions signed it.
    pub fn verify(&self, issuer: &Document, now: DateTime<Utc>) -> Result<Verified, Error> {
        if *issuer.did() != self.claims.issuer {
            return Err(Error::Proof(format!("its issuer is not {}", issuer.did())));
        }
        self.secured.verify(issuer, Subject::Credential, now)?;
        self.claims.check_dates(now)?;
        Ok(Verified(self.claims.clone()))
    }
}

impl Verified {
    /// What the issuer said.
    pub fn claims(&self) -> &Claims {
        &self.0
    }
}

impl Chain {
    /// Reads one credential in any format, or a JSON array of them.
    pub fn read(bytes: &[u8]) -> Result<Self, Error> {
        // A file has white space that a header has not.
        if bytes.len() > 4 * MAX_SIZE {
            return Err(too_large());
        }
        Self::of(json::one_or_many(Some(&secured::parse(bytes)?)))
    }

    pub(super) fn of(written: &[Value]) -> Result<Self, Error> {
        if written.iter().map(|link| link.to_string().len()).sum::<usize>() > MAX_SIZE {
            return Err(too_large());
        }
        let (first, rest) =
            written.split_first().ok_or_else(|| malformed("it holds no credential"))?;
        if rest.len() > MAX_DEPTH.into() {
            return Err(Error::Delegation(format!("it is passed on more than {MAX_DEPTH} times")));
        }
        let first = Credential::read(first)?;
        if let Some(parent) = &first.claims.parent {
            return Err(Error::Delegation(format!(
                "the credential {} must come first",
                quote(parent)
            )));
        }
        rest.iter().try_fold(Self { first, delegations: Vec::new() }, |mut chain, written| {
            let link = Credential::read(written)?;
            chain.check_next(&link.claims)?;
            chain.delegations.push(link);
            Ok(chain)
        })
    }

    /// The chain with one more delegation.
    pub fn extended(&self, delegation: Value) -> Result<Self, Error> {
        let links = self.links().map(|link| link.written.clone());
        Self::of(&links.chain([delegation]).collect::<Vec<_>>())
    }

    fn check_next(&self, next: &Claims) -> Result<(), Error> {
        let last = self.last();
        let budget =
            self.links().filter_map(|link| link.claims.budget).map(|budget| budget.tasks).min();
        let held: HashSet<_> = last.agents.iter().collect();
        let cause = if next.issuer != last.subject {
            format!(
                "it is issued by {}, and the credential above it is held by {}",
                next.issuer, last.subject
            )
        } else if next.parent.as_ref() != Some(&last.id) {
            format!("its `parent` must be {}", quote(&last.id))
        } else if next.hub != last.hub {
            format!("its `hub` must be {}", last.hub)
        } else if last.depth == 0 {
            "the credential above it has no `depth` left, and cannot be passed on".into()
        } else if next.depth >= last.depth {
            format!("its `depth` must be less than {}", last.depth)
        } else if let Some(agent) = next.agents.iter().find(|agent| !held.contains(agent)) {
            format!("it adds the agent {}", quote(agent))
        } else if next.valid_until > last.valid_until {
            format!("it must expire by {}", last.valid_until)
        } else if let Some((asked, most)) =
            next.budget.zip(budget).filter(|(asked, most)| asked.tasks > *most)
        {
            format!("its budget is {} tasks, and the one above it is {most}", asked.tasks)
        } else {
            return Ok(());
        };
        Err(Error::Delegation(format!("in link {}, {cause}", self.delegations.len() + 2)))
    }

    /// Each credential, the first one first.
    pub fn links(&self) -> impl Iterator<Item = &Credential> {
        [&self.first].into_iter().chain(&self.delegations)
    }

    /// What the first credential says. Its issuer is the one that must be trusted.
    pub fn first(&self) -> &Claims {
        &self.first.claims
    }

    /// What the last credential says. Its subject is the holder.
    pub fn last(&self) -> &Claims {
        &self.delegations.last().unwrap_or(&self.first).claims
    }

    /// As it was read: an object, a JWT in a string, or an array of those.
    pub fn to_json(&self) -> Value {
        match self.delegations.is_empty() {
            true => self.first.written.clone(),
            false => self.links().map(|link| link.written.clone()).collect(),
        }
    }
}

fn too_large() -> Error {
    malformed(format!("it is larger than {MAX_SIZE} bytes"))
}

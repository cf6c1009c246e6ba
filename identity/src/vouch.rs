//! The statement in which a hub's root DID vouches for the key of each purpose.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Did, Error, SigningKey, json, jws};

const TYP: &str = "lazaret-keys+jwt";

/// What a hub's key may sign.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Purpose {
    /// Partner credentials.
    Credentials,
    /// Bearer tokens.
    Tokens,
    /// Attestation results.
    Ear,
    /// Agent Cards.
    Cards,
    /// Checkpoints of the provenance log.
    Log,
    /// The hub's own outbound requests.
    Requests,
}

impl Purpose {
    /// Every purpose.
    pub const ALL: [Self; 6] =
        [Self::Credentials, Self::Tokens, Self::Ear, Self::Cards, Self::Log, Self::Requests];

    /// The purpose's name in the statement.
    pub fn name(self) -> &'static str {
        match self {
            Self::Credentials => "credentials",
            Self::Tokens => "tokens",
            Self::Ear => "ear",
            Self::Cards => "cards",
            Self::Log => "log",
            Self::Requests => "requests",
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
struct Statement {
    iss: Did,
    keys: BTreeMap<String, Vec<Did>>,
}

/// The keys that a root has vouched for.
#[derive(Debug)]
pub struct VouchedKeys(Statement);

impl VouchedKeys {
    /// Signs the statement with the root key.
    pub fn sign(root: &SigningKey, keys: &[(Purpose, &Did)]) -> Result<String, Error> {
        let mut statement = Statement { iss: root.did().clone(), keys: BTreeMap::new() };
        for &(purpose, did) in keys {
            statement.keys.entry(purpose.name().into()).or_default().push(did.clone());
        }
        jws::sign(root, TYP, &statement)
    }

    /// Checks that `root` signed the statement.
    pub fn verify(statement: &str, root: &Did) -> Result<Self, Error> {
        json::parse(&jws::verify(statement, TYP, std::slice::from_ref(root))?).map(Self)
    }

    /// The keys for one purpose: the one that signs, and then those that once did.
    pub fn keys(&self, purpose: Purpose) -> &[Did] {
        self.0.keys.get(purpose.name()).map_or(&[], Vec::as_slice)
    }
}

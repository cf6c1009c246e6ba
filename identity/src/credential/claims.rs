//! What a credential says, and writing that down as a W3C Verifiable Credential 2.0.

use chrono::{DateTime, SecondsFormat, SubsecRound, Utc};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{StatusEntry, TYPE, V2};
use crate::jwt::SKEW;
use crate::{Did, Error, SigningKey, data_integrity, jws};

const CONTEXT: [&str; 2] = [V2, "https://www.w3.org/ns/credentials/undefined-terms/v2"];

/// What a credential says. Only [`Verified`](super::Verified) shows that its issuer said it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Claims {
    /// Its name among its issuer's credentials, by which it is revoked and delegated from.
    pub id: String,
    /// Who says so.
    pub issuer: Did,
    /// The holder.
    pub subject: Did,
    /// The hub at which it counts.
    pub hub: Did,
    /// The agents that the holder may call.
    pub agents: Vec<String>,
    /// The first moment at which it counts.
    pub valid_from: Option<DateTime<Utc>>,
    /// The moment from which it no longer counts.
    pub valid_until: DateTime<Utc>,
    /// What it and every credential below it may use between them.
    pub budget: Option<Budget>,
    /// How many more times it may be passed on.
    pub depth: u8,
    /// The id of the credential that it was delegated from.
    pub parent: Option<String>,
    /// Where its issuer can revoke or suspend it.
    pub status: Vec<StatusEntry>,
}

/// A limit for a credential's whole life. One that cannot be enforced here is refused, not ignored.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Budget {
    /// How many tasks may be started.
    pub tasks: u32,
}

/// How a new credential or status list is signed.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// JSON with an `eddsa-jcs-2022` proof.
    #[default]
    DataIntegrity,
    /// VC-JOSE.
    Jwt,
}

impl Budget {
    /// A budget of this many tasks.
    pub fn of_tasks(tasks: u32) -> Self {
        Self { tasks }
    }
}

impl Format {
    pub(super) fn sign(
        self,
        document: Map<String, Value>,
        key: &SigningKey,
        at: DateTime<Utc>,
    ) -> Result<Value, Error> {
        match self {
            Self::DataIntegrity => data_integrity::sign(document, key, at).map(Value::Object),
            Self::Jwt => jws::sign(key, "vc+jwt", &document).map(Value::String),
        }
    }
}

pub(super) fn written(time: DateTime<Utc>) -> String {
    time.to_rfc3339_opts(SecondsFormat::AutoSi, true)
}

/// An object of those members that are not null.
pub(super) fn object<const N: usize>(members: [(&str, Value); N]) -> Map<String, Value> {
    members.into_iter().filter(|(_, value)| !value.is_null()).map(|(k, v)| (k.into(), v)).collect()
}

impl Claims {
    /// Claims that are valid over `validity`, to the second, and that cannot be passed on.
    pub fn new(
        id: String,
        issuer: Did,
        subject: Did,
        hub: Did,
        agents: Vec<String>,
        validity: std::ops::Range<DateTime<Utc>>,
    ) -> Self {
        let (valid_from, valid_until) =
            (Some(validity.start.trunc_subsecs(0)), validity.end.trunc_subsecs(0));
        let (budget, depth, parent, status) = Default::default();
        Self {
            id,
            issuer,
            subject,
            hub,
            agents,
            valid_from,
            valid_until,
            budget,
            depth,
            parent,
            status,
        }
    }

    /// Signs the claims. The key must be one of the issuer's.
    pub fn issue(&self, key: &SigningKey, format: Format) -> Result<Value, Error> {
        if *key.did() != self.issuer {
            return Err(Error::Key(format!(
                "the key is that of {}, not of {}",
                key.did(),
                self.issuer
            )));
        }
        let subject = object([
            ("id", json!(self.subject)),
            ("hub", json!(self.hub)),
            ("agents", json!(self.agents)),
            ("budget", json!(self.budget)),
            ("depth", json!((self.depth > 0).then_some(self.depth))),
            ("parent", json!(self.parent)),
        ]);
        let status = match &self.status[..] {
            [] => Value::Null,
            [entry] => entry.written()?,
            entries => entries.iter().map(StatusEntry::written).collect::<Result<_, _>>()?,
        };
        let document = object([
            ("@context", json!(CONTEXT)),
            ("id", json!(self.id)),
            ("type", json!(["VerifiableCredential", TYPE])),
            ("issuer", json!(self.issuer)),
            ("validFrom", json!(self.valid_from.map(written))),
            ("validUntil", json!(written(self.valid_until))),
            ("credentialSubject", subject.into()),
            ("credentialStatus", status),
        ]);
        format.sign(document, key, self.valid_from.unwrap_or_default())
    }

    /// Checks that it is in date.
    pub fn check_dates(&self, now: DateTime<Utc>) -> Result<(), Error> {
        if let Some(from) = self.valid_from.filter(|from| now + SKEW < *from) {
            return Err(Error::CredentialNotYetValid { from, now: now.trunc_subsecs(0) });
        }
        if now >= self.valid_until {
            return Err(Error::CredentialExpired {
                at: self.valid_until,
                now: now.trunc_subsecs(0),
            });
        }
        Ok(())
    }
}

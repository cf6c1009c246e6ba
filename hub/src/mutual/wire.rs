//! The names and documents of the attestation extension.

use chrono::{DateTime, TimeDelta, Utc};
use lazaret_attestation::Evidence;
use lazaret_identity::vouch::{Purpose, VouchedKeys};
use lazaret_identity::{Did, json, jws};
use lazaret_provenance::Hash;
use rustls::pki_types::CertificateDer;
use rustls::server::ParsedCertificate;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::refusal::{Kind, Refusal, Result};
use crate::state::Keys;

pub(crate) const EXTENSION: &str = "urn:lazaret:attestation:v1";
/// Below a hub's or a remote agent's URL.
pub(crate) const EVIDENCE_PATH: &str = "/.well-known/lazaret/evidence";
pub(crate) const SEALED_PATH: &str = "/.well-known/lazaret/sealed";
pub(crate) const CHALLENGE_TYP: &str = "lazaret-agent-challenge+jwt";
pub(crate) const KEY_TYP: &str = "lazaret-agent-key+jwt";
pub(crate) const LARGEST_CHALLENGE: usize = 64 << 10;
/// Evidence, with its collateral.
pub(crate) const LARGEST_PROOF: usize = 4 << 20;
/// Long enough for a large body to arrive, and for the two clocks to differ.
const SIGNED_LIFETIME: TimeDelta = TimeDelta::minutes(5);

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Challenge {
    pub(crate) nonce: String,
}

impl Challenge {
    pub(crate) fn checked(self) -> Result<String> {
        let nonce = self.nonce;
        if (32..=128).contains(&nonce.len()) && nonce.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Ok(nonce);
        }
        let message = "a nonce has 32 to 128 visible ASCII characters";
        Err(Kind::InvalidRequest.refuse("invalid_nonce", message))
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct HubProof {
    pub(crate) evidence: Evidence,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct AgentProof {
    pub(crate) agent: Did,
    /// An [`AgentKey`], signed by `agent`.
    pub(crate) statement: String,
    pub(crate) evidence: Evidence,
}

/// Makes the attested key this agent's, and not that of another machine with the same image.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct AgentKey {
    pub(crate) nonce: String,
    pub(crate) key: Did,
}

/// Something that a hub says to a remote agent, with the root's word for the key that signed it.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Signed {
    keys: String,
    token: String,
}

#[derive(Debug, Serialize, Deserialize)]
struct Claims<T> {
    iss: Did,
    exp: i64,
    #[serde(flatten)]
    said: T,
}

/// What a hub that the agent serves has said.
#[derive(Debug)]
pub(crate) struct Heard<T> {
    pub(crate) hub: Did,
    pub(crate) expires: i64,
    pub(crate) said: T,
}

impl Signed {
    pub(crate) fn new(keys: &Keys, typ: &str, said: impl Serialize) -> Result<Self> {
        let exp = (Utc::now() + SIGNED_LIFETIME).timestamp();
        let claims = Claims { iss: keys.did.clone(), exp, said };
        let token = jws::sign(&keys.current(Purpose::Requests), typ, &claims);
        Ok(Self { token: token.map_err(Refusal::internal)?, keys: keys.statement() })
    }

    pub(crate) fn read<T: DeserializeOwned>(
        bytes: &[u8],
        typ: &str,
        hub: &Did,
        now: DateTime<Utc>,
    ) -> Result<Heard<T>> {
        let foreign = |cause: &dyn std::fmt::Display| {
            let message = format!("only the hub that `--for-hub` names is served: {cause}");
            Kind::Forbidden.refuse("wrong_hub", message)
        };
        let Self { keys, token } = json::parse(bytes).map_err(|error| foreign(&error))?;
        let keys = VouchedKeys::verify(&keys, hub).map_err(|error| foreign(&error))?;
        let Claims { iss, exp, said } = jws::verify(&token, typ, keys.keys(Purpose::Requests))
            .and_then(|payload| json::parse(&payload))
            .map_err(|error| foreign(&error))?;
        if iss != *hub {
            return Err(foreign(&"the token has another issuer"));
        }
        if exp <= now.timestamp() {
            let message = format!("the request has expired: it is {now} here; check both clocks");
            return Err(Kind::Forbidden.refuse("request_expired", message));
        }
        Ok(Heard { hub: iss, expires: exp, said })
    }
}

/// How a binding names the key in a TLS certificate.
pub(crate) fn tls_key(certificate: &CertificateDer<'_>) -> Result<String, rustls::Error> {
    let info = ParsedCertificate::try_from(certificate)?.subject_public_key_info();
    Ok(format!("sha256:{}", Hash::of(&[info.as_ref()])))
}

//! A partner's attestation to a hub, and how long the hub's word for it lasts.

use std::time::Duration;

use chrono::{DateTime, Utc};
use lazaret_attester::{Binding, Role};
use lazaret_identity::SigningKey;
use serde_json::json;

use super::{Attester, Session, reply};
use crate::admission::wire::{AttestationResult, Challenge, Submission};
use crate::refusal::{Refusal, Result};

const SOONEST_RENEWAL: Duration = Duration::from_millis(500);

/// A key made for one attestation, and the hub's word for it.
pub(crate) struct Proof {
    pub(super) key: SigningKey,
    pub(crate) result: AttestationResult,
    made: DateTime<Utc>,
}

impl Proof {
    /// Whether it has at least half its life left.
    pub(super) fn is_fresh(&self) -> bool {
        Utc::now() - self.made < self.result.expires - Utc::now()
    }

    /// How long until half its life is gone. `None` if that life is too short to be worth halving.
    pub(crate) fn renew_in(&self) -> Option<Duration> {
        let half = ((self.result.expires - self.made) / 2).to_std().ok()?;
        let spent = (Utc::now() - self.made).to_std().unwrap_or_default();
        (half >= SOONEST_RENEWAL).then(|| half.saturating_sub(spent))
    }
}

impl Session {
    /// Proves to the hub what this machine runs. `None` if the hub asks for no such thing.
    pub(crate) async fn attest(&self, agent: &str, attester: &Attester) -> Result<Option<Proof>> {
        let path = format!("/agents/{agent}/attestation");
        let Challenge { nonce, .. } =
            match self.ask(&format!("{path}/challenge"), Vec::new(), None).await {
                Err(refusal) if refusal.code == "attestation_not_required" => return Ok(None),
                response => reply::json(response?).await?,
            };
        let key = SigningKey::generate().map_err(Refusal::internal)?;
        let binding = Binding {
            role: Role::Caller,
            hub: self.document.did.as_str(),
            nonce: &nonce,
            subject: self.identity.as_ref().map_or("", |identity| identity.key.did().as_str()),
            key: key.did().as_str(),
            gpu_evidence: None,
        };
        let evidence = attester.evidence(&binding)?;
        let body = json!(Submission { nonce, key: key.did().clone(), evidence }).to_string();
        let response = self.ask(&format!("{path}/evidence"), body.into(), Some(&key)).await?;
        Ok(Some(Proof { key, result: reply::json(response).await?, made: Utc::now() }))
    }
}

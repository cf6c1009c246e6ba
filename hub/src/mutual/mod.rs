//! Attestation in the other directions: a hub to its partners, and a remote agent to its hub. This
//! is what both ends share; `docs/attestation-extension.md` is the specification.

mod prover;
mod renewed;
pub(crate) mod sealed;
pub(crate) mod wire;

use chrono::Utc;
use lazaret_attestation::{Appraisal, Binding, Evidence, Policy, Rejection, Role};

pub(crate) use prover::{HubProver, Prover};
pub(crate) use renewed::{Proof, Renewed};

use crate::refusal::{Refusal, Result};

/// What a piece of evidence is made for, in a form that can move to another thread.
#[derive(Debug, Clone)]
pub(crate) struct Bound {
    pub(crate) role: Role,
    pub(crate) hub: String,
    pub(crate) nonce: String,
    pub(crate) subject: String,
    pub(crate) key: String,
}

impl Bound {
    /// For evidence that is only looked at. It names no hub, so none accepts it.
    pub(crate) fn sample() -> Self {
        let (hub, nonce, subject, key) = Default::default();
        Self { role: Role::Caller, hub, nonce, subject, key }
    }

    pub(crate) fn binding<'a>(&'a self, gpu_evidence: Option<&'a [u8]>) -> Binding<'a> {
        let Self { role, hub, nonce, subject, key } = self;
        Binding { role: *role, hub, nonce, subject, key, gpu_evidence }
    }
}

pub(crate) fn new_nonce() -> Result<String> {
    lazaret_identity::random::<32>().map(hex::encode).map_err(Refusal::internal)
}

/// Appraises with only the collateral that came along, for a partner, which has no hub of its own.
pub(crate) async fn appraise(
    evidence: Evidence,
    bound: Bound,
    policy: Policy,
) -> Result<Result<Appraisal, Rejection>> {
    let work = move || {
        let binding = bound.binding(evidence.gpus());
        lazaret_attestation::appraise(&evidence, &binding, &[&policy], Utc::now())
    };
    tokio::task::spawn_blocking(work).await.map_err(Refusal::internal)
}

//! The route by which a hub in a TEE proves itself to anyone's nonce.

use axum::extract::{Request, State};
use axum::response::IntoResponse;
use lazaret_identity::json;

use super::Front;
use super::access::private;
use super::incoming::{Audience, Incoming};
use crate::mutual::wire::{Challenge, HubProof};
use crate::refusal::{Kind, Result};

pub(super) async fn prove(
    State(front): State<Front>,
    request: Request,
) -> Result<impl IntoResponse> {
    let prover = front.site.prover.as_ref().ok_or_else(|| {
        Kind::NotFound.refuse("hub_not_attested", "this hub does not run in a TEE (`tee`)")
    })?;
    let request = Incoming::read(&front, Audience::Partners, request).await?;
    let challenge: Challenge = json::parse(&request.body).map_err(|error| {
        Kind::InvalidRequest.refuse("invalid_nonce", format!("not a challenge: {error}"))
    })?;
    let evidence = prover.evidence(&front.hub.keys.did, challenge.checked()?).await?;
    let evidence = front.hub.appraiser.furnish(evidence).await;
    Ok(private(HubProof { evidence }))
}

//! Agents' manifests.

use axum::Json;
use axum::extract::{Path, Request, State};
use axum::response::IntoResponse;
use futures_util::future::join_all;
use lazaret_agent_cards::acp::manifest;
use serde_json::json;

use super::Answer;
use crate::protocols::incoming::{Audience, Incoming};
use crate::protocols::{Front, plain};
use crate::refusal::Refusal;

/// The agents that the caller may use. The SDK asks for no second page, so the first has them all.
pub(super) async fn list(State(front): State<Front>, request: Request) -> Answer {
    let request = Incoming::read(&front, Audience::Partners, request).await?;
    let usable = front.hub.admission.usable(&front.site, request.signed()).await?;
    let number = |wanted: &str, usual: usize| {
        let given = request.query().find(|(name, _)| name == wanted);
        (given.map_or(Ok(usual), |(_, value)| value.parse()))
            .map_err(|_| Refusal::invalid_params(format!("`{wanted}` must be a whole number")))
    };
    let page = usable.into_iter().skip(number("offset", 0)?).take(number("limit", usize::MAX)?);
    let front = &front;
    let manifests = page.map(|agent| async move {
        manifest(&plain::public_card(front, &agent, agent.profile_if_quick().await.as_deref()))
    });
    Ok(Json(json!({ "agents": join_all(manifests).await })).into_response())
}

/// For anyone, as the agent's card is.
pub(super) async fn one(State(front): State<Front>, Path(name): Path<String>) -> Answer {
    let agent = front.site.agent(&name)?;
    let card = plain::public_card(&front, agent, agent.profile().await?.as_deref());
    Ok(Json(manifest(&card)).into_response())
}

//! Serves signed Agent Cards.

use std::time::SystemTime;

use a2a::AgentCard;
use axum::extract::{Extension, Path, State};
use axum::response::{IntoResponse, Response};
use http::{HeaderMap, StatusCode, header};
use lazaret_agent_cards::Readers;
use lazaret_identity::SigningKey;
use lazaret_identity::vouch::Purpose;
use lazaret_provenance::Hash;
use serde_json::Value;

use super::Route;
use crate::admission::Admitted;
use crate::agents::{FromSandbox, card};
use crate::protocols::Front;
use crate::refusal::{Kind, Refusal, Result};

pub(crate) async fn card(
    State(Front { hub, site }): State<Front>,
    Path(route): Path<Route>,
    sandbox: Option<Extension<FromSandbox>>,
    headers: HeaderMap,
) -> Result<Response> {
    let (card, modified) = match route.agent {
        None => (card::for_hub(&site, &hub.keys.did), site.loaded),
        Some(name) => {
            let agent = site.agent(&name)?;
            let profile = agent.profile().await?;
            let own = profile.as_ref().map(|profile| &profile.card);
            let card = match sandbox {
                Some(_) => card::for_calls(&site, &hub.keys.did, agent, own),
                None => card::for_agent(&site, &hub.keys.did, agent, own, None),
            };
            (card, profile.map_or(site.loaded, |profile| profile.fetched.max(site.loaded)))
        }
    };
    serve_card(&card, &hub.keys.current(Purpose::Cards), &site.url, modified, &headers)
}

/// Signs a card for the version that the request speaks, and honours its cache.
pub(crate) fn serve_card(
    card: &AgentCard,
    key: &SigningKey,
    origin: &str,
    modified: SystemTime,
    request: &HeaderMap,
) -> Result<Response> {
    let current =
        request.get("a2a-version").is_some_and(|version| version.as_bytes().starts_with(b"1."));
    let body =
        signed_card(card, if current { Readers::Current } else { Readers::All }, key, origin)?
            .to_string();
    // Ed25519 is deterministic, so the same card always has the same tag.
    let etag = format!("\"{}\"", Hash::of(&[body.as_bytes()]));
    let held = request.get(header::IF_NONE_MATCH).and_then(|tags| tags.to_str().ok());
    let unchanged = held.is_some_and(|tags| tags.contains(&etag) || tags == "*");
    let caching = [
        (header::ETAG, etag),
        (header::LAST_MODIFIED, httpdate::fmt_http_date(modified)),
        (header::CACHE_CONTROL, "max-age=300".into()),
        (header::VARY, "A2A-Version".into()),
    ];
    Ok(match unchanged {
        true => (StatusCode::NOT_MODIFIED, caching).into_response(),
        false => (caching, [(header::CONTENT_TYPE, "application/json")], body).into_response(),
    })
}

pub(crate) fn signed_card(
    card: &AgentCard,
    readers: Readers,
    key: &SigningKey,
    origin: &str,
) -> Result<Value> {
    let document =
        lazaret_agent_cards::sign(card, readers, key, &format!("{origin}/.well-known/jwks.json"));
    document.map(Value::Object).map_err(Refusal::internal)
}

/// A card that is the answer to a call, under the hub's current key.
pub(super) fn signed_answer(
    Front { hub, site }: &Front,
    card: &AgentCard,
    readers: Readers,
) -> Result<Value> {
    signed_card(card, readers, &hub.keys.current(Purpose::Cards), &site.url)
}

/// The agent's fuller card, if it has one, with this caller's own terms.
pub(super) async fn extended(
    Front { hub, site }: &Front,
    admitted: &Admitted,
) -> Result<AgentCard> {
    let anonymous = || {
        Kind::Unauthenticated
            .refuse("credential_required", "an extended card is for callers with a credential")
    };
    let (terms, profile) =
        (admitted.terms().ok_or_else(anonymous)?, admitted.agent().profile().await?);
    let own = profile.as_ref().map(|profile| profile.extended.as_ref().unwrap_or(&profile.card));
    Ok(card::for_agent(site, &hub.keys.did, admitted.agent(), own, Some(terms)))
}

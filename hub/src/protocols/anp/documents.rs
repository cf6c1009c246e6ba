//! Serves what ANP's clients read before they call.

use axum::Json;
use axum::extract::{Path, Request, State};
use axum::response::{IntoResponse, Response};
use chrono::Utc;
use http::{Uri, header};
use lazaret_agent_cards::anp::{self, Addresses, DISCOVERY_PATH};
use lazaret_identity::data_integrity;
use lazaret_identity::vouch::Purpose;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::refusals::Attempt;
use crate::agents::Site;
use crate::dids::Subject;
use crate::protocols::incoming::{Audience, Incoming};
use crate::protocols::{Front, plain};
use crate::refusal::{Kind, Refusal, Result};

const PAGE: usize = 50;

/// A path with no `agent` is the hub's own.
#[derive(Deserialize)]
pub(super) struct Owner {
    agent: Option<String>,
}

fn addresses(site: &Site, agent: &str) -> Addresses {
    let at = |path| format!("{}{path}", site.agent_url(agent));
    Addresses {
        description: at("ad.json"),
        interface: at("openrpc.json"),
        endpoint: at("anp"),
        card: at(".well-known/agent-card.json"),
    }
}

fn public(document: impl Serialize) -> Response {
    ([(header::CACHE_CONTROL, "max-age=300")], Json(document)).into_response()
}

pub(super) async fn did(
    State(Front { hub, site }): State<Front>,
    Path(Owner { agent }): Path<Owner>,
    uri: Uri,
) -> Result<Response> {
    let subject = match agent {
        Some(name) => Subject::agent(&site.config, &hub.keys, &site.agent(&name)?.name),
        None => Subject::hub(&site.config, &hub.keys),
    };
    let subject = subject.ok_or_else(|| {
        let message = "a web DID needs a `public_url` that is https:// and has a host name";
        Kind::NotFound.refuse("no_web_did", message)
    })?;
    let unknown =
        || Kind::NotFound.refuse("unknown_did", "no DID of this hub has its document here");
    subject.document_at(&format!("{}{}", site.url, uri.path()))?.map(public).ok_or_else(unknown)
}

pub(super) async fn description(
    State(front): State<Front>,
    Path(name): Path<String>,
) -> Result<Response> {
    let (Front { hub, site }, agent) = (&front, front.site.agent(&name)?);
    let card = plain::public_card(&front, agent, agent.profile().await?.as_deref());
    let key = match Subject::agent(&site.config, &hub.keys, &name) {
        Some(subject) => subject.description_key()?.into(),
        None => hub.keys.current(Purpose::Cards),
    };
    let did = Some(key.did()).filter(|did| did.document_url().is_some());
    let description = anp::describe(&card, &addresses(site, &name), did);
    data_integrity::sign(description, &key, Utc::now()).map(public).map_err(Refusal::internal)
}

pub(super) async fn interface(
    State(front): State<Front>,
    Path(name): Path<String>,
) -> Result<Response> {
    let agent = front.site.agent(&name)?;
    let card = plain::public_card(&front, agent, agent.profile().await?.as_deref());
    Ok(public(anp::openrpc(&card, &addresses(&front.site, &name).endpoint)))
}

/// The agents that the caller may use, which for a stranger are the public ones.
pub(super) async fn collection(State(front): State<Front>, request: Request) -> Response {
    let attempt = Attempt::of(&front.site, request.headers());
    match page(&front, request).await {
        Ok(page) => ([(header::CACHE_CONTROL, "no-store")], Json(page)).into_response(),
        Err(refusal) => attempt.refused(&refusal, refusal.clone().into_response()),
    }
}

async fn page(front: &Front, request: Request) -> Result<Value> {
    let request = Incoming::read(front, Audience::Partners, request).await?;
    let mut agents = front.hub.admission.usable(&front.site, request.signed()).await?;
    // A name marks the place, so that an agent which comes or goes between pages hides no other.
    let after = request.query().find(|(name, _)| name == "after").map(|(_, name)| name);
    agents.retain(|agent| after.as_deref().is_none_or(|after| agent.name.as_str() > after));
    agents.sort_by(|a, b| a.name.cmp(&b.name));

    let items = agents.iter().take(PAGE).map(|agent| {
        let url = addresses(&front.site, &agent.name).description;
        json!({ "@type": "ad:AgentDescription", "name": agent.name, "@id": url })
    });
    let mut page = json!({
        "@context": {
            "@vocab": "https://schema.org/",
            "did": "https://w3id.org/did#",
            "ad": "https://agent-network-protocol.com/ad#",
        },
        "@type": "CollectionPage",
        "url": request.target.to_string(),
        "items": items.collect::<Value>(),
    });
    if let (Some(page), Some([last, _, ..])) = (page.as_object_mut(), agents.get(PAGE - 1..)) {
        let next = format!("{}/{DISCOVERY_PATH}?after={}", front.site.url, last.name);
        page.insert("next".into(), next.into());
    }
    Ok(page)
}

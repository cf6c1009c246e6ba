//! Points what the hub says about itself at the proxy: cards, extended cards and the directory.

use std::time::SystemTime;

use a2a::AgentCard;
use a2a_pb::{pbconv, proto};
use axum::Json;
use axum::response::{IntoResponse, Response};
use http::HeaderMap;
use http::request::Parts;
use lazaret_agent_cards::Readers;
use prost::Message;
use serde_json::{Value, json};

use super::Proxy;
use crate::partner::reply;
use crate::protocols::{grpc_card, is_grpc, serve_card, signed_card, unframe};
use crate::refusal::Result;

const METHODS: [&str; 2] = ["GetExtendedAgentCard", "agent/getAuthenticatedExtendedCard"];

pub(super) fn asks_for_extended_card(request: &Parts, body: &[u8]) -> bool {
    #[derive(serde::Deserialize)]
    struct Call {
        method: String,
    }
    let last = request.uri.path().rsplit('/').next().unwrap_or_default();
    let called =
        || serde_json::from_slice::<Call>(body).map(|call| call.method).unwrap_or_default();
    last == "extendedAgentCard" || METHODS.contains(&last) || METHODS.contains(&called().as_str())
}

impl Proxy {
    /// The hub's card, once it has verified.
    pub(super) async fn card(&self, agent: Option<&str>, request: &HeaderMap) -> Result<Response> {
        let card = self.point_here(self.session.card(agent).await?, agent);
        serve_card(&card, &self.card_key, self.origin(), SystemTime::now(), request)
    }

    /// The hub's successful answer to a request for an extended card, in whichever binding.
    pub(super) async fn extended_card(&self, response: reqwest::Response) -> Result<Response> {
        let keys = self.session.card_keys().await?;
        let sign = |signed: &[u8], readers| {
            let card =
                lazaret_agent_cards::verify(signed, &keys).map_err(crate::partner::untrusted)?;
            let agent = card.name.clone();
            signed_card(
                &self.point_here(card, Some(&agent)),
                readers,
                &self.card_key,
                self.origin(),
            )
        };
        if is_grpc(response.headers()) {
            let card = proto::AgentCard::decode(unframe(&reply::bytes(response).await?)?)
                .map_err(reply::unreadable)?;
            return grpc_card(sign(
                json!(pbconv::from_proto_agent_card(&card)).to_string().as_bytes(),
                Readers::Current,
            )?);
        }
        let mut answer: Value = reply::json(response).await?;
        let place = if answer.get("jsonrpc").is_some() { "/result" } else { "" };
        if let Some(card) = answer.pointer_mut(place) {
            let readers = if card.get("url").is_some() { Readers::All } else { Readers::Current };
            *card = sign(card.to_string().as_bytes(), readers)?;
        }
        Ok(Json(answer).into_response())
    }

    /// Gives a card the proxy's address, and no need for a token.
    fn point_here(&self, mut card: AgentCard, agent: Option<&str>) -> AgentCard {
        let below = agent.filter(|_| self.agent.is_none()).map(|agent| format!("/agents/{agent}"));
        let url = format!("{}{}", self.origin(), below.unwrap_or_default());
        let (host, port) = (self.url.host_str(), self.url.port_or_known_default());
        for interface in &mut card.supported_interfaces {
            interface.url = match interface.protocol_binding.as_str() {
                "GRPC" => format!("{}:{}", host.unwrap_or_default(), port.unwrap_or_default()),
                "JSONRPC" => format!("{url}/"),
                _ => url.clone(),
            };
            interface.tenant.take_if(|_| self.agent.is_some());
        }
        AgentCard { security_schemes: None, security_requirements: None, ..card }
    }

    pub(super) fn directory(&self, mut listing: Value) -> Response {
        let agents = listing.get_mut("agents").and_then(Value::as_array_mut).into_iter().flatten();
        for agent in agents.filter_map(Value::as_object_mut) {
            let name = agent.get("name").and_then(Value::as_str).unwrap_or_default();
            agent.insert("url".into(), json!(format!("{}/agents/{name}/", self.origin())));
        }
        Json(listing).into_response()
    }
}

//! Writes and reads Agent Descriptions.

use a2a::AgentCard;
use lazaret_identity::{Did, json};
use serde_json::{Map, Value, json};

use super::{Malformed, openrpc};

/// The URLs of one agent.
#[derive(Debug, Clone)]
pub struct Addresses {
    /// Its Agent Description.
    pub description: String,
    /// Its OpenRPC document.
    pub interface: String,
    /// Where it takes JSON-RPC calls.
    pub endpoint: String,
    /// Its A2A card.
    pub card: String,
}

/// The Agent Description of the agent that has this card, not yet signed.
pub fn describe(card: &AgentCard, at: &Addresses, did: Option<&Did>) -> Map<String, Value> {
    let capabilities = card.skills.iter().map(|a2a::AgentSkill { id, name, description, tags, .. }| {
        json!({ "id": id, "name": name, "description": description, "intentTags": tags })
    });
    let security = json!({ "scheme": "didwba", "in": "header", "name": "Authorization" });
    let interfaces = json!([
        {
            "type": "StructuredInterface",
            "protocol": "openrpc",
            "description": "Sends the agent tasks, and follows them.",
            "url": at.interface,
            // Here as well, so that the proof covers the methods and where they are called.
            "content": openrpc(card, &at.endpoint),
        },
        {
            "type": "StructuredInterface",
            "protocol": "A2A",
            "description": "The same agent over A2A.",
            "url": at.card,
        },
    ]);
    let members = [
        ("protocolType", json!("ANP")),
        ("protocolVersion", json!("1.0.0")),
        ("type", json!("AgentDescription")),
        ("url", json!(at.description)),
        ("name", json!(card.name)),
        ("description", json!(card.description)),
        ("version", json!(card.version)),
        ("securityDefinitions", json!({ "didwba_sc": security })),
        ("security", json!("didwba_sc")),
        ("capabilities", capabilities.collect()),
        ("interfaces", interfaces),
    ];
    let did = did.map(|did| ("did", json!(did)));
    members.into_iter().chain(did).map(|(name, value)| (name.into(), value)).collect()
}

/// Somebody's Agent Description. Reading one checks no proof.
#[derive(Debug, Clone)]
pub struct Description(Map<String, Value>);

/// An OpenRPC interface that a description offers.
#[derive(Debug, Clone, Copy)]
pub enum Offer<'a> {
    /// It is part of the description.
    Embedded(&'a Value),
    /// It is at this URL.
    Linked(&'a str),
}

impl Description {
    /// Reads a description. Its `type` is not looked at, since the official SDK writes `Product`.
    pub fn read(bytes: &[u8]) -> Result<Self, Malformed> {
        let problem = |what: String| Malformed(format!("it is not an Agent Description: {what}"));
        let description = Self(json::parse(bytes).map_err(|error| problem(error.to_string()))?);
        if description.name().is_empty() {
            return Err(problem("it has no `name`".into()));
        }
        Ok(description)
    }

    /// The whole document, for checking its proof.
    pub fn members(&self) -> &Map<String, Value> {
        &self.0
    }

    /// One of its members, if that is text.
    pub fn text(&self, name: &str) -> Option<&str> {
        self.0.get(name)?.as_str()
    }

    /// The agent's name.
    pub fn name(&self) -> &str {
        self.text("name").unwrap_or_default()
    }

    /// The DID that it claims. The official SDK writes that as `identifier`.
    pub fn did(&self) -> Option<&str> {
        self.text("did").or(self.text("identifier").filter(|id| id.starts_with("did:")))
    }

    /// Its OpenRPC interfaces.
    pub fn offers(&self) -> impl Iterator<Item = Offer<'_>> {
        let interfaces = self.0.get("interfaces").and_then(Value::as_array).into_iter().flatten();
        interfaces.filter_map(|interface| {
            let text = |name| interface.get(name).and_then(Value::as_str);
            text("protocol").filter(|protocol| protocol.eq_ignore_ascii_case("openrpc"))?;
            let embedded = interface.get("content").or(interface.get("definition"));
            embedded.map(Offer::Embedded).or(text("url").map(Offer::Linked))
        })
    }
}

//! ACP's description of an agent.

use std::collections::BTreeSet;

use a2a::AgentCard;
use serde_json::{Value, json};

/// The manifest of the agent that has this card.
pub fn manifest(card: &AgentCard) -> Value {
    let tags: BTreeSet<_> = card.skills.iter().flat_map(|skill| &skill.tags).collect();
    let capabilities: Vec<_> = (card.skills.iter())
        .map(|skill| json!({ "name": skill.name, "description": skill.description }))
        .collect();
    json!({
        "name": card.name,
        "description": card.description,
        "input_content_types": card.default_input_modes,
        "output_content_types": card.default_output_modes,
        "metadata": { "capabilities": capabilities, "tags": tags },
    })
}

//! What an action does to the world.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A side-effect class. Later ones are graver.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "lowercase")]
#[schemars(transform = with_alias)]
pub enum Effect {
    /// It changes nothing.
    Read,
    /// A write that can be undone.
    Reversible,
    /// A write that cannot, or that nobody has classified.
    Irreversible,
    /// A message to someone outside.
    Send,
    /// It moves money, or something in the physical world.
    #[serde(alias = "physical")]
    Financial,
}

fn with_alias(schema: &mut schemars::Schema) {
    if let Some(serde_json::Value::Array(names)) = schema.get_mut("oneOf") {
        names.push(serde_json::json!({ "const": "physical", "description": "As `financial`." }));
    }
}

impl Effect {
    /// The name that configurations, policies and the log use.
    pub fn name(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Reversible => "reversible",
            Self::Irreversible => "irreversible",
            Self::Send => "send",
            Self::Financial => "financial",
        }
    }
}

impl fmt::Display for Effect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

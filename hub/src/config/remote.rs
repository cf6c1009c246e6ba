//! What the configuration says about an agent that lives elsewhere.

use http::HeaderName;
use lazaret_identity::{Did, Jwk};
use schemars::JsonSchema;
use serde::Deserialize;

/// Who must have signed the agent's card or Agent Description.
#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "toml::Value")]
pub(crate) enum Signer {
    Did(Did),
    Key(Jwk),
}

/// A stored secret that the hub sends to the agent.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct RemoteCredential {
    pub(crate) secret: String,
    #[serde(default)]
    pub(crate) header: Header,
    prefix: Option<String>,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(inline, !try_from, with = "String")]
pub(crate) struct Header(pub(crate) HeaderName);

impl RemoteCredential {
    /// What goes before the secret.
    pub(crate) fn prefix(&self) -> &str {
        let usual = if self.header.0 == http::header::AUTHORIZATION { "Bearer " } else { "" };
        self.prefix.as_deref().unwrap_or(usual)
    }
}

impl TryFrom<toml::Value> for Signer {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        let signer = match value.is_str() {
            true => value.try_into().map(Self::Did),
            false => value.try_into().map(Self::Key),
        };
        signer.map_err(|error| error.message().to_owned())
    }
}

impl Default for Header {
    fn default() -> Self {
        Self(http::header::AUTHORIZATION)
    }
}

impl TryFrom<String> for Header {
    type Error = http::header::InvalidHeaderName;

    fn try_from(name: String) -> Result<Self, Self::Error> {
        name.parse().map(Self)
    }
}

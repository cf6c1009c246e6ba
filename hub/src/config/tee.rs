//! What the configuration says about the hub's own TEE.

use std::path::PathBuf;

use clap::ValueEnum;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, de};

use crate::partner::Platform;

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Tee {
    #[serde(deserialize_with = "platform")]
    #[schemars(with = "String")]
    pub(crate) platform: Platform,
    /// Files to send beside whatever the platform itself offers.
    #[serde(default)]
    pub(crate) collateral: Vec<PathBuf>,
}

/// The names that `--attest` takes.
fn platform<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Platform, D::Error> {
    let name = String::deserialize(deserializer)?;
    Platform::from_str(&name, false).map_err(|_| {
        let known = Platform::value_variants().iter().filter_map(Platform::to_possible_value);
        let known: Vec<_> = known.map(|value| format!("`{}`", value.get_name())).collect();
        de::Error::custom(format!("unknown variant `{name}`, expected {}", known.join(", ")))
    })
}

//! `collateral`: the vendors' certificates, revocations and ratings that the hub holds.

use std::path::PathBuf;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use clap::Subcommand;
use http::Method;
use serde_json::{Value, json};

use super::ConfigFile;
use super::output::{self, Output, time};
use crate::appraiser::{Listed, Transferred};
use crate::refusal::{Refusal, Result};

#[derive(Debug, Subcommand)]
pub(super) enum Collateral {
    /// List what the hub holds, and when each item expires
    List(ConfigFile),
    /// Refresh what the hub holds, and fetch what this evidence needs
    Fetch {
        /// Reports, quotes or the output of `attest collect`
        evidence: Vec<PathBuf>,
        #[command(flatten)]
        hub: ConfigFile,
    },
    /// Print all that the hub holds, for one that has no network
    Export(ConfigFile),
    /// Check and keep collateral, unless the hub has a newer edition
    Import {
        /// Exports, or the vendors' own certificates, CRLs and collateral
        #[arg(required = true)]
        files: Vec<PathBuf>,
        #[command(flatten)]
        hub: ConfigFile,
    },
    /// Drop an item, after which an older edition of it counts again
    Forget {
        /// As `collateral list` shows it
        key: String,
        #[command(flatten)]
        hub: ConfigFile,
    },
}

/// Each file's name, and its content in base64.
fn packed(paths: &[PathBuf]) -> Result<String> {
    let pack = |path: &PathBuf| {
        let content = crate::text::read_bytes(path).map_err(|error| Refusal::file(path, error))?;
        Ok(json!([path.to_string_lossy(), STANDARD.encode(content)]))
    };
    paths.iter().map(pack).collect::<Result<Value>>().map(|files| files.to_string())
}

impl Collateral {
    pub(super) async fn run(self, output: Output) -> Result<()> {
        let all: Vec<Listed> = match self {
            Self::List(hub) => hub.ask(Method::GET, &["collateral"], "").await?,
            Self::Fetch { evidence, hub } => {
                hub.ask(Method::POST, &["collateral", "fetch"], packed(&evidence)?).await?
            }
            Self::Export(hub) => {
                return output::json(
                    &hub.ask::<Value>(Method::GET, &["collateral", "export"], "").await?,
                );
            }
            Self::Import { files, hub } => {
                let done: Transferred =
                    hub.ask(Method::POST, &["collateral"], packed(&files)?).await?;
                let (stored, kept) = (done.stored.len(), done.kept.len());
                return output.result(
                    &done,
                    format!("stored {stored}; the hub had the same or a newer edition of {kept}"),
                );
            }
            Self::Forget { key, hub } => {
                let answer: Value = hub
                    .ask(Method::POST, &["collateral", "forget"], json!(key).to_string())
                    .await?;
                return output.result(&answer, format!("forgot {key}"));
            }
        };
        let row = |one: &Listed| {
            [
                one.status.clone(),
                time(one.issued),
                time(one.expires),
                one.source.name().into(),
                one.key.clone(),
            ]
        };
        let header = ["STATUS", "ISSUED", "EXPIRES", "FROM", "KEY"];
        output.rows(&all, output::listing(header, all.iter().map(row)))
    }
}

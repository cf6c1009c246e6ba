//! `log`: the operator exports, and anyone with the key verifies.

use std::io::BufReader;
use std::path::{Path, PathBuf};

use clap::Subcommand;
use http::Method;
use lazaret_provenance::{VerifierKey, bundle};
use serde_json::{Value, json};

use super::ConfigFile;
use super::output::{self, Output, note};
use crate::operator::Client;
use crate::partner::reply;
use crate::refusal::{Kind, Refusal, Result};
use crate::text;

#[derive(Debug, Subcommand)]
pub(super) enum Log {
    /// Print the whole log with a signed checkpoint, as JSON Lines
    Export(ConfigFile),
    /// Print the public keys that verify the log, one on each line, the newest first
    Key(ConfigFile),
    /// Check an exported log, offline
    Verify {
        /// The output of `lazaret log export`
        bundle: PathBuf,
        /// The output of `lazaret log key`, or a file that holds it
        #[arg(long)]
        key: String,
    },
}

impl Log {
    pub(super) async fn run(self, output: Output) -> Result<()> {
        match self {
            Self::Export(hub) => Client::with(&hub.config, export).await,
            Self::Key(hub) => {
                let answer: Value = hub.ask(Method::GET, &["log", "key"], "").await?;
                let keys = answer.get("keys").and_then(Value::as_array).into_iter().flatten();
                output
                    .result(&answer, keys.filter_map(Value::as_str).collect::<Vec<_>>().join("\n"))
            }
            Self::Verify { bundle, key } => verify(&bundle, key, output),
        }
    }
}

async fn export(hub: &Client) -> Result<()> {
    let mut response = hub.send(Method::GET, &["log", "bundle"], Vec::new()).await?;
    while let Some(chunk) = response.chunk().await.map_err(reply::unreachable)? {
        output::content(&chunk)?;
    }
    Ok(())
}

fn verify(path: &Path, key: String, output: Output) -> Result<()> {
    let key = if Path::new(&key).is_file() { text::read(Path::new(&key))? } else { key };
    let keys: Vec<VerifierKey> = (key
        .trim()
        .split('\n')
        .filter(|line| !line.trim().is_empty() || key.trim().is_empty())
        .map(str::parse))
    .collect::<Result<_, _>>()
    .map_err(|error: lazaret_provenance::Error| Kind::Usage.refuse(error.code(), error))?;
    let file = std::fs::File::open(path).map_err(|error| Refusal::file(path, error))?;
    match bundle::verify(BufReader::new(file), &keys) {
        Ok(checkpoint) => {
            let value = json!({ "verdict": "accept", "checkpoint": checkpoint, "unchecked": ["truncation"] });
            output.result(
                &value,
                format!("verified {} entries; root {}", checkpoint.size, checkpoint.root),
            )?;
            note("not checked: whether the log has newer entries, or once had different ones");
            Ok(())
        }
        Err(error) => {
            if output.json {
                output::json(&json!({ "verdict": "reject", "reasons": [error.code()] }))?;
            }
            Err(Kind::Failed.refuse(error.code(), error))
        }
    }
}

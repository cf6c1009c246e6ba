//! `log`: the operator exports and asks, and anyone with the hub's DID or key verifies.

mod export;
mod measure;
mod ocsf;
mod period;
mod prov;
mod query;
mod sheet;
mod verify;

use std::path::Path;

use clap::Subcommand;
use http::Method;
use indicatif::{ProgressBar, ProgressStyle};
use lazaret_provenance::{Checkpoint, Update};
use serde_json::Value;

pub(super) use measure::Measure;
pub(super) use query::line;
pub(super) use verify::{check_bundle, rejected};

use super::ConfigFile;
use super::output::{self, Output, note};
use crate::refusal::{Refusal, Result};
use crate::text;

#[derive(Debug, Subcommand)]
pub(super) enum Log {
    /// Print the log or one period of it: as a bundle that can be verified, as OCSF or as W3C PROV
    Export(export::Export),
    /// Find entries, or the tasks that they belong to
    Query(query::Query),
    /// Print the public keys that verify the log, one on each line, the newest first
    Key {
        /// Those with which this hub cosigns other logs instead
        #[arg(long)]
        witness: bool,
        #[command(flatten)]
        hub: ConfigFile,
    },
    /// Print the log's signed size and root, to keep somewhere else
    Checkpoint(ConfigFile),
    /// Check an exported log, offline
    Verify(verify::Verify),
}

impl Log {
    pub(super) async fn run(self, output: Output) -> Result<()> {
        match self {
            Self::Export(export) => export.run().await,
            Self::Query(query) => query.run(output).await,
            Self::Key { witness, hub } => {
                let answer: Value = hub.ask(Method::GET, &["log", "key"], "").await?;
                let keys = answer.get(if witness { "witness_keys" } else { "keys" });
                let keys = keys.and_then(Value::as_array).into_iter().flatten();
                output
                    .result(&answer, keys.filter_map(Value::as_str).collect::<Vec<_>>().join("\n"))
            }
            Self::Checkpoint(hub) => {
                let answer: Value = hub.ask(Method::GET, &["log", "checkpoint"], "").await?;
                for (name, why) in
                    answer.get("not_witnessed").and_then(Value::as_object).into_iter().flatten()
                {
                    note(format!(
                        "the witness `{name}` has not cosigned: {}",
                        why.as_str().unwrap_or_default()
                    ));
                }
                let text = answer.get("checkpoint").and_then(Value::as_str).unwrap_or_default();
                if output.json { output::json(&answer) } else { output::content(text.as_bytes()) }
            }
            Self::Verify(verify) => verify.run(output),
        }
    }
}

/// A checkpoint that somebody has saved, however their editor or shell has ended its lines.
fn read_checkpoint(path: &Path) -> Result<Checkpoint> {
    let text = text::read(path)?;
    let lines: Vec<_> = text.trim().lines().map(str::trim_end).collect();
    let note = lines.join("\n") + "\n";
    let note = note.parse().map_or(note, |update: Update| update.checkpoint);
    Checkpoint::read(&note).map_err(|error| Refusal::file(path, error))
}

/// On standard error, where that is a terminal. `amounts` is how indicatif is to show them.
fn progress(verb: &'static str, total: u64, amounts: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(&format!("{{prefix}} [{{bar:32}}] {amounts} {{eta}}"));
    let style = style.unwrap_or_else(|_| ProgressStyle::default_bar()).progress_chars("=> ");
    let bar = ProgressBar::new(total).with_style(style).with_prefix(verb);
    bar.with_finish(indicatif::ProgressFinish::AndClear)
}

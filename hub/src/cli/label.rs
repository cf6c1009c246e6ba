//! `lazaret label`: what has come to hold labelled data.

use std::collections::BTreeMap;

use clap::{Subcommand, ValueEnum};
use http::Method;
use serde_json::{Value, json};

use super::ConfigFile;
use super::output::{self, Output};
use crate::refusal::Result;
use crate::store::Labels;

#[derive(Debug, Subcommand)]
pub(super) enum Label {
    /// List what has come to hold labelled data
    List {
        #[arg(value_enum, default_value = "store")]
        kind: Holders,
        #[command(flatten)]
        hub: ConfigFile,
    },
    /// Say that an outside store no longer holds labelled data
    Clear {
        /// As `label list` shows it
        store: String,
        #[command(flatten)]
        hub: ConfigFile,
    },
}

#[derive(Debug, Clone, Copy, ValueEnum, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Holders {
    Store,
    Sandbox,
    Task,
}

impl Label {
    pub(super) async fn run(self, output: Output) -> Result<()> {
        match self {
            Self::List { kind, hub } => {
                let kind = output::word(kind);
                let all: BTreeMap<String, Labels> =
                    hub.ask(Method::GET, &["labels", &kind], "").await?;
                let rows = all.iter().map(|(holder, labels)| {
                    [holder.clone(), Vec::from_iter(labels.clone()).join(", ")]
                });
                output.rows(&all, output::listing([&kind.to_uppercase(), "LABELS"], rows))
            }
            Self::Clear { store, hub } => {
                let path = ["labels", "store", "clear"];
                let answer: Value = hub.ask(Method::POST, &path, json!(store).to_string()).await?;
                output.result(&answer, format!("{store} has no label now"))
            }
        }
    }
}

//! `lazaret worker` and `lazaret replica`.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use http::Method;
use serde_json::{Value, json};

use super::ConfigFile;
use super::output::{self, Output, time};
use crate::cluster::workers::Listed;
use crate::cluster::workers::wire::JoinToken;
use crate::config::Span;
use crate::operator::NewToken;
use crate::refusal::Result;
use crate::store::{Duty, Replica as Stored};
use crate::{text, worker};

const TOKEN_VARIABLE: &str = "LAZARET_JOIN_TOKEN";

#[derive(Debug, Args)]
#[command(args_conflicts_with_subcommands = true)]
pub(super) struct Worker {
    #[command(subcommand)]
    at_a_hub: Option<AtAHub>,
    /// The worker's configuration, with a [worker] table
    #[arg(long, value_name = "FILE", default_value = "lazaret.toml")]
    config: PathBuf,
    /// For its first start, a file with a token from `worker token`. LAZARET_JOIN_TOKEN will do too
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
}

#[derive(Debug, Subcommand)]
enum AtAHub {
    /// Print a token with which a worker can join
    Token {
        /// How many workers may join with it
        #[arg(long, default_value_t = 1)]
        uses: u32,
        /// How long it lasts
        #[arg(long, default_value = "1h")]
        expires: Span,
        #[command(flatten)]
        hub: ConfigFile,
    },
    /// List the workers that have joined, with their tiers and room
    List(ConfigFile),
    /// Give a worker no new sandboxes, and move its idle ones away
    Drain(Named),
    /// Use a drained worker again
    Resume(Named),
    /// Cut a worker off for good, and end what runs there
    Revoke(Named),
}

#[derive(Debug, Args)]
struct Named {
    /// From `worker list`
    name: String,
    #[command(flatten)]
    hub: ConfigFile,
}

#[derive(Debug, Subcommand)]
pub(super) enum Replica {
    /// List the cluster's replicas and their leases
    List(ConfigFile),
}

impl Worker {
    pub(super) fn serves(&self) -> bool {
        self.at_a_hub.is_none()
    }

    pub(super) async fn run(self, output: Output) -> Result<()> {
        let (Named { name, hub }, duty) = match self.at_a_hub {
            None => {
                let token = self.token_file.as_deref().map(text::read).transpose()?;
                let token = token
                    .or_else(|| std::env::var(TOKEN_VARIABLE).ok())
                    .filter(|it| !it.trim().is_empty());
                let ready = |name: &str| {
                    output.ready(&json!({ "worker": name }), format!("{name} is at work"))
                };
                return worker::run(
                    &self.config,
                    token.as_deref().map(JoinToken::read).transpose()?,
                    ready,
                )
                .await;
            }
            Some(AtAHub::Token { uses, expires, hub }) => {
                let asked = json!(NewToken { uses, expires_in: expires.0.as_secs() }).to_string();
                let made: Value = hub.ask(Method::POST, &["join-tokens"], asked).await?;
                return output
                    .result(&made, made.get("token").and_then(Value::as_str).unwrap_or_default());
            }
            Some(AtAHub::List(hub)) => {
                let all: Vec<Listed> = hub.ask(Method::GET, &["workers"], "").await?;
                let header = ["NAME", "STATE", "TIERS", "SANDBOXES", "WAITING", "GPUS", "JOINED"];
                return output.rows(&all, output::listing(header, all.iter().map(row)));
            }
            Some(AtAHub::Drain(named)) => (named, Duty::Draining),
            Some(AtAHub::Resume(named)) => (named, Duty::Active),
            Some(AtAHub::Revoke(named)) => (named, Duty::Revoked),
        };
        let done: Value =
            hub.ask(Method::PUT, &["workers", &name, "state"], json!(duty).to_string()).await?;
        let name = done.get("worker").and_then(Value::as_str).unwrap_or_default();
        output.result(&done, format!("{name} is {}", output::word(duty)))
    }
}

fn row(Listed { name, state, joined, offer, load }: &Listed) -> [String; 7] {
    let (name, joined, none) = (name.clone(), time(*joined), || "-".to_owned());
    let Some((offer, load)) = offer.as_ref().zip(*load) else {
        let state = if *state == Duty::Revoked { "revoked" } else { "away" };
        return [name, state.into(), none(), none(), none(), none(), joined];
    };
    let tier = |tier: &lazaret_runtime::Tier| match offer
        .tee
        .filter(|_| *tier == lazaret_runtime::Tier::Confidential)
    {
        Some((platform, true)) => format!("{tier} (simulated {})", platform.as_str()),
        Some((platform, false)) => format!("{tier} ({})", platform.as_str()),
        None => tier.to_string(),
    };
    let used = |free: u32, all: u32| format!("{}/{all}", all.saturating_sub(free));
    [
        name,
        if load.is_stopping { "stopping".into() } else { output::word(state) },
        offer.tiers.iter().map(tier).collect::<Vec<_>>().join(", "),
        used(load.free, offer.sandboxes),
        load.waiting.to_string(),
        used(load.free_gpus, offer.gpus),
        joined,
    ]
}

impl Replica {
    pub(super) async fn run(self, output: Output) -> Result<()> {
        let Self::List(hub) = self;
        let all: Vec<Stored> = hub.ask(Method::GET, &["replicas"], "").await?;
        let row = |it: &Stored| {
            let address = it.address.clone().unwrap_or_else(|| "not serving".into());
            [
                it.name.clone(),
                address,
                it.tasks.to_string(),
                it.version.clone(),
                time(it.started),
                time(it.expires),
            ]
        };
        let header = ["NAME", "ADDRESS", "TASKS", "VERSION", "STARTED", "LEASE ENDS"];
        output.rows(&all, output::listing(header, all.iter().map(row)))
    }
}

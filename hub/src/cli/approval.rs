//! `lazaret approval`.

use clap::{Args, Subcommand};
use http::Method;
use serde_json::{Value, json};

use super::ConfigFile;
use super::output::{self, Output, time};
use crate::operator::{Client, Shown};
use crate::partner::reply;
use crate::refusal::Result;
use crate::store::{Approval as Stored, Summary};

#[derive(Debug, Subcommand)]
pub(super) enum Approval {
    /// List what waits for an answer
    List {
        /// The last thousand, whatever became of them
        #[arg(long)]
        all: bool,
        #[command(flatten)]
        hub: ConfigFile,
    },
    /// Show exactly what would be sent
    Show {
        /// From `approval list`
        id: String,
        #[command(flatten)]
        hub: ConfigFile,
    },
    /// Let it be sent, once
    Approve(Answer),
    /// Refuse it, or take back an approval that has not been used
    Reject(Answer),
}

#[derive(Debug, Args)]
pub(super) struct Answer {
    /// From `approval list`
    id: String,
    /// Why. It is logged, and the agent is told that of a rejection
    #[arg(long)]
    note: Option<String>,
    #[command(flatten)]
    hub: ConfigFile,
}

impl Approval {
    pub(super) async fn run(self, output: Output) -> Result<()> {
        match self {
            Self::List { all, hub } => {
                let query = [("all", if all { "true" } else { "false" })];
                let all: Vec<Stored> = ask(&hub, Method::GET, &["approvals"], &query, None).await?;
                let header = ["ID", "STATE", "AGENT", "PARTNER", "EFFECT", "EXPIRES", "FOR"];
                output.rows(&all, output::listing(header, all.iter().map(row)))
            }
            Self::Show { id, hub } => {
                let shown: Shown = ask(&hub, Method::GET, &["approvals", &id], &[], None).await?;
                output.result(&shown, describe(&shown))
            }
            Self::Approve(answer) => answer.give("approve", output).await,
            Self::Reject(answer) => answer.give("reject", output).await,
        }
    }
}

impl Answer {
    async fn give(self, verb: &str, output: Output) -> Result<()> {
        let (path, body) = (["approvals", &self.id, verb], json!({ "note": self.note }));
        let answered: Stored = ask(&self.hub, Method::POST, &path, &[], Some(body)).await?;
        output.result(
            &answered,
            format!("{}: {}", output::word(answered.state), answered.summary.what),
        )
    }
}

async fn ask<T: serde::de::DeserializeOwned>(
    hub: &ConfigFile,
    method: Method,
    path: &[&str],
    query: &[(&str, &str)],
    body: Option<Value>,
) -> Result<T> {
    let body = body.map(|body| body.to_string()).unwrap_or_default();
    Client::with_any(&hub.config, async |hub| {
        reply::json(hub.request(method, path, query, body.into()).await?).await
    })
    .await
}

fn row(Stored { id, state, expires, summary, .. }: &Stored) -> [String; 7] {
    let Summary { agent, partner, what, effect, .. } = summary;
    let [agent, partner, effect] = [agent.clone(), partner.clone(), effect.map(output::word)]
        .map(|text| text.unwrap_or("-".into()));
    [id.clone(), output::word(state), agent, partner, effect, time(*expires), what.clone()]
}

/// What an agent wrote comes last and is marked line by line, so it cannot pose as the hub's words.
fn describe(Shown { approval, held, volatile }: &Shown) -> String {
    let [id, state, agent, partner, effect, expires, what] = row(approval);
    let facts = [
        ("approval", id),
        ("state", state),
        ("for", what),
        ("because", approval.summary.reason.clone()),
        ("effect", effect),
        ("agent", agent),
        ("task", approval.task.clone().unwrap_or_default()),
        ("partner", partner),
        ("labels", approval.summary.labels.join(", ")),
        ("may differ", volatile.join(", ")),
        ("expires", expires),
        ("note", approval.note.clone().unwrap_or_default()),
    ];
    let facts = facts.into_iter().filter(|(_, value)| !value.is_empty() && value != "-");
    let facts = output::table(&facts.map(|(name, value)| [name.into(), value]).collect::<Vec<_>>());
    let Some(held) = held else { return facts };
    let text = |at: &str| held.pointer(at).and_then(Value::as_str);
    let content = match text("/method").zip(text("/url")) {
        Some((method, url)) => {
            let headers = held.get("headers").and_then(Value::as_array).into_iter().flatten();
            let part = |header: &Value, at| {
                header.get(at).and_then(Value::as_str).unwrap_or_default().to_owned()
            };
            let headers: String = headers
                .map(|header| format!("{}: {}\n", part(header, 0), part(header, 1)))
                .collect();
            let encoded = text("/body_base64").map(|body| format!("(in base64) {body}"));
            format!(
                "{method} {url}\n{headers}\n{}",
                encoded.as_deref().or(text("/body")).unwrap_or_default()
            )
        }
        None => format!("{held:#}"),
    };
    let lines: String =
        content.trim_end_matches('\n').split('\n').map(|line| format!("\n| {line}")).collect();
    format!("{facts}\n{lines}")
}

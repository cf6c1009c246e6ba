//! The operator's commands: `serve`, `reload` and `run`.

use std::path::Path;

use clap::Args;
use clap::builder::styling::AnsiColor;
use futures_util::StreamExt;
use http::Method;
use serde_json::{Value, json};

use super::output::{self, Output, note};
use super::transcript::{TaskArgs, Transcript};
use super::{ConfigFile, waiting};
use crate::agents::{Denial, Notice};
use crate::operator::{Client, RunLine};
use crate::partner::reply;
use crate::refusal::{Kind, Result};
use crate::server::{self, Doors};

pub(super) async fn serve(config: &Path, output: Output) -> Result<()> {
    server::serve(config, |hub, site, Doors { console, metrics }| {
        let agents: Vec<_> = site.agents().map(|agent| site.agent_url(&agent.name)).collect();
        let value = json!({
            "url": site.url, "listen": site.bound, "did": hub.keys.did, "agents": agents,
            "console": console, "metrics": metrics,
        });
        let mut lines: String = agents.iter().map(|url| format!("\n  {url}")).collect();
        lines.extend(metrics.map(|url| format!("\nIts metrics are at {url}")));
        lines.extend(console.map(|url| format!("\nIts console is at {url}")));
        let lines = lines + "\n`lazaret console` prints a link that signs you in to its console.";
        output.ready(&value, format!("{} is serving at {}{lines}", hub.keys.did, site.url));
    })
    .await
}

pub(super) async fn reload(hub: &ConfigFile, output: Output) -> Result<()> {
    let answer: Value = hub.ask(Method::POST, &["reload"], "").await?;
    output.result(&answer, "reloaded")
}

#[derive(Debug, Args)]
pub(super) struct Run {
    /// The agent's name in the configuration
    agent: String,
    #[command(flatten)]
    task: TaskArgs,
    #[command(flatten)]
    hub: ConfigFile,
}

impl Run {
    pub(super) async fn run(self, output: Output) -> Result<()> {
        let message = json!(self.task.message()?).to_string();
        let (mut transcript, _waiting) =
            (Transcript::new(&self.task, output), waiting::start("running"));
        Client::with(&self.hub.config, async |hub| {
            let _for_approvals = hub.welcome_others()?;
            let response =
                hub.send(Method::POST, &["agents", &self.agent, "run"], message.into()).await?;
            follow(response, &mut transcript).await
        })
        .await?;
        transcript.finish()
    }
}

/// Prints a task's events as they come.
pub(super) async fn follow(
    response: reqwest::Response,
    transcript: &mut Transcript<'_>,
) -> Result<()> {
    let mut lines = reply::events(response);
    while let Some(line) = lines.next().await {
        match line? {
            RunLine::Task(event) => transcript.add(*event.0)?,
            RunLine::Refused(code, message) => return Err(Kind::Failed.refuse(code, message)),
            RunLine::Notice(Notice::Stderr(text)) => output::aside(&text),
            RunLine::Notice(Notice::Denial(denial)) => explain(&denial),
        }
    }
    Ok(())
}

fn explain(Denial { method, url, code, message, suggestion }: &Denial) {
    let message = format!("{method} {url}: {}", message.as_deref().unwrap_or_default());
    output::coded(AnsiColor::Yellow, "denied", code, message);
    if let Some(suggestion) = suggestion {
        note(format!("  to allow it: {suggestion}"));
    }
}

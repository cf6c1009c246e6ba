//! The operator's commands: `serve`, `run` and `secret`.

use std::io::{IsTerminal, Read};
use std::path::Path;

use clap::{Args, Subcommand};
use futures_util::StreamExt;
use http::Method;
use lazaret_broker::Decision;
use serde_json::{Value, json};

use super::ConfigFile;
use super::output::{self, Output, note};
use super::transcript::{TaskArgs, Transcript};
use crate::agents::Notice;
use crate::operator::{Client, RunLine};
use crate::partner::reply;
use crate::refusal::{Kind, Refusal, Result};
use crate::secrets::LARGEST_SECRET;
use crate::{server, text};

pub(super) async fn serve(config: &Path, output: Output) -> Result<()> {
    server::serve(config, |hub, site| {
        let agents: Vec<_> = site.agents().map(|agent| site.agent_url(&agent.name)).collect();
        let value =
            json!({ "url": site.url, "listen": site.bound, "did": hub.keys.did, "agents": agents });
        let lines: String = agents.iter().map(|url| format!("\n  {url}")).collect();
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
        let mut transcript = Transcript::new(&self.task, output);
        Client::with(&self.hub.config, async |hub| {
            let response =
                hub.send(Method::POST, &["agents", &self.agent, "run"], message.into()).await?;
            let mut lines = reply::events(response);
            while let Some(line) = lines.next().await {
                match line? {
                    RunLine::Task(event) => transcript.add(*event)?,
                    RunLine::Refused(code, message) => {
                        return Err(Kind::Failed.refuse(code, message));
                    }
                    RunLine::Notice(Notice::Stderr(text)) => output::aside(&text),
                    RunLine::Notice(Notice::Denial(denial)) => explain(&denial),
                }
            }
            Ok(())
        })
        .await?;
        transcript.finish()
    }
}

fn explain(Decision { method, url, code, message, suggestion, .. }: &Decision) {
    note(format!("denied[{code}]: {method} {url}: {}", message.as_deref().unwrap_or_default()));
    if let Some(suggestion) = suggestion {
        note(format!("  to allow it: {suggestion}"));
    }
}

#[derive(Debug, Subcommand)]
pub(super) enum Secret {
    /// Store a secret, encrypted. Its value is read from standard input
    Set {
        /// The name that `secrets` in the configuration refers to
        name: String,
        #[command(flatten)]
        hub: ConfigFile,
    },
}

impl Secret {
    pub(super) async fn run(self, output: Output) -> Result<()> {
        let Self::Set { name, hub } = self;
        crate::secrets::check_name(&name)?;
        crate::config::locate(&hub.config)?;
        let value =
            read_secret().map_err(|error| Refusal::file(Path::new("standard input"), error))?;
        let answer: Value = hub.ask(Method::PUT, &["secrets", &name], value.trim()).await?;
        output.result(&answer, format!("stored the secret `{name}`"))
    }
}

fn read_secret() -> Result<zeroize::Zeroizing<String>, Box<dyn std::error::Error>> {
    if std::io::stdin().is_terminal() {
        return Ok(rpassword::prompt_password("The secret's value (not shown): ")?.into());
    }
    let mut bytes = Vec::new();
    // Four times, so that a value which is too long is still too long after decoding.
    std::io::stdin().take(4 * LARGEST_SECRET as u64).read_to_end(&mut bytes)?;
    Ok(text::decode(bytes).ok_or(Kind::Usage.refuse("invalid_secret", "it is not text"))?.into())
}

impl ConfigFile {
    /// Makes one request of this configuration's hub.
    pub(super) async fn ask<T: serde::de::DeserializeOwned>(
        &self,
        method: Method,
        path: &[&str],
        body: impl Into<Vec<u8>>,
    ) -> Result<T> {
        Client::with(&self.config, async |hub| {
            reply::json(hub.send(method, path, body.into()).await?).await
        })
        .await
    }
}

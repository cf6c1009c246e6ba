//! `sandbox`: the operator's commands for sandboxes that are running or saved.

mod copy;
mod exec;
mod tables;
mod unpack;

use clap::{Args, Subcommand};
use http::Method;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::ConfigFile;
use super::output::{Output, note};
use crate::agents::{Checkpoint, Condition, Done, Listed};
use crate::operator::Client;
use crate::refusal::Result;
use crate::store::TaskUsage;

#[derive(Debug, Subcommand)]
pub(super) enum Sandbox {
    /// List the sandboxes that are running or saved
    List(ConfigFile),
    /// Start a sandbox of an agent, with no task and no egress, and print its name
    Spawn {
        /// The agent's name in the configuration
        agent: String,
        #[command(flatten)]
        hub: ConfigFile,
    },
    /// Run a command in a sandbox, confined as its agent is, and exit with its code
    Exec(exec::Exec),
    /// Copy a file or folder into a sandbox, or out of one
    Copy(copy::Copy),
    /// Save a sandbox to disk and free its memory
    Pause(Named),
    /// Bring back a sandbox that is paused or archived
    Resume(Named),
    /// Start a copy of a sandbox, with no task and no egress, and print its name
    Fork {
        #[command(flatten)]
        sandbox: Named,
        /// Copy this checkpoint, and not the sandbox as it is now
        #[arg(long, value_name = "NUMBER")]
        checkpoint: Option<u32>,
    },
    /// Save a sandbox and let it go on
    Checkpoint(Named),
    /// List a sandbox's checkpoints
    Checkpoints(Named),
    /// List the files that have changed since a checkpoint
    Diff {
        #[command(flatten)]
        sandbox: Named,
        /// The earlier checkpoint [default: the one last saved or restored]
        #[arg(long, value_name = "NUMBER")]
        from: Option<u32>,
        /// The later checkpoint [default: the sandbox as it is now]
        #[arg(long, value_name = "NUMBER")]
        to: Option<u32>,
    },
    /// Take a sandbox back to a checkpoint
    Rollback {
        #[command(flatten)]
        sandbox: Named,
        /// [default: the one last saved or restored]
        #[arg(long, value_name = "NUMBER")]
        checkpoint: Option<u32>,
    },
    /// End a sandbox unsaved and fail its tasks. Your checkpoints of it stay
    Kill(Named),
    /// Pause a sandbox, pack it into one file that never expires, and free its other checkpoints
    Archive(Named),
    /// Kill a sandbox and remove all that is saved of it
    Delete {
        #[command(flatten)]
        sandbox: Named,
        /// Remove only this checkpoint
        #[arg(long, value_name = "NUMBER")]
        checkpoint: Option<u32>,
    },
    /// List what the latest tasks used in their sandboxes
    Usage {
        /// Only this agent's
        #[arg(long)]
        agent: Option<String>,
        /// How many tasks
        #[arg(long, value_name = "COUNT", default_value_t = 20)]
        last: u32,
        #[command(flatten)]
        hub: ConfigFile,
    },
}

#[derive(Debug, Args)]
pub(super) struct Named {
    /// The sandbox's name, or its first four characters or more
    #[arg(value_name = "SANDBOX", value_parser = name)]
    name: String,
    #[command(flatten)]
    hub: ConfigFile,
}

/// One line of a diff.
#[derive(Debug, Serialize, Deserialize)]
struct Changed {
    path: String,
    kind: String,
}

/// It goes into a URL's path, where `..` or nothing at all would name another route.
fn name(text: &str) -> Result<String, &'static str> {
    let is_name = !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric());
    is_name.then(|| text.into()).ok_or("`lazaret sandbox list` shows the names")
}

impl Named {
    async fn post<T: serde::de::DeserializeOwned>(&self, verb: &str, body: Value) -> Result<T> {
        self.hub.ask(Method::POST, &["sandboxes", &self.name, verb], body.to_string()).await
    }

    async fn act(&self, verb: &str) -> Result<Done> {
        self.post(verb, json!({})).await
    }
}

impl Sandbox {
    pub(super) async fn run(self, output: Output) -> Result<()> {
        let report = |done: Done, words: fn(&Done, u32) -> String| {
            done.note
                .iter()
                .filter(|_| !output.json)
                .for_each(|text| note(format!("note: {text}")));
            output.result(&done, words(&done, done.checkpoint.unwrap_or_default()))
        };
        let name = |done: &Done, _| done.after.name.clone();
        match self {
            Self::Exec(command) => command.run(output).await,
            Self::Copy(command) => command.run(output).await,
            Self::List(hub) => {
                let all: Vec<Listed> = hub.ask(Method::GET, &["sandboxes"], "").await?;
                output.rows(&all, tables::sandboxes(&all))
            }
            Self::Checkpoints(Named { name, hub }) => {
                let path = ["sandboxes", &name, "checkpoints"];
                let all: Vec<Checkpoint> = hub.ask(Method::GET, &path, "").await?;
                output.rows(&all, tables::checkpoints(&all))
            }
            Self::Usage { agent, last, hub } => {
                let asked = json!({ "last": last, "agent": agent });
                let ask = async |hub: &Client| hub.get(&["usage"], asked).await;
                let all: Vec<TaskUsage> = Client::with(&hub.config, ask).await?;
                output.rows(&all, tables::usage(&all))
            }
            Self::Diff { sandbox, from, to } => {
                let all: Vec<Changed> =
                    sandbox.post("diff", json!({ "from": from, "to": to })).await?;
                let rows: Vec<_> =
                    all.iter().map(|one| [one.kind.clone(), one.path.clone()]).collect();
                if rows.is_empty() && !output.json {
                    note("no file has changed");
                    return Ok(());
                }
                output.result(&all, super::output::table(&rows))
            }
            Self::Spawn { agent, hub } => {
                let body = json!({ "agent": agent }).to_string();
                report(hub.ask(Method::POST, &["sandboxes"], body).await?, name)
            }
            Self::Fork { sandbox, checkpoint } => {
                report(sandbox.post("fork", json!({ "checkpoint": checkpoint })).await?, name)
            }
            Self::Checkpoint(sandbox) => {
                report(sandbox.act("checkpoints").await?, |done, number| match done.skipped {
                    true => format!("skipped: nothing has changed since checkpoint {number}"),
                    false => format!("saved checkpoint {number}"),
                })
            }
            Self::Pause(sandbox) => report(sandbox.act("pause").await?, |_, number| {
                format!("paused at checkpoint {number}")
            }),
            Self::Resume(sandbox) => {
                report(sandbox.act("resume").await?, |done, number| match done.restored {
                    Some(_) => format!("resumed from checkpoint {number}"),
                    None => "it is running already".into(),
                })
            }
            Self::Rollback { sandbox, checkpoint } => {
                let done = sandbox.post("rollback", json!({ "checkpoint": checkpoint })).await?;
                report(done, |_, number| format!("rolled back to checkpoint {number}"))
            }
            Self::Kill(sandbox) => {
                report(sandbox.act("kill").await?, |done, _| match done.after.state {
                    Condition::Gone => "killed".into(),
                    _ => "killed; its checkpoints stay until `lazaret sandbox delete`".into(),
                })
            }
            Self::Archive(sandbox) => report(sandbox.act("archive").await?, |done, _| {
                let file = done.after.archive.clone().unwrap_or_default();
                format!(
                    "archived in {} ({})",
                    file.display(),
                    crate::cli::output::size(done.after.saved)
                )
            }),
            Self::Delete { sandbox: Named { name, hub }, checkpoint } => {
                let number = checkpoint.map(|number| number.to_string());
                let mut path = vec!["sandboxes", &name];
                path.extend(number.iter().flat_map(|number| ["checkpoints", number]));
                report(hub.ask(Method::DELETE, &path, "").await?, |done, _| match done.checkpoint {
                    Some(number) => format!("deleted checkpoint {number}"),
                    None => "deleted".into(),
                })
            }
        }
    }
}

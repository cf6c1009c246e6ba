//! `agent`: a partner submits and looks after its agents, and the operator decides on them.

mod owner;
mod review;

use std::path::PathBuf;

use clap::{Args, Subcommand};
use http::Method;
use lazaret_image::Digest;
use serde_json::json;
use url::Url;

use super::ConfigFile;
use super::access::Access;
use super::output::{self, Output};
use crate::refusal::Result;
use crate::submissions::{Listed, Rejection};

#[derive(Debug, Subcommand)]
pub(super) enum Agent {
    /// List the hub's agents, or show what one may reach
    Describe {
        /// The agent's name
        name: Option<String>,
        #[command(flatten)]
        hub: ConfigFile,
    },
    /// Print the signed Agent Card that a serving hub publishes
    Card(Named),
    /// As a partner: sign an agent, and send it to a hub for approval
    Submit(owner::Submit),
    /// List submitted agents: your own on the hub at this URL, or as its operator all of them
    List {
        /// The hub's address, such as http://127.0.0.1:7420
        #[arg(requires = "key", conflicts_with = "config")]
        hub_url: Option<Url>,
        #[command(flatten)]
        access: Access,
        #[command(flatten)]
        hub: ConfigFile,
    },
    /// As a partner: print the end of what your agent wrote to standard error in your own tasks
    Logs(owner::Own),
    /// As a partner: stop your agent and remove its code. The name stays yours
    Withdraw(owner::Own),
    /// Show what a version asks for, and what has changed since the last approval
    Show(Named),
    /// Write a version's files into a new folder, to be read
    Unpack {
        #[command(flatten)]
        version: Version,
        /// The folder to make
        dir: PathBuf,
    },
    /// Let one version run, with what it asks for or less
    ///
    /// It keeps what the last approval withheld, and its attestation and tags. Approving the running
    /// version again changes its grant.
    Approve(review::Approve),
    /// Turn down the pending version
    Reject {
        #[command(flatten)]
        version: Version,
        /// A reason for its owner
        #[arg(long, value_name = "TEXT")]
        note: Option<String>,
    },
    /// End an agent's tasks and sandboxes, until it is approved again
    Stop(Named),
    /// Stop an agent, remove its code and free its name
    Release(Named),
}

#[derive(Debug, Args)]
pub(super) struct Named {
    /// The agent's name
    name: String,
    #[command(flatten)]
    hub: ConfigFile,
}

#[derive(Debug, Args)]
pub(super) struct Version {
    #[command(flatten)]
    agent: Named,
    /// The version's whole digest, from `lazaret agent show`
    digest: Digest,
}

impl Named {
    async fn decide(&self, verb: &str, body: String) -> Result<Listed> {
        self.hub.ask(Method::POST, &["submissions", &self.name, verb], body).await
    }
}

impl Agent {
    pub(super) async fn run(self, output: Output) -> Result<()> {
        let after = match self {
            Self::Describe { name, hub } => {
                return super::standing::agents(name.as_deref(), &hub, output).await;
            }
            Self::Card(Named { name, hub }) => {
                let card: serde_json::Value =
                    hub.ask(Method::GET, &["agents", &name, "card"], "").await?;
                return output::json(&card);
            }
            Self::Submit(submit) => return submit.run(output).await,
            Self::Logs(own) => return own.logs(output).await,
            Self::Show(agent) => return review::show(&agent, output).await,
            Self::Unpack { version, dir } => return review::unpack(&version, &dir, output).await,
            Self::Approve(approve) => return approve.run(output).await,
            Self::List { hub_url: Some(url), access, .. } => {
                return list(&access.open(&url).await?.holdings().await?.agents, output);
            }
            Self::List { hub, .. } => {
                return list(&hub.ask::<Vec<_>>(Method::GET, &["submissions"], "").await?, output);
            }
            Self::Withdraw(own) => own.withdraw().await?,
            Self::Reject { version: Version { agent, digest }, note } => {
                agent.decide("reject", json!(Rejection { digest, note }).to_string()).await?
            }
            Self::Stop(agent) => agent.decide("stop", String::new()).await?,
            Self::Release(agent) => agent.decide("release", String::new()).await?,
        };
        output.result(&after, standing(&after))
    }
}

fn standing(agent: &Listed) -> String {
    format!("{}: {}", agent.name, output::word(agent.state))
}

fn list(all: &[Listed], output: Output) -> Result<()> {
    // `show` has the whole of each, beside what it stands for.
    let short = |digest: Option<Digest>| {
        digest.map_or("-".into(), |digest| digest.to_string().chars().take(19).collect())
    };
    let row = |agent: &Listed| {
        let problem = agent.problem.as_ref().map(|problem| problem.code.clone());
        let withheld = (!agent.withheld.is_empty())
            .then(|| format!("without {}", Vec::from_iter(agent.withheld.clone()).join(", ")));
        let remarks: Vec<_> =
            [problem, agent.note.clone(), withheld].into_iter().flatten().collect();
        [
            agent.name.clone(),
            output::word(agent.state),
            short(agent.approved),
            short(agent.pending),
            agent.signer.to_string(),
            remarks.join("; "),
        ]
    };
    let header = ["NAME", "STATE", "APPROVED", "PENDING", "SIGNER", "NOTE"];
    output.rows(&all, output::listing(header, all.iter().map(row)))
}

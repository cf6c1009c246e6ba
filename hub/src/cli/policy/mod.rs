//! `lazaret policy`: what the rules and policies decide, without sending anything.

mod caller;
mod cases;
mod measure;
mod question;

use std::path::PathBuf;

use clap::Subcommand;
use http::Method;
use serde_json::json;

use super::ConfigFile;
use super::output::{self, Output};
use crate::config::Config;
use crate::refusal::{Kind, Result};
use crate::state::Folder;
use crate::submissions::{Grant, Manifest};

#[derive(Debug, Subcommand)]
pub(super) enum Policy {
    /// Say why an admission or an action would be allowed, denied or held for approval
    Explain {
        #[command(flatten)]
        question: Box<question::Question>,
        #[command(flatten)]
        hub: ConfigFile,
    },
    /// Run cases with expected verdicts; this needs no hub and no state
    Test {
        /// TOML files of `[[case]]` tables
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
        #[command(flatten)]
        hub: ConfigFile,
    },
    /// Validate the configuration with its policies, profiles and manifests, and list the policies
    Check(ConfigFile),
    /// Print the Cedar schema that policies are validated against
    Schema,
    /// Time the decision of each case, for the benchmarks
    #[command(hide = true)]
    Measure(measure::Measure),
}

impl Policy {
    pub(super) async fn run(self, output: Output) -> Result<()> {
        match self {
            Self::Explain { question, hub } => explain(*question, &hub, output).await,
            Self::Test { files, hub } => cases::test(&Config::load(&hub.config)?, &files, output),
            Self::Check(hub) => check(&Config::load(&hub.config)?, output),
            Self::Schema => {
                let schema = lazaret_policy::SCHEMA;
                output.result(&json!({ "schema": schema }), schema.trim_end())
            }
            Self::Measure(measure) => measure.run(),
        }
    }
}

async fn explain(mut question: question::Question, hub: &ConfigFile, output: Output) -> Result<()> {
    let config = with_submitted(Config::load(&hub.config)?, &question.agent, hub).await?;
    question.caller.look_up(&config, hub).await?;
    let answer = question.put(&config)?.answer();
    output.result(&answer, &answer)?;
    match answer.verdict {
        lazaret_policy::Verdict::Allow => Ok(()),
        verdict => Err(Kind::Failed.refuse(answer.code, format!("the verdict is `{verdict}`"))),
    }
}

/// Adds an agent that the file lacks, as it was last approved, if the hub's state has it.
async fn with_submitted(config: Config, agent: &str, hub: &ConfigFile) -> Result<Config> {
    if config.sandboxed(agent).is_some() || !Folder::exists_beside(config.source.path()) {
        return Ok(config);
    }
    match hub.ask::<(Manifest, Grant)>(Method::GET, &["submissions", agent, "granted"], "").await {
        Ok((manifest, grant)) => grant.apply(&manifest, &config),
        Err(refusal) if refusal.code == "unknown_agent" => Ok(config),
        Err(refusal) => Err(refusal),
    }
}

fn check(config: &Config, output: Output) -> Result<()> {
    let policies: Vec<_> = config.rulebook().summaries().collect();
    let rows = policies.iter().map(|policy| {
        [policy.name.into(), policy.kind.into(), policy.actions.join(","), policy.place.into()]
    });
    let header = ["POLICY", "KIND", "ACTIONS", "PLACE"];
    let permits = policies.iter().filter(|policy| policy.kind == "permit");
    let closed: std::collections::BTreeSet<_> =
        permits.flat_map(|policy| policy.actions.iter().copied()).collect();
    let closed = Vec::from_iter(closed);
    let mut text = match policies.is_empty() {
        true => "the configuration is valid, and has no policies".into(),
        false => output::listing(header, rows),
    };
    if !closed.is_empty() {
        text += &format!("\n\ndenied without a permit: {}", closed.join(", "));
    }
    let digest = config.policy_digest();
    output.result(&json!({ "policies": policies, "need_permit": closed, "digest": digest }), text)
}

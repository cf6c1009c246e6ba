//! `task list`, `watch` and `output`: anybody's tasks, while they run and after.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use http::Method;
use serde_json::json;

use super::output::{self, Output, time};
use super::transcript::{TaskArgs, Transcript};
use super::{ConfigFile, log, operate};
use crate::operator::{Client, Timeline};
use crate::refusal::Result;
use crate::store::{Partner, TaskRow, TaskSearch};

const POLL: Duration = Duration::from_millis(500);

#[derive(Debug, Args)]
pub(super) struct List {
    /// Only this agent's
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// Only this partner's: its name or DID, or provider:NAME
    #[arg(long)]
    partner: Option<String>,
    /// Only those that have not ended
    #[arg(long)]
    live: bool,
    /// How many
    #[arg(long, value_name = "COUNT", default_value_t = 20, value_parser = clap::value_parser!(u32).range(1..=1000))]
    last: u32,
    /// Only those that started before the task with this `number`, which `--json` shows
    #[arg(long, value_name = "NUMBER")]
    before: Option<u64>,
    #[command(flatten)]
    hub: ConfigFile,
}

impl List {
    pub(super) async fn run(self, output: Output) -> Result<()> {
        let Self { agent, partner, live, last, before, hub } = self;
        let search =
            json!(TaskSearch { id: None, agent, partner, live, before, limit: Some(last) });
        let ask = async |hub: &Client| {
            Ok((hub.get(&["tasks"], search).await?, hub.get(&["partners"], json!({})).await?))
        };
        let (all, partners): (Vec<TaskRow>, Vec<Partner>) = Client::with(&hub.config, ask).await?;
        let row = |TaskRow { id, agent, partner, state, updated, .. }: &TaskRow| {
            let known = partners.iter().find(|it| Some(&it.did) == partner.as_ref());
            let partner =
                known.and_then(|it| it.name.clone()).or(partner.clone()).unwrap_or("-".into());
            [id.clone(), agent.clone(), state.clone(), time(*updated), partner]
        };
        let header = ["TASK", "AGENT", "STATE", "UPDATED", "PARTNER"];
        output.rows(&all, output::listing(header, all.iter().map(row)))
    }
}

/// With `--json`, each entry is a line of its own.
pub(super) async fn watch(task: &str, hub: &ConfigFile, output: Output) -> Result<()> {
    let mut from = 0;
    loop {
        // Anew each time, so that with no hub serving this does not keep one from starting.
        let ask = async |hub: &Client| {
            hub.get(&["tasks", task, "timeline"], json!({ "from": from })).await
        };
        let Timeline { task, page } = Client::with(&hub.config, ask).await?;
        for row in &page.rows {
            match output.json {
                true => output::content(format!("{}\n", json!(row)).as_bytes())?,
                false => output.result(row, log::line(row))?,
            }
        }
        from = page.next;
        match (page.next < page.size, task.ended) {
            (true, _) => {}
            (false, true) => return Ok(()),
            (false, false) => tokio::time::sleep(POLL).await,
        }
    }
}

pub(super) async fn print(
    task: &str,
    folder: Option<PathBuf>,
    hub: &ConfigFile,
    output: Output,
) -> Result<()> {
    let args = TaskArgs::saving_to(folder);
    let mut transcript = Transcript::new(&args, output);
    Client::with(&hub.config, async |hub| {
        let response = hub.send(Method::GET, &["tasks", task, "events"], Vec::new()).await?;
        operate::follow(response, &mut transcript).await
    })
    .await?;
    transcript.finish()
}

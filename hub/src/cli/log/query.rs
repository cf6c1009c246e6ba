//! `log query`: entries or their tasks, as a table, JSON or CSV.

use std::collections::BTreeSet;
use std::collections::hash_map::{Entry, HashMap};

use clap::Args;
use http::Method;
use serde::Serialize;
use serde_json::json;

use super::period::Period;
use super::sheet::{Format, Sheet};
use crate::cli::ConfigFile;
use crate::cli::output::Output;
use crate::log::{Page, Question, Row};
use crate::operator::Client;
use crate::partner::reply;
use crate::refusal::Result;

const COLUMNS: [&str; 10] =
    ["TIME", "KIND", "TASK", "PARTNER", "AGENT", "VERDICT", "CODE", "TO", "LABELS", "SECRETS"];
const TASK_COLUMNS: [&str; 8] =
    ["TASK", "PARTNER", "AGENT", "FIRST", "ENTRIES", "TO", "LABELS", "SECRETS"];

#[derive(Debug, Args)]
pub(super) struct Filters {
    /// A partner's name or DID, or provider:NAME
    #[arg(long)]
    partner: Option<String>,
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    #[arg(long, value_name = "ID")]
    task: Option<String>,
    /// The host, on any port, that something was sent to or was to be
    #[arg(long, value_name = "NAME")]
    host: Option<String>,
    /// A secret that was used, set or removed
    #[arg(long, value_name = "NAME")]
    secret: Option<String>,
    #[arg(long, value_name = "NAME")]
    label: Option<String>,
    #[arg(long, value_parser = ["allow", "deny", "ask"])]
    verdict: Option<String>,
    /// Such as admission, egress or operator
    #[arg(long)]
    kind: Option<String>,
    /// Only what left the hub: to a server, a remote agent, a webhook or, if it is labelled, a caller
    #[arg(long)]
    outside: bool,
    #[command(flatten)]
    period: Period,
}

#[derive(Debug, Args)]
pub(in crate::cli) struct Query {
    #[command(flatten)]
    filters: Filters,
    /// One row for each task that has such entries
    #[arg(long)]
    tasks: bool,
    #[arg(long, value_enum, default_value = "table")]
    format: Format,
    /// The most rows [default: 1000 in a table, and otherwise all]
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
    /// Only the last so many entries, the newest first
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1000))]
    latest: Option<u32>,
    /// With it, only those before the entry with this `index`, which `--json` shows
    #[arg(long, value_name = "INDEX", requires = "latest")]
    before: Option<u64>,
    #[command(flatten)]
    hub: ConfigFile,
}

/// What one task's entries have between them.
#[derive(Debug, Default, Serialize)]
struct Gathered {
    task: String,
    partner: Option<String>,
    agent: Option<String>,
    first: String,
    entries: u64,
    to: BTreeSet<String>,
    labels: BTreeSet<String>,
    secrets: BTreeSet<String>,
}

impl Filters {
    pub(super) fn question(self) -> Result<Question> {
        let Self { partner, agent, task, host, secret, label, verdict, kind, outside, period } =
            self;
        let (since, until) = period.bounds()?;
        Ok(Question {
            partner,
            agent,
            task,
            host,
            secret,
            label,
            verdict,
            kind,
            outside,
            since,
            until,
            ..Question::default()
        })
    }
}

async fn page(hub: &Client, question: &Question) -> Result<Page> {
    let asked = json!(question).to_string();
    let response =
        hub.request(Method::GET, &["log", "entries"], &[("q", &asked)], "".into()).await?;
    let bytes = reply::at_most(usize::MAX, response).await?;
    serde_json::from_slice(&bytes).map_err(reply::unreadable)
}

fn spaced<'a>(words: impl IntoIterator<Item = &'a str>) -> String {
    Vec::from_iter(words).join(" ")
}

fn cells(row: &Row) -> [String; 10] {
    let (record, text) = (&row.record, |text: Option<&str>| text.unwrap_or_default().to_owned());
    let code = match record.kind() {
        "operator" => Some(spaced(record.text("method").into_iter().chain(record.text("path")))),
        _ => record.text("code").filter(|_| record.kind() != "sandbox").map(String::from),
    };
    [
        text(record.text("time")),
        record.kind().into(),
        text(record.text("task")),
        text(row.partner.as_deref()),
        text(row.agent.as_deref()),
        text(row.verdict()),
        code.unwrap_or_default(),
        text(row.destination()),
        spaced(record.texts("labels")),
        spaced(row.secrets()),
    ]
}

/// One entry of a task that the reader knows.
pub(in crate::cli) fn line(row: &Row) -> String {
    let [time, kind, _, _, _, verdict, code, to, labels, secrets] = cells(row);
    let own =
        ["method", "what", "tier", "hook"].map(|name| row.record.text(name).unwrap_or_default());
    let words = [&verdict, &code]
        .map(String::as_str)
        .into_iter()
        .chain(own)
        .chain([&*to, &labels, &secrets]);
    let details = spaced(words.filter(|word| !word.is_empty())).replace(['\n', '\t'], " ");
    format!("{time}  {kind:12}  {details}").trim_end().into()
}

fn gather(tasks: &mut HashMap<String, (u64, Gathered)>, row: &Row) {
    for task in row.tasks() {
        let (_, all) = match tasks.entry(task.into()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let (task, partner, agent) = (task.into(), row.partner.clone(), row.agent.clone());
                let first = row.record.text("time").unwrap_or_default().into();
                new.insert((
                    row.index,
                    Gathered { task, partner, agent, first, ..Gathered::default() },
                ))
            }
        };
        all.entries += 1;
        all.to.extend(row.host().or(row.destination().map(String::from)));
        all.labels.extend(row.record.texts("labels").map(String::from));
        all.secrets.extend(row.secrets().into_iter().map(String::from));
    }
}

/// Gives `take` each page, until it returns false.
pub(super) async fn each(
    hub: &Client,
    mut question: Question,
    mut take: impl FnMut(&Page) -> Result<bool>,
) -> Result<()> {
    let mut size = u64::MAX;
    while question.from < size {
        let page = page(hub, &question).await?;
        // What is logged meanwhile must not keep this from ending.
        (question.from, size) = (page.next, size.min(page.size));
        if !take(&page)? || question.latest.is_some() {
            break;
        }
    }
    Ok(())
}

impl Query {
    pub(super) async fn run(self, output: Output) -> Result<()> {
        let (question, format) =
            (self.filters.question()?, if output.json { Format::Json } else { self.format });
        let question = Question { latest: self.latest, before: self.before, ..question };
        Client::with(&self.hub.config, async |hub| {
            if self.tasks {
                return list_tasks(hub, question, format, self.limit).await;
            }
            let mut sheet = None;
            each(hub, question, |page| {
                let sheet = match &mut sheet {
                    Some(sheet) => sheet,
                    none => none.insert(Sheet::start(format, self.limit, COLUMNS)?),
                };
                page.rows.iter().try_fold(true, |more, row| Ok(more && sheet.add(row, cells(row))?))
            })
            .await?;
            sheet.map_or(Ok(()), Sheet::finish)
        })
        .await
    }
}

async fn list_tasks(
    hub: &Client,
    question: Question,
    format: Format,
    limit: Option<usize>,
) -> Result<()> {
    let mut tasks = HashMap::new();
    each(hub, question, |page| {
        page.rows.iter().for_each(|row| gather(&mut tasks, row));
        Ok(true)
    })
    .await?;
    let mut tasks: Vec<_> = tasks.into_values().collect();
    tasks.sort_by(|one, other| (one.0, &one.1.task).cmp(&(other.0, &other.1.task)));
    let mut sheet = Sheet::start(format, limit, TASK_COLUMNS)?;
    for (_, all) in &tasks {
        let Gathered { task, partner, agent, first, entries, to, labels, secrets } = all;
        let [partner, agent] = [partner, agent].map(|name| name.clone().unwrap_or_default());
        let [to, labels, secrets] =
            [to, labels, secrets].map(|all| spaced(all.iter().map(String::as_str)));
        sheet.add(
            all,
            [task.clone(), partner, agent, first.clone(), entries.to_string(), to, labels, secrets],
        )?;
    }
    sheet.finish()
}

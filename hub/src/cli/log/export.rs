//! `log export`: a bundle for an auditor, or the entries for a SIEM or a graph.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{Args, ValueEnum};
use http::Method;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::query::{Filters, each};
use super::{ocsf, progress, prov, read_checkpoint};
use crate::cli::{ConfigFile, output};
use crate::log::{self, Page, Question};
use crate::operator::{Client, ENTRIES};
use crate::partner::reply;
use crate::refusal::{Kind, Refusal, Result};
use crate::server::Stop;
use crate::state::replace_private;
use crate::text;

const POLL: Duration = Duration::from_secs(1);
const CURSOR_FORMAT: u32 = 1;

#[derive(Debug, Args)]
pub(in crate::cli) struct Export {
    #[arg(long, value_enum, default_value = "bundle")]
    format: Format,
    /// With the evidence, collateral, credentials and policies that `log verify --deep` needs
    #[arg(long)]
    deep: bool,
    /// An earlier checkpoint of its reader's, which a period then proves that it extends
    #[arg(long, value_name = "FILE")]
    checkpoint: Vec<PathBuf>,
    /// Go on printing OCSF events as they are logged
    #[arg(long)]
    follow: bool,
    /// Start after the OCSF events that this file says were printed, and keep it up to date
    #[arg(long, value_name = "FILE")]
    cursor: Option<PathBuf>,
    #[command(flatten)]
    filters: Filters,
    #[command(flatten)]
    hub: ConfigFile,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Format {
    /// JSON Lines under a signed checkpoint
    Bundle,
    /// One OCSF event on each line
    Ocsf,
    /// PROV-O, in Turtle
    Prov,
}

/// This is a stored format.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Cursor {
    v: u32,
    origin: String,
    next: u64,
}

impl Export {
    pub(super) async fn run(self) -> Result<()> {
        let Self { format, deep, checkpoint, follow, cursor, filters, hub } = self;
        let (question, usage) = (filters.question()?, |why| Err(Kind::Usage.refuse("usage", why)));
        if format != Format::Ocsf && (follow || cursor.is_some()) {
            return usage("`--follow` and `--cursor` are for `--format ocsf`");
        }
        match format {
            Format::Bundle if question.is_selective() => usage(
                "a bundle has every entry of its period; use `log query`, or another `--format`",
            ),
            Format::Bundle => {
                let sizes = checkpoint.iter().map(|path| Ok(read_checkpoint(path)?.size));
                let (since, until, earlier) =
                    (question.since, question.until, sizes.collect::<Result<_>>()?);
                let asked = log::Export { since, until, deep, earlier };
                Client::with(&hub.config, async |hub| bundle(hub, &asked).await).await
            }
            _ if deep || !checkpoint.is_empty() => {
                usage("`--deep` and `--checkpoint` are for a bundle")
            }
            Format::Prov => Client::with(&hub.config, async |hub| graph(hub, question).await).await,
            Format::Ocsf => events(&hub.config, question, cursor.as_deref(), follow).await,
        }
    }
}

fn exporting(entries: u64) -> indicatif::ProgressBar {
    progress("exporting", entries, "{human_pos}/{human_len} entries")
}

async fn bundle(hub: &Client, asked: &log::Export) -> Result<()> {
    let asked = json!(asked).to_string();
    let mut response =
        hub.request(Method::GET, &["log", "bundle"], &[("q", &asked)], "".into()).await?;
    let count = response.headers().get(ENTRIES).and_then(|count| count.to_str().ok()?.parse().ok());
    let bar = exporting(count.unwrap_or(0));
    while let Some(chunk) = response.chunk().await.map_err(reply::unreachable)? {
        output::content(&chunk)?;
        if !bar.is_hidden() {
            bar.inc(chunk.windows(4).filter(|start| start == b"\n{\"i").count() as u64);
        }
    }
    Ok(())
}

async fn graph(hub: &Client, question: Question) -> Result<()> {
    let (bar, mut start) = (exporting(0), Some(prov::PREFIXES));
    let print = |page: &Page| {
        bar.update(|state| {
            state.set_len(page.size);
            state.set_pos(page.next);
        });
        let triples: String = page.rows.iter().map(|row| prov::triples(page, row)).collect();
        output::content([start.take().unwrap_or_default(), &triples].concat().as_bytes())
            .map(|()| true)
    };
    each(hub, question, print).await
}

fn read_cursor(path: &Path) -> Result<Option<Cursor>> {
    if !path.exists() {
        return Ok(None);
    }
    let cursor =
        serde_json::from_str(&text::read(path)?).ok().filter(|it: &Cursor| it.v == CURSOR_FORMAT);
    cursor.map(Some).ok_or_else(|| {
        Refusal::file(path, "it is not a cursor; remove it to start from the first entry")
    })
}

/// The cursor moves only after its events are written, so after a crash some may come twice.
async fn events(
    config: &Path,
    mut question: Question,
    file: Option<&Path>,
    follow: bool,
) -> Result<()> {
    let (mut cursor, mut stop) =
        (file.map(read_cursor).transpose()?.flatten(), follow.then(Stop::catch).transpose()?);
    let bar = exporting(0);
    loop {
        question.from = cursor.as_ref().map_or(0, |cursor| cursor.next);
        let print = |page: &Page| {
            if cursor.as_ref().is_some_and(|it| it.origin != page.origin || it.next > page.size) {
                let message = "the cursor is of another log, or this one has been truncated";
                return Err(Kind::Failed.refuse("cursor_mismatch", message));
            }
            let lines: String =
                page.rows.iter().map(|row| format!("{}\n", ocsf::event(page, row))).collect();
            let mut stdout = std::io::stdout().lock();
            // Unlike other results, these must not count as printed if their reader has gone.
            let written = stdout
                .write_all(text::harmless_json(&lines).as_bytes())
                .and_then(|()| stdout.flush());
            written.map_err(|error| {
                Kind::Failed.refuse("cannot_write", format!("cannot write: {error}"))
            })?;
            let now = Cursor { v: CURSOR_FORMAT, origin: page.origin.clone(), next: page.next };
            if let Some(path) = file.filter(|_| cursor.as_ref() != Some(&now)) {
                let text = format!("{}\n", json!(now));
                replace_private(path, text.as_bytes())
                    .map_err(|error| Refusal::file(path, error))?;
            }
            cursor = Some(now);
            if !follow {
                bar.set_length(page.size);
                bar.set_position(page.next);
            }
            Ok(true)
        };
        // The state is held for one round at a time, so that a hub can start or stop meanwhile.
        let round =
            Client::with(config, async |hub| each(hub, question.clone(), print).await).await;
        match (round, &mut stop) {
            (Err(refusal), Some(_)) if refusal.code == "unreachable" => {}
            (Ok(()), Some(_)) => {}
            (round, _) => return round,
        }
        if let Some(stop) = &mut stop
            && tokio::time::timeout(POLL, stop.requested()).await.is_ok()
        {
            return Ok(());
        }
    }
}

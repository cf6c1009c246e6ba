//! `log verify`: offline, with nothing of the hub's but its DID or its key.

use std::io::BufReader;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use clap::{ArgGroup, Args};
use lazaret_identity::Did;
use lazaret_provenance::bundle::{Item, Reader, Report, Trust};
use lazaret_provenance::{Error, Record};
use serde_json::{Value, json};

use super::{progress, read_checkpoint};
use crate::audit::{Audit, Tally};
use crate::cli::output::{self, Output, note, time};
use crate::refusal::{Kind, Refusal, Result};
use crate::text;

#[derive(Debug, Args)]
#[command(group(ArgGroup::new("signer").required(true)))]
pub(in crate::cli) struct Verify {
    /// The output of `lazaret log export`
    bundle: PathBuf,
    /// The output of `lazaret log key`, or a file that holds it
    #[arg(long, group = "signer")]
    key: Option<String>,
    /// The hub's DID, in place of its keys
    #[arg(long, value_name = "DID", group = "signer")]
    hub: Option<Did>,
    /// An earlier checkpoint that you have kept, or have from a witness. The log must extend it
    #[arg(long, value_name = "FILE")]
    checkpoint: Vec<PathBuf>,
    /// A witness's key, or a file that holds it. The log must extend what that has cosigned
    #[arg(long, value_name = "KEY")]
    witness: Vec<String>,
    /// Repeat each appraisal and signature check, as of its logged time
    #[arg(long)]
    deep: bool,
}

/// The keys on the lines of a file, or of the argument itself.
fn keys<K: FromStr<Err = Error>>(given: &str) -> Result<Vec<K>> {
    let text =
        if Path::new(given).is_file() { text::read(Path::new(given))? } else { given.into() };
    let lines =
        text.trim().split('\n').filter(|line| !line.trim().is_empty() || text.trim().is_empty());
    lines
        .map(|line| line.parse().map_err(|error: Error| Kind::Usage.refuse(error.code(), error)))
        .collect()
}

fn failed(error: Error) -> Refusal {
    Kind::Failed.refuse(error.code(), error)
}

/// With `--json`, a failed check has a result too.
pub(in crate::cli) fn rejected(output: Output, refusal: Refusal, mut more: Value) -> Result<()> {
    if let (true, Kind::Failed, Some(members)) = (output.json, refusal.kind, more.as_object_mut()) {
        members.extend([
            ("verdict".into(), "reject".into()),
            ("reasons".into(), json!([refusal.code])),
        ]);
        output::json(&more)?;
    }
    Err(refusal)
}

pub(in crate::cli) fn check_bundle(
    path: &Path,
    trust: Trust,
    deep: bool,
) -> Result<(Report, Option<Tally>)> {
    let file = std::fs::File::open(path).map_err(|error| Refusal::file(path, error))?;
    let bar =
        progress("verifying", file.metadata().map_or(0, |it| it.len()), "{bytes}/{total_bytes}");
    let mut reader = Reader::open(BufReader::with_capacity(1 << 16, bar.wrap_read(file)), trust)
        .map_err(failed)?;
    if !deep {
        return Ok((reader.finish().map_err(failed)?, None));
    }
    let header = reader.header();
    let unnamed = || Kind::Failed.refuse("invalid_bundle", "the bundle does not name its hub");
    let is_whole = header.period.as_ref().is_none_or(|period| period.first == 0);
    let (mut audit, mut checked) =
        (Audit::new(header.hub.clone().ok_or_else(unnamed)?.0, is_whole)?, Ok(()));
    while let Some(item) = reader.read().map_err(failed)? {
        match item {
            Item::Kept(digest, content) => audit.keep(digest, &content)?,
            Item::Entry(index, hash, text) => {
                checked =
                    checked.and_then(|()| audit.check(index, &Record::read(hash, text.get())));
            }
        }
    }
    // An entry is the hub's word only once the whole has verified.
    let report = reader.finish().map_err(failed)?;
    checked.map(|()| (report, Some(audit.tally)))
}

impl Verify {
    pub(super) fn run(self, output: Output) -> Result<()> {
        let mut trust = Trust::default();
        (trust.keys, trust.hub) =
            (self.key.as_deref().map(keys).transpose()?.unwrap_or_default(), self.hub);
        trust.earlier =
            self.checkpoint.iter().map(|path| read_checkpoint(path)).collect::<Result<_>>()?;
        trust.witnesses = self.witness.iter().map(|given| keys(given)).collect::<Result<_>>()?;
        let earlier: Vec<_> = trust.earlier.iter().map(|checkpoint| checkpoint.size).collect();
        let (Report { checkpoint, entries, period, witnessed, .. }, tally) =
            match check_bundle(&self.bundle, trust, self.deep) {
                Ok(checked) => checked,
                Err(refusal) => return rejected(output, refusal, json!({})),
            };

        let count = entries.end - entries.start;
        let mut lines = vec![format!("verified {count} entries; root {}", checkpoint.root)];
        if let Some(period) = &period {
            let since = period.since.map_or("the log's start".into(), time);
            let until = period.until.filter(|_| entries.end < checkpoint.size);
            let until = until.map_or("the checkpoint".into(), time);
            lines.push(format!("no entry is missing from {since} until {until}"));
        }
        lines.extend(
            earlier.iter().map(|size| format!("it extends the checkpoint of {size} entries")),
        );
        lines.extend(witnessed.iter().map(|seen| {
            format!(
                "it extends the {} entries that {} saw at {}",
                seen.size,
                seen.witness,
                time(seen.time)
            )
        }));
        let repeated = tally.iter().flat_map(|tally| &tally.repeated);
        lines.extend(repeated.map(|(what, count)| format!("checked again: {what} ({count})")));
        let known = earlier.iter().copied().chain(witnessed.iter().map(|seen| seen.size)).max();
        let unchecked: Vec<_> = known.is_none().then_some("truncation").into_iter().collect();
        let period = period.map(|it| json!({ "since": it.since, "until": it.until, "first": it.first, "entries": count }));
        let value = json!({
            "verdict": "accept",
            "checkpoint": checkpoint,
            "period": period,
            "extends": known,
            "witnessed": witnessed,
            "deep": tally,
            "unchecked": unchecked,
        });
        output.result(&value, lines.join("\n"))?;
        match known {
            None => note(
                "not checked: truncation, or whether the log once had other entries; give \
                 `--checkpoint` or `--witness`",
            ),
            Some(size) if size < checkpoint.size => {
                note(format!(
                    "not checked: whether the entries after the first {size} were once others"
                ));
            }
            Some(_) => {}
        }
        for (why, count) in tally.iter().flat_map(|tally| &tally.not_repeated) {
            note(format!("not checked again: {why} ({count})"));
        }
        Ok(())
    }
}

//! Writes to the terminal. Nothing that a partner or an agent wrote can act on it.

use std::fmt::Display;
use std::io::{ErrorKind, IsTerminal, Write};

use chrono::{DateTime, SecondsFormat, Utc};
use clap::builder::styling::{AnsiColor, Style};
use serde::Serialize;

use crate::refusal::{Kind, Refusal, Result};
use crate::text::harmless;

#[derive(Debug, Clone, Copy)]
pub(super) struct Output {
    pub(super) json: bool,
}

impl Output {
    /// Says on one line that a server is ready. One whose standard output is gone can still serve.
    pub(super) fn ready(self, value: &serde_json::Value, text: impl Display) {
        let _ =
            if self.json { raw(format!("{value}\n").as_bytes()) } else { self.result(value, text) };
    }

    /// Prints a result: `value` with `--json`, and `text` without.
    pub(super) fn result(self, value: &impl Serialize, text: impl Display) -> Result<()> {
        if self.json {
            return json(value);
        }
        raw(format!("{}\n", harmless(&text.to_string())).as_bytes())
    }

    /// The same for a table with a header.
    pub(super) fn rows(self, value: &impl Serialize, table: impl Display) -> Result<()> {
        if self.json {
            return json(value);
        }
        let table = harmless(&table.to_string());
        let (header, rest) = table.split_at(table.find('\n').unwrap_or(table.len()));
        raw(format!("{}{rest}\n", paint(&std::io::stdout(), Style::new().bold(), header))
            .as_bytes())
    }
}

/// The hub's own words in a style, where a terminal shows them and `NO_COLOR` is not set.
fn paint(stream: &impl IsTerminal, style: Style, text: &str) -> String {
    let variable = |name| std::env::var_os(name).unwrap_or_default();
    match stream.is_terminal() && variable("NO_COLOR").is_empty() && variable("TERM") != "dumb" {
        true => format!("{style}{text}{style:#}"),
        false => text.into(),
    }
}

/// Prints a line such as `error[code]: message`, which is not the result.
pub(super) fn coded(colour: AnsiColor, label: &str, code: &str, message: impl Display) {
    super::waiting::stop();
    let (mut stderr, style) = (std::io::stderr(), colour.on_default().bold());
    let label = paint(&stderr, style, &harmless(&format!("{label}[{code}]")));
    let _ = writeln!(stderr, "{label}: {}", harmless(&message.to_string()));
}

pub(super) fn json(value: &impl Serialize) -> Result<()> {
    let text = serde_json::to_string_pretty(value).map_err(Refusal::internal)?;
    content(format!("{text}\n").as_bytes())
}

/// Prints somebody's data: unchanged into a pipe or a file, and made harmless on a terminal.
pub(super) fn content(bytes: &[u8]) -> Result<()> {
    if std::io::stdout().is_terminal() {
        return raw(harmless(&String::from_utf8_lossy(bytes)).as_bytes());
    }
    raw(bytes)
}

pub(super) fn raw(bytes: &[u8]) -> Result<()> {
    super::waiting::stop();
    let mut stdout = std::io::stdout().lock();
    match stdout.write_all(bytes).and_then(|()| stdout.flush()) {
        // A reader such as `head` has seen all that it wants.
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(Kind::Failed.refuse("cannot_write", format!("cannot write the result: {error}")))
        }
        _ => Ok(()),
    }
}

/// Prints a line that is not the result.
pub(super) fn note(text: impl Display) {
    aside(&format!("{text}\n"));
}

pub(super) fn aside(text: &str) {
    super::waiting::stop();
    // There is nowhere left to report that standard error has failed.
    let _ = std::io::stderr().write_all(harmless(text).as_bytes());
}

/// Rows as lines, with the columns aligned.
pub(super) fn table<const N: usize>(rows: &[[String; N]]) -> String {
    let cell = |text: &str| harmless(text).replace(['\n', '\t'], " ");
    let rows: Vec<_> = rows.iter().map(|row| row.each_ref().map(|text| cell(text))).collect();
    let width = |column| {
        rows.iter().filter_map(|row| row.get(column)).map(|c: &String| c.chars().count()).max()
    };
    let widths: [usize; N] = std::array::from_fn(|column| width(column).unwrap_or_default());
    let line = |row: &[String; N]| {
        let cells: String =
            row.iter().zip(widths).map(|(text, width)| format!("{text:width$}  ")).collect();
        cells.trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

pub(super) fn time(at: DateTime<Utc>) -> String {
    at.to_rfc3339_opts(SecondsFormat::Secs, true)
}

/// Of a credential or an admission. `good` is the word for one that still counts.
pub(super) fn validity(
    revoked: Option<DateTime<Utc>>,
    expires: DateTime<Utc>,
    good: &str,
) -> String {
    match revoked {
        Some(_) => "revoked".into(),
        None if expires <= Utc::now() => "expired".into(),
        None => good.into(),
    }
}

pub(super) fn counted(count: u64, thing: &str) -> String {
    format!("{count} {thing}{}", if count == 1 { "" } else { "s" })
}

pub(super) fn or_dash(text: Option<String>) -> String {
    text.unwrap_or_else(|| "-".into())
}

pub(super) fn size(bytes: u64) -> String {
    let unit = [(1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB")].into_iter();
    unit.into_iter().find(|(unit, _)| bytes >= *unit).map_or_else(
        || format!("{bytes} B"),
        |(unit, name)| format!("{:.1} {name}", bytes as f64 / unit as f64),
    )
}

/// The name that JSON has for a state or the like.
pub(super) fn word(value: impl Serialize) -> String {
    serde_json::json!(value).as_str().unwrap_or_default().into()
}

pub(super) fn listing<const N: usize>(
    header: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> String {
    table(&[header.map(String::from)].into_iter().chain(rows).collect::<Vec<_>>())
}

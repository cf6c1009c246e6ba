//! Rows as a table, as JSON, or as CSV that is safe to open in a spreadsheet.

use clap::ValueEnum;
use serde::Serialize;
use serde_json::json;

use crate::cli::output::{self, note};
use crate::refusal::Result;
use crate::text::harmless;

/// A table is held in memory, to align it.
const TABLE_ROWS: usize = 1000;

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(super) enum Format {
    Table,
    Json,
    Csv,
}

/// Prints rows as they come, unless they are a table's.
pub(super) struct Sheet<const N: usize> {
    format: Format,
    room: usize,
    count: usize,
    rows: Vec<[String; N]>,
}

/// A spreadsheet runs a cell that starts like a formula, and in some countries starts a cell at each
/// semicolon, whatever the quotes say.
fn cell(text: &str) -> String {
    let (mut safe, mut starts_a_cell) = (String::from('"'), true);
    for c in harmless(text).replace(['\n', '\t'], " ").chars() {
        if starts_a_cell && "=+-@＝＋－＠".contains(c) {
            safe.push('\'');
        }
        starts_a_cell =
            matches!(c, ';' | ',') || (starts_a_cell && (c.is_whitespace() || c == '"'));
        safe.extend(std::iter::repeat_n(c, if c == '"' { 2 } else { 1 }));
    }
    safe + "\""
}

impl<const N: usize> Sheet<N> {
    pub(super) fn start(format: Format, limit: Option<usize>, header: [&str; N]) -> Result<Self> {
        let room = limit.unwrap_or(if format == Format::Table { TABLE_ROWS } else { usize::MAX });
        match format {
            Format::Csv => output::content((header.join(",").to_lowercase() + "\r\n").as_bytes())?,
            Format::Json => output::raw(b"[")?,
            Format::Table => {}
        }
        Ok(Self { format, room, count: 0, rows: vec![header.map(String::from)] })
    }

    /// False once there was no room for it.
    pub(super) fn add(&mut self, value: &impl Serialize, cells: [String; N]) -> Result<bool> {
        self.count += 1;
        let line = match self.format {
            _ if self.count > self.room => return Ok(false),
            Format::Table => {
                self.rows.push(cells.map(|cell| if cell.is_empty() { "-".into() } else { cell }));
                return Ok(true);
            }
            Format::Json => format!("{}\n{}", if self.count > 1 { "," } else { "" }, json!(value)),
            Format::Csv => cells.map(|text| cell(&text)).join(",") + "\r\n",
        };
        output::content(line.as_bytes()).map(|()| true)
    }

    pub(super) fn finish(self) -> Result<()> {
        match self.format {
            Format::Table => output::raw(format!("{}\n", output::table(&self.rows)).as_bytes())?,
            Format::Json => output::raw(b"\n]\n")?,
            Format::Csv => {}
        }
        if self.count == 0 {
            note("nothing matches; a name must be written exactly as the log has it");
        }
        if self.count > self.room {
            note(format!(
                "there are more than these {}; raise `--limit`, or use `--format csv`",
                self.room
            ));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::cell;

    #[test]
    fn no_cell_starts_like_a_formula_whichever_separator_is_used() {
        assert_eq!(cell("=1+1"), r#""'=1+1""#);
        assert_eq!(cell("\t @a;-b, \"+c"), r#""  '@a;'-b, ""'+c""#);
        assert_eq!(cell("2026-07-01\r\n=\x1b"), r#""2026-07-01 =\u{1b}""#);
    }
}

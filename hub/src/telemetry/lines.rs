//! What the hub says on standard error: one line for each event, as text or as JSON.

use std::io::{self, Write};

use clap::ValueEnum;
use tracing::Level;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::text;

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum Format {
    Text,
    Json,
}

/// Standard error, with nothing left in a line that a terminal would obey.
struct Harmless(Format);

impl Write for Harmless {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let clean = if self.0 == Format::Json { text::harmless_json } else { text::harmless };
        io::stderr().write_all(clean(&String::from_utf8_lossy(line)).as_bytes())?;
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Only Lazaret's own crates are heard: a library could print a header or a statement's values.
/// Dropping the result writes what is left.
pub(crate) fn start(format: Format, level: Level) -> WorkerGuard {
    // A thread of its own writes, so that a slow terminal or pipe cannot stall the hub.
    let (writer, flush) =
        NonBlockingBuilder::default().buffered_lines_limit(1024).finish(Harmless(format));
    let lines = tracing_subscriber::fmt::layer().with_target(false).with_writer(writer);
    let lines = match format {
        Format::Text => lines.boxed(),
        Format::Json => lines.json().flatten_event(true).boxed(),
    };
    let targets = Targets::new().with_target("lazaret", level);
    tracing_subscriber::registry().with(lines).with(targets).init();
    flush
}

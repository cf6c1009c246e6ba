//! `lazaret backup`, `restore` and `migrate`.

use std::io::{IsTerminal, Read, Write};
use std::path::{Path, PathBuf};

use clap::Args;
use http::Method;
use serde_json::json;

use super::ConfigFile;
use super::output::{self, Output, note, time};
use crate::backup;
use crate::operator::Client;
use crate::partner::reply;
use crate::refusal::{Kind, Refusal, Result};

#[derive(Debug, Args)]
pub(super) struct Backup {
    /// A new file, or - for standard output
    file: PathBuf,
    /// Include the hub's keys. Whoever has that backup can then act as the hub and read its secrets
    #[arg(long)]
    with_keys: bool,
    #[command(flatten)]
    hub: ConfigFile,
}

#[derive(Debug, Args)]
pub(super) struct Restore {
    /// From `lazaret backup`, or - for standard input
    file: PathBuf,
    #[command(flatten)]
    hub: ConfigFile,
}

impl Backup {
    pub(super) async fn run(self, output: Output) -> Result<()> {
        let (path, unwritten) =
            (&self.file, |error: std::io::Error| Refusal::file(&self.file, error));
        if path == Path::new("-") {
            if std::io::stdout().is_terminal() {
                return Err(Kind::Usage
                    .refuse("not_a_file", "a backup is not text; name a file, or use a pipe"));
            }
            return self.fetch(&mut std::io::stdout()).await.map(drop);
        }
        if path.symlink_metadata().is_ok() {
            return Err(Refusal::file(path, "it exists already; name a new file"));
        }
        let folder = path.with_file_name(".");
        let mut draft = tempfile::NamedTempFile::new_in(&folder).map_err(unwritten)?;
        let size = self.fetch(&mut draft).await?;
        draft.as_file().sync_all().map_err(unwritten)?;
        draft.persist_noclobber(path).map_err(|error| unwritten(error.error))?;
        std::fs::File::open(folder).and_then(|folder| folder.sync_all()).map_err(unwritten)?;
        let keys = match self.with_keys {
            true => "It holds the hub's keys: guard it as you do those.",
            false => "It holds no keys, and is of no use without .lazaret/keys: keep those apart.",
        };
        let value = json!({ "file": path.to_string_lossy(), "size": size, "keys": self.with_keys });
        output.result(&value, format!("Wrote {}, {}. {keys}", path.display(), output::size(size)))
    }

    async fn fetch(&self, to: &mut impl Write) -> Result<u64> {
        let (route, unwritten) =
            (if self.with_keys { "backup-with-keys" } else { "backup" }, |error| {
                Refusal::file(&self.file, error)
            });
        Client::with(&self.hub.config, async |hub| {
            let (mut response, mut size) = (hub.send(Method::POST, &[route], Vec::new()).await?, 0);
            while let Some(chunk) = response.chunk().await.map_err(reply::unreachable)? {
                to.write_all(&chunk).map_err(unwritten)?;
                size += chunk.len() as u64;
            }
            to.flush().map_err(unwritten).map(|()| size)
        })
        .await
    }
}

impl Restore {
    pub(super) async fn run(self, output: Output) -> Result<()> {
        let from: Box<dyn Read + Send> = match self.file == Path::new("-") {
            true => Box::new(std::io::stdin()),
            false => {
                Box::new(std::fs::File::open(&self.file).map_err(|e| Refusal::file(&self.file, e))?)
            }
        };
        let (manifest, last, origin) = backup::restore(&self.hub.config, from).await?;
        let made = time(manifest.made);
        note(format!(
            "warning: all that happened after {made} is forgotten.\n  \
             Revocations: revoke again any partner, credential or worker that was revoked since.\n  \
             Effects: a message that is sent again runs again, even if its task has had its effects."
        ));
        let value = json!({ "hub": manifest.hub, "backup": manifest.made, "checkpoint": last.checkpoint, "origin": origin });
        let text = format!(
            "Restored {} as of {made}. Tokens and open approvals are void.\nThe log goes on from its {} \
             entries under a new origin; give auditors and witnesses the new `lazaret log key`.",
            manifest.hub, last.size
        );
        output.result(&value, text)
    }
}

pub(super) async fn migrate(hub: &ConfigFile, output: Output) -> Result<()> {
    let (head, moved) = backup::migrate(&hub.config).await?;
    let value = json!({ "checkpoint": head.checkpoint, "left": moved.to_string_lossy() });
    let text = format!(
        "Moved the store, with its log of {} entries, to PostgreSQL.\nThe old one is in {}. Delete that \
         once the hub serves: erasure no longer reaches it.",
        head.size,
        moved.display()
    );
    output.result(&value, text)
}

//! A sandbox on disk: `saved.json`, its workspace as `workspace.tar`, and any files of its tier's.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::error::{Context, blocking};
use crate::{Error, Manifest, snapshots};

const FORMAT: u32 = 1;
/// Written last, so a folder that has it is whole.
const RECORD: &str = "saved.json";
const WORKSPACE: &str = "workspace.tar";
/// Those that are not the tier's.
pub(crate) const OWN_FILES: &[&str] = &[RECORD, WORKSPACE];

/// What [`Server::save`](crate::Server::save) wrote.
#[derive(Clone, Debug)]
pub struct Saved {
    folder: PathBuf,
    record: Record,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Record {
    format: u32,
    /// What the memory depends on, if that was saved.
    machine: Option<String>,
    files: Manifest,
}

impl Saved {
    /// Reads the folder's record.
    pub fn open(folder: &Path) -> Result<Self, Error> {
        #[derive(Deserialize)]
        struct Version {
            format: u32,
        }
        let read = || {
            let text = fs::read(folder.join(RECORD))?;
            match serde_json::from_slice::<Version>(&text)?.format {
                FORMAT => Ok(serde_json::from_slice(&text)?),
                other => {
                    Err(io::Error::other(format!("its format, {other}, needs a later Lazaret")))
                }
            }
        };
        let record =
            read().trying_to(format_args!("read the sandbox saved in {}", folder.display()))?;
        Ok(Self { folder: folder.into(), record })
    }

    /// Whether it holds running programs, and not only files.
    pub fn has_memory(&self) -> bool {
        self.record.machine.is_some()
    }

    /// What its workspace held.
    pub fn manifest(&self) -> &Manifest {
        &self.record.files
    }

    /// Its workspace, as a tar archive whose names start at the root.
    pub(crate) fn workspace(&self) -> PathBuf {
        self.folder.join(WORKSPACE)
    }

    pub(crate) fn folder(&self) -> &Path {
        &self.folder
    }

    pub(crate) fn fingerprint(&self) -> Option<&str> {
        self.record.machine.as_deref()
    }
}

/// A new folder on its way to being [`Saved`]. Dropping it removes it.
pub(crate) struct Saving(Option<PathBuf>);

impl Saving {
    pub(crate) fn begin(folder: &Path) -> Result<Self, Error> {
        let created = DirBuilder::new().mode(0o700).create(folder);
        created.trying_to(format_args!("create {}", folder.display()))?;
        Ok(Self(Some(folder.into())))
    }

    pub(crate) fn workspace(&self) -> Option<PathBuf> {
        self.0.as_ref().map(|folder| folder.join(WORKSPACE))
    }

    pub(crate) async fn finish(
        mut self,
        machine: Option<String>,
        files: Manifest,
    ) -> Result<Saved, Error> {
        let write = move || {
            let folder = self.0.clone().unwrap_or_default();
            let record = Record { format: FORMAT, machine, files };
            snapshots::sync(&folder)?;
            fs::write(folder.join(RECORD), serde_json::to_vec(&record)?)?;
            snapshots::sync(&folder)?;
            fs::File::open(folder.join(".."))?.sync_all()?;
            self.0 = None;
            // The whole of it is captured, so that a failure above removes the folder.
            drop(self);
            Ok(Saved { folder, record })
        };
        blocking("save a sandbox", write).await
    }
}

impl Drop for Saving {
    fn drop(&mut self) {
        if let Some(folder) = &self.0 {
            let _ = fs::remove_dir_all(folder);
        }
    }
}

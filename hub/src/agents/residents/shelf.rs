//! Saved sandboxes on disk: `saved/NAME/NUMBER/` for a checkpoint, and `saved/NAME/archive.tar.zst`.
//!
//! A file is durable before a record names it, and is removed only after none does. So a crash can
//! leave only files that no record names, and those are swept.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;
use walkdir::WalkDir;

use super::record::Record;
use crate::refusal::{Refusal, Result};
use crate::state::private_folder;

const ARCHIVE: &str = "archive.tar.zst";
/// The one folder in an archive. Its name is the format's version.
const ARCHIVED: &str = "lazaret-archive-1";

#[derive(Debug, Clone)]
pub(super) struct Shelf(PathBuf);

impl Shelf {
    pub(super) fn of(state: &Path) -> Self {
        Self(state.join("saved"))
    }

    /// Removes what the records do not name, and from the records what is no longer there.
    pub(super) fn open(state: &Path, records: &mut [Record]) -> Result<Self> {
        let shelf = Self::of(state);
        let names: std::collections::HashSet<_> =
            records.iter().map(|record| OsStr::new(&record.name)).collect();
        (private_folder(&shelf.0).and_then(|()| sweep(&shelf.0, |name| names.contains(name))))
            .map_err(|error| Refusal::file(&shelf.0, error))?;
        for record in records {
            let (name, archived, is_away) =
                (record.name.clone(), record.archived, record.object.is_some());
            record.keep_only(|number| match archived {
                true => is_away || shelf.archive(&name).exists(),
                false => shelf.checkpoint(&name, number).exists(),
            });
            shelf.tidy(record);
        }
        Ok(shelf)
    }

    pub(super) fn checkpoint(&self, name: &str, number: u32) -> PathBuf {
        self.0.join(name).join(number.to_string())
    }

    pub(super) fn archive(&self, name: &str) -> PathBuf {
        self.0.join(name).join(ARCHIVE)
    }

    /// A file for something on its way in or out.
    pub(super) fn scratch(&self) -> Result<NamedTempFile> {
        NamedTempFile::new_in(&self.0).map_err(|error| Refusal::file(&self.0, error))
    }

    /// Makes way for a new checkpoint.
    pub(super) fn prepare(&self, name: &str, number: u32) -> io::Result<PathBuf> {
        let place = self.checkpoint(name, number);
        self.make_folder(name).and_then(|()| remove(&place)).map(|()| place)
    }

    pub(super) fn make_folder(&self, name: &str) -> io::Result<()> {
        if !self.0.join(name).exists() {
            private_folder(&self.0.join(name))?;
            File::open(&self.0)?.sync_all()?;
        }
        Ok(())
    }

    /// Removes all of a sandbox's files that its record does not name. What cannot be removed now
    /// is tried again when the hub next starts.
    pub(super) fn tidy(&self, record: &Record) {
        let folder = self.0.join(&record.name);
        let is_named = |name: &OsStr| match record.archived {
            true => name == ARCHIVE,
            false => record.checkpoints.iter().any(|one| name == one.number.to_string().as_str()),
        };
        let tidied = match record.checkpoints.is_empty() || record.object.is_some() {
            true => remove(&folder),
            false => sweep(&folder, is_named),
        };
        if let Err(error) = tidied {
            tracing::warn!("cannot tidy {}: {error}", folder.display());
        }
    }

    /// Writes a checkpoint into the sandbox's archive, and returns the size of that.
    pub(super) fn pack(&self, name: &str, number: u32) -> io::Result<u64> {
        let folder = self.0.join(name);
        let mut compressed = zstd::Encoder::new(NamedTempFile::new_in(&folder)?, 0)?;
        compressed.include_checksum(true)?;
        let mut tar = tar::Builder::new(compressed);
        tar.append_dir_all(ARCHIVED, self.checkpoint(name, number))?;
        let draft = tar.into_inner()?.finish()?;
        draft.as_file().sync_all()?;
        let size = draft.persist(self.archive(name))?.metadata()?.len();
        File::open(folder)?.sync_all().map(|()| size)
    }

    /// Makes the sandbox's archive a checkpoint again, and returns the size of that.
    pub(super) fn unpack(&self, name: &str, number: u32) -> io::Result<u64> {
        let folder = self.0.join(name);
        let draft = tempfile::tempdir_in(&folder)?;
        let mut tar = tar::Archive::new(zstd::Decoder::new(File::open(self.archive(name))?)?);
        tar.unpack(draft.path())?;
        // The checksum comes after the last entry.
        io::copy(&mut tar.into_inner(), &mut io::sink())?;
        let unpacked = draft.path().join(ARCHIVED);
        if !unpacked.is_dir() {
            return Err(io::Error::other("it is not an archive that this Lazaret can read"));
        }
        for entry in WalkDir::new(&unpacked) {
            File::open(entry?.path())?.sync_all()?;
        }
        let place = self.prepare(name, number)?;
        fs::rename(unpacked, &place)?;
        File::open(folder)?.sync_all().map(|()| size(&place))
    }
}

/// The bytes that a folder takes on disk. A machine's memory is mostly holes.
pub(super) fn size(folder: &Path) -> u64 {
    let entries = WalkDir::new(folder).into_iter().flatten();
    entries.filter_map(|entry| entry.metadata().ok()).map(|file| file.blocks() * 512).sum()
}

/// Runs file work off the threads that serve. `path` is what an error names.
pub(super) async fn apart<T: Send + 'static>(
    path: PathBuf,
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> Result<T> {
    let done = tokio::task::spawn_blocking(work).await.map_err(Refusal::internal)?;
    done.map_err(|error| Refusal::file(&path, error))
}

fn sweep(folder: &Path, keep: impl Fn(&OsStr) -> bool) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if !keep(&entry.file_name()) {
            remove(&entry.path())?;
        }
    }
    Ok(())
}

fn remove(path: &Path) -> io::Result<()> {
    match fs::symlink_metadata(path) {
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        Err(error) => Err(error),
    }
}

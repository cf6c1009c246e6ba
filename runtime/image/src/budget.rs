//! What one image may cost, and how far the work on it has come.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use crate::error::{At, Error, Result};

/// The disk is asked for its free space each time that this much has been written.
pub(crate) const STRIDE: u64 = 4 << 20;
/// What an entry is taken to cost on disk, beside its content.
pub(crate) const BLOCK: u64 = 4096;
/// Names are held in memory, so on average an entry's path and link may be this long.
const NAME_BYTES: u64 = 256;

/// The most that one image may take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Bounds {
    /// Bytes in all its layers, decompressed, and in its files under each of their names. 16 GiB by
    /// default.
    pub size: u64,
    /// Files, folders, links and whiteouts in all its layers. A million by default.
    pub entries: u64,
    /// Bytes that must stay free on the cache's disk. 512 MiB by default.
    pub keep_free: u64,
}

impl Default for Bounds {
    fn default() -> Self {
        Self { size: 16 << 30, entries: 1_000_000, keep_free: 512 << 20 }
    }
}

/// How far a stage has come.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress {
    /// What is being done.
    pub stage: Stage,
    /// Bytes so far.
    pub done: u64,
    /// Bytes in all.
    pub total: u64,
}

/// A part of the work on an image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Its layers come from the registry.
    Downloading,
    /// Its layers are applied.
    Unpacking,
}

/// Is told of progress, from any thread.
pub type Watcher = Arc<dyn Fn(Progress) + Send + Sync>;

impl Bounds {
    pub(crate) fn check_size(&self, size: u64) -> Result<()> {
        if size <= self.size {
            return Ok(());
        }
        let most = self.size;
        Err(Error::TooLarge(format!("it holds more than {most} bytes; `images.size` raises that")))
    }

    /// Fails unless `coming` more bytes fit on the disk of `folder`.
    pub(crate) fn check_room(&self, folder: &Path, coming: u64) -> Result<()> {
        let disk = rustix::fs::statvfs(folder).at(folder)?;
        let free = disk.f_bavail.saturating_mul(disk.f_frsize);
        // Some file systems count no inodes, and say 0 for both.
        let has_inodes = disk.f_files == 0 || disk.f_favail > 2 * STRIDE / BLOCK;
        if has_inodes && free >= self.keep_free.saturating_add(coming) {
            return Ok(());
        }
        Err(Error::TooLarge(format!(
            "it would fill the disk of {}, which has {} MiB free and must keep {} MiB \
             (`images.keep_free`) and some inodes; make room, or run `lazaret image prune`",
            folder.display(),
            free >> 20,
            self.keep_free >> 20,
        )))
    }
}

/// What has been spent on one image, on one thread.
pub(crate) struct Budget {
    bounds: Bounds,
    /// Where the work is done.
    pub(crate) scratch: PathBuf,
    abandoned: CancellationToken,
    read: Cell<u64>,
    written: Cell<u64>,
    entries: Cell<u64>,
    names: Cell<u64>,
    /// Bytes that may be written before the disk is asked again.
    room: Cell<u64>,
}

fn add(count: &Cell<u64>, more: u64) -> u64 {
    count.set(count.get().saturating_add(more));
    count.get()
}

impl Budget {
    pub(crate) fn new(bounds: Bounds, scratch: PathBuf, abandoned: CancellationToken) -> Self {
        let (read, written, entries, names, room) = Default::default();
        Self { bounds, scratch, abandoned, read, written, entries, names, room }
    }

    /// The same bounds, with nothing spent.
    pub(crate) fn apart(&self) -> Self {
        Self::new(self.bounds, self.scratch.clone(), self.abandoned.clone())
    }

    /// Counts bytes that came out of a decompressor.
    pub(crate) fn read(&self, bytes: usize) -> Result<()> {
        self.go_on()?;
        self.bounds.check_size(add(&self.read, bytes as u64))
    }

    pub(crate) fn entry(&self, name_bytes: usize) -> Result<()> {
        self.go_on()?;
        add(&self.entries, 1);
        self.name(name_bytes)
    }

    pub(crate) fn name(&self, name_bytes: usize) -> Result<()> {
        let most = self.bounds.entries;
        if self.entries.get() > most
            || add(&self.names, name_bytes as u64) > most.saturating_mul(NAME_BYTES)
        {
            return Err(Error::TooLarge(format!(
                "it holds more than {most} entries, or too long names; `images.entries` raises that"
            )));
        }
        Ok(())
    }

    /// Counts bytes of a file's content.
    pub(crate) fn content(&self, bytes: u64) -> Result<()> {
        self.bounds.check_size(add(&self.written, bytes))
    }

    /// Must come before `bytes`, at most a stride, go to the disk.
    pub(crate) fn occupy(&self, bytes: u64) -> Result<()> {
        self.go_on()?;
        if self.room.get() < bytes {
            self.bounds.check_room(&self.scratch, STRIDE)?;
            self.room.set(STRIDE);
        }
        self.room.set(self.room.get().saturating_sub(bytes));
        Ok(())
    }

    /// Copies `what` to a new file. A sparse file's holes count, as they are written out.
    pub(crate) fn copy(&self, mut from: impl Read, to: &Path, what: &str) -> Result<(File, u64)> {
        self.occupy(BLOCK)?;
        let mut file = File::create_new(to).at(to)?;
        let (mut buffer, mut size) = ([0; 32 << 10], 0);
        loop {
            let count = from.read(&mut buffer).map_err(|error| Error::reading(what, error))?;
            let Some(bytes @ [_, ..]) = buffer.get(..count) else { return Ok((file, size)) };
            self.content(count as u64)?;
            self.occupy(count as u64)?;
            file.write_all(bytes).at(to)?;
            size += count as u64;
        }
    }

    fn go_on(&self) -> Result<()> {
        match self.abandoned.is_cancelled() {
            true => Err(Error::Host("nobody waits for the image any more".into())),
            false => Ok(()),
        }
    }
}

/// A reader that reports the size of each read to a function, which may refuse it.
pub(crate) struct Metered<R, F>(pub(crate) R, pub(crate) F);

impl<R: Read, F: FnMut(usize) -> Result<()>> Read for Metered<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        (self.1)(count).map_err(io::Error::other)?;
        Ok(count)
    }
}

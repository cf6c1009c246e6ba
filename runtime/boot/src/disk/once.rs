//! Makes a disk that many share: once, however many ask, and only if there is room for it.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::{PADDING, draft_prefix, parent_of, write_disk};
use crate::error::{Error, failed};

/// More than an entry takes in the tables, apart from its blocks' sizes and its link's text.
const ENTRY: u64 = 512;
/// A file's inode has four bytes for every 64 KiB, which this rounds up.
const BYTES_FOR_EACH_IN_A_TABLE: u64 = 8192;

/// As [`write_disk`], unless `disk` exists: a snapshot is only good with the very file that it was
/// taken with. It waits for any other writer, and fails unless `keep_free` bytes would stay free.
pub fn write_disk_once(tree: &Path, disk: &Path, keep_free: u64) -> Result<(), Error> {
    if disk.exists() {
        return Ok(());
    }
    let (folder, lock) = (parent_of(disk), disk.with_added_extension("lock"));
    let held = File::options().create(true).append(true).open(&lock);
    let _held = held.and_then(|file| file.lock().map(|()| file)).map_err(failed("lock", &lock))?;
    remove_drafts(disk).map_err(failed("remove unfinished disks from", folder))?;
    if disk.exists() {
        return Ok(());
    }
    let needed = size_at_most(tree).map_err(failed("read", tree))?;
    let room = rustix::fs::statvfs(folder).map_err(io::Error::from);
    let room = room.map_err(failed("measure", folder))?;
    let free = room.f_bavail.saturating_mul(room.f_frsize);
    if free < needed.saturating_add(keep_free) {
        return Err(Error::NoRoom { disk: disk.into(), needed, free, keep_free });
    }
    write_disk(tree, disk)
}

/// Under the lock, any draft is that of a writer that was killed.
fn remove_drafts(disk: &Path) -> io::Result<()> {
    let prefix = draft_prefix(disk);
    for entry in fs::read_dir(parent_of(disk))? {
        let entry = entry?;
        if entry.file_name().as_encoded_bytes().starts_with(prefix.as_bytes()) {
            fs::remove_file(entry.path())?;
        }
    }
    Ok(())
}

fn size_at_most(tree: &Path) -> io::Result<u64> {
    let (mut folders, mut seen, mut size) = (vec![tree.to_owned()], HashSet::new(), 2 * PADDING);
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            let facts = entry.metadata()?;
            size += ENTRY + facts.len() / BYTES_FOR_EACH_IN_A_TABLE;
            if facts.is_dir() {
                folders.push(entry.path());
            } else if facts.is_symlink() || seen.insert((facts.dev(), facts.ino())) {
                size += facts.len();
            }
        }
    }
    Ok(size)
}

//! Writes a tree as a read-only disk: SquashFS 4.0 with nothing compressed.
//!
//! A guest then spends no time on decompression, and writing is little more than a copy. The
//! `backhand` crate compresses every block of any disk that Linux will mount, so it is not used.

mod once;
mod tables;

use std::collections::{HashMap, VecDeque};
use std::ffi::OsString;
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

pub use once::write_disk_once;

use crate::error::{Error, failed};

const PADDING: u64 = 4096;

/// An entry of the tree. Its inode number is one more than its place in the list.
struct Node {
    name: OsString,
    parent: usize,
    mode: u16,
    mtime: u32,
    content: Content,
}

enum Content {
    Folder { children: Range<usize> },
    File { start: u64, size: u64 },
    Link { target: PathBuf },
}

/// Writes the files, folders and symbolic links under `tree` to `disk`, with their modes and times,
/// all owned by root. The disk appears whole or not at all, and every user can read it.
pub fn write_disk(tree: &Path, disk: &Path) -> Result<(), Error> {
    let parent = parent_of(disk);
    let mut draft = tempfile::Builder::new()
        .prefix(&draft_prefix(disk))
        .tempfile_in(parent)
        .map_err(failed("write", disk))?;
    draft.seek(SeekFrom::Start(tables::SUPERBLOCK)).map_err(failed("write", disk))?;
    let nodes = copy_tree(tree, draft.as_file_mut())?;
    let finish = || {
        let (superblock, tables) = tables::build(&nodes, draft.stream_position()?)?;
        draft.write_all(&tables)?;
        let end = draft.stream_position()?;
        let file = draft.as_file();
        file.set_len(end.next_multiple_of(PADDING))?;
        file.write_all_at(&superblock, 0)?;
        file.set_permissions(Permissions::from_mode(0o644))?;
        file.sync_all()?;
        draft.persist(disk)?;
        File::open(parent)?.sync_all()
    };
    finish().map_err(failed("write", disk))
}

fn draft_prefix(disk: &Path) -> String {
    format!(".{}-", disk.file_name().unwrap_or_default().display())
}

pub(crate) fn parent_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Appends each file's data to `disk`, and lists the tree breadth first with each folder sorted.
fn copy_tree(tree: &Path, disk: &mut File) -> Result<Vec<Node>, Error> {
    let root = fs::metadata(tree).map_err(failed("read", tree))?;
    let mut nodes = vec![node(OsString::new(), 0, &root, Content::Folder { children: 0..0 })];
    let mut folders = VecDeque::from([(0, tree.to_owned())]);
    let mut copied = HashMap::new();
    while let Some((place, folder)) = folders.pop_front() {
        let names = fs::read_dir(&folder)
            .and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect());
        let mut names: Vec<OsString> = names.map_err(failed("read", &folder))?;
        names.sort();
        let children = nodes.len()..nodes.len() + names.len();
        for name in names {
            let path = folder.join(&name);
            let facts = fs::symlink_metadata(&path).map_err(failed("read", &path))?;
            let content = if facts.is_dir() {
                folders.push_back((nodes.len(), path));
                Content::Folder { children: 0..0 }
            } else if facts.is_symlink() {
                Content::Link { target: fs::read_link(&path).map_err(failed("read", &path))? }
            } else if facts.is_file() {
                let start = append(&path, &facts, disk, &mut copied)
                    .map_err(failed("copy to the disk", &path))?;
                Content::File { start, size: facts.len() }
            } else {
                return Err(Error::SpecialFile(path));
            };
            nodes.push(node(name, place, &facts, content));
        }
        if let Some(node) = nodes.get_mut(place) {
            node.content = Content::Folder { children };
        }
    }
    Ok(nodes)
}

fn node(name: OsString, parent: usize, facts: &Metadata, content: Content) -> Node {
    let mtime = u32::try_from(facts.mtime().max(0)).unwrap_or(u32::MAX);
    Node { name, parent, mode: (facts.mode() & 0o7777) as u16, mtime, content }
}

/// Returns where the file's data starts. Hard links share theirs, so a disk is no larger than its tree.
fn append(
    path: &Path,
    facts: &Metadata,
    disk: &mut File,
    copied: &mut HashMap<(u64, u64), u64>,
) -> io::Result<u64> {
    let identity = (facts.dev(), facts.ino());
    if let Some(start) = copied.get(&identity) {
        return Ok(*start);
    }
    let start = disk.stream_position()?;
    if io::copy(&mut File::open(path)?.take(facts.len()), disk)? != facts.len() {
        return Err(io::Error::other("it shrank while it was read"));
    }
    if facts.nlink() > 1 {
        copied.insert(identity, start);
    }
    Ok(start)
}

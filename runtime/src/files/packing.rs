//! Checks the files that a guest sends, and writes them as a tar archive.
//!
//! Whatever the guest says, no name in the archive leaves its top, passes through a link or comes
//! twice, and the whole is no larger than the sandbox's disk.

use std::ffi::OsStr;
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use aws_lc_rs::digest::{Context as Hasher, SHA256, digest};
use bytes::{Buf, Bytes};
use lazaret_guest_protocol::files::{Item, Kind, Piece, Selection, WORKSPACE};
use tar::{Builder, EntryType, Header};
use tokio::sync::mpsc::Receiver;

use super::manifest::{Manifest, shown};
use crate::outcome::{printable, size};

const WHITEOUT: &[u8] = b".wh.";
const FOLDER: &str = "folder";
const FILE: &str = "file";
const LONGEST_PATH: usize = 4096;
/// What the host keeps in memory for each entry besides its name, and for all of them.
const ENTRY_MEMORY: usize = 160;
const MOST_MEMORY: usize = 64 << 20;
/// A sandbox may be this far over its limit before it is stopped.
const MARGIN: u64 = 1 << 20;

pub(super) struct Packer {
    selection: Selection,
    disk: u64,
    pieces: Receiver<Piece>,
    manifest: Manifest,
    bytes: u64,
    memory: usize,
}

impl Packer {
    pub(super) fn new(selection: Selection, disk: u64, pieces: Receiver<Piece>) -> Self {
        Self { selection, disk, pieces, manifest: Manifest::default(), bytes: 0, memory: 0 }
    }

    pub(super) fn pack(mut self, output: impl Write) -> io::Result<Manifest> {
        let mut archive = Builder::new(output);
        loop {
            match self.pieces.blocking_recv() {
                Some(Piece::Item(item)) => self.add(item, &mut archive)?,
                Some(Piece::End(end)) => {
                    break end.map_err(|why| io::Error::other(printable(&why)))?;
                }
                Some(Piece::Data(_)) | None => return Err(out_of_turn()),
            }
        }
        archive.into_inner()?.flush()?;
        Ok(self.manifest)
    }

    fn add(&mut self, item: Item, archive: &mut Builder<impl Write>) -> io::Result<()> {
        self.check(&item)?;
        let Item { path, mode, modified, kind } = item;
        let (mut header, mode, name) = (Header::new_gnu(), mode & 0o777, as_path(&path));
        header.set_mode(mode);
        header.set_mtime(modified);
        header.set_uid(0);
        header.set_gid(0);
        header.set_size(0);
        let state = match kind {
            Kind::Folder => {
                header.set_entry_type(EntryType::Directory);
                archive.append_data(&mut header, name, io::empty())?;
                format!("{FOLDER} {mode:o}")
            }
            Kind::File(left) => {
                header.set_size(left);
                let (pieces, hasher) = (&mut self.pieces, Hasher::new(&SHA256));
                let mut content = Content { pieces, left, unread: Bytes::new(), hasher };
                archive.append_data(&mut header, name, &mut content)?;
                format!("{FILE} {mode:o} {}", hex::encode(content.hasher.finish()))
            }
            Kind::Link(text) => {
                header.set_entry_type(EntryType::Symlink);
                archive.append_link(&mut header, name, as_path(&text))?;
                format!("link {}", hex::encode(digest(&SHA256, &text)))
            }
            Kind::Alias(first) => {
                header.set_entry_type(EntryType::Link);
                archive.append_link(&mut header, name, as_path(&first))?;
                self.manifest.get(&first).unwrap_or_default().into()
            }
            Kind::Removed => {
                let base = name.file_name().unwrap_or_default().as_bytes();
                let whiteout = name.with_file_name(as_path(&[WHITEOUT, base].concat()));
                archive.append_data(&mut header, whiteout, io::empty())?;
                "removed".into()
            }
        };
        self.manifest.insert(&path, state);
        Ok(())
    }

    fn check(&mut self, Item { path, kind, .. }: &Item) -> io::Result<()> {
        let is = |path: &[u8], kind| self.manifest.get(path).is_some_and(|s| s.starts_with(kind));
        let folders =
            || as_path(path).ancestors().skip(1).map(|above| above.as_os_str().as_bytes());
        let in_a_folder = folders().next().is_some_and(|parent| is(parent, FOLDER));
        let placed = match &self.selection {
            Selection::Path(asked) => {
                in_a_folder || Path::new(asked).file_name() == Some(OsStr::from_bytes(path))
            }
            Selection::Workspace => {
                in_a_folder || WORKSPACE.iter().any(|top| path == top.as_bytes())
            }
            // A layer leaves out the folders that have not changed.
            Selection::Changes => {
                folders().all(|above| self.manifest.get(above).is_none() || is(above, FOLDER))
                    && !path.split(|&byte| byte == b'/').any(|part| part.starts_with(WHITEOUT))
            }
        };
        let (allowed, length, text) = match (kind, &self.selection) {
            (Kind::Folder, _) | (Kind::Removed, Selection::Changes) => (true, 0, 0),
            (Kind::File(length), _) => (true, *length, 0),
            (Kind::Link(text), _) => ((1..LONGEST_PATH).contains(&text.len()), 0, text.len()),
            (Kind::Alias(_), Selection::Path(_)) | (Kind::Removed, _) => (false, 0, 0),
            (Kind::Alias(first), _) => (is(first, FILE), 0, first.len()),
        };
        let named = path.len() < LONGEST_PATH && super::is_plain(path);
        if !(named && placed && allowed) || self.manifest.get(path).is_some() {
            let name = printable(&shown(path));
            return Err(io::Error::other(format!(
                "the sandbox sent `{name}`, which cannot be copied"
            )));
        }
        self.bytes = self.bytes.saturating_add(length);
        self.memory += ENTRY_MEMORY + shown(path).len() + text;
        if self.bytes > self.disk + MARGIN {
            let most = size(self.disk);
            return Err(io::Error::other(format!("the files hold more than {most} (limits.disk)")));
        }
        if self.memory > MOST_MEMORY {
            return Err(io::Error::other("there are too many files to copy"));
        }
        Ok(())
    }
}

/// The bytes of one file, as they arrive.
struct Content<'a> {
    pieces: &'a mut Receiver<Piece>,
    left: u64,
    unread: Bytes,
    hasher: Hasher,
}

impl Read for Content<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.unread.is_empty() && self.left > 0 {
            self.unread = match self.pieces.blocking_recv() {
                Some(Piece::Data(bytes)) if (1..=self.left).contains(&(bytes.len() as u64)) => {
                    bytes
                }
                Some(Piece::End(Err(why))) => return Err(io::Error::other(printable(&why))),
                _ => return Err(out_of_turn()),
            };
            self.left -= self.unread.len() as u64;
            self.hasher.update(&self.unread);
        }
        (&mut self.unread).reader().read(buffer)
    }
}

fn as_path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

fn out_of_turn() -> io::Error {
    io::Error::other("the sandbox sent a piece of a file out of turn")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn item(path: &'static str, kind: Kind) -> Piece {
        Piece::Item(Item { path: path.into(), mode: 0o4755, modified: 1, kind })
    }

    fn pack(selection: Selection, pieces: Vec<Piece>) -> Result<Vec<(String, u32)>, String> {
        let (sender, receiver) = tokio::sync::mpsc::channel(16);
        let all = [item("tmp", Kind::Folder)].into_iter().chain(pieces).chain([Piece::End(Ok(()))]);
        all.for_each(|piece| sender.try_send(piece).unwrap());
        let mut tar = Vec::new();
        Packer::new(selection, 4096, receiver).pack(&mut tar).map_err(|error| error.to_string())?;
        let mut archive = tar::Archive::new(tar.as_slice());
        let entries = archive.entries().unwrap().map(Result::unwrap);
        Ok(entries
            .map(|e| (e.path().unwrap().display().to_string(), e.header().mode().unwrap()))
            .collect())
    }

    #[test]
    fn no_name_from_a_guest_leaves_the_archives_top() {
        let link = || item("tmp/link", Kind::Link("/etc".into()));
        for selection in [Selection::Workspace, Selection::Path("/tmp".into()), Selection::Changes]
        {
            for pieces in [
                vec![item("../x", Kind::Folder)],
                vec![item("/tmp/x", Kind::Folder)],
                vec![item("tmp/..", Kind::Folder)],
                vec![item("tmp/a\0b", Kind::Folder)],
                vec![link(), item("tmp/link/passwd", Kind::File(0))],
                vec![link(), item("tmp/link", Kind::File(0))],
                vec![item("tmp/x", Kind::Alias("/etc/passwd".into()))],
                vec![link(), item("tmp/x", Kind::Alias("tmp/link".into()))],
            ] {
                let refusal = pack(selection.clone(), pieces).unwrap_err();
                assert!(refusal.contains("cannot be copied"), "{refusal}");
            }
        }
        assert!(pack(Selection::Workspace, vec![item("etc", Kind::Folder)]).is_err());
        assert!(pack(Selection::Workspace, vec![item("tmp/x", Kind::Removed)]).is_err());
        assert!(pack(Selection::Changes, vec![item("usr/.wh.bin", Kind::File(0))]).is_err());
        let layer = pack(Selection::Changes, vec![item("usr/bin", Kind::Removed)]).unwrap();
        assert_eq!(layer, [("tmp".into(), 0o755), ("usr/.wh.bin".into(), 0o755)]);
    }

    #[test]
    fn a_file_has_the_size_that_was_announced_and_fits_the_disk() {
        let data = |text: &'static str| Piece::Data(text.into());
        let file = |size| item("tmp/x", Kind::File(size));
        assert!(pack(Selection::Workspace, vec![file(3), data("a"), data("bc")]).is_ok());
        for pieces in
            [vec![file(3), data("ab")], vec![file(1), data("ab")], vec![file(1), data("")]]
        {
            assert!(pack(Selection::Workspace, pieces).unwrap_err().contains("out of turn"));
        }
        assert!(
            pack(Selection::Workspace, vec![file(u64::MAX)]).unwrap_err().contains("limits.disk")
        );
    }
}

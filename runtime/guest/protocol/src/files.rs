//! A tree of files on a stream, in either direction. A folder comes before what it holds.

use std::io::{self, Read};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::CHUNK;

/// The folders that an agent can write to, without their first slash.
pub const WORKSPACE: [&str; 4] = ["dev/shm", "in", "out", "tmp"];

/// What to export.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Selection {
    /// One file or folder, named by its last component.
    Path(String),
    /// What the folders of [`WORKSPACE`] hold, named from the root.
    Workspace,
    /// What a command has changed in a writable root, named from there.
    Changes,
}

/// One frame of a tree.
#[derive(Debug, Serialize, Deserialize)]
pub enum Piece {
    /// The next file, folder or link.
    Item(Item),
    /// Part of the file last announced.
    Data(Bytes),
    /// There is no more, or why not.
    End(Result<(), String>),
}

/// One entry of a tree.
#[derive(Debug, Serialize, Deserialize)]
pub struct Item {
    /// Its relative path.
    pub path: Bytes,
    /// Its permission bits.
    pub mode: u32,
    /// When it last changed, in seconds since 1970.
    pub modified: u64,
    /// What it is.
    pub kind: Kind,
}

/// What an [`Item`] is.
#[derive(Debug, Serialize, Deserialize)]
pub enum Kind {
    /// A folder.
    Folder,
    /// A file of this many bytes, which follow.
    File(u64),
    /// A symbolic link with this text.
    Link(Bytes),
    /// Another name for the file that came earlier with this path.
    Alias(Bytes),
    /// Something that is no longer there.
    Removed,
}

/// Exactly `size` bytes of `from`, in pieces that each fit a frame.
pub fn read_chunks(mut from: impl Read, size: u64) -> impl Iterator<Item = io::Result<Bytes>> {
    (0..size).step_by(CHUNK).map(move |done| -> io::Result<Bytes> {
        let mut chunk = vec![0_u8; (size - done).min(CHUNK as u64) as usize];
        from.read_exact(&mut chunk)?;
        Ok(chunk.into())
    })
}

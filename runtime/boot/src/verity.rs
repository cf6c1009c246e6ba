//! The hash tree by which Linux's dm-verity checks each block of a disk: format 1, SHA-256, no salt.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;

use aws_lc_rs::digest::{SHA256, digest};

use crate::error::{Error, failed};

/// A disk's hash tree.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Verity {
    /// The disk's length in blocks.
    pub blocks: u64,
    /// The hash that covers them all.
    pub root: [u8; 32],
    /// The levels from the top down, in whole blocks and with no superblock.
    pub tree: Vec<u8>,
}

impl Verity {
    /// The bytes in a block, of the disk and of the tree.
    pub const BLOCK: usize = 4096;

    /// Reads a whole disk.
    pub fn of(disk: &Path) -> Result<Self, Error> {
        let read = || {
            let file = File::open(disk)?;
            let size = file.metadata()?.len();
            if size == 0 || size % Self::BLOCK as u64 != 0 {
                return Err(io::Error::other("its size is not a whole number of blocks"));
            }
            let blocks = size / Self::BLOCK as u64;
            let mut level = hashes(BufReader::with_capacity(1 << 20, file), blocks)?;
            let mut levels = Vec::new();
            loop {
                if let Ok(root) = level.as_slice().try_into() {
                    levels.reverse();
                    return Ok(Self { blocks, root, tree: levels.concat() });
                }
                level.resize(level.len().next_multiple_of(Self::BLOCK), 0);
                let above = hashes(level.as_slice(), (level.len() / Self::BLOCK) as u64)?;
                levels.push(std::mem::replace(&mut level, above));
            }
        };
        read().map_err(failed("hash", disk))
    }
}

fn hashes(mut data: impl Read, blocks: u64) -> io::Result<Vec<u8>> {
    let (mut all, mut block) = (Vec::new(), [0; Verity::BLOCK]);
    for _ in 0..blocks {
        data.read_exact(&mut block)?;
        all.extend(digest(&SHA256, &block).as_ref());
    }
    Ok(all)
}

//! SquashFS's superblock and its tables of inodes, folders and owners.
//!
//! The layouts are those of `fs/squashfs/squashfs_fs.h` in Linux. Numbers are little-endian.

use std::io;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;

use super::{Content, Node};

pub(super) const SUPERBLOCK: u64 = 96;

const BLOCK_LOG: u16 = 16;
const BLOCK: u64 = 1 << BLOCK_LOG;
const RAW_BLOCK: u32 = 1 << 24;
const TABLE_BLOCK: usize = 8192;
const RAW_TABLE_BLOCK: u16 = 1 << 15;
const ENTRIES_IN_A_RUN: usize = 256;

/// A disk must name a compression even if it uses none, and every kernel has this one.
const ZLIB: u16 = 1;
/// Raw inodes, data, fragments and owners; no fragments; no extended attributes.
const FLAGS: u16 = 0x1 | 0x2 | 0x8 | 0x800 | 0x10 | 0x200;

const FOLDER: u16 = 1;
const FILE: u16 = 2;
const LINK: u16 = 3;
const LARGE_FOLDER: u16 = 8;
const LARGE_FILE: u16 = 9;

macro_rules! put {
    ($table:expr, $($number:expr),+) => {{ $($table.extend_from_slice(&$number.to_le_bytes());)+ }};
}

/// A place in a table: where its block starts on the disk, from the table's start, and the rest.
#[derive(Clone, Copy, Default)]
struct Place {
    block: u32,
    offset: u16,
}

impl Place {
    fn end_of(table: &[u8]) -> io::Result<Place> {
        let block = narrow(table.len() / TABLE_BLOCK * (TABLE_BLOCK + 2))?;
        Ok(Place { block, offset: narrow(table.len() % TABLE_BLOCK)? })
    }
}

/// The superblock, and the tables that follow the files' data at `start`.
pub(super) fn build(nodes: &[Node], start: u64) -> io::Result<(Vec<u8>, Vec<u8>)> {
    let count: u32 = narrow(nodes.len())?;
    let (mut inodes, mut listings) = (Vec::new(), Vec::new());
    let mut places = vec![Place::default(); nodes.len()];
    // Backwards, since a folder's listing needs the places of its children.
    for (index, node) in nodes.iter().enumerate().rev() {
        if let Some(place) = places.get_mut(index) {
            *place = Place::end_of(&inodes)?;
        }
        let number: u32 = narrow(index + 1)?;
        let begin = |inodes: &mut Vec<u8>, kind: u16| {
            put!(inodes, kind, node.mode, 0u16, 0u16, node.mtime, number)
        };
        match &node.content {
            Content::Folder { children } => {
                let (listing, before) = (Place::end_of(&listings)?, listings.len());
                let subfolders = list(nodes, &places, children.clone(), &mut listings)?;
                // The format counts three bytes for "." and "..", which are not stored.
                let size: u32 = narrow(listings.len() - before + 3)?;
                let parent: u32 = narrow(if index == 0 { nodes.len() } else { node.parent } + 1)?;
                begin(&mut inodes, LARGE_FOLDER);
                put!(
                    inodes,
                    subfolders + 2,
                    size,
                    listing.block,
                    parent,
                    0u16,
                    listing.offset,
                    u32::MAX
                );
            }
            Content::File { start, size } => {
                begin(&mut inodes, LARGE_FILE);
                // No holes, one link, no fragment and no extended attributes.
                put!(inodes, start, size, 0u64, 1u32, u32::MAX, 0u32, u32::MAX);
                for block in 0..size.div_ceil(BLOCK) {
                    put!(inodes, (size - block * BLOCK).min(BLOCK) as u32 | RAW_BLOCK);
                }
            }
            Content::Link { target } => {
                let target = target.as_os_str().as_bytes();
                begin(&mut inodes, LINK);
                put!(inodes, 1u32, narrow::<u32>(target.len())?);
                inodes.extend_from_slice(target);
            }
        }
    }

    let mut tables = Vec::new();
    let mut add = |table: &[u8]| {
        let at = start + tables.len() as u64;
        for block in table.chunks(TABLE_BLOCK) {
            put!(tables, block.len() as u16 | RAW_TABLE_BLOCK);
            tables.extend_from_slice(block);
        }
        at
    };
    let (inodes_at, listings_at, owners_at) =
        (add(&inodes), add(&listings), add(&0u32.to_le_bytes()));
    let owner_index_at = start + tables.len() as u64;
    put!(tables, owners_at);

    let root = places.first().copied().unwrap_or_default();
    let mut superblock = b"hsqs".to_vec();
    // No time, no fragments, one owner, and version 4.0.
    put!(superblock, count, 0u32, BLOCK as u32, 0u32, ZLIB, BLOCK_LOG, FLAGS, 1u16, 4u16, 0u16);
    put!(
        superblock,
        u64::from(root.block) << 16 | u64::from(root.offset),
        start + tables.len() as u64
    );
    // The tables of attributes and exports are absent, and that of fragments is empty.
    put!(superblock, owner_index_at, u64::MAX, inodes_at, listings_at, owners_at, u64::MAX);
    Ok((superblock, tables))
}

/// Appends a folder's listing, as runs of entries whose inodes share a block. Counts its subfolders.
fn list(
    nodes: &[Node],
    places: &[Place],
    children: Range<usize>,
    listings: &mut Vec<u8>,
) -> io::Result<u32> {
    let entries: Vec<_> =
        children.filter_map(|index| Some((index, nodes.get(index)?, places.get(index)?))).collect();
    let mut subfolders = 0;
    for run in
        entries.chunk_by(|a, b| a.2.block == b.2.block).flat_map(|run| run.chunks(ENTRIES_IN_A_RUN))
    {
        let Some((first, _, place)) = run.first() else { continue };
        put!(listings, narrow::<u32>(run.len() - 1)?, place.block, narrow::<u32>(first + 1)?);
        for (index, node, place) in run {
            let kind = match node.content {
                Content::Folder { .. } => FOLDER,
                Content::File { .. } => FILE,
                Content::Link { .. } => LINK,
            };
            subfolders += u32::from(kind == FOLDER);
            let name = node.name.as_bytes();
            put!(
                listings,
                place.offset,
                narrow::<u16>(index - first)?,
                kind,
                narrow::<u16>(name.len() - 1)?
            );
            listings.extend_from_slice(name);
        }
    }
    Ok(subfolders)
}

fn narrow<T: TryFrom<usize>>(number: usize) -> io::Result<T> {
    T::try_from(number).map_err(|_| io::Error::other("the tree has too many entries for one disk"))
}

//! The list of hand-off blocks (the TD HOB) in which QEMU tells the firmware of its memory.

use std::ops::Range;

use super::layout::{Kind, Layout};
use crate::Error;
use crate::bytes::put;

const MIB: u64 = 1 << 20;
/// From this size on, q35 keeps 2 GiB below 4 GiB and puts the rest above.
const SPLIT_FROM: u64 = 0xb000_0000;
const LOW: u64 = 2 << 30;
const HIGH: u64 = 4 << 30;

const HEAD: usize = 56;
const RESOURCE: usize = 48;
/// The block that ends the list is counted in its length, and is not measured.
const END: usize = 8;

const ACCEPTED: u8 = 0;
const UNACCEPTED: u8 = 7;

/// The part of the list that the firmware measures.
pub(super) fn list(layout: &Layout, memory: u64) -> Result<Vec<u8>, Error> {
    let ranges = ranges(layout, memory)?;
    let length = HEAD + ranges.len() * RESOURCE;
    let end = layout.only(Kind::HandOff)?.addresses.start + (length + END) as u64;
    let mut list = vec![0; HEAD];
    put(&mut list, 0, &[1, 0, HEAD as u8]);
    put(&mut list, 8, &[9]); // The version.
    put(&mut list, 48, &end.to_le_bytes());
    for (kind, range) in ranges {
        let mut block = [0; RESOURCE];
        put(&mut block, 0, &[3, 0, RESOURCE as u8]);
        put(&mut block, 24, &[kind]);
        put(&mut block, 28, &[7]); // Present, initialized and tested.
        put(&mut block, 32, &range.start.to_le_bytes());
        put(&mut block, 40, &(range.end - range.start).to_le_bytes());
        list.extend(block);
    }
    Ok(list)
}

/// All memory in order. Only what the firmware asked for is accepted already.
fn ranges(layout: &Layout, memory: u64) -> Result<Vec<(u8, Range<u64>)>, Error> {
    let low = if memory < SPLIT_FROM { memory } else { LOW };
    let top = HIGH.checked_add(memory - low).filter(|_| memory.is_multiple_of(MIB));
    let top = top.ok_or(Error::Memory(memory))?;
    let mut accepted: Vec<_> = (layout.sections.iter())
        .filter(|section| matches!(section.kind, Kind::HandOff | Kind::Scratch))
        .map(|section| section.addresses.clone())
        .collect();
    accepted.sort_by_key(|range| range.start);

    let (mut ranges, mut next) = (Vec::new(), 0);
    for range in accepted {
        if range.start < next {
            return Err(Error::Firmware("its sections for TDX overlap"));
        }
        ranges.push((UNACCEPTED, next..range.start));
        next = range.end;
        ranges.push((ACCEPTED, range));
    }
    if next > low {
        return Err(Error::Memory(memory));
    }
    ranges.extend([(UNACCEPTED, next..low), (UNACCEPTED, HIGH..top)]);
    ranges.retain(|(_, range)| !range.is_empty());
    Ok(ranges)
}

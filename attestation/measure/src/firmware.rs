//! The table at the end of an OVMF image, through which it tells QEMU how it must be loaded.

use crate::Error;
use crate::bytes::{Guid, array, guid, size_at, slice, u16_at, u32_at};

const FOOTER: Guid = guid(0x96b582de, 0x1fb2, 0x45f7, 0xbaea_a366c55a082d);
/// The reset vector follows the table.
const AFTER_TABLE: usize = 32;
/// An entry ends with its length and its GUID.
const TRAILER: usize = 18;
/// QEMU loads no image whose size is not a multiple of this.
const BLOCK: usize = 64 << 10;
/// The room for firmware below 4 GiB.
const LARGEST: usize = 16 << 20;
/// OVMF has under ten sections, of a few MiB together. These bound the work for any other image.
const MOST_SECTIONS: usize = 64;
pub(crate) const LARGEST_SECTION: u64 = LARGEST as u64;

pub(crate) struct Firmware<'a> {
    pub(crate) image: &'a [u8],
    entries: &'a [u8],
}

impl<'a> Firmware<'a> {
    pub(crate) fn parse(image: &'a [u8]) -> Result<Self, Error> {
        if image.is_empty() || image.len() > LARGEST || !image.len().is_multiple_of(BLOCK) {
            return Err(Error::Firmware("its size is not a multiple of 64 KiB, up to 16 MiB"));
        }
        match image.split_last_chunk::<AFTER_TABLE>().and_then(|(table, _)| last_entry(table)) {
            Some((_, FOOTER, entries)) => Ok(Self { image, entries }),
            _ => Err(Error::Firmware("it does not end with OVMF's table")),
        }
    }

    /// The image ends at 4 GiB.
    pub(crate) fn address(&self) -> u64 {
        (1 << 32) - self.image.len() as u64
    }

    pub(crate) fn entry(&self, wanted: Guid) -> Option<&'a [u8]> {
        let mut rest = self.entries;
        loop {
            let (before, name, data) = last_entry(rest)?;
            if name == wanted {
                return Some(data);
            }
            rest = before;
        }
    }

    /// The descriptions of memory, `N` bytes each, that the entry points to. Both vendors head
    /// theirs with a signature, a length, a version and a count.
    pub(crate) fn sections<const N: usize>(
        &self,
        entry: Guid,
        signature: [u8; 4],
    ) -> Option<&'a [[u8; N]]> {
        let from_end = size_at(self.entry(entry)?, 0)?;
        let list = self.image.get(self.image.len().checked_sub(from_end)?..)?;
        let count = size_at(list, 12).filter(|count| *count <= MOST_SECTIONS)?;
        if array(list, 0)? != signature || u32_at(list, 8)? != 1 {
            return None;
        }
        Some(slice(list.get(..size_at(list, 4)?)?, 16, count * N)?.as_chunks().0)
    }
}

/// What precedes the last entry, and that entry's name and data.
fn last_entry(table: &[u8]) -> Option<(&[u8], Guid, &[u8])> {
    let (body, trailer) = table.split_last_chunk::<TRAILER>()?;
    let length = usize::from(u16_at(trailer, 0)?).checked_sub(TRAILER)?;
    let (before, data) = body.split_at_checked(body.len().checked_sub(length)?)?;
    Some((before, array(trailer, 2)?, data))
}

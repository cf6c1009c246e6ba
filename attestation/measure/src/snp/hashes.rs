//! The table of hashes through which the measurement covers what the firmware boots.

use aws_lc_rs::digest::{SHA256, digest};

use super::{Page, Section};
use crate::bytes::{Guid, PAGE, guid, u32_at};
use crate::firmware::Firmware;
use crate::{Boot, Error};

const PLACE: Guid = guid(0x7255371f, 0x3a3b, 0x4b04, 0x927b_1da6efa8d454);
const TABLE: Guid = guid(0x9438d606, 0x4f22, 0x4cc9, 0xb479_a793d411fd21);
const COMMAND_LINE: Guid = guid(0x97d02dd8, 0xbd20, 0x4c94, 0xaa78_e7714d36ab2a);
const INITRD: Guid = guid(0x44baf731, 0x3a2f, 0x4bd7, 0x9af1_41e29169781d);
const KERNEL: Guid = guid(0x4de79437, 0xabd2, 0x427f, 0xb835_d5b172d2045b);

const ENTRY_LENGTH: u16 = 16 + 2 + 32;
const LENGTH: u16 = 16 + 2 + 3 * ENTRY_LENGTH;
const PADDED: u16 = LENGTH.next_multiple_of(16);

pub(super) fn table(boot: &Boot) -> Result<Vec<u8>, Error> {
    boot.check()?;
    let command_line = [boot.command_line.as_bytes(), &[0]].concat();
    let mut table = [TABLE.as_slice(), &LENGTH.to_le_bytes()].concat();
    for (name, bytes) in
        [(COMMAND_LINE, command_line.as_slice()), (INITRD, boot.initrd), (KERNEL, boot.kernel)]
    {
        table.extend(name);
        table.extend(ENTRY_LENGTH.to_le_bytes());
        table.extend(digest(&SHA256, bytes).as_ref());
    }
    table.resize(PADDED.into(), 0);
    Ok(table)
}

/// Where the firmware looks for the table. That must be on the page that is measured with it, or
/// the host could show the firmware one table and the verifier another.
pub(super) fn address(firmware: &Firmware, sections: &[Section]) -> Result<u64, Error> {
    let find = || {
        let place = firmware.entry(PLACE)?;
        let (address, room) = (u64::from(u32_at(place, 0)?), u32_at(place, 4)?);
        let mut measured = sections.iter().filter(|section| section.page == Page::Normal);
        let section = measured.next().filter(|section| section.size == PAGE as u64)?;
        let end = address.checked_sub(section.address)? + u64::from(PADDED);
        let fits = address != 0 && room >= PADDED.into() && end <= section.size;
        (fits && measured.next().is_none()).then_some(address)
    };
    find().ok_or(Error::NoKernelHashes)
}

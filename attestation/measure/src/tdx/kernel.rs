//! The kernel as UEFI sees it: a PE file, which is measured by its Authenticode hash.

use crate::Error;
use crate::bytes::{Digest, Guid, array, guid, sha384, size_at, slice, u16_at, u32_at};

const MEASUREMENT_PROTOCOL: Guid = guid(0x96751a3d, 0x72f4, 0x41a6, 0xa794_ed5d0e67ae6b);
const PE32_PLUS: u16 = 0x20b;
const SECTION_HEADER: usize = 40;
/// The place of the signatures among the data directories.
const SIGNATURES: u32 = 4;

/// Refuses a kernel that would leave RTMR2 empty, as those before Linux 6.9 do.
///
/// It is the kernel that measures its command line and its initial RAM disk. A guest that does not
/// can never match [`registers`](super::registers); this gives the reason before it is launched.
pub fn check_kernel(kernel: &[u8]) -> Result<(), Error> {
    // The stub is not compressed, and compilers spread the protocol's name over several instructions.
    let mut parts = MEASUREMENT_PROTOCOL.chunks(4);
    if parts.all(|part| kernel.windows(4).rev().any(|bytes| bytes == part)) {
        return Ok(());
    }
    Err(Error::KernelTooOld)
}

/// QEMU hands the file over as it is, in `etc/boot/kernel`.
pub(super) fn hash(kernel: &[u8]) -> Result<Digest, Error> {
    let parts = parts(kernel).ok_or(Error::Kernel("it has no EFI stub, or is damaged"))?;
    Ok(sha384(&parts))
}

/// Everything but the checksum, the signatures and the entry that points to them.
fn parts(file: &[u8]) -> Option<Vec<&[u8]>> {
    let pe = size_at(file, 0x3c).filter(|at| *at < file.len())?;
    let optional = pe + 24;
    if (array(file, 0)?, array(file, pe)?, u16_at(file, optional)?)
        != (*b"MZ", *b"PE\0\0", PE32_PLUS)
    {
        return None;
    }
    let headers = file.get(..size_at(file, optional + 60)?)?;
    let (checksum, entry) = (optional + 64, optional + 112 + SIGNATURES as usize * 8);
    let mut parts = vec![headers.get(..checksum)?];
    let mut signatures = 0;
    if u32_at(headers, optional + 108)? > SIGNATURES {
        signatures = size_at(headers, entry + 4)?;
        parts.extend([headers.get(checksum + 4..entry)?, headers.get(entry + 8..)?]);
    } else {
        parts.push(headers.get(checksum + 4..)?);
    }

    let table = optional + usize::from(u16_at(headers, pe + 20)?);
    let mut sections =
        slice(headers, table, usize::from(u16_at(headers, pe + 6)?) * SECTION_HEADER)?
            .chunks(SECTION_HEADER)
            .map(|section| Some((size_at(section, 20)?, size_at(section, 16)?)))
            .collect::<Option<Vec<_>>>()?;
    sections.retain(|(_, size)| *size > 0);
    sections.sort_by_key(|(start, _)| *start);
    let mut next = headers.len();
    for (start, size) in sections {
        // A gap would go unmeasured, and overlaps could multiply the work. Linux makes neither.
        if start != next {
            return None;
        }
        parts.push(slice(file, start, size)?);
        next += size;
    }
    parts.push(file.get(next..file.len().checked_sub(signatures)?)?);
    Some(parts)
}

//! The memory that TDX firmware asks to start with, and the MRTD that adding it gives.

use std::ops::Range;

use aws_lc_rs::digest::{Context, SHA384};

use crate::Error;
use crate::bytes::{Digest, Guid, PAGE, array, finish, guid, put, size_at, slice, u32_at};
use crate::firmware::{Firmware, LARGEST_SECTION};

const METADATA: Guid = guid(0xe47a6535, 0x984a, 0x4798, 0x865e_4685a7bf8ec2);
/// The attribute that has a section's contents measured, and not only its addresses.
const EXTEND: u32 = 1;
/// The TDX module measures a page in pieces of this size.
const PIECE: usize = 256;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Code,
    Variables,
    HandOff,
    Scratch,
}

pub(super) struct Section<'a> {
    pub(super) kind: Kind,
    pub(super) addresses: Range<u64>,
    /// Where `contents` begin in the image.
    pub(super) offset: usize,
    pub(super) contents: &'a [u8],
}

pub(super) struct Layout<'a> {
    pub(super) sections: Vec<Section<'a>>,
}

impl<'a> Layout<'a> {
    pub(super) fn parse(image: &'a [u8]) -> Result<Self, Error> {
        let firmware = Firmware::parse(image)?;
        let sections: Vec<_> = firmware
            .sections(METADATA, *b"TDVF")
            .ok_or(Error::Firmware("it does not describe its memory for TDX"))?
            .iter()
            .map(|fields| section(&firmware, fields))
            .collect::<Option<_>>()
            .ok_or(Error::Firmware("a section for TDX is misplaced, huge or of an unknown type"))?;
        // Bytes outside every section could change without changing a register.
        let mut filled: Vec<_> = sections.iter().filter(|it| !it.contents.is_empty()).collect();
        filled.sort_by_key(|it| it.offset);
        let after = |at, it: &Section<'_>| (it.offset == at).then(|| at + it.contents.len());
        if filled.into_iter().try_fold(0, after) != Some(image.len()) {
            return Err(Error::Firmware("its sections for TDX do not cover it"));
        }
        Ok(Self { sections })
    }

    pub(super) fn only(&self, kind: Kind) -> Result<&Section<'a>, Error> {
        let mut found = self.sections.iter().filter(|section| section.kind == kind);
        match (found.next(), found.next()) {
            (Some(section), None) => Ok(section),
            _ => Err(Error::Firmware("it needs one section for variables and one for QEMU's list")),
        }
    }

    /// KVM adds a page and measures it before it turns to the next.
    pub(super) fn mrtd(&self) -> Digest {
        let mut hash = Context::new(&SHA384);
        for section in &self.sections {
            let measured = if section.kind == Kind::Code { section.contents } else { &[] };
            let mut pieces = measured.chunks(PIECE);
            for page in section.addresses.clone().step_by(PAGE) {
                hash.update(&operation(b"MEM.PAGE.ADD", page));
                for (address, piece) in (page..page + PAGE as u64).step_by(PIECE).zip(&mut pieces) {
                    hash.update(&operation(b"MR.EXTEND", address));
                    hash.update(piece);
                }
            }
        }
        finish(hash)
    }
}

fn section<'a>(firmware: &Firmware<'a>, fields: &[u8; 32]) -> Option<Section<'a>> {
    let offset = size_at(fields, 0)?;
    let contents = slice(firmware.image, offset, size_at(fields, 4)?)?;
    let start = u64::from_le_bytes(array(fields, 8)?);
    let size = u64::from_le_bytes(array(fields, 16)?);
    let kind = match (u32_at(fields, 24)?, u32_at(fields, 28)?) {
        (0, EXTEND) => Kind::Code,
        (1, 0) => Kind::Variables,
        (2, 0) => Kind::HandOff,
        (3, 0) => Kind::Scratch,
        _ => return None,
    };
    let filled = match kind {
        Kind::Code | Kind::Variables => contents.len() as u64 == size,
        Kind::HandOff | Kind::Scratch => contents.is_empty(),
    };
    let sized = (1..=LARGEST_SECTION).contains(&size) && (start | size).is_multiple_of(PAGE as u64);
    let addresses = start..start.checked_add(size)?;
    (filled && sized).then_some(Section { kind, addresses, offset, contents })
}

fn operation(name: &[u8], address: u64) -> [u8; 128] {
    let mut record = [0; 128];
    put(&mut record, 0, name);
    put(&mut record, 16, &address.to_le_bytes());
    record
}

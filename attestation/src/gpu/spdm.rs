//! Reads a GPU's report: an SPDM 1.1 GET_MEASUREMENTS request, then its signed response.

use std::collections::BTreeMap;

use super::{DriverVersion, Mode, VbiosVersion};
use crate::{Code, Reason, reason::require};

/// SPDM 1.1, GET_MEASUREMENTS, signed, all blocks.
pub(super) const REQUEST: [u8; 4] = [0x11, 0xe0, 0x01, 0xff];
const RESPONSE: [u8; 2] = [0x11, 0x60];
const DMTF_FORMAT: u8 = 1;
const SIGNATURE_LEN: usize = 96;
const NVDEC0_OFF: u8 = 0x55;

/// NVIDIA's fields in the response's opaque data.
#[derive(Clone, Copy, Debug)]
pub(super) enum Field {
    Driver = 3,
    Vbios = 6,
    Nvdec0 = 11,
    ChipSku = 15,
    Project = 17,
    ProjectSku = 18,
    Fwid = 20,
    Chip = 35,
    Mode = 36,
}

pub(super) struct Report<'a> {
    pub(super) nonce: [u8; 32],
    /// By a manifest's numbering, which is one below SPDM's.
    pub(super) measurements: BTreeMap<u8, &'a [u8]>,
    fields: BTreeMap<u16, &'a [u8]>,
    pub(super) signed: &'a [u8],
    pub(super) signature: &'a [u8],
}

impl<'a> Report<'a> {
    pub(super) fn parse(bytes: &'a [u8]) -> Result<Self, Reason> {
        require!(
            bytes.starts_with(&REQUEST),
            EvidenceUnsupported,
            "a GPU's report must start with an SPDM 1.1 request for all measurements, signed"
        );
        Self::read(bytes).ok_or_else(|| {
            Reason::new(Code::EvidenceMalformed, "a GPU's report is cut short or malformed")
        })
    }

    fn read(bytes: &'a [u8]) -> Option<Self> {
        let mut rest = bytes.get(REQUEST.len()..)?;
        let nonce = take(&mut rest)?;
        let [_slot, version, code, _, _, blocks, low, middle, high] = take(&mut rest)?;
        let length = u32::from_le_bytes([low, middle, high, 0]).try_into().ok()?;
        let measurements = read_measurements(rest.split_off(..length)?)?;
        let _responder_nonce: [u8; 32] = take(&mut rest)?;
        let fields = read_fields(take_sized(&mut rest)?)?;
        let signed = bytes.get(..bytes.len() - rest.len())?;
        let signature = rest.split_off(..SIGNATURE_LEN)?;

        let is_sound = [version, code] == RESPONSE
            && measurements.len() == usize::from(blocks)
            && rest.iter().all(|byte| *byte == 0 || byte.is_ascii_whitespace());
        is_sound.then_some(Self { nonce, measurements, fields, signed, signature })
    }

    pub(super) fn field(&self, field: Field) -> Option<&'a [u8]> {
        self.fields.get(&(field as u16)).copied()
    }

    /// A text field. These become parts of URLs, so only letters, digits and dots pass.
    pub(super) fn text(&self, field: Field) -> Result<&'a str, Reason> {
        let text = self.field(field).and_then(|bytes| str::from_utf8(bytes).ok());
        text.map(|text| text.trim_end_matches('\0'))
            .filter(|text| is_name(text))
            .ok_or_else(|| unreadable(field))
    }

    pub(super) fn driver(&self) -> Result<DriverVersion, Reason> {
        self.text(Field::Driver)?.parse().map_err(|_| unreadable(Field::Driver))
    }

    pub(super) fn vbios(&self) -> Result<VbiosVersion, Reason> {
        match self.field(Field::Vbios) {
            Some(&[d, c, b, a, oem, _, _, _]) => Ok(VbiosVersion([a, b, c, d, oem])),
            _ => Err(unreadable(Field::Vbios)),
        }
    }

    /// NVIDIA's C++ SDK swaps the first two values. These are the ones that fit real H100s, which
    /// report 0 and have no MPT.
    pub(super) fn mode(&self) -> Result<Mode, Reason> {
        let Some(flag) = self.field(Field::Mode) else { return Ok(Mode::Unstated) };
        match flag.split_first().filter(|(_, high)| high.iter().all(|byte| *byte == 0)) {
            Some((0, _)) => Ok(Mode::Spt),
            Some((1, _)) => Ok(Mode::Mpt),
            Some((2, _)) => Ok(Mode::Ppcie),
            _ => Err(unreadable(Field::Mode)),
        }
    }

    pub(super) fn nvdec0_is_off(&self) -> bool {
        self.field(Field::Nvdec0) == Some(&[NVDEC0_OFF])
    }
}

pub(super) fn is_name(text: &str) -> bool {
    (1..=32).contains(&text.len()) && text.bytes().all(|c| c == b'.' || c.is_ascii_alphanumeric())
}

fn unreadable(field: Field) -> Reason {
    let message = format!("a GPU's report has no usable {field:?} field ({})", field as u16);
    Reason::new(Code::EvidenceMalformed, message)
}

fn read_measurements(mut record: &[u8]) -> Option<BTreeMap<u8, &[u8]>> {
    let mut measurements = BTreeMap::new();
    while !record.is_empty() {
        let [index, format] = take(&mut record)?;
        let mut block = take_sized(&mut record)?;
        let [_kind] = take(&mut block)?;
        let value = take_sized(&mut block)?;
        let is_repeat = measurements.insert(index.checked_sub(1)?, value).is_some();
        if is_repeat || format != DMTF_FORMAT || !block.is_empty() {
            return None;
        }
    }
    Some(measurements)
}

fn read_fields(mut opaque: &[u8]) -> Option<BTreeMap<u16, &[u8]>> {
    let mut fields = BTreeMap::new();
    while !opaque.is_empty() {
        let id = u16::from_le_bytes(take(&mut opaque)?);
        if fields.insert(id, take_sized(&mut opaque)?).is_some() {
            return None;
        }
    }
    Some(fields)
}

fn take<const N: usize>(rest: &mut &[u8]) -> Option<[u8; N]> {
    rest.split_off(..N)?.try_into().ok()
}

fn take_sized<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = u16::from_le_bytes(take(rest)?);
    rest.split_off(..usize::from(length))
}

//! Little-endian fields at offsets that cannot be trusted, and the hash that both vendors use.

use aws_lc_rs::digest::{Context, SHA384};

pub(crate) const PAGE: usize = 4096;

pub(crate) type Digest = [u8; 48];
pub(crate) type Guid = [u8; 16];

/// A GUID as UEFI stores it, from the groups in which it is written. The last two are joined.
pub(crate) const fn guid(first: u32, second: u16, third: u16, rest: u64) -> Guid {
    let low = first as u128 | (second as u128) << 32 | (third as u128) << 48;
    (low | (rest.swap_bytes() as u128) << 64).to_le_bytes()
}

pub(crate) fn slice(bytes: &[u8], at: usize, length: usize) -> Option<&[u8]> {
    bytes.get(at..)?.get(..length)
}

pub(crate) fn array<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

pub(crate) fn u16_at(bytes: &[u8], at: usize) -> Option<u16> {
    array(bytes, at).map(u16::from_le_bytes)
}

pub(crate) fn u32_at(bytes: &[u8], at: usize) -> Option<u32> {
    array(bytes, at).map(u32::from_le_bytes)
}

/// A 32-bit offset or length.
pub(crate) fn size_at(bytes: &[u8], at: usize) -> Option<usize> {
    usize::try_from(u32_at(bytes, at)?).ok()
}

/// Writes as much of `value` at `at` as fits.
pub(crate) fn put(bytes: &mut [u8], at: usize, value: &[u8]) {
    bytes.iter_mut().skip(at).zip(value).for_each(|(to, from)| *to = *from);
}

pub(crate) fn sha384(parts: &[&[u8]]) -> Digest {
    let mut context = Context::new(&SHA384);
    parts.iter().for_each(|part| context.update(part));
    finish(context)
}

pub(crate) fn finish(context: Context) -> Digest {
    let mut digest = [0; 48];
    put(&mut digest, 0, context.finish().as_ref());
    digest
}

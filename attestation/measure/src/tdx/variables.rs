//! The UEFI variables that the firmware's image comes with.

use std::ops::Range;

use super::layout::{Kind, Layout};
use crate::Error;
use crate::bytes::{array, size_at, u16_at};

const STORE_HEADER: usize = 28;
const ERASED: u8 = 0xff;

/// The same firmware with no variables, and so with Secure Boot off. Its MRTD stays the same.
///
/// Debian enrols Microsoft's keys, under which no Linux kernel boots directly. The registers say
/// which kernel ran, which is more than a signature would.
pub fn without_secure_boot(firmware: &[u8]) -> Result<Vec<u8>, Error> {
    let layout = Layout::parse(firmware)?;
    let section = layout.only(Kind::Variables)?;
    let store = store(section.contents)?;
    let mut image = firmware.to_vec();
    image.iter_mut().skip(section.offset + store.start).take(store.len()).for_each(|byte| {
        *byte = ERASED;
    });
    Ok(image)
}

/// The volume that holds the variables. Any variable in it could change what else is measured.
pub(super) fn empty_volume<'a>(layout: &Layout<'a>) -> Result<&'a [u8], Error> {
    let volume = layout.only(Kind::Variables)?.contents;
    match volume.get(store(volume)?) {
        Some(store) if store.iter().all(|byte| *byte == ERASED) => Ok(volume),
        _ => Err(Error::SecureBoot),
    }
}

fn store(volume: &[u8]) -> Result<Range<usize>, Error> {
    let find = || {
        let header = usize::from(u16_at(volume, 48)?);
        let store = header + STORE_HEADER..header.checked_add(size_at(volume, header + 16)?)?;
        (array(volume, 40)? == *b"_FVH" && volume.get(store.clone()).is_some()).then_some(store)
    };
    find().ok_or(Error::Firmware("its store of variables is damaged"))
}

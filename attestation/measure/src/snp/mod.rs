//! The MEASUREMENT of an SEV-SNP guest: a chain of hashes over each page that QEMU hands to the
//! secure processor, which are the firmware, the pages it asks for, and each processor's state.

mod hashes;
mod vcpu;

pub use vcpu::Vcpu;

use crate::bytes::{Digest, Guid, PAGE, guid, put, sha384, u32_at};
use crate::firmware::{Firmware, LARGEST_SECTION};
use crate::{Boot, Error};

const METADATA: Guid = guid(0xdc886566, 0x984a, 0x4798, 0xa75e_5585a7bf67cc);
const RESET_BLOCK: Guid = guid(0x00f771de, 0x1a7e, 0x4fcb, 0x890e_68c77e2fb44e);
const RESET_VECTOR: u32 = 0xffff_fff0;
/// KVM gives every processor's state this address.
const STATE_ADDRESS: u64 = 0xffff_ffff_f000;
/// The limit of QEMU's q35 machine.
const MOST_VCPUS: u32 = 4096;

/// The measurement under QEMU with `kernel-hashes=on`, and no guest feature but SNP itself.
pub fn measurement(boot: &Boot, vcpus: u32, vcpu: Vcpu) -> Result<[u8; 48], Error> {
    if !(1..=MOST_VCPUS).contains(&vcpus) {
        return Err(Error::VcpuCount { count: vcpus, most: MOST_VCPUS });
    }
    let firmware = Firmware::parse(boot.firmware)?;
    let sections = sections(&firmware)?;
    let table_address = hashes::address(&firmware, &sections)?;
    let later_start = firmware
        .entry(RESET_BLOCK)
        .and_then(|block| u32_at(block, 0))
        .filter(|start| *start != 0)
        .ok_or(Error::Firmware("it does not say where further processors start"))?;
    let mut table_page = [0; PAGE];
    put(&mut table_page, table_address as usize % PAGE, &hashes::table(boot)?);

    let mut chain = Chain([0; 48]);
    for (address, page) in (firmware.address()..).step_by(PAGE).zip(firmware.image.chunks(PAGE)) {
        chain.add(Page::Normal, address, &sha384(&[page]));
    }
    for Section { address, size, page } in sections {
        let contents = if page == Page::Normal { sha384(&[&table_page]) } else { [0; 48] };
        for address in (address..address + size).step_by(PAGE) {
            chain.add(page, address, &contents);
        }
    }
    chain.add(Page::State, STATE_ADDRESS, &sha384(&[&vcpu.state(RESET_VECTOR)]));
    let later = sha384(&[&vcpu.state(later_start)]);
    for _ in 1..vcpus {
        chain.add(Page::State, STATE_ADDRESS, &later);
    }
    Ok(chain.0)
}

/// The guest address and the bytes of the table that QEMU writes, and against which the firmware
/// checks the kernel, the initial RAM disk and the command line.
pub fn hash_table(boot: &Boot) -> Result<(u64, Vec<u8>), Error> {
    let firmware = Firmware::parse(boot.firmware)?;
    Ok((hashes::address(&firmware, &sections(&firmware)?)?, hashes::table(boot)?))
}

/// The page types of SNP_LAUNCH_UPDATE.
#[derive(Clone, Copy, PartialEq)]
enum Page {
    Normal = 1,
    State = 2,
    Zero = 3,
    Secrets = 5,
    Cpuid = 6,
}

/// Memory that the firmware wants prepared. Only the kernel's hashes are on a normal page.
struct Section {
    address: u64,
    size: u64,
    page: Page,
}

fn sections(firmware: &Firmware) -> Result<Vec<Section>, Error> {
    let section = |fields: &[u8; 12]| {
        let (address, size) = (u64::from(u32_at(fields, 0)?), u64::from(u32_at(fields, 4)?));
        let page = match u32_at(fields, 8)? {
            1 | 4 => Page::Zero,
            2 => Page::Secrets,
            3 => Page::Cpuid,
            16 => Page::Normal,
            _ => return None,
        };
        let usable = (address | size).is_multiple_of(PAGE as u64) && size <= LARGEST_SECTION;
        usable.then_some(Section { address, size, page })
    };
    firmware
        .sections(METADATA, *b"ASEV")
        .ok_or(Error::Firmware("it does not describe its memory for SEV-SNP"))?
        .iter()
        .map(section)
        .collect::<Option<_>>()
        .ok_or(Error::Firmware("a section for SEV-SNP is misaligned, huge or of an unknown type"))
}

struct Chain(Digest);

impl Chain {
    /// Hashes the firmware ABI's PAGE_INFO, with no rights for the less privileged levels.
    fn add(&mut self, page: Page, address: u64, contents: &Digest) {
        let length_and_type = [0x70, 0, page as u8, 0, 0, 0, 0, 0];
        self.0 = sha384(&[&self.0, contents, &length_and_type, &address.to_le_bytes()]);
    }
}

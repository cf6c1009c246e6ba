//! What OVMF and then the kernel's EFI stub extend each RTMR with, in order.

use super::layout::Layout;
use super::{Acpi, hob, kernel, variables};
use crate::bytes::{Digest, Guid, guid, sha384};
use crate::{Boot, Error};

/// The SMBIOS table that a TDX guest must be given, with `-smbios file=`.
///
/// The firmware measures the table, and QEMU's own names the host's processor. This one holds a
/// description of the firmware and the end marker, after which the firmware reads no further.
pub const SMBIOS: &[u8] = b"\x00\x18\x00\x00\x01\x00\x00\xe8\x02\x00\
    \x08\x00\x00\x00\x00\x00\x00\x00\x00\x1c\x00\x00\xff\xff\
    Lazaret\x0001/01/2025\x00\x00\
    \x7f\x04\xff\xfe\x00\x00";

const GLOBAL: Guid = guid(0x8be4df61, 0x93ca, 0x11d2, 0xaa0d_00e098032b8c);
const SIGNATURE_DATABASE: Guid = guid(0xd719b2cb, 0x3d3a, 0x4596, 0xa3bc_dad00e67656f);
const DRIVER_VOLUME: Guid = guid(0x7cb8bdc9, 0xf8eb, 0x4f34, 0xaaea_3ee4af6516a1);
const BOOT_MENU: Guid = guid(0xeec25bdc, 0x67f2, 0x4d95, 0xb1d5_f81b2039d11d);

/// Active, hidden, and an application.
const BOOT_MENU_ATTRIBUTES: u32 = 0x109;
const NO_BOOT_MENU: &[u8] = &[0; 2];
/// What QEMU puts in its boot order for `-kernel`.
const QEMU_BOOT_ORDER: &[u8] = b"/rom@genroms/linuxboot_dma.bin\0";
const SEPARATOR: &[u8] = &[0; 4];

/// The digests behind [`Registers::rtmr`](super::Registers::rtmr). Where a guest's register differs,
/// holding these against its event log shows why.
pub fn events(boot: &Boot, memory: u64, acpi: &Acpi) -> Result<[Vec<[u8; 48]>; 3], Error> {
    boot.check()?;
    let layout = Layout::parse(boot.firmware)?;
    let machine = hashes(&[
        &hob::list(&layout, memory)?,
        variables::empty_volume(&layout)?,
        NO_BOOT_MENU,
        QEMU_BOOT_ORDER,
        &variable(GLOBAL, "SecureBoot", &[0]),
        &variable(GLOBAL, "PK", &[]),
        &variable(GLOBAL, "KEK", &[]),
        &variable(SIGNATURE_DATABASE, "db", &[]),
        &variable(SIGNATURE_DATABASE, "dbx", &[]),
        SEPARATOR,
        &acpi.loader,
        &acpi.rsdp,
        &acpi.tables,
        SMBIOS,
        &[0, 0], // BootOrder, which names only the option below.
        &boot_option(BOOT_MENU_ATTRIBUTES, "BootManagerMenuApp", BOOT_MENU),
    ]);
    let mut kernel = vec![kernel::hash(boot.kernel)?];
    kernel.extend(hashes(&[
        b"Calling EFI Application from Boot Option",
        SEPARATOR,
        b"Exit Boot Services Invocation",
        b"Exit Boot Services Returned with Success",
    ]));
    Ok([machine, kernel, handed_to_kernel(boot)?])
}

fn handed_to_kernel(boot: &Boot) -> Result<Vec<Digest>, Error> {
    // The firmware widens each byte, and its printing routine rewrites line ends.
    if !boot.command_line.bytes().all(|byte| byte.is_ascii_graphic() || byte == b' ') {
        return Err(Error::CommandLine("it is not all printable ASCII"));
    }
    Ok(match (boot.command_line, boot.initrd) {
        ("", []) => Vec::new(),
        (line, []) => hashes(&[&wide(&format!("{line}\0"))]),
        (line, initrd) => hashes(&[&wide(&format!("initrd=initrd {line}\0")), initrd]),
    })
}

fn hashes(events: &[&[u8]]) -> Vec<Digest> {
    events.iter().map(|event| sha384(&[event])).collect()
}

fn wide(text: &str) -> Vec<u8> {
    text.encode_utf16().flat_map(u16::to_le_bytes).collect()
}

/// A UEFI_VARIABLE_DATA.
fn variable(vendor: Guid, name: &str, value: &[u8]) -> Vec<u8> {
    let lengths = [name.len(), value.len()].map(|length| (length as u64).to_le_bytes());
    [&vendor, lengths.as_flattened(), &wide(name), value].concat()
}

/// An EFI_LOAD_OPTION for a program inside the firmware.
fn boot_option(attributes: u32, name: &str, file: Guid) -> Vec<u8> {
    let path =
        [&[4, 7, 20, 0], &DRIVER_VOLUME[..], &[4, 6, 20, 0], &file, &[0x7f, 0xff, 4, 0]].concat();
    let length = (path.len() as u16).to_le_bytes();
    [&attributes.to_le_bytes()[..], &length, &wide(name), &[0, 0], &path].concat()
}

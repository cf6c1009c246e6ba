//! Firmware and kernels, as they are read to predict a guest's measurements.

use std::sync::LazyLock;

use lazaret_measure::Boot;
use lazaret_measure::snp::{self, Vcpu};
use lazaret_measure::tdx::{self, Acpi};

use crate::{Parser, Seeds, words};

/// The first two bytes of an input give the place, from the end, of a byte that is then changed.
pub(crate) const PARSERS: &[Parser] =
    &[(firmwares, for_snp), (firmwares, for_tdx), (|| vec![[vec![0; 2], kernel()].concat()], pe)];

/// The headers of the volume of variables.
const HEAD: usize = 84;
const NO_TABLES: &Acpi = &Acpi { loader: Vec::new(), rsdp: Vec::new(), tables: Vec::new() };

fn patched(size: usize, patches: &[(usize, &[u8])]) -> Vec<u8> {
    let mut bytes = vec![0; size];
    patches.iter().for_each(|(at, patch)| bytes[*at..][..patch.len()].copy_from_slice(patch));
    bytes
}

/// An entry of OVMF's table.
fn entry(guid: u128, data: &[u8]) -> Vec<u8> {
    let mut guid = guid.to_be_bytes();
    [0..4, 4..6, 6..8].into_iter().for_each(|group| guid[group].reverse());
    [data, &(data.len() as u16 + 18).to_le_bytes(), &guid].concat()
}

/// The two ends of an image that serves both vendors.
fn firmwares() -> Seeds {
    let sev = words(&[40, 1, 2, 0x1000, 0x1000, 1, 0x2000, 0x1000, 16]);
    let sections = [
        [0, 0x1000, 0xffff_0000, 0, 0x1000, 0, 1, 0],
        [0x1000, 0xf000, 0xffff_1000, 0, 0xf000, 0, 0, 1],
        [0, 0, 0x1000, 0, 0x1000, 0, 2, 0],
        [0, 0, 0x2000, 0, 0x1000, 0, 3, 0],
    ];
    let tdx = [words(&[144, 1, 4]), words(sections.as_flattened())].concat();
    let entries = [
        entry(0xdc886566_984a_4798_a75e_5585a7bf67cc, &words(&[326])),
        entry(0xe47a6535_984a_4798_865e_4685a7bf8ec2, &words(&[286])),
        entry(0x00f771de_1a7e_4fcb_890e_68c77e2fb44e, &words(&[0xffff_0000])),
        entry(0x7255371f_3a3b_4b04_927b_1da6efa8d454, &words(&[0x2c00, 0x400])),
    ];
    let table = entry(0x96b582de_1fb2_45f7_baea_a366c55a082d, &entries.concat());
    let head = patched(HEAD, &[(40, b"_FVH"), (48, &[56]), (72, &[0, 1])]);
    vec![[&[0; 2], &head[..], b"ASEV", &sev, b"TDVF", &tdx, &table, &[0; 32]].concat()]
}

/// The smallest image that has these ends.
fn firmware(ends: &[u8]) -> Option<Vec<u8>> {
    let (head, tail) = ends.split_at_checked(HEAD)?;
    Some([head, &vec![0; (64_usize << 10).checked_sub(ends.len())?], tail].concat())
}

/// A bzImage with an EFI stub of two sections, and a signature.
fn kernel() -> Vec<u8> {
    let patches: [(usize, &[u8]); 10] = [
        (0, b"MZ"),
        (0x3c, &[0x40]),
        (0x40, b"PE\0\0\x64\x86\x02\0"),
        (0x54, &[160, 0, 0, 0, 0x0b, 0x02]),
        (0x58 + 60, &[0, 2]),
        (0x58 + 108, &[6]),
        (0x58 + 148, &[4]),
        (0xf8 + 16, &[8, 0, 0, 0, 0, 2]),
        (0x120 + 16, &[8, 0, 0, 0, 8, 2]),
        (0x202, b"HdrS"),
    ];
    patched(0x218, &patches)
}

fn boot<'a>(firmware: &'a [u8], kernel: &'a [u8]) -> Boot<'a> {
    Boot { firmware, kernel, initrd: b"a", command_line: "b" }
}

/// Gives the place of the changed byte if the measurement stays the same.
fn unmeasured<T: PartialEq>(
    from_end: &[u8; 2],
    mut file: Vec<u8>,
    measure: impl Fn(&[u8]) -> Option<T>,
) -> Option<Option<usize>> {
    let before = measure(&file)?;
    let at = file.len().checked_sub(usize::from(u16::from_le_bytes(*from_end)) + 1)?;
    file[at] ^= 1;
    Some((measure(&file) == Some(before)).then_some(at))
}

/// Every byte of firmware that is accepted is measured.
fn for_snp(input: &[u8]) -> Option<()> {
    let ((place, ends), kernel) = (input.split_first_chunk()?, kernel());
    let measure =
        |image: &[u8]| snp::measurement(&boot(image, &kernel), 2, Vcpu::from_signature(1)).ok();
    assert_eq!(unmeasured(place, firmware(ends)?, measure)?, None);
    Some(())
}

/// The same, once its variables are erased.
fn for_tdx(input: &[u8]) -> Option<()> {
    let ((place, ends), kernel) = (input.split_first_chunk()?, kernel());
    let image = tdx::without_secure_boot(&firmware(ends)?).ok()?;
    let measure = |image: &[u8]| tdx::registers(&boot(image, &kernel), 1 << 30, NO_TABLES).ok();
    assert_eq!(unmeasured(place, image, measure)?, None);
    Some(())
}

/// Only a kernel's checksum, its signatures and the entry for those go unmeasured.
fn pe(input: &[u8]) -> Option<()> {
    static IMAGE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        tdx::without_secure_boot(&firmware(&firmwares()[0][2..]).unwrap()).unwrap()
    });
    let (place, kernel) = input.split_first_chunk()?;
    let measure = |kernel: &[u8]| tdx::events(&boot(&IMAGE, kernel), 1 << 30, NO_TABLES).ok();
    if let Some(at) = unmeasured(place, kernel.into(), measure)? {
        let number = |at: usize| u32::from_le_bytes(*kernel[at..].first_chunk().unwrap()) as usize;
        let header = number(0x3c) + 24;
        let is_field = matches!(at.wrapping_sub(header), 64..68 | 144..152);
        assert!(is_field || at + number(header + 148) >= kernel.len(), "{at:#x}");
    }
    Some(())
}

//! Damaged input gives an error or another value, and never a panic.

use lazaret_measure::snp::{self, Vcpu};
use lazaret_measure::tdx;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::files::{AMD, Files, INTEL, acpi};

type Measure = fn(&Files) -> Option<Vec<u8>>;

fn snp(files: &Files) -> Option<Vec<u8>> {
    snp::measurement(&files.boot(), 2, Vcpu::from_signature(1)).ok().map(Vec::from)
}

fn tdx(files: &Files) -> Option<Vec<u8>> {
    let registers = tdx::registers(&files.boot(), 1 << 30, &acpi()).ok()?;
    Some([&registers.mrtd, registers.rtmr.as_flattened()].concat())
}

fn platforms() -> Option<[(Files, Measure); 2]> {
    Some([(Files::small(AMD)?, snp), (Files::small(INTEL)?.without_secure_boot(), tdx)])
}

/// Where the headers are, which is where damage can confuse a parser.
fn structured(files: &Files, random: &mut SmallRng) -> usize {
    let image = &files.firmware;
    let tail = image.len() - 4096;
    let after = |text: &[u8]| tail + image[tail..].windows(4).position(|at| at == text).unwrap();
    match random.random_range(0..4) {
        0 => random.random_range(0..128),
        1 => after(b"ASEV") + random.random_range(0..100),
        2 => after(b"TDVF") + random.random_range(0..208),
        _ => image.len() - random.random_range(1..200),
    }
}

#[test]
fn any_changed_byte_changes_the_result() {
    let Some(platforms) = platforms() else { return };
    let mut random = SmallRng::seed_from_u64(1);
    for (mut files, measure) in platforms {
        let before = measure(&files).unwrap();
        for round in 0..60 {
            let header = structured(&files, &mut random);
            let (part, at): (fn(&mut Files) -> &mut Vec<u8>, _) = match round % 6 {
                0 => (|files| &mut files.firmware, random.random_range(0..files.firmware.len())),
                1 => (|files| &mut files.initrd, random.random_range(0..files.initrd.len())),
                // Past the checksum, which UEFI leaves out.
                2 => (|files| &mut files.kernel, random.random_range(0x9c..files.kernel.len())),
                _ => (|files| &mut files.firmware, header),
            };
            let bit = 1 << random.random_range(0..8);
            part(&mut files)[at] ^= bit;
            assert_ne!(measure(&files).as_ref(), Some(&before), "round {round}, byte {at:#x}");
            part(&mut files)[at] ^= bit;
        }
    }
}

#[test]
fn damaged_firmware_never_panics() {
    let Some(platforms) = platforms() else { return };
    let mut random = SmallRng::seed_from_u64(2);
    for (whole, measure) in platforms {
        for _ in 0..60 {
            let mut files = whole.clone();
            let at = structured(&files, &mut random).min(files.firmware.len() - 8);
            let length = random.random_range(1..=8);
            files.firmware[at..at + length].fill([0, 0x7f, 0xf0, 0xff][random.random_range(0..4)]);
            measure(&files);
            let _ = tdx::without_secure_boot(&files.firmware);
        }
        for length in [0, 1, 49, 64 << 10, whole.firmware.len() - 1] {
            let (start, _) = whole.firmware.split_at(length);
            let (_, end) = whole.firmware.split_at(whole.firmware.len() - length);
            assert_eq!(measure(&Files { firmware: start.to_vec(), ..whole.clone() }), None);
            measure(&Files { firmware: end.to_vec(), ..whole.clone() });
        }
    }
}

#[test]
fn a_damaged_kernel_never_panics() {
    let Some(mut files) = Files::small(INTEL).map(Files::without_secure_boot) else { return };
    let (whole, mut random) = (files.kernel.clone(), SmallRng::seed_from_u64(3));
    for round in 0..200 {
        files.kernel.clone_from(&whole);
        let at = random.random_range(0x3c..0x148);
        files.kernel[at..at + random.random_range(1..=4)].fill([0, 1, 0xff][round % 3]);
        files.kernel.truncate(random.random_range(0..2 * whole.len()));
        let _ = tdx::events(&files.boot(), 1 << 30, &acpi());
    }
}

//! The event log that Debian's real firmware and kernel write, without TDX.
//!
//! One driver does all measuring after the firmware's first phase, and it starts only in a TDX guest.
//! In a copy of the firmware that check is disarmed, and its calls to the TDX module do nothing. So
//! this fails when a new firmware, QEMU or kernel measures something that we do not expect.

use std::io::{Read, Write};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use lazaret_measure::tdx::{Acpi, SMBIOS, check_kernel, events};
use liblzma::stream::{LzmaOptions, Stream};

use crate::files::{Files, INTEL, cached, logged};
use crate::rehearsal::{PATIENCE, QEMU, arguments};

/// The GUIDs of a compressed section and of the driver TdTcg2Dxe, as they are stored.
const LZMA: &[u8] = b"\x98\x58\x4e\xee\x14\x39\x59\x42\x9d\x6e\xdc\x7b\xd7\x94\x03\xcf";
const DRIVER: &[u8] = b"\x1e\x22\x62\xf0\x07\xc6\xc2\x44\xb0\xb4\xc3\x88\x63\x31\xd3\x51";
const TDCALL: &[u8] = b"\x66\x0f\x01\xcc";
const SUCCEED: &[u8] = b"\x31\xc0\x90\x90";
/// The first phase extends this many digests, which are not in the log here.
const EARLY: usize = 4;

fn find(bytes: &[u8], wanted: &[u8]) -> Option<usize> {
    bytes.windows(wanted.len()).position(|found| found[0] == wanted[0] && found == wanted)
}

fn size(field: &[u8]) -> usize {
    u32::from_le_bytes([field[0], field[1], field[2], 0]) as usize
}

fn unlock(mut image: Vec<u8>) -> Vec<u8> {
    let section = find(&image, LZMA).unwrap() - 4;
    let (file, start) = (section - 24, section + 24);
    let mut volumes = Vec::new();
    let packed = &image[start..section + size(&image[section..])];
    let decoder = Stream::new_lzma_decoder(u64::MAX).unwrap();
    liblzma::read::XzDecoder::new_stream(packed, decoder).read_to_end(&mut volumes).unwrap();

    let at = find(&volumes, DRIVER).unwrap();
    let length = size(&volumes[at + 20..]);
    let driver = &mut volumes[at..at + length];
    while let Some(call) = find(driver, TDCALL) {
        driver[call..call + 4].copy_from_slice(SUCCEED);
    }
    // It compares CPUID leaf 0x21, which is all zeros here, with "IntelTDX    ".
    let check = find(driver, b"lTDX").unwrap() - 16;
    for word in [b"Inte", b"lTDX", b"    "] {
        let at = check + find(&driver[check..], word).unwrap();
        driver[at..at + 4].fill(0);
    }

    // A TDX guest does not load the second volume of drivers, so its files go.
    let second = at + find(&volumes[at..], b"_FVH\xff\xfe").unwrap() - 40;
    let end = second + size(&volumes[second + 32..]);
    let files = second + (72 + size(&volumes[second + 72 + 20..])).next_multiple_of(8);
    volumes[files..end].fill(0xff);

    let encoder = Stream::new_lzma_encoder(&LzmaOptions::new_preset(0).unwrap()).unwrap();
    let mut encoder = liblzma::write::XzEncoder::new_stream(Vec::new(), encoder);
    encoder.write_all(&volumes).unwrap();
    let mut packed = encoder.finish().unwrap();
    packed[5..13].copy_from_slice(&(volumes.len() as u64).to_le_bytes());
    let old_end = file + size(&image[file + 20..]);
    image[start..old_end].fill(0xff);
    image[start..start + packed.len()].copy_from_slice(&packed);
    image[section..section + 3].copy_from_slice(&(packed.len() + 24).to_le_bytes()[..3]);
    image[file + 20..file + 23].copy_from_slice(&(packed.len() + 48).to_le_bytes()[..3]);
    let summed = image[file..file + 16].iter().chain(&image[file + 18..file + 23]);
    image[file + 16] = summed.fold(0, |sum: u8, byte| sum.wrapping_sub(*byte));
    image
}

struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[test]
fn the_real_firmware_and_kernel_log_the_expected_events() {
    let (Some(qemu), Some(files)) = (cached(QEMU), Files::real(INTEL)) else { return };
    // With so little memory the kernel fails, and so ends QEMU, soon after it leaves the firmware.
    let command_line = "panic=-1 mem=16M".into();
    let files = Files { command_line, ..files.without_secure_boot() };
    let folder = tempfile::tempdir().unwrap();
    let path = |name| folder.path().join(name);
    for (name, bytes) in [
        ("firmware", files.firmware.as_slice()),
        ("unlocked", &unlock(files.firmware.clone())),
        ("kernel", &files.kernel),
        ("initrd", &files.initrd),
        ("smbios", SMBIOS),
    ] {
        std::fs::write(path(name), bytes).unwrap();
    }
    let acpi = Acpi::rehearse(&qemu, &arguments(&path("firmware"), ""), PATIENCE).unwrap();

    let launch = "-kernel kernel -initrd initrd -smbios file=smbios -global max-x86_64-cpu.level=0x21 \
        -object memory-backend-file,id=ram,size=512M,mem-path=ram,share=on -machine memory-backend=ram";
    let mut command = Command::new(qemu);
    command.args(arguments(&path("unlocked"), launch)).args(["-append", &files.command_line]);
    let mut running = Running(command.current_dir(&folder).spawn().unwrap());
    let start = Instant::now();
    while running.0.try_wait().unwrap().is_none() {
        assert!(start.elapsed() < PATIENCE, "the guest did not end");
        std::thread::sleep(Duration::from_millis(50));
    }

    let memory = std::fs::File::open(path("ram")).unwrap();
    let read = |at: u64, length: usize| {
        let mut bytes = vec![0; length];
        std::os::unix::fs::FileExt::read_exact_at(&memory, &mut bytes, at).unwrap();
        bytes
    };
    let mut pages = (0..512 << 8).rev().map(|page| page << 12);
    let log = pages.find(|page| read(page + 32, 15) == b"Spec ID Event03").expect("an event log");
    let [machine, kernel, handed] = logged(&read(log, 16 << 10));

    let expected = events(&files.boot(), 512 << 20, &acpi).unwrap();
    assert_eq!(machine, expected[0][EARLY..]);
    assert_eq!(kernel, expected[1]);
    let measures = check_kernel(&files.kernel).is_ok();
    assert_eq!(handed, if measures { &expected[2][..] } else { &[] });
}

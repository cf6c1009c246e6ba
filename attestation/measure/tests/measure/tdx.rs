//! TDX, against the event log of a real guest.

use lazaret_measure::Error;
use lazaret_measure::tdx::{events, registers};
use lazaret_testkit::shared;

use crate::files::{Files, INTEL, acpi, logged};

const GIB: u64 = 1 << 30;

/// The guest had an older OVMF and another kernel, so only what does not depend on those compares.
#[test]
fn events_equal_those_that_real_hardware_recorded() {
    let Some(log) = shared("evidence/tdx-v4-live-ccel/ccel.bin") else { return };
    let Some(mut files) = Files::small(INTEL).map(Files::without_secure_boot) else { return };
    // That guest had 2 GiB, and one section of its firmware began a page later.
    let [ours, theirs] = [[0x81_0000_u64, 0x1_0000], [0x81_1000, 0xf000]]
        .map(|section| section.map(u64::to_le_bytes).concat());
    let at = files.firmware.windows(16).rposition(|section| section == ours).unwrap();
    files.firmware[at..at + 16].copy_from_slice(&theirs);

    let recorded = logged(&std::fs::read(log).unwrap());
    let ours = events(&files.boot(), 2 * GIB, &acpi()).unwrap();
    assert_eq!(ours[0][0], recorded[0][0], "the list of memory");
    assert_eq!(ours[0][1], recorded[0][1], "the volume of variables");
    assert_eq!(ours[0][5..10], recorded[0][3..8], "the keys of Secure Boot");
    assert_eq!(ours[1][1..], recorded[1][1..], "the steps of the boot");
}

#[test]
fn each_input_reaches_its_own_register() {
    let Some(files) = Files::small(INTEL).map(Files::without_secure_boot) else { return };
    let before = registers(&files.boot(), GIB, &acpi()).unwrap();
    let changed = |change: fn(&mut Files), memory| {
        let mut files = files.clone();
        change(&mut files);
        let after = registers(&files.boot(), memory, &acpi()).unwrap();
        let rtmr = |index: usize| after.rtmr[index] != before.rtmr[index];
        [after.mrtd != before.mrtd, rtmr(0), rtmr(1), rtmr(2)].map(u8::from)
    };
    assert_eq!(changed(|files| files.firmware[2 << 20] ^= 1, GIB), [1, 0, 0, 0]);
    assert_eq!(changed(|_| {}, 4 * GIB), [0, 1, 0, 0]);
    assert_eq!(changed(|files| files.kernel.push(0), GIB), [0, 0, 1, 0]);
    assert_eq!(changed(|files| files.initrd.clear(), GIB), [0, 0, 0, 1]);
    assert_eq!(changed(|files| files.command_line.push(' '), GIB), [0, 0, 0, 1]);
}

#[test]
fn what_could_never_be_reported_is_refused() {
    let Some(enrolled) = Files::small(INTEL) else { return };
    let error = |files: &Files, memory| registers(&files.boot(), memory, &acpi()).unwrap_err();
    assert!(matches!(error(&enrolled, GIB), Error::SecureBoot));
    let files = enrolled.without_secure_boot();
    for memory in [0, 1 << 20, GIB + 1, u64::MAX << 20] {
        assert!(matches!(error(&files, memory), Error::Memory(_)), "{memory}");
    }
    for line in ["two\nlines", "é"] {
        let files = Files { command_line: line.into(), ..files.clone() };
        assert!(matches!(error(&files, GIB), Error::CommandLine(_)));
    }
    let mut stubless = files.clone();
    stubless.kernel[0] = 0;
    assert!(matches!(error(&stubless, GIB), Error::Kernel(_)));
    let swapped = Files { firmware: files.kernel.clone(), ..files };
    assert!(matches!(error(&swapped, GIB), Error::Firmware(_)));
}

#[test]
fn sections_that_overlap_and_so_leave_bytes_out_are_refused() {
    let Some(mut files) = Files::small(INTEL).map(Files::without_secure_boot) else { return };
    let is_table = |head: &[u8]| head[..4] == *b"TDVF" && head[8..] == 1_u32.to_le_bytes();
    let at = files.firmware.windows(12).rposition(is_table).unwrap() + 16;
    let offset = u32::from_le_bytes(files.firmware[at..at + 4].try_into().unwrap());
    files.firmware[at..at + 4].copy_from_slice(&(offset - 16).to_le_bytes());
    let error = registers(&files.boot(), GIB, &acpi()).unwrap_err();
    assert!(error.to_string().contains("do not cover it"), "{error}");
}

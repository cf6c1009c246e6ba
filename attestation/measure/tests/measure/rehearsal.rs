//! Reading the ACPI tables from the real QEMU.

use std::path::{Path, PathBuf};
use std::time::Duration;

use lazaret_measure::Error;
use lazaret_measure::tdx::Acpi;

use crate::files::{INTEL, cached};

pub(crate) const QEMU: &str = "confidential/bin/qemu-system-x86_64";
pub(crate) const PATIENCE: Duration = Duration::from_secs(300);

/// A machine of 512 MiB with a device that has a 64-bit address, as every guest's has.
pub(crate) fn arguments(firmware: &Path, more: &str) -> Vec<String> {
    let options = "-machine q35,smm=off,pic=off -accel tcg -cpu max,vendor=GenuineIntel,phys-bits=46 \
        -m 512 -nodefaults -display none -no-reboot -device virtio-rng-pci";
    let options = options.split(' ').chain(more.split_whitespace());
    options.chain(["-bios", firmware.to_str().unwrap()]).map(String::from).collect()
}

fn qemu_and_firmware() -> Option<(PathBuf, PathBuf)> {
    Some((cached(QEMU)?, cached(INTEL)?))
}

#[test]
fn the_tables_repeat_and_follow_the_machine() {
    let Some((qemu, firmware)) = qemu_and_firmware() else { return };
    let rehearse = |more| Acpi::rehearse(&qemu, &arguments(&firmware, more), PATIENCE).unwrap();
    let acpi = rehearse("-smp 1");
    assert!(acpi.rsdp.starts_with(b"RSD PTR ") && acpi.tables.starts_with(b"FACS"));
    // Where the firmware of a real guest, with 46 bits of address or more, puts its devices.
    let window = (0b111_u64 << 43).to_le_bytes();
    assert!(acpi.tables.windows(8).any(|address| address == window));
    assert_eq!(rehearse("-smp 1"), acpi);
    assert_ne!(rehearse("-smp 2").tables, acpi.tables);
}

#[test]
fn a_qemu_that_fails_is_quoted() {
    let Some((qemu, firmware)) = qemu_and_firmware() else { return };
    for (more, said) in [("-no-such-option", "-no-such-option"), ("-device absent", "'absent'")] {
        let error = Acpi::rehearse(&qemu, &arguments(&firmware, more), PATIENCE).unwrap_err();
        assert!(error.to_string().contains(said), "{error}");
    }
    let missing = Acpi::rehearse(&qemu.join("missing"), &[], PATIENCE);
    assert!(matches!(missing, Err(Error::Rehearsal { .. })));
}

#[test]
fn a_qemu_that_stalls_is_ended_and_reaped() {
    let Some((qemu, firmware)) = qemu_and_firmware() else { return };
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("pid");
    let paused = arguments(&firmware, &format!("-S -pidfile {}", file.display()));
    let error = Acpi::rehearse(&qemu, &paused, Duration::from_secs(2)).unwrap_err();
    assert!(error.to_string().contains("had not fetched them after 2s"), "{error}");
    // On a very busy machine it may not have come as far as the file.
    if let Some(id) = std::fs::read_to_string(file).unwrap_or_default().lines().next() {
        assert!(!Path::new("/proc").join(id).exists());
    }
}

//! SEV-SNP, against `sev-snp-measure`.

use std::process::Command;

use aws_lc_rs::digest::{SHA256, digest};
use lazaret_measure::Error;
use lazaret_measure::snp::{Vcpu, hash_table, measurement};

use crate::files::{AMD, Files, INTEL, program};

fn milan() -> Vcpu {
    "EPYC-Milan".parse().unwrap()
}

#[test]
fn the_measurement_equals_that_of_an_independent_tool() {
    let Some(tool) = program("measure/bin", "sev-snp-measure") else { return };
    let Some(whole) = Files::real(AMD) else { return };
    let bare = Files { initrd: Vec::new(), command_line: String::new(), ..whole.clone() };
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("firmware"), &whole.firmware).unwrap();
    std::fs::write(folder.path().join("kernel"), &whole.kernel).unwrap();
    for (files, vcpus, model) in [
        (&whole, 1, "EPYC-v4"),
        (&whole, 2, "EPYC-Milan"),
        (&whole, 3, "EPYC-Rome"),
        (&whole, 64, "EPYC-Genoa"),
        (&whole, 255, "EPYC-Turin"),
        (&bare, 4, "EPYC-Milan-v2"),
    ] {
        std::fs::write(folder.path().join("initrd"), &files.initrd).unwrap();
        let output = Command::new(&tool)
            .args("--mode snp --ovmf firmware --kernel kernel --initrd initrd".split(' '))
            .args(["--vcpus", &vcpus.to_string(), "--vcpu-type", model])
            .args(["--append", &files.command_line])
            .current_dir(&folder)
            .output()
            .unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let ours = measurement(&files.boot(), vcpus, model.parse().unwrap()).unwrap();
        assert_eq!(hex::encode(ours), String::from_utf8_lossy(&output.stdout).trim(), "{model}");
    }
}

#[test]
fn the_table_holds_each_hash() {
    let Some(files) = Files::small(AMD) else { return };
    let (_, table) = hash_table(&files.boot()).unwrap();
    assert_eq!(table.len(), 176);
    let command_line = format!("{}\0", files.command_line).into_bytes();
    for (entry, bytes) in table[18..].chunks(50).zip([command_line, files.initrd, files.kernel]) {
        assert_eq!(&entry[18..], digest(&SHA256, &bytes).as_ref());
    }
}

#[test]
fn firmware_that_would_leave_the_kernel_unmeasured_is_refused() {
    let (Some(intel), Some(mut moved)) = (Files::small(INTEL), Files::small(AMD)) else { return };
    let address = u32::try_from(hash_table(&moved.boot()).unwrap().0).unwrap();
    let at = moved.firmware.windows(4).rposition(|field| field == address.to_le_bytes()).unwrap();
    moved.firmware[at..at + 4].copy_from_slice(&(address + 4096).to_le_bytes());
    for files in [intel, moved] {
        let error = measurement(&files.boot(), 1, milan()).unwrap_err();
        assert!(error.to_string().ends_with("use ovmf-amdsev"), "{error}");
        assert!(matches!(hash_table(&files.boot()), Err(Error::NoKernelHashes)));
    }
}

#[test]
fn what_qemu_would_not_boot_is_refused() {
    let Some(files) = Files::small(AMD) else { return };
    for vcpus in [0, u32::MAX] {
        assert!(matches!(measurement(&files.boot(), vcpus, milan()), Err(Error::VcpuCount { .. })));
    }
    let elf = Files { kernel: b"\x7fELF".repeat(1000), ..files.clone() };
    assert!(matches!(measurement(&elf.boot(), 1, milan()), Err(Error::Kernel(_))));
    let cut = Files { command_line: "quiet\0init=/bin/sh".into(), ..files };
    assert!(matches!(measurement(&cut.boot(), 1, milan()), Err(Error::CommandLine(_))));
}

#[test]
fn models_are_named_as_in_qemu() {
    assert_eq!("EPYC-Milan-v3".parse::<Vcpu>().unwrap(), milan());
    assert_eq!(Vcpu::from_signature(0x00a0_0f11), milan());
    for name in ["", "host", "epyc", "EPYC-v", "EPYC-Milan-vx", "EPYC-Milan,+avx"] {
        assert!(matches!(name.parse::<Vcpu>(), Err(Error::UnknownVcpu(_))), "{name}");
    }
}

//! Stands in for the hardware, under the test root: it measures what this VM was really booted from.

use std::fs;

use chrono::{DateTime, Utc};
use lazaret_attester::Binding;
use lazaret_attester::simulated::gpu::{Gpu, bundle};
use lazaret_attester::simulated::{self, Fault};
use lazaret_gate::{Platform, SIMULATED_DEBUG, SIMULATED_HOST_DATA};
use lazaret_measure::{Boot, snp, tdx};

use super::Told;
use super::firmware::{self, Config};
use super::report::{HOST_DATA, MRCONFIGID};

/// Where RTMR0 is in a version 4 quote. The others follow it.
const RTMRS: usize = 376;

pub(super) fn platform(kind: Platform, firmware_length: usize) -> Told<simulated::Platform> {
    let mut config = Config::open()?;
    let (firmware, kernel) = (firmware::rom(firmware_length)?, config.file("etc/boot/kernel")?);
    let (initrd, command_line) = (config.initrd()?, config.command_line()?);
    let boot =
        Boot { firmware: &firmware, kernel: &kernel, initrd: &initrd, command_line: &command_line };
    let named = hex::decode(config.file(SIMULATED_HOST_DATA)?)?;
    let platform = match kind {
        Platform::Snp => {
            let vcpu = snp::Vcpu::from_signature(std::arch::x86_64::__cpuid(1).eax);
            let measurement = snp::measurement(&boot, config.cpus()?, vcpu)?;
            simulated::Platform::snp().measurement(measurement).patch(HOST_DATA, &named)
        }
        Platform::Tdx => {
            let acpi = tdx::Acpi {
                loader: config.file("etc/table-loader")?,
                rsdp: config.file("etc/acpi/rsdp")?,
                tables: config.file("etc/acpi/tables")?,
            };
            let tdx::Registers { mrtd, rtmr } = tdx::registers(&boot, config.memory()?, &acpi)?;
            let registers = [rtmr.as_flattened(), &[0; 48]].concat();
            let platform = simulated::Platform::tdx().measurement(mrtd);
            platform.patch(RTMRS, &registers).patch(MRCONFIGID, &named)
        }
    };
    let debug = config.file(SIMULATED_DEBUG)? == b"on";
    Ok(if debug { platform.fault(Fault::Debug) } else { platform })
}

/// One simulated GPU for each device that is behind a root port, and so passed through.
pub(super) fn gpus(binding: &Binding<'_>, now: DateTime<Utc>) -> Told<Vec<u8>> {
    let names = fs::read_dir("/sys/bus/pci/devices")?.flatten().map(|entry| entry.file_name());
    let names = names.filter_map(|name| name.into_string().ok());
    let passed = names.filter(|name| !name.starts_with("0000:00:") && name.ends_with(".0"));
    let gpus: Vec<_> = (0..).zip(passed).map(|(unit, _)| Gpu::hopper().unit(unit)).collect();
    Ok(bundle(&gpus, binding, true, now)?)
}

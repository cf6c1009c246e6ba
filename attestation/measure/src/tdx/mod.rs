//! The measurement registers of a TDX guest, under QEMU 10.1 or later and Debian's `ovmf-inteltdx`.
//!
//! MRTD covers the firmware's code. The firmware and the kernel then extend RTMR0 with the machine,
//! RTMR1 with the kernel, and RTMR2 with the command line and the initial RAM disk. The values hold
//! for a launch that keeps to these rules; any other reports something else, and so is refused:
//!
//! - `-bios` has been through [`without_secure_boot`], and `-kernel` passes [`check_kernel`].
//! - `-smbios file=` names a file that holds [`SMBIOS`].
//! - QEMU finds its `linuxboot_dma.bin`.
//! - There is no `-boot`, `-shim`, `bootindex`, `maxmem`, `pxb-pcie` or `opt/ovmf/X-PciMmio64Mb`.

mod events;
mod hob;
mod kernel;
mod layout;
#[cfg(unix)]
mod rehearsal;
mod variables;

pub use events::{SMBIOS, events};
pub use kernel::check_kernel;
pub use variables::without_secure_boot;

use crate::bytes::sha384;
use crate::{Boot, Error};

/// The description of the machine that QEMU gives the firmware.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Acpi {
    /// The fw_cfg file `etc/table-loader`.
    pub loader: Vec<u8>,
    /// The fw_cfg file `etc/acpi/rsdp`.
    pub rsdp: Vec<u8>,
    /// The fw_cfg file `etc/acpi/tables`.
    pub tables: Vec<u8>,
}

/// The registers once the kernel runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Registers {
    /// The firmware's code.
    pub mrtd: [u8; 48],
    /// The machine; the kernel; the command line and the initial RAM disk.
    pub rtmr: [[u8; 48]; 3],
}

/// The registers of a guest with `memory` bytes.
pub fn registers(boot: &Boot, memory: u64, acpi: &Acpi) -> Result<Registers, Error> {
    let rtmr = events(boot, memory, acpi)?
        .map(|events| events.iter().fold([0; 48], |value, event| sha384(&[&value, event])));
    Ok(Registers { mrtd: layout::Layout::parse(boot.firmware)?.mrtd(), rtmr })
}

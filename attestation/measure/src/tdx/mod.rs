//! The measurement registers of a TDX guest.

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
pub fn registers(_boot: &Boot, _memory: u64, _acpi: &Acpi) -> Result<Registers, Error> {
    Err(Error::Firmware("TDX is not supported yet"))
}

#[cfg(unix)]
impl Acpi {
    /// Reads the tables from a plain virtual machine.
    pub fn rehearse(
        _qemu: &std::path::Path,
        _arguments: &[String],
        _deadline: std::time::Duration,
    ) -> Result<Acpi, Error> {
        Err(Error::Firmware("TDX is not supported yet"))
    }
}

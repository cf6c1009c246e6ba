//! Why a measurement could not be computed.

use std::io;
use std::path::PathBuf;

/// Why a measurement could not be computed. Each message names the cause and the fix.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages describe each case and its fields")]
pub enum Error {
    #[error(
        "the firmware cannot be measured: {0}; use the file in Debian's ovmf-amdsev for SEV-SNP, or in ovmf-inteltdx for TDX"
    )]
    Firmware(&'static str),

    #[error(
        "the firmware has no measured place for the kernel's hashes, so SEV-SNP would not cover the kernel; use ovmf-amdsev"
    )]
    NoKernelHashes,

    #[error("the kernel cannot be measured: {0}; use the vmlinuz file of an x86-64 kernel package")]
    Kernel(&'static str),

    #[error("the kernel's command line cannot be measured: {0}; change it")]
    CommandLine(&'static str),

    #[error(
        "{0:?} is not a known processor model; use EPYC, EPYC-Rome, EPYC-Milan, EPYC-Genoa or EPYC-Turin, with or without a version such as -v2"
    )]
    UnknownVcpu(String),

    #[error("a guest cannot have {count} processors; give it from 1 to {most}")]
    VcpuCount { count: u32, most: u32 },

    #[error(
        "a guest cannot have {0} bytes of memory; give it a whole number of MiB, with room for the firmware"
    )]
    Memory(u64),

    #[error(
        "the firmware has UEFI variables set, such as keys for Secure Boot, under which a kernel does not boot directly; launch and measure a copy without them"
    )]
    SecureBoot,

    #[error(
        "under TDX this kernel would not measure its command line and initial RAM disk; use Linux 6.9 or later"
    )]
    KernelTooOld,

    #[error(
        "{qemu:?} gave no ACPI tables ({cause}), and said {said:?}; check that it is QEMU 10.1 or later, with the firmware of ovmf-inteltdx"
    )]
    Rehearsal { qemu: PathBuf, cause: io::Error, said: String },
}

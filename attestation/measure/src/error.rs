//! Why a measurement could not be computed.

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
}

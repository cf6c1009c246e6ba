//! The launch measurements that SEV-SNP and TDX give a guest that QEMU boots with OVMF and a
//! kernel of our choice, computed ahead of the launch and without the hardware.
//!
//! Everything is taken as bytes, and none of it is trusted.

#![forbid(unsafe_code)]

mod bytes;
mod error;
mod firmware;
pub mod snp;
pub mod tdx;

pub use error::Error;

/// What a guest boots from.
#[derive(Clone, Copy)]
pub struct Boot<'a> {
    /// The OVMF image given to `-bios`.
    pub firmware: &'a [u8],
    /// The bzImage given to `-kernel`, as it is on disk.
    pub kernel: &'a [u8],
    /// The file given to `-initrd`, or nothing without that option.
    pub initrd: &'a [u8],
    /// The text given to `-append`.
    pub command_line: &'a str,
}

impl Boot<'_> {
    /// Refuses what QEMU would not hand over as it is, since its measurement would never be seen.
    fn check(&self) -> Result<(), Error> {
        if bytes::array(self.kernel, 0x202) != Some(*b"HdrS") {
            return Err(Error::Kernel("it is not a bzImage"));
        }
        if self.command_line.contains('\0') {
            return Err(Error::CommandLine("it holds a NUL character"));
        }
        Ok(())
    }
}

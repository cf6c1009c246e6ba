//! What a virtual machine boots from: its kernel, initial RAM disk and read-only disks.
//!
//! Each is made without an outside program, and the same input always gives the same bytes.

mod bzimage;
mod compression;
mod disk;
mod error;
mod initrd;
mod kernel;
mod modules;
mod package;
mod verity;

pub use disk::{write_disk, write_disk_once};
pub use error::Error;
pub use kernel::{Board, Kernel};
pub use verity::Verity;

//! The embedded guest, in a sealed file in memory: there is nothing on disk to find or replace.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::io::Errno;

use crate::Error;
use crate::process::blocked;

pub(crate) static GUEST: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/guest"));
pub(crate) const GATE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/gate"));
const NAME: &str = "lazaret-guest";

#[derive(Debug)]
pub(crate) struct Executable(File);

impl Executable {
    pub(crate) fn load() -> Result<Self, Error> {
        let load = || -> io::Result<File> {
            let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
            let mut file = File::from(match memfd_create(NAME, flags | MemfdFlags::EXEC) {
                // Before Linux 6.3 there is no such flag, and no need for it.
                Err(Errno::INVAL) => memfd_create(NAME, flags)?,
                other => other?,
            });
            file.write_all(GUEST)?;
            unmap_guest();
            let seals = SealFlags::SEAL | SealFlags::SHRINK | SealFlags::GROW | SealFlags::WRITE;
            fcntl_add_seals(&file, seals)?;
            Ok(file)
        };
        load().map(Self).map_err(blocked::cannot_execute)
    }

    /// Runs it in one of its roles, with `channel` as its standard input.
    pub(crate) fn start(&self, role: &str, channel: UnixStream) -> io::Result<Child> {
        Command::new(format!("/proc/self/fd/{}", self.0.as_raw_fd()))
            .arg0(NAME)
            .arg(role)
            .env_clear()
            .stdin(OwnedFd::from(channel))
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
    }
}

/// Launches run the copy, so the megabytes that it was made from need not stay in this process.
fn unmap_guest() {
    let page = rustix::param::page_size();
    let pages = GUEST.get(GUEST.as_ptr().align_offset(page)..).unwrap_or_default();
    let length = pages.len() / page * page;
    // SAFETY: these are whole pages of the program's file that are never written to, so whoever reads
    // them next gets the same bytes from that file.
    unsafe { libc::madvise(pages.as_ptr().cast_mut().cast(), length, libc::MADV_DONTNEED) };
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;

    #[test]
    fn the_embedded_guest_is_whole_after_it_was_copied() {
        let (Executable(file), mut copy) = (Executable::load().unwrap(), vec![0; GUEST.len()]);
        file.read_exact_at(&mut copy, 0).unwrap();
        assert!(copy.starts_with(b"\x7fELF") && copy == GUEST);
    }
}

//! Moves this process into new namespaces.

#![allow(unsafe_code)]

use std::io;

use rustix::thread::{self, UnshareFlags};

pub(crate) fn unshare(flags: UnshareFlags) -> io::Result<()> {
    // SAFETY: only unsharing the descriptor table could harm other threads, and no caller does.
    Ok(unsafe { thread::unshare_unsafe(flags) }?)
}

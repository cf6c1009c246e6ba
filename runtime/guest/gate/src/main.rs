//! The gate of a confidential VM: it verifies the disks, attests, and ends the hub's TLS.
//!
//! The machine's first process starts it before any sandbox exists. It alone has the port and the
//! key, and it gives one report in its life.

#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod inside;

use std::process::ExitCode;

fn main() -> ExitCode {
    #[cfg(all(target_os = "linux", target_arch = "x86_64"))]
    if rustix::process::getppid().is_some_and(|parent| parent.is_init()) && inside::run().is_ok() {
        return ExitCode::SUCCESS;
    }
    eprintln!("This program is part of a Lazaret confidential VM.");
    ExitCode::FAILURE
}

//! Kernels from made-up and real packages, and disks, each read back by the usual outside tool.
#![allow(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

mod disk;
mod kernel;
mod packages;

use std::io::Write;
use std::path::Path;
use std::process::Command;

/// Whether the test must be skipped because `have` is false. In CI nothing may be.
#[track_caller]
fn skip_unless(have: bool, what: &str) -> bool {
    if !have {
        assert!(std::env::var_os("CI").is_none(), "this test needs {what}");
        let line = format!("SKIPPED: {} needs {what}\n", std::panic::Location::caller());
        std::io::stderr().write_all(line.as_bytes()).unwrap();
    }
    !have
}

#[track_caller]
fn lacks(program: &str) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    skip_unless(std::env::split_paths(&path).any(|folder| folder.join(program).exists()), program)
}

fn shell(folder: &Path, script: &str) -> String {
    let output = Command::new("sh").args(["-ec", script]).current_dir(folder).output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{script}: {text}");
    text
}

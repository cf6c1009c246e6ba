//! Finds the public test files beside the checkout, and says loudly when a test cannot run.

#![forbid(unsafe_code)]
#![allow(clippy::expect_used, reason = "only tests link this crate")]

use std::io::Write;
use std::path::{Path, PathBuf};

/// Reports that the running test lacks something. In CI that is a failure.
pub fn skip(lacking: &str) {
    assert!(std::env::var_os("CI").is_none(), "CI may not skip this test, which needs {lacking}");
    let test = std::thread::current().name().unwrap_or("a test").to_owned();
    // Written past the harness, which would otherwise hide it.
    let _ = writeln!(std::io::stderr(), "SKIPPED: {test} needs {lacking}");
}

/// A path under `../shared`, or `None` after reporting the skip.
pub fn shared(path: &str) -> Option<PathBuf> {
    let found = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared").join(path);
    if !found.exists() {
        skip(&format!("../shared/{path}"));
        return None;
    }
    Some(found)
}

/// A JSON file under `../shared`, or `None` after reporting the skip.
pub fn shared_json(path: &str) -> Option<serde_json::Value> {
    let bytes = std::fs::read(shared(path)?).expect("a readable file");
    Some(serde_json::from_slice(&bytes).expect("a JSON file"))
}

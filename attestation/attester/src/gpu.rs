//! Collects the reports of NVIDIA GPUs, by running NVIDIA's `nvattest`.

use std::{
    ffi::OsStr,
    io,
    process::{Command, Stdio},
};

use aws_lc_rs::digest::{Context, SHA256};
use serde::{Deserialize, de::IgnoredAny};

use crate::Binding;

/// The root certificate (DER) of simulated GPUs. Its key is public, so it proves nothing.
pub const TEST_DEVICE_ROOT: &[u8] = include_bytes!("../test-root/gpu-device-root.der");
/// The root certificate (DER) of their manifests. Its key is public too.
pub const TEST_RIM_ROOT: &[u8] = include_bytes!("../test-root/gpu-rim-root.der");

/// Why the GPUs' evidence could not be collected.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The program is not installed.
    #[error("{0:?} was not found: install nvattest, from NVIDIA's attestation SDK, on the PATH")]
    NoTool(String),
    /// It could not run, or gave no evidence.
    #[error(
        "nvattest collected no evidence: {0:?}. It needs NVIDIA's driver, and a Hopper or \
         Blackwell GPU in confidential-computing mode"
    )]
    Failed(String),
}

impl Error {
    /// A stable name for the cause.
    pub fn code(&self) -> &'static str {
        match self {
            Self::NoTool(_) => "gpu_tool_missing",
            Self::Failed(_) => "gpu_failed",
        }
    }
}

/// The nonce that every GPU signs: SHA-256 over a label and the report data that `binding` would
/// have without GPU evidence. The CPU's report then covers the GPUs' in turn.
pub fn nonce(binding: &Binding<'_>) -> [u8; 32] {
    let mut hash = Context::new(&SHA256);
    hash.update(b"lazaret/attestation/v1/gpu-nonce");
    hash.update(&Binding { gpu_evidence: None, ..*binding }.report_data());
    let mut nonce = [0; 32];
    nonce.copy_from_slice(hash.finish().as_ref());
    nonce
}

/// Has every GPU of this machine sign for `binding`, and returns their bundle. This blocks.
pub fn collect(binding: &Binding<'_>) -> Result<Vec<u8>, Error> {
    collect_with("nvattest".as_ref(), binding)
}

/// As [`collect`], with `nvattest` at another path.
pub fn collect_with(program: &OsStr, binding: &Binding<'_>) -> Result<Vec<u8>, Error> {
    #[derive(Deserialize)]
    struct Printed {
        result_code: i64,
        result_message: String,
        evidences: Option<Vec<IgnoredAny>>,
    }

    let output = Command::new(program)
        .args(["--format", "json", "collect-evidence", "--device", "gpu", "--nonce"])
        .arg(hex::encode(nonce(binding)))
        .stdin(Stdio::null())
        .output()
        .map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => Error::NoTool(program.to_string_lossy().into_owned()),
            _ => Error::Failed(error.to_string()),
        })?;
    let problem = match serde_json::from_slice::<Printed>(&output.stdout) {
        Ok(printed) if printed.result_code != 0 => printed.result_message,
        Ok(printed) if printed.evidences.as_ref().is_none_or(Vec::is_empty) => "no GPU".into(),
        Ok(_) if output.status.success() => return Ok(output.stdout),
        _ => {
            let log = String::from_utf8_lossy(&output.stderr);
            format!("{}; {}", output.status, log.lines().last().unwrap_or("unreadable output"))
        }
    };
    Err(Error::Failed(problem))
}

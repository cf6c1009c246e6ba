//! Why evidence could not be made or read.

use std::{io, path::PathBuf};

/// Why evidence could not be made or read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The machine is no confidential VM, or its kernel does not offer reports.
    #[error(
        "no TEE found: {cause}. Evidence needs an SEV-SNP or TDX guest with the sev-guest or \
         tdx-guest module loaded, an Azure confidential VM, or Google Confidential Space"
    )]
    NoTee {
        /// What was looked for and missed.
        cause: String,
    },
    /// This user may not ask for reports.
    #[error("no permission to use {}: run as root, or give this user access", path.display())]
    Permission {
        /// What could not be used.
        path: PathBuf,
    },
    /// The kernel offers reports of a kind that no verifier here reads.
    #[error("the kernel's report provider is {0:?}; only sev_guest and tdx_guest are supported")]
    UnsupportedProvider(String),
    /// The kernel failed a request.
    #[error("cannot use {}: {cause}", path.display())]
    Io {
        /// The file that was in use.
        path: PathBuf,
        /// The kernel's answer.
        cause: io::Error,
    },
    /// Another writer changed the request before its report was read.
    #[error("another process wrote to {} during the request; try again", path.display())]
    Raced {
        /// The report entry.
        path: PathBuf,
    },
    /// The kernel's answer is not what its interface promises.
    #[error("the kernel's answer is unusable: {0}")]
    BadAnswer(&'static str),
    /// The firmware, the vTPM or a cloud's service gave no usable answer.
    #[error("{service} failed: {cause}")]
    Service {
        /// Who was asked.
        service: &'static str,
        /// What went wrong.
        cause: String,
    },
    /// The bytes are no evidence envelope that this build reads.
    #[error("unreadable evidence envelope: {0}")]
    Envelope(String),
    /// The simulated platform cannot make what was asked of it.
    #[error("the simulated platform cannot make this evidence: {0}")]
    Simulation(String),
}

impl Error {
    pub(crate) fn io(path: PathBuf, cause: io::Error) -> Self {
        match cause.kind() {
            io::ErrorKind::PermissionDenied => Self::Permission { path },
            _ => Self::Io { path, cause },
        }
    }

    /// A stable name for the cause.
    pub fn code(&self) -> &'static str {
        match self {
            Self::NoTee { .. } => "no_tee",
            Self::Permission { .. } => "tee_permission",
            Self::UnsupportedProvider(_) => "tee_unsupported",
            Self::Io { .. } | Self::Raced { .. } | Self::BadAnswer(_) | Self::Service { .. } => {
                "tee_failed"
            }
            Self::Envelope(_) => "evidence_malformed",
            Self::Simulation(_) => "simulation_failed",
        }
    }
}

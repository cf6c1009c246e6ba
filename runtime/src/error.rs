//! Why a sandbox could not be had. Each error says whose problem it is and, where known, the fix.

use std::io;

use crate::Outcome;

/// Why a runtime, a pool, a sandbox or a connection could not be had. Its text includes the fix.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// This is not Linux.
    #[error("sandboxes need Linux; run the hub on a Linux host or in a Linux virtual machine")]
    NeedsLinux,
    /// The agent's configuration cannot work.
    #[error("{problem}\n{fix}")]
    Invalid {
        /// What is wrong.
        problem: String,
        /// What to change.
        fix: String,
    },
    /// The host does not allow sandboxes.
    #[error("{cause}\n{fix}")]
    Blocked {
        /// What stands in the way.
        cause: String,
        /// What to run or change.
        fix: String,
    },
    /// A sandbox did not start, for another reason.
    #[error("the sandbox did not start: {0}")]
    Launch(String),
    /// A confidential VM did not prove what it runs, and was destroyed before it got anything.
    #[error("the confidential VM did not attest: {0}")]
    Unattested(String),
    /// The connection to this worker has ended, and with it all that ran there.
    #[error("the worker {0} was lost")]
    WorkerLost(String),
    /// No GPU could be leased.
    #[error(transparent)]
    Gpus(#[from] lazaret_vfio::Error),
    /// A server's sandbox ended, or its server did not accept a connection in time.
    #[error("the server cannot be reached: {0}")]
    Unreachable(Outcome),
    /// A saved machine cannot go on with the agent as it is now.
    #[error("the agent's image, code, settings, kernel or hypervisor changed after it was saved")]
    Stale,
    /// Files could not be copied into or out of a sandbox, or it could not be saved.
    #[error("{0}")]
    Files(String),
    /// Something failed on the host.
    #[error("cannot {action}: {error}")]
    Io {
        /// What was tried.
        action: String,
        /// The system's answer.
        error: io::Error,
    },
}

impl Error {
    /// A stable name for this kind of error.
    pub fn code(&self) -> &'static str {
        match self {
            Self::NeedsLinux => "sandbox_needs_linux",
            Self::Unattested(_) => "sandbox_not_attested",
            Self::Gpus(error) => error.code(),
            Self::Invalid { .. } => "sandbox_invalid",
            Self::Blocked { .. } => "sandbox_blocked",
            Self::Launch(_) | Self::WorkerLost(_) | Self::Io { .. } => "sandbox_failed",
            Self::Stale => "snapshot_stale",
            Self::Files(_) => "sandbox_files",
            Self::Unreachable(_) => "server_unreachable",
        }
    }

    pub(crate) fn invalid(problem: impl Into<String>, fix: impl Into<String>) -> Self {
        Self::Invalid { problem: problem.into(), fix: fix.into() }
    }
}

/// Adds what was being tried to an error of the system.
pub(crate) trait Context<T> {
    fn trying_to(self, action: impl std::fmt::Display) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn trying_to(self, action: impl std::fmt::Display) -> Result<T, Error> {
        self.map_err(|error| Error::Io { action: action.to_string(), error: error.into() })
    }
}

/// Does work with files away from the async threads. It runs to its end even if nobody waits.
pub(crate) async fn blocking<T: Send + 'static>(
    action: &str,
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.trying_to(action)?.trying_to(action)
}

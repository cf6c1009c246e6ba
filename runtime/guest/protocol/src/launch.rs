//! The exchange that comes first on the `process` tier, where no hypervisor makes the sandbox.
//!
//! The host starts the guest's executable with [`ARGUMENT`] and the channel as standard input, and
//! sends a [`Plan`]. That process, the launcher, answers with [`Launched`] and exits. The guest
//! that it leaves behind is a child of the host.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::Failure;

/// The argument that makes the guest's executable act as the launcher.
pub const ARGUMENT: &str = "launch";

/// The argument that makes it the first process under gVisor, which has made the sandbox.
pub const IN_GVISOR: &str = "gvisor";

/// The argument that makes it echo its input: a command for trying a tier with no other program.
pub const PROBE: &str = "probe";

/// The namespaces and root folder to make.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    /// Who the agent is on the host.
    pub identity: Identity,
    /// The control groups to join.
    pub cgroups: Cgroups,
    /// What to put in the root folder, parents first.
    pub entries: Vec<Entry>,
    /// The most bytes that the writable folders may hold.
    pub disk: u64,
    /// Whether to make the root folder a writable copy of its entries, all but `/agent`.
    pub writable: bool,
    /// Whether processes may write to their own files in `/proc`, without which CUDA does not start.
    pub open_proc: bool,
}

/// Who the agent is on the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Identity {
    /// The user that runs the hub.
    Own,
    /// This user and group id.
    Fixed(u32),
    /// This number plus the guest's process id, so that no two live sandboxes share an id.
    Unique(u32),
}

/// The folders of a sandbox's control groups.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Cgroups {
    /// One for each controller; none if the host has no control groups to give.
    V1(Vec<PathBuf>),
    /// One in the unified hierarchy.
    V2(PathBuf),
}

/// Something at an absolute path in the root folder.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    /// Where it appears.
    pub path: PathBuf,
    /// What appears there.
    pub content: Content,
}

/// What an [`Entry`] is.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Content {
    /// An empty folder.
    Folder,
    /// A symbolic link with this text.
    Link(PathBuf),
    /// A file or folder of the host, read-only.
    Host {
        /// Its path on the host, whose last component is not followed.
        source: PathBuf,
        /// Whether to go on without it if it is gone.
        optional: bool,
    },
}

/// The launcher's answer.
#[derive(Debug, Serialize, Deserialize)]
pub struct Launched {
    /// The guest's process id. The host must reap it, even after a failure.
    pub pid: Option<i32>,
    /// What went wrong, if anything did.
    pub failure: Option<Failure>,
}

//! The two roles in which the guest's executable outlasts a killed hub by just enough to tidy up.
//! Each has a socket to the hub as standard input, and acts when that closes.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::launch::Entry;

/// The argument for a warden, which runs one program and kills it. The hub sends a [`Job`] and the
/// program's descriptors, from 0 on; the warden answers with a `Result<i32, Failure>`, the
/// program's process id. It exits when the program has.
pub const WARDEN: &str = "warden";

/// The argument for a janitor, which the hub sends one [`Leftovers`].
pub const JANITOR: &str = "janitor";

/// A hypervisor or the like, and how to confine it.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Job {
    /// Its full path.
    pub program: PathBuf,
    /// Its arguments.
    pub arguments: Vec<String>,
    /// The cgroups to run it in.
    pub cgroups: Vec<PathBuf>,
    /// Whether to give it process, network and IPC namespaces of its own.
    pub apart: bool,
    /// All that it is to see of the host's files, if it is `apart` and confines nothing itself.
    pub shown: Option<Vec<Entry>>,
    /// The user and group id to run it as, and its other groups.
    pub user: Option<(u32, Vec<u32>)>,
    /// The bytes of memory that it may pin, as a device or a TEE needs.
    pub pinned: Option<u64>,
}

/// What to remove.
#[derive(Debug, Serialize, Deserialize)]
pub struct Leftovers {
    /// Trees of cgroups, with their processes.
    pub cgroups: Vec<PathBuf>,
    /// A folder, which goes only once they have.
    pub folder: PathBuf,
}

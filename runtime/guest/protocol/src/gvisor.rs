//! The exchange that comes first on the `gvisor` tier.
//!
//! A warden starts the guest's executable with [`KEEPER`], `runsc`'s arguments, and the channel as
//! standard input. The host sends a [`Plan`](crate::launch::Plan) for the namespaces that `runsc`
//! itself runs in, and gets a `Result<(), Failure>`. It then sends an [`Interior`] to the guest
//! that gVisor starts, with [`IN_GVISOR`](crate::launch::IN_GVISOR), on the same channel.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::Sampled;

/// The argument that makes the guest's executable confine `runsc` and run it.
pub const KEEPER: &str = "keeper";

/// Where the keeper finds `runsc`.
pub const RUNSC: &str = "/runsc";
/// The folder of the keeper's that gVisor serves as `/`.
pub const SERVED: &str = "/served";

/// Under gVisor, the agent's root folder, with empty places for all that is mounted in it.
pub const ROOT: &str = "/root";
/// Under gVisor, what belongs in the agent's `/tmp`, at its full path below this one.
pub const ASIDE: &str = "/aside";
/// Under gVisor, an empty folder.
pub const SPARE: &str = "/spare";
/// What the agent has of gVisor's `/dev`.
pub const DEVICES: [&str; 6] = ["full", "null", "random", "tty", "urandom", "zero"];

/// What the guest makes of gVisor's empty machine.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Interior {
    /// The most bytes that the writable folders may hold.
    pub disk: u64,
    /// Held inside, because a cgroup cannot tell the agent from gVisor.
    pub limits: Sampled,
    /// Whether to make the root folder a writable copy, all but `/agent`.
    pub writable: bool,
    /// The paths that are [`ASIDE`], parents first, and whether to make each as an empty folder.
    pub aside: Vec<(PathBuf, bool)>,
}

//! A worker's own settings.

use std::path::PathBuf;
use std::time::Duration;

use lazaret_vfio::Inventory;

use crate::{Confidential, Gvisor, Microvm};

/// What only a worker can say about its sandboxes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Host {
    /// As [`crate::Spec::microvm`].
    pub microvm: Microvm,
    /// As [`crate::Spec::gvisor`].
    pub gvisor: Gvisor,
    /// As [`crate::Spec::confidential`], with no examiner.
    pub confidential: Option<Confidential>,
    /// As [`crate::Spec::hidden`].
    pub hidden: Vec<PathBuf>,
    /// As [`crate::Gpus::inventory`].
    pub gpus: Inventory,
    /// As [`crate::Gpus::program`].
    pub gpus_program: Option<PathBuf>,
    /// How long a launch may wait for GPUs.
    pub gpus_wait: Duration,
}

impl Host {
    /// With the usual programs, and no TEE.
    pub fn new(gpus: Inventory) -> Self {
        let (microvm, gvisor, confidential, hidden, gpus_program, gpus_wait) = Default::default();
        Self { microvm, gvisor, confidential, hidden, gpus, gpus_program, gpus_wait }
    }
}

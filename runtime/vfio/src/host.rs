//! Where the kernel's files and the records are.

use std::path::PathBuf;

/// The machine whose devices are leased.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Host {
    /// The folder that holds `sys` and `dev`.
    pub root: PathBuf,
    /// The locks and records. Every process on the machine must name the same folder, and it must
    /// outlast a reboot, or quarantines would not.
    pub records: PathBuf,
}

impl Host {
    /// This machine.
    pub fn local() -> Self {
        Self::new("/", "/var/lib/lazaret/gpus")
    }

    /// A machine whose files are elsewhere.
    pub fn new(root: impl Into<PathBuf>, records: impl Into<PathBuf>) -> Self {
        Self { root: root.into(), records: records.into() }
    }

    pub(crate) fn pci(&self) -> PathBuf {
        self.root.join("sys/bus/pci")
    }

    pub(crate) fn group_node(&self, group: u32) -> PathBuf {
        self.root.join(format!("dev/vfio/{group}"))
    }
}

//! Why a device cannot be listed or leased, and what to do about it.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::Address;

/// Why a device cannot be listed or leased. The message is the cause, then the fix.
#[derive(Debug, thiserror::Error)]
#[error("{}; {}", self.cause(), self.fix())]
#[non_exhaustive]
#[allow(missing_docs, reason = "`cause` describes each case and its fields")]
pub enum Error {
    NotAnAddress(String),
    ListedTwice(Address),
    NotListed(Address),

    NoIommu,
    NoInterruptRemapping,
    UnsafeInterrupts { module: &'static str },
    AcsOverride,
    NoDriver,
    NotRoot,
    UnsafeRecords(PathBuf),

    Missing(Address),
    NotAGpu { address: Address, kind: &'static str },
    NoGroup(Address),
    SharedGroup { address: Address, group: u32, others: Vec<String> },
    SameGroup { address: Address, other: Address, group: u32 },
    NoReset(Address),
    WeakReset(Address),
    BootDisplay(Address),
    HasVirtualFunctions(Address),

    BindFailed { address: Address, driver: String, why: String },
    ResetFailed { address: Address, why: String },
    InUse(Address),

    NoneRequested,
    TooMany { count: usize, listed: usize },
    OverQuota { count: usize, quota: usize, per: &'static str },
    Quarantined { count: usize, usable: usize },
    QueueFull(usize),
    TimedOut(Duration),
    Interrupted,

    Io { action: &'static str, path: PathBuf, cause: io::Error },
}

impl Error {
    /// A name for the case that does not change.
    pub fn code(&self) -> &'static str {
        match self {
            Self::NotAnAddress(_) => "gpu_address_invalid",
            Self::ListedTwice(_) => "gpu_listed_twice",
            Self::NotListed(_) => "gpu_not_listed",
            Self::NoIommu | Self::NoGroup(_) => "gpu_no_iommu",
            Self::NoInterruptRemapping | Self::UnsafeInterrupts { .. } => "gpu_unsafe_interrupts",
            Self::AcsOverride => "gpu_acs_override",
            Self::NoDriver => "gpu_no_vfio",
            Self::NotRoot => "gpu_needs_root",
            Self::UnsafeRecords(_) => "gpu_records_unsafe",
            Self::Missing(_) => "gpu_missing",
            Self::NotAGpu { .. } => "gpu_wrong_kind",
            Self::SharedGroup { .. } | Self::SameGroup { .. } => "gpu_shared_group",
            Self::NoReset(_) | Self::WeakReset(_) => "gpu_no_reset",
            Self::BootDisplay(_) => "gpu_boot_display",
            Self::HasVirtualFunctions(_) => "gpu_has_virtual_functions",
            Self::BindFailed { .. } => "gpu_bind_failed",
            Self::ResetFailed { .. } => "gpu_reset_failed",
            Self::InUse(_) => "gpu_in_use",
            Self::NoneRequested => "gpu_none_requested",
            Self::TooMany { .. } => "gpu_too_many",
            Self::OverQuota { .. } => "gpu_over_quota",
            Self::Quarantined { .. } => "gpu_quarantined",
            Self::QueueFull(_) => "gpu_queue_full",
            Self::TimedOut(_) => "gpu_wait_timed_out",
            Self::Interrupted => "gpu_interrupted",
            Self::Io { .. } => "gpu_io",
        }
    }

    /// What is wrong.
    pub fn cause(&self) -> String {
        match self {
            Self::NotAnAddress(text) => format!("\"{text}\" is not a PCI address"),
            Self::ListedTwice(address) => format!("{address} is listed twice"),
            Self::NotListed(address) => format!("{address} is not one of the listed GPUs"),
            Self::NoIommu => "this machine has no IOMMU, or it is off".into(),
            Self::NoInterruptRemapping => {
                "interrupt remapping is off, so a guest's device could interrupt the host".into()
            }
            Self::UnsafeInterrupts { module } => {
                format!("{module} lets devices through without interrupt remapping")
            }
            Self::AcsOverride => {
                "pcie_acs_override makes IOMMU groups claim an isolation that they may lack".into()
            }
            Self::NoDriver => "the vfio-pci driver is not loaded".into(),
            Self::NotRoot => "this process may not change the drivers of PCI devices".into(),
            Self::UnsafeRecords(path) => format!("another user can change the records in {path:?}"),
            Self::Missing(address) => format!("there is no PCI device at {address}"),
            Self::NotAGpu { address, kind } => format!("{address} is {kind}, not a GPU"),
            Self::NoGroup(address) => format!("no IOMMU stands between {address} and memory"),
            Self::SharedGroup { address, group, others } => {
                format!("{address} shares IOMMU group {group} with {}", others.join(", "))
            }
            Self::SameGroup { address, other, group } => {
                format!("{address} and {other} are both listed, and share IOMMU group {group}")
            }
            Self::NoReset(address) => format!("the kernel has no way to reset {address}"),
            Self::WeakReset(address) => format!(
                "the kernel would reset {address} only by changing its power state, which many GPUs ignore"
            ),
            Self::BootDisplay(address) => format!("{address} is the display this machine boots on"),
            Self::HasVirtualFunctions(address) => {
                format!("{address} has virtual functions, which its tenant would control")
            }
            Self::BindFailed { address, driver, why } => {
                format!("{address} could not be moved to {driver}: {why}")
            }
            Self::ResetFailed { address, why } => format!("the reset of {address} failed: {why}"),
            Self::InUse(address) => format!("a process is using {address}"),
            Self::NoneRequested => "a lease of no GPUs was requested".into(),
            Self::TooMany { count, listed } => {
                format!("the request is for {count} of the GPUs, and this hub lists {listed}")
            }
            Self::OverQuota { count, quota, per } => {
                format!("the request is for {count} of the GPUs, and each {per} may hold {quota}")
            }
            Self::Quarantined { count, usable } => {
                format!("the request is for {count} of the GPUs, and quarantine leaves {usable}")
            }
            Self::QueueFull(places) => format!("the queue for GPUs is full, at {places} places"),
            Self::TimedOut(wait) => format!("the GPUs did not come free within {wait:?}"),
            Self::Interrupted => "the work on a GPU was interrupted".into(),
            Self::Io { action, path, cause } => format!("cannot {action} {path:?}: {cause}"),
        }
    }

    /// What to do about it.
    pub fn fix(&self) -> String {
        let fix = match self {
            Self::NotAnAddress(_) => "write it as `lspci -D` does, such as 0000:41:00.0",
            Self::ListedTwice(_) => "list it once",
            Self::NotListed(_) => "name one that is",
            Self::NoIommu | Self::NoGroup(_) => {
                "turn on VT-d or AMD-Vi in the firmware, and on Intel boot with intel_iommu=on"
            }
            Self::NoInterruptRemapping => {
                "turn it on in the firmware, and boot without intremap=off"
            }
            Self::UnsafeInterrupts { .. } => "load that module without allow_unsafe_interrupts",
            Self::AcsOverride => "boot without that option",
            Self::NoDriver => "run `modprobe vfio-pci`, and name it in /etc/modules-load.d",
            Self::NotRoot => "run it as root, with /sys writable",
            Self::UnsafeRecords(_) => "give that folder to the hub's user, with mode 700",
            Self::Missing(_) | Self::NotAGpu { .. } => "look up the GPU's address with `lspci -D`",
            Self::SharedGroup { .. } | Self::SameGroup { .. } => {
                "turn on ACS in the firmware, or move the card to a slot with a group of its own"
            }
            Self::NoReset(_) => {
                "use a card with function-level reset, or put it alone behind a PCIe port"
            }
            Self::WeakReset(_) => {
                "write `flr` or `bus` to its reset_method in sysfs, or use another card"
            }
            Self::BootDisplay(_) => "choose another primary display in the firmware",
            Self::HasVirtualFunctions(_) => {
                "list the virtual functions instead, or write 0 to its sriov_numvfs in sysfs"
            }
            Self::BindFailed { .. } => {
                "see `dmesg`, stop whatever uses the device, and clear its quarantine"
            }
            Self::ResetFailed { .. } => {
                "see `dmesg`, power-cycle the machine if need be, and clear the quarantine"
            }
            Self::InUse(_) => "wait for it to end; `fuser -v /dev/vfio/*` names it",
            Self::NoneRequested => "ask for at least one",
            Self::TooMany { .. } => "ask for fewer, or list more",
            Self::OverQuota { .. } => "ask for fewer, or raise the quota",
            Self::Quarantined { .. } => "ask for fewer, or have the operator clear the quarantine",
            Self::QueueFull(_) | Self::TimedOut(_) | Self::Interrupted => "try again later",
            Self::Io { .. } => "check that it exists, that its disk has room, and run as root",
        };
        fix.into()
    }
}

/// For `map_err`: says what was being done, and to which path.
pub(crate) fn failed(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |cause| Error::Io { action, path: path.to_owned(), cause }
}

/// Text from outside, made safe for a terminal or a log.
pub(crate) fn printable(text: &str) -> String {
    text.chars().take(400).map(|c| if matches!(c, ' '..='~') { c } else { '?' }).collect()
}

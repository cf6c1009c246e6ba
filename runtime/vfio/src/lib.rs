//! Exclusive leases of GPUs, or their virtual functions, for passing to virtual machines by VFIO.
//!
//! Three things keep one tenant from the next. A lock on a file says which process may touch a
//! device. The kernel says whether a hypervisor still has it open. And it is reset both when it
//! comes back and before it goes out; if that fails, it is quarantined until an operator clears it.
//!
//! What a reset erases is up to the device. This crate cannot tell whether its memory was wiped, or
//! whether a tenant rewrote its firmware.
//!
//! Leases and quarantines hold for the whole host. The queue and the quotas are each process's own.

mod address;
mod check;
mod custody;
mod error;
mod host;
mod inventory;
mod lease;
mod listing;
mod queue;
mod records;
mod sysfs;
mod waiting;

pub use address::Address;
pub use check::check;
pub use error::Error;
pub use host::Host;
pub use inventory::Inventory;
pub use lease::{Function, Gpu, Lease};
pub use listing::{Listed, State};
pub use queue::{Request, Rules};
pub use records::Holder;

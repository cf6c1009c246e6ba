//! Sandboxes for agent code.
//!
//! A [`Runtime`] turns an agent's [`Spec`] into a [`Pool`] of warm sandboxes. A [`Sandbox`] runs
//! one command ([`Run`]) or keeps one server ([`Server`]), and is then destroyed.
//!
//! A tier only launches, stops, meters and saves, and yields one byte stream to the guest inside. All
//! else is shared by every tier, and treats that guest as hostile. Sandboxes need Linux: elsewhere
//! this API compiles, and [`Runtime::open`] says so.
#![cfg_attr(not(target_os = "linux"), allow(dead_code))]

mod attestation;
#[cfg(target_os = "linux")]
mod contents;
mod diagnosis;
mod driver;
mod egress;
mod error;
mod files;
mod gpus;
#[cfg(target_os = "linux")]
mod gvisor;
#[cfg(test)]
mod hostile_guest;
mod input;
pub mod interpreter;
#[cfg(target_os = "linux")]
mod microvm;
mod outcome;
mod piped;
mod pool;
#[cfg(target_os = "linux")]
mod process;
mod profiles;
pub mod remote;
mod run;
mod runtime;
mod sandbox;
mod saved;
mod server;
mod session;
#[cfg(target_os = "linux")]
mod site;
mod snapshots;
mod spec;
mod template;
mod tier;
mod usage;
mod witness;

pub use attestation::{
    Appraising, Attested, Built, Claim, Confidential, Examiner, Reference, Verdict,
};
pub use diagnosis::{Check, Status, diagnose, diagnose_confidential, diagnose_gpus, diagnose_tier};
pub use egress::{ByteStream, Egress, Via};
pub use error::Error;
pub use files::{Change, ChangeKind, Manifest};
pub use gpus::Gpus;
pub use input::Input;
pub use lazaret_gate::tls::Key;
pub use lazaret_gate::{Platform, PublicKey};
pub use lazaret_guest_protocol::CA_VARIABLES;
pub use lazaret_guest_protocol::activity::{Activity, FileChange, Program};
pub use outcome::{Limit, Outcome};
pub use piped::{Printed, Stdin};
pub use pool::Pool;
pub use profiles::{apparmor_profile, seccomp_profile};
pub use run::{Event, Run};
pub use runtime::Runtime;
pub use sandbox::{Enforcement, Facts, Sandbox};
pub use saved::Saved;
pub use server::Server;
pub use spec::{Gvisor, Hypervisor, Limits, Microvm, Mode, Root, Spec, TOOLS_FOLDER, Tier};
pub use usage::Usage;
pub use witness::Alert;

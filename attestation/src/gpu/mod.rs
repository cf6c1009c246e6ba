//! The verifier for NVIDIA's Hopper and Blackwell GPUs. It reads no file, network or clock.
//!
//! [`verify`] checks the bundle that goes with a CPU's evidence, and [`inspect`] a file for a
//! person. Both return [`Findings`], which admit nothing until a [`Policy`] has no objection.
//! [`needs`], [`check_rim`] and [`StatusQuery`] serve whoever fetches and caches collateral.

mod asn1;
mod chain;
mod claims;
mod device;
mod fetching;
mod inputs;
mod ocsp;
mod policy;
mod rim;
mod spdm;
mod verifier;
mod xml;
mod xmldsig;

pub use claims::{Architecture, Claims, DriverVersion, Findings, Mode, Unchecked, VbiosVersion};
pub use fetching::{Checked, Needs, RimQuery, StatusQuery, check_rim, needs, read_rim_answer};
pub use inputs::{is_collateral, is_evidence};
pub use policy::Policy;
pub use verifier::{inspect, verify};

//! Makes attestation evidence, from inside a confidential VM or from a simulated platform.
//!
//! A [`Binding`] gives the 64 bytes that tie evidence to one exchange, a [`Platform`] has the
//! hardware sign them, and [`Evidence`] carries the result to a verifier. This crate verifies
//! nothing, so that a guest can link it alone.

mod azure;
mod binding;
pub mod confidential_space;
mod diagnosis;
mod error;
mod evidence;
pub mod gpu;
mod hcl;
mod http;
mod platform;
mod sev_guest;
#[cfg(feature = "simulated")]
pub mod simulated;
mod tpm;
mod tsm;

pub use binding::{Binding, Role};
pub use diagnosis::Diagnosis;
pub use error::Error;
pub use evidence::{Evidence, Kind, Vtpm};
pub use hcl::HclReport;
pub use platform::{Machine, Platform};

/// The certificates (DER) at the top of the simulated platform's chains.
///
/// Their private keys are public, so evidence under them proves nothing about any machine.
pub mod test_root {
    /// The root of simulated SEV-SNP evidence.
    pub const SNP: &[u8] = include_bytes!("../test-root/snp-root.der");
    /// The root of simulated TDX evidence.
    pub const TDX: &[u8] = include_bytes!("../test-root/tdx-root.der");
}

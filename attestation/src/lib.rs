//! Verifiers and appraisal for evidence from SEV-SNP, TDX, NVIDIA's GPUs and the clouds.
//!
//! [`appraise`] decides admission: it needs a [`Binding`] and at least one [`Policy`], and returns
//! an [`Appraisal`] that nothing else can make. [`inspect`] examines evidence for a person, and
//! says what it was given nothing to check. Both are pure: they read no file, network or clock.
//! Both take milliseconds of CPU time, so keep them off async threads.

#![forbid(unsafe_code)]

mod appraisal;
mod claims;
pub mod cloud;
mod collateral;
mod encoding;
mod findings;
pub mod gpu;
mod inspection;
mod memo;
mod policy;
mod reason;
mod snp;
mod tdx;
pub mod vendor;
mod x509;

pub use appraisal::{Appraisal, appraise, appraise_with_keys};
pub use claims::{
    Claims, EventLog, FirmwareVersion, Hex, Mitigations, SnpClaims, SnpTcb, SnpTcbs, TdxClaims,
    TdxTcb,
};
pub use collateral::NamedBytes;
pub use findings::Unchecked;
pub use inspection::{Report, Verdict, inspect};
pub use lazaret_attester::{Binding, Evidence, Kind, Role};
pub use policy::{Deadline, Measured, Policy};
pub use reason::{Code, Reason, Rejection};

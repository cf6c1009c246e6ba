//! Evidence that passes through a cloud: Azure's vTPM, and the tokens of Google Confidential Space
//! and Azure Attestation.
//!
//! [`open_vtpm`] and [`verify_token`] return claims, whose `report_data` the caller compares with
//! its binding. A policy table's `judge` then refuses them, or says how much was measured.

mod azure_policy;
mod confidential_space;
mod keys;
mod maa;
mod table;
mod token;
mod tpm_quote;
mod vtpm;

pub use azure_policy::AzurePolicy;
pub(crate) use azure_policy::BOOT_PCRS;
pub use confidential_space::{ConfidentialSpaceClaims, ConfidentialSpacePolicy};
pub use keys::IssuerKeys;
pub use maa::{MaaClaims, MaaPolicy};
pub use table::{Digest, Judgement};
pub use token::{TokenClaims, verify_token};
pub(crate) use token::{as_evidence, keys_url};
pub use vtpm::{VtpmClaims, open_vtpm};

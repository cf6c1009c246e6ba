//! The partner credential, which lets one DID call named agents on one hub: its formats, the
//! chains in which holders pass it on, its status lists, and presentations of it.

mod chain;
mod claims;
mod presentation;
mod reading;
mod secured;
mod status;

pub use chain::{Chain, Credential, Verified};
pub use claims::{Budget, Claims, Format};
pub use presentation::Presentation;
pub use status::{Status, StatusEntry, StatusList};

/// The largest credential or chain that is read, in bytes.
pub const MAX_SIZE: usize = 32 * 1024;
/// How many times a credential can be passed on.
pub const MAX_DEPTH: u8 = 7;

const V2: &str = "https://www.w3.org/ns/credentials/v2";
const V1: &str = "https://www.w3.org/2018/credentials/v1";
const TYPE: &str = "LazaretPartnerCredential";

fn malformed(cause: impl ToString) -> crate::Error {
    crate::Error::Credential(cause.to_string())
}

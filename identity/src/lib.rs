//! Who is speaking: keys, DIDs, credentials, request signatures and tokens.
//!
//! Everything here is pure. Bytes, trusted keys and a time go in, and a value that only a
//! successful check can make comes out.

#![forbid(unsafe_code)]

pub mod anp;
pub mod credential;
pub mod data_integrity;
mod did;
mod document;
pub mod dpop;
mod error;
pub mod jcs;
pub mod json;
pub mod jwe;
mod jwk;
pub mod jws;
mod jwt;
mod public_key;
pub mod request_signature;
mod signing_key;
mod single_use;
pub mod vouch;

pub use did::Did;
pub use document::Document;
pub use error::Error;
pub use jwk::Jwk;
pub use jwt::{JwkSet, Jwt};
pub use public_key::{Curve, PublicKey};
pub use signing_key::{SigningKey, random};
pub use single_use::SingleUse;

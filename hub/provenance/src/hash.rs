//! SHA-256 values, written as hex.

use std::fmt;

use aws_lc_rs::digest::{Context, SHA256};
use serde::ser::Error;
use serde::{Deserialize, Serialize, Serializer};

/// A SHA-256 value.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Hash(
    #[serde(serialize_with = "in_hex", deserialize_with = "hex::deserialize")] pub [u8; 32],
);

/// Each entry has several, and `hex` would build a string for each, a character at a time.
fn in_hex<S: Serializer>(hash: &[u8; 32], to: S) -> Result<S::Ok, S::Error> {
    let mut digits = [0; 64];
    hex::encode_to_slice(hash, &mut digits).map_err(S::Error::custom)?;
    to.serialize_str(str::from_utf8(&digits).map_err(S::Error::custom)?)
}

impl Hash {
    /// The hash of `parts`, one after another.
    pub fn of(parts: &[&[u8]]) -> Self {
        let mut context = Context::new(&SHA256);
        parts.iter().for_each(|part| context.update(part));
        let mut hash = [0; 32];
        hash.copy_from_slice(context.finish().as_ref());
        Self(hash)
    }
}

impl fmt::Display for Hash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl fmt::Debug for Hash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

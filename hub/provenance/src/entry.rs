//! One entry, and the leaf that stands for it in the tree.
//!
//! The tree holds only a salted hash, so an entry can be shown alone, or erased, and nothing can
//! be guessed about its neighbours from their leaves.

use serde::{Deserialize, Serialize};

use crate::Hash;

/// The first byte of every leaf of this format.
const LEAF_VERSION: u8 = 1;

/// Random bytes that keep a hash from being guessed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Salt(#[serde(with = "hex")] pub [u8; 16]);

impl Salt {
    /// SHA-256 of the salt and then `bytes`. Entries and payloads are both hashed this way.
    pub fn hash(&self, bytes: &[u8]) -> Hash {
        Hash::of(&[&self.0, bytes])
    }
}

/// An entry as it is stored.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Entry {
    /// Fresh for this entry.
    pub salt: Salt,
    /// One JSON object on one line. It is hashed as it stands and never encoded again.
    pub text: String,
}

impl Entry {
    /// The name by which other entries refer to this one.
    pub fn hash(&self) -> Hash {
        self.salt.hash(self.text.as_bytes())
    }

    /// The leaf for the entry with this hash.
    pub fn leaf(hash: &Hash) -> Vec<u8> {
        [&[LEAF_VERSION], hash.0.as_slice()].concat()
    }
}

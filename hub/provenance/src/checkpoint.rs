//! C2SP checkpoints: the signed size and root of a log.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use lazaret_identity::SigningKey;
use serde::Serialize;

use crate::{Error, Hash, Tree, VerifierKey, note};

/// The state of a log at one moment.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Checkpoint {
    /// The log's name.
    pub origin: String,
    /// The number of entries.
    pub size: u64,
    /// The Merkle tree hash.
    pub root: Hash,
}

impl Checkpoint {
    /// Signs the present state of `tree`, as a note.
    pub fn sign(origin: &str, tree: &Tree, key: &SigningKey) -> Result<String, Error> {
        let text = format!("{origin}\n{}\n{}\n", tree.size(), STANDARD.encode(tree.root().0));
        note::sign(&text, origin, key)
    }

    /// Reads a checkpoint of the log that `key` is named after.
    pub fn open(note: &str, key: &VerifierKey) -> Result<Self, Error> {
        let mut lines = key.open(note)?.lines();
        if lines.next() != Some(key.name()) {
            return Err(Error::Checkpoint("it belongs to another log"));
        }
        let size = (lines.next())
            .and_then(|line| line.parse::<u64>().ok().filter(|size| size.to_string() == line))
            .ok_or(Error::Checkpoint("its size is not a plain number"))?;
        let root = (lines.next())
            .and_then(|line| STANDARD.decode(line).ok()?.try_into().ok())
            .ok_or(Error::Checkpoint("its root is not a SHA-256 value"))?;
        Ok(Self { origin: key.name().into(), size, root: Hash(root) })
    }
}

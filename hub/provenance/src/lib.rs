//! The provenance log's format, and its offline verifier.
//!
//! An [`Entry`] is stored bytes and a salt. Its salted [`Hash`] makes a leaf of an RFC 6962
//! [`Tree`], whose root the hub signs as a C2SP [`Checkpoint`]. A [`bundle`] holds a checkpoint
//! and every entry under it, and can be checked with nothing but the log's key.

#![forbid(unsafe_code)]

pub mod bundle;
mod checkpoint;
mod entry;
mod hash;
mod note;
mod tree;

pub use checkpoint::Checkpoint;
pub use entry::{Entry, Salt};
pub use hash::Hash;
pub use note::VerifierKey;
pub use tree::Tree;

/// Why a key, checkpoint or bundle was refused.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum Error {
    #[error("not a log key: {0}; `lazaret log key` prints one")]
    Key(&'static str),
    #[error("the checkpoint is malformed: {0}")]
    Checkpoint(&'static str),
    #[error("the checkpoint is not signed by this key")]
    Signature,
    #[error("line {line} of the bundle: {cause}")]
    Malformed { line: u64, cause: String },
    #[error("entry {0} was changed: its content does not match its hash")]
    Changed(u64),
    #[error("entry {found} stands where entry {expected} should: one was dropped or moved")]
    Misplaced { expected: u64, found: u64 },
    #[error("the checkpoint covers {signed} entries, and the bundle holds {found}")]
    Count { signed: u64, found: u64 },
    #[error("the entries do not give the signed root: one was changed, replaced or moved")]
    Root,
    #[error("cannot read the bundle: {0}")]
    Io(#[from] std::io::Error),
}

impl Error {
    /// A stable name for the cause.
    pub fn code(&self) -> &'static str {
        match self {
            Self::Key(_) => "invalid_log_key",
            Self::Checkpoint(_) => "invalid_checkpoint",
            Self::Signature => "checkpoint_signature",
            Self::Malformed { .. } => "invalid_bundle",
            Self::Changed(_) => "entry_changed",
            Self::Misplaced { .. } => "entry_misplaced",
            Self::Count { .. } => "entry_count",
            Self::Root => "root_mismatch",
            Self::Io(_) => "unreadable_bundle",
        }
    }
}

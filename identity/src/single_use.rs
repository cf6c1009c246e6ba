//! What a verifier must remember so that a signature, proof or challenge counts only once.

use aws_lc_rs::digest::{SHA256, digest};
use chrono::{DateTime, Utc};

/// Names something that counts once.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct SingleUse {
    fingerprint: [u8; 32],
    stale_after: DateTime<Utc>,
}

impl SingleUse {
    /// Names `content`, which counts until `stale_after` at the latest.
    pub fn new(content: &[u8], stale_after: DateTime<Utc>) -> Self {
        let mut fingerprint = [0; 32];
        fingerprint.copy_from_slice(digest(&SHA256, content).as_ref());
        Self { fingerprint, stale_after }
    }

    /// A hash of what was signed. A replay has the same one, however its signature is spelt.
    pub fn fingerprint(&self) -> &[u8; 32] {
        &self.fingerprint
    }

    /// When time alone refuses it, and it can be forgotten.
    pub fn stale_after(&self) -> DateTime<Utc> {
        self.stale_after
    }
}

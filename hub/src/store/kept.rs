//! What log entries name by its digest: evidence, collateral, credentials, policies and receipts.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, MutexGuard};

use lazaret_provenance::{Hash, Kept};

use super::Store;
use super::sql::query;
use super::writer::Reach;
use crate::locked::Locked;
use crate::refusal::Result;

/// A task's item of this kind is the signed head of one of its requests.
pub(super) const SIGNATURE: &str = "signature";
const MOST_KNOWN: usize = 1 << 14;

#[derive(Clone)]
pub(crate) struct Blob {
    pub(crate) digest: Hash,
    content: Arc<[u8]>,
}

/// All that one entry names, by role.
#[derive(Debug, Clone, Default)]
pub(crate) struct Keeping {
    pub(crate) named: Kept,
    blobs: Vec<Blob>,
}

/// Some of the digests that are on disk, so that most entries cost no write for theirs.
#[derive(Debug, Default)]
pub(super) struct Known(Mutex<HashSet<Hash>>);

impl Blob {
    pub(crate) fn of(content: impl AsRef<[u8]>) -> Self {
        Self { digest: Hash::of(&[content.as_ref()]), content: content.as_ref().into() }
    }
}

impl std::fmt::Debug for Blob {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.digest.fmt(f)
    }
}

impl From<Kept> for Keeping {
    /// For what has been stored already.
    fn from(named: Kept) -> Self {
        Self { named, blobs: Vec::new() }
    }
}

impl Keeping {
    pub(crate) fn with(mut self, role: &str, blobs: impl IntoIterator<Item = Blob>) -> Self {
        for blob in blobs {
            self.name(role, blob.digest);
            self.blobs.push(blob);
        }
        self
    }

    /// Names something that is stored in another way.
    pub(crate) fn name(&mut self, role: &str, digest: Hash) {
        let digests = self.named.entry(role.into()).or_default();
        digests.extend((!digests.contains(&digest)).then_some(digest));
    }

    pub(crate) fn size(&self) -> usize {
        self.blobs.iter().map(|blob| blob.content.len()).sum()
    }
}

/// Where a signature is among its task's items.
pub(super) fn position(digest: &Hash) -> i64 {
    i64::from_be_bytes(digest.0.first_chunk().copied().unwrap_or_default())
}

impl Store {
    fn known(&self) -> MutexGuard<'_, HashSet<Hash>> {
        self.known.0.locked()
    }

    /// Stores what an entry is about to name, and returns the names.
    pub(crate) async fn keep(&self, Keeping { named, mut blobs }: Keeping) -> Result<Kept> {
        blobs.retain(|blob| !self.known().contains(&blob.digest));
        if !blobs.is_empty() {
            let insert = |Blob { digest, content }: &Blob| {
                query(
                    "INSERT INTO kept VALUES (?, ?) ON CONFLICT DO NOTHING",
                    (*digest, &content[..]),
                )
            };
            match self.is_shared() {
                // One at a time, since other replicas are storing the same ones.
                true => {
                    for blob in &blobs {
                        self.readers.all::<i64>(insert(blob)).await?;
                    }
                }
                false => drop(
                    self.change_all(Reach::Own, blobs.iter().map(insert).collect(), None).await?,
                ),
            }
            let mut known = self.known();
            if known.len() > MOST_KNOWN {
                known.clear();
            }
            known.extend(blobs.iter().map(|blob| blob.digest));
        }
        Ok(named)
    }

    /// `None` if it has been erased with the `task` whose entry names it.
    pub(crate) async fn kept(&self, digest: Hash, task: Option<&str>) -> Result<Option<Vec<u8>>> {
        let kept = query("SELECT content FROM kept WHERE digest = ?", (digest,));
        if let found @ Some(_) = self.readers.first(kept).await? {
            return Ok(found);
        }
        let signature = query(
            "SELECT body FROM task_items JOIN tasks ON number = task
             WHERE id = ? AND kind = ? AND position = ?",
            (task, SIGNATURE, position(&digest)),
        );
        Ok(self.readers.first(signature).await?.map(String::into_bytes))
    }
}

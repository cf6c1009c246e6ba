//! Lists what the cache holds, and removes what is not wanted.

use std::collections::HashSet;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde::Serialize;

use super::{
    BLOBS, Cache, NAMES, Pin, RECORD, ROOTS, SCRATCH, TURNS, attempt, blocking, entries, remove,
    stored, wait_for,
};
use crate::Digest;
use crate::error::{At, Result};
use crate::image::Record;

/// One image in the cache.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct Listed {
    /// As [`Image::digest`](crate::Image::digest).
    pub digest: Digest,
    /// The names that are pinned to it.
    pub names: Vec<String>,
    /// Bytes in its files.
    pub size: u64,
    /// The image that it was made from by adding a layer.
    pub base: Option<Digest>,
    /// Whether some process holds it.
    pub in_use: bool,
}

/// What pruning did.
#[derive(Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Pruned {
    /// The images that are gone.
    pub removed: Vec<Digest>,
    /// Those that would be, if no process held them.
    pub in_use: Vec<Digest>,
    /// Bytes that the disk got back.
    pub freed: u64,
}

fn read<T: serde::de::DeserializeOwned>(path: &Path) -> Option<T> {
    stored(&File::open(path).ok()?, path).ok()
}

fn digest_of(path: &Path) -> Option<Digest> {
    Digest::from_hex(path.file_name()?.to_str()?)
}

impl Cache {
    /// Every image, in the order of their names.
    pub async fn list(&self) -> Result<Vec<Listed>> {
        let _entered = self.enter().await?;
        let pins = entries(&self.folder.join(NAMES))?;
        let mut pins: Vec<Pin> = pins.iter().filter_map(|path| read(path)).collect();
        pins.sort_by(|a, b| a.name.cmp(&b.name));
        let mut all = Vec::new();
        for root in entries(&self.folder.join(ROOTS))? {
            let path = root.join(RECORD);
            let Some(Record { digest, size, derived, .. }) = read(&path) else { continue };
            let names = pins.iter().filter(|pin| pin.digest == digest).map(|pin| pin.name.clone());
            let in_use = attempt(&path, File::try_lock)?.is_none();
            let base = derived.map(|(base, _)| base);
            all.push(Listed { digest, names: names.collect(), size, base, in_use });
        }
        all.sort_by(|a, b| (&a.names, a.digest).cmp(&(&b.names, b.digest)));
        Ok(all)
    }

    /// Removes every image that has none of these names and that no process holds, and every layer
    /// that no remaining image has. It first waits for the work that is under way.
    pub async fn prune(&self, keep: impl FnOnce() -> Result<Vec<String>>) -> Result<Pruned> {
        let alone = wait_for(&self.folder.join("lock"), File::try_lock).await?;
        let (cache, keep) = (self.clone(), keep()?);
        blocking(move || {
            let _alone = alone;
            cache.prune_alone(&keep)
        })
        .await
    }

    fn prune_alone(&self, keep: &[String]) -> Result<Pruned> {
        let before = occupied(&self.folder);
        let part = |name| entries(&self.folder.join(name));
        [part(SCRATCH)?, part(TURNS)?].concat().iter().try_for_each(|path| remove(path))?;
        let wanted: HashSet<_> = keep.iter().filter_map(|name| self.stands_for(name)).collect();
        let (mut pruned, mut kept, mut blobs) = (Pruned::default(), HashSet::new(), HashSet::new());
        for root in part(ROOTS)? {
            let Some(digest) = digest_of(&root) else { continue };
            let record: Option<Record> = read(&root.join(RECORD));
            if record.is_none() || !wanted.contains(&digest) {
                if attempt(&root.join(RECORD), File::try_lock)?.is_some() {
                    // First out of sight, so that a kill cannot leave half an image in its place.
                    let doomed = self.folder.join(SCRATCH).join(digest.hex());
                    fs::rename(&root, &doomed).at(&root)?;
                    remove(&doomed)?;
                    pruned.removed.push(digest);
                    continue;
                }
                pruned.in_use.push(digest);
            }
            kept.insert(digest);
            blobs.extend(record.into_iter().flat_map(|record| record.blobs));
        }
        for path in part(NAMES)? {
            if !read::<Pin>(&path).is_some_and(|pin| kept.contains(&pin.digest)) {
                remove(&path)?;
            }
        }
        for path in part(BLOBS)? {
            if !digest_of(&path).is_some_and(|digest| blobs.contains(&digest)) {
                remove(&path)?;
            }
        }
        Ok(Pruned { freed: before.saturating_sub(occupied(&self.folder)), ..pruned })
    }
}

/// Bytes on the disk under `folder`, with each file counted once.
fn occupied(folder: &Path) -> u64 {
    let (mut ahead, mut seen, mut bytes) = (vec![folder.to_owned()], HashSet::new(), 0);
    while let Some(path) = ahead.pop() {
        let Ok(found) = path.symlink_metadata() else { continue };
        if found.nlink() == 1 || seen.insert(found.ino()) {
            bytes += found.blocks() * 512;
        }
        if found.is_dir() {
            ahead.extend(entries(&path).unwrap_or_default());
        }
    }
    bytes
}

//! An unpacked image, and what the cache records about it.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::Digest;

/// An image in the cache. It is not pruned, by any process, while a clone of this value lives.
#[derive(Clone, Debug)]
pub struct Image {
    pub(crate) folder: PathBuf,
    pub(crate) record: Arc<Record>,
    pub(crate) _lease: Arc<File>,
}

/// How an image asks to be run.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Settings {
    /// The words that come before `cmd`.
    pub entrypoint: Vec<String>,
    /// The default arguments, or without an entrypoint the default command.
    pub cmd: Vec<String>,
    /// Its variables.
    pub env: BTreeMap<String, String>,
    /// An absolute path.
    pub workdir: Option<String>,
}

/// `image.json`, a stored format.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) digest: Digest,
    pub(crate) settings: Settings,
    /// Bytes in its files.
    pub(crate) size: u64,
    /// Its layers as a registry has them.
    pub(crate) blobs: Vec<Digest>,
    /// The image that it was made from, and the layer that was added.
    pub(crate) derived: Option<(Digest, Digest)>,
}

pub(crate) const TREE: &str = "tree";

impl Image {
    /// The digest of its manifest for this platform. An old `docker save` archive has no manifest,
    /// and gives that of its configuration.
    pub fn digest(&self) -> Digest {
        self.record.digest
    }

    /// How it asks to be run.
    pub fn settings(&self) -> &Settings {
        &self.record.settings
    }

    /// Bytes in its files.
    pub fn size(&self) -> u64 {
        self.record.size
    }

    /// The digest of the layer that a [`Draft`](crate::Draft) added to make it.
    pub fn added_layer(&self) -> Option<Digest> {
        self.record.derived.map(|(_, layer)| layer)
    }

    /// Its root folder. Files in it may be hard links into other images, so never change one.
    pub fn tree(&self) -> PathBuf {
        self.folder.join(TREE)
    }

    /// A place for a disk made from the tree, which is pruned with it.
    pub fn disk(&self) -> PathBuf {
        self.folder.join("disk")
    }
}

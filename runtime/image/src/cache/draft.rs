//! Makes an image from another and one more layer.

use std::path::PathBuf;

use super::{Cache, Turn};
use crate::error::Result;
use crate::{Image, unpack};

/// The sole right to make the image of one name. Others who ask for it wait until this is dropped.
#[derive(Debug)]
pub struct Draft {
    turn: Turn,
    name: String,
}

impl Cache {
    /// Starts on the image of this name, which must stand for all that decides its content.
    pub async fn draft(&self, name: &str) -> Result<Draft> {
        Ok(Draft { turn: self.turn(name).await?, name: name.into() })
    }
}

impl Draft {
    /// The image that was kept under this name before, if there is one.
    pub fn kept(&self) -> Result<Option<Image>> {
        let cache = &self.turn.cache;
        cache.pinned(&self.name)?.map_or(Ok(None), |digest| cache.lease(digest))
    }

    /// Fails unless a layer of this many bytes fits on the disk.
    pub fn check_room(&self, bytes: u64) -> Result<()> {
        self.turn.cache.bounds.check_room(self.turn.scratch(), bytes)
    }

    /// Where to write the layer's tar.
    pub fn layer(&self) -> PathBuf {
        self.turn.scratch().join("layer")
    }

    /// Puts the layer on `base`. The result has a digest of its own, and as yet no name.
    pub async fn apply(&self, base: &Image) -> Result<Image> {
        let (base, layer) = (base.clone(), self.layer());
        self.turn
            .work(move |turn, budget| turn.make(|to| unpack::derived(&base, &layer, to, budget)))
            .await
    }

    /// Pins the name to `image`.
    pub async fn keep(self, image: &Image) -> Result<()> {
        self.turn.cache.name(&self.name, image).await
    }
}

//! Pulls an image: resolves its name, downloads the layers that the cache lacks, and unpacks them.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use http::StatusCode;
use tokio::io::AsyncWriteExt;

use crate::archive::Archive;
use crate::budget::STRIDE;
use crate::cache::Turn;
use crate::digest::Hashing;
use crate::documents::{self, Configuration, DEEPEST_INDEX, Descriptor, Document, Manifest};
use crate::error::{At, Error, Result};
use crate::reference::Version;
use crate::registry::Repository;
use crate::unpack::{self, Plan};
use crate::{Access, Cache, Digest, Image, Progress, Reference, Stage, Watcher};

const AT_ONCE: usize = 3;
/// The waits before a layer whose download broke is asked for again.
const RETRIES: [Duration; 3] = [Duration::ZERO, Duration::from_secs(1), Duration::from_secs(4)];

/// What to do with a tag that the cache has already pinned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tag {
    /// Use the pinned image, and ask nobody.
    Keep,
    /// Ask the registry, and pin what it says.
    Renew,
}

impl Cache {
    /// The image of this name, which is pinned to it once the whole image is in the cache.
    pub async fn pull(
        &self,
        reference: &Reference,
        access: &Access,
        tag: Tag,
        watcher: Watcher,
    ) -> Result<Image> {
        let name = reference.to_string();
        let turn = self.turn(&name).await?;
        if (tag == Tag::Keep || !reference.is_tag())
            && let Some(image) = self.find(reference).await?
        {
            return self.name(&name, &image).await.map(|()| image);
        }
        let repository = Repository::new(reference, access)?;
        let (digest, manifest) = resolve(&repository, &reference.version).await?;
        let image = match self.lease(digest)? {
            Some(image) => image,
            None => {
                let config = repository.configuration(manifest.config.digest).await?;
                manifest.config.check_bytes(&config, "its configuration")?;
                let configuration = Configuration::read(&config, manifest.layers.len())?;
                download(&turn, &repository, &manifest.layers, &watcher).await?;
                let layers = manifest.layers.into_iter().map(|l| (l.digest.hex(), Some(l)));
                let plan = Plan { digest, configuration, layers: layers.collect() };
                let blobs = Archive::Folder(self.blobs());
                turn.work(move |turn, budget| {
                    turn.make(|to| unpack::image(plan, &blobs, to, budget, &watcher))
                })
                .await?
            }
        };
        self.name(&name, &image).await.map(|()| image)
    }
}

/// The manifest for this machine, and its digest.
async fn resolve(repository: &Repository<'_>, version: &Version) -> Result<(Digest, Manifest)> {
    let mut bytes = repository.manifest(version).await?;
    if let Version::Digest(digest) = version {
        digest.check(Digest::of(&bytes), "its manifest")?;
    }
    for _ in 0..DEEPEST_INDEX {
        let entry = match Document::read(&bytes)? {
            Document::Manifest(manifest) => return Ok((Digest::of(&bytes), manifest)),
            Document::Index(entries) => documents::choose(&entries)?,
        };
        bytes = repository.manifest(entry.digest).await?;
        entry.check_bytes(&bytes, "its manifest")?;
    }
    Err(documents::too_deep())
}

async fn download(
    turn: &Turn,
    repository: &Repository<'_>,
    layers: &[Descriptor],
    watcher: &Watcher,
) -> Result<()> {
    let size = |layers: &[Descriptor]| layers.iter().map(|l| l.size).fold(0, u64::saturating_add);
    turn.cache.bounds.check_size(size(layers))?;
    let distinct: BTreeMap<_, _> = layers.iter().map(|l| (l.digest, l.clone())).collect();
    let missing: Vec<_> = turn
        .work(move |turn, _| {
            let is_whole = |digest: Digest| {
                let file = File::open(turn.cache.blobs().join(digest.hex()));
                file.and_then(Digest::of_reader).is_ok_and(|found| found == digest)
            };
            Ok(distinct.into_values().filter(|layer| !is_whole(layer.digest)).collect())
        })
        .await?;
    let (total, done) = (size(&missing), AtomicU64::new(0));
    turn.cache.bounds.check_room(turn.scratch(), total)?;
    let advance = |bytes: u64| {
        let done = total.min(done.fetch_add(bytes, Ordering::Relaxed) + bytes);
        watcher(Progress { stage: Stage::Downloading, done, total });
    };
    let download = Download { turn, repository, advance: &advance };
    let all: Vec<_> = missing.iter().map(|layer| download.layer(layer)).collect();
    stream::iter(all).buffer_unordered(AT_ONCE).try_collect().await
}

struct Download<'a> {
    turn: &'a Turn,
    repository: &'a Repository<'a>,
    advance: &'a (dyn Fn(u64) + Sync),
}

impl Download<'_> {
    async fn layer(&self, layer: &Descriptor) -> Result<()> {
        let draft = self.turn.scratch().join(layer.digest.hex());
        let (mut received, mut retries) = (Hashing::new(()), RETRIES.into_iter());
        while let Err(error) = self.rest(layer, &draft, &mut received).await {
            match (&error, retries.next()) {
                (Error::Unavailable(_), Some(wait)) => tokio::time::sleep(wait).await,
                _ => return Err(error),
            }
        }
        layer.check(received.finish(), "a layer")?;
        // It is hashed again before each use, so it need not be flushed to the disk.
        std::fs::rename(&draft, self.turn.cache.blobs().join(layer.digest.hex())).at(&draft)
    }

    /// Adds what has not been received yet to `draft`.
    async fn rest(
        &self,
        layer: &Descriptor,
        draft: &Path,
        received: &mut Hashing<()>,
    ) -> Result<()> {
        let reply = self.repository.layer(layer, received.size).await?;
        if reply.status() != StatusCode::PARTIAL_CONTENT {
            *received = Hashing::new(());
        }
        let file = File::options().create(true).append(true).open(draft).at(draft)?;
        file.set_len(received.size).at(draft)?;
        let (mut file, mut body) = (tokio::fs::File::from_std(file), reply.into_stream());
        while let Some(chunk) = body.next().await {
            let chunk = chunk.map_err(|error| self.repository.explain(error, true))?;
            let strides = received.size / STRIDE;
            received.add(&chunk);
            if received.size > layer.size {
                let Descriptor { digest, size, .. } = layer;
                return Err(Error::Mismatch(format!("the layer {digest} has over {size} bytes")));
            }
            if received.size / STRIDE > strides {
                self.turn.cache.bounds.check_room(self.turn.scratch(), STRIDE)?;
            }
            file.write_all(&chunk).await.at(draft)?;
            file.flush().await.at(draft)?;
            (self.advance)(chunk.len() as u64);
        }
        Ok(())
    }
}

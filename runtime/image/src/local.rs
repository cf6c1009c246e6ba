//! Loads an image from this machine: an OCI layout or the output of `docker save`.

use std::fmt;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use serde::Deserialize;

use crate::archive::{Archive, not_an_image};
use crate::cache::Pin;
use crate::documents::{self, Configuration, DEEPEST_INDEX, Descriptor, Document};
use crate::error::{Error, Result, quote};
use crate::unpack::{self, Plan};
use crate::{Cache, Digest, Image, Reference, Watcher};

const LAYOUT_INDEX: &str = "index.json";
const DOCKER_INDEX: &str = "manifest.json";
const NAMES: [&str; 2] = ["io.containerd.image.name", "org.opencontainers.image.ref.name"];

/// A layout or a `docker save` archive, as a folder or a tar, which may be compressed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Local {
    /// Where it is.
    pub path: PathBuf,
    /// Which image, where it holds several.
    pub name: Option<String>,
}

impl fmt::Display for Local {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.path.display())?;
        self.name.iter().try_for_each(|name| write!(f, "#{name}"))
    }
}

impl Local {
    /// Changes when the image does, and is known without reading it.
    fn stamp(&self) -> Result<String> {
        let found = self.path.metadata().map_err(|error| Error::NotFound(error.to_string()))?;
        let indexes = [LAYOUT_INDEX, DOCKER_INDEX].map(|name| self.path.join(name).metadata());
        let files = indexes.into_iter().flatten().chain([found]).filter(|file| file.is_file());
        let stamp: String = files
            .map(|f| format!("{} {} {}.{};", f.ino(), f.len(), f.ctime(), f.ctime_nsec()))
            .collect();
        if stamp.is_empty() { Err(not_an_image()) } else { Ok(stamp) }
    }

    fn wants(&self, names: &[String]) -> bool {
        let Some(wanted) = &self.name else { return true };
        let full = wanted.parse::<Reference>().ok();
        names.iter().any(|name| name == wanted || (full.is_some() && name.parse().ok() == full))
    }

    fn unclear(&self, names: impl Iterator<Item = String>) -> Error {
        let names = quote(names.collect::<Vec<_>>().join(", "));
        let problem =
            if self.name.is_some() { "no one image of that name" } else { "not just one" };
        Error::NotFound(format!("of the images {names} it has {problem}; end its path with #NAME"))
    }

    /// The image, and the names that the archive gives it.
    fn plan(&self, archive: &Archive) -> Result<(Plan, Vec<String>)> {
        if archive.find(LAYOUT_INDEX)?.is_some()
            && let Document::Index(entries) = Document::read(&archive.document(LAYOUT_INDEX)?)?
            && !entries.is_empty()
        {
            return self.in_layout(archive, &entries);
        }
        if archive.find(DOCKER_INDEX)?.is_none() {
            return Err(not_an_image());
        }
        self.in_docker_archive(archive)
    }

    fn in_layout(&self, archive: &Archive, all: &[Descriptor]) -> Result<(Plan, Vec<String>)> {
        let names = |entry: &Descriptor| -> Vec<String> {
            NAMES.iter().filter_map(|key| entry.annotations.as_ref()?.get(*key)).cloned().collect()
        };
        let unclear =
            || self.unclear(all.iter().flat_map(|entry| names(entry).into_iter().take(1)));
        let mut wanted: Vec<_> = all.iter().filter(|e| self.wants(&names(e))).cloned().collect();
        if wanted.is_empty() {
            return Err(unclear());
        }
        let mut entry = documents::choose(&wanted)?;
        wanted.retain(Descriptor::may_run_here);
        let is_variant = |other: &Descriptor| other.has_platform() && names(other) == names(&entry);
        if !wanted.iter().all(|other| other.digest == entry.digest || is_variant(other)) {
            return Err(unclear());
        }
        let given = wanted.iter().flat_map(names).collect();

        let place = |blob: &Descriptor| format!("blobs/sha256/{}", blob.digest.hex());
        let read = |blob: &Descriptor, what| {
            let bytes = archive.document(&place(blob))?;
            blob.check_bytes(&bytes, what).map(|()| bytes)
        };
        for _ in 0..DEEPEST_INDEX {
            match Document::read(&read(&entry, "its manifest")?)? {
                Document::Index(entries) => entry = documents::choose(&entries)?,
                Document::Manifest(manifest) => {
                    let config = read(&manifest.config, "its configuration")?;
                    let configuration = Configuration::read(&config, manifest.layers.len())?;
                    let layers =
                        manifest.layers.into_iter().map(|l| (place(&l), Some(l))).collect();
                    return Ok((Plan { digest: entry.digest, configuration, layers }, given));
                }
            }
        }
        Err(documents::too_deep())
    }

    fn in_docker_archive(&self, archive: &Archive) -> Result<(Plan, Vec<String>)> {
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Saved {
            config: String,
            repo_tags: Option<Vec<String>>,
            layers: Option<Vec<String>>,
        }
        let all: Vec<Saved> = documents::parse(&archive.document(DOCKER_INDEX)?, DOCKER_INDEX)?;
        let names = |saved: &Saved| saved.repo_tags.clone().unwrap_or_default();
        let wanted: Vec<_> = all.iter().filter(|saved| self.wants(&names(saved))).collect();
        let [saved] = wanted[..] else { return Err(self.unclear(all.iter().flat_map(names))) };
        let config = archive.document(&saved.config)?;
        let digest = Digest::of(&config);
        let stem = saved.config.trim_end_matches(".json").rsplit(['/', ':']).next();
        if let Some(named) = stem.and_then(Digest::from_hex) {
            named.check(digest, "its configuration")?;
        }
        let layers: Vec<_> = saved.layers.iter().flatten().map(|l| (l.clone(), None)).collect();
        let configuration = Configuration::read(&config, layers.len())?;
        Ok((Plan { digest, configuration, layers }, names(saved)))
    }
}

impl Cache {
    /// The image that `local` holds now, and the tags that it gives that image, which are not
    /// pinned. A file that has not changed is not read again.
    pub async fn load(&self, local: &Local, watcher: Watcher) -> Result<(Image, Vec<Reference>)> {
        let (local, name) = (local.clone(), local.to_string());
        let turn = self.turn(&name).await?;
        turn.work(move |turn, budget| {
            let stamp = Some(local.stamp()?);
            let known = turn.cache.pin(&name)?.filter(|pin| pin.stamp == stamp);
            if let Some(pin) = known
                && let Some(image) = turn.cache.lease(pin.digest)?
            {
                return Ok((image, references(&pin.tags)));
            }
            let archive = Archive::open(&local.path, &budget.apart())?;
            let (plan, tags) = local.plan(&archive)?;
            let image = match turn.cache.lease(plan.digest)? {
                Some(image) => image,
                None => turn.make(|to| unpack::image(plan, &archive, to, budget, &watcher))?,
            };
            let found = references(&tags);
            turn.cache.set_pin(&Pin { name, digest: image.digest(), stamp, tags })?;
            Ok((image, found))
        })
        .await
    }
}

/// A layout's name is often a bare tag such as `latest`, which names no repository.
fn references(names: &[String]) -> Vec<Reference> {
    let whole = names.iter().filter(|name| name.contains(':'));
    let mut found: Vec<_> = whole.flat_map(|name| name.parse()).filter(Reference::is_tag).collect();
    found.dedup();
    found
}

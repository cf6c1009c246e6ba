//! `image`: the cache of images, and the kernel for microVMs.

use std::path::PathBuf;

use clap::Subcommand;
use indicatif::HumanBytes;
use lazaret_boot::Kernel;
use lazaret_image::{Listed, Reference, Tag};
use serde::Serialize;
use serde_json::json;

use super::ConfigFile;
use super::output::{self, Output, note};
use crate::config::{self, Config, ImageSource};
use crate::images::Images;
use crate::refusal::{Kind, Result};
use crate::state::Folder;

#[derive(Debug, Subcommand)]
pub(super) enum Image {
    /// Fetch images, and pin each tag to what its registry has now
    Pull {
        /// By default, those of the configuration's agents
        #[arg(value_name = "IMAGE")]
        images: Vec<Reference>,
        #[command(flatten)]
        hub: ConfigFile,
    },
    /// Read an OCI layout or a `docker save` archive, and pin the tags that it names
    Load {
        /// A folder or a tar, which may be compressed; PATH#NAME picks one image of several
        path: String,
        /// Pin this tag instead
        #[arg(long = "as", value_name = "IMAGE")]
        tag: Option<Reference>,
        #[command(flatten)]
        hub: ConfigFile,
    },
    /// List the images in the cache
    List(ConfigFile),
    /// Remove the images that no agent names and no hub is using
    Prune(ConfigFile),
    /// Build an agent's measured guest, and print the policy that accepts it
    Build(super::guest::Build),
    /// Prepare the kernel for microVMs from a distribution's package
    Kernel {
        /// A Debian linux-image package
        package: PathBuf,
        /// The folder to make; by default, the one that the configuration uses
        #[arg(long, value_name = "DIR")]
        into: Option<PathBuf>,
        #[command(flatten)]
        hub: ConfigFile,
    },
}

/// A name, and what it stands for now and stood for before.
#[derive(Serialize)]
struct Pinned {
    name: String,
    digest: lazaret_image::Digest,
    previous: Option<lazaret_image::Digest>,
    size: u64,
}

impl Image {
    pub(super) async fn run(self, output: Output) -> Result<()> {
        match self {
            Self::Pull { images, hub } => pull(&Config::load(&hub.config)?, images, output).await,
            Self::Load { path, tag, hub } => {
                load(&Config::load(&hub.config)?, &path, tag, output).await
            }
            Self::List(hub) => list(&Config::load(&hub.config)?, output).await,
            Self::Prune(hub) => prune(&Config::load(&hub.config)?, output).await,
            Self::Build(build) => build.run(output).await,
            Self::Kernel { package, into, hub } => kernel(package, into, &hub, output),
        }
    }
}

impl Pinned {
    /// Notes what `name` stands for before and after `pin`.
    async fn by(
        images: &Images<'_>,
        name: String,
        pin: impl Future<Output = Result<lazaret_image::Image>>,
    ) -> Result<Self> {
        // A damaged pin is about to be replaced.
        let previous = images.cache.pinned(&name).unwrap_or_default();
        let image = pin.await?;
        Ok(Self { name, digest: image.digest(), previous, size: image.size() })
    }
}

fn report(all: &[Pinned], output: Output) -> Result<()> {
    let rows: Vec<_> = all.iter().map(|one| [one.name.clone(), one.digest.to_string()]).collect();
    output.rows(&all, output::table(&rows))?;
    if all.iter().any(|one| one.previous.is_some_and(|before| before != one.digest)) {
        note("A tag has moved. A serving hub takes that up at `lazaret reload`.");
    }
    Ok(())
}

async fn pull(config: &Config, mut wanted: Vec<Reference>, output: Output) -> Result<()> {
    if wanted.is_empty() {
        for agent in config.all_sandboxed() {
            if let Some(ImageSource::Registry(reference)) = &agent.image
                && !wanted.contains(reference)
            {
                wanted.push(reference.clone());
            }
        }
    }
    if wanted.is_empty() {
        return Err(Kind::Usage.refuse("no_image", "no agent has an image to pull; name one"));
    }
    let (images, mut all) = (Images::open(config, None)?, Vec::new());
    for reference in wanted {
        let (name, source) = (reference.to_string(), ImageSource::Registry(reference));
        all.push(Pinned::by(&images, name, images.get(&source, Tag::Renew)).await?);
    }
    report(&all, output)
}

async fn load(config: &Config, path: &str, tag: Option<Reference>, output: Output) -> Result<()> {
    let local = config::local_image(path, |path| std::path::absolute(path).unwrap_or(path.into()));
    let images = Images::open(config, None)?;
    let (image, named) = images.load(&local).await?;
    let mut all = Vec::new();
    for tag in tag.map_or(named, |tag| vec![tag]) {
        let pin = async { Ok(images.cache.tag(&tag, &image).await.map(|()| image.clone())?) };
        all.push(Pinned::by(&images, tag.to_string(), pin).await?);
    }
    if all.is_empty() {
        all.push(Pinned::by(&images, local.to_string(), async { Ok(image) }).await?);
    }
    report(&all, output)
}

async fn list(config: &Config, output: Output) -> Result<()> {
    let all = Images::open(config, None)?.cache.list().await?;
    let row = |one: &Listed| {
        let names =
            one.base.map_or_else(|| one.names.join(", "), |base| format!("setup on {base}"));
        let in_use = if one.in_use { "yes" } else { "no" };
        [one.digest.to_string(), HumanBytes(one.size).to_string(), in_use.into(), names]
    };
    let header = ["DIGEST", "SIZE", "IN USE", "NAMES"];
    output.rows(&all, output::listing(header, all.iter().map(row)))
}

async fn prune(config: &Config, output: Output) -> Result<()> {
    let images = Images::open(config, None)?;
    let pruned = images.cache.prune(|| images.wanted()).await?;
    let removed = pruned.removed.iter().map(|digest| format!("removed {digest}\n"));
    let held = pruned.in_use.iter().map(|digest| format!("kept {digest}, which is in use\n"));
    let lines: String = removed.chain(held).collect();
    output.result(&pruned, format!("{lines}freed {}", HumanBytes(pruned.freed)))
}

fn kernel(package: PathBuf, into: Option<PathBuf>, hub: &ConfigFile, output: Output) -> Result<()> {
    let into = match into {
        Some(folder) => folder,
        None => {
            let config = Config::load(&hub.config)?;
            Folder::beside(config.source.path())?;
            config.kernel()
        }
    };
    let prepared = tokio::task::block_in_place(|| Kernel::prepare(&package, &into));
    let kernel = prepared.map_err(|error| Kind::Usage.refuse("unusable_kernel", error))?;
    let (release, digest) = (kernel.release(), kernel.digest());
    let value = json!({ "release": release, "digest": digest, "folder": into.to_string_lossy() });
    output.result(&value, format!("Linux {release}, {digest}, in {}", into.display()))
}

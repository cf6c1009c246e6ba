//! The JSON that describes an image: indexes, manifests and the configuration, in OCI's and
//! Docker's forms.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use crate::error::{Error, Result, quote};
use crate::{Digest, Settings};

pub(crate) const LARGEST_DOCUMENT: u64 = 4 << 20;
/// How many documents may lead to a manifest, itself included.
pub(crate) const DEEPEST_INDEX: usize = 4;
const MOST_LAYERS: usize = 512;
const CONFIGS: [&str; 2] =
    ["application/vnd.oci.image.config.v1+json", "application/vnd.docker.container.image.v1+json"];
const LAYERS: [&str; 2] =
    ["application/vnd.oci.image.layer.v1.tar", "application/vnd.docker.image.rootfs.diff.tar"];
const COMPRESSIONS: [&str; 5] = ["", "+gzip", "+zstd", ".gzip", ".zstd"];

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Descriptor {
    #[serde(default)]
    media_type: String,
    pub(crate) digest: Digest,
    pub(crate) size: u64,
    platform: Option<Platform>,
    pub(crate) annotations: Option<BTreeMap<String, String>>,
}

#[derive(Clone, Debug, Deserialize)]
struct Platform {
    os: String,
    architecture: String,
    variant: Option<String>,
}

pub(crate) enum Document {
    Index(Vec<Descriptor>),
    Manifest(Manifest),
}

pub(crate) struct Manifest {
    pub(crate) config: Descriptor,
    pub(crate) layers: Vec<Descriptor>,
}

pub(crate) struct Configuration {
    pub(crate) settings: Settings,
    /// The digest of each layer once it is decompressed.
    pub(crate) diff_ids: Vec<Digest>,
}

pub(crate) fn parse<T: DeserializeOwned>(bytes: &[u8], what: &str) -> Result<T> {
    lazaret_identity::json::parse(bytes).map_err(|error| {
        Error::Invalid(format!("{what} cannot be read: {}", quote(error.to_string())))
    })
}

/// This machine's architecture, as images spell it.
fn architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}

impl Platform {
    fn runs_here(&self) -> bool {
        self.os == "linux" && self.architecture == architecture()
    }
}

fn foreign<'a>(offered: impl Iterator<Item = &'a Platform>) -> Error {
    let offered: Vec<_> = offered.map(|p| format!("{}/{}", p.os, p.architecture)).collect();
    let (offered, ours) = (quote(offered.join(", ")), architecture());
    Error::NotFound(format!("it is for {offered}; build it with `--platform linux/{ours}`"))
}

impl Descriptor {
    /// Fails unless this describes content of that digest and size.
    pub(crate) fn check(&self, (digest, size): (Digest, u64), what: &str) -> Result<()> {
        self.digest.check(digest, what)?;
        if size != self.size {
            let promised = self.size;
            return Err(Error::Mismatch(format!("{what} has {size} bytes, and not {promised}")));
        }
        Ok(())
    }

    pub(crate) fn check_bytes(&self, bytes: &[u8], what: &str) -> Result<()> {
        self.check((Digest::of(bytes), bytes.len() as u64), what)
    }

    pub(crate) fn may_run_here(&self) -> bool {
        self.platform.as_ref().is_none_or(Platform::runs_here)
    }

    pub(crate) fn has_platform(&self) -> bool {
        self.platform.is_some()
    }
}

/// The entry of an index for this machine. A variant that needs a newer processor comes last.
pub(crate) fn choose(entries: &[Descriptor]) -> Result<Descriptor> {
    let rank = |entry: &&Descriptor| match entry.platform.as_ref().map(|p| p.variant.as_deref()) {
        Some(None | Some("" | "v1" | "v8")) => (0, None),
        Some(Some(variant)) => (1, Some(variant.to_owned())),
        None => (2, None),
    };
    let best = entries.iter().filter(|entry| entry.may_run_here()).min_by_key(rank);
    best.cloned().ok_or_else(|| foreign(entries.iter().flat_map(|entry| &entry.platform)))
}

pub(crate) fn too_deep() -> Error {
    Error::Invalid(format!("its indexes are nested more than {DEEPEST_INDEX} deep"))
}

impl Document {
    /// Goes by the content alone, which the digest covers, and never by a header.
    pub(crate) fn read(bytes: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Raw {
            schema_version: u32,
            manifests: Option<Vec<Descriptor>>,
            config: Option<Descriptor>,
            layers: Option<Vec<Descriptor>>,
            rootfs: Option<IgnoredAny>,
        }
        let Raw { schema_version, manifests, config, layers, rootfs } =
            parse(bytes, "its manifest")?;
        if schema_version != 2 {
            return Err(Error::Invalid(format!(
                "its manifest has schema {schema_version}; push it again with a current tool"
            )));
        }
        // One digest must not name two images, so a document that is two things at once is none.
        match (manifests, config, layers, rootfs) {
            (entries, None, None, None) => Ok(Self::Index(entries.unwrap_or_default())),
            (None, Some(config), layers, None) => {
                Manifest { config, layers: layers.unwrap_or_default() }.checked()
            }
            _ => Err(Error::Invalid("its manifest is not plainly one index or one image".into())),
        }
    }
}

impl Manifest {
    fn checked(self) -> Result<Document> {
        let is_layer = |kind: &str| {
            let mut endings = LAYERS.iter().filter_map(|start| kind.strip_prefix(start));
            endings.any(|ending| COMPRESSIONS.contains(&ending))
        };
        let config = Some(&self.config).filter(|config| !CONFIGS.contains(&&*config.media_type));
        match config.or_else(|| self.layers.iter().find(|layer| !is_layer(&layer.media_type))) {
            Some(other) => Err(Error::Invalid(format!(
                "it holds {}, which is no part of a plain container image",
                quote(&other.media_type)
            ))),
            None => Ok(Document::Manifest(self)),
        }
    }
}

impl Configuration {
    pub(crate) fn read(bytes: &[u8], layers: usize) -> Result<Self> {
        #[derive(Deserialize)]
        struct Raw {
            os: String,
            architecture: String,
            config: Option<Run>,
            rootfs: Rootfs,
        }
        #[derive(Default, Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Run {
            entrypoint: Option<Vec<String>>,
            cmd: Option<Vec<String>>,
            env: Option<Vec<String>>,
            working_dir: Option<String>,
        }
        #[derive(Deserialize)]
        struct Rootfs {
            diff_ids: Option<Vec<Digest>>,
        }
        let Raw { os, architecture, config, rootfs } = parse(bytes, "its configuration")?;
        let platform = Platform { os, architecture, variant: None };
        if !platform.runs_here() {
            return Err(foreign([&platform].into_iter()));
        }
        let diff_ids = rootfs.diff_ids.unwrap_or_default();
        if diff_ids.len() != layers {
            let named = diff_ids.len();
            let message = format!("it has {layers} layers, and its configuration names {named}");
            return Err(Error::Invalid(message));
        }
        if layers > MOST_LAYERS {
            return Err(Error::TooLarge(format!("it has more than {MOST_LAYERS} layers")));
        }
        let Run { entrypoint, cmd, env, working_dir } = config.unwrap_or_default();
        let variables = env.iter().flatten().filter_map(|pair| pair.split_once('='));
        let settings = Settings {
            // `[""]` is how Docker clears an inherited entrypoint.
            entrypoint: entrypoint.filter(|words| *words != [""]).unwrap_or_default(),
            cmd: cmd.unwrap_or_default(),
            env: variables
                .filter(|(name, _)| !name.is_empty())
                .map(|(name, value)| (name.into(), value.into()))
                .collect(),
            workdir: working_dir
                .filter(|folder| !folder.is_empty())
                .map(|folder| format!("/{}", folder.trim_start_matches('/'))),
        };
        Ok(Self { settings, diff_ids })
    }
}

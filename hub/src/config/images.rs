//! What the configuration says about images: an agent's `image` and `setup`, `[registries]` and
//! `[images]`.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use lazaret_broker::{Rule, SecretBinding};
use lazaret_image::{Bounds, Image, Local, Reference};
use schemars::JsonSchema;
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use url::Url;

use super::{Config, Size, Span};
use crate::refusal::Result;

/// Where an image comes from.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(inline, !try_from, with = "String")]
pub(crate) enum ImageSource {
    Registry(Reference),
    /// As it was written: see [`Config::local_image`].
    Path(String),
    /// A submitted agent's, which is not in the operator's cache.
    Held(HeldImage),
}

/// An image that has been fetched and checked.
#[derive(Debug, Clone)]
pub(crate) struct HeldImage(pub(crate) Image);

impl PartialEq for HeldImage {
    fn eq(&self, other: &Self) -> bool {
        self.0.digest() == other.0.digest()
    }
}

impl Eq for HeldImage {}

impl FromStr for ImageSource {
    type Err = lazaret_image::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match ["./", "../", "/", "~/"].iter().any(|start| text.starts_with(start)) {
            true => Ok(Self::Path(text.into())),
            false => text.parse().map(Self::Registry),
        }
    }
}

impl TryFrom<String> for ImageSource {
    type Error = lazaret_image::Error;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

/// Reads `PATH` or `PATH#NAME`. A file whose own name has a `#` is taken as it is.
pub(crate) fn local_image(written: &str, resolve: impl Fn(&Path) -> PathBuf) -> Local {
    let whole = resolve(Path::new(written));
    match written.rsplit_once('#').filter(|_| !whole.exists()) {
        Some((path, name)) => Local { path: resolve(Path::new(path)), name: Some(name.into()) },
        None => Local { path: whole, name: None },
    }
}

/// A command that runs once, and whose changes to the image are kept.
#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct Setup {
    pub(crate) command: Vec<String>,
    /// Shown at `/agent` in place of the agent's own.
    pub(crate) files: Option<PathBuf>,
    pub(crate) env: BTreeMap<String, String>,
    pub(crate) egress: Vec<Rule>,
    pub(crate) secrets: BTreeMap<String, SecretBinding>,
    limits: SetupLimits,
}

#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct SetupLimits {
    timeout: Option<Span>,
    memory: Option<Size>,
    processes: Option<u32>,
    disk: Option<Size>,
    output: Option<Size>,
}

impl Setup {
    /// Takes the table, or its command alone. An untagged enum would lose the place of a mistake.
    pub(super) fn read<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Self>, D::Error> {
        struct Either;
        impl<'de> Visitor<'de> for Either {
            type Value = Setup;

            fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(r#"a command such as ["sh", "-c", "…"], or a table with `command`"#)
            }

            fn visit_seq<A: SeqAccess<'de>>(self, words: A) -> Result<Setup, A::Error> {
                let command = Vec::deserialize(SeqAccessDeserializer::new(words))?;
                Ok(Setup { command, ..Setup::default() })
            }

            fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<Setup, A::Error> {
                Setup::deserialize(MapAccessDeserializer::new(table))
            }
        }
        from.deserialize_any(Either).map(Some)
    }

    /// An installer needs more than a task does, so it keeps only the agent's share of the machine.
    pub(crate) fn limits(&self, agent: &super::Limits) -> lazaret_runtime::Limits {
        let (mut limits, own) = (agent.resolve(), &self.limits);
        limits.timeout = own.timeout.map_or(Duration::from_mins(10), |span| span.0);
        limits.memory = own.memory.map_or(2 << 30, |size| size.0);
        limits.processes = own.processes.unwrap_or(512);
        limits.disk = own.disk.map_or(1 << 30, |size| size.0);
        limits.output = own.output.map_or(16 << 20, |size| size.0);
        limits
    }
}

/// One `[registries."host"]` table.
#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct RegistryConfig {
    pub(crate) username: Option<String>,
    /// The stored secret that is the password.
    pub(crate) secret: Option<String>,
    pub(crate) token_service: Option<Url>,
    pub(crate) plain_http: bool,
}

/// `[images]`.
#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ImageBounds {
    size: Option<Size>,
    entries: Option<NonZeroU32>,
    keep_free: Option<Size>,
}

impl Config {
    pub(crate) fn local_image(&self, written: &str) -> Local {
        local_image(written, |path| self.resolve(path))
    }

    pub(crate) fn image_bounds(&self) -> Bounds {
        let (mut bounds, written) = (Bounds::default(), &self.images);
        bounds.size = written.size.map_or(bounds.size, |size| size.0);
        bounds.entries = written.entries.map_or(bounds.entries, |count| count.get().into());
        bounds.keep_free = written.keep_free.map_or(bounds.keep_free, |size| size.0);
        bounds
    }

    pub(crate) fn registry(&self, reference: &Reference) -> RegistryConfig {
        self.registries.get(reference.registry()).cloned().unwrap_or_default()
    }

    pub(super) fn check_registries(&self) -> Result<()> {
        for (host, registry) in &self.registries {
            let mistake =
                |key, message: &str| Err(self.source.mistake(&["registries", host, key], message));
            match lazaret_image::registry_name(host) {
                Some(name) if name == *host => {}
                Some(name) => return mistake("", &format!("write it as [registries.\"{name}\"]")),
                None => {
                    return mistake("", "name it by the host, or host:port, in its images' names");
                }
            }
            match (&registry.username, &registry.secret) {
                (Some(name), Some(_)) if name.is_empty() || name.contains(':') => {
                    return mistake("username", "it cannot be empty, or hold a colon");
                }
                (Some(_), Some(secret)) => {
                    crate::secrets::check_name(secret).or_else(|e| mistake("secret", &e.message))?
                }
                (None, None) => {}
                _ => return mistake("", "`username` and `secret` go together"),
            }
            let is_origin = |url: &Url| super::is_plain(url) && url.path() == "/";
            if !registry.token_service.iter().all(is_origin) {
                return mistake("token_service", "write only https://, a host and perhaps a port");
            }
        }
        Ok(())
    }

    /// Has an agent run on another image. One that is held is a whole root, and gets no setup.
    pub(crate) fn run_on(&mut self, agent: &str, source: ImageSource) {
        if let Some(agent) = self.agents.get_mut(agent) {
            agent.setup.take_if(|_| matches!(source, ImageSource::Held(_)));
            agent.image = Some(source);
            agent.mounts.clear();
        }
    }
}

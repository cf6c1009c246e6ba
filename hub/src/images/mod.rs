//! The images that a configuration's agents run in, kept in `images/` in the state folder.
//!
//! The cache has locks of its own, so a command can use it while a hub is serving.

pub(crate) mod progress;
mod recipe;
mod setup;
mod way_out;

use std::fmt::Display;
use std::path::Path;

use lazaret_image::{Access, Cache, Error, Image, Local, Login, Reference, Tag};
use lazaret_runtime::Spec;
use zeroize::Zeroizing;

use progress::Bar;
pub(crate) use setup::SetupRun;

use crate::config::{AgentConfig, Config, ImageSource};
use crate::operator::{self, Claim};
use crate::refusal::{Kind, Refusal, Result};
use crate::secrets::{Secrets, master};
use crate::state::Folder;
use crate::store::Store;

pub(crate) struct Images<'a> {
    config: &'a Config,
    pub(crate) cache: Cache,
    /// `None` in a command that has not opened the state.
    secrets: Option<&'a Secrets>,
    /// Set for a registry that a partner has named.
    lent: Option<Lent>,
}

/// What the operator lends to the pull of a partner's image.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Lent {
    /// The login under `[registries]`.
    pub(crate) login: bool,
    /// The addresses in `allow_private`.
    pub(crate) private: bool,
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let is_mistake = matches!(error, Error::NotFound(_) | Error::Forbidden(_));
        if is_mistake { Kind::Usage } else { Kind::Failed }.refuse(error.code(), error)
    }
}

fn about(name: impl Display) -> impl FnOnce(Error) -> Refusal {
    move |error| {
        let refusal = Refusal::from(error);
        Refusal { message: format!("the image {name}: {refusal}"), ..refusal }
    }
}

impl<'a> Images<'a> {
    pub(crate) fn open(config: &'a Config, secrets: Option<&'a Secrets>) -> Result<Self> {
        let state = Folder::beside(config.source.path())?;
        let cache = Cache::open(&state.path().join("images"), config.image_bounds())?;
        Ok(Self { config, cache, secrets, lent: None })
    }

    /// A cache apart for a partner's image. In the operator's, a digest alone would give it an image
    /// that only the operator's login can pull.
    pub(crate) fn apart(
        config: &'a Config,
        secrets: &'a Secrets,
        folder: &Path,
        lent: Lent,
    ) -> Result<Self> {
        let cache = Cache::open(folder, config.submitted_image_bounds())?;
        Ok(Self { config, cache, secrets: Some(secrets), lent: Some(lent) })
    }

    pub(crate) async fn get(&self, source: &ImageSource, tag: Tag) -> Result<Image> {
        match source {
            ImageSource::Registry(reference) => self.pull(reference, tag).await,
            ImageSource::Path(path) => Ok(self.load(&self.config.local_image(path)).await?.0),
            ImageSource::Held(held) => Ok(held.0.clone()),
        }
    }

    /// What an agent's setup has made of its image, if it has run.
    pub(crate) async fn after_setup(
        &self,
        agent: &crate::config::AgentConfig,
        setup: &crate::config::Setup,
        base: &Image,
    ) -> Result<Option<Image>> {
        let name = || recipe::name(self.config, agent, setup, base.digest());
        Ok(self.cache.draft(&tokio::task::block_in_place(name)?).await?.kept()?)
    }

    pub(crate) async fn load(&self, local: &Local) -> Result<(Image, Vec<Reference>)> {
        let bar = Bar::new(local);
        self.cache.load(local, bar.watcher()).await.map_err(about(local))
    }

    async fn pull(&self, reference: &Reference, tag: Tag) -> Result<Image> {
        // Before anything else, so that an image that is here needs no secret either.
        if tag == Tag::Keep
            && let Some(image) = self.cache.find(reference).await?
        {
            return Ok(image);
        }
        let (config, registry) = (self.config, self.config.registry(reference));
        let may_log_in = self.lent.is_none_or(|lent| lent.login);
        let login = match registry.username.zip(registry.secret).filter(|_| may_log_in) {
            Some((username, secret)) => Some(Login::new(&username, &self.secret(&secret).await?)),
            None => None,
        };
        let access = Access {
            written: match self.lent {
                Some(lent) => config.partners_client(lent.private)?,
                None => config.outbound_client(&config.allow_private)?,
            },
            untrusted: config.outbound_client(&config.allow_private_untrusted)?,
            plain_http: registry.plain_http,
            login,
            token_service: registry.token_service,
        };
        tracing::info!("pulling {reference}");
        let bar = Bar::new(reference);
        self.cache.pull(reference, &access, tag, bar.watcher()).await.map_err(about(reference))
    }

    async fn secret(&self, name: &str) -> Result<Zeroizing<Vec<u8>>> {
        let path = self.config.source.path();
        let value = match self.secrets {
            Some(secrets) => secrets.under(self.config)?.get(name).await?,
            None => match operator::claim(path, None).await? {
                Claim::Ours(hub) => {
                    let value = hub.secrets.get(name).await;
                    hub.close().await.and(value)?
                }
                // No route gives a secret out. Reading beside a serving hub changes nothing.
                Claim::Served(folder) => {
                    let found = folder.whereabouts_to_use(Config::load_storage(path)).await?;
                    let vault = master::unlock(&folder, path).await?;
                    let store = Store::open(&found.location, found.objects).await?;
                    Secrets::new(store, vault, path).get(name).await?
                }
            },
        };
        value.ok_or_else(|| {
            let message = format!("a registry needs a password; run `lazaret secret set {name}`");
            Kind::Usage.refuse("secret_not_set", message)
        })
    }

    /// The names in the cache that the configuration's agents would use now.
    pub(crate) fn wanted(&self) -> Result<Vec<String>, Error> {
        let mut names = Vec::new();
        for agent in self.config.all_sandboxed() {
            let Some(name) = self.name_of(agent) else { continue };
            if let Some((setup, base)) = agent.setup.as_ref().zip(self.cache.stands_for(&name)) {
                let recipe = recipe::name(self.config, agent, setup, base);
                names.push(recipe.map_err(|refusal| Error::Host(refusal.message))?);
            }
            names.push(name);
        }
        Ok(names)
    }

    fn name_of(&self, agent: &AgentConfig) -> Option<String> {
        match agent.image.as_ref()? {
            ImageSource::Registry(reference) => Some(reference.to_string()),
            ImageSource::Path(path) => Some(self.config.local_image(path).to_string()),
            ImageSource::Held(_) => None,
        }
    }
}

/// The image as the runtime takes it, which keeps it from being pruned.
pub(crate) fn root(image: &Image) -> lazaret_runtime::Root {
    let mut root =
        lazaret_runtime::Root::new(image.digest().to_string(), image.tree(), image.disk());
    root.hold = Some(std::sync::Arc::new(image.clone()));
    root
}

/// Makes the disk that a microVM needs. The runtime would too, but knows no `images.keep_free`.
pub(crate) fn make_disk(spec: &Spec, config: &Config) -> Result<()> {
    let Some(root) = spec.image.as_ref().filter(|_| spec.tier.is_vm()) else {
        return Ok(());
    };
    let keep_free = config.image_bounds().keep_free;
    let write = || lazaret_boot::write_disk_once(&root.tree, &root.disk, keep_free);
    Ok(tokio::task::block_in_place(write).map_err(|error| match error {
        lazaret_boot::Error::NoRoom { .. } => Error::TooLarge(error.to_string()),
        _ => Error::Host(error.to_string()),
    })?)
}

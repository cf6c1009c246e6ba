//! The operator's secrets. Each comes from the source that the configuration gives it, or else from
//! the store, where it is sealed.

mod local;
pub(crate) mod master;
mod sources;
mod stored;
mod vault_server;

use std::fmt;
use std::path::Path;
use std::sync::{Arc, PoisonError, RwLock};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use sources::Sources;
use stored::Stored;

use crate::config::Config;
use crate::refusal::{Kind, Result};
use crate::state::Vault;
use crate::store::Store;
use crate::text;

pub(crate) const LARGEST_SECRET: usize = 16 * 1024;

type Value = Zeroizing<Vec<u8>>;

#[derive(Clone)]
pub(crate) struct Secrets {
    pub(crate) store: Store,
    pub(crate) vault: Arc<Vault>,
    stored: Arc<Stored>,
    config_path: Arc<Path>,
    /// Until a serving hub adopts some, they are read from the file when first needed.
    sources: Arc<RwLock<Option<Arc<Sources>>>>,
}

/// One line of `lazaret secret list`.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Secret")]
pub(crate) struct Listing {
    pub(crate) name: String,
    /// `store`, `file`, `env`, `credential` or `vault`.
    pub(crate) source: String,
    /// Where in that source.
    pub(crate) place: Option<String>,
    /// False for a stored value that another source has taken over from.
    pub(crate) used: bool,
    /// Why it cannot be read, if that was tried.
    pub(crate) problem: Option<String>,
}

pub(crate) fn check_name(name: &str) -> Result<()> {
    if text::is_name(name) {
        return Ok(());
    }
    let message = format!("{} cannot name a secret: {}", text::quote(name), text::NAME_RULE);
    Err(Kind::Usage.refuse("invalid_secret", message))
}

fn check_value(value: &[u8]) -> Result<(), String> {
    if !(1..=LARGEST_SECRET).contains(&value.len()) {
        return Err(format!("a secret has 1 to {LARGEST_SECRET} bytes"));
    }
    if !value.iter().all(|byte| matches!(byte, b' '..=b'~')) {
        return Err("a secret is sent in a header, so it must be one line of ASCII".into());
    }
    Ok(())
}

impl Secrets {
    pub(crate) fn new(store: Store, vault: Vault, config_path: &Path) -> Self {
        let vault = Arc::new(vault);
        let stored = Arc::new(Stored::new(store.clone(), vault.clone()));
        Self { store, vault, stored, config_path: config_path.into(), sources: Arc::default() }
    }

    /// The value as it is now. `None` only if the secret is the store's, and is not set.
    pub(crate) async fn get(&self, name: &str) -> Result<Option<Value>> {
        match self.sources()?.read(name).await {
            None => self.stored.get(name).await,
            Some(Ok(value)) => Ok(Some(value)),
            // The cause names the company's files and hosts, and a caller may hear the refusal.
            Some(Err(cause)) => {
                tracing::error!("the secret `{name}` cannot be read: {}", text::harmless(&cause));
                let message =
                    format!("the secret `{name}` cannot be read; the operator's log has the cause");
                Err(Kind::Busy.refuse("secret_unavailable", message))
            }
        }
    }

    /// Whether its source is the store, and no other.
    pub(crate) fn is_stored(&self, name: &str) -> Result<bool> {
        Ok(self.sources()?.describe(name).is_none())
    }

    pub(crate) async fn set(&self, name: &str, value: &[u8]) -> Result<()> {
        check_name(name)?;
        self.refuse_if_elsewhere(name)?;
        check_value(value).map_err(|cause| {
            let hint = if value.is_empty() { ", on standard input" } else { "" };
            Kind::Usage.refuse("invalid_secret", format!("{cause}{hint}"))
        })?;
        self.stored.set(name, value).await
    }

    pub(crate) async fn remove(&self, name: &str) -> Result<()> {
        check_name(name)?;
        if self.stored.remove(name).await? {
            return Ok(());
        }
        self.refuse_if_elsewhere(name)?;
        let message = format!("the store has no secret `{name}`; see `lazaret secret list`");
        Err(Kind::NotFound.refuse("unknown_secret", message))
    }

    /// Has the store's read again, since another replica has changed one.
    pub(crate) fn forget_stored(&self) {
        self.stored.forget();
    }

    /// Every secret by name. With `check`, each is read too.
    pub(crate) async fn list(&self, check: bool) -> Result<Vec<Listing>> {
        let (sources, mut all) = (self.sources()?, Vec::new());
        for (name, (source, place)) in sources.described() {
            let problem = if check { sources.read(name).await.and_then(Result::err) } else { None };
            let (name, source, place) = (name.into(), source.into(), Some(place));
            all.push(Listing { name, source, place, used: true, problem });
        }
        for name in self.store.secret_names().await? {
            let used = sources.describe(&name).is_none();
            let failure = if check && used { self.stored.get(&name).await.err() } else { None };
            let problem = failure.map(|refusal| refusal.message);
            all.push(Listing { name, source: "store".into(), place: None, used, problem });
        }
        all.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(all)
    }

    /// The sources of a configuration. They count only once they are adopted.
    pub(crate) fn prepare(&self, config: &Config) -> Result<Arc<Sources>> {
        Sources::new(config, self.adopted().as_deref()).map(Arc::new)
    }

    pub(crate) fn adopt(&self, sources: Arc<Sources>) {
        *self.sources.write().unwrap_or_else(PoisonError::into_inner) = Some(sources);
    }

    /// The secrets as a configuration has them, for use while it is still being loaded.
    pub(crate) fn under(&self, config: &Config) -> Result<Self> {
        let sources = Arc::new(RwLock::new(Some(self.prepare(config)?)));
        Ok(Self { sources, ..self.clone() })
    }

    /// Whether the sources in force are those of this configuration.
    pub(crate) fn follow(&self, config: &Config) -> bool {
        self.adopted().is_some_and(|sources| sources.are_those_of(config))
    }

    fn adopted(&self) -> Option<Arc<Sources>> {
        self.sources.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    fn sources(&self) -> Result<Arc<Sources>> {
        if let Some(sources) = self.adopted() {
            return Ok(sources);
        }
        let read = self.prepare(&Config::load_secret_sources(&self.config_path)?)?;
        let mut sources = self.sources.write().unwrap_or_else(PoisonError::into_inner);
        Ok(sources.get_or_insert(read).clone())
    }

    fn refuse_if_elsewhere(&self, name: &str) -> Result<()> {
        let Some((source, place)) = self.sources()?.describe(name) else { return Ok(()) };
        let message = format!(
            "the secret `{name}` is not the store's: it comes from {source} {place}. Change it \
             there, or take [secrets.{name}] out of the configuration"
        );
        Err(Kind::Usage.refuse("secret_has_source", message))
    }

    /// The value of a credential's header, or the cause for the operator.
    pub(crate) async fn header(
        &self,
        credential: &crate::config::RemoteCredential,
    ) -> Result<http::HeaderValue, String> {
        let name = &credential.secret;
        let secret = self.get(name).await.map_err(|refusal| refusal.message)?;
        let missing = || format!("the secret `{name}` is not set; run `lazaret secret set {name}`");
        let value = [credential.prefix().as_bytes(), &secret.ok_or_else(missing)?].concat();
        let value = http::HeaderValue::from_bytes(&zeroize::Zeroizing::new(value));
        let mut value = value.map_err(|_| format!("the secret `{name}` cannot be in a header"))?;
        value.set_sensitive(true);
        Ok(value)
    }
}

impl fmt::Debug for Secrets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secrets")
    }
}

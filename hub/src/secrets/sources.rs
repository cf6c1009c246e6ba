//! The sources that one version of the configuration gives its secrets.

use std::collections::BTreeMap;
use std::sync::Mutex;

use tokio::time::Instant;

use super::vault_server::VaultServer;
use super::{Value, local};
use crate::config::secrets::{KvEntry, SecretSource, VaultConfig};
use crate::config::{Config, Span};
use crate::locked::Locked;
use crate::refusal::Result;

pub(crate) struct Sources {
    sources: BTreeMap<String, SecretSource>,
    /// With what the configuration says of it.
    server: Option<(VaultServer, VaultConfig)>,
    /// The values from Vault that have a `cache`, each with its end.
    cached: Mutex<BTreeMap<String, (Value, Instant)>>,
}

fn resolved(config: &Config) -> BTreeMap<String, SecretSource> {
    let resolve = |source: &SecretSource| match source {
        SecretSource::Local(local) => SecretSource::Local(local::resolved(local, config)),
        other => other.clone(),
    };
    config.secrets.iter().map(|(name, source)| (name.clone(), resolve(source))).collect()
}

fn describe(source: &SecretSource) -> (&'static str, String) {
    match source {
        SecretSource::Local(local) => local::describe(local),
        SecretSource::Vault { entry: KvEntry { mount, path, field, .. }, .. } => {
            ("vault", format!("{mount}/{path}#{field}"))
        }
    }
}

impl Sources {
    /// Nothing is read or dialled. A login of `before` goes on, if the server is the same.
    pub(super) fn new(config: &Config, before: Option<&Self>) -> Result<Self> {
        let server = |written: &VaultConfig| {
            let same = before.and_then(|old| old.server.as_ref()).filter(|(_, old)| old == written);
            Ok((VaultServer::new(config, same.map(|(server, _)| server))?, written.clone()))
        };
        let server: Option<Result<_>> = config.vault.as_ref().map(server);
        let server = server.transpose()?;
        Ok(Self { sources: resolved(config), server, cached: Mutex::default() })
    }

    pub(super) fn are_those_of(&self, config: &Config) -> bool {
        self.sources == resolved(config)
            && self.server.as_ref().map(|(_, written)| written) == config.vault.as_ref()
    }

    /// The kind of a secret's source, and its place there. `None` if it is the store's.
    pub(super) fn describe(&self, name: &str) -> Option<(&'static str, String)> {
        self.sources.get(name).map(describe)
    }

    pub(super) fn described(&self) -> Vec<(&str, (&'static str, String))> {
        self.sources.iter().map(|(name, source)| (name.as_str(), describe(source))).collect()
    }

    /// The value, or why it cannot be had. `None` if the secret is the store's.
    pub(super) async fn read(&self, name: &str) -> Option<Result<Value, String>> {
        Some(match self.sources.get(name)? {
            SecretSource::Local(local) => local::read(local).await,
            // Boxed, so that the far commoner readers do not carry its size.
            SecretSource::Vault { entry, cache } => Box::pin(self.fetch(name, entry, *cache)).await,
        })
    }

    async fn fetch(
        &self,
        name: &str,
        entry: &KvEntry,
        cache: Option<Span>,
    ) -> Result<Value, String> {
        let cached = || self.cached.locked();
        // Counted from before the request, so that no value is older than `cache` says.
        let asked = Instant::now();
        if let Some((value, _)) = cached().get(name).filter(|(_, end)| asked < *end) {
            return Ok(value.clone());
        }
        let (server, _) = self.server.as_ref().ok_or("the configuration has no [vault]")?;
        let value = server.read(entry).await?;
        if let Some(Span(time)) = cache {
            cached().insert(name.into(), (value.clone(), asked + time));
        }
        Ok(value)
    }
}

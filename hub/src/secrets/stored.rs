//! The store's secrets. What has been read is remembered, until it or another replica changes any.

use std::collections::HashMap;
use std::sync::{Arc, PoisonError, RwLock};

use tokio::sync::Mutex;

use super::Value;
use crate::log::Event;
use crate::refusal::{Refusal, Result};
use crate::state::Vault;
use crate::store::Store;

pub(super) struct Stored {
    store: Store,
    vault: Arc<Vault>,
    /// With how often it has been emptied for another replica's change.
    known: RwLock<(HashMap<String, Value>, u64)>,
    /// Held to read or write the store, so that a value read before a change is not kept after it.
    turn: Mutex<()>,
}

fn place(name: &str) -> String {
    format!("secret {name}")
}

impl Stored {
    pub(super) fn new(store: Store, vault: Arc<Vault>) -> Self {
        Self { store, vault, known: RwLock::default(), turn: Mutex::new(()) }
    }

    pub(super) async fn get(&self, name: &str) -> Result<Option<Value>> {
        self.store.current().await?;
        let known = || self.known.read().unwrap_or_else(PoisonError::into_inner);
        if let Some(value) = known().0.get(name) {
            return Ok(Some(value.clone()));
        }
        let (_turn, before) = (self.turn.lock().await, known().1);
        let Some(sealed) = self.store.secret(name).await? else { return Ok(None) };
        let value = self.vault.unseal(&place(name), &sealed)?;
        let mut known = self.known.write().unwrap_or_else(PoisonError::into_inner);
        if known.1 == before {
            known.0.insert(name.into(), value.clone());
        }
        Ok(Some(value))
    }

    pub(super) fn forget(&self) {
        let mut known = self.known.write().unwrap_or_else(PoisonError::into_inner);
        *known = (HashMap::new(), known.1 + 1);
    }

    pub(super) async fn set(self: &Arc<Self>, name: &str, value: &[u8]) -> Result<()> {
        let sealed = self.vault.seal(&place(name), value)?;
        let entry = Event::SecretSet { name }.entry()?;
        let (store, owned) = (self.store.clone(), name.to_owned());
        self.change(name, async move { store.set_secret(owned, sealed, entry).await }).await
    }

    /// False if there was none.
    pub(super) async fn remove(self: &Arc<Self>, name: &str) -> Result<bool> {
        let entry = Event::SecretRemoved { name }.entry()?;
        let (store, owned) = (self.store.clone(), name.to_owned());
        self.change(name, async move { store.remove_secret(&owned, entry).await }).await
    }

    async fn change<T: Send + 'static>(
        self: &Arc<Self>,
        name: &str,
        write: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let (stored, name) = (self.clone(), name.to_owned());
        // Apart from the request: a write goes on after a hang-up, and must keep its turn.
        let changing = tokio::spawn(async move {
            let _turn = stored.turn.lock().await;
            stored.known.write().unwrap_or_else(PoisonError::into_inner).0.remove(&name);
            let written = write.await;
            drop(_turn);
            stored.store.settled().await;
            written
        });
        changing.await.map_err(Refusal::internal)?
    }
}

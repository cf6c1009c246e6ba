//! Replaces the hub's keys while it serves.

use std::sync::Arc;

use lazaret_identity::Did;
use lazaret_identity::vouch::Purpose;
use tokio::sync::Mutex;

use crate::hub::Hub;
use crate::log::Event;
use crate::refusal::{Refusal, Result};
use crate::state::{Keys, Ring};
use crate::store::Topic;

static TURN: Mutex<()> = Mutex::const_new(());

impl Hub {
    /// Gives each purpose a new key. What the old ones signed still verifies.
    pub(crate) async fn rotate_keys(self: &Arc<Self>, purposes: Vec<Purpose>) -> Result<()> {
        self.change_keys(move |keys| keys.rotated(&purposes)).await
    }

    /// Stops believing a retired key, and so all that it signed.
    pub(crate) async fn withdraw_key(self: &Arc<Self>, key: Did) -> Result<()> {
        self.change_keys(move |keys| keys.without(&key)).await
    }

    async fn change_keys(
        self: &Arc<Self>,
        change: impl FnOnce(&Keys) -> Result<Ring> + Send + 'static,
    ) -> Result<()> {
        let hub = self.clone();
        // Apart from the request, so that hanging up cannot leave it half done.
        let changing = tokio::spawn(async move {
            let _turn = (TURN.lock().await, hub.keys.lock()?);
            hub.keys.reread();
            // The stored checkpoint must not rest on a key that is about to be withdrawn.
            hub.log.checkpoint().await?;
            let ring = change(&hub.keys)?;
            hub.store.log(Event::KeysChanged { keys: &ring.statement }.entry()?).await?;
            hub.keys.adopt(ring)?;
            hub.admission.reconsider();
            hub.store.announce(Topic::Keys).await?;
            hub.store.settled().await;
            hub.log.checkpoint().await.map(drop)
        });
        changing.await.map_err(Refusal::internal)?
    }
}

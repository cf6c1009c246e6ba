//! Erases payloads and recordings, when they expire or the operator says so. The log holds only their
//! salted hashes, and so still verifies.

use std::sync::Arc;
use std::time::Duration;

use chrono::Utc;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::config::Config;
use crate::hub::Hub;
use crate::log::{By, Event};
use crate::refusal::Result;
use crate::store::Erasable;

/// The tasks in one commit and one entry.
const AT_ONCE: u32 = 256;
const LOOK: Duration = Duration::from_secs(30);

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Erased {
    pub(crate) tasks: usize,
    pub(crate) sandboxes: usize,
    /// The partner's tasks that were left because they have not ended.
    pub(crate) unfinished: u32,
}

impl Hub {
    /// Returns how many tasks that was.
    pub(crate) async fn erase(&self, which: Erasable<'_>, by: By) -> Result<usize> {
        let mut count = 0;
        let partner = if let Erasable::Partner(partner) = which { Some(partner) } else { None };
        while let tasks @ [_, ..] = &self.store.erasable(which, AT_ONCE).await?[..] {
            let entry = Event::Erased { what: "payloads", by, partner, tasks }.entry()?;
            self.store.erase(tasks, entry).await?;
            count += tasks.len();
        }
        if count > 0 {
            self.forget_earlier_copies().await?;
        }
        // Also if an earlier try has erased the rows, and failed at this.
        self.store.sweep_objects().await?;
        Ok(count)
    }

    /// Those that were interrupted before they could be erased.
    pub(crate) async fn erase_replays(&self) -> Result<()> {
        self.erase(Erasable::Partner(crate::tasks::REPLAYS), By::Operator).await.map(drop)
    }

    /// Also removes the sandboxes that have served it, unless one of its tasks may still need them.
    pub(crate) async fn erase_partner(&self, partner: &str) -> Result<Erased> {
        self.erase_replays().await?;
        let unfinished = self.store.unfinished_of(partner).await?;
        let is_theirs = |owner: &crate::agents::Owner| {
            unfinished == 0 && owner.partner.as_deref() == Some(partner)
        };
        let sandboxes = self.residents.discard(By::Operator, is_theirs).await?;
        Ok(Erased {
            tasks: self.erase(Erasable::Partner(partner), By::Operator).await?,
            sandboxes,
            unfinished,
        })
    }

    async fn forget_earlier_copies(&self) -> Result<()> {
        if !self.store.forget_earlier_copies().await? {
            tracing::warn!(
                "what was erased stays in the store's write-ahead file until that is reused"
            );
        }
        Ok(())
    }

    async fn expire(&self, config: &Config) -> Result<()> {
        if !self.store.is_foremost().await? {
            return Ok(());
        }
        if let Some(kept) = config.retention.payloads {
            self.erase(Erasable::EndedBefore(Utc::now() - kept.0), By::Expiry).await?;
        }
        let before = Utc::now() - config.retention.recordings.0;
        while let tasks @ [_, ..] = &self.store.recorded_before(before, AT_ONCE).await?[..] {
            let entry = Event::Erased { what: "recordings", by: By::Expiry, partner: None, tasks }
                .entry()?;
            self.store.erase_recordings(tasks, entry).await?;
            self.forget_earlier_copies().await?;
        }
        Ok(())
    }

    /// Runs for as long as it is polled.
    pub(crate) async fn keep_expiring(self: Arc<Self>) {
        let mut changes = self.admission.changes();
        loop {
            let config = changes.borrow_and_update().clone();
            // The store reports its own failures, and the next round tries again.
            let _ = self.expire(&config).await;
            let kept = config.retention.payloads.into_iter().chain([config.retention.recordings]);
            let pause = kept.map(|span| span.0).fold(LOOK, Ord::min);
            if matches!(tokio::time::timeout(pause, changes.changed()).await, Ok(Err(_))) {
                return;
            }
        }
    }
}

//! The durable store, in SQLite or, for a cluster, in PostgreSQL. Its interface is whole operations:
//! each commits with its log entries or not at all, and returns only once it is on disk.

mod actions;
mod approvals;
mod change;
mod collateral;
mod copy;
mod editions;
mod effects;
mod erasure;
mod first_use;
mod homes;
mod index;
mod kept;
mod labels;
mod lodged;
mod log;
mod migration;
mod objects;
mod partners;
mod recordings;
mod replicas;
mod sandboxes;
mod secrets;
mod single_use;
mod spent;
mod sql;
mod submissions;
mod tasks;
#[cfg(test)]
mod tests;
mod usage;
mod webhooks;
mod witnesses;
mod workers;
mod writer;

use std::sync::Arc;

use chrono::{DateTime, Utc};
use lazaret_provenance::Entry;
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;

pub(crate) use actions::{Backlog, COUNTER, Committed, Counts, Intent, Totals, Usage};
pub(crate) use approvals::{Approval, Consent, Summary};
pub(crate) use change::{Arrival, Change, Counterpart, id_reused};
pub(crate) use collateral::StoredCollateral;
pub(crate) use copy::{Restoration, copy};
pub(crate) use editions::Topic;
pub(crate) use effects::{Fate, Sealed, StoredEffect, Write};
pub(crate) use erasure::Erasable;
pub(crate) use homes::{Holding, HomeKey};
pub(crate) use index::{Index, Indexed};
pub(crate) use kept::{Blob, Keeping};
pub(crate) use labels::{Holder, Labels};
pub(crate) use log::{Head, Leaf};
pub(crate) use objects::Objects;
pub(crate) use partners::{Issued, NewCredential, Partner, Role};
pub(crate) use replicas::{Applicant, Replica};
pub(crate) use sandboxes::TaskUsage;
pub(crate) use sql::{Location, Server};
use sql::{Pool, Query, query};
pub(crate) use submissions::{Printed, StoredSubmission};
pub(crate) use tasks::{Detail, Filter, Scope, StoredTask, TaskRow, TaskSearch, Unfinished};
pub(crate) use usage::{Allowance, Share, Span};
pub(crate) use webhooks::{Owed, SealedWebhook};
pub(crate) use workers::{Duty, StoredWorker};
use writer::{Reach, Writer, Writing};

use crate::refusal::{Refusal, Result, store_unavailable};

#[derive(Debug, Clone)]
pub(crate) struct Store {
    location: Location,
    writer: Writer,
    /// On PostgreSQL these also run the few writes that need no order and no fence.
    readers: Pool,
    objects: Arc<Objects>,
    member: Arc<replicas::Membership>,
    /// Woken when this hub has added to the outbox.
    queued: Arc<Notify>,
    spending: Arc<single_use::Spending>,
    known: Arc<kept::Known>,
    lookups: Arc<first_use::Lookups>,
    restored: Option<DateTime<Utc>>,
    _spender: Arc<AbortOnDropHandle<()>>,
}

impl Store {
    pub(crate) async fn open(location: &Location, objects: Objects) -> Result<Self> {
        let mut db = location.migrated().await?;
        let restored = db.first(query("SELECT max(restored_at) FROM restores", ()));
        let restored = restored.await.map_err(|error| location.unusable(error))?;
        let readers = match location {
            Location::File(_) => Pool::new(location.clone(), 4, "PRAGMA query_only = ON"),
            Location::Postgres(_) => Pool::new(location.clone(), 8, ""),
        };
        let member = Arc::new(replicas::Membership::new(location));
        let writer = Writer::start(db, location.clone(), member.clone())?;
        let spending = Arc::<single_use::Spending>::default();
        let shared = location.is_shared().then(|| readers.clone());
        let spender = tokio::spawn(spending.clone().serve(writer.clone(), shared));
        Ok(Self {
            location: location.clone(),
            writer,
            readers,
            objects: objects.into(),
            member,
            spending,
            restored: restored.flatten(),
            _spender: Arc::new(AbortOnDropHandle::new(spender)),
            queued: Arc::default(),
            known: Arc::default(),
            lookups: Arc::default(),
        })
    }

    /// Whether other replicas may be using it too.
    pub(crate) fn is_shared(&self) -> bool {
        self.location.is_shared()
    }

    /// For [`copy`].
    pub(crate) fn contents(&self) -> (Location, Objects) {
        (self.location.clone(), Objects::clone(&self.objects))
    }

    /// When it was last restored from a backup.
    pub(crate) fn restored(&self) -> Option<DateTime<Utc>> {
        self.restored
    }

    /// Runs the statements, and logs the entry if they changed any row.
    async fn change_all(
        &self,
        reach: Reach,
        queries: Vec<Query>,
        entry: Option<Entry>,
    ) -> Result<bool> {
        self.writer.write(reach, |writing| Box::pin(writing.change_all(queries, entry))).await
    }

    /// Returns after this hub's next commit, or at once if there was one since the last call.
    pub(crate) async fn committed(&self) {
        self.writer.committed().await;
    }
}

impl Writing<'_> {
    async fn change_all(self, queries: Vec<Query>, entry: Option<Entry>) -> sql::Result<bool> {
        let mut changed = 0;
        for query in queries {
            changed += self.db.run(query).await?;
        }
        self.entries.extend(entry.filter(|_| changed > 0));
        Ok(changed > 0)
    }
}

impl From<sql::Error> for Refusal {
    fn from(error: sql::Error) -> Self {
        tracing::error!("the store failed: {error}");
        store_unavailable()
    }
}

fn encode(value: &impl serde::Serialize) -> sql::Result<String> {
    serde_json::to_string(value).map_err(sql::Error::data)
}

fn decode<T: serde::de::DeserializeOwned>(text: &str) -> sql::Result<T> {
    serde_json::from_str(text).map_err(sql::Error::data)
}

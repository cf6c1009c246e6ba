//! Which labels each task, context, sandbox and outside store has come to hold.

use std::collections::BTreeSet;

use lazaret_provenance::Entry;
use serde::{Deserialize, Serialize};

use super::sql::query;
use super::writer::Reach;
use super::{Store, Topic};
use crate::refusal::Result;

pub(crate) type Labels = BTreeSet<String>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Holder {
    Task,
    Context,
    Sandbox,
    Store,
}

impl Store {
    /// The entry is logged only if this is news.
    pub(crate) async fn add_labels(
        &self,
        holders: &[(Holder, &str)],
        labels: &Labels,
        entry: Option<Entry>,
    ) -> Result<()> {
        let rows = holders.iter().flat_map(|&(kind, holder)| {
            let add = "INSERT INTO labels VALUES (?, ?, ?) ON CONFLICT DO NOTHING";
            labels.iter().map(move |label| query(add, (kind, holder, label)))
        });
        let (rows, has) = (rows.collect(), |kind| holders.iter().any(|(it, _)| *it == kind));
        match has(Holder::Store) {
            true => self.publish(Topic::Stores, rows, entry).await.map(drop),
            false => self
                .change_all(Reach::cluster_if(has(Holder::Context)), rows, entry)
                .await
                .map(drop),
        }
    }

    pub(crate) async fn labels_of(&self, kind: Holder, holder: &str) -> Result<Labels> {
        let all = query("SELECT label FROM labels WHERE kind = ? AND holder = ?", (kind, holder));
        Ok(self.readers.all::<String>(all).await?.into_iter().collect())
    }

    /// Those of one of an owner's tasks.
    pub(crate) async fn labels_of_task(&self, owner: &str, task: &str) -> Result<Labels> {
        let all = query(
            "SELECT label FROM labels JOIN tasks ON id = holder
             WHERE kind = 'task' AND holder = ? AND owner = ?",
            (task, owner),
        );
        Ok(self.readers.all::<String>(all).await?.into_iter().collect())
    }

    /// Each holder of one kind, with one of its labels.
    pub(crate) async fn labelled(&self, kind: Holder) -> Result<Vec<(String, String)>> {
        let all = "SELECT holder, label FROM labels WHERE kind = ? ORDER BY holder, label";
        Ok(self.readers.all(query(all, (kind,))).await?)
    }

    pub(crate) async fn has_labels(&self) -> Result<bool> {
        Ok(self.readers.first::<i64>(query("SELECT 1 FROM labels LIMIT 1", ())).await?.is_some())
    }

    pub(crate) async fn clear_store_labels(&self, store: &str, entry: Entry) -> Result<bool> {
        let clear = query("DELETE FROM labels WHERE kind = 'store' AND holder = ?", (store,));
        self.publish(Topic::Stores, vec![clear], Some(entry)).await
    }
}

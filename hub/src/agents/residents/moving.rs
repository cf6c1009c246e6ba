//! Residents in a cluster: which replica a context's tasks go to, sandboxes that other replicas have
//! left behind, and making way on a worker.

use std::path::Path;
use std::sync::Arc;

use super::record::{Owner, Record};
use super::resident::{Resident, State};
use super::shelf::{self, Shelf};
use super::{Listed, Residents};
use crate::agents::Observer;
use crate::cluster::away;
use crate::refusal::{Refusal, Result};
use crate::store::{HomeKey, Store};

impl Residents {
    /// The home under which each resident's later tasks arrive, as `key` works that out from an
    /// agent, a caller and a context.
    pub(crate) fn homes(
        &self,
        key: impl Fn(&str, &str, &str) -> Option<HomeKey>,
    ) -> Vec<(HomeKey, String)> {
        let home = |resident: Arc<Resident>| {
            let record = resident.state().record.clone();
            let owner = record
                .owner
                .as_ref()
                .filter(|_| record.at_home || record.last_named().is_some())?;
            let (agent, caller, context) = owner.behind().unwrap_or_else(|| {
                (record.agent.clone(), owner.key.clone(), owner.context.clone())
            });
            Some((key(&agent, &caller, &context.unwrap_or_default())?, record.name))
        };
        self.all().into_iter().filter_map(home).collect()
    }

    /// Gives one no more tasks, since its context has gone on at another replica.
    pub(crate) fn disown(&self, name: &str) {
        if let Ok(resident) = self.find(name) {
            self.index().retire(&resident);
        }
    }

    /// Has the tasks of a context that a fork makes come to this replica.
    pub(super) async fn claim_home(&self, agent: &str, owner: &Owner) -> Result<()> {
        if self.store.is_shared() && owner.behind().is_none() {
            self.store
                .home_holder(HomeKey::new(agent, &owner.key, owner.context.as_deref()))
                .await?;
        }
        Ok(())
    }

    pub(crate) fn knows(&self, given: &str) -> bool {
        !self.name(given).is_err_and(|refusal| refusal.code == "unknown_sandbox")
    }

    /// What other replicas have saved, whether or not they are serving.
    pub(crate) async fn stored_elsewhere(self: &Arc<Self>) -> Result<Vec<Listed>> {
        let listed = |text: String| {
            let record = Record::read(&text)?;
            let is_shared = record.object.is_some();
            let listed = Resident::new(self, record, Observer::Console).listed();
            Ok(Listed { archive: listed.archive.clone().filter(|_| is_shared), ..listed })
        };
        self.store.others_sandboxes().await?.into_iter().map(listed).collect()
    }

    /// Takes over a sandbox whose replica has left the cluster. Only an archive comes with it.
    pub(crate) async fn adopt(self: &Arc<Self>, name: &str) -> Result<()> {
        let mut record = Record::read(&self.store.adopt_sandbox(name).await?.ok_or_else(away)?)?;
        let is_shared = record.object.is_some();
        record.keep_only(|_| is_shared);
        record.at_home = false;
        self.index().add(&Resident::stored(self, record));
        Ok(())
    }

    /// Frees a place on a worker or, if that `is_draining`, all of them. What can be saved is, and
    /// goes on elsewhere with its next message.
    pub(crate) fn vacate(&self, worker: &str, is_draining: bool) {
        let is_there = |state: &State| {
            state.running().is_some_and(|running| running.facts.worker.as_deref() == Some(worker))
        };
        if !is_draining {
            return self.evict(is_there, None);
        }
        for resident in self.all().iter().filter(|resident| is_there(&resident.state())) {
            resident.change(|state| state.is_leaving = true);
        }
    }

    /// Makes the copy of a store hold by itself, with archives in `folder` and not in `from`'s objects.
    pub(crate) async fn gather_archives(from: &Store, copy: &Store, folder: &Path) -> Result<()> {
        let shelf = Shelf::of(folder);
        for text in copy.sandboxes().await? {
            let mut record = Record::read(&text)?;
            let Some(object) = record.object.take() else { continue };
            let (place, name) = (shelf.clone(), record.name.clone());
            shelf::apart(shelf.archive(&name), move || place.make_folder(&name)).await?;
            from.get_archive(&object, &shelf.archive(&record.name)).await?;
            let text = serde_json::to_string(&record).map_err(Refusal::internal)?;
            copy.put_sandbox(record.name, Some(text), (None, None), None).await?;
        }
        Ok(())
    }
}

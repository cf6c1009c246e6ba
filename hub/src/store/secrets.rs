//! Sealed secrets, by name.

use lazaret_provenance::Entry;

use super::sql::query;
use super::writer::Reach;
use super::{Store, Topic};
use crate::refusal::Result;

impl Store {
    pub(crate) async fn set_secret(
        &self,
        name: String,
        sealed: Vec<u8>,
        entry: Entry,
    ) -> Result<()> {
        let set =
            "INSERT INTO secrets VALUES (?1, ?2) ON CONFLICT (name) DO UPDATE SET sealed = ?2";
        self.publish(Topic::Secrets, vec![query(set, (name, sealed))], Some(entry)).await.map(drop)
    }

    /// False if there was none.
    pub(crate) async fn remove_secret(&self, name: &str, entry: Entry) -> Result<bool> {
        let remove = query("DELETE FROM secrets WHERE name = ?", (name,));
        self.publish(Topic::Secrets, vec![remove], Some(entry)).await
    }

    pub(crate) async fn secret_names(&self) -> Result<Vec<String>> {
        Ok(self.readers.all(query("SELECT name FROM secrets", ())).await?)
    }

    pub(crate) async fn secret(&self, name: &str) -> Result<Option<Vec<u8>>> {
        Ok(self.readers.first(query("SELECT sealed FROM secrets WHERE name = ?", (name,))).await?)
    }

    pub(crate) async fn agent_keys(&self, agent: &str) -> Result<Option<Vec<u8>>> {
        let find = query("SELECT sealed FROM agent_keys WHERE agent = ?", (agent,));
        Ok(self.readers.first(find).await?)
    }

    /// Replaces an agent's keys. False if they are no longer `old`.
    pub(crate) async fn swap_agent_keys(
        &self,
        agent: &str,
        old: Option<Vec<u8>>,
        new: Vec<u8>,
    ) -> Result<bool> {
        let swap = "INSERT INTO agent_keys VALUES (?1, ?2)
                    ON CONFLICT (agent) DO UPDATE SET sealed = ?2 WHERE agent_keys.sealed = ?3";
        self.change_all(Reach::Cluster, vec![query(swap, (agent, new, old))], None).await
    }
}

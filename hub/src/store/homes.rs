//! Which replica has a task, or the sandbox that a context's next task must go to.

use chrono::{TimeDelta, Utc};
use lazaret_provenance::Hash;

use super::sql::{Query, query};
use super::writer::Reach;
use super::{Scope, Store};
use crate::refusal::Result;

/// How long a home stays with a replica that has nothing in it, so that a task on its way finds it.
const GRACE: TimeDelta = TimeDelta::minutes(1);

/// One caller's context on one agent, or all of its contexts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct HomeKey(Hash);

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Holding {
    Here,
    At(String),
    /// Its replica is not serving, and no other has taken over yet.
    Away,
}

impl HomeKey {
    pub(crate) fn new(agent: &str, owner: &str, context: Option<&str>) -> Self {
        Self(Hash::of(&[serde_json::json!([agent, owner, context]).to_string().as_bytes()]))
    }

    /// Takes it for a replica, unless another has it.
    pub(super) fn claim(self, replica: &str) -> Query {
        let claim = "INSERT INTO homes VALUES (?1, ?2, ?3)
                     ON CONFLICT (key) DO UPDATE SET used_at = ?3 WHERE homes.replica = ?2";
        query(claim, (self.0, replica, Utc::now()))
    }
}

impl Store {
    async fn holding(&self, lookup: Query) -> Result<Option<Holding>> {
        let found: Option<(String, Option<String>)> = self.readers.first(lookup).await?;
        Ok(found.map(|(replica, address)| match address {
            _ if replica == self.replica() => Holding::Here,
            Some(address) => Holding::At(address),
            None => Holding::Away,
        }))
    }

    /// Any replica can answer for a task that has ended, or does not exist.
    pub(crate) async fn task_holder(&self, scope: &Scope, id: &str) -> Result<Holding> {
        let lookup = query(
            "SELECT replica, address FROM tasks LEFT JOIN replicas ON replicas.id = replica
             WHERE tasks.id = ? AND owner = ? AND agent = ? AND ended = 0",
            (id, &scope.owner, &scope.agent),
        );
        Ok(self.holding(lookup).await?.unwrap_or(Holding::Here))
    }

    /// The same for anybody's task.
    pub(crate) async fn any_task_holder(&self, id: &str) -> Result<Holding> {
        let lookup = query(
            "SELECT replica, address FROM tasks LEFT JOIN replicas ON replicas.id = replica
             WHERE tasks.id = ? AND ended = 0",
            (id,),
        );
        Ok(self.holding(lookup).await?.unwrap_or(Holding::Here))
    }

    /// This replica takes it if none has it.
    pub(crate) async fn home_holder(&self, key: HomeKey) -> Result<Holding> {
        let lookup = "SELECT id, address FROM homes JOIN replicas ON id = replica WHERE key = ?";
        if let Some(holding) = self.holding(query(lookup, (key.0,))).await? {
            return Ok(holding);
        }
        self.readers.all::<i64>(key.claim(self.replica())).await?;
        Ok(self.holding(query(lookup, (key.0,))).await?.unwrap_or(Holding::Away))
    }

    /// Claims these homes, lets its others go, and returns those that another replica has. One that
    /// `is_leaving` has no task on its way.
    pub(crate) async fn keep_homes(
        &self,
        keys: &[HomeKey],
        is_leaving: bool,
    ) -> Result<Vec<HomeKey>> {
        let (me, now) = (self.replica(), Utc::now());
        let keys: Vec<Vec<u8>> = keys.iter().map(|key| key.0.0.into()).collect();
        let queries = vec![
            query(
                "DELETE FROM homes WHERE replica = ? AND used_at <= ? AND key NOT IN ?",
                (me, if is_leaving { now } else { now - GRACE }, keys.clone()),
            ),
            query(
                "INSERT INTO homes SELECT unnest(?), ?, ? ON CONFLICT DO NOTHING",
                (keys.clone(), me, now),
            ),
        ];
        self.change_all(Reach::Cluster, queries, None).await?;
        let others = query("SELECT key FROM homes WHERE key IN ? AND replica != ?", (keys, me));
        Ok(self.readers.all(others).await?.into_iter().map(HomeKey).collect())
    }
}

//! Connections for single statements, which are mostly reads.

use std::sync::{Arc, Mutex, MutexGuard};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::Semaphore;

use super::{Db, Error, Location, Query, Result, Row};
use crate::locked::Locked;

#[derive(Debug, Clone)]
pub(in crate::store) struct Pool(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    location: Location,
    /// What each new connection runs first.
    greeting: &'static str,
    idle: Mutex<Vec<Db>>,
    room: Arc<Semaphore>,
}

impl Pool {
    pub(in crate::store) fn new(location: Location, most: usize, greeting: &'static str) -> Self {
        let (idle, room) = (Mutex::default(), Semaphore::new(most).into());
        Self(Arc::new(Shared { location, greeting, idle, room }))
    }

    fn idle(&self) -> MutexGuard<'_, Vec<Db>> {
        self.0.idle.locked()
    }

    /// Runs to its end even if nobody waits. A connection on which it fails is closed.
    pub(in crate::store) async fn with<T, F>(&self, work: F) -> Result<T>
    where
        T: Send + 'static,
        F: FnOnce(&mut Db) -> BoxFuture<'_, Result<T>> + Send + 'static,
    {
        let (this, place) = (self.clone(), self.0.room.clone().acquire_owned().await);
        let working = async move {
            let (_place, idle) = (place, this.idle().pop());
            let mut db = match idle {
                Some(db) => db,
                None => {
                    let mut db = this.0.location.connect().await?;
                    db.script(this.0.greeting).await.map(|_| db)?
                }
            };
            let done = work(&mut db).await;
            match done {
                Ok(_) => this.idle().push(db),
                // The others are likely as broken.
                Err(_) => this.idle().clear(),
            }
            done
        };
        let done = match self.0.location {
            Location::Postgres(_) => tokio::spawn(working).await,
            Location::File(_) => {
                let unready = || Err(Error::data("work on SQLite has waited for something else"));
                tokio::task::spawn_blocking(move || working.now_or_never().unwrap_or_else(unready))
                    .await
            }
        };
        done.map_err(Error::data)?
    }

    /// For a statement that may be repeated: it is, if an idle connection turns out to be closed.
    pub(in crate::store) async fn all<T: Row>(&self, query: Query) -> Result<Vec<T>> {
        let again = (self.0.location.is_shared() && !self.idle().is_empty()).then(|| query.clone());
        match (self.once(query).await, again) {
            (Err(Error::Postgres(_)), Some(query)) => self.once(query).await,
            (done, _) => done,
        }
    }

    pub(in crate::store) async fn first<T: Row>(&self, query: Query) -> Result<Option<T>> {
        Ok(self.all(query).await?.into_iter().next())
    }

    pub(in crate::store) async fn once<T: Row>(&self, query: Query) -> Result<Vec<T>> {
        self.with(|db| Box::pin(db.all(query))).await
    }
}

//! Finds what a message id was first used for. Every refused message asks, in case it is a retry, so
//! all who wait share one turn at a reader, and a flood does not queue ahead of other reads.

use std::sync::{Arc, Mutex, MutexGuard};

use lazaret_provenance::Hash;
use tokio::sync::oneshot;

use super::sql::{Pool, Query, query};
use super::{Scope, Store};
use crate::locked::Locked;
use crate::refusal::Result;

/// The task, and the hash of the message's content.
type FirstUse = Option<(String, Hash)>;
type Waiting = Vec<(Query, oneshot::Sender<FirstUse>)>;

#[derive(Debug, Default)]
pub(super) struct Lookups(Mutex<Waiting>);

impl Lookups {
    fn waiting(&self) -> MutexGuard<'_, Waiting> {
        self.0.locked()
    }

    /// Answers all that are waiting by the time that it has a reader.
    async fn serve(self: Arc<Self>, readers: Pool) {
        let this = self.clone();
        let served = readers.with(move |db| {
            let all = std::mem::take(&mut *this.waiting());
            Box::pin(async move {
                for (find, reply) in all {
                    let _ = reply.send(db.first(find).await?);
                }
                Ok(())
            })
        });
        if served.await.is_err() {
            self.waiting().clear();
        }
    }
}

impl Store {
    pub(crate) async fn first_use(&self, scope: &Scope, message_id: &str) -> Result<FirstUse> {
        let find = "SELECT task, content FROM message_ids WHERE owner = ? AND agent = ? AND id = ?";
        let find = || query(find, (&scope.owner, &scope.agent, message_id));
        let (reply, found) = oneshot::channel();
        {
            let mut waiting = self.lookups.waiting();
            if waiting.is_empty() {
                tokio::spawn(self.lookups.clone().serve(self.readers.clone()));
            }
            waiting.push((find(), reply));
        }
        match found.await {
            Ok(found) => Ok(found),
            // Alone, it gets a second try and its own error.
            Err(_) => Ok(self.readers.first(find()).await?),
        }
    }
}

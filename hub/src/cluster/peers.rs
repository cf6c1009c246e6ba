//! The way to the other replicas: one connection to each, made when it is first needed.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use lazaret_runtime::Key;
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::link::{self, Mode, Opener, SMALL, Stream};
use crate::locked::Locked;
use crate::refusal::{Kind, Refusal, Result};

const ANSWER: Duration = Duration::from_secs(3);

/// What a stream to another replica is for.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Errand {
    /// An operation on a task that it has, for a caller whom this one has admitted.
    Task,
    /// One request of the operator's, in HTTP/1.1.
    Operator,
}

type Connection = Arc<OnceCell<(Opener, AbortOnDropHandle<()>)>>;

#[derive(Debug)]
pub(crate) struct Peers {
    key: Arc<dyn Key>,
    connections: Mutex<HashMap<String, Connection>>,
}

pub(crate) fn away() -> Refusal {
    let message = "the replica that has this does not answer, and no other has taken over yet; \
                   try again shortly";
    Kind::Busy.refuse("replica_away", message)
}

impl Peers {
    pub(super) fn new(key: Arc<dyn Key>) -> Self {
        Self { key, connections: Mutex::default() }
    }

    fn connections(&self) -> MutexGuard<'_, HashMap<String, Connection>> {
        self.connections.locked()
    }

    /// A stream that the replica at this address has accepted.
    pub(crate) async fn open(&self, address: &str, errand: Errand) -> Result<Stream> {
        let connection = {
            let mut all = self.connections();
            all.retain(|_, it| {
                it.get().map_or(Arc::strong_count(it) > 1, |it| !it.1.is_finished())
            });
            all.entry(address.into()).or_default().clone()
        };
        let opening = async {
            let (opener, _) = connection.get_or_try_init(|| self.connect(address)).await?;
            let mut stream = opener.open_bare().await?;
            link::send(&mut stream, &(link::VERSION, errand)).await?;
            link::receive::<()>(&mut stream, SMALL, ANSWER).await.map(|()| stream)
        };
        timeout(ANSWER, opening).await.unwrap_or_else(|late| Err(late.into())).map_err(|error| {
            tracing::warn!("the replica at {address} cannot be reached: {error}");
            self.connections().retain(|_, other| !Arc::ptr_eq(other, &connection));
            away()
        })
    }

    async fn connect(&self, address: &str) -> io::Result<(Opener, AbortOnDropHandle<()>)> {
        let connection = link::dial(address, self.key.clone(), &self.key.public()).await?;
        let (opener, driver) = link::multiplex(connection, Mode::Client, drop);
        Ok((opener, AbortOnDropHandle::new(tokio::spawn(driver))))
    }
}

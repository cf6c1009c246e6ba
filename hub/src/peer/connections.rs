//! HTTP connections to the server in a sandbox, which requests share while they come quickly.

use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::{StreamExt, TryStreamExt};
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use lazaret_runtime::Server;
use tokio::time::{Instant, timeout_at};
use tokio_util::task::AbortOnDropHandle;

use super::link::{Reply, unreachable};
use crate::locked::Locked;
use crate::refusal::Result;

/// A connection takes no request later than this after it was opened. So none is sent just as the
/// server closes an idle connection, and a server with one thread gets to its other connections.
const YOUNG: Duration = Duration::from_millis(900);
/// Commands and copies need room on the channel too.
const MOST_KEPT: usize = 64;

#[derive(Debug)]
pub(crate) struct Connections {
    server: Arc<Server>,
    kept: Arc<Kept>,
}

#[derive(Debug, Default)]
struct Kept(Mutex<Vec<Connection>>);

#[derive(Debug)]
struct Connection {
    sender: SendRequest<Full<Bytes>>,
    until: Instant,
    _driver: AbortOnDropHandle<()>,
}

/// Keeps a connection once its reply has been read, or given up on.
struct InUse(Option<Connection>, Weak<Kept>);

impl Kept {
    fn young(&self) -> MutexGuard<'_, Vec<Connection>> {
        let (mut kept, now) = (self.0.locked(), Instant::now());
        kept.retain(|it| now < it.until && !it.sender.is_closed());
        kept
    }

    /// One whose reply was cut short is never ready again.
    fn take(&self) -> Option<Connection> {
        let mut kept = self.young();
        kept.iter().rposition(|it| it.sender.is_ready()).map(|at| kept.remove(at))
    }
}

impl Drop for InUse {
    fn drop(&mut self) {
        let Some(kept) = self.1.upgrade() else { return };
        let mut kept = kept.young();
        let has_room = kept.len() < MOST_KEPT;
        kept.extend(self.0.take().filter(|it| has_room && Instant::now() < it.until));
    }
}

impl Connections {
    pub(crate) fn to(server: Arc<Server>) -> Arc<Self> {
        Arc::new(Self { server, kept: Arc::default() })
    }

    /// A request of which any byte has left is never sent again.
    pub(super) async fn exchange(&self, mut request: http::Request<Full<Bytes>>) -> Result<Reply> {
        let (response, connection) = loop {
            let (mut connection, is_new) = match self.kept.take() {
                Some(connection) => (connection, false),
                None => (Box::pin(self.open()).await?, true),
            };
            request = match connection.sender.try_send_request(request).await {
                Ok(response) => break (response, connection),
                Err(mut error) => {
                    let unsent = error.take_message().filter(|_| !is_new);
                    unsent.ok_or_else(|| unreachable(error.into_error()))?
                }
            };
        };
        let (head, body) = response.into_parts();
        let in_use = InUse(Some(connection), Arc::downgrade(&self.kept));
        let body = body.into_data_stream().map_err(move |error| {
            let _held = &in_use;
            unreachable(error)
        });
        Ok(Reply { status: head.status, headers: head.headers, body: body.boxed() })
    }

    async fn open(&self) -> Result<Connection> {
        let stream = TokioIo::new(self.server.connect().await.map_err(unreachable)?);
        let (sender, mut connection) =
            http1::Builder::new().writev(false).handshake(stream).await.map_err(unreachable)?;
        let (until, kept) = (Instant::now() + YOUNG, Arc::downgrade(&self.kept));
        let driver = tokio::spawn(async move {
            if timeout_at(until, &mut connection).await.is_err() {
                kept.upgrade().inspect(|kept| drop(kept.young()));
                // Its request hears of any error.
                let _ = connection.await;
            }
        });
        Ok(Connection { sender, until, _driver: AbortOnDropHandle::new(driver) })
    }
}

//! Accepts other replicas, which prove the cluster's own key, and workers, which prove theirs.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use lazaret_gate::tls;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_util::task::AbortOnDropHandle;

use super::link::{self, HANDSHAKE, Mode, SMALL, Stream};
use super::{Cluster, Errand};
use crate::refusal::{Refusal, Result};

/// The connections that have not yet shown whose they are.
const MOST_STRANGERS: usize = 256;
/// For a replica's connection, which may be idle, that the other end has silently lost.
const LONGEST_IDLE: Duration = Duration::from_mins(10);

/// Runs another replica's errand.
type Runner = Arc<dyn Fn(Errand, Stream) -> BoxFuture<'static, ()> + Send + Sync>;

impl Cluster {
    /// Listens until the handle is dropped, and tells the others where.
    pub(crate) async fn listen(
        self: &Arc<Self>,
        (listener, bound): (TcpListener, SocketAddr),
        run: impl Fn(Errand, Stream) -> BoxFuture<'static, ()> + Send + Sync + 'static,
    ) -> Result<AbortOnDropHandle<()>> {
        let advertised = self.settings.advertised(bound);
        let acceptor = tls::acceptor_of_any(self.key.clone()).map_err(Refusal::internal)?;
        tracing::info!("replicas and workers reach this hub at {advertised}");
        self.fleet.open(&advertised);
        self.news.send_modify(|(address, _)| *address = Some(advertised.clone()));
        self.store.renew(Some(&advertised), 0).await?;
        Ok(AbortOnDropHandle::new(tokio::spawn(self.clone().accept(
            listener,
            acceptor,
            Arc::new(run),
        ))))
    }

    async fn accept(self: Arc<Self>, listener: TcpListener, acceptor: TlsAcceptor, run: Runner) {
        let (strangers, mut connections) =
            (Arc::new(Semaphore::new(MOST_STRANGERS)), JoinSet::new());
        connections.spawn(self.fleet.clone().keep_listing_replicas());
        while let Ok(place) = strangers.clone().acquire_owned().await {
            while connections.try_join_next().is_some() {}
            let Ok((socket, _)) = listener.accept().await else {
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let serving = self.clone().serve(socket, acceptor.clone(), place, run.clone());
            // A broken connection is for its other end to report.
            connections.spawn(async { drop(serving.await) });
        }
    }

    async fn serve(
        self: Arc<Self>,
        socket: TcpStream,
        acceptor: TlsAcceptor,
        place: OwnedSemaphorePermit,
        run: Runner,
    ) -> io::Result<()> {
        socket.set_nodelay(true)?;
        let connection = timeout(HANDSHAKE, acceptor.accept(socket)).await??;
        let key = tls::proven_key(connection.get_ref().1).ok_or(io::ErrorKind::InvalidData)?;
        if key != self.key.public() {
            return self.fleet.attend(connection, key, place).await;
        }
        drop(place);
        let (sender, mut streams) = tokio::sync::mpsc::unbounded_channel();
        let (_opener, driver) =
            link::multiplex(connection, Mode::Server, |it| drop(sender.send(it)));
        let mut errands = JoinSet::new();
        let running = async {
            loop {
                let next = timeout(LONGEST_IDLE, streams.recv()).await;
                while errands.try_join_next().is_some() {}
                let (mut stream, run) = match next {
                    Ok(Some(stream)) => (stream, run.clone()),
                    Err(_) if !errands.is_empty() => continue,
                    _ => return,
                };
                errands.spawn(async move {
                    if let Ok((link::VERSION, errand)) =
                        link::receive(&mut stream, SMALL, HANDSHAKE).await
                        && link::send(&mut stream, &()).await.is_ok()
                    {
                        run(errand, stream).await;
                    }
                });
            }
        };
        tokio::select! {
            () = driver => Ok(()),
            () = running => Ok(()),
        }
    }
}

//! A worker's connection to one hub.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use lazaret_runtime::ByteStream;
use lazaret_runtime::remote::Workshop;
use tokio::io::AsyncReadExt;
use tokio::sync::{Notify, mpsc};
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::Worker;
use crate::cluster::link::{self, HANDSHAKE, Mode, SMALL, Stream};
use crate::cluster::workers::wire::{Hello, Purpose, Welcome};
use crate::locked::Locked;
use crate::refusal::{Kind, Result};

/// A hub asks its database before it answers a greeting.
const WELCOME: Duration = Duration::from_secs(20);

impl Worker {
    /// Works for the hub at an address, and returns why that ended. `None` if it works for that hub
    /// already, at another. An error is a refusal that trying again will not change.
    pub(super) async fn serve(self: &Arc<Self>, address: &str) -> Result<Option<String>> {
        let greeting = async {
            let mut connection =
                link::dial(address, self.identity.key.clone(), &self.identity.hub).await?;
            let (name, offer, secret) =
                (self.name.clone(), self.offer.clone(), self.identity.secret);
            link::send(&mut connection, &Hello { version: link::VERSION, name, secret, offer })
                .await?;
            let welcome: Result<Welcome> = link::receive(&mut connection, SMALL, WELCOME).await?;
            io::Result::Ok((connection, welcome))
        };
        let (mut connection, Welcome { name, hub, lease }) = match greeting.await {
            Ok((connection, Ok(welcome))) => (connection, welcome),
            Ok((_, Err(refusal))) if refusal.kind == Kind::Unauthenticated => return Err(refusal),
            Ok((_, Err(refusal))) => return Ok(Some(refusal.message)),
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                return Ok(Some(format!(
                    "it is not the `cluster.listen` of this worker's hubs ({error})"
                )));
            }
            Err(error) => return Ok(Some(error.to_string())),
        };
        let serving = || self.serving.locked();
        let is_new = serving().insert(hub.clone());
        let _ = link::send(&mut connection, &is_new).await;
        if !is_new {
            return Ok(None);
        }
        tracing::info!(hub = address, "working for a hub");
        self.welcomed.send_replace(Some(name));
        let cause = self.work(connection, lease).await;
        serving().remove(&hub);
        Ok(Some(cause.into()))
    }

    async fn work(self: &Arc<Self>, connection: impl ByteStream, lease: Duration) -> &'static str {
        let (sender, mut streams) = mpsc::unbounded_channel();
        let (_opener, driver) =
            link::multiplex(connection, Mode::Server, |it| drop(sender.send(it)));
        let (workshop, pulse) =
            (Arc::new(self.runtime.workshop(self.host.clone())), Arc::new(Notify::new()));
        let mut requests = JoinSet::new();
        let accepting = async {
            while let Some(stream) = streams.recv().await {
                while requests.try_join_next().is_some() {}
                requests.spawn(self.clone().answer(stream, workshop.clone(), pulse.clone()));
            }
        };
        let silence = async { while timeout(lease, pulse.notified()).await.is_ok() {} };
        tokio::select! {
            () = driver => "its connection has closed",
            () = accepting => "its connection has closed",
            () = silence => "it has been silent for its whole lease",
        }
    }

    async fn answer(
        self: Arc<Self>,
        mut stream: Stream,
        workshop: Arc<Workshop>,
        pulse: Arc<Notify>,
    ) -> io::Result<()> {
        let purpose = link::receive(&mut stream, SMALL, HANDSHAKE).await?;
        link::send(&mut stream, &()).await?;
        match purpose {
            Purpose::Work => workshop.serve(Box::new(stream)).await,
            Purpose::Pulse => loop {
                let named = link::receive(&mut stream, 16 * SMALL, Duration::MAX).await?;
                self.named.send_if_modified(|known| std::mem::replace(known, named) != *known);
                pulse.notify_one();
                link::send(&mut stream, &self.load()).await?;
            },
            Purpose::Seat { partner } => {
                let _seat = tokio::select! {
                    seat = self.seats.take(&partner) => seat,
                    _ = stream.read_u8() => return Ok(()),
                };
                link::send(&mut stream, &self.load()).await?;
                stream.read_u8().await.map(drop)
            }
        }
    }
}

//! One worker's connection, from its greeting until it is lost or revoked.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use chrono::Utc;
use lazaret_runtime::remote::{Line, Opening};
use lazaret_runtime::{ByteStream, PublicKey};
use tokio::sync::OwnedSemaphorePermit;
use tokio_util::sync::CancellationToken;

use super::Fleet;
use super::wire::{Hello, JoinToken, Load, Offer, Purpose, Welcome};
use crate::cluster::link::{self, HANDSHAKE, Mode, Opener, SMALL, Stream};
use crate::locked::Locked;
use crate::log::Event;
use crate::refusal::{Kind, Result};
use crate::store::{Duty, StoredWorker};
use crate::text;

const PULSE: Duration = Duration::from_millis(500);

#[derive(Debug)]
pub(super) struct Connected {
    pub(super) name: String,
    pub(super) offer: Offer,
    pub(super) gone: CancellationToken,
    opener: Opener,
    state: Mutex<(Duty, Load)>,
}

impl Connected {
    fn state(&self) -> MutexGuard<'_, (Duty, Load)> {
        self.state.locked()
    }

    pub(super) fn load(&self) -> Load {
        self.state().1
    }

    /// Whether it is given new sandboxes.
    pub(super) fn is_active(&self) -> bool {
        let (duty, load) = *self.state();
        duty == Duty::Active && !load.is_stopping && !self.gone.is_cancelled()
    }

    pub(super) fn set_duty(&self, duty: Duty) {
        self.state().0 = duty;
        if duty == Duty::Revoked {
            self.gone.cancel();
        }
    }

    async fn stream(&self, purpose: &Purpose) -> io::Result<Stream> {
        let mut stream = self.opener.open_bare().await?;
        link::send(&mut stream, purpose).await?;
        link::receive::<()>(&mut stream, SMALL, Duration::MAX).await.map(|()| stream)
    }

    /// Counts a place as taken until the worker says how it stands, so that tasks which come
    /// together do not all pick it.
    pub(super) fn expect_one(&self) {
        let load = &mut self.state().1;
        load.free = load.free.saturating_sub(1);
    }

    /// Waits for a place, which is kept for as long as the stream is.
    pub(super) async fn seat(&self, partner: &str) -> io::Result<Stream> {
        let mut stream = self.stream(&Purpose::Seat { partner: partner.into() }).await?;
        let load: Load = link::receive(&mut stream, SMALL, Duration::MAX).await?;
        self.state().1.free = load.free;
        Ok(stream)
    }

    async fn pulse(&self, fleet: &Fleet) -> io::Result<()> {
        let mut stream = tokio::time::timeout(fleet.lease, self.stream(&Purpose::Pulse)).await??;
        loop {
            let replicas = fleet.replicas.locked().clone();
            tokio::time::timeout(fleet.lease, link::send(&mut stream, &replicas)).await??;
            let load: Load = link::receive(&mut stream, SMALL, fleet.lease).await?;
            let before = std::mem::replace(&mut self.state().1, load);
            if before.is_stopping != load.is_stopping {
                fleet.connected.send_modify(|_| ());
            }
            tokio::time::sleep(PULSE).await;
        }
    }
}

impl Line for Connected {
    fn worker(&self) -> &str {
        &self.name
    }

    fn open(&self) -> Opening<'_> {
        Box::pin(async { Ok(Box::new(self.stream(&Purpose::Work).await?) as Box<dyn ByteStream>) })
    }
}

impl Fleet {
    /// Serves whoever has proved this key, if that is a worker's or it has a token. It holds its
    /// `place` among strangers until then.
    pub(in crate::cluster) async fn attend(
        &self,
        mut connection: impl ByteStream,
        key: PublicKey,
        place: OwnedSemaphorePermit,
    ) -> io::Result<()> {
        let hello: Hello = link::receive(&mut connection, SMALL, HANDSHAKE).await?;
        let welcome = self.recognise(&hello, key).await.map(|name| Welcome {
            name,
            hub: self.run.get().cloned().unwrap_or_default(),
            lease: self.lease,
        });
        link::send(&mut connection, &welcome).await?;
        let Ok(Welcome { name, .. }) = welcome else { return Ok(()) };
        drop(place);
        if !link::receive::<bool>(&mut connection, SMALL, HANDSHAKE).await? {
            return Ok(());
        }
        let (opener, driver) = link::multiplex(connection, Mode::Client, drop);
        // It is given nothing until the store has been asked again: it may just have been revoked.
        let (gone, state) = (CancellationToken::new(), (Duty::Draining, Load::default()).into());
        let worker = Arc::new(Connected { name, offer: hello.offer, gone, opener, state });
        self.connected.send_modify(|all| {
            // Each connection has pools, so a worker with many could fill the hub.
            all.iter().filter(|old| old.name == worker.name).for_each(|old| old.gone.cancel());
            all.push(worker.clone());
        });
        tracing::info!(worker = worker.name, "a worker has connected");
        let attending = async {
            self.reread().await.map_err(io::Error::other)?;
            worker.pulse(self).await
        };
        let cause = tokio::select! {
            () = driver => "its connection has closed".into(),
            () = worker.gone.cancelled() => "it has been revoked, or has connected anew".into(),
            Err(error) = attending => error.to_string(),
        };
        worker.gone.cancel();
        self.connected.send_modify(|all| all.retain(|other| !Arc::ptr_eq(other, &worker)));
        tracing::warn!(worker = worker.name, ?cause, "a worker has gone");
        Ok(())
    }

    /// The name under which it has joined, now or earlier.
    async fn recognise(&self, hello: &Hello, key: PublicKey) -> Result<String> {
        let refuse = |code: &'static str, why: &str| Err(Kind::Unauthenticated.refuse(code, why));
        if hello.version != link::VERSION {
            return refuse("worker_version", "the worker and the hub must run the same Lazaret");
        }
        let find =
            async || Ok(self.store.workers().await?.into_iter().find(|worker| worker.key == key));
        let mut known: Result<_> = find().await;
        if let (Ok(None), Some(secret)) = (&known, &hello.secret) {
            if !text::is_name(&hello.name) {
                return refuse("invalid_name", text::NAME_RULE);
            }
            // With a part of its key, so that none can pass for another.
            let name = format!(
                "{}-{}",
                hello.name,
                hex::encode(key.first_chunk::<4>().unwrap_or(&[0; 4]))
            );
            let (state, shown) = (Duty::Active, lazaret_gate::did_key(&key));
            let entry = Event::Worker { worker: &name, key: Some(&shown), state }.entry()?;
            let worker = StoredWorker { name, key: key.into(), duty: state, joined: Utc::now() };
            self.store.add_worker(JoinToken::digest(secret), worker, entry).await?;
            known = find().await;
        }
        match known? {
            Some(StoredWorker { duty: Duty::Revoked, .. }) => refuse(
                "worker_revoked",
                "this worker has been revoked; to join anew, remove its state folder and use a new token",
            ),
            Some(worker) => Ok(worker.name),
            None => refuse(
                "invalid_join_token",
                "the hub does not know this worker, and it has no token that is unused and in date; \
                 `lazaret worker token` prints one at a hub",
            ),
        }
    }
}

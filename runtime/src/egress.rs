//! Hands a sandbox's outgoing connections to the hub, and only while a task is bound.
//! The guest's reports come in the same way, and go to the witness.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll};
use std::time::Duration;

use lazaret_guest_protocol::mux::Stream;
use lazaret_guest_protocol::{EGRESS_STREAMS, Purpose, frame};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use crate::driver::Driver;
use crate::witness::Witness;
use crate::{Activity, Alert};

/// A guest lets go of a stream a little before the hub does, so the host allows some more.
pub(crate) const MAX_OPEN: usize = EGRESS_STREAMS + 64;
const PURPOSE_DEADLINE: Duration = Duration::from_secs(10);

/// A connection into or out of a sandbox.
pub trait ByteStream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> ByteStream for T {}

/// How a program in the sandbox made a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Via {
    /// To the proxy that `HTTP_PROXY` and `HTTPS_PROXY` name.
    Proxy,
    /// Straight to some host on this port: 80, 443 or one of the agent's egress ports.
    Port(u16),
}

/// Where a sandbox's outgoing connections go, and what is seen of it.
pub trait Egress: Send + Sync {
    /// Takes one connection. It is called within the Tokio runtime and must not block: spawn a
    /// task. The stream counts against the sandbox's bound on open connections until dropped.
    fn connect(&self, via: Via, stream: Box<dyn ByteStream>);

    /// Takes what the guest says has happened, and must not block. It is bounded in size but not in
    /// rate. What led to an answer or an outcome comes here before that comes out.
    fn observe(&self, _: Activity) {}

    /// Takes the sandbox's one alert, just before its outcome, and must not block.
    fn alert(&self, _: Alert) {}
}

/// Checks each stream that a guest opens.
pub(crate) struct Gate {
    ports: Arc<[u16]>,
    room: Arc<Semaphore>,
    bound: Mutex<Option<Arc<dyn Egress>>>,
    pub(crate) witness: Witness,
}

impl Gate {
    pub(crate) fn new(ports: Arc<[u16]>) -> Arc<Self> {
        let (room, (bound, witness)) = (Arc::new(Semaphore::new(MAX_OPEN)), Default::default());
        Arc::new(Self { ports, room, bound, witness })
    }

    pub(crate) fn bind(&self, egress: Arc<dyn Egress>) {
        self.witness.bind(egress.clone());
        *self.bound.lock().unwrap_or_else(PoisonError::into_inner) = Some(egress);
    }

    /// Lets no more connections out. Reports are still heard.
    pub(crate) fn close(&self) {
        *self.bound.lock().unwrap_or_else(PoisonError::into_inner) = None;
    }

    fn egress(&self) -> Option<Arc<dyn Egress>> {
        self.bound.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Passes `stream` on, or resets it.
    pub(crate) fn admit(self: &Arc<Self>, mut stream: Stream, driver: Driver) {
        let was_open = self.egress().is_some();
        let Ok(room) = self.room.clone().try_acquire_owned() else { return };
        let gate = self.clone();
        tokio::spawn(async move {
            let via = match timeout(PURPOSE_DEADLINE, frame::read(&mut stream)).await {
                Ok(Ok(Purpose::Proxy)) => Via::Proxy,
                Ok(Ok(Purpose::Port(port))) if gate.ports.contains(&port) => Via::Port(port),
                Ok(Ok(Purpose::Activity)) => {
                    return drop(timeout(PURPOSE_DEADLINE, gate.witness.hear(stream)).await);
                }
                _ => return,
            };
            if let Some(egress) = gate.egress().filter(|_| was_open) {
                egress
                    .connect(via, Box::new(Counted { stream, driver: Some(driver), _room: room }));
            }
        });
    }
}

/// A stream that gives its place back when dropped.
pub(crate) struct Counted {
    pub(crate) stream: Stream,
    /// Given where each write is awaited, and so is not worth sending with other streams'.
    pub(crate) driver: Option<Driver>,
    pub(crate) _room: OwnedSemaphorePermit,
}

impl AsyncRead for Counted {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for Counted {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let Self { stream, driver, .. } = &mut *self;
        let mut write = || Pin::new(&mut *stream).poll_write(context, bytes);
        match driver {
            Some(driver) => driver.after(write),
            None => write(),
        }
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

//! What a listener's connections may hold, and who gives way when that runs out.
//!
//! A connection is spare unless it carries a request that was admitted. Spare ones are closed to
//! make room, oldest first, so strangers cannot keep a partner out. Admitted requests are shared
//! among partners, and one too many is refused in its own protocol.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use rustix::process::{Resource, getrlimit};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};

use super::LARGEST_HEAD;
use super::line::{Line, Place};
use super::shares::{Share, Shares};
use crate::locked::Locked;
use crate::refusal::Result;

/// However full the listener is, so many newcomers can stay for long enough to be told so.
const FEWEST_SPARE: usize = 128;
/// The descriptors that are left for the store, sandboxes and other listeners.
const OTHER_FILES: u64 = 2048;
/// What a piece of a reply costs beside its bytes.
const PIECE: usize = 1024;

#[derive(Debug)]
pub(crate) struct Room {
    connections: usize,
    buffers: usize,
    /// The connections that are not spare.
    busy: AtomicUsize,
    spare: Arc<Line>,
    /// The bytes that are held, in either direction, for whoever has not been admitted.
    unadmitted: Arc<Line>,
    /// The bytes of admitted callers' replies that they have yet to take.
    unsent: Arc<Line>,
    requests: Arc<Shares>,
    bodies: Arc<Shares>,
}

#[derive(Debug)]
pub(super) struct Connection {
    room: Arc<Room>,
    pub(super) oust: Arc<Notify>,
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    /// The requests that are not yet answered in full, and those of them that were admitted.
    open: usize,
    admitted: usize,
    last_answered: Instant,
    spare: Option<Place>,
    /// For what it has sent since it became spare.
    read: Option<Place>,
}

/// Counts a request until its reply has been written or abandoned. It is in the request's extensions.
#[derive(Debug, Clone)]
pub(crate) struct Ticket(Arc<Open>);

#[derive(Debug)]
struct Open {
    connection: Arc<Connection>,
    admitted: OnceLock<Share>,
}

/// A piece of a reply, which is counted for as long as anything refers to its bytes.
struct Unsent {
    bytes: Bytes,
    _held: (Place, Ticket),
}

impl Room {
    /// Requests may take `buffers` bytes, replies as many, and spare connections an eighth.
    pub(crate) fn new(wanted: usize, buffers: usize) -> Arc<Self> {
        let files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let files = files - OTHER_FILES.min(files / 2);
        let connections = wanted.min(files.try_into().unwrap_or(usize::MAX));
        if connections < wanted {
            tracing::warn!(
                "the limit on open files allows {connections} connections, not {wanted}"
            );
        }
        let (busy, spare, unadmitted, unsent) = Default::default();
        let (requests, bodies) = (Shares::new(connections), Shares::new(buffers));
        Arc::new(Self { connections, buffers, busy, spare, unadmitted, unsent, requests, bodies })
    }

    /// For a listener that has no setting for its memory.
    pub(crate) fn of(connections: usize) -> Arc<Self> {
        Self::new(connections, 512 << 20)
    }

    pub(super) fn enter(self: &Arc<Self>) -> Arc<Connection> {
        let oust = Arc::default();
        let (spare, last_answered) = (Some(self.join_spare(&oust)), Instant::now());
        let state = State { open: 0, admitted: 0, last_answered, spare, read: None }.into();
        Arc::new(Connection { room: self.clone(), oust, state })
    }

    fn join_spare(&self, oust: &Arc<Notify>) -> Place {
        let most = self.connections.saturating_sub(self.busy.load(Relaxed));
        self.spare.join(oust, 1, most.max(FEWEST_SPARE))
    }

    fn most_unadmitted(&self) -> usize {
        self.buffers / 8
    }
}

impl Connection {
    pub(super) fn has_read(&self, bytes: usize) {
        let (mut state, most) = (self.lock(), self.room.most_unadmitted());
        match &state.read {
            // It buffers no more than a head, and a body is counted by whoever collects it.
            Some(place) => place.grow(bytes, LARGEST_HEAD, most),
            None if state.admitted > 0 => {}
            None => state.read = Some(self.room.unadmitted.join(&self.oust, bytes, most)),
        }
    }

    pub(super) fn ticket(self: &Arc<Self>) -> Ticket {
        self.lock().open += 1;
        Ticket(Arc::new(Open { connection: self.clone(), admitted: OnceLock::new() }))
    }

    /// Returns once it has gone this long, from now on, with no request open.
    pub(super) async fn idle_for(&self, span: Duration) {
        let mut due = Instant::now() + span;
        while due > Instant::now() {
            sleep_until(due).await;
            let state = self.lock();
            due = if state.open > 0 { Instant::now() } else { state.last_answered } + span;
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.locked()
    }
}

impl Ticket {
    /// Counts the request against a partner, and keeps its connection from being closed for room.
    pub(crate) fn admit(&self, partner: &str) -> Result<()> {
        let Open { connection, admitted } = &*self.0;
        if admitted.get().is_some() {
            return Ok(());
        }
        let mut share = connection.room.requests.open(partner);
        share.grow_to(1).map_err(|kind| {
            let message = "too many requests and streams are open (limits.connections); try again";
            kind.refuse("too_many_requests", message)
        })?;
        if admitted.set(share).is_ok() {
            let mut state = connection.lock();
            connection.room.busy.fetch_add((state.admitted == 0).into(), Relaxed);
            (state.admitted, state.spare, state.read) = (state.admitted + 1, None, None);
        }
        Ok(())
    }

    /// An empty share of the memory for requests.
    pub(crate) fn memory(&self, whose: &str) -> Share {
        self.0.connection.room.bodies.open(whose)
    }

    pub(super) fn sending(&self, bytes: Bytes) -> Bytes {
        let Connection { room, oust, .. } = &*self.0.connection;
        let place = match self.0.admitted.get() {
            Some(_) => room.unsent.join(oust, bytes.len() + PIECE, room.buffers),
            None => room.unadmitted.join(oust, bytes.len() + PIECE, room.most_unadmitted()),
        };
        Bytes::from_owner(Unsent { bytes, _held: (place, self.clone()) })
    }
}

impl AsRef<[u8]> for Unsent {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        let (Connection { room, oust, .. }, mut state) =
            (&*self.connection, self.connection.lock());
        (state.open, state.last_answered) = (state.open - 1, Instant::now());
        if self.admitted.get().is_some() {
            state.admitted -= 1;
            if state.admitted == 0 {
                room.busy.fetch_sub(1, Relaxed);
                state.spare = Some(room.join_spare(oust));
            }
        }
    }
}

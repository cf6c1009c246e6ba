//! The task operations that every protocol translates to. Each takes an [`Admitted`], and reaches
//! only the tasks of its caller on its agent.

mod artifacts;
mod calling;
mod command;
mod content;
mod conversation;
mod countersigning;
mod ending;
mod feed;
mod forwarding;
mod id;
mod interpreting;
mod lifecycle;
mod line;
mod listing;
mod metadata;
mod oversight;
mod progress;
mod reading;
mod relay;
mod replay;
mod revival;
mod sending;
mod tenant;
mod weight;
mod withholding;

use std::collections::HashMap;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard};

use a2a::{Message, StreamResponse, Task};
use futures_util::stream::BoxStream;
use lazaret_provenance::Entry;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub(crate) use artifacts::STDOUT;
pub(crate) use content::content_of;
use feed::{Feed, Subscription};
pub(crate) use id::belongs_to;
pub(crate) use interpreting::{INTERPRETER_KEY, RESULT, STDERR};
pub(crate) use metadata::{
    GUEST_KEY, Metadata, PROVENANCE_EXTENSION, ending_code, place_in_log, task_of_reply,
};
pub(crate) use reading::{is_settled, not_found, state_word};
pub(crate) use replay::{REPLAYS, Replayed};
pub(crate) use sending::Sent;
pub(crate) use weight::{OBJECT_WEIGHT, VALUE_WEIGHT};

use crate::agents::Residents;
use crate::cluster::Cluster;
use crate::governance::{Governor, Mandate};
use crate::locked::Locked;
use crate::refusal::{Kind, Refusal, Result};
use crate::store::{Arrival, Store};

/// The hub holds up to three copies of what this counts.
const MESSAGE_MEMORY: usize = 256 << 20;

/// A message alone, or a task and then what happens to it. An error is the last item.
pub(crate) type Events = BoxStream<'static, Result<Arc<StreamResponse>>>;

#[derive(Debug)]
pub(crate) struct Tasks {
    store: Store,
    governor: Arc<Governor>,
    residents: Arc<Residents>,
    cluster: Arc<Cluster>,
    live: Mutex<HashMap<String, Live>>,
    room: Arc<Semaphore>,
    /// The size of that room.
    most: usize,
    /// Bytes of memory for the large messages of live tasks.
    memory: Arc<Semaphore>,
    running: TaskTracker,
    draining: CancellationToken,
    stopping: CancellationToken,
}

/// A task that has not ended.
#[derive(Debug, Clone)]
struct Live {
    mandate: Arc<Mandate>,
    feed: Feed,
    cancel: CancellationToken,
    follow_ups: mpsc::Sender<FollowUp>,
}

/// A caller's message on its way to the agent.
#[derive(Debug)]
struct Turn {
    message: Message,
    metadata: Metadata,
    accepted_output_modes: Option<Vec<String>>,
    extensions: Vec<String>,
    /// Set until the sender is given either the task or the agent's refusal, whichever takes it.
    unanswered: Arc<AtomicBool>,
    /// Held for as long as the task holds the message.
    memory: Option<OwnedSemaphorePermit>,
}

/// A turn for a task that is waiting for one.
#[derive(Debug)]
struct FollowUp {
    turn: Turn,
    arrival: Arrival,
    entry: Entry,
    answer: oneshot::Sender<Result<(Task, Subscription)>>,
}

impl Tasks {
    pub(crate) fn new(
        store: Store,
        governor: Arc<Governor>,
        residents: Arc<Residents>,
        cluster: Arc<Cluster>,
        most: usize,
    ) -> Arc<Self> {
        let (live, running, draining, stopping) = Default::default();
        Arc::new(Self {
            store,
            governor,
            residents,
            cluster,
            most,
            live,
            room: Arc::new(Semaphore::new(most)),
            memory: Arc::new(Semaphore::new(MESSAGE_MEMORY)),
            running,
            draining,
            stopping,
        })
    }

    fn live(&self) -> MutexGuard<'_, HashMap<String, Live>> {
        self.live.locked()
    }
}

impl Turn {
    /// All that its sender has had a hand in.
    fn described(&self) -> serde_json::Value {
        serde_json::json!({
            "message": self.message,
            "metadata": self.metadata,
            "acceptedOutputModes": self.accepted_output_modes,
            "extensions": self.extensions,
        })
    }
}

fn not_waiting() -> Refusal {
    Kind::Unsupported.refuse(
        "task_not_waiting",
        "the task is still working, and takes a message only when it asks for one",
    )
}

pub(crate) fn stopping() -> Refusal {
    Kind::Busy.refuse("hub_stopping", "the hub is stopping; try again shortly")
}

//! Which task each open call has. Before 2026-07-28 a client cancels a call in another request,
//! which names only the call.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::{Mutex, MutexGuard};

use http::HeaderValue;
use lazaret_provenance::Hash;
use serde_json::Value;
use tokio::sync::watch;

use crate::admission::Admitted;
use crate::locked::Locked;
use crate::tasks::Tasks;

static OPEN: Mutex<BTreeMap<CallName, OpenCall>> = Mutex::new(BTreeMap::new());

/// A session and a request's id. The session only tells apart clients that all count from 1.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct CallName([u8; 32]);

#[derive(Debug, Clone)]
pub(super) struct OpenCall {
    agent: String,
    task: watch::Receiver<Option<String>>,
}

/// Keeps a call open to cancelling, until it is dropped.
pub(super) struct Opened {
    name: CallName,
    task: watch::Sender<Option<String>>,
}

fn open() -> MutexGuard<'static, BTreeMap<CallName, OpenCall>> {
    OPEN.locked()
}

impl CallName {
    pub(super) fn new(session: &HeaderValue, id: &Value) -> Option<Self> {
        // A header holds no line break.
        let name = || Hash::of(&[session.as_bytes(), b"\n", id.to_string().as_bytes()]);
        (!session.is_empty()).then(|| Self(name().0))
    }

    /// `None` if a call of this name is open already.
    pub(super) fn open(self, agent: &str) -> Option<Opened> {
        let mut open = open();
        let Entry::Vacant(place) = open.entry(self) else { return None };
        let (sender, task) = watch::channel(None);
        place.insert(OpenCall { agent: agent.into(), task });
        Some(Opened { name: self, task: sender })
    }
}

impl OpenCall {
    pub(super) fn find(name: &CallName) -> Option<Self> {
        open().get(name).cloned()
    }

    pub(super) fn agent(&self) -> &str {
        &self.agent
    }

    /// Cancels the task, if it is this caller's. A notification gets no answer either way.
    pub(super) async fn cancel(mut self, tasks: &Tasks, admitted: &Admitted) {
        let task = self.task.wait_for(Option::is_some).await.ok().and_then(|id| id.clone());
        if let Some(task) = task {
            let _ = tasks.cancel(admitted, &task).await;
        }
    }
}

impl Opened {
    pub(super) fn has(&self, task: &str) {
        self.task.send_replace(Some(task.into()));
    }
}

impl Drop for Opened {
    fn drop(&mut self) {
        open().remove(&self.name);
    }
}

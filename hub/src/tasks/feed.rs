//! A live task as its subscribers see it: the task so far, and one list of items that each of
//! them reads at its own pace. So all see one order, and none can stall the task or another.

use std::sync::Arc;
use std::time::Duration;

use a2a::{Message, StreamResponse, Task, TaskState};
use tokio::sync::watch;

use crate::refusal::{Kind, Refusal, Result};

/// How long after a task's end its events are kept for readers that are behind.
const GRACE: Duration = Duration::from_secs(60);

/// How the agent took a message.
#[derive(Debug, Clone)]
pub(super) enum Opening {
    Task,
    Reply(Arc<Message>),
    Refused(Refusal),
}

#[derive(Debug, Clone)]
pub(super) enum Item {
    Event(Arc<StreamResponse>),
    Opened(Opening),
    /// The agent has said all that it will until its caller writes again.
    Paused,
}

#[derive(Debug)]
struct Shared {
    task: Task,
    /// `None` once they have been let go.
    items: Option<Vec<Item>>,
    /// Whether the agent has yet to take the latest message.
    pending: bool,
}

#[derive(Debug, Clone)]
pub(super) struct Feed(watch::Sender<Shared>);

/// A task at some moment, and the items that follow it.
#[derive(Debug)]
pub(super) struct Subscription {
    shared: watch::Receiver<Shared>,
    next: usize,
    pending: bool,
}

/// Whether a task in this state is waiting for its caller.
pub(super) fn is_waiting(state: &TaskState) -> bool {
    matches!(state, TaskState::InputRequired | TaskState::AuthRequired)
}

impl Feed {
    pub(super) fn new(task: Task, pending: bool) -> Self {
        Self(watch::Sender::new(Shared { task, items: Some(Vec::new()), pending }))
    }

    pub(super) fn read<T>(&self, look: impl FnOnce(&Task) -> T) -> T {
        look(&self.0.borrow().task)
    }

    /// Changes the task and announces it, in one step.
    pub(super) fn publish(&self, item: impl Into<Option<Item>>, change: impl FnOnce(&mut Task)) {
        self.0.send_modify(|shared| {
            change(&mut shared.task);
            let (item, items) = (item.into(), shared.items.get_or_insert_default());
            shared.pending &= !matches!(item, Some(Item::Opened(_)));
            // A later subscriber starts from a snapshot, so what nobody is reading is not kept.
            if self.0.is_closed() { items.clear() } else { items.extend(item) }
        });
    }

    /// Marks that a new message is with the agent.
    pub(super) fn await_opening(&self) {
        self.0.send_modify(|shared| shared.pending = true);
    }

    pub(super) fn is_pending(&self) -> bool {
        self.0.borrow().pending
    }

    /// What `look` makes of the task as it stands, and every item after that.
    pub(super) fn subscribe<T>(&self, look: impl FnOnce(&Task) -> T) -> (T, Subscription) {
        let shared = self.0.subscribe();
        let now = shared.borrow();
        let (seen, next, pending) =
            (look(&now.task), now.items.as_ref().map_or(0, Vec::len), now.pending);
        drop(now);
        (seen, Subscription { shared, next, pending })
    }

    /// Frees an ended task once it has been read, or its readers have had their time.
    pub(super) async fn retire(self) {
        if tokio::time::timeout(GRACE, self.0.closed()).await.is_err() {
            self.0.send_modify(|shared| {
                (shared.items, shared.task.artifacts, shared.task.history) = (None, None, None);
            });
        }
    }
}

impl Subscription {
    /// The next item, or `None` after the last.
    pub(super) async fn next(&mut self) -> Option<Result<Item>> {
        loop {
            {
                let shared = self.shared.borrow_and_update();
                let Some(items) = &shared.items else {
                    let message = "this stream fell too far behind; get the task for its result";
                    return Some(Err(Kind::TooSlow.refuse("reader_too_slow", message)));
                };
                if let Some(item) = items.get(self.next) {
                    self.next += 1;
                    return Some(Ok(item.clone()));
                }
                if shared.task.status.state.is_terminal() {
                    return None;
                }
            }
            self.shared.changed().await.ok()?;
        }
    }

    /// Waits to hear how the agent took the latest message. It consumes no item.
    pub(super) async fn opening(&mut self) -> Result<Opening> {
        if !self.pending {
            return Ok(Opening::Task);
        }
        let next = self.next;
        let find = |shared: &Shared| {
            shared.items.as_ref()?.get(next..)?.iter().find_map(|item| match item {
                Item::Opened(opening) => Some(opening.clone()),
                _ => None,
            })
        };
        let shared = self.shared.wait_for(|shared| find(shared).is_some()).await;
        shared.ok().and_then(|shared| find(&shared)).ok_or_else(super::stopping)
    }

    /// Waits for a state that `done` accepts, and returns what `look` makes of the task then.
    pub(super) async fn until<T>(
        &mut self,
        done: impl Fn(&TaskState) -> bool,
        look: impl FnOnce(&Task) -> T,
    ) -> Result<T> {
        let reached = self.shared.wait_for(|shared| done(&shared.task.status.state)).await;
        reached.map(|shared| look(&shared.task)).map_err(|_| super::stopping())
    }
}

#[cfg(test)]
mod tests {
    use a2a::{Role, TaskStatus};

    use super::*;

    fn feed() -> Feed {
        let status = TaskStatus { state: TaskState::Working, message: None, timestamp: None };
        let (id, context_id) = ("t".into(), "c".into());
        Feed::new(
            Task { id, context_id, status, artifacts: None, history: None, metadata: None },
            false,
        )
    }

    fn publish(feed: &Feed, state: TaskState) -> Arc<StreamResponse> {
        let event = Arc::new(StreamResponse::Message(Message::new(Role::Agent, Vec::new())));
        feed.publish(Item::Event(event.clone()), |task| task.status.state = state);
        event
    }

    async fn all(mut subscription: Subscription) -> Vec<Arc<StreamResponse>> {
        let mut events = Vec::new();
        while let Some(Ok(Item::Event(event))) = subscription.next().await {
            events.push(event);
        }
        events
    }

    #[tokio::test]
    async fn each_reader_gets_what_follows_its_snapshot_in_one_order() {
        let feed = feed();
        let unread = Arc::downgrade(&publish(&feed, TaskState::Working));
        let ((), early) = feed.subscribe(|_| ());
        let first = publish(&feed, TaskState::Working);
        let ((), late) = feed.subscribe(|_| ());
        let last = publish(&feed, TaskState::Completed);
        assert_eq!(all(late).await, std::slice::from_ref(&last));
        assert_eq!(all(early).await, [first, last]);
        assert!(unread.upgrade().is_none());
    }

    #[tokio::test(start_paused = true)]
    async fn a_reader_that_stalls_is_let_go_and_told_so() {
        let feed = feed();
        let ((), mut stalled) = feed.subscribe(|_| ());
        publish(&feed, TaskState::Completed);
        feed.retire().await;
        assert_eq!(stalled.next().await.unwrap().unwrap_err().code, "reader_too_slow");
    }
}

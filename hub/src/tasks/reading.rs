//! Finds a caller's task, to get it, follow it or cancel it.

use std::sync::Arc;
use std::time::Duration;

use a2a::{StreamResponse, Task, TaskState};
use futures_util::stream::{self, StreamExt};

use super::feed::{Item, Subscription, is_waiting};
use super::forwarding::{Operation, only_task};
use super::{Events, Live, Tasks};
use crate::admission::Admitted;
use crate::refusal::{Kind, Refusal, Result};
use crate::store::Detail;
use crate::text;

/// Where a stream ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Until {
    /// When the task ends or needs its caller.
    Pause,
    End,
}

impl Tasks {
    pub(crate) async fn get(
        &self,
        admitted: &Admitted,
        id: &str,
        history: Option<i32>,
    ) -> Result<Task> {
        let detail = detail(history)?;
        // The store has all but what is being streamed, and must do if that replica is away.
        if let Ok(Some(replica)) = self.holder(admitted, id).await
            && let Ok(task) =
                self.ask_for_task(&replica, admitted, Operation::Get(id.into(), history)).await
        {
            return Ok(task);
        }
        self.find(admitted, id, detail).await
    }

    async fn ask_for_task(
        &self,
        replica: &str,
        admitted: &Admitted,
        operation: Operation,
    ) -> Result<Task> {
        only_task(&mut Box::pin(self.forward(replica, admitted, operation)).await?).await
    }

    pub(crate) async fn subscribe(&self, admitted: &Admitted, id: &str) -> Result<Events> {
        if let Some(replica) = self.holder(admitted, id).await? {
            return Box::pin(self.forward(&replica, admitted, Operation::Subscribe(id.into())))
                .await;
        }
        match self.find_live(admitted, id).map(|live| live.feed.subscribe(Task::clone)) {
            Some((task, events)) if !task.status.state.is_terminal() => {
                Ok(while_admitted(admitted, follow(task, events, Until::End)))
            }
            _ => {
                let task = self.find(admitted, id, Detail::NONE).await?;
                Err(self.left_waiting(&task).unwrap_or_else(|| {
                    Kind::Unsupported.refuse("task_ended", "the task has ended; get it instead")
                }))
            }
        }
    }

    /// A task without its history, once it has ended or needs its caller, or `patience` has passed.
    pub(crate) async fn settled(
        &self,
        admitted: &Admitted,
        id: &str,
        patience: Duration,
    ) -> Result<Task> {
        if !patience.is_zero()
            && let Some(replica) = self.holder(admitted, id).await?
        {
            return self
                .ask_for_task(&replica, admitted, Operation::Settled(id.into(), patience))
                .await;
        }
        if let Some(live) = self.find_live(admitted, id).filter(|_| !patience.is_zero()) {
            let ((), mut events) = live.feed.subscribe(|_| ());
            tokio::select! {
                biased;
                refusal = admitted.lapsed() => return Err(refusal),
                _ = tokio::time::timeout(patience, events.until(is_settled, |_| ())) => {}
            }
        }
        self.get(admitted, id, Some(0)).await
    }

    /// A task without its history, and whatever events follow it.
    pub(crate) async fn watch(&self, admitted: &Admitted, id: &str) -> Result<(Task, Events)> {
        if let Some(replica) = self.holder(admitted, id).await? {
            let mut events =
                Box::pin(self.forward(&replica, admitted, Operation::Watch(id.into()))).await?;
            return Ok((only_task(&mut events).await?, events));
        }
        let detail = detail(Some(0))?;
        let Some(live) = self.find_live(admitted, id) else {
            return Ok((self.find(admitted, id, detail).await?, stream::empty().boxed()));
        };
        let (task, events) = live.feed.subscribe(|task| view(task, detail));
        Ok((task, while_admitted(admitted, later(events, Until::End))))
    }

    /// Anybody's task and whatever events follow it, for the operator.
    pub(crate) async fn overhear(&self, id: &str, _: &crate::operator::Door) -> Result<Events> {
        let live = self.live().get(id).map(|live| live.feed.subscribe(Task::clone));
        let task = match live {
            Some((task, events)) if !task.status.state.is_terminal() => {
                return Ok(follow(task, events, Until::End));
            }
            _ => self.store.any_task(id, Detail::ALL).await?.task,
        };
        Ok(stream::iter([Ok(Arc::new(StreamResponse::Task(task)))]).boxed())
    }

    /// How many tasks have not ended, and how many may.
    pub(crate) fn load(&self) -> (usize, usize) {
        (self.live().len(), self.most)
    }

    /// Cancels a task. Canceling it again gives the same answer.
    pub(crate) async fn cancel(&self, admitted: &Admitted, id: &str) -> Result<Task> {
        if let Some(replica) = self.holder(admitted, id).await? {
            return self.ask_for_task(&replica, admitted, Operation::Cancel(id.into())).await;
        }
        let task = match self.find_live(admitted, id) {
            Some(live) => {
                let ((), mut events) = live.feed.subscribe(|_| ());
                live.cancel.cancel();
                events.until(TaskState::is_terminal, Task::clone).await?
            }
            None => self.find(admitted, id, Detail::ALL).await?,
        };
        match task.status.state {
            TaskState::Canceled => Ok(task),
            _ => Err(self.left_waiting(&task).unwrap_or_else(|| {
                Kind::TaskNotCancelable.refuse("task_ended", "the task has already ended")
            })),
        }
    }

    pub(crate) async fn find(&self, admitted: &Admitted, id: &str, detail: Detail) -> Result<Task> {
        if let Some(live) = self.find_live(admitted, id) {
            return Ok(live.feed.read(|task| view(task, detail)));
        }
        self.store.task(&admitted.scope(), id, detail).await?.ok_or_else(|| not_found(id))
    }

    /// The answer about a task that is not live here and has not ended: the hub is stopping, or the
    /// task is passing from one replica to another.
    pub(super) fn left_waiting(&self, task: &Task) -> Option<Refusal> {
        match task.status.state.is_terminal() {
            false if self.draining.is_cancelled() => Some(super::stopping()),
            false if self.store.is_shared() => Some(crate::cluster::away()),
            _ => None,
        }
    }

    pub(super) fn find_live(&self, admitted: &Admitted, id: &str) -> Option<Live> {
        self.live().get(id).filter(|live| live.mandate.scope == admitted.scope()).cloned()
    }
}

pub(crate) fn not_found(id: &str) -> Refusal {
    Kind::TaskNotFound.refuse("task_not_found", format!("there is no task {}", text::quote(id)))
}

/// A state as operators read and type it.
pub(crate) fn state_word(state: &TaskState) -> &'static str {
    match state {
        TaskState::Unspecified => "unknown",
        TaskState::Submitted => "submitted",
        TaskState::Working => "working",
        TaskState::InputRequired => "input_required",
        TaskState::AuthRequired => "auth_required",
        TaskState::Completed => "completed",
        TaskState::Failed => "failed",
        TaskState::Canceled => "canceled",
        TaskState::Rejected => "rejected",
    }
}

/// Whether a task in this state has ended, or needs its caller.
pub(crate) fn is_settled(state: &TaskState) -> bool {
    state.is_terminal() || is_waiting(state)
}

/// A task, and then its events.
pub(super) fn follow(task: Task, events: Subscription, until: Until) -> Events {
    stream::iter([Ok(Arc::new(StreamResponse::Task(task)))]).chain(later(events, until)).boxed()
}

fn later(events: Subscription, until: Until) -> Events {
    let rest = stream::unfold(events, move |mut events| async move {
        loop {
            match events.next().await? {
                Ok(Item::Event(event)) => return Some((Ok(event), events)),
                Ok(Item::Paused) if until == Until::Pause => return None,
                Ok(Item::Paused | Item::Opened(_)) => {}
                Err(refusal) => return Some((Err(refusal), events)),
            }
        }
    });
    rest.boxed()
}

/// Ends a stream at its first error, or when the admission no longer holds.
pub(super) fn while_admitted(admitted: &Admitted, events: Events) -> Events {
    let admitted = Arc::new(admitted.clone());
    let lapsing = admitted.clone();
    let lapsed = Box::pin(async move { lapsing.lapsed().await });
    let guarded = stream::unfold(Some((events, lapsed, admitted)), async |state| {
        let (mut events, mut lapsed, admitted) = state?;
        let next = async {
            let event = events.next().await?;
            Some(admitted.confirmed().await.and(event))
        };
        let item = tokio::select! {
            biased;
            refusal = &mut lapsed => Err(refusal),
            event = next => event?,
        };
        let state = item.is_ok().then_some((events, lapsed, admitted));
        Some((item, state))
    });
    guarded.boxed()
}

pub(super) fn detail(history_length: Option<i32>) -> Result<Detail> {
    let history = history_length.map(u32::try_from).transpose();
    let history =
        history.map_err(|_| Refusal::invalid_params("historyLength cannot be negative"))?;
    Ok(Detail { history, artifacts: true })
}

pub(super) fn view(task: &Task, detail: Detail) -> Task {
    let history = task.history.as_deref().unwrap_or_default();
    let skipped = detail.history.map_or(0, |most| history.len().saturating_sub(most as usize));
    Task {
        id: task.id.clone(),
        context_id: task.context_id.clone(),
        status: task.status.clone(),
        artifacts: task.artifacts.as_ref().filter(|_| detail.artifacts).cloned(),
        history: history.get(skipped..).filter(|recent| !recent.is_empty()).map(Vec::from),
        metadata: task.metadata.clone(),
    }
}

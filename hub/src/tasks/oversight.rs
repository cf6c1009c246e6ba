//! Runs a task between the hooks at its start and its end, and tells its caller while it waits for an
//! operator.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use a2a::{Message, StreamResponse, TaskState, TaskStatusUpdateEvent};
use chrono::{DateTime, Utc};
use futures_util::FutureExt;
use futures_util::future::FusedFuture;
use tokio::sync::mpsc;

use super::conversation::Start;
use super::ending::{Ending, words};
use super::feed::{Feed, Item, is_waiting};
use super::line::Line;
use super::progress::Progress;
use super::tenant::Tenant;
use super::{FollowUp, Tasks, command, interpreting, is_settled, place_in_log};
use crate::agents::{Backend, Observer};
use crate::governance::{Ended, Mandate};

/// Where a task begins in this hub.
pub(super) enum Begin {
    New(Box<super::Turn>, Observer),
    /// A command that an earlier hub was running.
    Again(Box<Message>),
    Waiting(Box<Line>, Box<super::revival::Waiting>),
}

/// Shows that a task waits for an approval, whenever it does. Its state stays as it is, so that a
/// stock client goes on waiting too.
async fn show_holds(mandate: &Mandate, feed: &Feed) -> Ending {
    let (mut held, mut shown) = (mandate.held(), None);
    while held.changed().await.is_ok() {
        let waits = !held.borrow_and_update().is_empty();
        let (task_id, context_id, mut status) =
            feed.read(|task| (task.id.clone(), task.context_id.clone(), task.status.clone()));
        match (waits, shown.is_some() && status.message == shown) {
            (true, false) if !is_waiting(&status.state) && mandate.barred_by().is_none() => {
                let message = words("awaiting_approval", "waiting for an operator's approval");
                let (task_id, context_id) = (Some(task_id.clone()), Some(context_id.clone()));
                shown = Some(Message { task_id, context_id, ..message });
            }
            (false, true) => shown = None,
            _ => continue,
        }
        status.message.clone_from(&shown);
        let event =
            TaskStatusUpdateEvent { task_id, context_id, status: status.clone(), metadata: None };
        feed.publish(Item::Event(Arc::new(StreamResponse::StatusUpdate(event))), |task| {
            let old = std::mem::replace(&mut task.status, status).message;
            task.history.get_or_insert_default().extend(old.filter(|_| waits));
        });
    }
    std::future::pending().await
}

/// Returns if the hub that asked for a task has stopped waiting before that ends or needs its caller.
async fn outstay(mandate: &Mandate, feed: &Feed) -> Ending {
    let terms = mandate.trail.terms.as_ref().filter(|_| mandate.parent.is_none());
    if let Some(limit) = terms.and_then(|terms| terms.deadline_ms).map(Duration::from_millis) {
        let ((), mut events) = feed.subscribe(|_| ());
        // An earlier hub may have accepted it.
        let accepted = feed.read(|task| {
            place_in_log(task)?.get("accepted")?.as_str()?.parse::<DateTime<Utc>>().ok()
        });
        let spent = accepted.and_then(|at| (Utc::now() - at).to_std().ok());
        let left = limit.saturating_sub(spent.unwrap_or_default());
        mandate.expect_end_within(Some(left));
        if tokio::time::timeout(left, events.until(is_settled, |_| ())).await.is_err() {
            return Ending::failed(
                "deadline_passed",
                format!("the hub that asked allowed {limit:?}"),
            );
        }
        mandate.expect_end_within(None);
    }
    std::future::pending().await
}

impl Tasks {
    /// Runs a task until it or `stop` ends it. `None` if it is left for a later hub.
    pub(super) async fn oversee(
        &self,
        tenant: &Arc<Tenant>,
        begin: Begin,
        progress: &mut Progress,
        inbox: mpsc::Receiver<FollowUp>,
        stop: impl Future<Output = Ending>,
    ) -> Option<Ending> {
        let (mandate, feed) = (&tenant.mandate, progress.feed.clone());
        let has_paused = matches!(begin, Begin::Waiting(..));
        let stop = async {
            tokio::select! {
                biased;
                ending = stop => ending,
                refusal = mandate.stopped() => refusal.into(),
                ending = outstay(mandate, &feed), if !has_paused => ending,
                never = show_holds(mandate, &feed) => never,
            }
        };
        let mut stop = pin!(stop.fuse());
        if let Begin::New(turn, _) = &begin {
            let vet = async {
                mandate.keep_labels("message").await?;
                mandate.vet_start(&turn.message).await
            };
            tokio::select! {
                biased;
                ending = &mut stop => return Some(ending),
                vetted = vet => if let Err(refusal) = vetted {
                    return Some(Ending { state: TaskState::Rejected, ..refusal.into() });
                },
            }
        }
        let ending = match (begin, &tenant.agent.backend) {
            (Begin::New(turn, observer), Backend::Command(sandboxes)) => {
                command::attempt(tenant, sandboxes, turn.message, progress, observer, &mut stop)
                    .await
            }
            (Begin::Again(message), Backend::Command(sandboxes)) => {
                command::attempt(
                    tenant,
                    sandboxes,
                    *message,
                    progress,
                    Observer::Console,
                    &mut stop,
                )
                .await
            }
            (Begin::New(turn, observer), Backend::Interpreter(source)) => {
                let message = turn.message;
                let working =
                    interpreting::attempt(tenant, source, message, progress, observer, &mut stop);
                Some(Box::pin(working).await)
            }
            (Begin::Again(_), _) => Some(Ending::interrupted()),
            (Begin::New(turn, observer), _) => {
                self.converse(
                    tenant,
                    (None, Start::With(turn, observer)),
                    progress,
                    inbox,
                    &mut stop,
                )
                .await
            }
            (Begin::Waiting(line, waiting), _) => {
                self.converse(
                    tenant,
                    (Some(*line), Start::Waiting(waiting)),
                    progress,
                    inbox,
                    &mut stop,
                )
                .await
            }
        }?;
        let ended = || {
            let message = ending.message.as_ref().map(|it| it.parts.clone()).unwrap_or_default();
            Ended { state: ending.state.clone(), message, artifacts: progress.said_so_far() }
        };
        // Without this row, a replay says that there is no whole recording.
        let _ = mandate.record_end(ended).await;
        if stop.is_terminated() {
            self.running.spawn(mandate.clone().tell_end(ending.state.clone()));
            return Some(ending);
        }
        // The agent may have ended before the hub could end it for this.
        let ending = mandate.why_stopped().map_or(ending, Ending::from);
        let released = progress.release(&ending.state, ending.message.as_deref());
        Some(tokio::select! {
            biased;
            released = released => released.map_or_else(Ending::from, |()| ending),
            ending = stop => ending,
        })
    }
}

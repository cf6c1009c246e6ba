//! Records what a running task does. A new state is stored, with its log entries, before anyone
//! hears of it. Artifact chunks are streamed at once, and stored with the next state.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use a2a::{
    Artifact, Message, StreamResponse, Task, TaskArtifactUpdateEvent, TaskState, TaskStatus,
    TaskStatusUpdateEvent,
};
use chrono::{SubsecRound, Utc};
use lazaret_provenance::{Entry, Hash, Kept};
use lazaret_runtime::Facts;
use serde_json::Value;

use super::content::{Join, digest, merge};
use super::countersigning::Owed;
use super::ending::{Ending, Form};
use super::feed::{Feed, Item, Opening, is_waiting};
use super::revival::Waiting;
use super::{GUEST_KEY, Metadata, PROVENANCE_EXTENSION, place_in_log};
use crate::agents::Used;
use crate::config::Moment;
use crate::governance::{Loan, Mandate};
use crate::log::{Digest, Event, Peered, Trail};
use crate::refusal::{Refusal, Result};
use crate::store::{Arrival, Change, Counterpart, Store};

#[derive(Debug)]
pub(super) struct Progress {
    pub(super) trail: Trail,
    pub(super) feed: Feed,
    pub(super) store: Store,
    /// `None` for a task that is only being failed.
    pub(super) mandate: Option<Arc<Mandate>>,
    /// Whether hooks must see its output first, and the artifacts that are kept back.
    pub(super) awaits_hooks: bool,
    pub(super) held: Vec<Artifact>,
    /// The agent's own names for this task and its context.
    pub(super) counterpart: Counterpart,
    /// Stored with the task while it can outlive the hub.
    pub(super) waiting: Option<Waiting>,
    /// What it has used in a sandbox, for its outcome.
    pub(super) used: Option<Used>,
    /// The last of what its command did, which shares the commit of its outcome.
    pub(super) activity: Option<Entry>,
    /// For the outcome of a task that went to a remote agent: what that has given, and what is owed.
    pub(super) peer: Option<Peered>,
    pub(super) kept: Kept,
    pub(super) loan: Loan,
    pub(super) owed: Option<Owed>,
    /// Another hub's id for a task that it has answered with only a message.
    pub(super) replied_as: Option<String>,
    /// Of the budget that another hub gave it.
    pub(super) spent: BTreeMap<String, u64>,
    /// The positions of artifacts that have changed since they were last stored, or last logged.
    unsaved: BTreeSet<usize>,
    unlogged: BTreeSet<usize>,
    saved_messages: usize,
}

/// A task as it stood before a message that its agent may yet refuse.
#[derive(Debug)]
pub(super) struct Before {
    pub(super) status: TaskStatus,
    messages: usize,
    message_id: String,
    webhook: Option<String>,
}

/// A2A's timestamps have milliseconds, and paging relies on the stored time being the shown one.
pub(super) fn status(state: TaskState, message: Option<Message>) -> TaskStatus {
    TaskStatus { state, message, timestamp: Some(Utc::now().trunc_subsecs(3)) }
}

fn history(task: &Task) -> &[Message] {
    task.history.as_deref().unwrap_or_default()
}

impl Progress {
    pub(super) fn new(trail: Trail, feed: Feed, store: Store) -> Self {
        let saved_messages = feed.read(|task| history(task).len());
        // An earlier hub may have stored artifacts that it had yet to log.
        let is_logged = feed.read(|task| is_waiting(&task.status.state));
        let stored = feed.read(|task| task.artifacts.as_ref().map_or(0, Vec::len));
        let unlogged = (0..stored).filter(|_| !is_logged).collect();
        let (unsaved, counterpart, waiting, used) = Default::default();
        let (peer, kept, loan, owed, replied_as, spent) = Default::default();
        let (mandate, awaits_hooks, held, activity) = Default::default();
        Self {
            trail,
            feed,
            store,
            mandate,
            awaits_hooks,
            held,
            counterpart,
            waiting,
            used,
            activity,
            peer,
            kept,
            loan,
            owed,
            replied_as,
            spent,
            unsaved,
            unlogged,
            saved_messages,
        }
    }

    pub(super) fn under(self, mandate: &Arc<Mandate>) -> Self {
        let awaits_hooks = mandate.is_hooked(Moment::TaskEnd);
        Self { mandate: Some(mandate.clone()), awaits_hooks, ..self }
    }

    /// Lists the task's labels in some metadata.
    fn mark(&self, metadata: &mut Metadata) {
        self.mandate.iter().for_each(|mandate| mandate.mark(metadata));
    }

    pub(super) fn state(&self) -> TaskState {
        self.feed.read(|task| task.status.state.clone())
    }

    /// Gives a message this task's ids.
    pub(super) fn claim(&self, message: Message) -> Message {
        let context_id = self.feed.read(|task| Some(task.context_id.clone()));
        Message { task_id: Some(self.trail.task.clone()), context_id, ..message }
    }

    /// Says how the agent took the latest message, unless that has been said.
    pub(super) fn open(&self, opening: Opening) {
        if self.feed.is_pending() {
            self.feed.publish(Item::Opened(opening), |_| ());
        }
    }

    /// Returns the entry's hash. What a confidential VM has proved goes in the task's metadata, and in
    /// this event's.
    pub(super) async fn start_working(
        &mut self,
        cause: &Event<'_>,
        sandbox: Option<&Facts>,
    ) -> Result<Hash> {
        let entry = self.trail.entry(cause)?;
        let (hash, entries) = (entry.hash(), vec![entry]);
        let proved = sandbox.and_then(|facts| facts.attested.as_ref());
        let metadata: Metadata =
            proved.map(|vm| [(GUEST_KEY.into(), vm.verdict.record.clone())].into());
        if let Some(more) = metadata.clone() {
            self.feed.publish(None, |task| task.metadata.get_or_insert_default().extend(more));
        }
        let change = self.change(status(TaskState::Working, None), metadata, None, entries)?;
        self.commit(change, None).await.map(|()| hash)
    }

    /// Moves to a state short of the end. If the task now waits, what it has produced is logged.
    pub(super) async fn advance(
        &mut self,
        state: TaskState,
        message: Option<Message>,
        metadata: Metadata,
    ) -> Result<()> {
        let (message, metadata) = match is_waiting(&state) {
            true => {
                self.release(&state, message.as_ref()).await?;
                (self.instead().or(message), metadata.filter(|_| !self.is_muted()))
            }
            false if !self.is_muted() => (message, metadata),
            false if state == self.state() => return Ok(()),
            false => (None, None),
        };
        let said = message.as_ref().map(|message| digest(&self.trail.salt, &message.parts));
        let entries = match is_waiting(&state) {
            true => self.results(|_| Event::Paused { state: &state, message: said })?,
            false => Vec::new(),
        };
        let change = self.change(status(state, message), metadata, None, entries)?;
        self.commit(change, None).await
    }

    /// Takes the caller's next message, and returns what it takes to undo that.
    pub(super) async fn receive(
        &mut self,
        message: Message,
        arrival: Arrival,
        entry: Entry,
    ) -> Result<Before> {
        let message_id = message.message_id.clone();
        let webhook = arrival.webhook.as_ref().map(|webhook| webhook.id.clone());
        let before = self.feed.read(|task| Before {
            status: task.status.clone(),
            messages: history(task).len(),
            message_id,
            webhook,
        });
        let change =
            self.change(status(TaskState::Working, None), None, Some(message), vec![entry])?;
        self.commit(change, Some(arrival)).await?;
        self.feed.await_opening();
        Ok(before)
    }

    /// Takes back a message that the agent refused, so that it leaves nothing in the history.
    pub(super) async fn take_back(&mut self, before: Before, mut refusal: Refusal) -> Result<()> {
        if self.is_muted() && refusal.code == crate::peer::REFUSED {
            refusal.message = "the agent refused the message, and its reason is withheld".into();
        }
        let Before { status: old, messages, message_id, webhook } = before;
        let entry =
            self.trail.entry(&Event::Refusal { code: &refusal.code, agent: None, caller: None })?;
        let status = status(old.state, old.message);
        let event = self.status_event(&status, None);
        let mut change = self.feed.read(|task| Change::new(task, &status, vec![entry]))?;
        change.take_back(messages, message_id, webhook);
        self.note_waiting(&mut change, &status)?;
        change.announce(&event);
        self.store.update_task(change, None).await?;
        self.saved_messages = messages;
        self.feed.publish(Item::Event(event), |task| {
            task.status = status;
            task.history.get_or_insert_default().truncate(messages);
        });
        self.open(Opening::Refused(refusal));
        Ok(())
    }

    pub(super) fn artifact(
        &mut self,
        artifact: Artifact,
        join: Join,
        last: Option<bool>,
        metadata: Metadata,
    ) {
        match self.is_muted() {
            true => self.hold_back(artifact, join),
            false => self.publish(artifact, join, last, metadata),
        }
    }

    pub(super) fn publish(
        &mut self,
        mut artifact: Artifact,
        join: Join,
        last: Option<bool>,
        metadata: Metadata,
    ) {
        self.mark(&mut artifact.metadata);
        let event = self.feed.read(|task| TaskArtifactUpdateEvent {
            task_id: task.id.clone(),
            context_id: task.context_id.clone(),
            artifact: artifact.clone(),
            append: Some(join != Join::Replace),
            last_chunk: last,
            metadata,
        });
        self.feed.publish(Item::Event(Arc::new(StreamResponse::ArtifactUpdate(event))), |task| {
            let position = merge(task.artifacts.get_or_insert_default(), artifact, join);
            self.unsaved.insert(position);
            self.unlogged.insert(position);
        });
    }

    /// Ends the task, logging the hash of each artifact and the outcome. Returns that entry's hash.
    pub(super) async fn finish(&mut self, ending: &Ending) -> Result<Option<Hash>> {
        let Ending { state, code, message, metadata, form } = ending;
        let said = message.as_ref().map(|message| digest(&self.trail.salt, &message.parts));
        let calls = match self.trail.terms.as_ref().is_some_and(|terms| !terms.scope.is_empty()) {
            true => self.store.calls(&self.trail.task).await?,
            false => Vec::new(),
        };
        let entries = self.results(|artifacts| Event::Outcome {
            state,
            code,
            message: said,
            usage: self.used,
            result: Digest::of_result(artifacts, said),
            calls,
            peer: self.peer.as_ref(),
            spent: &self.spent,
            kept: self.kept.clone(),
        })?;
        let outcome = entries.last().map(Entry::hash);
        // A direct reply names no task, which is also how a retry knows to give it again.
        let mut claimed = message.as_deref().cloned().map(|message| match form {
            Form::Reply => self.as_reply(message),
            _ => self.claim(message),
        });
        claimed.iter_mut().for_each(|message| self.mark(&mut message.metadata));
        let opening = match (form, &claimed) {
            (Form::Refusal(refusal), _) => Opening::Refused(Refusal::clone(refusal)),
            (Form::Reply, Some(reply)) => Opening::Reply(Arc::new(reply.clone())),
            _ => Opening::Task,
        };
        let (change, update) =
            self.change(status(state.clone(), claimed), metadata.clone(), None, entries)?;
        match form {
            Form::Refusal(_) => self.store.discard_task(change).await?,
            _ => self.store.update_task(change, None).await?,
        }
        self.open(opening);
        self.apply(update);
        Ok(outcome)
    }

    /// A message that stands for the whole task, and so says where that is in the log.
    fn as_reply(&self, message: Message) -> Message {
        let mut reply = Message { task_id: None, ..self.claim(message) };
        let place = self.feed.read(|task| place_in_log(task).cloned());
        if let Some(Value::Object(mut place)) = place {
            place.insert("task".into(), self.trail.task.clone().into());
            reply
                .metadata
                .get_or_insert_default()
                .insert(PROVENANCE_EXTENSION.into(), place.into());
        }
        reply
    }

    /// An entry for each artifact that is not yet in the log as it stands, and then `last`.
    fn results<'a>(&self, last: impl FnOnce(&[Digest]) -> Event<'a>) -> Result<Vec<Entry>> {
        let artifacts: Vec<_> = self.feed.read(|task| {
            task.artifacts.iter().flatten().map(|it| digest(&self.trail.salt, &it.parts)).collect()
        });
        let outputs = artifacts.iter().enumerate().filter(|(at, _)| self.unlogged.contains(at));
        let outputs = outputs
            .map(|(artifact, &content)| self.trail.entry(&Event::Output { artifact, content }));
        let disclosure = self.mandate.as_ref().and_then(|it| it.disclosure().transpose());
        let (activity, last) = (self.activity.clone().map(Ok).into_iter(), last(&artifacts));
        let last = std::iter::once_with(|| self.trail.entry(&last));
        activity.chain(outputs).chain(disclosure).chain(last).collect()
    }

    fn status_event(&self, status: &TaskStatus, metadata: Metadata) -> Arc<StreamResponse> {
        let (task_id, context_id) =
            self.feed.read(|task| (task.id.clone(), task.context_id.clone()));
        let status = status.clone();
        Arc::new(StreamResponse::StatusUpdate(TaskStatusUpdateEvent {
            task_id,
            context_id,
            status,
            metadata,
        }))
    }

    /// What a new status writes. The message of the old one moves to the history.
    fn change(
        &self,
        mut status: TaskStatus,
        metadata: Metadata,
        received: Option<Message>,
        entries: Vec<Entry>,
    ) -> Result<(Change, Update)> {
        if self.mandate.as_ref().is_some_and(|mandate| !mandate.labels().is_empty()) {
            self.feed.publish(None, |task| self.mark(&mut task.metadata));
            status.message.iter_mut().for_each(|message| self.mark(&mut message.metadata));
        }
        let event = self.status_event(&status, metadata);
        self.feed.read(|task| {
            let is_new = |old: &Message| {
                let mut held = history(task).iter().rev().take(2).chain(&status.message);
                held.all(|other| other.message_id != old.message_id)
            };
            let messages: Vec<_> =
                task.status.message.clone().filter(is_new).into_iter().chain(received).collect();
            let mut change = Change::new(task, &status, entries)?;
            for (at, message) in
                history(task).iter().chain(&messages).enumerate().skip(self.saved_messages)
            {
                change.set_message(at, message)?;
            }
            let artifacts = task.artifacts.iter().flatten().enumerate();
            for (at, artifact) in artifacts.filter(|(at, _)| self.unsaved.contains(at)) {
                change.set_artifact(at, artifact)?;
            }
            change.counterpart = self.counterpart.clone();
            change.set_used(self.used)?;
            self.note_waiting(&mut change, &status)?;
            change.announce(&event);
            Ok((change, Update { status, messages, event }))
        })
    }

    fn note_waiting(&self, change: &mut Change, status: &TaskStatus) -> Result<()> {
        let waiting = self.waiting.as_ref().filter(|waiting| waiting.lasts_in(&status.state));
        waiting.map_or(Ok(()), |waiting| change.set_waiting(waiting))
    }

    async fn commit(
        &mut self,
        (change, update): (Change, Update),
        arrival: Option<Arrival>,
    ) -> Result<()> {
        self.store.update_task(change, arrival).await?;
        self.apply(update);
        Ok(())
    }

    fn apply(&mut self, Update { status, messages, event }: Update) {
        self.unsaved.clear();
        if is_waiting(&status.state) {
            self.unlogged.clear();
        }
        self.feed.publish(Item::Event(event), |task| {
            task.status = status;
            task.history.get_or_insert_default().extend(messages);
            self.saved_messages = history(task).len();
        });
    }
}

/// What subscribers are told once a change is stored.
struct Update {
    status: TaskStatus,
    messages: Vec<Message>,
    event: Arc<StreamResponse>,
}

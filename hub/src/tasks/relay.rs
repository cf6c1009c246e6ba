//! Turns an A2A agent's events into the hub's own task. The agent's ids never reach the caller, and
//! the agent cannot write where the hub speaks.

use a2a::{Artifact, Message, Part, Role, StreamResponse, Task, TaskState, TaskStatus};
use chrono::{DateTime, Utc};
use lazaret_runtime::{Limit, Outcome};

use super::content::Join;
use super::ending::{Ending, Form};
use super::feed::{Item, Opening, is_waiting};
use super::line::Line;
use super::progress::Progress;
use super::weight::Weight;
use super::{Metadata, task_of_reply};
use crate::peer::invalid;
use crate::store::Counterpart;

const MOST_ARTIFACTS: usize = 1024;
const LONGEST_ID: usize = 1024;

/// What is remembered between one task's events.
#[derive(Debug)]
pub(super) struct Relay {
    /// The agent's last status, as it sent it. A snapshot that repeats it is no news.
    pub(super) last_status: Option<TaskStatus>,
    /// The state to go back to if the agent answers the latest message with only a message.
    pub(super) resting: Option<TaskState>,
    /// When the task first waited for input after its latest message.
    pub(super) waiting_since: Option<DateTime<Utc>>,
    limit: u64,
    pub(super) spent: u64,
}

/// `Err` ends the task, well or badly.
type Step = Result<(), Ending>;

fn theirs_only(metadata: Metadata) -> Metadata {
    let mut metadata = metadata?;
    metadata.retain(|key, _| !key.starts_with("urn:lazaret:"));
    Some(metadata).filter(|kept| !kept.is_empty())
}

/// Wherever an agent that is itself a hub lists the labels of what it says.
fn labelled_parts(event: &StreamResponse) -> Vec<&Metadata> {
    fn said(status: &TaskStatus) -> Option<&Metadata> {
        status.message.as_ref().map(|message| &message.metadata)
    }
    match event {
        StreamResponse::Task(task) => {
            let artifacts = task.artifacts.iter().flatten().map(|artifact| &artifact.metadata);
            artifacts.chain(said(&task.status)).chain([&task.metadata]).collect()
        }
        StreamResponse::StatusUpdate(update) => said(&update.status).into_iter().collect(),
        StreamResponse::ArtifactUpdate(update) => vec![&update.artifact.metadata],
        StreamResponse::Message(message) => vec![&message.metadata],
    }
}

impl Relay {
    pub(super) fn new(limit: u64) -> Self {
        Self { last_status: None, resting: None, waiting_since: None, limit, spent: 0 }
    }

    /// Readies a task to wait for input. This comes before its caller is told, so that whatever the
    /// caller has seen waiting is already saved.
    pub(super) async fn rest(&mut self, line: &mut Line, progress: &mut Progress) {
        line.rest().await;
        let since = *self.waiting_since.get_or_insert_with(Utc::now);
        progress.waiting = line.waiting(since, self.spent, self.last_status.clone());
    }

    pub(super) async fn take(
        &mut self,
        event: StreamResponse,
        line: &mut Line,
        progress: &mut Progress,
    ) -> Step {
        if let Some(mandate) = &progress.mandate {
            for metadata in labelled_parts(&event) {
                mandate.absorb(metadata).await?;
            }
        }
        match event {
            StreamResponse::Task(task) => self.snapshot(task, line, progress).await,
            StreamResponse::StatusUpdate(update) => {
                identify(progress, &update.task_id, &update.context_id)?;
                self.status(update.status, update.metadata, line, progress).await
            }
            StreamResponse::ArtifactUpdate(update) => {
                identify(progress, &update.task_id, &update.context_id)?;
                let join = if update.append == Some(true) { Join::Append } else { Join::Replace };
                self.spend(&update.metadata)?;
                self.artifact(&update.artifact, progress)?;
                progress.artifact(
                    update.artifact,
                    join,
                    update.last_chunk,
                    theirs_only(update.metadata),
                );
                Ok(())
            }
            StreamResponse::Message(message) => Box::pin(self.reply(message, line, progress)).await,
        }
    }

    /// A whole task, from a stream's start or a poll. Only what is new in it is passed on.
    async fn snapshot(
        &mut self,
        mut theirs: Task,
        line: &mut Line,
        progress: &mut Progress,
    ) -> Step {
        let was_pending = progress.feed.is_pending();
        // A stream that answers a later message may start with the task as it stood before.
        let is_old = |old: &TaskStatus| {
            let TaskStatus { state, timestamp, message } = &theirs.status;
            (&old.state, &old.timestamp) == (state, timestamp)
                && (message.is_none() || *message == old.message)
        };
        if was_pending && self.last_status.as_ref().is_some_and(is_old) {
            return Ok(());
        }
        identify(progress, &theirs.id, &theirs.context_id)?;
        for artifact in theirs.artifacts.into_iter().flatten() {
            let news = progress.with_artifact(&artifact.artifact_id.clone(), |held| {
                news(held.map(|held| held.parts.as_slice()), artifact)
            });
            if let Some((chunk, join)) = news {
                self.artifact(&chunk, progress)?;
                progress.artifact(chunk, join, None, None);
            }
        }
        if progress.is_muted() {
            (theirs.history, theirs.metadata) = (None, None);
        }
        let current = theirs.status.message.as_ref().map(|message| &message.message_id);
        for said in theirs.history.into_iter().flatten().filter(|said| said.role == Role::Agent) {
            let same = |held: &Message| held.message_id == said.message_id;
            let known = progress
                .feed
                .read(|task| task.history.iter().flatten().chain(&task.status.message).any(same));
            if !known && current != Some(&said.message_id) {
                let said = self.message(said, progress)?;
                progress.feed.publish(None, |task| task.history.get_or_insert_default().push(said));
            }
        }
        for (key, value) in theirs_only(theirs.metadata).into_iter().flatten() {
            if progress
                .feed
                .read(|task| task.metadata.as_ref().and_then(|held| held.get(&key)) != Some(&value))
            {
                self.spend(&(&key, &value))?;
                progress.feed.publish(None, |task| {
                    drop(task.metadata.get_or_insert_default().insert(key, value))
                });
            }
        }
        if self.last_status.as_ref() == Some(&theirs.status) {
            return Ok(());
        }
        self.status(theirs.status, None, line, progress).await
    }

    async fn status(
        &mut self,
        status: TaskStatus,
        metadata: Metadata,
        line: &mut Line,
        progress: &mut Progress,
    ) -> Step {
        self.last_status = Some(status.clone());
        self.spend(&metadata)?;
        let message = status.message.map(|message| self.message(message, progress)).transpose()?;
        let state = match status.state {
            state if state.is_terminal() => {
                return Err(Ending {
                    metadata: theirs_only(metadata),
                    ..Ending::of_agent(state, message)
                });
            }
            state if is_waiting(&state) => state,
            _ => TaskState::Working,
        };
        if state != progress.state() || message.is_some() || metadata.is_some() {
            if state == TaskState::InputRequired {
                self.rest(line, progress).await;
            }
            Box::pin(progress.advance(state, message, theirs_only(metadata))).await?;
        }
        Ok(())
    }

    async fn reply(&mut self, message: Message, line: &mut Line, progress: &mut Progress) -> Step {
        let context = message.context_id.clone().filter(|id| (1..=LONGEST_ID).contains(&id.len()));
        let task = task_of_reply(&message).filter(|id| id.len() <= LONGEST_ID);
        progress.replied_as = task.map(String::from);
        let message = self.message(message, progress)?;
        if progress.counterpart.task.is_none() {
            progress.counterpart.context = context;
            return Err(Ending {
                form: Form::Reply,
                ..Ending::of_agent(TaskState::Completed, Some(message))
            });
        }
        let resting = self.resting.take().filter(|_| progress.feed.is_pending());
        let alone = resting.is_some();
        let state = resting.unwrap_or_else(|| progress.state());
        if state == TaskState::InputRequired {
            self.rest(line, progress).await;
        }
        progress.advance(state, Some(message), None).await?;
        if alone {
            // As the caller may hear it.
            let message = progress.feed.read(|task| task.status.message.clone());
            progress.open(message.map_or(Opening::Task, |message| Opening::Reply(message.into())));
            progress.feed.publish(Item::Paused, |_| ());
        }
        Ok(())
    }

    fn message(&mut self, message: Message, progress: &Progress) -> Result<Message, Ending> {
        self.spend(&message)?;
        let metadata = theirs_only(message.metadata);
        // Its references are the agent's own ids, which mean nothing here.
        Ok(progress.claim(Message {
            role: Role::Agent,
            metadata,
            reference_task_ids: None,
            ..message
        }))
    }

    fn artifact(&mut self, artifact: &Artifact, progress: &Progress) -> Step {
        let shown = progress.feed.read(|task| task.artifacts.as_ref().map_or(0, Vec::len));
        if shown + progress.held.len() >= MOST_ARTIFACTS
            && progress.with_artifact(&artifact.artifact_id, |known| known.is_none())
        {
            return Err(Outcome::LimitExceeded(Limit::OutputFiles(MOST_ARTIFACTS)).into());
        }
        self.spend(artifact)
    }

    /// Counts output against the limit. Structure costs memory even when it says next to nothing.
    fn spend(&mut self, output: &impl serde::Serialize) -> Step {
        const LEAST: usize = 128;
        let Weight { bytes, memory } = Weight::of(output);
        self.spent = self.spent.saturating_add(bytes.max(memory / 8).max(LEAST) as u64);
        if self.spent > self.limit {
            return Err(Outcome::LimitExceeded(Limit::Output(self.limit)).into());
        }
        Ok(())
    }
}

/// What a snapshot's artifact adds to the parts that are held, so that one which grows between
/// polls is passed on, and counted, only once.
fn news(held: Option<&[Part]>, artifact: Artifact) -> Option<(Artifact, Join)> {
    let Some(held) = held else { return Some((artifact, Join::Replace)) };
    if let Some(more) = artifact.parts.strip_prefix(held).map(Vec::from) {
        return (!more.is_empty()).then_some((Artifact { parts: more, ..artifact }, Join::Append));
    }
    let longer = || {
        let ((old, before), (new, still)) = (held.split_last()?, artifact.parts.split_last()?);
        let more = new.as_text()?.strip_prefix(old.as_text()?)?;
        (before == still && old.metadata == new.metadata).then(|| Part::text(more))
    };
    Some(match longer() {
        Some(more) => (Artifact { parts: vec![more], ..artifact }, Join::Continue),
        None => (artifact, Join::Replace),
    })
}

/// Learns the agent's names for the task from its first event, and holds it to them.
fn identify(progress: &mut Progress, task: &str, context: &str) -> Step {
    match &progress.counterpart.task {
        Some(known) if known != task => return Err(invalid("it is about another task").into()),
        Some(_) => {}
        None if task.is_empty() || task.len().max(context.len()) > LONGEST_ID => {
            return Err(invalid(format!("an id has 1 to {LONGEST_ID} bytes")).into());
        }
        None => {
            let context = Some(context.to_owned()).filter(|id| !id.is_empty());
            progress.counterpart = Counterpart { task: Some(task.into()), context };
        }
    }
    progress.open(Opening::Task);
    Ok(())
}

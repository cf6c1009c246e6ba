//! Runs a recorded task again, as the operator, and compares what it does with what it did.

use std::sync::Arc;

use a2a::{Message, Role, SendMessageRequest, SendMessageResponse, Task};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use super::{Sent, Tasks, task_of_reply};
use crate::admission::Admitted;
use crate::agents::{Notice, Observer};
use crate::governance::{Difference, Ended, Player};
use crate::refusal::{Refusal, Result};
use crate::store::Detail;
use crate::text::LAST_WORDS;

/// In the store, the partner of every replay. Each holds a copy of somebody's messages.
pub(crate) const REPLAYS: &str = "replays";

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Replayed {
    /// The replay's own id.
    pub(crate) task: String,
    /// How many the recording has.
    pub(crate) actions: usize,
    pub(crate) difference: Option<Difference>,
    /// The end of what the agent wrote there.
    pub(crate) stderr: String,
}

impl Tasks {
    pub(crate) async fn replay(
        self: &Arc<Self>,
        admitted: Admitted,
        player: Arc<Player>,
    ) -> Result<Replayed> {
        let recorded =
            self.store.any_task(&player.task, Detail { artifacts: false, ..Detail::ALL }).await?;
        let messages =
            recorded.task.history.into_iter().flatten().filter(|it| it.role == Role::User);
        let (admitted, (author, mut notices)) =
            (admitted.replaying(player.clone()), mpsc::channel(16));
        let mut stderr = String::new();
        let mut hear = |notice| {
            if let Notice::Stderr(text) = notice {
                stderr.push_str(&text);
                stderr.drain(..stderr.floor_char_boundary(stderr.len().saturating_sub(LAST_WORDS)));
            }
        };
        let mut conversing = Box::pin(self.converse_again(&admitted, messages.collect(), author));
        let task = loop {
            tokio::select! {
                biased;
                Some(notice) = notices.recv() => hear(notice),
                task = &mut conversing => break task?,
            }
        };
        let message = task.status.message.map(|message| message.parts).unwrap_or_default();
        let ended = Ended {
            state: task.status.state,
            message,
            artifacts: task.artifacts.unwrap_or_default(),
        };
        Ok(Replayed {
            task: task.id,
            actions: player.actions,
            difference: player.compare(&ended),
            stderr,
        })
    }

    /// Sends each of a caller's messages in turn, for as long as the task asks for another.
    async fn converse_again(
        self: &Arc<Self>,
        admitted: &Admitted,
        messages: Vec<Message>,
        author: mpsc::Sender<Notice>,
    ) -> Result<Task> {
        let mut id = None;
        for message in messages {
            let received = serde_json::to_vec(&message).map_err(Refusal::internal)?;
            let message = Message { task_id: id.take(), ..message };
            let request =
                SendMessageRequest { message, configuration: None, metadata: None, tenant: None };
            let observer = Observer::Author(author.clone());
            let sent = Sent {
                request,
                received: &received,
                extensions: Vec::new(),
                webhook: None,
                observer,
            };
            id = match self.send(admitted, sent).await? {
                SendMessageResponse::Task(task) => Some(task.id),
                SendMessageResponse::Message(reply) => {
                    reply.task_id.as_deref().or_else(|| task_of_reply(&reply)).map(String::from)
                }
            };
            let task = self.find(admitted, id.as_deref().unwrap_or_default(), Detail::ALL).await?;
            if task.status.state.is_terminal() {
                return Ok(task);
            }
        }
        self.cancel(admitted, &id.unwrap_or_default()).await
    }
}

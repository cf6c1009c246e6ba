//! How a task ended, and the hub's own words about it.

use std::borrow::Cow;

use a2a::{Message, Part, Role, TaskState};
use lazaret_runtime::{Limit, Outcome};

use super::{Metadata, PROVENANCE_EXTENSION};
use crate::refusal::Refusal;

#[derive(Debug, Clone)]
pub(super) struct Ending {
    pub(super) state: TaskState,
    /// A stable name for the cause.
    pub(super) code: Cow<'static, str>,
    pub(super) message: Option<Box<Message>>,
    /// For the last status update.
    pub(super) metadata: Metadata,
    pub(super) form: Form,
}

/// What the sender of the task's first message is given.
#[derive(Debug, Clone)]
pub(super) enum Form {
    Task,
    /// The ending's message, alone.
    Reply,
    /// This error. The task is forgotten, apart from its log entries.
    Refusal(Box<Refusal>),
}

/// A message that the hub itself writes, which an agent cannot imitate.
pub(super) fn words(code: &str, text: impl ToString) -> Message {
    let metadata = [(PROVENANCE_EXTENSION.into(), serde_json::json!({ "code": code }))];
    let message = Message::new(Role::Agent, vec![Part::text(text.to_string())]);
    Message { metadata: Some(metadata.into()), ..message }
}

impl Ending {
    /// The agent's own ending.
    pub(super) fn of_agent(state: TaskState, message: Option<Message>) -> Self {
        let code = if state == TaskState::Completed { "completed" } else { "ended_by_agent" };
        let message = message.map(Box::new);
        Self { state, code: code.into(), message, metadata: None, form: Form::Task }
    }

    /// Whether the agent knows that the task is over.
    pub(super) fn is_agents_own(&self) -> bool {
        ["completed", "ended_by_agent", crate::peer::REFUSED].contains(&&*self.code)
    }

    pub(super) fn failed(code: impl Into<Cow<'static, str>>, text: impl ToString) -> Self {
        let code = code.into();
        let message = Some(Box::new(words(&code, text)));
        Self { state: TaskState::Failed, code, message, metadata: None, form: Form::Task }
    }

    pub(super) fn canceled(code: impl Into<Cow<'static, str>>, text: impl ToString) -> Self {
        Self { state: TaskState::Canceled, ..Self::failed(code, text) }
    }

    pub(super) fn interrupted() -> Self {
        Self::failed(
            "interrupted",
            "the hub stopped before the task ended; send it again, with a new messageId",
        )
    }

    pub(super) fn killed() -> Self {
        Self::failed("killed", "the hub's operator ended the task's sandbox")
    }

    pub(super) fn denied_too_often() -> Self {
        let most = crate::governance::MOST_DENIALS;
        Self::failed(
            "denial_limit",
            format!("the agent made more than {most} requests that its rules deny"),
        )
    }
}

impl From<Refusal> for Ending {
    fn from(refusal: Refusal) -> Self {
        Self::failed(refusal.code, refusal.message)
    }
}

/// A sandbox's end, as the failure of a task that was still running in it.
impl From<Outcome> for Ending {
    fn from(outcome: Outcome) -> Self {
        let code = match outcome {
            Outcome::Exited(_) | Outcome::Signalled(_) => "agent_failed",
            Outcome::LimitExceeded(Limit::Time(_)) => "time_limit",
            Outcome::LimitExceeded(Limit::Memory(_)) => "memory_limit",
            Outcome::LimitExceeded(Limit::Processes(_)) => "process_limit",
            Outcome::LimitExceeded(Limit::Forks(_)) => "fork_storm",
            Outcome::Forbidden(_) => "forbidden_call",
            Outcome::LimitExceeded(Limit::Disk(_)) => "disk_limit",
            Outcome::LimitExceeded(_) => "output_limit",
            Outcome::Killed => return Self::killed(),
            _ => "sandbox_failed",
        };
        Self::failed(code, outcome)
    }
}

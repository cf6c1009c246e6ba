//! A task as an ACP run.

use a2a::{Part, Task, TaskState};
use serde_json::{Value, json};

use super::parts::MessagePart;
use crate::tasks::{ending_code, place_in_log};

pub(super) fn status(state: &TaskState) -> &'static str {
    match state {
        TaskState::Unspecified | TaskState::Submitted => "created",
        TaskState::Working => "in-progress",
        TaskState::InputRequired | TaskState::AuthRequired => "awaiting",
        TaskState::Completed => "completed",
        TaskState::Canceled => "cancelled",
        TaskState::Failed | TaskState::Rejected => "failed",
    }
}

/// The parts of the task's artifacts, and then those of the message with which it completed.
pub(super) fn output(task: &Task) -> impl Iterator<Item = &Part> {
    let last = task.status.message.as_ref().filter(|_| task.status.state == TaskState::Completed);
    let artifacts = task.artifacts.iter().flatten().flat_map(|artifact| &artifact.parts);
    artifacts.chain(last.into_iter().flat_map(|message| &message.parts))
}

pub(super) fn message<'a>(agent: &str, parts: impl IntoIterator<Item = &'a Part>) -> Value {
    // An agent's name may hold a dot, and ACP's pattern for a role may not.
    let role = if agent.contains('.') { "agent".into() } else { format!("agent/{agent}") };
    let parts: Vec<_> = parts.into_iter().map(MessagePart::of).collect();
    json!({ "role": role, "parts": parts, "created_at": null, "completed_at": null })
}

pub(super) fn run(agent: &str, task: &Task) -> Value {
    let (status, provenance) = (status(&task.status.state), place_in_log(task));
    let said = || task.status.message.iter().flat_map(|message| &message.parts);
    let question = (status == "awaiting")
        .then(|| json!({ "type": "message", "message": message(agent, said()) }));
    let error = (status == "failed").then(|| {
        let words: Vec<_> = said().filter_map(Part::as_text).collect();
        let words =
            if words.is_empty() { "the agent gave no reason".into() } else { words.join("\n") };
        let code = ending_code(task).unwrap_or("ended_by_agent");
        json!({ "code": "server_error", "message": words, "data": { "code": code } })
    });
    let messages = output(task).next().map(|_| message(agent, output(task)));
    let accepted = provenance.and_then(|provenance| provenance.get("accepted"));
    json!({
        "run_id": task.id,
        "agent_name": agent,
        // A context that was opened over another protocol may have any id.
        "session_id": uuid::Uuid::try_parse(&task.context_id).is_ok().then_some(&task.context_id),
        "status": status,
        "await_request": question,
        "output": messages.as_slice(),
        "error": error,
        "created_at": accepted.cloned().unwrap_or_else(|| json!(task.status.timestamp)),
        "finished_at": task.status.timestamp.filter(|_| task.status.state.is_terminal()),
        "provenance": provenance,
    })
}

//! A task's events as a run's.

use a2a::{Part, StreamResponse, Task, TaskState};
use serde_json::{Value, json};

use super::parts::MessagePart;
use super::run::{self, message, run};
use crate::tasks::is_settled;

/// What one reader has been told of one run.
pub(super) struct Narration {
    agent: String,
    /// The run as it began, which stands for it until it ends or waits.
    head: Task,
    /// How many parts the reader had before it resumed the run.
    known: usize,
    started: bool,
    in_message: bool,
}

impl Narration {
    pub(super) fn new(agent: &str, task: &Task, known: usize) -> Self {
        let Task { id, context_id, status, metadata, .. } = task;
        let head = Task {
            id: id.clone(),
            context_id: context_id.clone(),
            status: a2a::TaskStatus { message: None, ..status.clone() },
            artifacts: None,
            history: None,
            metadata: metadata.clone(),
        };
        Self { agent: agent.into(), head, known, started: false, in_message: false }
    }

    pub(super) fn created(&mut self) -> Value {
        self.in_state(TaskState::Submitted)
    }

    /// The events that lead up to a task as it stands. The last one says so if it has settled.
    pub(super) fn catch_up(&mut self, task: &Task) -> Vec<Value> {
        let mut events = self.start(&task.status.state);
        let artifacts = task.artifacts.iter().flatten().flat_map(|artifact| &artifact.parts);
        events.extend(self.parts(artifacts.skip(self.known)));
        if is_settled(&task.status.state) {
            events.extend(self.close(task));
        }
        events
    }

    /// The events for one of the task's own, short of its end.
    pub(super) fn follow(&mut self, event: &StreamResponse) -> Vec<Value> {
        match event {
            StreamResponse::ArtifactUpdate(update) => self.parts(&update.artifact.parts),
            StreamResponse::StatusUpdate(update) => {
                let mut events = self.start(&update.status.state);
                events.extend(update.status.message.iter().map(|said| {
                    let status = message(&self.agent, &said.parts);
                    json!({ "type": "generic", "generic": { "status": status } })
                }));
                events
            }
            StreamResponse::Task(_) | StreamResponse::Message(_) => Vec::new(),
        }
    }

    /// The last events, for a task that has ended or waits for its caller.
    pub(super) fn close(&mut self, task: &Task) -> Vec<Value> {
        let last = task.status.message.iter().filter(|_| task.status.state == TaskState::Completed);
        let mut events = self.parts(last.flat_map(|said| &said.parts));
        if self.in_message {
            let whole = message(&self.agent, run::output(task).skip(self.known));
            events.push(json!({ "type": "message.completed", "message": whole }));
        }
        events.push(self.about(task));
        events
    }

    fn start(&mut self, state: &TaskState) -> Vec<Value> {
        if *state == TaskState::Submitted || std::mem::replace(&mut self.started, true) {
            return Vec::new();
        }
        vec![self.in_state(TaskState::Working)]
    }

    fn parts<'a>(&mut self, parts: impl IntoIterator<Item = &'a Part>) -> Vec<Value> {
        let mut events = Vec::new();
        for part in parts.into_iter().filter(|part| part.as_text() != Some("")) {
            if !std::mem::replace(&mut self.in_message, true) {
                let empty = message(&self.agent, []);
                events.push(json!({ "type": "message.created", "message": empty }));
            }
            events.push(json!({ "type": "message.part", "part": MessagePart::of(part) }));
        }
        events
    }

    fn in_state(&mut self, state: TaskState) -> Value {
        self.head.status.state = state;
        self.about(&self.head)
    }

    fn about(&self, task: &Task) -> Value {
        let kind = format!("run.{}", run::status(&task.status.state));
        json!({ "type": kind, "run": run(&self.agent, task) })
    }
}

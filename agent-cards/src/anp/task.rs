//! A message and a task in the flat form of the hub's ANP methods, to and from A2A's.

use a2a::{Artifact, Message, Part, PartContent, Role, Task, TaskState, TaskStatus};
use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_PAD_INDIFFERENT};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Malformed;

/// The parameters that start or continue a task.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
#[allow(missing_docs, reason = "the OpenRPC document describes each")]
pub struct Submission {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub text: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub data: Option<Value>,
    pub files: Vec<File>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub task_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub context_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message_id: Option<String>,
}

/// A file, by its content or its URL.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct File {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    media_type: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    base64: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    url: Option<String>,
}

/// A task's state.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs, reason = "they are A2A's")]
pub enum State {
    Submitted,
    Working,
    InputRequired,
    AuthRequired,
    Completed,
    Failed,
    Canceled,
    Rejected,
}

const STATES: [(State, TaskState); 8] = [
    (State::Submitted, TaskState::Submitted),
    (State::Working, TaskState::Working),
    (State::InputRequired, TaskState::InputRequired),
    (State::AuthRequired, TaskState::AuthRequired),
    (State::Completed, TaskState::Completed),
    (State::Failed, TaskState::Failed),
    (State::Canceled, TaskState::Canceled),
    (State::Rejected, TaskState::Rejected),
];

/// A task as it stands.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the OpenRPC document describes each")]
pub struct Report {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub task_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub context_id: Option<String>,
    pub state: State,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub updated: Option<String>,
    pub text: String,
    pub data: Vec<Value>,
    pub files: Vec<File>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub code: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub provenance: Option<Value>,
}

/// Parts, sorted by their kind.
#[derive(Default)]
struct Sorted {
    texts: Vec<String>,
    data: Vec<Value>,
    files: Vec<File>,
}

impl Sorted {
    fn of(parts: Vec<Part>) -> Self {
        let mut sorted = Self::default();
        for Part { content, filename, media_type, .. } in parts {
            let file = File { name: filename, media_type, ..File::default() };
            match content {
                PartContent::Text(text) => sorted.texts.push(text),
                PartContent::Data(value) => sorted.data.push(value),
                PartContent::Url(url) => sorted.files.push(File { url: Some(url), ..file }),
                PartContent::Raw(bytes) => {
                    sorted.files.push(File { base64: Some(STANDARD.encode(bytes)), ..file });
                }
            }
        }
        sorted
    }
}

impl File {
    fn into_part(self) -> Result<Part, Malformed> {
        let part = match (self.base64, self.url) {
            (Some(encoded), None) => Part::raw(
                (STANDARD_PAD_INDIFFERENT.decode(encoded))
                    .map_err(|error| Malformed(format!("a file's `base64` is not: {error}")))?,
            ),
            (None, Some(url)) => Part::url(url),
            _ => return Err(Malformed("a file has either `base64` or `url`".into())),
        };
        Ok(Part { filename: self.name, media_type: self.media_type, ..part })
    }
}

impl Submission {
    /// The parameters that say what `message` does.
    pub fn of(message: Message) -> Result<Self, Malformed> {
        let Sorted { texts, mut data, files } = Sorted::of(message.parts);
        if data.len() > 1 {
            return Err(Malformed("a message can have only one data part over ANP".into()));
        }
        Ok(Self {
            text: (!texts.is_empty()).then(|| texts.join("\n")),
            data: data.pop(),
            files,
            task_id: message.task_id,
            context_id: message.context_id,
            message_id: Some(message.message_id),
        })
    }

    /// The message that the parameters stand for.
    pub fn into_message(self) -> Result<Message, Malformed> {
        let Self { text, data, files, task_id, context_id, message_id } = self;
        let mut parts: Vec<_> =
            text.map(Part::text).into_iter().chain(data.map(Part::data)).collect();
        for file in files {
            parts.push(file.into_part()?);
        }
        if parts.is_empty() {
            return Err(Malformed("give `text`, `data` or `files`".into()));
        }
        let message_id = message_id.unwrap_or_else(a2a::new_message_id);
        Ok(Message { message_id, task_id, context_id, ..Message::new(Role::User, parts) })
    }
}

impl Report {
    /// An agent's answer that is a message alone.
    pub fn of_reply(reply: Message) -> Self {
        Self { context_id: reply.context_id, ..Self::of_output(vec![reply.parts]) }
    }

    /// A task. If it completed with nothing but a status message, that is its output.
    pub fn of_task(task: Task) -> Self {
        let TaskStatus { state, mut message, timestamp } = task.status;
        let mut output: Vec<_> = task.artifacts.into_iter().flatten().map(|a| a.parts).collect();
        if state == TaskState::Completed && output.is_empty() {
            output.extend(message.take().map(|message| message.parts));
        }
        let known = STATES.into_iter().find(|(_, theirs)| *theirs == state);
        Self {
            task_id: Some(task.id),
            context_id: Some(task.context_id),
            state: known.map_or(State::Working, |(ours, _)| ours),
            updated: timestamp.map(|time| format!("{time:?}")),
            message: message.map(|message| Sorted::of(message.parts).texts.join("\n")),
            ..Self::of_output(output)
        }
    }

    /// An artifact's texts are its chunks, so only those of different artifacts are set apart.
    fn of_output(artifacts: Vec<Vec<Part>>) -> Self {
        let mut all = Sorted::default();
        for Sorted { texts, data, files } in artifacts.into_iter().map(Sorted::of) {
            all.texts.extend((!texts.is_empty()).then(|| texts.concat()));
            all.data.extend(data);
            all.files.extend(files);
        }
        Self {
            task_id: None,
            context_id: None,
            state: State::Completed,
            updated: None,
            text: all.texts.join("\n"),
            data: all.data,
            files: all.files,
            message: None,
            code: None,
            provenance: None,
        }
    }

    /// The task that the report stands for. The same report always gives the same task.
    pub fn into_task(self) -> Result<Task, Malformed> {
        let text = Some(self.text).filter(|text| !text.is_empty());
        let mut named: Vec<_> =
            text.map(|text| ("text".into(), Part::text(text))).into_iter().collect();
        named.extend(
            (1..).zip(self.data).map(|(n, value)| (format!("data-{n}"), Part::data(value))),
        );
        for (number, file) in (1..).zip(self.files) {
            named.push((format!("file-{number}"), file.into_part()?));
        }
        let artifact = |(artifact_id, part): (String, Part)| Artifact {
            artifact_id,
            name: part.filename.clone(),
            description: None,
            parts: vec![part],
            metadata: None,
            extensions: None,
        };
        let message = self.message.map(|text| Message {
            message_id: format!("status-{}", self.updated.as_deref().unwrap_or_default()),
            ..Message::new(Role::Agent, vec![Part::text(text)])
        });
        let known = STATES.into_iter().find(|(ours, _)| *ours == self.state);
        Ok(Task {
            id: self.task_id.unwrap_or_else(|| "reply".into()),
            context_id: self.context_id.unwrap_or_default(),
            status: TaskStatus {
                state: known.map_or(TaskState::Working, |(_, theirs)| theirs),
                message,
                timestamp: self.updated.and_then(|time| time.parse().ok()),
            },
            artifacts: Some(named.into_iter().map(artifact).collect()),
            history: None,
            metadata: None,
        })
    }
}

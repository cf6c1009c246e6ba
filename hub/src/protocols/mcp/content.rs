//! A task as a tool's result.

use a2a::{Part, PartContent, Task, TaskState};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use rmcp::model::{CallToolResult, ContentBlock, JsonObject, Resource, ResourceContents};
use serde_json::{Value, json};

use crate::refusal::Refusal;
use crate::tasks::{ending_code, state_word};

const TASK: &str = "lazaret/task";
/// A command has no data parts, and leaves its structured result in this file.
const RESULT_FILE: &str = "result.json";
const IN_PATH: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_').remove(b'/');

pub(super) fn state(state: &TaskState) -> &'static str {
    match state {
        TaskState::Unspecified => "submitted",
        known => state_word(known),
    }
}

/// The `_meta` of a task's result or progress, with what the hub says of the task. Its keys cannot
/// be URNs, as they are in A2A.
pub(super) fn about(task: &Task) -> JsonObject {
    let own = json!({
        "task_id": task.id,
        "context_id": task.context_id,
        "state": state(&task.status.state),
        "code": ending_code(task),
    });
    let hubs = task.metadata.iter().flatten().filter_map(|(key, value)| {
        let name = key.strip_prefix("urn:lazaret:")?.strip_suffix(":v1")?;
        Some((format!("lazaret/{name}"), value.clone()))
    });
    hubs.chain([(TASK.into(), own)]).collect()
}

pub(super) fn refused(refusal: &Refusal, task: Option<String>) -> CallToolResult {
    let again =
        task.iter().map(|id| format!("To wait for the task, call with task_id \"{id}\" alone."));
    let content = [refusal.message.clone()].into_iter().chain(again).map(ContentBlock::text);
    let meta =
        JsonObject::from_iter([(TASK.into(), json!({ "task_id": task, "code": refusal.code }))]);
    CallToolResult::error(content.collect()).with_meta(Some(meta.into()))
}

/// `has_links` is whether the client's revision has links to resources.
pub(super) fn result(task: Task, has_links: bool) -> CallToolResult {
    let (meta, Task { id, status, artifacts, .. }) = (about(&task), task);
    let mut output = Output { task: &id, has_links, blocks: Vec::new(), data: Vec::new() };
    let made = artifacts.into_iter().flatten().map(|artifact| artifact.parts);
    let said = status.message.map(|message| message.parts);
    let failed = status.state.is_terminal() && status.state != TaskState::Completed;
    if failed {
        // Clients show an error's first block as its cause.
        let ended = || vec![Part::text(format!("The task ended as {}.", state(&status.state)))];
        output.add(said.filter(|parts| !parts.is_empty()).unwrap_or_else(ended));
        made.for_each(|parts| output.add(parts));
    } else {
        made.chain(said).for_each(|parts| output.add(parts));
    }
    let Output { mut blocks, mut data, .. } = output;
    // A model is not shown `_meta`.
    if !status.state.is_terminal() {
        blocks.push(ContentBlock::text(format!(
            "The agent is waiting ({}). To answer, call this tool again with task_id \"{id}\".",
            state(&status.state)
        )));
    }
    let mut result =
        if failed { CallToolResult::error(blocks) } else { CallToolResult::success(blocks) };
    result.structured_content = match data.as_mut_slice() {
        [] => None,
        [only @ Value::Object(_)] => Some(only.take()),
        _ => Some(json!({ "data": data })),
    };
    result.with_meta(Some(meta.into()))
}

struct Output<'a> {
    task: &'a str,
    has_links: bool,
    blocks: Vec<ContentBlock>,
    data: Vec<Value>,
}

impl Output<'_> {
    /// The parts of one artifact or message. Text that was streamed in pieces is one block.
    fn add(&mut self, parts: Vec<Part>) {
        let mut in_text = false;
        for Part { content, filename, media_type, .. } in parts {
            let follows_text =
                std::mem::replace(&mut in_text, matches!(content, PartContent::Text(_)));
            let block = match (content, self.blocks.last_mut()) {
                (PartContent::Text(more), Some(ContentBlock::Text(last))) if follows_text => {
                    last.text.push_str(&more);
                    continue;
                }
                (PartContent::Text(text), _) => ContentBlock::text(text),
                (PartContent::Data(value), _) => {
                    let block = ContentBlock::text(value.to_string());
                    self.data.push(value);
                    block
                }
                (PartContent::Raw(bytes), _) => self.file(filename, media_type, bytes),
                (PartContent::Url(url), _) => self.link(filename, media_type, url),
            };
            self.blocks.push(block);
        }
    }

    fn file(&mut self, name: Option<String>, kind: Option<String>, bytes: Vec<u8>) -> ContentBlock {
        let kind = kind.unwrap_or_else(|| "application/octet-stream".into());
        let is = |start| kind.to_ascii_lowercase().starts_with(start);
        // Models take pictures, and a drawing in SVG is text to them.
        if is("image/") && !is("image/svg") {
            return ContentBlock::image(STANDARD.encode(bytes), kind);
        }
        if is("audio/") {
            return ContentBlock::audio(STANDARD.encode(bytes), kind);
        }
        if name.as_deref() == Some(RESULT_FILE) {
            let text = crate::text::decode(bytes.clone()).unwrap_or_default();
            self.data.extend(lazaret_identity::json::parse::<Value>(text.as_bytes()).ok());
        }
        let name = name.unwrap_or_else(|| format!("part-{}", self.blocks.len() + 1));
        let uri = format!("lazaret://tasks/{}/{}", self.task, utf8_percent_encode(&name, IN_PATH));
        let (mime_type, meta) = (Some(kind), None);
        ContentBlock::resource(match str::from_utf8(&bytes) {
            Ok(text) if !text.contains('\0') => {
                ResourceContents::TextResourceContents { uri, mime_type, text: text.into(), meta }
            }
            _ => {
                let blob = STANDARD.encode(bytes);
                ResourceContents::BlobResourceContents { uri, mime_type, blob, meta }
            }
        })
    }

    fn link(&self, name: Option<String>, kind: Option<String>, url: String) -> ContentBlock {
        // A client would refuse the whole result for one link that it cannot parse.
        if !self.has_links || url::Url::parse(&url).is_err() {
            return ContentBlock::text(url);
        }
        let mut resource = Resource::new(url.clone(), name.unwrap_or(url));
        resource.mime_type = kind;
        ContentBlock::resource_link(resource)
    }
}

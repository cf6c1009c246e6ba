//! What the hub says in the metadata of tasks and messages, and reading that back.

use std::collections::HashMap;

use a2a::{Message, Task};
use serde_json::Value;

/// The metadata key under which a task names its place in the log.
pub(crate) const PROVENANCE_EXTENSION: &str = "urn:lazaret:provenance:v1";
/// Where a task's metadata has what its confidential VM proved.
pub(crate) const GUEST_KEY: &str = "urn:lazaret:guest:v1";

pub(crate) type Metadata = Option<HashMap<String, Value>>;

pub(crate) fn place_in_log(task: &Task) -> Option<&Value> {
    task.metadata.as_ref()?.get(PROVENANCE_EXTENSION)
}

/// The id of the task that a hub has answered with only this message.
pub(crate) fn task_of_reply(reply: &Message) -> Option<&str> {
    noted(reply, "task")
}

/// The stable code with which the hub ended a task.
pub(crate) fn ending_code(task: &Task) -> Option<&str> {
    noted(task.status.message.as_ref()?, "code")
}

fn noted<'a>(message: &'a Message, name: &str) -> Option<&'a str> {
    message.metadata.as_ref()?.get(PROVENANCE_EXTENSION)?.get(name)?.as_str()
}

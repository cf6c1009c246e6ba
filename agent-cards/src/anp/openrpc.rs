//! The OpenRPC document of the methods that the hub gives every agent.

use a2a::AgentCard;
use serde_json::{Value, json};

/// Starts or continues a task, and waits for it.
pub const SEND: &str = "send";
/// Starts or continues a task.
pub const SUBMIT: &str = "submit";
/// Gets a task.
pub const POLL: &str = "poll";
/// Cancels a task.
pub const CANCEL: &str = "cancel";
/// ANP's own query for what an endpoint supports.
pub const CAPABILITIES: &str = "anp.get_capabilities";

/// How many seconds [`SEND`] waits unless told. The official SDK gives up after ten.
pub const USUAL_WAIT: u32 = 8;
/// The most seconds that a call can be told to wait.
pub const LONGEST_WAIT: u32 = 300;

/// The member of `info` by which one hub knows these methods on another.
pub(super) const TASKS_MARK: (&str, &str) = ("x-lazaret-tasks", "1");

/// The interface of the agent that has this card, and takes calls at `endpoint`.
pub fn openrpc(card: &AgentCard, endpoint: &str) -> Value {
    let parameter = |name, about: &str, schema: Value| json!({ "name": name, "description": about, "schema": schema });
    let text = |name, about| parameter(name, about, json!({ "type": "string" }));
    let message = [
        text("text", "What the agent is asked."),
        parameter("data", "Any JSON value for the agent.", json!({})),
        parameter("files", "Files for the agent.", files()),
        text("task_id", "A task that is waiting for input, to continue it."),
        text("context_id", "Groups tasks into one conversation."),
        text("message_id", "Makes a retry safe: the same id and content give the same task."),
    ];
    let wait = |usual: u32| {
        let seconds =
            json!({ "type": "integer", "minimum": 0, "maximum": LONGEST_WAIT, "default": usual });
        parameter("wait", "Seconds to wait for the task to end or to need input.", seconds)
    };
    let task = json!({ "name": "task_id", "required": true, "schema": { "type": "string" } });
    let method = |name, about: &str, params: &[Value]| {
        let result = json!({ "name": "task", "schema": { "$ref": "#/components/schemas/Task" } });
        json!({
            "name": name,
            "description": about,
            "paramStructure": "by-name",
            "params": params,
            "result": result,
        })
    };
    let send = format!(
        "{} Returns the task. If it is still `submitted` or `working`, call `{POLL}`.",
        card.description
    );
    let methods = [
        method(SEND, &send, &[&message[..], &[wait(USUAL_WAIT)]].concat()),
        method(SUBMIT, "Starts a task, and returns without waiting for its end.", &message),
        method(POLL, "Returns a task as it now stands.", &[task.clone(), wait(0)]),
        method(CANCEL, "Cancels a task.", &[task]),
        json!({
            "name": CAPABILITIES,
            "description": "Lists the profiles, content types and limits of this endpoint.",
            "params": [],
            "result": { "name": "capabilities", "schema": { "type": "object" } },
        }),
    ];
    json!({
        "openrpc": "1.3.2",
        "info": {
            "title": card.name,
            "description": card.description,
            "version": card.version,
            "x-anp-protocol-type": "ANP",
            "x-anp-protocol-version": "1.0.0",
            TASKS_MARK.0: TASKS_MARK.1,
        },
        "servers": [{ "name": card.name, "url": endpoint }],
        "methods": methods,
        "components": { "schemas": schemas() },
    })
}

fn text(about: &str) -> Value {
    json!({ "type": "string", "description": about })
}

/// Written out in place, because the official SDK cannot follow a reference in a parameter.
fn files() -> Value {
    let properties = json!({
        "name": text("The file's name."),
        "media_type": text("Its media type."),
        "base64": text("Its content. A file has either this or `url`."),
        "url": text("Where it is. The hub passes this on, and does not fetch it."),
    });
    json!({ "type": "array", "items": { "type": "object", "properties": properties } })
}

fn schemas() -> Value {
    let states = [
        "submitted",
        "working",
        "input_required",
        "auth_required",
        "completed",
        "failed",
        "canceled",
        "rejected",
    ];
    json!({
        "Task": {
            "type": "object",
            "required": ["state", "text", "data", "files"],
            "properties": {
                "task_id": text("Absent if the agent answered without a task."),
                "context_id": text("The conversation that it belongs to."),
                "state": { "type": "string", "enum": states },
                "updated": text("When the state last changed."),
                "text": text("The text that the agent has produced so far."),
                "data": { "type": "array", "items": {} },
                "files": files(),
                "message": text("The agent's question, or why the task ended."),
                "code": text("A stable name for the cause, if the hub ended the task."),
                "provenance": { "type": "object", "description": "Its place in the hub's log." },
            },
        },
    })
}

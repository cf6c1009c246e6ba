//! An ANP agent in the place of an A2A one: a message becomes a call of one of its methods, and the
//! result becomes a task.

mod calls;
mod profile;

use a2a::{Artifact, Part, StreamResponse, Task, TaskState, TaskStatus};
use http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use lazaret_agent_cards::anp::{self, Report, Submission};
use serde_json::{Value, json};

pub(super) use profile::read;

use super::{Ask, Dialect, Peer, REFUSED, invalid, unwrap};
use crate::refusal::{Kind, Refusal, Result};

/// Seconds for which the other hub holds a poll, each of which costs it a signature check.
const POLL_WAIT: u32 = 1;

/// What callers may do with the agent.
#[derive(Debug)]
pub(super) enum Offered {
    /// It is on another hub. Its methods take task ids, which must never be a caller's to choose.
    Tasks,
    Methods(Vec<anp::Method>),
}

/// The caller's message cannot be put to the agent.
fn unfit(cause: impl std::fmt::Display) -> Refusal {
    Kind::InvalidParams.refuse(REFUSED, cause)
}

pub(super) async fn ask(peer: &Peer, offered: &Offered, ask: Ask) -> Result<StreamResponse> {
    let (method, params) = match (offered, ask) {
        (Offered::Methods(methods), Ask::Send(send)) => {
            let (method, params) = calls::of(methods, send.message).map_err(unfit)?;
            return call(peer, method, params.into()).await.map(finished);
        }
        (Offered::Tasks, Ask::Send(send)) => {
            (anp::SUBMIT, json!(Submission::of(send.message).map_err(unfit)?))
        }
        (Offered::Tasks, Ask::Get(id)) => (anp::POLL, json!({ "task_id": id, "wait": POLL_WAIT })),
        (Offered::Tasks, Ask::Cancel(id)) => (anp::CANCEL, json!({ "task_id": id })),
        _ => return Err(Kind::Unsupported.refuse("unsupported", "the agent has no such method")),
    };
    let report: Report =
        serde_json::from_value(call(peer, method, params).await?).map_err(invalid)?;
    report.into_task().map(StreamResponse::Task).map_err(invalid)
}

async fn call(peer: &Peer, method: &str, params: Value) -> Result<Value> {
    let json = HeaderValue::from_static("application/json");
    let headers = HeaderMap::from_iter([(header::CONTENT_TYPE, json)]);
    let body = json!({ "jsonrpc": "2.0", "id": "1", "method": method, "params": params });
    let url = peer.endpoint.url.clone();
    let reply = peer.link.exchange(Method::POST, url, headers, body.to_string().into()).await?;
    check_status(reply.status)?;
    unwrap(Dialect::JsonRpc, &reply.whole(peer.largest).await?)
}

fn check_status(status: StatusCode) -> Result<()> {
    match status.as_u16() {
        200 => Ok(()),
        401 | 403 | 409 => Err(Kind::Failed.refuse(
            "hub_not_admitted",
            format!("the agent answered {status}; its operator must admit this hub's did:wba"),
        )),
        429 | 500.. => {
            Err(Kind::Busy.refuse("agent_unreachable", format!("the agent answered {status}")))
        }
        _ => Err(invalid(format!("it has the status {status}"))),
    }
}

/// A call's result, as a task that has completed.
fn finished(result: Value) -> StreamResponse {
    let part = match result {
        Value::String(text) => Part::text(text),
        other => Part::data(other),
    };
    let artifact = Artifact {
        artifact_id: "result".into(),
        name: Some("result".into()),
        description: None,
        parts: vec![part],
        metadata: None,
        extensions: None,
    };
    StreamResponse::Task(Task {
        id: a2a::new_task_id(),
        context_id: String::new(),
        status: TaskStatus { state: TaskState::Completed, message: None, timestamp: None },
        artifacts: Some(vec![artifact]),
        history: None,
        metadata: None,
    })
}

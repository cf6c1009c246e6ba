//! The methods of an agent's OpenRPC interface.

use std::time::Duration;

use a2a::{Message, SendMessageResponse, Task};
use axum::Json;
use axum::extract::{Path, Request, State};
use axum::response::{IntoResponse, Response};
use http::{HeaderMap, HeaderValue, header};
use lazaret_agent_cards::anp::{self, Report, Submission};
use serde::Deserialize;
use serde_json::{Value, json};

use super::refusals::Attempt;
use crate::admission::{Admitted, wire};
use crate::dids::Subject;
use crate::protocols::a2a::{check_content_type, envelope};
use crate::protocols::incoming::{Audience, Incoming};
use crate::protocols::{Front, plain, problem};
use crate::refusal::{Kind, Refusal, Result};
use crate::tasks::{ending_code, place_in_log};
use crate::text;

enum Call {
    Send(Box<Message>, Duration),
    Poll(String, Duration),
    Cancel(String),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct OfTask {
    task_id: String,
}

/// What the response says whether or not the call succeeds.
#[derive(Default)]
struct Frame {
    id: Value,
    headers: HeaderMap,
}

pub(super) async fn call(
    State(front): State<Front>,
    Path(agent): Path<String>,
    request: Request,
) -> Response {
    let (attempt, mut frame) = (Attempt::of(&front.site, request.headers()), Frame::default());
    let mut response = match respond(&front, &agent, request, &mut frame).await {
        Ok(result) => {
            Json(json!({ "jsonrpc": "2.0", "id": frame.id, "result": result })).into_response()
        }
        Err(refusal) => {
            if let (true, Ok(agent)) = (refusal.code.contains("attest"), agent.try_into()) {
                frame.headers.insert(wire::ATTEST_FOR, agent);
            }
            attempt.refused(&refusal, problem::jsonrpc(&frame.id, &refusal))
        }
    };
    response.headers_mut().extend(frame.headers);
    response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}

async fn respond(front: &Front, name: &str, request: Request, frame: &mut Frame) -> Result<Value> {
    let (Front { hub, site }, agent) = (front, front.site.agent(name)?);
    let request = Incoming::read(front, Audience::Agent(agent), request).await?;
    let asked = check_content_type(&request).and(envelope(&request.body, &mut frame.id));
    // ANP lets anyone ask this, and it tells no more than the agent's description does.
    if asked.as_ref().is_ok_and(|(method, _)| method == anp::CAPABILITIES) {
        return capabilities(front, name);
    }
    // Admission comes first, so that a stranger learns nothing from how its call is refused.
    let admitted = request.admit(front, agent).await?;
    let call = asked.and_then(|(method, params)| Call::read(&method, params))?;
    if let Some(token) = hub.admission.token_for(site, &admitted).await? {
        frame.headers.insert("authentication-info", authentication_info(&token)?);
    }
    Ok(json!(perform(front, &admitted, &request, call).await?))
}

async fn perform(
    front: &Front,
    admitted: &Admitted,
    request: &Incoming,
    call: Call,
) -> Result<Report> {
    let (id, wait) = match call {
        Call::Cancel(id) => return front.hub.tasks.cancel(admitted, &id).await.map(report),
        Call::Poll(id, wait) => (id, wait),
        Call::Send(message, wait) => match plain::submit(front, admitted, request, *message).await?
        {
            SendMessageResponse::Task(Task { id, .. })
            | SendMessageResponse::Message(Message { task_id: Some(id), .. }) => (id, wait),
            SendMessageResponse::Message(reply) => return Ok(Report::of_reply(reply)),
        },
    };
    front.hub.tasks.settled(admitted, &id, wait).await.map(report)
}

impl Call {
    fn read(method: &str, params: Value) -> Result<Self> {
        let Value::Object(mut params) = params else {
            return Err(Refusal::invalid_params("give the parameters by name, in an object"));
        };
        let mut wait = |usual: u32| {
            let given = params.remove("wait").filter(|given| !given.is_null());
            let seconds = given.map_or(Some(usual.into()), |given| given.as_u64());
            let seconds = seconds.filter(|seconds| *seconds <= anp::LONGEST_WAIT.into());
            seconds.map(Duration::from_secs).ok_or_else(|| {
                Refusal::invalid_params(format!("`wait` is 0 to {} seconds", anp::LONGEST_WAIT))
            })
        };
        let wait = match method {
            anp::SEND => wait(anp::USUAL_WAIT)?,
            anp::POLL => wait(0)?,
            _ => Duration::ZERO,
        };
        let params = Value::Object(params);
        let task = || OfTask::deserialize(&params).map_err(Refusal::invalid_params);
        Ok(match method {
            anp::SEND | anp::SUBMIT => {
                let given = Submission::deserialize(&params).map_err(Refusal::invalid_params)?;
                Self::Send(given.into_message().map_err(Refusal::invalid_params)?.into(), wait)
            }
            anp::POLL => Self::Poll(task()?.task_id, wait),
            anp::CANCEL => Self::Cancel(task()?.task_id),
            _ => {
                let method = text::quote(method);
                let message = format!("there is no method {method}; openrpc.json lists them");
                return Err(Kind::UnknownMethod.refuse("unknown_method", message));
            }
        })
    }
}

fn report(task: Task) -> Report {
    let code = ending_code(&task).map(String::from);
    Report { code, provenance: place_in_log(&task).cloned(), ..Report::of_task(task) }
}

fn authentication_info(token: &wire::Token) -> Result<HeaderValue> {
    let wire::Token { access_token, token_type, expires_in, .. } = token;
    let info = format!(
        r#"access_token="{access_token}", token_type="{token_type}", expires_in={expires_in}"#
    );
    let mut value = HeaderValue::try_from(info).map_err(Refusal::internal)?;
    value.set_sensitive(true);
    Ok(value)
}

/// It claims neither messaging nor `anp.negotiate`: an agent has the one interface.
fn capabilities(Front { hub, site }: &Front, agent: &str) -> Result<Value> {
    let did = match Subject::agent(&site.config, &hub.keys, agent) {
        Some(subject) => subject.wba()?,
        None => hub.keys.did.clone(),
    };
    Ok(json!({
        "service_did": did,
        "supported_profiles": ["anp.rpc.v1"],
        "supported_security_profiles": ["transport-protected"],
        "supported_content_types": ["application/json"],
        "limits": { "max_request_bytes": site.config.limits.request.0.to_string() },
    }))
}

//! A2A 1.0 and 0.3 over JSON-RPC 2.0, with Server-Sent Events for streams.

use axum::Json;
use axum::extract::{Path, Request, State};
use axum::response::sse::Event;
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use lazaret_agent_cards::Readers;
use serde_json::{Value, json};

use super::{
    Answer, Call, Exchange, Method, Reply, Route, Version, cards, check_content_type, event_stream,
    rest, unsupported_version,
};
use crate::legacy::{self, To};
use crate::protocols::incoming::Incoming;
use crate::protocols::{Front, problem};
use crate::refusal::{Kind, Result};

#[derive(serde::Serialize)]
struct Success<'a, T> {
    jsonrpc: &'static str,
    id: &'a Value,
    result: T,
}

fn success<T>(id: &Value, result: T) -> Success<'_, T> {
    Success { jsonrpc: "2.0", id, result }
}

pub(crate) async fn jsonrpc(
    State(front): State<Front>,
    Path(route): Path<Route>,
    request: Request,
) -> Response {
    let (mut exchange, mut id) = (Exchange::new(front), Value::Null);
    let response = respond(&mut exchange, route, request, &mut id).await;
    exchange.finish(response.unwrap_or_else(|refusal| problem::jsonrpc(&id, &refusal)))
}

/// Sets `id` as soon as it is known, so that an error can carry it.
async fn respond(
    exchange: &mut Exchange,
    route: Route,
    request: Request,
    id: &mut Value,
) -> Result<Response> {
    let request = exchange.read(route.agent.as_deref(), request).await?;
    let envelope = envelope(&request.body, id);
    let tenant = envelope
        .as_ref()
        .ok()
        .and_then(|(_, params)| Some(params.get("tenant")?.as_str()?.to_owned()));
    let call = check_content_type(&request)
        .and(envelope)
        .and_then(|(name, params)| call(exchange, &request, &name, params));

    let (id, version) = (id.clone(), exchange.version);
    let streams = matches!(call, Ok(Call::Send { stream: true, .. } | Call::Subscribe(_)));
    let reply = match exchange.perform(&request, tenant.as_deref(), call).await {
        // A 0.3 client reads nothing but events in answer to these methods.
        Err(refusal) if streams && version == Version::Legacy && problem::is_in_band(&refusal) => {
            Reply::Stream(futures_util::stream::iter([Err(refusal)]).boxed())
        }
        reply => reply?,
    };
    let events = match (reply, version) {
        (Reply::Stream(events), _) => events,
        (Reply::One(answer), Version::Current) => {
            return Ok(Json(success(&id, rest::result(&exchange.front, *answer)?)).into_response());
        }
        (Reply::One(answer), Version::Legacy) => {
            return Ok(Json(success(&id, legacy_result(&exchange.front, *answer)?)).into_response());
        }
    };
    let events = futures_util::stream::unfold(Some((events, id)), move |state| async move {
        let (mut events, id) = state?;
        let (event, last) = match (events.next().await?, version) {
            (Ok(event), Version::Current) => {
                (Event::default().json_data(success(&id, &*event)), false)
            }
            (Ok(event), Version::Legacy) => {
                let event = legacy::event(json!(*event), To::Legacy);
                (
                    Event::default().json_data(success(&id, &event)),
                    event.get("final") == Some(&json!(true)),
                )
            }
            (Err(refusal), _) => {
                (Event::default().json_data(problem::jsonrpc_body(&id, &refusal)), true)
            }
        };
        Some((event, (!last).then_some((events, id))))
    });
    Ok(event_stream(events))
}

pub(crate) fn envelope(body: &[u8], id: &mut Value) -> Result<(String, Value)> {
    let invalid = |message| Err(Kind::InvalidRequest.refuse("invalid_request", message));
    let Value::Object(mut members) = rest::parse(body)? else {
        return invalid("the body must be one JSON-RPC request; batches are not supported");
    };
    match members.remove("id") {
        Some(given @ (Value::String(_) | Value::Number(_) | Value::Null))
            if given.to_string().len() <= 256 =>
        {
            *id = given
        }
        _ => return invalid("the request needs an `id`: a short string or a number"),
    }
    if members.get("jsonrpc").and_then(Value::as_str) != Some("2.0") {
        return invalid("`jsonrpc` must be \"2.0\"");
    }
    let Some(Value::String(method)) = members.remove("method") else {
        return invalid("`method` must be a string");
    };
    Ok((method, members.remove("params").filter(|p| !p.is_null()).unwrap_or_else(|| json!({}))))
}

fn call(
    exchange: &mut Exchange,
    request: &Incoming,
    name: &str,
    mut params: Value,
) -> Result<Call> {
    exchange.version = Version::asked(request)?.unwrap_or(Version::Legacy);
    if exchange.version == Version::Current {
        return Call::from_json(Method::current(name)?, params);
    }
    if Method::current(name).is_ok() {
        return Err(unsupported_version("that method is of A2A 1.0, and the request is of 0.3"));
    }
    let method = Method::legacy(name)?;
    match method {
        Method::Send | Method::Stream => legacy::send(&mut params, To::Current),
        Method::SetWebhook => params = legacy::push_config(params, To::Current),
        Method::GetWebhook | Method::ListWebhooks | Method::DeleteWebhook => {
            params = legacy::push_reference(params)
        }
        _ => {}
    }
    Call::from_json(method, params)
}

fn legacy_result(front: &Front, answer: Answer) -> Result<Value> {
    let webhook = |config| legacy::push_config(json!(config), To::Legacy);
    Ok(match answer {
        Answer::Sent(sent) => legacy::event(json!(sent), To::Legacy),
        Answer::Task(task) => legacy::event(json!({ "task": task }), To::Legacy),
        Answer::Webhook(config) => webhook(config),
        Answer::Webhooks(page) => page.configs.into_iter().map(webhook).collect(),
        Answer::Card(card) => cards::signed_answer(front, &card, Readers::All)?,
        Answer::Tasks(_) | Answer::Done => Value::Null,
    })
}

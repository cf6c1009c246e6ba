//! A2A 1.0 over HTTP+JSON. Under `/agents`, an agent's name is also its `tenant`.

use axum::Json;
use axum::extract::{Path, Request, State};
use axum::response::sse::Event;
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use http::{HeaderValue, header};
use lazaret_agent_cards::Readers;
use serde_json::{Map, Value, json};

use super::methods::METHODS;
use super::{
    A2A_JSON, Answer, Call, Exchange, Method, Reply, Route, Version, cards, check_content_type,
    event_stream,
};
use crate::protocols::incoming::Incoming;
use crate::protocols::{Front, problem};
use crate::refusal::{Kind, Refusal, Result};

pub(crate) async fn rest(
    State(front): State<Front>,
    Path(route): Path<Route>,
    request: Request,
) -> Response {
    // Clients of 1.0.0 know only plain JSON, so A2A's own type goes to those that name it.
    let named = [header::CONTENT_TYPE, header::ACCEPT].map(|name| request.headers().get(name));
    let own_type =
        named.iter().flatten().any(|value| value.as_bytes().starts_with(A2A_JSON.as_bytes()));
    let mut exchange = Exchange::new(front);
    let mut response = respond(&mut exchange, route, request).await.into_response();
    if own_type && !crate::sse::is_stream(response.headers()) {
        response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(A2A_JSON));
    }
    exchange.finish(response)
}

async fn respond(exchange: &mut Exchange, route: Route, request: Request) -> Result<Response> {
    // A client may join its path to a base that ends in a slash.
    let path = request.uri().path().splitn(4, '/').nth(3).unwrap_or_default().trim_matches('/');
    let unknown = || Kind::NotFound.refuse("not_found", "A2A has no such path and method");
    let (method, in_path) = find(request.method(), path).ok_or_else(unknown)?;
    let request = exchange.read(route.agent.as_deref(), request).await?;
    let params = params(&request, in_path);
    let tenant =
        params.as_ref().ok().and_then(|params| Some(params.get("tenant")?.as_str()?.to_owned()));
    let call = Version::require_current(&request)
        .and(params)
        .and_then(|params| Call::from_json(method, params));
    Ok(match exchange.perform(&request, tenant.as_deref(), call).await? {
        Reply::One(answer) => Json(result(&exchange.front, *answer)?).into_response(),
        Reply::Stream(events) => event_stream(events.map(|event| match event {
            Ok(event) => Event::default().json_data(&*event),
            Err(refusal) => {
                Event::default().event("error").json_data(problem::status_body(&refusal))
            }
        })),
    })
}

/// The method at a path, and the parameters that the path holds.
fn find(verb: &http::Method, path: &str) -> Option<(Method, Map<String, Value>)> {
    let decode = |segment| percent_encoding::percent_decode_str(segment).decode_utf8_lossy();
    let segments: Vec<_> = path.split('/').map(decode).collect();
    let matches = |route: &str| {
        let pattern: Vec<_> =
            route.strip_prefix(verb.as_str())?.strip_prefix(' ')?.split('/').collect();
        let mut params = Map::new();
        for (wanted, given) in pattern.iter().zip(&segments) {
            match wanted.strip_prefix('{').and_then(|rest| rest.split_once('}')) {
                Some((name, end)) => {
                    drop(params.insert(name.into(), given.strip_suffix(end)?.into()))
                }
                None if wanted == given => {}
                None => return None,
            }
        }
        (pattern.len() == segments.len()).then_some(params)
    };
    METHODS
        .iter()
        .find_map(|names| Some((names.method, names.rest.iter().find_map(|route| matches(route))?)))
}

fn params(request: &Incoming, in_path: Map<String, Value>) -> Result<Value> {
    let mut params = Map::new();
    if !request.body.is_empty() {
        check_content_type(request)?;
        let Value::Object(body) = parse(&request.body)? else {
            return Err(Refusal::invalid_params("the body must be an object"));
        };
        params = body;
    }
    for (name, value) in request.query() {
        let flag =
            value.to_ascii_lowercase().parse::<bool>().ok().filter(|_| name.starts_with("include"));
        params.entry(name).or_insert_with(|| flag.map_or_else(|| value.into(), Value::from));
    }
    params.remove("task_id");
    params.extend(in_path);
    Ok(params.into())
}

pub(crate) fn parse(body: &[u8]) -> Result<Value> {
    lazaret_identity::json::parse(body).map_err(|error| {
        Kind::NotJson.refuse(error.code(), format!("the body is not JSON: {error}"))
    })
}

/// An answer in the JSON that this binding and JSON-RPC share.
pub(super) fn result(front: &Front, answer: Answer) -> Result<Value> {
    Ok(match answer {
        Answer::Sent(sent) => json!(sent),
        Answer::Task(task) => json!(task),
        Answer::Tasks(tasks) => json!(tasks),
        Answer::Webhook(config) => json!(config),
        Answer::Webhooks(page) => {
            json!({ "configs": page.configs, "nextPageToken": page.next_page_token.unwrap_or_default() })
        }
        Answer::Card(card) => cards::signed_answer(front, &card, Readers::Current)?,
        Answer::Done => json!({}),
    })
}

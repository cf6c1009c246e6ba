//! MCP over Streamable HTTP: each agent is a tool, and a call is a task.
//!
//! A request is admitted here, and then given to a server of `rmcp`'s that lasts for that request
//! alone. So nothing is remembered on the strength of an earlier admission.

mod arguments;
mod call;
mod content;
mod interpreter;
mod open_calls;
mod origin;
mod resource;
mod server;

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Path, Request, State};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, StreamExt, stream};
use http::{HeaderName, HeaderValue, header};
use http_body_util::Full;
use rmcp::transport::streamable_http_server::session::never::NeverSessionManager;
use rmcp::transport::streamable_http_server::{StreamableHttpServerConfig, StreamableHttpService};
use serde_json::Value;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use open_calls::{CallName, OpenCall};
pub(super) use resource::METADATA;
use server::{Offer, Server};

use super::a2a::parse;
use super::incoming::{Audience, Incoming};
use super::{Front, Reloading, problem};
use crate::admission::wire::ATTEST_FOR;
use crate::agents::Agent;
use crate::refusal::{Kind, Result};

const SESSION: HeaderName = HeaderName::from_static("mcp-session-id");
const KEEP_ALIVE: Duration = Duration::from_secs(15);
const LONGEST_ID: usize = 256;

pub(super) fn routes() -> Vec<(&'static str, MethodRouter<Reloading>)> {
    vec![
        ("POST /mcp", post(serve)),
        ("POST /agents/{agent}/mcp", post(serve)),
        ("GET /.well-known/oauth-protected-resource/mcp", get(resource::metadata)),
        ("GET /.well-known/oauth-protected-resource/agents/{agent}/mcp", get(resource::metadata)),
    ]
}

/// One request, with what a refusal of it must say.
struct Exchange {
    front: Front,
    /// From the path, or else from the message.
    agent: Option<Arc<Agent>>,
    id: Value,
}

async fn serve(
    State(front): State<Front>,
    name: Option<Path<String>>,
    request: Request,
) -> Response {
    let name = name.as_ref().map(|Path(name)| name.as_str());
    let host = origin::host(&request).map(String::from);
    let mut exchange = Exchange { front, agent: None, id: Value::Null };
    let refusal = match exchange.answer(name, request).await {
        Ok(response) => return response,
        Err(refusal) => refusal,
    };
    let mut response = problem::mcp(&exchange.id, &refusal);
    let agent = exchange.agent.as_ref().map(|agent| agent.name.as_str());
    let metadata = resource::metadata_url(&exchange.front.site, host.as_deref(), name);
    resource::challenge(response.headers_mut(), &refusal, &metadata, agent);
    let attest_for = agent.filter(|_| refusal.code.contains("attest"));
    if let Some(agent) = attest_for.and_then(|agent| HeaderValue::try_from(agent).ok()) {
        response.headers_mut().insert(ATTEST_FOR, agent);
    }
    response
}

impl Exchange {
    async fn answer(&mut self, name: Option<&str>, request: Request) -> Result<Response> {
        let (front, site) = (&self.front, &self.front.site);
        origin::check(site, &request)?;
        self.agent = name.map(|name| site.agent(name).cloned()).transpose()?;
        let audience = self.agent.as_deref().map_or(Audience::AnyAgent, Audience::Agent);
        let request = Incoming::read(front, audience, request).await?;

        let message = parse(&request.body);
        let at = |pointer| message.as_ref().ok().and_then(|message| message.pointer(pointer));
        let method = at("/method").and_then(Value::as_str).unwrap_or_default();
        let session = request.headers.get(SESSION);
        self.id = at("/id").filter(|id| is_id(id)).cloned().unwrap_or_default();
        let canceled = at("/params/requestId").filter(|_| method == "notifications/cancelled");
        let canceled = canceled.and_then(|id| OpenCall::find(&CallName::new(session?, id)?));
        if self.agent.is_none() {
            let called = at("/params/name").filter(|_| method == "tools/call");
            let meant = called.and_then(Value::as_str).or(canceled.as_ref().map(OpenCall::agent));
            self.agent = meant.and_then(|name| site.agent(name).ok()).cloned();
        }
        // Admission comes first, so that a stranger learns nothing from how its call is refused.
        let offer = self.admit(&request).await?;
        if at("/id").is_some_and(|id| !is_id(id)) {
            let message = "`id` must be a short string or a whole number";
            return Err(Kind::InvalidRequest.refuse("invalid_request", message));
        }
        if let (Some(call), Offer::One(admitted)) = (canceled, &offer) {
            call.cancel(&front.hub.tasks, admitted).await;
        }

        let (opens_session, mut message) = (method == "initialize", message?);
        let call_name = session.and_then(|session| CallName::new(session, &self.id));
        // `rmcp` never sees them, so that only the hub's parser decides what the agent gets.
        let params = message.get_mut("params").and_then(Value::as_object_mut);
        let arguments = params.and_then(|params| params.remove("arguments"));
        let server = Server::new(front.clone(), offer, request, arguments, call_name);
        let mut response = translate(server, &message).await;
        if opens_session && let Ok(session) = Uuid::new_v4().to_string().try_into() {
            response.headers_mut().insert(SESSION, session);
        }
        Ok(response)
    }

    async fn admit(&self, request: &Incoming) -> Result<Offer> {
        let Front { hub, site } = &self.front;
        if let Some(agent) = &self.agent {
            let admitted = request.admit(&self.front, agent).await?;
            return Ok(Offer::One(admitted.into()));
        }
        let usable = hub.admission.usable(site, request.signed()).await?;
        // An MCP client looks for credentials only once it has been refused.
        if usable.is_empty() {
            hub.admission.screen(site, None, false, request.signed()).await?;
        }
        Ok(Offer::Listed(usable))
    }
}

fn is_id(id: &Value) -> bool {
    id.is_i64() || id.as_str().is_some_and(|id| id.len() <= LONGEST_ID)
}

/// Has `rmcp` check the message against its revision, and answer it through `server`.
async fn translate(server: Server, message: &Value) -> Response {
    let body = message.to_string();
    // The hub's own checks of the host and the size have been made, and know its configuration.
    let config = StreamableHttpServerConfig::default()
        .with_legacy_session_mode(false)
        .with_sse_keep_alive(Some(KEEP_ALIVE))
        .with_max_request_body_bytes(body.len())
        .disable_allowed_hosts();
    let mut request = http::Request::new(Full::new(Bytes::from(body)));
    *request.method_mut() = http::Method::POST;
    *request.uri_mut() = server.request.target.clone();
    *request.headers_mut() = server.request.headers.clone();

    let (began, server) = (server.began.clone(), Arc::new(server));
    let sessions = Arc::new(NeverSessionManager::default());
    let service = StreamableHttpService::new(move || Ok(server.clone()), sessions, config);
    once_begun(async move { service.handle(request).await.map(Body::new) }.boxed(), began).await
}

/// `rmcp` may send nothing, not even a head, until a call's first message. A proxy or a client
/// would give up on a task that waits for an approval, so the stream opens when the task begins.
async fn once_begun(
    mut answer: BoxFuture<'static, Response>,
    began: CancellationToken,
) -> Response {
    tokio::select! {
        biased;
        () = began.cancelled() => {}
        response = &mut answer => return response,
    }
    let pieces = stream::unfold(Some(answer), async |answer| {
        let mut answer = answer?;
        Some(match tokio::time::timeout(KEEP_ALIVE, &mut answer).await {
            Ok(response) => (response.into_body(), None),
            Err(_) => (Body::from(":\n\n"), Some(answer)),
        })
    });
    let headers = [
        (header::CONTENT_TYPE, "text/event-stream"),
        (header::CACHE_CONTROL, "no-cache"),
        (HeaderName::from_static("x-accel-buffering"), "no"),
    ];
    (headers, Body::from_stream(pieces.flat_map(Body::into_data_stream))).into_response()
}

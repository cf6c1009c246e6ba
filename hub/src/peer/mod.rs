//! The hub as a client of an agent, in a sandbox or elsewhere. Nothing that the agent sends is
//! trusted: it is bounded, parsed strictly, and reaches the caller only through the task.

mod anp;
mod attested;
mod connections;
mod hub;
mod link;
mod profile;
mod sealing;

use std::sync::Arc;

use a2a::{SendMessageRequest, StreamResponse};
use futures_util::stream::{self, BoxStream, StreamExt};
use http::{HeaderMap, HeaderValue, Method, header};
use lazaret_identity::json;
use serde_json::{Value, json};
use url::Url;

pub(crate) use attested::{Attested, Demand};
pub(crate) use connections::Connections;
pub(crate) use hub::PeerHub;
pub(crate) use link::Link;
pub(crate) use profile::{CARD_PATHS, Profile, Whereabouts};
pub(crate) use sealing::Sealing;

use crate::legacy::{self, To};
use crate::refusal::{Kind, Refusal, Result};
use crate::sse;

/// Where and how an agent takes calls.
#[derive(Debug, Clone)]
pub(crate) struct Endpoint {
    pub(crate) url: Url,
    dialect: Dialect,
    tenant: Option<String>,
    /// Set if the calls are ANP's, and not A2A's.
    anp: Option<Arc<anp::Offered>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Dialect {
    JsonRpc,
    Rest,
    Legacy,
}

#[derive(Debug)]
pub(crate) enum Ask {
    Send(Box<SendMessageRequest>),
    Stream(Box<SendMessageRequest>),
    Get(String),
    Cancel(String),
    ExtendedCard,
}

#[derive(Debug, Clone)]
pub(crate) struct Peer {
    pub(crate) link: Link,
    pub(crate) endpoint: Endpoint,
    /// The most bytes that one reply or event may have.
    pub(crate) largest: usize,
}

pub(crate) type Answers = BoxStream<'static, Result<StreamResponse>>;

pub(crate) fn invalid(cause: impl std::fmt::Display) -> Refusal {
    let cause: String = cause.to_string().chars().take(300).collect();
    Kind::BadAgent
        .refuse("invalid_agent_response", format!("the agent's answer is not valid: {cause}"))
}

impl Peer {
    /// Asks when first polled. A task that is the whole answer comes as an event too.
    pub(crate) fn ask(&self, ask: Ask, extensions: &[String]) -> Answers {
        self.ask_with(ask, extensions, HeaderMap::new())
    }

    pub(crate) fn ask_with(&self, ask: Ask, extensions: &[String], headers: HeaderMap) -> Answers {
        let (peer, extensions) = (self.clone(), extensions.join(","));
        if let Some(offered) = peer.endpoint.anp.clone() {
            return stream::once(async move { anp::ask(&peer, &offered, ask).await }).boxed();
        }
        let bare_task = matches!(ask, Ask::Get(_) | Ask::Cancel(_));
        let dialect = peer.endpoint.dialect;
        let read = move |result: Value| {
            let event = match dialect {
                Dialect::Legacy => legacy::event(result, To::Current),
                _ if bare_task => json!({ "task": result }),
                _ => result,
            };
            serde_json::from_value(event).map_err(invalid)
        };
        let results = stream::once(async move { peer.results(ask, &extensions, headers).await });
        futures_util::TryStreamExt::try_flatten(results).map(move |result| read(result?)).boxed()
    }

    async fn results(
        &self,
        ask: Ask,
        extensions: &str,
        mut headers: HeaderMap,
    ) -> Result<BoxStream<'static, Result<Value>>> {
        let Endpoint { dialect, .. } = self.endpoint;
        let (version, extensions_header) = match dialect {
            Dialect::Legacy => ("0.3", "x-a2a-extensions"),
            _ => (a2a::VERSION, "a2a-extensions"),
        };
        let accept =
            if matches!(ask, Ask::Stream(_)) { "text/event-stream" } else { "application/json" };
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        headers.insert(header::ACCEPT, HeaderValue::from_static(accept));
        headers.insert("a2a-version", HeaderValue::from_static(version));
        if !extensions.is_empty() {
            headers
                .insert(extensions_header, extensions.try_into().map_err(Refusal::invalid_params)?);
        }

        let (method, url, body) = self.endpoint.request(ask);
        let body = body.map(|body| body.to_string()).unwrap_or_default();
        let reply = self.link.exchange(method, url, headers, body.into()).await?;
        let status = reply.status;
        if status.is_success() && sse::is_stream(&reply.headers) {
            let events = sse::data(reply.body, self.largest, invalid);
            return Ok(events.map(move |data| unwrap(dialect, data?.as_bytes())).boxed());
        }
        let result = match unwrap(dialect, &reply.whole(self.largest).await?) {
            Err(refusal) if refusal.kind != Kind::BadAgent => Err(refusal),
            _ if status.is_server_error() => {
                Err(Kind::Busy.refuse("agent_unreachable", format!("the agent answered {status}")))
            }
            _ if !status.is_success() => Err(invalid(format!("it has the status {status}"))),
            result => result,
        };
        Ok(stream::iter([result]).boxed())
    }
}

impl Endpoint {
    fn request(&self, ask: Ask) -> (Method, Url, Option<Value>) {
        let (name, old_name, path, mut params) = match &ask {
            Ask::Send(send) => {
                ("SendMessage", "message/send", vec!["message:send".into()], json!(send))
            }
            Ask::Stream(send) => (
                "SendStreamingMessage",
                "message/stream",
                vec!["message:stream".into()],
                json!(send),
            ),
            Ask::Get(id) => {
                ("GetTask", "tasks/get", vec!["tasks".into(), id.clone()], json!({ "id": id }))
            }
            Ask::Cancel(id) => (
                "CancelTask",
                "tasks/cancel",
                vec!["tasks".into(), format!("{id}:cancel")],
                json!({ "id": id }),
            ),
            Ask::ExtendedCard => (
                "GetExtendedAgentCard",
                "agent/getAuthenticatedExtendedCard",
                vec!["extendedAgentCard".into()],
                json!({}),
            ),
        };
        let mut url = self.url.clone();
        let name = match self.dialect {
            Dialect::Rest => {
                if let Ok(mut segments) = url.path_segments_mut() {
                    segments.pop_if_empty().extend(&self.tenant).extend(path);
                }
                return match ask {
                    Ask::Get(_) | Ask::ExtendedCard => (Method::GET, url, None),
                    _ => (Method::POST, url, Some(params)),
                };
            }
            Dialect::Legacy => {
                legacy::send(&mut params, To::Legacy);
                old_name
            }
            Dialect::JsonRpc => {
                if let (Some(params), Some(tenant)) = (params.as_object_mut(), &self.tenant) {
                    params.insert("tenant".into(), json!(tenant));
                }
                name
            }
        };
        (
            Method::POST,
            url,
            Some(json!({ "jsonrpc": "2.0", "id": 1, "method": name, "params": params })),
        )
    }
}

/// The result in one reply or event, or the agent's error.
fn unwrap(dialect: Dialect, bytes: &[u8]) -> Result<Value> {
    let mut reply: Value = json::parse(bytes).map_err(invalid)?;
    match reply.get("error").filter(|error| !error.is_null()) {
        Some(error) => Err(refusal(error)),
        None if dialect == Dialect::Rest => Ok(reply),
        None => reply.get_mut("result").map(Value::take).ok_or_else(|| invalid("it has no result")),
    }
}

/// An error about the caller's message goes back to the caller as the same error. Any other is
/// the agent's failure, whose text may describe its insides and so is the operator's alone.
fn refusal(error: &Value) -> Refusal {
    use a2a::error_code as code;
    let reason = error.pointer("/details/0/reason").and_then(Value::as_str);
    let number = error.get("code").and_then(Value::as_i64).and_then(|code| code.try_into().ok());
    let said = error.get("message").and_then(Value::as_str).unwrap_or_default();
    let said: String = said.chars().take(1000).collect();
    let kind = match reason.and_then(a2a::reason_to_error_code).or(number) {
        Some(code::INVALID_PARAMS) => Kind::InvalidParams,
        Some(code::CONTENT_TYPE_NOT_SUPPORTED) => Kind::ContentType,
        Some(code::UNSUPPORTED_OPERATION) => Kind::Unsupported,
        Some(code::EXTENSION_SUPPORT_REQUIRED) => Kind::ExtensionRequired,
        _ => {
            tracing::warn!(code = number, error = ?said, "an agent answered with an error");
            return Kind::Failed.refuse(
                "agent_failed",
                "the agent answered with an error; the operator's log has it",
            );
        }
    };
    kind.refuse(REFUSED, format!("the agent refused the message: {said}"))
}

/// The code of an agent's own refusal of a message.
pub(crate) const REFUSED: &str = "agent_refused";

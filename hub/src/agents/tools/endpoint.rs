//! What a sandbox finds at `http://lazaret.internal`: an MCP server that has all of its tools at
//! `/mcp`, one for each server at `/mcp/SERVER`, and the other end of the `tool` command.

use std::io;
use std::sync::Arc;

use http::{Method, Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Full, Limited};
use lazaret_broker::{Body, Veto};
use lazaret_identity::json;
use rmcp::model::{
    CacheScope, CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, ErrorData,
    Implementation, ListToolsResult, MetaObject, PaginatedRequestParams, ResultType,
    ServerCapabilities, ServerConfig,
};
use rmcp::service::RequestContext;
use rmcp::transport::streamable_http_server::session::never::NeverSessionManager;
use rmcp::transport::streamable_http_server::{StreamableHttpServerConfig, StreamableHttpService};
use rmcp::{RoleServer, ServerHandler};
use serde_json::Value;

use super::session::CODE;
use super::{Toolbox, shell};
use crate::agents::Gateway;

/// Also the most that all of a sandbox's calls may have together. Others wait.
pub(in crate::agents) const LARGEST_REQUEST: usize = 4 << 20;
const BODY_DEADLINE: std::time::Duration = std::time::Duration::from_secs(30);

#[derive(Clone)]
struct Endpoint {
    gateway: Arc<Gateway>,
    toolbox: Arc<Toolbox>,
    /// With this, tools go by their own names, which model APIs that forbid `.` can take.
    only: Option<String>,
}

/// A request's body, and the room that it takes among those of its sandbox.
pub(in crate::agents) async fn read_whole(
    gateway: &Gateway,
    body: Body,
    largest: usize,
) -> Option<(bytes::Bytes, tokio::sync::SemaphorePermit<'_>)> {
    let size =
        hyper::body::Body::size_hint(&body).upper().unwrap_or(u64::MAX).min(LARGEST_REQUEST as u64);
    let room = gateway.room_for_calls.acquire_many(size as u32).await.ok()?;
    let reading = tokio::time::timeout(BODY_DEADLINE, Limited::new(body, largest).collect());
    Some((reading.await.ok()?.ok()?.to_bytes(), room))
}

/// Answers a request that a sandbox makes to the hub itself.
pub(in crate::agents) async fn serve(
    gateway: &Arc<Gateway>,
    toolbox: &Arc<Toolbox>,
    request: Request<Body>,
) -> Response<Body> {
    let (head, body) = request.into_parts();
    // A call takes many times its size once it is parsed, and may wait long for an approval.
    let Some((body, _room)) = read_whole(gateway, body, LARGEST_REQUEST).await else {
        let text = "request_too_large: a call must arrive whole, and have 4 MiB at most\n";
        return plain(StatusCode::PAYLOAD_TOO_LARGE, text.into());
    };
    let only = match head.uri.path().trim_matches('/').split('/').collect::<Vec<_>>()[..] {
        ["shell"] if head.method == Method::POST => {
            let (status, text) = Box::pin(shell::answer(gateway, toolbox, &body)).await;
            return plain(status, text);
        }
        ["mcp"] => None,
        ["mcp", server] if toolbox.rules.iter().any(|rule| rule.server() == server) => {
            Some(server.to_owned())
        }
        _ => {
            return plain(
                StatusCode::NOT_FOUND,
                "not_found: tools are at /mcp, and agents at /agents\n".into(),
            );
        }
    };
    // `rmcp` is lenient, and would give some objects another meaning than they have to anyone else.
    if let (&Method::POST, Err(error)) = (&head.method, json::parse::<Value>(&body)) {
        return plain(StatusCode::BAD_REQUEST, format!("not_json: {error}\n"));
    }
    let endpoint = Endpoint { gateway: gateway.clone(), toolbox: toolbox.clone(), only };
    let config = StreamableHttpServerConfig::default()
        .with_allowed_hosts([lazaret_broker::LOCAL_HOST])
        .with_max_request_body_bytes(LARGEST_REQUEST)
        .with_legacy_session_mode(false)
        .with_json_response(true);
    let sessions = Arc::new(NeverSessionManager::default());
    let service = StreamableHttpService::new(move || Ok(endpoint.clone()), sessions, config);
    let response = Box::pin(service.handle(Request::from_parts(head, Full::new(body)))).await;
    response.map(|body| body.map_err(io::Error::other).boxed_unsync())
}

fn plain(status: StatusCode, text: String) -> Response<Body> {
    let mut response = Response::new(Full::from(text).map_err(io::Error::other).boxed_unsync());
    *response.status_mut() = status;
    let kind = header::HeaderValue::from_static("text/plain; charset=utf-8");
    response.headers_mut().insert(header::CONTENT_TYPE, kind);
    response
}

impl ServerHandler for Endpoint {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("lazaret", crate::VERSION))
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        let tools = self.toolbox.offered().filter_map(|(server, name, pinned)| {
            let mut tool = pinned.typed().ok()?;
            match &self.only {
                Some(only) if only != server => return None,
                Some(_) => {}
                None => tool.name = format!("{server}.{name}").into(),
            }
            Some(tool)
        });
        let listing = ListToolsResult::with_all_items(tools.collect());
        Ok(ListToolsResult { ttl_ms: Some(0), cache_scope: Some(CacheScope::Private), ..listing })
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let name = match &self.only {
            Some(server) => format!("{server}.{}", request.name),
            None => request.name.into(),
        };
        let arguments = request.arguments.unwrap_or_default();
        // rmcp runs this apart from the connection, and the ledger must learn that its agent has left.
        let calling = Box::pin(self.toolbox.call(&self.gateway, &name, arguments));
        let called = context.ct.run_until_cancelled(calling).await;
        let called =
            called.ok_or_else(|| ErrorData::internal_error("the call was canceled", None))?;
        let mut result =
            called.and_then(|bytes| read(&bytes)).unwrap_or_else(|veto| refusal(&veto));
        result.result_type = Some(ResultType::COMPLETE);
        Ok(result.into())
    }
}

pub(super) fn read(result: &[u8]) -> Result<CallToolResult, Veto> {
    let message = "the call was made, but what came back is not a tool's result";
    serde_json::from_slice(result).map_err(|_| Veto::new("tool_server_invalid", message))
}

/// A tool's error and not the protocol's, because that is what a client shows to its model.
fn refusal(veto: &Veto) -> CallToolResult {
    let text = format!("{}: {}", veto.code(), veto.message());
    let mut result = CallToolResult::error(vec![ContentBlock::text(text)]);
    result.meta = Some(MetaObject([(CODE.into(), veto.code().into())].into_iter().collect()));
    result
}

//! One conversation with a server: the handshake, listing its tools, and calling one.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use rmcp::RoleClient;
use rmcp::model::{
    CallToolRequest, CallToolRequestParams, ClientCapabilities, ClientConfig, ClientRequest,
    CustomResult, ErrorData, Implementation, JsonObject, ListToolsRequest, ListToolsResult,
    MetaObject, PaginatedRequestParams, ProtocolVersion, ServerResult,
};
use rmcp::service::{
    ClientInitializeError, ClientLifecycleMode, ClientServiceExt, PeerRequestOptions,
    RunningService, ServiceError,
};
use rmcp::transport::streamable_http_client::StreamableHttpError;
use rmcp::transport::{DynamicTransportError, Transport};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::fault::{Fault, Trouble};
use super::remote::Remote;
use super::stdio::Process;
use crate::agents::{Gateway, Sandboxes};
use crate::config::mcp::{Definition, Tools};
use crate::store::Store;

const MOST_PAGES: usize = 64;
const MOST_TOOLS: usize = 4096;
const LARGEST_LISTING: usize = 16 << 20;
/// The least time that a server has to start and shake hands.
const STARTUP: Duration = Duration::from_secs(60);
/// For telling a server that a call has been given up.
const GRACE: Duration = Duration::from_secs(2);
/// Where a result of the hub's own has the code of a refusal. No server may write it.
pub(super) const CODE: &str = "lazaret/code";

#[derive(Debug)]
pub(super) enum Place {
    Remote(Box<Remote>),
    Sandboxed { sandboxes: Arc<Sandboxes>, store: Store, largest: usize },
}

pub(super) struct Session {
    service: RunningService<RoleClient, ClientConfig>,
    process: Option<Process>,
    limit: Duration,
}

/// What a server offers now.
#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "ToolListing")]
pub(crate) struct Listing {
    pub(crate) tools: Tools,
    /// Why each of the others cannot be offered.
    pub(crate) unusable: Vec<String>,
    /// Whether the server attested on simulated hardware.
    pub(crate) simulated: bool,
}

impl Session {
    /// `limit` is the time for each listing and each call.
    pub(super) async fn open(place: &Place, limit: Duration) -> Result<Self, Fault> {
        // On the heap, or every future on the way of a call would hold a sandbox's whole launch.
        let opening = Box::pin(async {
            match place {
                Place::Remote(remote) => {
                    let service = shake_hands(remote.transport().await?).await?;
                    Ok(Self { service, process: None, limit })
                }
                Place::Sandboxed { sandboxes, store, largest } => {
                    let (process, lines) = Process::start(sandboxes, store, *largest).await?;
                    let service = shake_hands(lines).await;
                    let service = service.map_err(|fault| process.ended().unwrap_or(fault))?;
                    Ok(Self { service, process: Some(process), limit })
                }
            }
        });
        let late = |_| Trouble::Timeout.because("it did not finish the handshake");
        timeout(limit.max(STARTUP), opening).await.map_err(late)?
    }

    /// The way out of the server's sandbox, if it has one.
    pub(super) fn gateway(&self) -> Option<&Arc<Gateway>> {
        self.process.as_ref().map(|process| &process.gateway)
    }

    pub(super) async fn list(&self) -> Result<Listing, Fault> {
        let late = |_| Trouble::Timeout.because("it did not list its tools");
        let (mut listing, mut seen) = (Listing::default(), BTreeSet::new());
        for tool in timeout(self.limit, self.pages()).await.map_err(late)?? {
            match Definition::of(tool) {
                Ok((name, _)) if !seen.insert(name.clone()) => {
                    listing.tools.remove(&name);
                    listing.unusable.push(format!("`{name}`: it is listed twice"));
                }
                Ok((name, definition)) => drop(listing.tools.insert(name, definition)),
                Err(cause) => listing.unusable.push(cause),
            }
        }
        Ok(listing)
    }

    async fn pages(&self) -> Result<Vec<Value>, Fault> {
        let (mut tools, mut cursor, mut size) = (Vec::new(), None, 0);
        for _ in 0..MOST_PAGES {
            let params = PaginatedRequestParams::default().with_cursor(cursor.take());
            let request = ClientRequest::ListToolsRequest(ListToolsRequest::with_param(params));
            let mut page = self.ask(request).await?.map_err(|error| {
                Trouble::Unreachable.because(format!("it does not list tools: {}", error.message))
            })?;
            let Some(Value::Array(more)) = page.remove("tools") else {
                return Err(Trouble::Invalid.because("its listing has no `tools`"));
            };
            size += more.iter().map(|tool| tool.to_string().len()).sum::<usize>();
            tools.extend(more);
            if tools.len() > MOST_TOOLS || size > LARGEST_LISTING {
                break;
            }
            match page.remove("nextCursor") {
                Some(Value::String(next)) => cursor = Some(next),
                _ => return Ok(tools),
            }
        }
        let cause =
            format!("its listing has over {MOST_TOOLS} tools, {MOST_PAGES} pages or 16 MiB");
        Err(Trouble::Invalid.because(cause))
    }

    /// The `CallToolResult`. A JSON-RPC error becomes one too, since its words are the server's
    /// and must pass the same filters.
    pub(super) async fn call(&self, tool: &str, arguments: JsonObject) -> Result<Value, Fault> {
        let params = CallToolRequestParams::new(tool.to_owned()).with_arguments(arguments);
        let request = ClientRequest::CallToolRequest(CallToolRequest::new(params));
        let mut result = match self.ask(request).await? {
            Ok(result) => result,
            Err(ErrorData { code, message, .. }) => {
                let text = format!("MCP error {}: {message}", code.0);
                return Ok(
                    json!({ "content": [{ "type": "text", "text": text }], "isError": true }),
                );
            }
        };
        match result.shift_remove("resultType") {
            Some(kind) if kind == "input_required" => {
                return Err(Trouble::NeedsInput.because("its result is `input_required`"));
            }
            Some(kind) if kind != "complete" => {
                return Err(Trouble::Invalid.because(format!("its result is of the type {kind}")));
            }
            _ => {}
        }
        if let Some(Value::Object(meta)) = result.get_mut("_meta") {
            meta.shift_remove(CODE);
        }
        result.entry("content").or_insert_with(|| json!([]));
        Ok(result.into())
    }

    async fn ask(&self, request: ClientRequest) -> Result<Result<JsonObject, ErrorData>, Fault> {
        let asking = async {
            let options = PeerRequestOptions::with_timeout(self.limit);
            self.service.send_request_with_option(request, options).await?.await_response().await
        };
        let late = ServiceError::Timeout { timeout: self.limit };
        let fault = match timeout(self.limit + GRACE, asking).await.unwrap_or(Err(late)) {
            Ok(
                ServerResult::CustomResult(CustomResult(Value::Object(result)))
                | ServerResult::ListToolsResult(ListToolsResult {
                    meta: Some(MetaObject(result)),
                    ..
                }),
            ) => return Ok(Ok(result)),
            Ok(_) => Trouble::Invalid.because("its result is not an object"),
            Err(ServiceError::McpError(error)) => return Ok(Err(error)),
            Err(ServiceError::Timeout { timeout }) => {
                // Left alone it would go on with this call, and use the way out of the next.
                self.process.iter().for_each(Process::kill);
                Trouble::Timeout.because(format!("no answer in {timeout:?}"))
            }
            Err(ServiceError::TransportSend(error)) => carried(error),
            Err(error) => Trouble::Unreachable.because(error),
        };
        Err(self.process.as_ref().and_then(Process::ended).unwrap_or(fault))
    }
}

async fn shake_hands(
    transport: impl Transport<RoleClient> + 'static,
) -> Result<RunningService<RoleClient, ClientConfig>, Fault> {
    let hub = Implementation::new("lazaret", crate::VERSION);
    let lifecycle = ClientLifecycleMode::Auto {
        preferred_versions: vec![ProtocolVersion::LATEST],
        legacy_version: Some(ProtocolVersion::LATEST_WITH_INITIALIZE),
    };
    let client = ClientConfig::new(ClientCapabilities::default(), hub);
    client.serve_with_lifecycle(transport, lifecycle).await.map_err(of_handshake)
}

fn of_handshake(error: ClientInitializeError) -> Fault {
    match error {
        ClientInitializeError::TransportError { error, .. } => carried(error),
        ClientInitializeError::LegacyFallbackFailed { fallback, .. } => of_handshake(*fallback),
        ClientInitializeError::ConnectionClosed(_) => Trouble::Unreachable.because(error),
        error => Trouble::Invalid.because(error),
    }
}

/// The fault of one of the hub's transports, which `rmcp` has wrapped.
fn carried(DynamicTransportError { error, .. }: DynamicTransportError) -> Fault {
    match (error.downcast_ref(), error.downcast_ref::<Fault>()) {
        (Some(StreamableHttpError::<Fault>::Client(fault)), _) | (_, Some(fault)) => fault.clone(),
        _ => Trouble::Unreachable.because(error),
    }
}

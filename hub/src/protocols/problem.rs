//! The one table that turns a refusal into each protocol's own error.

use axum::Json;
use axum::response::{IntoResponse, Response};
use http::{HeaderValue, StatusCode, header};
use serde_json::{Value, json};
use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

use crate::refusal::{Kind, Refusal};

/// JSON-RPC's code for errors that neither it nor A2A defines.
const SERVER_ERROR: i32 = -32000;
pub(super) const DPOP_ALGORITHMS: &str =
    "ES256 ES384 EdDSA Ed25519 PS256 PS384 PS512 RS256 RS384 RS512";
const ERROR_INFO: &str = "type.googleapis.com/google.rpc.ErrorInfo";

/// The JSON-RPC code, HTTP status and gRPC status of each kind, as A2A 1.0.1 maps them.
fn row(kind: Kind) -> (i32, u16, Code) {
    match kind {
        Kind::Usage => (SERVER_ERROR, 400, Code::InvalidArgument),
        Kind::Failed => (SERVER_ERROR, 502, Code::Aborted),
        Kind::Unauthenticated => (SERVER_ERROR, 401, Code::Unauthenticated),
        Kind::Forbidden => (SERVER_ERROR, 403, Code::PermissionDenied),
        Kind::NotFound => (SERVER_ERROR, 404, Code::NotFound),
        Kind::TooLarge => (SERVER_ERROR, 413, Code::ResourceExhausted),
        Kind::TooSlow => (SERVER_ERROR, 408, Code::DeadlineExceeded),
        Kind::Busy => (SERVER_ERROR, 503, Code::Unavailable),
        Kind::Quota => (SERVER_ERROR, 429, Code::ResourceExhausted),
        Kind::Internal => (-32603, 500, Code::Internal),
        Kind::NotJson => (-32700, 400, Code::InvalidArgument),
        Kind::InvalidRequest => (-32600, 400, Code::InvalidArgument),
        Kind::UnknownMethod => (-32601, 404, Code::Unimplemented),
        Kind::InvalidParams => (-32602, 400, Code::InvalidArgument),
        Kind::TaskNotFound => (-32001, 404, Code::NotFound),
        Kind::TaskNotCancelable => (-32002, 400, Code::FailedPrecondition),
        Kind::PushNotSupported => (-32003, 400, Code::FailedPrecondition),
        Kind::Unsupported => (-32004, 400, Code::FailedPrecondition),
        Kind::ContentType => (-32005, 400, Code::InvalidArgument),
        Kind::BadAgent => (-32006, 500, Code::Internal),
        Kind::ExtensionRequired => (-32008, 400, Code::FailedPrecondition),
        Kind::Version => (-32009, 400, Code::FailedPrecondition),
    }
}

/// The reason and domain of a google.rpc.ErrorInfo. A2A's own errors keep theirs.
fn reason(refusal: &Refusal) -> (String, &'static str) {
    match row(refusal.kind) {
        (SERVER_ERROR, ..) => (refusal.code.to_uppercase(), "lazaret"),
        (code, ..) => (a2a::error_reason(code).into(), "a2a-protocol.org"),
    }
}

fn details(refusal: &Refusal) -> Value {
    let ((reason, domain), metadata) = (reason(refusal), json!({ "code": refusal.code }));
    json!([{ "@type": ERROR_INFO, "reason": reason, "domain": domain, "metadata": metadata }])
}

pub(super) fn grpc(refusal: &Refusal) -> Status {
    let ((reason, domain), (.., code)) = (reason(refusal), row(refusal.kind));
    let details =
        ErrorDetails::with_error_info(reason, domain, [("code".into(), refusal.code.to_string())]);
    let mut status = Status::with_error_details(code, &refusal.message, details);
    if let Some(seconds) = refusal.retry_after() {
        // The second is the one that gRPC's own retries obey.
        status.metadata_mut().insert("retry-after", seconds.into());
        status.metadata_mut().insert("grpc-retry-pushback-ms", (1000 * u64::from(seconds)).into());
    }
    status
}

/// A whole JSON-RPC response that carries the refusal.
pub(super) fn jsonrpc_body(id: &Value, refusal: &Refusal) -> Value {
    let (code, ..) = row(refusal.kind);
    let error = json!({ "code": code, "message": refusal.message, "data": details(refusal) });
    json!({ "jsonrpc": "2.0", "id": id, "error": error })
}

/// JSON-RPC's and A2A's errors travel with HTTP 200. The rest have their HTTP status as well.
pub(super) fn is_in_band(refusal: &Refusal) -> bool {
    row(refusal.kind).0 != SERVER_ERROR
}

pub(super) fn jsonrpc(id: &Value, refusal: &Refusal) -> Response {
    let status = if is_in_band(refusal) { 200 } else { row(refusal.kind).1 };
    respond(status, refusal, jsonrpc_body(id, refusal))
}

/// MCP gives every refusal of a request its HTTP status.
pub(super) fn mcp(id: &Value, refusal: &Refusal) -> Response {
    respond(row(refusal.kind).1, refusal, jsonrpc_body(id, refusal))
}

/// A google.rpc.Status, as A2A's HTTP binding writes errors.
pub(super) fn status_body(refusal: &Refusal) -> Value {
    let (_, code, status) = row(refusal.kind);
    // `NotFound` is written `NOT_FOUND`.
    let spell = |(at, c): (usize, char)| {
        [(at > 0 && c.is_uppercase()).then_some('_'), Some(c.to_ascii_uppercase())]
    };
    let status: String = format!("{status:?}").char_indices().flat_map(spell).flatten().collect();
    json!({ "error": { "code": code, "status": status, "message": refusal.message, "details": details(refusal) } })
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        respond(row(self.kind).1, &self, status_body(&self))
    }
}

fn respond(status: u16, refusal: &Refusal, body: Value) -> Response {
    let status = StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    let mut response = (status, Json(body)).into_response();
    let (name, value) = match status {
        StatusCode::UNAUTHORIZED if refusal.code == "invalid_dpop_proof" => (
            header::WWW_AUTHENTICATE,
            format!("DPoP error=\"invalid_dpop_proof\", algs=\"{DPOP_ALGORITHMS}\""),
        ),
        StatusCode::UNAUTHORIZED
            if ["invalid_token", "token_expired"].contains(&&*refusal.code) =>
        {
            (header::WWW_AUTHENTICATE, "Bearer realm=\"lazaret\", error=\"invalid_token\"".into())
        }
        StatusCode::UNAUTHORIZED => (header::WWW_AUTHENTICATE, "Bearer realm=\"lazaret\"".into()),
        StatusCode::SERVICE_UNAVAILABLE | StatusCode::TOO_MANY_REQUESTS => {
            (header::RETRY_AFTER, refusal.retry_after().unwrap_or(1).to_string())
        }
        _ => return response,
    };
    response.headers_mut().extend(HeaderValue::try_from(value).ok().map(|value| (name, value)));
    response
}

/// Reads back a refusal that a hub wrote in either form.
pub(crate) fn read(body: &Value) -> Option<Refusal> {
    let error = body.get("error")?;
    let info = error.get("data").or_else(|| error.get("details")).and_then(|all| all.get(0));
    let code = info.and_then(|info| info.pointer("/metadata/code")?.as_str()).unwrap_or("refused");
    Some(Kind::Failed.refuse(code.to_owned(), error.get("message")?.as_str()?))
}

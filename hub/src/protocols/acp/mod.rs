//! ACP, the Agent Communication Protocol, under `/acp`. A run is a task, and a session a context.

mod agents;
mod events;
mod parts;
mod run;
mod runs;

use axum::Json;
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, any, get, post};
use http::StatusCode;
use serde_json::{Value, json};

use super::Reloading;
use crate::refusal::{Kind, Refusal};

pub(super) fn routes() -> Vec<(&'static str, MethodRouter<Reloading>)> {
    // The SDK asks for a session before it uses one, and goes on only after ACP's own 404.
    let unknown = async || Failure(Kind::NotFound.refuse("not_found", "there is no such resource"));
    vec![
        ("GET /acp/ping", get(async || Json(json!({})))),
        ("GET /acp/agents", get(agents::list)),
        ("GET /acp/agents/{agent}", get(agents::one)),
        ("POST /acp/runs", post(runs::create)),
        ("GET /acp/runs/{run}", get(runs::read)),
        ("POST /acp/runs/{run}", post(runs::resume)),
        ("POST /acp/runs/{run}/cancel", post(runs::cancel)),
        ("GET /acp/runs/{run}/events", get(runs::history)),
        ("* /acp/{*rest}", any(unknown)),
    ]
}

/// A refusal with its usual status and headers, and ACP's body.
struct Failure(Refusal);

type Answer = Result<Response, Failure>;

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        Self(refusal)
    }
}

impl Failure {
    fn body(&self, status: StatusCode) -> Value {
        let code = match status {
            StatusCode::NOT_FOUND => "not_found",
            StatusCode::BAD_REQUEST | StatusCode::PAYLOAD_TOO_LARGE => "invalid_input",
            _ => "server_error",
        };
        json!({ "code": code, "message": self.0.message, "data": { "code": self.0.code } })
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let (head, _) = self.0.clone().into_response().into_parts();
        let body = Json(self.body(head.status));
        (head, body).into_response()
    }
}

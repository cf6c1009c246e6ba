//! Denials and upstream failures, and the one place where each becomes a reply to the agent.

use bytes::Bytes;
use http::{HeaderValue, Response, StatusCode, header};
use http_body_util::{BodyExt, Full};
use serde::Serialize;

use crate::reply::Body;
use crate::{Decision, Verdict, Veto};

#[derive(Debug)]
pub(crate) struct Denial {
    status: StatusCode,
    code: &'static str,
    message: String,
    suggestion: Option<String>,
}

impl Denial {
    pub(crate) fn new(code: &'static str, message: impl Into<String>) -> Self {
        Self { status: StatusCode::FORBIDDEN, code, message: message.into(), suggestion: None }
    }

    pub(crate) fn malformed(message: impl Into<String>) -> Self {
        Self::new("malformed_request", message)
    }

    pub(crate) fn suggest(self, suggestion: String) -> Self {
        Self { suggestion: Some(suggestion), ..self }
    }

    pub(crate) fn with_status(self, status: StatusCode) -> Self {
        Self { status, ..self }
    }

    /// Whether the request was stopped here, as opposed to failing on its way.
    pub(crate) fn is_refusal(&self) -> bool {
        self.status == StatusCode::FORBIDDEN
    }

    /// The record of this denial of `request`.
    pub(crate) fn decision(&self, request: &Decision) -> Decision {
        Decision {
            verdict: Verdict::Deny,
            code: self.code.into(),
            message: Some(self.message.clone()),
            suggestion: self.suggestion.clone(),
            ..request.clone()
        }
    }

    pub(crate) fn reply(&self, request: &Decision) -> Response<Body> {
        #[derive(Serialize)]
        struct Explanation<'a> {
            code: &'a str,
            message: &'a str,
            method: &'a str,
            url: &'a str,
            rule: Option<&'a str>,
            suggestion: Option<&'a str>,
        }
        let explanation = Explanation {
            code: self.code,
            message: &self.message,
            method: &request.method,
            url: &request.url,
            rule: request.rule.as_deref(),
            suggestion: self.suggestion.as_deref(),
        };
        let mut json = serde_json::to_vec(&explanation).unwrap_or_default();
        json.push(b'\n');
        let body = Full::new(Bytes::from(json)).map_err(|never| match never {});
        let mut reply = Response::new(body.boxed_unsync());
        *reply.status_mut() = self.status;
        let headers = reply.headers_mut();
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        if let Ok(code) = HeaderValue::from_str(self.code) {
            headers.insert(crate::headers::CODE, code);
        }
        reply
    }
}

impl From<Veto> for Denial {
    fn from(veto: Veto) -> Self {
        Self::new(veto.code, veto.message)
    }
}

impl From<lazaret_net::Error> for Denial {
    fn from(error: lazaret_net::Error) -> Self {
        let denial = Self::new(error.code(), error.to_string());
        match error {
            lazaret_net::Error::PrivateAddress { address, .. } => {
                denial.suggest(format!("allow_private = [\"{address}\"]"))
            }
            lazaret_net::Error::Timeout { .. } => denial.with_status(StatusCode::GATEWAY_TIMEOUT),
            _ => denial.with_status(StatusCode::BAD_GATEWAY),
        }
    }
}

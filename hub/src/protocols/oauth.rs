//! The token endpoint in OAuth's words: RFC 6749's form and errors, RFC 8693's token exchange, and
//! RFC 8414's metadata.

use axum::Json;
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use http::{HeaderValue, StatusCode, header};
use serde_json::{Value, json};

use super::Front;
use super::access::private;
use super::incoming::{Audience, Incoming};
use super::problem::DPOP_ALGORITHMS;
use crate::admission::Offer;
use crate::refusal::{Kind, Refusal, Result};
use crate::text::quote;

const FORM: &str = "application/x-www-form-urlencoded";
pub(super) const METADATA: &str = "/.well-known/oauth-authorization-server";
const EXCHANGE: &str = "urn:ietf:params:oauth:grant-type:token-exchange";
const TOKEN_TYPE: &str = "urn:ietf:params:oauth:token-type:";
const PRESENTATION: &str = "urn:lazaret:token-type:presentation";

pub(super) async fn metadata(State(Front { site, .. }): State<Front>) -> Json<Value> {
    let certificates = site.config.providers.values().any(|provider| provider.client_ca.is_some());
    let methods: Vec<_> =
        ["none"].into_iter().chain(certificates.then_some("tls_client_auth")).collect();
    Json(json!({
        "issuer": site.url,
        "token_endpoint": format!("{}/token", site.url),
        "grant_types_supported": [EXCHANGE, "client_credentials"],
        "response_types_supported": [],
        "token_endpoint_auth_methods_supported": methods,
        "dpop_signing_alg_values_supported": DPOP_ALGORITHMS.split(' ').collect::<Vec<_>>(),
        "tls_client_certificate_bound_access_tokens": certificates,
    }))
}

pub(super) async fn token(State(front): State<Front>, request: Request) -> Result<Response> {
    let request = Incoming::read(&front, Audience::Partners, request).await?;
    let issue = |offer, agents| {
        front.hub.admission.issue_token(&front.site, request.signed(), offer, agents)
    };
    if request.body.is_empty() {
        return Ok(private(issue(Offer::Itself, None).await?).into_response());
    }
    // Passing over a body would issue more than a `scope` in it asks for.
    if request.media_type(header::CONTENT_TYPE) != FORM {
        return Ok(failure("invalid_request", &invalid(format!("send the parameters as {FORM}"))));
    }
    let form = Form(url::form_urlencoded::parse(&request.body).into_owned().collect());
    let (offer, agents) = match form.offer().and_then(|offer| Ok((offer, form.agents(&front)?))) {
        Ok(asked) => asked,
        Err(refusal) => return Ok(failure(&refusal.code, &refusal)),
    };
    let exchange = !matches!(offer, Offer::Itself);
    let refusal = match issue(offer, agents).await {
        Ok(token) => {
            let mut answer = json!(token);
            if let Some(members) = answer.as_object_mut().filter(|_| exchange) {
                members
                    .insert("issued_token_type".into(), format!("{TOKEN_TYPE}access_token").into());
            }
            return Ok(private(answer).into_response());
        }
        Err(refusal) => refusal,
    };
    let error = match (&*refusal.code, refusal.kind) {
        (code @ "invalid_dpop_proof", _) => code,
        ("agent_not_granted", _) if form.all("scope").next().is_some() => "invalid_scope",
        ("agent_not_granted", _) => "invalid_target",
        // RFC 8693 asks for this one, whatever is wrong with the subject's token.
        (_, Kind::Unauthenticated | Kind::Forbidden) if exchange => "invalid_request",
        (_, Kind::Unauthenticated | Kind::Forbidden) => "invalid_client",
        (_, Kind::Internal) => "server_error",
        _ => "temporarily_unavailable",
    };
    let mut response = failure(error, &refusal);
    if error == "invalid_client" && request.headers.contains_key(header::AUTHORIZATION) {
        // RFC 6749 asks for a challenge where the client tried that header.
        *response.status_mut() = StatusCode::UNAUTHORIZED;
        let challenge = HeaderValue::from_static("Bearer realm=\"lazaret\"");
        response.headers_mut().insert(header::WWW_AUTHENTICATE, challenge);
    }
    Ok(response)
}

fn failure(error: &str, refusal: &Refusal) -> Response {
    let status = match error {
        "temporarily_unavailable" if refusal.kind == Kind::Quota => StatusCode::TOO_MANY_REQUESTS,
        "temporarily_unavailable" => StatusCode::SERVICE_UNAVAILABLE,
        "server_error" => StatusCode::INTERNAL_SERVER_ERROR,
        _ => StatusCode::BAD_REQUEST,
    };
    let allowed = |c| if matches!(c, ' '..='~') && !matches!(c, '"' | '\\') { c } else { '?' };
    let description: String = refusal.message.chars().map(allowed).collect();
    let body = json!({ "error": error, "error_description": description, "code": refusal.code });
    let mut response = (status, private(body)).into_response();
    if error == "temporarily_unavailable" {
        let seconds = refusal.retry_after().unwrap_or(1);
        response.headers_mut().insert(header::RETRY_AFTER, seconds.into());
    }
    response
}

struct Form(Vec<(String, String)>);

fn invalid(message: impl std::fmt::Display) -> Refusal {
    Kind::InvalidRequest.refuse("invalid_request", message)
}

impl Form {
    /// A parameter without a value counts as absent.
    fn all<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        self.0
            .iter()
            .filter(move |(key, value)| key == name && !value.is_empty())
            .map(|(_, value)| value.as_str())
    }

    fn optional<'a>(&'a self, name: &'a str) -> Result<Option<&'a str>> {
        match self.all(name).nth(1) {
            Some(_) => Err(invalid(format!("`{name}` is given twice"))),
            None => Ok(self.all(name).next()),
        }
    }

    fn required<'a>(&'a self, name: &'a str) -> Result<&'a str> {
        self.optional(name)?.ok_or_else(|| invalid(format!("`{name}` is missing")))
    }

    fn offer(&self) -> Result<Offer> {
        match self.required("grant_type")? {
            "client_credentials" => return Ok(Offer::Itself),
            EXCHANGE => {}
            _ => {
                let message = format!("`grant_type` must be client_credentials or {EXCHANGE}");
                return Err(Kind::InvalidRequest.refuse("unsupported_grant_type", message));
            }
        }
        if self.optional("actor_token")?.is_some() {
            return Err(invalid("the hub takes no `actor_token`; delegate a credential instead"));
        }
        let is = |kind: &str, names: &[&str]| {
            kind.strip_prefix(TOKEN_TYPE).is_some_and(|name| names.contains(&name))
        };
        if self
            .optional("requested_token_type")?
            .is_some_and(|kind| !is(kind, &["access_token", "jwt"]))
        {
            return Err(invalid("the hub issues only access tokens"));
        }
        let token = self.required("subject_token")?.trim().into();
        match self.required("subject_token_type")? {
            PRESENTATION => Ok(Offer::Presentation(token)),
            kind if is(kind, &["access_token", "id_token", "jwt"]) => Ok(Offer::Token(token)),
            _ => Err(invalid(format!(
                "`subject_token_type` must be {TOKEN_TYPE}access_token, id_token or jwt, or {PRESENTATION}"
            ))),
        }
    }

    /// The agents that `scope`, `resource` and `audience` ask for, if they name any.
    fn agents(&self, Front { hub, site }: &Front) -> Result<Option<Vec<String>>> {
        let mut targets = Vec::new();
        for target in self.all("resource").chain(self.all("audience")) {
            let url = target.trim_end_matches('/');
            // An MCP client names the endpoint, as it was given it.
            let base = site.target(url.split('/').nth(2), "");
            match url.strip_prefix(&base).map(|path| (path, path.strip_prefix("/agents/"))) {
                Some((_, Some(agent))) => targets.push(agent.strip_suffix("/mcp").unwrap_or(agent)),
                Some(("" | "/mcp", _)) => {}
                _ if target == hub.keys.did.as_str() => {}
                _ => {
                    let message =
                        format!("{} is neither {} nor one of its agents", quote(target), site.url);
                    return Err(Kind::InvalidRequest.refuse("invalid_target", message));
                }
            }
        }
        let scope: Vec<_> =
            self.optional("scope")?.into_iter().flat_map(str::split_whitespace).collect();
        if !targets.is_empty()
            && let Some(agent) = scope.iter().find(|agent| !targets.contains(agent))
        {
            let message = format!("{} is in `scope`, and is not a `resource`", quote(agent));
            return Err(Kind::InvalidRequest.refuse("invalid_scope", message));
        }
        let asked = [scope, targets].into_iter().find(|agents| !agents.is_empty());
        Ok(asked.map(|agents| agents.into_iter().map(String::from).collect()))
    }
}

//! What a browser must show before a request reaches the operator's API, and what every reply says
//! about how it may be used.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use bytes::Bytes;
use futures_util::StreamExt;
use http::{HeaderMap, HeaderValue, header};
use hyper::body::Body as _;
use serde::Deserialize;
use serde_json::{Value, json};

use super::sessions::{Proof, Session, random};
use super::{Right, assets, oidc};
use crate::config::is_loopback;
use crate::hub::Hub;
use crate::log::Event;
use crate::refusal::{Kind, Refusal, Result};
use crate::server::Reloader;
use crate::telemetry::metrics;

pub(crate) const CSRF: &str = "lazaret-csrf";
const LARGEST_SIGN_IN: usize = 1024;
const SIGN_IN_DEADLINE: Duration = Duration::from_secs(30);

const EVERY_REPLY: [(&str, &str); 7] = [
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
         connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
         require-trusted-types-for 'script'; trusted-types 'none'",
    ),
    ("x-content-type-options", "nosniff"),
    ("x-frame-options", "DENY"),
    // With `no-referrer`, a browser would send its own origin as `null`.
    ("referrer-policy", "same-origin"),
    ("cross-origin-opener-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
    ("cache-control", "no-store"),
];

#[derive(Debug)]
pub(super) struct Gate {
    pub(super) hub: Arc<Hub>,
    pub(super) reloader: Arc<Reloader>,
    pub(super) url: String,
    port: u16,
    pub(super) oidc: oidc::Client,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SignIn {
    code: String,
}

pub(super) fn router(
    hub: Arc<Hub>,
    reloader: Arc<Reloader>,
    url: &str,
    port: u16,
) -> Result<Router> {
    let api = crate::operator::for_console(hub.clone(), &reloader);
    let gate = Arc::new(Gate { hub, reloader, url: url.into(), port, oidc: oidc::Client::new()? });
    let own = Router::new()
        .route("/session", get(session).post(sign_in).delete(sign_out))
        .route("/oidc/start", get(oidc::start))
        .route(oidc::CALLBACK, get(oidc::callback))
        .with_state(gate.clone());
    let api =
        Router::new().fallback_service(api.layer(from_fn_with_state(gate.clone(), signed_in)));
    Ok(own.merge(assets::routes()).merge(api).layer(from_fn_with_state(gate, same_origin)))
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}

impl Gate {
    fn is_https(&self) -> bool {
        self.url.starts_with("https:")
    }

    /// Hubs on one host share a browser's cookies, so on loopback each has names of its own.
    fn cookie_name(&self, end: &str) -> String {
        match self.is_https() && self.reloader.site().config.operators.public_url.is_some() {
            true => format!("__Host-lazaret{end}"),
            false => format!("lazaret-{}{end}", self.port),
        }
    }

    /// Each of that name, since a neighbour on this host can add one.
    pub(super) fn cookies<'a>(
        &self,
        headers: &'a HeaderMap,
        end: &str,
    ) -> impl Iterator<Item = &'a str> + use<'a> {
        let lines = headers.get_all(header::COOKIE).iter();
        let pairs = lines.flat_map(|line| line.as_bytes().split(|byte| *byte == b';'));
        let pairs = pairs.filter_map(|pair| str::from_utf8(pair).ok()?.trim().split_once('='));
        let wanted = self.cookie_name(end);
        pairs.filter(move |(name, _)| *name == wanted).map(|(_, value)| value)
    }

    pub(super) fn set_cookie(
        &self,
        (end, same_site): (&str, &str),
        value: &str,
        lasts: Duration,
    ) -> [(header::HeaderName, String); 1] {
        let (name, age) = (self.cookie_name(end), lasts.as_secs());
        let secure = if self.is_https() { "; Secure" } else { "" };
        let rules = format!("Path=/; HttpOnly; SameSite={same_site}; Max-Age={age}{secure}");
        [(header::SET_COOKIE, format!("{name}={value}; {rules}"))]
    }

    fn session(&self, headers: &HeaderMap) -> Result<Session> {
        let (site, token) = (self.reloader.site(), text(headers, CSRF).unwrap_or_default());
        let oidc = site.config.operators.oidc.as_ref();
        let find = |cookie| self.hub.console.sessions.find(Proof { cookie, token }, oidc);
        self.cookies(headers, "").find_map(find).ok_or_else(|| {
            let message = "sign in first; `lazaret console` prints a link";
            Kind::Unauthenticated.refuse("not_signed_in", message)
        })
    }

    /// The origin of the console's pages, if a request for this `Host` is one for the console. Any
    /// other name may be an attacker's that resolves to this address.
    fn origin(&self, host: &str) -> Option<String> {
        let (site, scheme) = (self.reloader.site(), if self.is_https() { "https" } else { "http" });
        let named = url::Url::parse(&format!("{scheme}://{host}")).ok();
        let origin = named.as_ref().map(|url| url.origin().ascii_serialization());
        match &site.config.operators {
            settings if settings.behind_proxy => Some(self.url.clone()),
            settings if settings.public_url.is_some() => origin.filter(|it| *it == self.url),
            // On any port, since a tunnel may lead here.
            _ => origin.filter(|_| named.is_some_and(|url| is_loopback(&url))),
        }
    }

    fn check_origin(&self, request: &Request) -> Result<()> {
        let headers = request.headers();
        let host = request.uri().authority().map(|it| it.as_str()).or(text(headers, "host"));
        let own = self.origin(host.unwrap_or_default()).ok_or_else(|| {
            Kind::Forbidden.refuse("wrong_host", format!("the console is at {}", self.url))
        })?;
        match text(headers, "origin") {
            None if request.method().is_safe() => Ok(()),
            Some(origin) if origin == own => Ok(()),
            _ => Err(Kind::Forbidden.refuse("wrong_origin", format!("only {own} may ask this"))),
        }
    }
}

async fn same_origin(State(gate): State<Arc<Gate>>, request: Request, next: Next) -> Response {
    let mut response = match gate.check_origin(&request) {
        Ok(()) => next.run(request).await,
        Err(refusal) => refusal.into_response(),
    };
    let pinned = gate.is_https().then_some(("strict-transport-security", "max-age=31536000"));
    for (name, value) in EVERY_REPLY.into_iter().chain(pinned) {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    // It would have a browser ask for a partner's credential.
    response.headers_mut().remove(header::WWW_AUTHENTICATE);
    response
}

async fn signed_in(
    State(gate): State<Arc<Gate>>,
    request: Request,
    next: Next,
) -> Result<Response> {
    let session = gate.session(request.headers())?;
    let mut request = crate::server::listener::keep(request).await?;
    request.headers_mut().remove(header::COOKIE);
    request.headers_mut().remove(CSRF);
    request.extensions_mut().insert(session.operator.clone());
    // Neither what it sends nor what it is told may outlast it.
    let until_over = |body: Body| match body.size_hint().exact() {
        Some(_) => body,
        None => {
            let ended = std::io::Error::other("the session has ended");
            let (chunks, over) = (body.into_data_stream(), Box::pin(session.clone().over()));
            Body::from_stream(futures_util::stream::unfold(
                Some((chunks, over, ended)),
                async |state| {
                    let (mut chunks, mut over, ended) = state?;
                    tokio::select! {
                        biased;
                        () = &mut over => Some((Err(axum::Error::new(ended)), None)),
                        chunk = chunks.next() => Some((chunk?, Some((chunks, over, ended)))),
                    }
                },
            ))
        }
    };
    let request = request.map(|body| until_over(Body::from_stream(body.into_data_stream())));
    Ok(next.run(request).await.map(until_over))
}

fn describe(session: &Session) -> Value {
    let rights = Right::OF_ROLES.into_iter().filter(|right| session.operator.has(*right));
    json!({ "operator": session.shown(), "rights": rights.collect::<Vec<_>>() })
}

/// Who is signed in, or else how one can be.
async fn session(State(gate): State<Arc<Gate>>, headers: HeaderMap) -> Json<Value> {
    let oidc = gate.reloader.site().config.operators.oidc.is_some();
    Json(json!({ "session": gate.session(&headers).ok().as_ref().map(describe), "oidc": oidc }))
}

async fn sign_in(State(gate): State<Arc<Gate>>, request: Request) -> Result<impl IntoResponse> {
    let reading = axum::body::to_bytes(request.into_body(), LARGEST_SIGN_IN);
    let body = tokio::time::timeout(SIGN_IN_DEADLINE, reading).await;
    let body: Bytes = body.map_err(Refusal::invalid_params)?.map_err(Refusal::invalid_params)?;
    let SignIn { code } = lazaret_identity::json::parse(&body).map_err(Refusal::invalid_params)?;
    let (cookie, token) = (random()?, random()?);
    let lasts = gate.reloader.site().config.operators.session.0;
    let proof = Proof { cookie: &cookie, token: &token };
    let session = gate.hub.console.sessions.redeem(&code, proof, lasts);
    metrics::signed_in(session.is_ok());
    let session = session?;
    let entry = Event::SignIn { operator: &session.operator, verdict: "allow" }.entry()?;
    gate.hub.store.log(entry).await.inspect_err(|_| session.sign_out())?;
    let answer = json!({ "session": describe(&session), "token": token });
    Ok((gate.set_cookie(("", "Strict"), &cookie, lasts), Json(answer)))
}

async fn sign_out(State(gate): State<Arc<Gate>>, headers: HeaderMap) -> Result<impl IntoResponse> {
    let session = gate.session(&headers)?;
    session.sign_out();
    // It has ended either way, and the store has reported its own failure.
    let _ = gate.hub.store.log(Event::SignOut { operator: &session.operator }.entry()?).await;
    Ok((gate.set_cookie(("", "Strict"), "", Duration::ZERO), Json(json!({}))))
}

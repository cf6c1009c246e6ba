//! The partners' routes. They only translate: every rule lives in admission and tasks.

mod a2a;
mod access;
mod acp;
mod anp;
mod evidence;
mod incoming;
mod mcp;
mod oauth;
mod parsed;
mod plain;
pub(crate) mod problem;
mod provenance;
mod submissions;

use std::sync::Arc;

use axum::Router;
use axum::extract::{FromRef, Request};
use axum::routing::{MethodRouter, get, post};
use serde_json::{Value, json};
use tokio::sync::watch;

pub(crate) use a2a::{grpc_card, grpc_refusal, is_grpc, serve_card, signed_card, unframe};

use crate::agents::Site;
use crate::hub::Hub;
use crate::refusal::Kind;

#[derive(Debug, Clone)]
struct Reloading {
    hub: Arc<Hub>,
    site: watch::Receiver<Arc<Site>>,
}

/// What a route can reach: the hub, under the configuration that held when the request came.
#[derive(Debug, Clone)]
pub(crate) struct Front {
    hub: Arc<Hub>,
    site: Arc<Site>,
}

impl FromRef<Reloading> for Front {
    fn from_ref(Reloading { hub, site }: &Reloading) -> Self {
        Self { hub: hub.clone(), site: site.borrow().clone() }
    }
}

/// The routes that an agent has for a sandbox too.
fn of_an_agent() -> Vec<(&'static str, MethodRouter<Reloading>)> {
    vec![
        ("POST /agents/{agent}", post(a2a::jsonrpc)),
        ("POST /agents/{agent}/", post(a2a::jsonrpc)),
        ("GET /agents/{agent}/.well-known/agent-card.json", get(a2a::card)),
        ("* /agents/{agent}/{*rest}", axum::routing::any(a2a::rest)),
    ]
}

/// Every route. The router is built from nothing else, so [`inventory`] misses none.
fn routes() -> Vec<(&'static str, MethodRouter<Reloading>)> {
    let mut routes = vec![
        ("GET /healthz", get(health)),
        ("GET /.well-known/agent-card.json", get(a2a::card)),
        ("POST /.well-known/lazaret/evidence", post(evidence::prove)),
        ("POST /", post(a2a::jsonrpc)),
        ("POST /lf.a2a.v1.A2AService/{method}", post(a2a::grpc)),
        ("GET /agents", get(a2a::directory)),
        ("POST /agents/{agent}/lf.a2a.v1.A2AService/{method}", post(a2a::grpc)),
    ];
    routes.extend(of_an_agent().into_iter().chain(provenance::routes()));
    routes.extend(anp::routes().into_iter().chain(acp::routes()).chain(mcp::routes()));
    routes.extend(access::routes().into_iter().chain(submissions::routes()));
    routes
}

/// A replica that has lost its database asks not to be sent requests.
async fn health(
    axum::extract::State(front): axum::extract::State<Front>,
) -> crate::refusal::Result<&'static str> {
    front.hub.store.is_current().then_some("ok\n").ok_or_else(crate::refusal::store_unavailable)
}

/// The routes and A2A methods, for the test that tries each of them without the right to.
pub(crate) fn inventory() -> Value {
    let routes: Vec<_> = routes().into_iter().map(|(route, _)| route).collect();
    json!({ "routes": routes, "methods": a2a::inventory() })
}

fn serving(routes: Vec<(&str, MethodRouter<Reloading>)>, state: Reloading) -> Router {
    let add = |router: Router<_>, (route, handler): (&str, _)| {
        router.route(route.split_once(' ').map_or(route, |(_, path)| path), handler)
    };
    (routes.into_iter().fold(Router::new(), add))
        .fallback(async || Kind::NotFound.refuse("not_found", "an agent lives at /agents/NAME/"))
        .with_state(state)
}

/// Where sandboxes' calls of other agents go.
pub(crate) fn for_calls(hub: Arc<Hub>, site: watch::Receiver<Arc<Site>>) -> Router {
    serving(of_an_agent(), Reloading { hub, site })
}

pub(crate) fn router(hub: Arc<Hub>, site: watch::Receiver<Arc<Site>>) -> Router {
    let routes = serving(routes(), Reloading { hub, site: site.clone() });
    let without_prefix =
        move |request| std::future::ready(strip_prefix(site.borrow().prefix(), request));
    Router::new().fallback_service(routes).layer(axum::middleware::map_request(without_prefix))
}

fn strip_prefix(prefix: &str, mut request: Request) -> Request {
    if prefix.is_empty() {
        return request;
    }
    // RFC 8414 and RFC 9728 put the path after their own.
    for own in [oauth::METADATA, mcp::METADATA] {
        let rest = request.uri().path().strip_prefix(own).and_then(|end| end.strip_prefix(prefix));
        let rest = rest.filter(|rest| rest.is_empty() || rest.starts_with('/'));
        if let Some(uri) = rest.and_then(|rest| format!("{own}{rest}").parse().ok()) {
            *request.uri_mut() = uri;
        }
    }
    let rest = request.uri().path_and_query().and_then(|path| path.as_str().strip_prefix(prefix));
    let rest = rest.filter(|rest| rest.starts_with('/'));
    if let Some(uri) = rest.and_then(|rest| rest.parse().ok()) {
        *request.uri_mut() = uri;
    }
    request
}

//! Logs what the operator asks of the hub, and which Unix user asked, before it is done.

use axum::extract::connect_info::Connected;
use axum::extract::{ConnectInfo, Request, State};
use axum::middleware::Next;
use axum::response::Response;
use axum::serve::IncomingStream;
use http::Method;
use tokio::net::UnixListener;

use super::Door;
use crate::log::Event;
use crate::refusal::Result;
use crate::text;

#[derive(Debug, Clone, Copy)]
pub(super) struct User(pub(super) Option<u32>);

impl Connected<IncomingStream<'_, UnixListener>> for User {
    fn connect_info(stream: IncomingStream<'_, UnixListener>) -> Self {
        Self(stream.io().peer_cred().ok().map(|peer| peer.uid()))
    }
}

/// Whether it may change something, or shows a payload or its salt.
fn is_logged(method: &Method, path: &str) -> bool {
    let is_revealing = path.starts_with("/v1/approvals/") || path.ends_with("/receipt");
    method != Method::GET || is_revealing
}

pub(super) async fn record(
    State(Door { hub, is_forwarded, .. }): State<Door>,
    ConnectInfo(User(user)): ConnectInfo<User>,
    request: Request,
    next: Next,
) -> Result<Response> {
    let (method, path) = (request.method(), text::cut(request.uri().path()));
    if !is_forwarded && is_logged(method, &path) {
        hub.store
            .log(Event::Operator { method: method.as_str(), path: &path, user }.entry()?)
            .await?;
    }
    Ok(next.run(request).await)
}

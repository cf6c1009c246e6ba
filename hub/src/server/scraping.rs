//! The listener for Prometheus, which serves `/metrics` and nothing else.

use std::sync::Arc;

use axum::Router;
use axum::routing::get;
use http::{HeaderMap, header};
use lazaret_provenance::Hash;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use super::{Reloader, listener};
use crate::hub::Hub;
use crate::refusal::{Kind, Result};

const MOST_CONNECTIONS: usize = 64;

async fn check_token(hub: &Hub, name: &str, headers: &HeaderMap) -> Result<()> {
    let given = headers.get(header::AUTHORIZATION).and_then(|it| it.as_bytes().split_at_checked(7));
    let given = given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer "));
    // Hashes are compared, so the time that takes tells nothing.
    match given.zip(hub.secrets.get(name).await?) {
        Some(((_, given), token)) if Hash::of(&[given]) == Hash::of(&[&token]) => Ok(()),
        _ => Err(Kind::Unauthenticated
            .refuse("invalid_token", "send the value of `metrics.secret` as a bearer token")),
    }
}

/// Serves for as long as it is polled.
pub(super) async fn serve(hub: Arc<Hub>, reloader: Arc<Reloader>, socket: TcpListener) {
    let scrape = async move |headers: HeaderMap| -> Result<_> {
        let config = reloader.site().config.clone();
        if let Some(name) = config.metrics.as_ref().and_then(|it| it.secret.as_ref()) {
            check_token(&hub, name, &headers).await?;
        }
        Ok(crate::operator::scrape(hub, &reloader).await)
    };
    let router = Router::new().route("/metrics", get(scrape));
    listener::serve(socket, || None, router, MOST_CONNECTIONS, CancellationToken::new()).await;
}

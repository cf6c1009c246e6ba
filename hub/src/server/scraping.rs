//! The listener for Prometheus, which serves `/metrics` and nothing else.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::Router;
use axum::routing::get;
use http::{HeaderMap, header};
use lazaret_provenance::Hash;
use tokio::net::TcpListener;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::{Reloader, listener};
use crate::hub::Hub;
use crate::locked::Locked;
use crate::refusal::{Kind, Result};

const MOST_CONNECTIONS: usize = 64;
const PATIENCE: Duration = Duration::from_secs(1);

/// The hash of each secret as it was last read. It stands in while the store is away, which is when
/// the metrics are needed most.
#[derive(Default)]
struct Tokens(Mutex<HashMap<String, Option<Hash>>>);

impl Tokens {
    async fn check(&self, hub: &Hub, name: &str, headers: &HeaderMap) -> Result<()> {
        // A token in a file or in Vault is revoked by making it unreadable, so nothing stands in for it.
        let read = match hub.secrets.is_stored(name)? {
            true => timeout(PATIENCE, hub.secrets.get(name)).await.ok().and_then(Result::ok),
            false => Some(hub.secrets.get(name).await?),
        };
        let mut known = self.0.locked();
        if let Some(token) = read {
            known.insert(name.into(), token.map(|token| Hash::of(&[&token])));
        }
        let given =
            headers.get(header::AUTHORIZATION).and_then(|it| it.as_bytes().split_at_checked(7));
        let given = given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer "));
        // Hashes are compared, so the time that takes tells nothing.
        match given.zip(known.get(name).copied().flatten()) {
            Some(((_, given), token)) if Hash::of(&[given]) == token => Ok(()),
            _ => Err(Kind::Unauthenticated
                .refuse("invalid_token", "send the value of `metrics.secret` as a bearer token")),
        }
    }
}

/// Serves for as long as it is polled.
pub(super) async fn serve(hub: Arc<Hub>, reloader: Arc<Reloader>, socket: TcpListener) {
    let tokens = Arc::new(Tokens::default());
    let scrape = async move |headers: HeaderMap| -> Result<_> {
        let config = reloader.site().config.clone();
        if let Some(name) = config.metrics.as_ref().and_then(|it| it.secret.as_ref()) {
            tokens.check(&hub, name, &headers).await?;
        }
        Ok(crate::operator::scrape(hub, &reloader).await)
    };
    let router = Router::new().route("/metrics", get(scrape));
    listener::serve(
        socket,
        || None,
        router,
        listener::Room::of(MOST_CONNECTIONS),
        CancellationToken::new(),
    )
    .await;
}

//! `lazaret connect`: serves a proxy for a partner's clients, or a front for its server.

use std::net::SocketAddr;

use clap::Args;
use clap::builder::Resettable;
use lazaret_identity::Did;
use serde_json::json;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use url::Url;

use super::access::{Access, Attestation, split};
use super::output::Output;
use crate::mutual::Prover;
use crate::partner::{Front, Proxy, read_key};
use crate::refusal::{Kind, Refusal, Result};
use crate::server::{Stop, listener};

#[derive(Debug, Args)]
#[command(
    mut_arg("key", |key| key.required(true).requires(Resettable::Reset)),
    mut_arg("credential", |credential| credential.required_unless_present("for_hub"))
)]
pub(super) struct Connect {
    /// The hub's address, or one agent's to serve that agent alone. With --for-hub, your server's
    url: Url,
    /// Stand in front of an A2A server: attest to this hub, and pass on only what it has sealed
    #[arg(long, value_name = "DID", requires = "attest")]
    #[arg(conflicts_with_all = ["credential", "key_id", "ca", "hub_policy"])]
    for_hub: Option<Did>,
    /// With --for-hub: the URL is the endpoint of an MCP server
    #[arg(long, requires = "for_hub")]
    mcp: bool,
    /// Where clients reach the proxy
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:7421")]
    listen: SocketAddr,
    /// Allow an address off loopback, which clients reach at this URL. All of them act as you
    #[arg(long, value_name = "URL")]
    expose: Option<Url>,
    #[command(flatten)]
    access: Access,
    #[command(flatten)]
    attestation: Attestation,
}

impl Connect {
    pub(super) async fn run(self, output: Output) -> Result<()> {
        const MOST_CONNECTIONS: usize = 512;
        if !self.listen.ip().is_loopback() && self.expose.is_none() {
            let message = match self.for_hub {
                Some(_) => "the card needs an address; to listen off loopback, add `--expose URL`",
                None => {
                    "whoever reaches the proxy acts as you; to listen off loopback, add `--expose URL`"
                }
            };
            return Err(Kind::Usage.refuse("not_loopback", message));
        }
        let cannot_listen = |error| {
            Kind::Failed
                .refuse("cannot_listen", format!("cannot listen on {}: {error}", self.listen))
        };
        let socket = TcpListener::bind(self.listen).await.map_err(cannot_listen)?;
        let local = format!("http://{}", socket.local_addr().map_err(cannot_listen)?);
        let url =
            self.expose.clone().map_or_else(|| local.parse().map_err(Refusal::internal), Ok)?;
        let shown = url.as_str().trim_end_matches('/').to_owned();
        let (router, ready) = match &self.for_hub {
            Some(hub) => (
                self.front(hub, &shown).await?,
                format!("attesting for {}; the hub's `url` for it is {shown}", self.url),
            ),
            None => {
                let (hub, agent) = split(&self.url).unzip();
                let hub = hub.unwrap_or(self.url);
                let (session, attester) =
                    (self.access.open(&hub).await?, self.attestation.attester()?);
                (
                    Proxy::open(session, agent, attester, url).await?,
                    format!("connected to {hub}; point A2A clients at {shown}"),
                )
            }
        };

        let mut stop = Stop::catch()?;
        output.ready(&json!({ "url": shown }), ready);
        let router = router.layer(axum::middleware::map_request(listener::keep));
        let room = listener::Room::of(MOST_CONNECTIONS);
        tokio::select! {
            () = listener::serve(socket, || None, router, room, CancellationToken::new()) => {}
            () = stop.requested() => {}
        }
        Ok(())
    }

    async fn front(&self, hub: &Did, url: &str) -> Result<axum::Router> {
        let (Some(key), Some(platform), Some(attester)) =
            (&self.access.key, self.attestation.attest, self.attestation.attester()?)
        else {
            return Err(Kind::Usage.refuse("usage", "`--for-hub` needs `--key` and `--attest`"));
        };
        let (key, prover) = (read_key(key)?, Prover::open(attester, platform).await?);
        Front::open(&self.url, self.mcp, hub.clone(), key, prover, url.into()).await
    }
}

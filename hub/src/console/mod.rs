//! The web console, on the operators' listener: its pages, who is signed in, and the gate between a
//! browser and the operator's API.

mod assets;
mod gate;
mod oidc;
mod roles;
mod sessions;

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use chrono::{DateTime, Utc};
use tokio::net::TcpListener;
use tokio::sync::{Notify, SetOnce};
use tokio_util::sync::CancellationToken;

pub(crate) use gate::CSRF;
pub(crate) use roles::{Operator, Right, Role};
pub(crate) use sessions::SignedIn;

use crate::hub::Hub;
use crate::refusal::{Refusal, Result};
use crate::server::{Reloader, bind, listener};

const MOST_CONNECTIONS: usize = 1024;

#[derive(Debug, Default)]
pub(crate) struct Console {
    pub(crate) sessions: sessions::Sessions,
    /// With no slash at its end, once it is being served.
    url: SetOnce<Result<String>>,
    wanted: Notify,
}

impl Console {
    /// A link that signs its first user in, and when it expires.
    pub(crate) async fn link(&self, operator: Operator) -> Result<(String, DateTime<Utc>)> {
        self.wanted.notify_one();
        let url = self.url.wait().await.clone()?;
        let (code, expires) = self.sessions.invite(operator, None)?;
        // A browser sends no fragment, so no proxy's log gets the code.
        Ok((format!("{url}/#code={code}"), expires))
    }
}

/// The address that browsers use for a listener at `bound`.
pub(crate) fn url(config: &crate::config::Config, bound: SocketAddr) -> String {
    match &config.operators.public_url {
        Some(url) => url.origin().ascii_serialization(),
        None if config.operators.tls.is_some() => format!("https://{bound}"),
        None => format!("http://{bound}"),
    }
}

/// Serves for as long as it is polled. With no `socket`, it opens one when a link is first asked for.
pub(crate) async fn serve(
    hub: Arc<Hub>,
    reloader: Arc<Reloader>,
    socket: Option<(TcpListener, SocketAddr)>,
) {
    let opened = match socket {
        Some(socket) => Ok(socket),
        None => {
            hub.console.wanted.notified().await;
            bind((Ipv4Addr::LOCALHOST, 0).into(), "operators.listen").await
        }
    };
    let opened = opened.and_then(|(socket, bound)| {
        let url = url(&reloader.site().config, bound);
        Ok::<_, Refusal>((
            socket,
            gate::router(hub.clone(), reloader.clone(), &url, bound.port())?,
            url,
        ))
    });
    let _ = hub.console.url.set(opened.as_ref().map(|(.., url)| url.clone()).map_err(Clone::clone));
    let Ok((socket, router, _)) = opened else { return };
    let tls = || reloader.operators_tls();
    let serving = listener::serve(
        socket,
        tls,
        router,
        listener::Room::of(MOST_CONNECTIONS),
        CancellationToken::new(),
    );
    let following = async {
        let mut changes = hub.admission.changes();
        loop {
            hub.console.sessions.follow(changes.borrow_and_update().operators.oidc.as_ref());
            if changes.changed().await.is_err() {
                return;
            }
        }
    };
    tokio::join!(serving, following);
}

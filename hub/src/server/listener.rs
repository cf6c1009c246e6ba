//! Accepts connections and serves HTTP/1.1 and HTTP/2 on them, within a [`Room`] and deadlines.

mod line;
mod metering;
mod room;
mod shares;

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::Request;
use futures_util::TryFutureExt;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use metering::{Reply, Socket};
use room::Connection;
pub(crate) use room::{Room, Ticket};
pub(crate) use shares::Share;

use crate::providers::ClientChain;
use crate::refusal::Result;

const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(10);
/// How long a connection may go without a whole request head. It is longer than the minute for
/// which load balancers reuse theirs.
const IDLE: Duration = Duration::from_secs(75);
/// And how long it then has to close by itself.
const PARTING: Duration = Duration::from_secs(2);
/// gRPC has no other way to keep a quiet stream open through whatever lies between.
const PING: Duration = Duration::from_secs(15);
const LARGEST_HEAD: usize = 64 * 1024;
const MOST_STREAMS: u32 = 200;
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

/// Serves until `closing` is cancelled, and then until the requests in flight are answered.
/// Dropping the future ends every connection at once.
pub(crate) async fn serve(
    listener: TcpListener,
    tls: impl Fn() -> Option<TlsAcceptor>,
    router: Router,
    room: Arc<Room>,
    closing: CancellationToken,
) {
    let mut connections = JoinSet::new();
    while let Some(accepted) = closing.run_until_cancelled(listener.accept()).await {
        while connections.try_join_next().is_some() {}
        let stream = match accepted {
            Ok((stream, _)) => stream,
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                sleep(ACCEPT_BACKOFF).await;
                continue;
            }
        };
        // Events are small and should leave at once. Without this they only leave later.
        let _ = stream.set_nodelay(true);
        let (tls, router, closing) = (tls(), router.clone(), closing.clone());
        let connection = room.enter();
        let (stream, oust) = (Socket::new(stream, connection.clone()), connection.oust.clone());
        let Some(tls) = tls else {
            connections.spawn(converse(stream, None, connection, router, closing));
            continue;
        };
        connections.spawn(async move {
            let shaken = tokio::select! {
                shaken = timeout(HANDSHAKE_DEADLINE, tls.accept(stream)) => shaken,
                () = oust.notified() => return,
            };
            let Ok(Ok(stream)) = shaken.map(|stream| stream.map(Box::new)) else { return };
            let chain = stream.get_ref().1.peer_certificates().and_then(ClientChain::of);
            converse(stream, chain, connection, router, closing).await;
        });
    }
    drop(listener);
    while connections.join_next().await.is_some() {}
}

/// For a listener whose callers are all alike: keeps a request's connection from being closed for room.
pub(crate) async fn keep(request: Request) -> Result<Request> {
    let ticket = request.extensions().get::<Ticket>();
    ticket.map_or(Ok(()), |ticket| ticket.admit("")).map(|()| request)
}

async fn converse(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    chain: Option<ClientChain>,
    connection: Arc<Connection>,
    router: Router,
    closing: CancellationToken,
) {
    let (router, counting) = (TowerToHyperService::new(router), connection.clone());
    let service = service_fn(move |mut request: http::Request<_>| {
        if let Some(chain) = &chain {
            request.extensions_mut().insert(chain.clone());
        }
        let ticket = counting.ticket();
        request.extensions_mut().insert(ticket.clone());
        router.call(request).map_ok(|response| response.map(|body| Reply(body, ticket)))
    });
    let mut builder = Builder::new(TokioExecutor::new());
    builder.http1().max_buf_size(LARGEST_HEAD);
    builder
        .http2()
        .timer(TokioTimer::new())
        .keep_alive_interval(PING)
        .max_concurrent_streams(MOST_STREAMS)
        .max_header_list_size(LARGEST_HEAD as u32);
    let mut serving = std::pin::pin!(builder.serve_connection(TokioIo::new(stream), service));
    for (patience, is_open) in [(IDLE, true), (PARTING, false)] {
        // A peer's broken connection is its own business.
        tokio::select! {
            biased;
            () = connection.oust.notified() => return,
            _ = serving.as_mut() => return,
            () = connection.idle_for(patience) => {}
            () = closing.cancelled(), if is_open => {}
        }
        serving.as_mut().graceful_shutdown();
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    async fn reply_to(sent: &[u8], pause: Duration) -> String {
        let slow = async || {
            sleep(10 * IDLE).await;
            "late"
        };
        let long = axum::routing::get(async || "long".repeat(9999) + "end");
        let router = Router::new().route("/long", long).fallback(slow);
        let ((mut client, server), connection) = (tokio::io::duplex(4096), Room::of(1).enter());
        let server = Socket::new(server, connection.clone());
        tokio::spawn(converse(server, None, connection, router, CancellationToken::new()));
        client.write_all(sent).await.unwrap();
        sleep(pause).await;
        let mut reply = String::new();
        timeout(20 * IDLE, client.read_to_string(&mut reply)).await.unwrap().unwrap();
        reply
    }

    #[tokio::test(start_paused = true)]
    async fn a_stalled_client_is_dropped_and_a_slow_answer_is_not() {
        for stalled in ["", "P", "GET / HTTP/1.1\r\nHost: a"] {
            assert_eq!(reply_to(stalled.as_bytes(), Duration::ZERO).await, "");
        }
        assert!(
            reply_to(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n", Duration::ZERO).await.ends_with("late")
        );
    }

    #[tokio::test(start_paused = true)]
    async fn a_reader_that_stops_is_dropped_and_one_that_pauses_is_not() {
        let request = b"GET /long HTTP/1.1\r\nHost: a\r\n\r\n";
        assert!(reply_to(request, metering::STALL - PARTING).await.ends_with("end"));
        assert!(!reply_to(request, metering::STALL + PARTING).await.ends_with("end"));
    }
}

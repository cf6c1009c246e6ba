//! Accepts connections and serves HTTP/1.1 and HTTP/2 on them, bounded in number and idle time.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use http_body_util::BodyExt;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use crate::providers::ClientChain;

const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(10);
/// How long a connection may go without a whole request head. It is longer than the minute for
/// which load balancers reuse theirs.
const IDLE: Duration = Duration::from_secs(75);
/// gRPC has no other way to keep a quiet stream open through whatever lies between.
const PING: Duration = Duration::from_secs(15);
const LARGEST_HEAD: usize = 64 * 1024;
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

/// Serves until `closing` is cancelled, and then until the requests in flight are answered.
/// Dropping the future ends every connection at once.
pub(crate) async fn serve(
    listener: TcpListener,
    tls: impl Fn() -> Option<TlsAcceptor>,
    router: Router,
    most: usize,
    closing: CancellationToken,
) {
    let (room, mut connections) = (Arc::new(Semaphore::new(most)), JoinSet::new());
    let accept = async || (room.clone().acquire_owned().await, listener.accept().await);
    while let Some((place, accepted)) = closing.run_until_cancelled(accept()).await {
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
        connections.spawn(async move {
            let _place = place;
            match tls {
                None => converse(stream, None, router, closing).await,
                Some(tls) => {
                    if let Ok(Ok(stream)) = timeout(HANDSHAKE_DEADLINE, tls.accept(stream)).await {
                        let chain =
                            stream.get_ref().1.peer_certificates().and_then(ClientChain::of);
                        converse(stream, chain, router, closing).await;
                    }
                }
            }
        });
    }
    drop(listener);
    while connections.join_next().await.is_some() {}
}

/// Counts a request until its response has been sent or abandoned.
struct InFlight(watch::Sender<usize>);

impl InFlight {
    fn new(count: &watch::Sender<usize>) -> Self {
        count.send_modify(|count| *count += 1);
        Self(count.clone())
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        self.0.send_modify(|count| *count -= 1);
    }
}

async fn converse(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    chain: Option<ClientChain>,
    router: Router,
    closing: CancellationToken,
) {
    let (count, mut activity) = watch::channel(0);
    let router = TowerToHyperService::new(router);
    let service = service_fn(move |mut request: http::Request<_>| {
        if let Some(chain) = &chain {
            request.extensions_mut().insert(chain.clone());
        }
        let (in_flight, response) = (InFlight::new(&count), router.call(request));
        async move {
            let counted = |body: Body| {
                body.map_err(move |error| {
                    let _held = &in_flight;
                    error
                })
            };
            response.await.map(|response| response.map(counted))
        }
    });
    let mut builder = Builder::new(TokioExecutor::new());
    builder.http1().max_buf_size(LARGEST_HEAD);
    builder
        .http2()
        .timer(TokioTimer::new())
        .keep_alive_interval(PING)
        .max_header_list_size(LARGEST_HEAD as u32);
    let mut connection = std::pin::pin!(builder.serve_connection(TokioIo::new(stream), service));
    let idle = async {
        while activity.wait_for(|count| *count == 0).await.is_ok()
            && timeout(IDLE, activity.changed()).await.is_ok_and(|changed| changed.is_ok())
        {
        }
    };
    // A peer's broken connection is its own business.
    tokio::select! {
        _ = connection.as_mut() => return,
        () = idle => {}
        () = closing.cancelled() => {}
    }
    connection.as_mut().graceful_shutdown();
    let _ = timeout(IDLE, connection).await;
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    async fn reply_to(sent: &[u8]) -> String {
        let slow = async || {
            sleep(10 * IDLE).await;
            "late"
        };
        let (mut client, server) = tokio::io::duplex(4096);
        tokio::spawn(converse(
            server,
            None,
            Router::new().fallback(slow),
            CancellationToken::new(),
        ));
        client.write_all(sent).await.unwrap();
        let mut reply = String::new();
        timeout(20 * IDLE, client.read_to_string(&mut reply)).await.unwrap().unwrap();
        reply
    }

    #[tokio::test(start_paused = true)]
    async fn a_stalled_client_is_dropped_and_a_slow_answer_is_not() {
        for stalled in ["", "P", "GET / HTTP/1.1\r\nHost: a"] {
            assert_eq!(reply_to(stalled.as_bytes()).await, "");
        }
        assert!(reply_to(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n").await.ends_with("late"));
    }
}

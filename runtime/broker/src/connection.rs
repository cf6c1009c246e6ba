//! Unwraps one connection (the proxy protocol, then TLS) down to its HTTP requests.
//!
//! CONNECT and the TLS handshake succeed for any name and contact nobody: the verdict is given on
//! the request inside, where the agent can read the reason. No task is spawned, so that dropping
//! the future ends everything.

use std::convert::Infallible;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, SystemTime};

use http::{Method, Request, Response};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, BufReader};
use tokio_rustls::LazyConfigAcceptor;
use url::Host;

use crate::broker::Agent;
use crate::denial::Denial;
use crate::exchange::Exchange;
use crate::origin::{Scheme, parse_authority, parse_host};
use crate::reply::Body;
use crate::target::Tunnel;
use crate::{Hub, Via};

/// For a TLS handshake, for a request's head, and for the pause between two requests.
const HEAD_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_HEAD_BYTES: usize = 64 * 1024;
const TLS_HANDSHAKE_RECORD: u8 = 0x16;

pub(crate) trait Io: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

pub(crate) async fn serve(agent: &Agent, hub: &impl Hub, via: Via, stream: Box<dyn Io>) {
    let (connect_host, port, stream) = match via {
        Via::Port(port) => (None, port, stream),
        Via::Proxy => match serve_http(agent, hub, None, stream).await {
            Some((host, port, stream)) => (Some(host), port, stream),
            None => return,
        },
    };
    let mut tunnel = Tunnel { scheme: Scheme::Http, port, connect_host, server_name: None };
    match tokio::time::timeout(HEAD_TIMEOUT, open(agent, &mut tunnel, stream)).await {
        Ok(Ok(stream)) => drop(serve_http(agent, hub, Some(&tunnel), stream).await),
        Ok(Err(error)) if is_tls_failure(&error) => {
            let message = format!(
                "the TLS handshake failed ({error}); the program must trust the CA in \
                 SSL_CERT_FILE and accept HTTP/1.1"
            );
            let denial = Denial::new("handshake_failed", message);
            Exchange::new(agent, hub, "CONNECT", tunnel.describe()).deny(denial).await;
        }
        Ok(Err(error)) => tracing::debug!(agent = agent.name, %error, "egress connection broke"),
        Err(_) => tracing::debug!(agent = agent.name, "egress connection stayed silent"),
    }
}

fn is_tls_failure(error: &io::Error) -> bool {
    error.get_ref().is_some_and(|inner| inner.is::<rustls::Error>())
}

/// Terminates TLS if the agent starts it, and notes in `tunnel` what the handshake said.
async fn open(agent: &Agent, tunnel: &mut Tunnel, stream: Box<dyn Io>) -> io::Result<Box<dyn Io>> {
    let mut stream = BufReader::with_capacity(1024, stream);
    if stream.fill_buf().await?.first() != Some(&TLS_HANDSHAKE_RECORD) {
        return Ok(Box::new(stream));
    }
    let handshake = LazyConfigAcceptor::new(rustls::server::Acceptor::default(), stream).await?;
    let server_name = handshake.client_hello().server_name().map(parse_host).transpose();
    tunnel.server_name = server_name.map_err(io::Error::other)?;
    tunnel.scheme = Scheme::Https;
    let hosts = match tunnel.server_name.as_ref().or(tunnel.connect_host.as_ref()) {
        Some(host) => vec![host.clone()],
        // A client sends no name for an IP literal, so cover each one that it could have meant.
        None => {
            let on_port = agent.rules.iter().filter(|rule| rule.port() == tunnel.port);
            let mut hosts = vec![Host::Ipv4(Ipv4Addr::LOCALHOST), Host::Ipv6(Ipv6Addr::LOCALHOST)];
            hosts.extend(on_port.map(|rule| rule.host().clone()));
            hosts.retain(|host| !matches!(host, Host::Domain(_)));
            hosts.sort();
            hosts.dedup();
            hosts
        }
    };
    let config = agent.authority.server(hosts, SystemTime::now()).map_err(io::Error::other)?;
    Ok(Box::new(handshake.into_stream(config).await?))
}

/// Answers requests until the connection closes or, outside a tunnel, a CONNECT takes it over.
async fn serve_http(
    agent: &Agent,
    hub: &impl Hub,
    tunnel: Option<&Tunnel>,
    stream: Box<dyn Io>,
) -> Option<(Host, u16, Box<dyn Io>)> {
    let connect = Mutex::new(None);
    let service = service_fn(|request: Request<Incoming>| {
        let connect = &connect;
        async move {
            let reply = match connect_target(&request).filter(|_| tunnel.is_none()) {
                Some((host, port)) => {
                    *connect.lock().unwrap_or_else(PoisonError::into_inner) =
                        Some((host, port, hyper::upgrade::on(request)));
                    Response::new(Body::default())
                }
                None => {
                    let place = tunnel.map(Tunnel::describe).unwrap_or_default();
                    let exchange = Exchange::new(agent, hub, request.method().as_str(), place);
                    exchange.answer(tunnel, request).await
                }
            };
            Ok::<_, Infallible>(reply)
        }
    });
    let served = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(HEAD_TIMEOUT)
        .max_buf_size(MAX_HEAD_BYTES)
        .serve_connection(TokioIo::new(stream), service)
        .with_upgrades()
        .await;
    match served {
        Err(error) if error.is_parse() => {
            let message = format!("only HTTP/1 is carried, and this is unreadable: {error}");
            let place = tunnel.map(Tunnel::describe).unwrap_or_default();
            Exchange::new(agent, hub, "CONNECT", place).deny(Denial::malformed(message)).await;
            None
        }
        Err(error) => {
            tracing::debug!(agent = agent.name, %error, "egress connection broke");
            None
        }
        Ok(()) => {
            let (host, port, upgrade) = connect.into_inner().ok()??;
            Some((host, port, Box::new(TokioIo::new(upgrade.await.ok()?))))
        }
    }
}

fn connect_target(request: &Request<Incoming>) -> Option<(Host, u16)> {
    let authority = request.uri().authority().filter(|_| request.method() == Method::CONNECT)?;
    let (host, port) = parse_authority(authority.as_str()).ok()?;
    Some((host, port?))
}

//! Unwraps one connection (the proxy protocol, then TLS) down to its HTTP requests.
//!
//! CONNECT and the TLS handshake succeed for any name and contact nobody: the verdict is given on
//! the request inside, where the agent can read the reason. Only a `tcp://` rule's destination is
//! decided and dialled at once. Dropping the future ends everything.

use std::convert::Infallible;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use http::{Method, Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use lazaret_net::Connection;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio_rustls::LazyConfigAcceptor;
use url::Host;

use crate::broker::Agent;
use crate::destination::Envelope;
use crate::exchange::{Answer, Exchange, Slot};
use crate::origin::{Origin, Scheme, parse_authority, parse_host};
use crate::tunnel::Relay;
use crate::{Hub, Veto, Via, http2};

/// For a TLS handshake, for a request's head, and for the pause between two requests.
const HEAD_TIMEOUT: Duration = Duration::from_secs(30);
pub(crate) const MAX_HEAD_BYTES: usize = 64 * 1024;
pub(crate) const TLS_HANDSHAKE_RECORD: u8 = 0x16;

type Stream = Box<dyn Connection>;

enum Opened {
    Http1(Stream),
    Http2(Stream),
}

/// What follows the last request on a connection.
enum Sequel {
    Inside(Host, u16),
    Relay(Relay),
}

pub(crate) async fn serve<H: Hub>(agent: &Arc<Agent>, hub: &Arc<H>, via: Via, stream: Stream) {
    let (connect_host, port, stream) = match via {
        Via::Port(port) => match agent.tunnel_on(port) {
            Some(origin) => {
                if let Some(relay) = tunnel(agent, hub, origin).await.relay {
                    run(agent, relay, stream).await;
                }
                return;
            }
            None => (None, port, stream),
        },
        Via::Proxy => match serve_http(agent, hub, None, stream).await {
            Some((host, port, stream)) => (Some(host), port, stream),
            None => return,
        },
    };
    let mut envelope = Envelope { scheme: Scheme::Http, port, connect_host, server_name: None };
    match tokio::time::timeout(HEAD_TIMEOUT, open(agent, &mut envelope, stream)).await {
        Ok(Ok(Opened::Http2(stream))) => http2::serve(agent, hub, envelope, stream).await,
        Ok(Ok(Opened::Http1(stream))) => {
            drop(serve_http(agent, hub, Some(&envelope), stream).await)
        }
        Ok(Err(error)) if is_tls_failure(&error) => {
            let message = format!(
                "the TLS handshake failed ({error}); the program must trust the CA in \
                 SSL_CERT_FILE and speak HTTP"
            );
            let denial = Veto::new("handshake_failed", message);
            Exchange::new(agent, hub, "CONNECT", envelope.describe()).deny(denial).await;
        }
        Ok(Err(error)) => tracing::debug!(agent = agent.name, %error, "egress connection broke"),
        Err(_) => tracing::debug!(agent = agent.name, "egress connection stayed silent"),
    }
}

async fn tunnel<H: Hub>(agent: &Arc<Agent>, hub: &Arc<H>, origin: &Origin) -> Answer {
    Exchange::new(agent, hub, "CONNECT", origin.to_string()).tunnel(origin.clone()).await
}

async fn run(agent: &Agent, relay: Relay, stream: Stream) {
    if let Err(error) = relay(stream).await {
        tracing::debug!(agent = agent.name, %error, "egress connection broke");
    }
}

fn is_tls_failure(error: &io::Error) -> bool {
    error.get_ref().is_some_and(|inner| inner.is::<rustls::Error>())
}

/// Terminates TLS if the agent starts it, and notes in `envelope` what the handshake said.
async fn open(agent: &Agent, envelope: &mut Envelope, stream: Stream) -> io::Result<Opened> {
    let mut stream = BufReader::with_capacity(1024, stream);
    if stream.fill_buf().await?.first() != Some(&TLS_HANDSHAKE_RECORD) {
        return Ok(Opened::Http1(Box::new(stream)));
    }
    let handshake = LazyConfigAcceptor::new(rustls::server::Acceptor::default(), stream).await?;
    let server_name = handshake.client_hello().server_name().map(parse_host).transpose();
    envelope.server_name = server_name.map_err(io::Error::other)?;
    envelope.scheme = Scheme::Https;
    let hosts = match envelope.server_name.as_ref().or(envelope.connect_host.as_ref()) {
        Some(host) => vec![host.clone()],
        // A client sends no name for an IP literal, so cover each one that it could have meant.
        None => {
            let on_port = agent.rules.iter().filter(|rule| rule.port() == envelope.port);
            let mut hosts = vec![Host::Ipv4(Ipv4Addr::LOCALHOST), Host::Ipv6(Ipv6Addr::LOCALHOST)];
            hosts.extend(on_port.map(|rule| rule.host().clone()));
            hosts.retain(|host| !matches!(host, Host::Domain(_)));
            hosts.sort();
            hosts.dedup();
            hosts
        }
    };
    let config = agent.authority.server(hosts, SystemTime::now()).map_err(io::Error::other)?;
    let stream = handshake.into_stream(config).await?;
    Ok(match stream.get_ref().1.alpn_protocol() {
        Some(http2::ALPN) => Opened::Http2(Box::new(stream)),
        _ => Opened::Http1(Box::new(stream)),
    })
}

/// Answers requests until the connection closes or, outside an envelope, a CONNECT opens one.
async fn serve_http<H: Hub>(
    agent: &Arc<Agent>,
    hub: &Arc<H>,
    envelope: Option<&Envelope>,
    stream: Stream,
) -> Option<(Host, u16, Stream)> {
    let sequel = Slot::new(None);
    let place = envelope.map(Envelope::describe).unwrap_or_default();
    let service = service_fn(|mut request: Request<Incoming>| {
        let (sequel, place) = (&sequel, &place);
        async move {
            let upgrade = hyper::upgrade::on(&mut request);
            let answer = match connect_target(&request).filter(|_| envelope.is_none()) {
                Some((host, port)) => {
                    let Some(origin) =
                        agent.tunnels().find(|to| to.host == host && to.port == port)
                    else {
                        sequel.put((Sequel::Inside(host, port), upgrade));
                        return Ok(Response::default());
                    };
                    tunnel(agent, hub, origin).await
                }
                None => {
                    let exchange =
                        Exchange::new(agent, hub, request.method().as_str(), place.clone());
                    let request = request.map(|body| body.map_err(io::Error::other).boxed_unsync());
                    exchange.answer(envelope, request).await
                }
            };
            if let Some(relay) = answer.relay {
                sequel.put((Sequel::Relay(relay), upgrade));
            }
            Ok::<_, Infallible>(answer.reply)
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
            let message =
                format!("this is not readable HTTP/1, and no tcp:// rule leads here: {error}");
            Exchange::new(agent, hub, "CONNECT", place).deny(Veto::malformed(message)).await;
            None
        }
        Err(error) => {
            tracing::debug!(agent = agent.name, %error, "egress connection broke");
            None
        }
        Ok(()) => {
            let (sequel, upgrade) = sequel.take()?;
            let stream = Box::new(TokioIo::new(upgrade.await.ok()?));
            match sequel {
                Sequel::Inside(host, port) => Some((host, port, stream)),
                Sequel::Relay(relay) => {
                    run(agent, relay, stream).await;
                    None
                }
            }
        }
    }
}

fn connect_target(request: &Request<Incoming>) -> Option<(Host, u16)> {
    let authority = request.uri().authority().filter(|_| request.method() == Method::CONNECT)?;
    let (host, port) = parse_authority(authority.as_str()).ok()?;
    Some((host, port?))
}

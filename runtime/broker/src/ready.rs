//! Sends a request that the hub has let through.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt};
use http::{HeaderMap, HeaderValue, Response, StatusCode, header};
use url::Url;

use crate::body::Chunks;
use crate::broker::Agent;
use crate::exchange::Line;
use crate::meter::Valve;
use crate::secrets::Loaded;
use crate::{Body, Form, Meter, Target, Veto, headers, reply, tunnel, websocket};

/// A model can think for minutes before its first byte.
const UPSTREAM_SILENCE: Duration = Duration::from_secs(600);
const CHUNKED: HeaderValue = HeaderValue::from_static("chunked");

/// A request with all that it needs to be sent.
pub struct Ready {
    pub(crate) agent: Arc<Agent>,
    pub(crate) line: Arc<Line>,
    pub(crate) target: Arc<Target>,
    /// Unlike the target's, this URL and these headers hold secrets.
    pub(crate) url: Url,
    pub(crate) headers: HeaderMap,
    pub(crate) upload: Upload,
    pub(crate) loaded: Loaded,
    pub(crate) plain_reply: bool,
}

pub(crate) struct Upload {
    pub(crate) chunks: Chunks,
    pub(crate) length: Option<u64>,
    /// Whether a length of zero is to be written.
    pub(crate) states_length: bool,
}

/// Why a request that was to be sent has no reply.
#[derive(Debug, Clone)]
pub struct Failure {
    /// What the agent should be told.
    pub veto: Veto,
    /// False only if it is certain that no byte of the request reached the server.
    pub maybe_sent: bool,
}

impl Failure {
    fn unsent(veto: Veto) -> Self {
        Self { veto, maybe_sent: false }
    }

    fn sent(veto: Veto) -> Self {
        Self { veto, maybe_sent: true }
    }
}

impl From<lazaret_net::Error> for Failure {
    fn from(error: lazaret_net::Error) -> Self {
        Self { maybe_sent: error.maybe_sent(), veto: error.into() }
    }
}

impl Ready {
    /// Sends the request, and returns the scrubbed reply once its head has come.
    ///
    /// For a WebSocket that is a 101 and for a tunnel a 200, with no body. Their bytes start to flow
    /// when [`Hub::govern`](crate::Hub::govern) returns a reply with that status.
    pub async fn send(self, meter: Arc<dyn Meter>) -> Result<Response<Body>, Failure> {
        let Self { agent, line, target, mut url, mut headers, upload, mut loaded, plain_reply } =
            self;
        let valve = Valve::new(meter, &line);
        // Secrets are left out, so that the count does not tell their length.
        valve.outbound(line.head_bytes).await.map_err(Failure::unsent)?;
        let client = match target.form() {
            Form::Http => &agent.client,
            Form::WebSocket => &agent.upgrading_client,
            Form::Tunnel => {
                let upstream =
                    agent.client.connect(&target.origin.host, target.origin.port).await?;
                line.relay.put(tunnel::relay(Some(target.origin.host.clone()), upstream, valve));
                return Ok(Response::default());
            }
        };
        let finished = loaded.finish(&agent.client, &target, &mut url, &mut headers).await;
        finished.map_err(Failure::unsent)?;
        let scrubber = agent.secrets.scrubber(&loaded);
        let plain_reply = plain_reply || scrubber.is_some();
        if plain_reply {
            headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        }
        let proof = (target.form() == Form::WebSocket).then(|| {
            websocket::ask_to_switch(&mut headers);
            websocket::proof(&headers)
        });

        // The framing is restated from what was parsed, never copied.
        match upload.length {
            Some(0) if !upload.states_length => {}
            Some(length) => drop(headers.insert(header::CONTENT_LENGTH, length.into())),
            // Unless it is told, hyper sends a GET without its body.
            None => drop(headers.insert(header::TRANSFER_ENCODING, CHUNKED)),
        }
        let mut request = lazaret_net::Request::new(target.method().clone(), url)
            .headers(headers)
            .no_redirects()
            .idle_timeout(UPSTREAM_SILENCE)
            .max_bytes(u64::MAX);
        if upload.length != Some(0) {
            request = request.streamed_body(valve.upload(upload.chunks));
        }
        let upstream = client.send(request).await;
        if let Some(veto) = valve.veto() {
            return Err(Failure::sent(veto));
        }
        let upstream = upstream?;
        valve.inbound(headers::size(upstream.headers()));
        match (upstream.status(), proof) {
            (StatusCode::UNAUTHORIZED, _) => loaded.forget_tokens(),
            (StatusCode::SWITCHING_PROTOCOLS, Some(proof)) => {
                let opened = websocket::open(upstream, &proof, scrubber, valve).await;
                let (reply, relay) = opened.map_err(Failure::sent)?;
                line.relay.put(relay);
                return Ok(reply);
            }
            _ => {}
        }
        let head = (upstream.status(), upstream.headers().clone());
        let chunks = valve.download(upstream.into_stream().map_err(std::io::Error::other).boxed());
        reply::filter(target.method(), head, chunks, scrubber, plain_reply).map_err(Failure::sent)
    }
}

impl fmt::Debug for Ready {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Ready").field(&self.line.decision).finish()
    }
}

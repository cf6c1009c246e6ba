//! The one path that every request takes: find its destination and its rule, then hand it to the hub.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Limited};
use hyper::body::Body as _;
use url::Host;

use crate::broker::Agent;
use crate::destination::{self, Envelope};
use crate::origin::{Origin, Scheme};
use crate::rule::parse_method;
use crate::tunnel::Relay;
use crate::{Action, Body, Decision, Form, Hub, LOCAL_HOST, Target, Verdict, Veto, headers};

const DRAIN_BYTES: usize = 1 << 20;
const DRAIN_TIME: Duration = Duration::from_secs(5);

pub(crate) struct Exchange<'a, H> {
    agent: &'a Arc<Agent>,
    hub: &'a Arc<H>,
    /// Gathers what is learnt about the request.
    decision: Decision,
}

/// A reply, and what takes over the connection after it.
pub(crate) struct Answer {
    pub(crate) reply: Response<Body>,
    pub(crate) relay: Option<Relay>,
}

/// What the connection shares with a request that it has handed to the hub.
pub(crate) struct Line {
    pub(crate) decision: Arc<Decision>,
    pub(crate) head_bytes: usize,
    pub(crate) unread: Slot<Body>,
    pub(crate) relay: Slot<Relay>,
    pub(crate) record: Recorder,
}

/// Records a denial that comes after the hub has let the request go.
pub(crate) type Recorder = Arc<dyn Fn(&Veto) -> BoxFuture<'static, ()> + Send + Sync>;

pub(crate) struct Slot<T>(Mutex<Option<T>>);

impl<T> Slot<T> {
    pub(crate) fn new(value: Option<T>) -> Self {
        Self(Mutex::new(value))
    }

    pub(crate) fn put(&self, value: T) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = Some(value);
    }

    pub(crate) fn take(&self) -> Option<T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).take()
    }
}

impl From<Response<Body>> for Answer {
    fn from(reply: Response<Body>) -> Self {
        Self { reply, relay: None }
    }
}

impl<'a, H: Hub> Exchange<'a, H> {
    pub(crate) fn new(agent: &'a Arc<Agent>, hub: &'a Arc<H>, method: &str, url: String) -> Self {
        let decision = Decision {
            method: method.chars().take(32).collect(),
            url,
            verdict: Verdict::Allow,
            code: "allowed".into(),
            message: None,
            rule: None,
            secrets: Vec::new(),
            suggestion: None,
        };
        Self { agent, hub, decision }
    }

    pub(crate) async fn answer(
        mut self,
        envelope: Option<&Envelope>,
        request: Request<Body>,
    ) -> Answer {
        let (request, body) = request.into_parts();
        let mut unread = Some(body);
        let action = match self.target(envelope, &request) {
            Ok(target) if is_local(&target.origin) => {
                return self.serve_local(&target, request, unread.unwrap_or_default()).await.into();
            }
            target => target.and_then(|target| self.action(target, &request.headers, &mut unread)),
        };
        let answer = match action {
            Ok(action) => {
                let line = action.line.clone();
                let answer = self.govern(action).await;
                unread = line.unread.take();
                answer
            }
            Err(veto) => self.deny(veto).await.into(),
        };
        if let Some(body) = unread.filter(|_| !request.headers.contains_key(header::EXPECT)) {
            drain(body).await;
        }
        answer
    }

    pub(crate) async fn tunnel(mut self, origin: Origin) -> Answer {
        let action = Target::tunnel(origin)
            .and_then(|target| self.action(target, &HeaderMap::new(), &mut Some(Body::default())));
        match action {
            Ok(action) => self.govern(action).await,
            Err(veto) => self.deny(veto).await.into(),
        }
    }

    /// Records a refusal, and returns the reply that explains it.
    pub(crate) async fn deny(&self, mut veto: Veto) -> Response<Body> {
        if veto.needs_record()
            && let Err(failure) = record(&**self.hub, &veto.decision(&self.decision)).await
        {
            veto = failure;
        }
        veto.reply(&self.decision)
    }

    fn target(&mut self, envelope: Option<&Envelope>, request: &Parts) -> Result<Target, Veto> {
        parse_method(request.method.as_str()).map_err(Veto::unsupported)?;
        let origin = destination::origin(envelope, request)?;
        let target = Target::of(origin.clone(), request)
            .inspect_err(|_| self.decision.url = origin.to_string())?;
        self.decision.url = target.logged_url();
        Ok(target)
    }

    async fn serve_local(&self, target: &Target, mut head: Parts, body: Body) -> Response<Body> {
        match (target.origin.scheme, target.origin.port, target.url().as_str().parse()) {
            (Scheme::Http, 80, Ok(uri)) => {
                head.uri = uri;
                head.headers.insert(header::HOST, HeaderValue::from_static(LOCAL_HOST));
                self.hub.serve_local(Request::from_parts(head, body)).await
            }
            _ => self.deny(Veto::unsupported(format!("the hub is at http://{LOCAL_HOST}/"))).await,
        }
    }

    fn action(
        &mut self,
        target: Target,
        sent: &HeaderMap,
        unread: &mut Option<Body>,
    ) -> Result<Action, Veto> {
        let agent = self.agent;
        let rule = target.rule_among(agent.rules.iter()).map_err(|method| {
            let line = format!("{method} {}", target.logged_url());
            let message = format!("no egress rule of agent {} allows {line}", agent.name);
            Veto::new("no_rule", message).suggest(format!("egress = [\"{line}\"]"))
        })?;
        self.decision.rule = Some(rule.to_string());
        if target.form() != Form::Tunnel {
            agent.client.check(target.url())?;
        }

        let mut headers = headers::for_upstream(sent);
        let wanted = agent.secrets.wanted(target.url(), &headers);
        self.decision.secrets = wanted.names();
        let cleared = wanted.clear_for(&target, &mut headers)?;
        if agent.secrets.any_sent_to(&target.origin) {
            // Ranges would let a stored copy of a secret be read in pieces too short to recognise.
            headers.remove(header::RANGE);
            headers.remove(header::IF_RANGE);
        }
        let length = unread.as_ref().and_then(|body| body.size_hint().exact());
        if target.form() == Form::WebSocket {
            if length != Some(0) {
                return Err(Veto::malformed("a WebSocket's handshake has no body"));
            }
            // A compressed message could not be scrubbed.
            headers.remove(header::SEC_WEBSOCKET_EXTENSIONS);
        }
        let decision = Arc::new(self.decision.clone());
        let line = Line {
            decision: decision.clone(),
            head_bytes: target.url().as_str().len() + headers::size(&headers),
            unread: Slot::new(unread.take()),
            relay: Slot::new(None),
            record: self.recorder(decision),
        };
        Ok(Action {
            agent: agent.clone(),
            line: Arc::new(line),
            target: Arc::new(target),
            headers,
            cleared,
            length,
            states_length: sent.contains_key(header::CONTENT_LENGTH),
            held: None,
            plain_reply: false,
        })
    }

    fn recorder(&self, request: Arc<Decision>) -> Recorder {
        let hub = self.hub.clone();
        Arc::new(move |veto| {
            let (hub, decision) = (hub.clone(), veto.decision(&request));
            // In a task, so that an agent cannot lose the entry by hanging up.
            tokio::spawn(async move { record(&*hub, &decision).await }).map(drop).boxed()
        })
    }

    async fn govern(&self, action: Action) -> Answer {
        let line = action.line.clone();
        let opens = match action.target.form() {
            Form::Http => None,
            Form::WebSocket => Some(StatusCode::SWITCHING_PROTOCOLS),
            Form::Tunnel => Some(StatusCode::OK),
        };
        match self.hub.govern(action).await {
            Ok(reply) => {
                Answer { relay: line.relay.take().filter(|_| opens == Some(reply.status())), reply }
            }
            Err(veto) => self.deny(veto).await.into(),
        }
    }
}

pub(crate) async fn record(hub: &(impl Hub + ?Sized), decision: &Decision) -> Result<(), Veto> {
    hub.record(decision).await.map_err(|error| {
        tracing::error!(%error, "cannot record an egress decision");
        Veto::record_failed()
    })
}

pub(crate) fn is_local(origin: &Origin) -> bool {
    origin.host == Host::Domain(LOCAL_HOST)
}

/// Reads a body that was not sent, because many clients lose the reply if their upload is cut short.
async fn drain(body: Body) {
    let mut body = Limited::new(body, DRAIN_BYTES);
    let discard = async { while let Some(Ok(_)) = body.frame().await {} };
    let _ = tokio::time::timeout(DRAIN_TIME, discard).await;
}

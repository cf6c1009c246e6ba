//! The one path that every request takes: classify, decide, record, send, filter.

use std::time::Duration;

use http::request::Parts;
use http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Limited};
use hyper::body::{Body as _, Incoming};
use url::Url;

use crate::broker::Agent;
use crate::denial::Denial;
use crate::origin::Origin;
use crate::reply::{self, Body};
use crate::rule::parse_method;
use crate::scrub::Scrubber;
use crate::target::{self, Tunnel};
use crate::{Action, Decision, Hub, Rule, Verdict, headers};

/// A model can think for minutes before its first byte.
const UPSTREAM_SILENCE: Duration = Duration::from_secs(600);
const CHUNKED: HeaderValue = HeaderValue::from_static("chunked");
const DRAIN_BYTES: usize = 1 << 20;
const DRAIN_TIME: Duration = Duration::from_secs(5);

pub(crate) struct Exchange<'a, H> {
    agent: &'a Agent,
    hub: &'a H,
    /// Gathers what is learnt about the request, and is recorded as it stands if that is allowed.
    decision: Decision,
}

/// A request that has been allowed and recorded.
struct Permit {
    url: Url,
    headers: HeaderMap,
    scrubber: Option<Scrubber>,
}

impl<'a, H: Hub> Exchange<'a, H> {
    pub(crate) fn new(agent: &'a Agent, hub: &'a H, method: &str, url: String) -> Self {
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
        tunnel: Option<&Tunnel>,
        request: Request<Incoming>,
    ) -> Response<Body> {
        let (request, body) = request.into_parts();
        match self.authorise(tunnel, &request).await {
            Ok(permit) => match self.send(permit, &request, body).await {
                Ok(reply) => reply,
                Err(denial) if denial.is_refusal() => self.deny(denial).await,
                Err(failure) => failure.reply(&self.decision),
            },
            Err(denial) => {
                let reply = self.deny(denial).await;
                drain(&request, body).await;
                reply
            }
        }
    }

    /// Records a denial, and returns the reply that explains it.
    pub(crate) async fn deny(&self, denial: Denial) -> Response<Body> {
        let failure = self.record(&denial.decision(&self.decision)).await.err();
        failure.unwrap_or(denial).reply(&self.decision)
    }

    async fn record(&self, decision: &Decision) -> Result<(), Denial> {
        self.hub.record(decision).await.map_err(|error| {
            tracing::error!(agent = self.agent.name, %error, "cannot record an egress decision");
            Denial::new("record_failed", "the hub could not log the request, so it was not sent")
                .with_status(StatusCode::SERVICE_UNAVAILABLE)
        })
    }

    async fn authorise(
        &mut self,
        tunnel: Option<&Tunnel>,
        request: &Parts,
    ) -> Result<Permit, Denial> {
        let unsupported = |why| Denial::new("unsupported_request", why);
        let method = parse_method(request.method.as_str()).map_err(unsupported)?;
        let origin = target::origin(tunnel, request)?;
        self.decision.url = origin.to_string();
        let url = target::url(&origin, &request.uri)?;
        self.decision.url.push_str(url.path());
        // An offer of h2c is optional and can simply be dropped.
        if headers::list(&request.headers, header::UPGRADE).iter().any(|to| to != "h2c") {
            return Err(unsupported("WebSockets and other protocol upgrades are not carried"));
        }

        let mut headers = headers::for_upstream(&request.headers);
        let rule = self.find_rule(&method, &origin, &url)?;
        for value in headers::METHOD_OVERRIDES.iter().flat_map(|name| headers.get_all(*name)) {
            let named = parse_method(value.to_str().unwrap_or_default()).map_err(unsupported)?;
            self.find_rule(&named, &origin, &url)?;
        }
        self.decision.rule = Some(rule.to_string());
        self.agent.client.check(&url)?;

        let secrets = &self.agent.secrets;
        let wanted = secrets.wanted(&headers);
        self.decision.secrets = wanted.names();
        let cleared = wanted.clear_for(&origin)?;
        let action = Action {
            method: &method,
            url: &url,
            rule,
            secrets: &self.decision.secrets,
            origin: &origin,
        };
        self.hub.decide(&action).await?;

        let values = secrets.fetch(self.hub).await?;
        cleared.swap(&values, &mut headers)?;
        let scrubber = Scrubber::new(values.usable());
        if scrubber.is_some() {
            headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        }
        if secrets.any_bound_to(&origin) {
            // Ranges would let a stored copy of a secret be read in pieces too short to recognise.
            headers.remove(header::RANGE);
            headers.remove(header::IF_RANGE);
        }
        self.record(&self.decision).await?;
        Ok(Permit { url, headers, scrubber })
    }

    fn find_rule(&self, method: &Method, origin: &Origin, url: &Url) -> Result<&'a Rule, Denial> {
        let path = url.path();
        self.agent.rules.iter().find(|rule| rule.allows(method, origin, path)).ok_or_else(|| {
            let line = format!("{method} {origin}{path}");
            let message = format!("no egress rule of agent {} allows {line}", self.agent.name);
            Denial::new("no_rule", message).suggest(format!("egress = [\"{line}\"]"))
        })
    }

    async fn send(
        &self,
        Permit { url, mut headers, scrubber }: Permit,
        request: &Parts,
        body: Incoming,
    ) -> Result<Response<Body>, Denial> {
        // The framing is restated from what was parsed, never copied.
        match body.size_hint().exact() {
            Some(0) if !request.headers.contains_key(header::CONTENT_LENGTH) => {}
            Some(length) => drop(headers.insert(header::CONTENT_LENGTH, length.into())),
            // Unless it is told, hyper sends a GET without its body.
            None => drop(headers.insert(header::TRANSFER_ENCODING, CHUNKED)),
        }
        let mut outbound = lazaret_net::Request::new(request.method.clone(), url)
            .headers(headers)
            .no_redirects()
            .idle_timeout(UPSTREAM_SILENCE)
            .max_bytes(u64::MAX);
        if !body.is_end_stream() {
            outbound = outbound.streamed_body(body);
        }
        reply::filter(&request.method, self.agent.client.send(outbound).await?, scrubber)
    }
}

/// Reads a denied request's body, because many clients lose the reply if their upload is cut short.
async fn drain(request: &Parts, body: Incoming) {
    if !request.headers.contains_key(header::EXPECT) {
        let mut body = Limited::new(body, DRAIN_BYTES);
        let discard = async { while let Some(Ok(_)) = body.frame().await {} };
        let _ = tokio::time::timeout(DRAIN_TIME, discard).await;
    }
}

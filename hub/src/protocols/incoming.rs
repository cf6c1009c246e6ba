//! Reads a request whole, within its limits, into the form that admission checks.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::body::{Body, HttpBody};
use bytes::{Bytes, BytesMut};
use http::{HeaderMap, Method, Uri, header};
use http_body_util::BodyExt;
use lazaret_identity::request_signature;

use super::{Front, parsed};
use crate::admission::{Admitted, Inbound};
use crate::agents::{Agent, FromSandbox};
use crate::locked::Locked;
use crate::providers::ClientChain;
use crate::refusal::{Kind, Refusal, Result};
use crate::server::listener::{Share, Ticket};

/// More than this, as sent or once parsed, is held only for a caller whose head would be admitted.
const SMALL_BODY: usize = 64 * 1024;
const SMALL_PARSED: usize = 256 * 1024;
const BODY_DEADLINE: Duration = Duration::from_secs(60);
/// What a request takes beside its headers and its body.
const OVERHEAD: usize = 4096;
/// Whom a request counts against if it has no credential, and until its head has been looked at.
const ANONYMOUS: &str = "anonymous";
const UNSCREENED: &str = "";

#[derive(Debug)]
pub(super) struct Incoming {
    pub(super) method: Method,
    pub(super) target: Uri,
    pub(super) headers: HeaderMap,
    pub(super) body: Bytes,
    certificate: Option<ClientChain>,
    pub(super) sandbox: Option<FromSandbox>,
    /// A call from a sandbox has neither, since it does not come through a listener.
    ticket: Option<Ticket>,
    memory: Mutex<Option<Share>>,
    is_screened: bool,
}

/// Who may send a large body with no credential.
#[derive(Debug, Clone, Copy)]
pub(super) enum Audience<'a> {
    Partners,
    /// Anyone, if this agent is public.
    Agent(&'a Agent),
    /// Anyone, if any agent is: the body will say which is meant.
    AnyAgent,
}

impl Incoming {
    pub(super) async fn read(
        front: &Front,
        audience: Audience<'_>,
        request: axum::extract::Request,
    ) -> Result<Self> {
        let (head, body) = request.into_parts();
        let host = head.headers.get(header::HOST).and_then(|host| host.to_str().ok());
        let host = head.uri.authority().map(|authority| authority.as_str()).or(host);
        let path = head.uri.path_and_query().map_or("/", |path| path.as_str());
        let target = front.site.target(host, path).parse();
        let target = target.map_err(|error| Kind::InvalidRequest.refuse("invalid_url", error))?;
        let certificate = head.extensions.get().cloned();
        let ticket = head.extensions.get::<Ticket>().cloned();
        let mut incoming = Self {
            method: head.method,
            target,
            headers: head.headers,
            body: Bytes::new(),
            certificate,
            sandbox: head.extensions.get().cloned(),
            memory: ticket.as_ref().map(|ticket| ticket.memory(UNSCREENED)).into(),
            ticket,
            is_screened: false,
        };

        let slow = |_| {
            Kind::TooSlow.refuse(
                "request_too_slow",
                format!("the body did not arrive within {BODY_DEADLINE:?}"),
            )
        };
        let collecting = incoming.collect(front, audience, body);
        let body = tokio::time::timeout(BODY_DEADLINE, collecting).await.map_err(slow)??;
        Ok(Self { body, ..incoming })
    }

    async fn collect(
        &mut self,
        front: &Front,
        audience: Audience<'_>,
        mut body: Body,
    ) -> Result<Bytes> {
        let (limit, announced) = (front.site.config.limits.request.0, body.size_hint().lower());
        let headers = self.headers.iter().map(|(name, value)| name.as_str().len() + value.len());
        let head = OVERHEAD + headers.sum::<usize>() + self.target.query().map_or(0, str::len);
        let (mut whole, mut chunk) = (BytesMut::new(), Bytes::new());
        loop {
            let size = announced.max((whole.len() + chunk.len()) as u64);
            if size > limit {
                let message = format!("the request is larger than {limit} bytes (limits.request)");
                return Err(Kind::TooLarge.refuse("request_too_large", message));
            }
            let size = size as usize;
            self.hold(front, audience, head + size, size > SMALL_BODY).await?;
            whole.reserve(size - whole.len());
            whole.extend_from_slice(&std::mem::take(&mut chunk));
            let Some(frame) = body.frame().await else { break };
            let frame =
                frame.map_err(|error| Kind::InvalidRequest.refuse("incomplete_request", error))?;
            chunk = frame.into_data().unwrap_or_default();
        }
        let parsed = parsed::weight(&whole);
        let (all, most) = (head + whole.len() + parsed, front.site.config.limits.buffers.0 / 4 * 3);
        if all as u64 > most {
            let message =
                format!("parsed, it would take over {most} bytes (3/4 of limits.buffers)");
            return Err(Kind::TooLarge.refuse("request_too_large", message));
        }
        self.hold(front, audience, all, parsed > SMALL_PARSED).await?;
        Ok(whole.freeze())
    }

    /// Counts this much memory for as long as the request is kept. Small ones draw on one share,
    /// which spares them a second check of their heads unless a flood has used that up.
    async fn hold(
        &mut self,
        front: &Front,
        audience: Audience<'_>,
        bytes: usize,
        is_large: bool,
    ) -> Result<()> {
        let grow = || self.memory.locked().as_mut().map_or(Ok(()), |memory| memory.grow_to(bytes));
        if self.is_screened || self.ticket.is_none() {
            return grow().map_err(crowded);
        }
        if !is_large && grow().is_ok() {
            return Ok(());
        }
        // Boxed, since every request holds this future and few come here.
        Box::pin(self.screen(front, audience, bytes, is_large)).await
    }

    /// Moves the request to the share of whoever its head names.
    async fn screen(
        &mut self,
        Front { hub, site }: &Front,
        audience: Audience<'_>,
        bytes: usize,
        is_large: bool,
    ) -> Result<()> {
        let Some(ticket) = &self.ticket else { return Ok(()) };
        let (agent, open) = match audience {
            Audience::Partners => (None, false),
            Audience::Agent(agent) => (Some(agent), agent.config.public),
            Audience::AnyAgent => (None, site.agents().any(|agent| agent.config.public)),
        };
        let partner = hub.admission.screen(site, agent, open || !is_large, self.signed()).await?;
        // A stranger's small request may be good, as one for a token is, so it is told to try again.
        let whose = partner.as_deref().or(open.then_some(ANONYMOUS));
        let whose = whose.ok_or_else(|| crowded(Kind::Busy))?;
        let mut memory = ticket.memory(whose);
        memory.grow_to(bytes).map_err(crowded)?;
        ticket.admit(whose)?;
        (self.memory, self.is_screened) = (Some(memory).into(), true);
        Ok(())
    }

    /// Admits it to an agent, as one of its partner's open requests.
    pub(super) async fn admit(&self, front: &Front, agent: &Arc<Agent>) -> Result<Admitted> {
        let admitted = front.hub.admission.admit(&front.site, agent, self.signed()).await?;
        if let Some(ticket) = &self.ticket {
            let whose = admitted.partner().unwrap_or(ANONYMOUS);
            let counted = ticket.admit(whose);
            counted.inspect_err(|refusal| crate::telemetry::metrics::refused(&refusal.code))?;
            // It may now wait for long, which it must not do in the strangers' share.
            if let Some(memory) = self.memory.locked().as_mut().filter(|_| !self.is_screened) {
                let amount = std::mem::replace(memory, ticket.memory(whose)).amount();
                memory.grow_to(amount).map_err(crowded)?;
            }
        }
        Ok(admitted)
    }

    pub(super) fn signed(&self) -> Inbound<'_> {
        let Self { method, target, headers, body, certificate, .. } = self;
        let request = request_signature::Request { method, target, headers, body };
        Inbound { request, certificate: certificate.as_ref() }
    }

    pub(super) fn query(&self) -> url::form_urlencoded::Parse<'_> {
        url::form_urlencoded::parse(self.target.query().unwrap_or_default().as_bytes())
    }

    /// A header's media type, without its parameters.
    pub(super) fn media_type(&self, name: header::HeaderName) -> String {
        let given = self.headers.get(name).and_then(|value| value.to_str().ok());
        given
            .and_then(|value| value.split([';', ',']).next())
            .unwrap_or_default()
            .trim()
            .to_ascii_lowercase()
    }
}

fn crowded(kind: Kind) -> Refusal {
    crate::telemetry::metrics::refused("too_many_uploads");
    kind.refuse("too_many_uploads", "too much is being sent at once (limits.buffers); try again")
}

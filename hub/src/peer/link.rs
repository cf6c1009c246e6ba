//! One HTTP exchange with an agent: into its sandbox, or out through the guarded client.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::{BoxStream, StreamExt, TryStreamExt};
use http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use http_body_util::Full;
use lazaret_identity::anp::{challenged_nonce, sign_request};
use lazaret_identity::request_signature;
use url::{Position, Url};

use super::{Connections, PeerHub, Sealing, invalid};
use crate::config::RemoteCredential;
use crate::dids::Subject;
use crate::refusal::{Kind, Refusal, Result};
use crate::secrets::Secrets;

/// The task's own clock is what really bounds an exchange.
pub(super) const SILENCE: Duration = Duration::from_hours(24);

#[derive(Debug, Clone)]
pub(crate) enum Link {
    Sandbox(Arc<Connections>),
    Remote {
        client: lazaret_net::Client,
        credential: Option<Box<RemoteCredential>>,
        secrets: Secrets,
        /// Set if the hub signs its requests, as this subject's `did:wba`.
        speaker: Option<Box<Subject>>,
        /// Set if the agent must attest. The credential then travels inside the seal.
        sealing: Option<Sealing>,
        /// Set if it is on another hub, of which this one is a partner.
        hub: Option<Arc<PeerHub>>,
    },
}

pub(crate) struct Reply {
    pub(crate) status: StatusCode,
    pub(crate) headers: HeaderMap,
    pub(crate) body: BoxStream<'static, Result<Bytes>>,
}

/// A request to a remote agent.
struct Outgoing<'a> {
    client: &'a lazaret_net::Client,
    method: Method,
    url: Url,
    body: Bytes,
}

/// The cause can name the company's hosts, so only the operator hears it.
pub(super) fn unreachable(cause: impl std::fmt::Display) -> Refusal {
    tracing::warn!("an agent cannot be reached: {}", crate::text::harmless(&cause.to_string()));
    Kind::Busy.refuse(
        "agent_unreachable",
        "the agent cannot be reached; the operator's log has the cause",
    )
}

impl Link {
    pub(crate) fn sealing(&self) -> Option<&Sealing> {
        match self {
            Self::Remote { sealing, .. } => sealing.as_ref(),
            Self::Sandbox(_) => None,
        }
    }

    pub(crate) fn hub(&self) -> Option<&Arc<PeerHub>> {
        match self {
            Self::Remote { hub, .. } => hub.as_ref(),
            Self::Sandbox(_) => None,
        }
    }

    pub(crate) async fn exchange(
        &self,
        method: Method,
        url: Url,
        mut headers: HeaderMap,
        body: Bytes,
    ) -> Result<Reply> {
        match self {
            Self::Sandbox(connections) => {
                headers.insert(header::HOST, HeaderValue::from_static("localhost"));
                let mut request = http::Request::new(Full::new(body));
                *request.uri_mut() =
                    url[Position::BeforePath..Position::AfterQuery].parse().map_err(invalid)?;
                (*request.method_mut(), *request.headers_mut()) = (method, headers);
                connections.exchange(request).await
            }
            // Boxed, since it is many times the size of the other.
            Self::Remote { client, credential, secrets, speaker, sealing, hub } => {
                Box::pin(async {
                    if let Some(credential) = credential {
                        let value = secrets.header(credential).await.map_err(unreachable)?;
                        headers.insert(credential.header.0.clone(), value);
                    }
                    if let Some(sealing) = sealing {
                        return sealing.exchange(&method, &url, &headers, body).await;
                    }
                    let outgoing = Outgoing { client, method, url, body };
                    let protected =
                        credential.as_ref().map(|credential| credential.header.0.as_str());
                    let reply = match (speaker, hub) {
                        (None, Some(hub)) => {
                            let headers =
                                hub.sign(&outgoing.method, &outgoing.url, headers, &outgoing.body)?;
                            client
                                .send(outgoing.request(headers).no_redirects())
                                .await
                                .map_err(unreachable)?
                        }
                        (Some(speaker), _) => {
                            outgoing.signed(&headers, protected.as_slice(), speaker).await?
                        }
                        (None, None) => outgoing
                            .client
                            .send(outgoing.request(headers))
                            .await
                            .map_err(unreachable)?,
                    };
                    let (status, headers) = (reply.status(), reply.headers().clone());
                    Ok(Reply {
                        status,
                        headers,
                        body: reply.into_stream().map_err(unreachable).boxed(),
                    })
                })
                .await
            }
        }
    }

    pub(crate) async fn get(&self, url: Url) -> Result<Reply> {
        let version = (
            header::HeaderName::from_static("a2a-version"),
            HeaderValue::from_static(a2a::VERSION),
        );
        self.exchange(Method::GET, url, HeaderMap::from_iter([version]), Bytes::new()).await
    }
}

impl Outgoing<'_> {
    fn request(&self, headers: HeaderMap) -> lazaret_net::Request {
        let request = lazaret_net::Request::new(self.method.clone(), self.url.clone());
        request.headers(headers).body(self.body.clone()).idle_timeout(SILENCE).max_bytes(u64::MAX)
    }

    /// A server that wants its own nonce signed refuses the first try, and gets one more.
    async fn signed(
        &self,
        headers: &HeaderMap,
        protected: &[&str],
        speaker: &Subject,
    ) -> Result<lazaret_net::Response> {
        let target = self.url[..Position::AfterQuery].parse().map_err(invalid)?;
        let (key, method, body) = (speaker.request_key()?, &self.method, &self.body);
        let request = request_signature::Request { method, target: &target, headers, body };
        let sign = |nonce| {
            let signed = sign_request(request, protected, &key, nonce, chrono::Utc::now());
            // A signature holds for one URL.
            signed.map(|headers| self.request(headers).no_redirects()).map_err(Refusal::internal)
        };
        let first = self.client.send(sign(None)?).await.map_err(unreachable)?;
        match challenged_nonce(first.headers()) {
            Some(nonce) if first.status() == StatusCode::UNAUTHORIZED => {
                self.client.send(sign(Some(nonce))?).await.map_err(unreachable)
            }
            _ => Ok(first),
        }
    }
}

impl Reply {
    pub(crate) async fn whole(mut self, largest: usize) -> Result<Vec<u8>> {
        let mut whole = Vec::new();
        while let Some(chunk) = self.body.try_next().await? {
            if whole.len() + chunk.len() > largest {
                return Err(invalid(format!("it is larger than {largest} bytes")));
            }
            whole.extend_from_slice(&chunk);
        }
        Ok(whole)
    }
}

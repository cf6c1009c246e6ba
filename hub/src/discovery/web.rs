//! Fetches for one search. The origin that the user named may be private; whatever its documents
//! point to must be public, and HTTPS.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use chrono::Utc;
use http::{HeaderMap, HeaderValue, Method, StatusCode};
use lazaret_identity::anp::sign_request;
use lazaret_identity::{Document, SigningKey, request_signature};
use lazaret_net::{Client, ConfigError, Request};
use tokio::sync::OnceCell;
use tokio::time::Instant;
use url::Url;

use crate::locked::Locked;

const LARGEST: u64 = 512 * 1024;
const EACH: Duration = Duration::from_secs(10);
const WHOLE: Duration = Duration::from_secs(120);

/// A document, `None` for a 404, or why there is neither.
type Fetched = Result<Option<Bytes>, String>;

pub(crate) struct Web {
    /// With a slash at its end.
    pub(super) base: Url,
    named: Client,
    guarded: Client,
    key: Option<SigningKey>,
    deadline: Instant,
    /// Many agents share one document of keys.
    keys: Mutex<HashMap<Url, Arc<OnceCell<Fetched>>>>,
}

fn document(url: &Url) -> Request {
    Request::get(url.clone()).max_bytes(LARGEST)
}

impl Web {
    /// `key` signs the requests for the domain's lists, and `roots` are CAs beside the system's.
    pub(crate) fn new(
        base: Url,
        key: Option<SigningKey>,
        roots: Option<&[u8]>,
    ) -> Result<Self, ConfigError> {
        let builder = || roots.into_iter().try_fold(Client::builder(), |b, pem| b.add_roots(pem));
        let named = builder()?.allow_private(["0.0.0.0/0".parse()?, "::/0".parse()?]).build();
        let (guarded, deadline) = (builder()?.build(), Instant::now() + WHOLE);
        Ok(Self { base, named, guarded, key, deadline, keys: Mutex::default() })
    }

    pub(super) fn is_own(&self, url: &Url) -> bool {
        url.origin() == self.base.origin()
    }

    /// One of the domain's lists, which may hold more for a caller that it knows.
    pub(super) async fn list(&self, url: &Url) -> Fetched {
        if !self.is_own(url) {
            return Err("the list goes on at another origin".into());
        }
        let Some(key) = &self.key else { return self.send(document(url), url).await };
        let target = url.as_str().parse().map_err(|error| format!("{url}: {error}"))?;
        let (method, headers) = (&Method::GET, &HeaderMap::new());
        let request = request_signature::Request { method, target: &target, headers, body: b"" };
        let headers =
            sign_request(request, &[], key, None, Utc::now()).map_err(|error| error.to_string())?;
        self.send(document(url).headers(headers).no_redirects(), url).await
    }

    pub(super) async fn get(&self, url: &Url) -> Fetched {
        let version =
            (http::HeaderName::from_static("a2a-version"), HeaderValue::from_static("1.0"));
        self.send(document(url).header(version.0, version.1), url).await
    }

    /// A DID's document or a JWKS, which counts only at its own URL.
    pub(super) async fn keys(&self, url: &Url) -> Result<Bytes, String> {
        let cell = {
            let mut known = self.keys.locked();
            known.entry(url.clone()).or_default().clone()
        };
        let request = Request::get(url.clone()).no_redirects().max_bytes(Document::MAX_SIZE as u64);
        let fetched = cell.get_or_init(|| self.send(request, url)).await;
        fetched.clone()?.ok_or_else(|| format!("there is no {url}"))
    }

    async fn send(&self, request: Request, url: &Url) -> Fetched {
        let client = match url.scheme() {
            _ if self.is_own(url) => &self.named,
            "https" => &self.guarded,
            _ => return Err("a link to another origin must be https://".into()),
        };
        let left = self.deadline.saturating_duration_since(Instant::now());
        if left.is_zero() {
            return Err(format!("the search has taken its {WHOLE:?}"));
        }
        let failed = |error: lazaret_net::Error| match error {
            lazaret_net::Error::PrivateAddress { host, kind, .. } => {
                format!("{host} leads to {kind}, and is not the origin that was named")
            }
            other => other.to_string().replace("to ca_files", "with --ca"),
        };
        let request = request.timeout(EACH.min(left));
        let reply = client.send(request).await.map_err(failed)?;
        match reply.status() {
            StatusCode::OK => reply.bytes().await.map(Some).map_err(failed),
            StatusCode::NOT_FOUND => Ok(None),
            status => Err(format!("{url} answered {status}")),
        }
    }
}

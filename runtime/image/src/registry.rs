//! Speaks to one repository of a registry: logs in, and follows redirects without its credentials.

use std::fmt;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::StatusCode;
use http::header::{self, HeaderMap, HeaderValue};
use lazaret_net::{Client, Request, Response};
use serde::Deserialize;
use tokio::sync::Mutex;
use url::Url;
use zeroize::Zeroizing;

use crate::Reference;
use crate::challenge::Challenge;
use crate::documents::{self, LARGEST_DOCUMENT};
use crate::error::{Error, Result, quote};
use crate::reference::DOCKER_HUB;

const MOST_REDIRECTS: usize = 5;
const PATIENCE: Duration = Duration::from_secs(60);
const MANIFESTS: &str = "application/vnd.oci.image.index.v1+json, \
                         application/vnd.oci.image.manifest.v1+json, \
                         application/vnd.docker.distribution.manifest.list.v2+json, \
                         application/vnd.docker.distribution.manifest.v2+json";

/// How a registry is reached.
#[derive(Debug)]
pub struct Access {
    /// For the registry and its `token_service`, which the operator wrote.
    pub written: Client,
    /// For anywhere else that the registry leads.
    pub untrusted: Client,
    /// Use `http://`, and let the registry lead to such URLs.
    pub plain_http: bool,
    /// Without one, the pull is anonymous.
    pub login: Option<Login>,
    /// The one origin besides the registry's that may be given the login.
    pub token_service: Option<Url>,
}

/// A user's name and password, or access token.
pub struct Login(HeaderValue);

impl Login {
    /// The name cannot hold a colon.
    pub fn new(username: &str, password: &[u8]) -> Self {
        let pair = Zeroizing::new([username.as_bytes(), b":", password].concat());
        let encoded = Zeroizing::new(STANDARD.encode(&*pair));
        // Base64 is always fit for a header.
        Self(authorization("Basic", &encoded).unwrap_or(HeaderValue::from_static("Basic")))
    }
}

impl fmt::Debug for Login {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Login(..)")
    }
}

fn authorization(scheme: &str, credentials: &str) -> Option<HeaderValue> {
    let mut value = HeaderValue::try_from(format!("{scheme} {credentials}")).ok()?;
    value.set_sensitive(true);
    Some(value)
}

pub(crate) struct Repository<'a> {
    reference: &'a Reference,
    access: &'a Access,
    base: Url,
    token_service: Option<Url>,
    /// What the registry last asked for.
    pass: Mutex<Option<HeaderValue>>,
}

/// One request, before any redirect.
struct Wanted {
    url: Url,
    headers: HeaderMap,
    size: u64,
    /// A layer may take any time, for as long as it keeps coming.
    is_layer: bool,
}

impl<'a> Repository<'a> {
    pub(crate) fn new(reference: &'a Reference, access: &'a Access) -> Result<Self> {
        let scheme = if access.plain_http { "http" } else { "https" };
        let (host, usual_service) = match reference.registry() {
            DOCKER_HUB => ("registry-1.docker.io", Url::parse("https://auth.docker.io").ok()),
            host => (host, None),
        };
        let base = format!("{scheme}://{host}/v2/{}/", reference.repository);
        let base = base.parse().map_err(|error| Error::NotFound(format!("{base}: {error}")))?;
        let token_service = access.token_service.clone().or(usual_service);
        Ok(Self { reference, access, base, token_service, pass: Mutex::default() })
    }

    pub(crate) async fn manifest(&self, version: impl fmt::Display) -> Result<Vec<u8>> {
        let mut wanted = self.wanted(&format!("manifests/{version}"))?;
        wanted.headers.insert(header::ACCEPT, HeaderValue::from_static(MANIFESTS));
        self.whole(self.get(&wanted).await?).await
    }

    pub(crate) async fn configuration(&self, digest: crate::Digest) -> Result<Vec<u8>> {
        self.whole(self.get(&self.wanted(&format!("blobs/{digest}"))?).await?).await
    }

    /// A layer from the byte `from` on, or whole if the status is not 206.
    pub(crate) async fn layer(&self, layer: &documents::Descriptor, from: u64) -> Result<Response> {
        let mut wanted = self.wanted(&format!("blobs/{}", layer.digest))?;
        (wanted.size, wanted.is_layer) = (layer.size.max(LARGEST_DOCUMENT), true);
        let range = HeaderValue::try_from(format!("bytes={from}-")).ok().filter(|_| from > 0);
        wanted.headers.extend(range.map(|range| (header::RANGE, range)));
        self.get(&wanted).await
    }

    fn wanted(&self, path: &str) -> Result<Wanted> {
        let url = self.base.join(path).map_err(|error| Error::Invalid(error.to_string()))?;
        Ok(Wanted { url, headers: HeaderMap::new(), size: LARGEST_DOCUMENT, is_layer: false })
    }

    async fn get(&self, wanted: &Wanted) -> Result<Response> {
        let used = self.pass.lock().await.clone();
        let mut reply = self.follow(wanted, used.as_ref()).await?;
        // Only the registry itself may say where to log in. Tokens expire, so it may at any time.
        if reply.status() == StatusCode::UNAUTHORIZED
            && reply.url().origin() == self.base.origin()
            && let Some(challenge) = Challenge::read(reply.headers())
        {
            let mut pass = self.pass.lock().await;
            if *pass == used {
                *pass = self.log_in(challenge).await?;
            }
            let renewed = pass.clone();
            drop(pass);
            if renewed.is_some() {
                reply = self.follow(wanted, renewed.as_ref()).await?;
            }
        }
        self.successful(reply)
    }

    async fn log_in(&self, challenge: Challenge) -> Result<Option<HeaderValue>> {
        #[derive(Deserialize)]
        struct Answer {
            token: Option<String>,
            access_token: Option<String>,
        }
        let login = self.access.login.as_ref().map(|login| &login.0);
        let Challenge::Bearer { realm, service } = challenge else { return Ok(login.cloned()) };
        let mut url: Url = realm.parse().map_err(|_| {
            Error::Unavailable(format!("the registry's token service {} is no URL", quote(&realm)))
        })?;
        if login.is_some() && !self.is_written(&url) {
            let origin = url.origin().ascii_serialization();
            return Err(Error::Forbidden(format!(
                "the registry wants its password sent to {origin}; if that is right, add \
                 `token_service = \"{origin}\"` to {}",
                self.table()
            )));
        }
        url.query_pairs_mut()
            .extend_pairs(service.map(|service| ("service", service)))
            .append_pair("scope", &format!("repository:{}:pull", self.reference.repository));
        let wanted = Wanted { url, ..self.wanted("")? };
        let reply = self.successful(self.follow(&wanted, login).await?)?;
        // The parser's error could repeat the token.
        let answer = lazaret_identity::json::parse::<Answer>(&self.whole(reply).await?).ok();
        let token = answer.and_then(|a| a.token.filter(|t| !t.is_empty()).or(a.access_token));
        let pass = token.and_then(|token| authorization("Bearer", &token));
        pass.map(Some).ok_or_else(|| Error::Unavailable("the token service gave no token".into()))
    }

    /// `pass` goes only to the origin that the request starts at.
    async fn follow(&self, wanted: &Wanted, pass: Option<&HeaderValue>) -> Result<Response> {
        let mut url = wanted.url.clone();
        for _ in 0..=MOST_REDIRECTS {
            let written = self.is_written(&url);
            if url.scheme() != "https" && !self.access.plain_http && !written {
                return Err(Error::Forbidden(format!(
                    "the registry leads to {}, which is not https://",
                    url.origin().ascii_serialization()
                )));
            }
            let request = Request::get(url.clone()).headers(wanted.headers.clone());
            let mut request = match wanted.is_layer {
                true => request.idle_timeout(PATIENCE),
                false => request.timeout(PATIENCE),
            };
            if let Some(pass) = pass.filter(|_| url.origin() == wanted.url.origin()) {
                request = request.header(header::AUTHORIZATION, pass.clone());
            }
            let client = if written { &self.access.written } else { &self.access.untrusted };
            let sent = client.send(request.no_redirects().max_bytes(wanted.size)).await;
            let reply = sent.map_err(|error| self.explain(error, written))?;
            let location = reply.headers().get(header::LOCATION);
            let next = location.and_then(|location| url.join(location.to_str().ok()?).ok());
            match (reply.status().as_u16(), next) {
                (301..=303 | 307 | 308, Some(next)) => url = next,
                _ => return Ok(reply),
            }
        }
        Err(Error::Unavailable(format!("the registry redirects more than {MOST_REDIRECTS} times")))
    }

    fn is_written(&self, url: &Url) -> bool {
        self.token_service.iter().chain([&self.base]).any(|known| known.origin() == url.origin())
    }

    async fn whole(&self, reply: Response) -> Result<Vec<u8>> {
        reply.bytes().await.map(Vec::from).map_err(|error| self.explain(error, true))
    }

    /// The reply's own words are left out: they could repeat a credential.
    fn successful(&self, reply: Response) -> Result<Response> {
        let (status, table) = (reply.status(), self.table());
        let answered = format!("{} answered {status}", reply.url().origin().ascii_serialization());
        Err(match (status.as_u16(), &self.access.login) {
            (200 | 206, _) => return Ok(reply),
            (401 | 403, None) => Error::Denied(format!(
                "{answered}; check the name, and if the image is private add `username` and \
                 `secret` to {table}"
            )),
            (401 | 403, Some(_)) => Error::Denied(format!(
                "{answered}; check the name, and the `username` and `secret` of {table}"
            )),
            (404, _) => Error::NotFound(format!("{answered}; check the name and the tag")),
            (429, _) => Error::Unavailable(format!("{answered}; wait, or log in through {table}")),
            _ => Error::Unavailable(answered),
        })
    }

    pub(crate) fn explain(&self, error: lazaret_net::Error, written: bool) -> Error {
        use lazaret_net::Error as Net;
        match error {
            Net::PrivateAddress { host, address, kind } if !written => Error::Forbidden(format!(
                "the registry leads to {host}, which is {kind}; add \"{address}\" to \
                 allow_private_untrusted to reach it"
            )),
            Net::PrivateAddress { .. } | Net::InvalidUrl(_) | Net::Certificate { .. } => {
                Error::Forbidden(error.to_string())
            }
            Net::TooLarge { .. } => Error::TooLarge(error.to_string()),
            // What rustls makes of an answer in plain HTTP.
            Net::Connect { ref cause, .. } if cause.contains("corrupt message") => {
                let table = self.table();
                Error::Forbidden(format!(
                    "{error}; without TLS it needs `plain_http = true` in {table}"
                ))
            }
            _ => Error::Unavailable(error.to_string()),
        }
    }

    fn table(&self) -> String {
        format!("[registries.\"{}\"]", self.reference.registry())
    }
}

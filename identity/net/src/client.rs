//! Sends requests: checks the URL, picks the connection pool for its port, and follows redirects.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use http::{Method, StatusCode, header};
use rustls::{ClientConfig, RootCertStore};
use tokio::sync::OnceCell;
use tokio::time::Instant;
use url::{Host, Url};

use crate::address::Guard;
use crate::error::host_of;
use crate::request::TimeLimit;
use crate::resolver::{GuardedResolver, SystemResolver};
use crate::{ConfigError, Error, PrivateDestination, Request, Resolver, Response, trust};

pub(crate) const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REDIRECTS: usize = 5;

/// The settings of a [`Client`].
#[must_use]
pub struct ClientBuilder {
    allow_private: Vec<PrivateDestination>,
    extra_roots: RootCertStore,
    resolver: Arc<dyn Resolver>,
}

impl ClientBuilder {
    /// Opens private destinations to every request of this client. URLs that come from a caller or
    /// from a fetched document need a client of their own.
    pub fn allow_private(mut self, entries: impl IntoIterator<Item = PrivateDestination>) -> Self {
        self.allow_private.extend(entries);
        self
    }

    /// Trusts the CA certificates in `pem`, beside the system's.
    pub fn add_roots(mut self, pem: &[u8]) -> Result<Self, ConfigError> {
        trust::add_pem(&mut self.extra_roots, pem)?;
        Ok(self)
    }

    /// Replaces the system's resolver.
    pub fn resolver(mut self, resolver: impl Resolver) -> Self {
        self.resolver = Arc::new(resolver);
        self
    }

    /// Makes the client. Nothing is loaded until its first request.
    pub fn build(self) -> Client {
        let Self { allow_private, extra_roots, resolver } = self;
        let pool = |port| Pool { guard: Guard::new(&allow_private, port), client: OnceCell::new() };
        let ports = allow_private.iter().filter_map(PrivateDestination::port);
        Client(Arc::new(Shared {
            named_ports: ports.map(|port| (port, pool(Some(port)))).collect(),
            other_ports: pool(None),
            extra_roots,
            tls: OnceCell::new(),
            resolver,
        }))
    }
}

/// The guarded client. Its clones share their connections.
#[derive(Clone)]
pub struct Client(Arc<Shared>);

struct Shared {
    // reqwest tells a resolver the name but not the port, so each port that the allow-list names
    // has a pool whose resolver knows it.
    named_ports: BTreeMap<u16, Pool>,
    other_ports: Pool,
    extra_roots: RootCertStore,
    tls: OnceCell<ClientConfig>,
    resolver: Arc<dyn Resolver>,
}

struct Pool {
    guard: Guard,
    client: OnceCell<reqwest::Client>,
}

impl Client {
    /// Starts from the system's roots and resolver, with no private destination open.
    pub fn builder() -> ClientBuilder {
        ClientBuilder {
            allow_private: Vec::new(),
            extra_roots: RootCertStore::empty(),
            resolver: Arc::new(SystemResolver),
        }
    }

    /// Makes the checks of [`send`](Self::send) that need no lookup: the scheme, and the address
    /// if the host is an IP literal.
    pub fn check(&self, url: &Url) -> Result<(), Error> {
        if !matches!(url.scheme(), "http" | "https") {
            return Err(Error::InvalidUrl("its scheme must be http or https"));
        }
        if !url.username().is_empty() || url.password().is_some() {
            return Err(Error::InvalidUrl("it must not hold a user name or password"));
        }
        let address = match url.host() {
            Some(Host::Ipv4(address)) => address.into(),
            Some(Host::Ipv6(address)) => address.into(),
            Some(Host::Domain(_)) => return Ok(()),
            None => return Err(Error::InvalidUrl("it has no host")),
        };
        self.pool(url).guard.check(address).map_err(|refused| Error::refused(url, refused))
    }

    /// Sends a request, and returns once the reply's head has arrived.
    pub async fn send(&self, request: Request) -> Result<Response, Error> {
        let Request { inner, time_limit, max_bytes, follow_redirects } = request;
        let (TimeLimit::Total(limit) | TimeLimit::Idle(limit)) = time_limit;
        let host = host_of(inner.url());
        let started = Instant::now();
        let exchange = async {
            if follow_redirects { self.follow(inner).await } else { self.send_once(inner).await }
        };
        let reply = tokio::time::timeout(limit, exchange)
            .await
            .map_err(|_| Error::Timeout { host, limit })??;
        Response::new(reply, time_limit, started, max_bytes)
    }

    async fn follow(&self, mut request: reqwest::Request) -> Result<reqwest::Response, Error> {
        let first = request.url().clone();
        let refuse = |cause: String| Error::Redirect { host: host_of(&first), cause };
        for _ in 0..=MAX_REDIRECTS {
            let again = request.try_clone();
            let reply = self.send_once(request).await?;
            let status = reply.status();
            let (301..=303 | 307 | 308, Some(location)) =
                (status.as_u16(), reply.headers().get(header::LOCATION))
            else {
                return Ok(reply);
            };
            let next = location.to_str().ok().and_then(|text| reply.url().join(text).ok());
            let next = next.ok_or_else(|| refuse("its Location is not a URL".into()))?;
            if next.origin() != first.origin() {
                let origin = next.origin().ascii_serialization();
                return Err(refuse(format!("it leads to another origin, {origin}")));
            }
            request = again.ok_or_else(|| refuse("a streamed body cannot be sent twice".into()))?;
            *request.url_mut() = next;
            if status == StatusCode::SEE_OTHER && request.method() != Method::HEAD {
                *request.method_mut() = Method::GET;
                *request.body_mut() = None;
                for name in [header::CONTENT_LENGTH, header::CONTENT_TYPE, header::CONTENT_ENCODING]
                {
                    request.headers_mut().remove(name);
                }
            }
        }
        Err(refuse(format!("there are more than {MAX_REDIRECTS} in a row")))
    }

    async fn send_once(&self, request: reqwest::Request) -> Result<reqwest::Response, Error> {
        let url = request.url().clone();
        // The connector dials an IP literal without asking the resolver.
        self.check(&url)?;
        let pool = self.pool(&url);
        let client = pool.client.get_or_try_init(|| self.open(&pool.guard)).await;
        let client = client.map_err(|cause| Error::Connect { host: host_of(&url), cause })?;
        client.execute(request).await.map_err(|error| Error::transport(&url, error))
    }

    fn pool(&self, url: &Url) -> &Pool {
        let named = url.port_or_known_default().and_then(|port| self.0.named_ports.get(&port));
        named.unwrap_or(&self.0.other_ports)
    }

    async fn open(&self, guard: &Guard) -> Result<reqwest::Client, String> {
        let tls = self.0.tls.get_or_try_init(|| async {
            let roots = self.0.extra_roots.clone();
            let loaded = tokio::task::spawn_blocking(|| trust::load(roots)).await;
            loaded.map_err(|e| e.to_string())?.map_err(|e| e.to_string())
        });
        let tls = tls.await?.clone();
        let resolver = GuardedResolver { resolver: self.0.resolver.clone(), guard: guard.clone() };
        reqwest::Client::builder()
            .tls_backend_preconfigured(tls)
            .dns_resolver(resolver)
            .no_proxy()
            // HTTP/2 would put all tenants' requests to a host on one connection, whose window and
            // streams a single slow reader could use up.
            .http1_only()
            .redirect(reqwest::redirect::Policy::none())
            // Another crate in the build can switch these on through reqwest's features.
            .no_gzip()
            .no_deflate()
            .no_brotli()
            .no_zstd()
            .user_agent(concat!("lazaret/", env!("CARGO_PKG_VERSION")))
            .connect_timeout(CONNECT_TIMEOUT)
            .pool_idle_timeout(Duration::from_secs(60))
            .pool_max_idle_per_host(16)
            .build()
            .map_err(|error| error.to_string())
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").finish_non_exhaustive()
    }
}

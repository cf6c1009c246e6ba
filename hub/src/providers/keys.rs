//! An issuer's JWK Set: a file, a URL, or wherever its OpenID metadata says.

use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, Utc};
use lazaret_identity::{Error, JwkSet, Jwt, json};
use serde::Deserialize;
use serde_json::Value;
use url::Url;

use crate::config::Config;
use crate::refusal::{Kind, Refusal, Result};
use crate::resolver::{Cache, Failure, Fetched, Fetcher, Freshness};
use crate::text;

const LARGEST: usize = 256 * 1024;

pub(crate) type Reader = fn(&[u8]) -> Result<JwkSet, Error>;

#[derive(Debug)]
pub(crate) struct KeySet(Keys);

/// Where the configuration says that an issuer's keys are.
pub(crate) struct Written<'a> {
    /// The setting, for a mistake to point at.
    pub(crate) setting: &'a [&'a str],
    /// A file or a URL. `None` if the issuer's metadata says.
    pub(crate) keys: Option<&'a str>,
    pub(crate) issuer: &'a str,
    pub(crate) read: Reader,
}

#[derive(Debug)]
enum Keys {
    File(Arc<JwkSet>),
    Remote(Arc<Remote>, Cache<(), JwkSet>),
}

#[derive(Debug)]
struct Remote {
    /// `None` if the issuer's metadata says where they are.
    url: Option<String>,
    issuer: String,
    read: Reader,
    lasts: Duration,
    written: Fetcher,
    untrusted: Fetcher,
}

/// Anyone can provoke this, so where the keys are and what went wrong is for the operator alone.
fn unavailable(cause: impl std::fmt::Display) -> Refusal {
    tracing::warn!("an issuer's keys cannot be had: {}", text::harmless(&cause.to_string()));
    let message = "the hub cannot get the keys of the token's issuer; its operator can see why";
    Kind::Busy.refuse("provider_unavailable", message)
}

/// How often a SPIFFE bundle asks to be fetched.
fn refresh_hint(bundle: &[u8]) -> Option<Duration> {
    let bundle: Value = json::parse(bundle).ok()?;
    bundle.get("spiffe_refresh_hint")?.as_u64().filter(|hint| *hint > 0).map(Duration::from_secs)
}

impl Remote {
    async fn fetch(self: Arc<Self>) -> Result<Fetched<JwkSet>, Failure> {
        let origin = |url: &str| Url::parse(url).ok().map(|url| url.origin());
        let (url, fetcher) = match &self.url {
            Some(url) => (url.clone(), &self.written),
            None => match self.discover().await? {
                url if origin(&url) == origin(&self.issuer) => (url, &self.written),
                url => (url, &self.untrusted),
            },
        };
        let bytes = fetcher.get(&url, LARGEST, unavailable).await?;
        let wrong = |error| Failure::Answer(unavailable(format!("{}: {error}", text::quote(&url))));
        let value = (self.read)(&bytes).map_err(wrong)?;
        Ok(Fetched { value, size: bytes.len(), lasts: refresh_hint(&bytes) })
    }

    async fn discover(&self) -> Result<String, Failure> {
        #[derive(Deserialize)]
        struct Metadata {
            issuer: String,
            jwks_uri: String,
        }
        let url = metadata_url(&self.issuer);
        let wrong = |cause: String| Failure::Answer(unavailable(format!("{url}: {cause}")));
        let metadata = json::parse(&self.written.get(&url, LARGEST, unavailable).await?);
        let Metadata { issuer, jwks_uri } = metadata.map_err(|error| wrong(error.to_string()))?;
        if issuer != self.issuer {
            return Err(wrong(format!("it is for the issuer {}", text::quote(&issuer))));
        }
        Ok(jwks_uri)
    }
}

pub(crate) fn metadata_url(issuer: &str) -> String {
    format!("{}/.well-known/openid-configuration", issuer.trim_end_matches('/'))
}

impl KeySet {
    /// `fetchers` are for what the operator wrote, and for what a document points to.
    pub(crate) fn load(
        config: &Config,
        place: &Written<'_>,
        fetchers: [&Fetcher; 2],
    ) -> Result<Self> {
        let Written { setting, keys, issuer, read } = *place;
        if let Some(file) = keys.filter(|keys| !keys.contains("://")) {
            let mistake = |cause: String| config.source.mistake(setting, cause);
            let text =
                text::read(&config.resolve(file.as_ref())).map_err(|e| mistake(e.message))?;
            let keys = read(text.as_bytes()).map_err(|error| mistake(error.to_string()))?;
            return Ok(Self(Keys::File(keys.into())));
        }
        let [written, untrusted] = fetchers.map(Fetcher::clone);
        let (url, issuer, lasts) = (keys.map(String::from), issuer.into(), config.did_cache.0);
        Ok(Self(Keys::Remote(
            Remote { url, issuer, read, lasts, written, untrusted }.into(),
            Cache::default(),
        )))
    }

    pub(crate) async fn get(&self, freshness: Freshness) -> Result<Arc<JwkSet>> {
        match &self.0 {
            Keys::File(keys) => Ok(keys.clone()),
            Keys::Remote(remote, cache) => {
                let fetch = || Ok(remote.clone().fetch());
                Ok(cache.get(&(), freshness, remote.lasts, fetch).await?.value)
            }
        }
    }

    /// When a good token expires. The outer error is the hub's: it cannot get the keys.
    pub(crate) async fn verify(
        &self,
        token: &Jwt,
        audience: &str,
    ) -> Result<Result<DateTime<Utc>, Error>> {
        let verify = |keys: Arc<JwkSet>| token.verify(&keys, audience, Utc::now());
        Ok(match verify(self.get(Freshness::Usual).await?) {
            Err(Error::UnlistedKey(_)) => verify(self.get(Freshness::Latest).await?),
            verdict => verdict,
        })
    }
}

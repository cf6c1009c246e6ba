//! What the configuration says about the operators' listener, metrics and traces.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use url::Url;

use super::{Config, RemoteCredential, Span, Tls, is_plain};
use crate::console::Role;
use crate::refusal::Result;

const LONGEST_SESSION: Duration = Duration::from_hours(24);

/// The operators' listener, which serves the console.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct OperatorsConfig {
    /// Without it, the first `lazaret console` opens a free port on loopback.
    pub(crate) listen: Option<SocketAddr>,
    /// The address that browsers use, where it is not `listen`. It has no path.
    pub(crate) public_url: Option<Url>,
    pub(crate) tls: Option<Tls>,
    /// A proxy in front ends TLS, so plain HTTP may be served off loopback.
    pub(crate) behind_proxy: bool,
    /// How long a sign-in lasts.
    pub(crate) session: Span,
    pub(crate) oidc: Option<OidcConfig>,
}

/// The company's OpenID provider, at which operators sign in.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct OidcConfig {
    /// Exactly as its tokens write it.
    pub(crate) issuer: String,
    pub(crate) client_id: String,
    /// The name of the secret that holds the client's. A public client has none.
    pub(crate) secret: Option<String>,
    /// Asked for beside `openid`.
    #[serde(default = "usual_scopes")]
    pub(crate) scopes: Vec<String>,
    /// The ID token's claim that decides the roles. Dots lead into objects.
    #[serde(default = "usual_claim")]
    pub(crate) claim: String,
    /// For each role, the values of that claim that give it.
    pub(crate) roles: BTreeMap<Role, Vec<String>>,
}

/// A listener for Prometheus, which serves `/metrics` alone.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct MetricsConfig {
    pub(crate) listen: SocketAddr,
    /// The name of the secret that a scrape must send as its bearer token.
    pub(crate) secret: Option<String>,
    /// Off loopback, whoever can reach it may read it with no token.
    #[serde(default)]
    pub(crate) public: bool,
}

/// Where spans go, as OTLP over HTTP.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct TracesConfig {
    /// Such as `http://127.0.0.1:4318`. Without a path it gets `/v1/traces`.
    endpoint: Url,
    pub(crate) credential: Option<RemoteCredential>,
    /// The share of traces that are kept, from 0 to 1.
    #[serde(default = "all")]
    pub(crate) sample: f64,
    /// Their `service.name`.
    #[serde(default = "usual_service")]
    pub(crate) service: String,
}

fn usual_scopes() -> Vec<String> {
    vec!["profile".into(), "email".into()]
}

fn usual_claim() -> String {
    "groups".into()
}

fn all() -> f64 {
    1.0
}

fn usual_service() -> String {
    "lazaret".into()
}

impl Default for OperatorsConfig {
    fn default() -> Self {
        let (listen, public_url, tls, behind_proxy, oidc) = Default::default();
        Self { listen, public_url, tls, behind_proxy, session: Span(Duration::from_hours(8)), oidc }
    }
}

impl OperatorsConfig {
    /// What cannot change under a serving hub.
    pub(crate) fn fixed(&self) -> impl PartialEq {
        (self.listen, &self.public_url, self.tls.is_some(), self.behind_proxy)
    }
}

impl TracesConfig {
    pub(crate) fn url(&self) -> Url {
        let mut url = self.endpoint.clone();
        if url.path() == "/" {
            url.set_path("/v1/traces");
        }
        url
    }
}

impl Config {
    pub(super) fn check_operators(&self) -> Result<()> {
        let OperatorsConfig { listen, public_url, tls, behind_proxy, session, oidc } =
            &self.operators;
        let (metrics, traces, oidc) = (self.metrics.as_ref(), self.traces.as_ref(), oidc.as_ref());
        let is_safe = |url: &Url| is_plain(url) && super::is_safe(url);
        let is_exposed = listen.is_some_and(|it| !it.ip().is_loopback());
        let is_partners = |address: SocketAddr| address == self.listen && address.port() != 0;
        let has_settings = public_url.is_some() || tls.is_some() || *behind_proxy || oidc.is_some();
        let rules: [(bool, &[&str], &str); 13] = [
            (
                listen.is_none() && has_settings,
                &["operators"],
                "add `listen`, such as \"127.0.0.1:7421\"",
            ),
            (
                listen.is_some_and(is_partners),
                &["operators", "listen"],
                "operators are never served on the partners' listener; choose another port",
            ),
            (
                is_exposed && tls.is_none() && !behind_proxy,
                &["operators", "listen"],
                "plain HTTP is served only on loopback; add `tls`, or `behind_proxy = true` if a \
                 proxy in front ends TLS",
            ),
            (
                (is_exposed || *behind_proxy) && public_url.is_none(),
                &["operators", "listen"],
                "add `public_url`: only that origin may use the console",
            ),
            (
                !public_url.iter().all(|url| is_safe(url) && url.path() == "/"),
                &["operators", "public_url"],
                "it must be https:// and a host, with no path; or http:// on loopback",
            ),
            (
                tls.is_some() && public_url.iter().any(|url| url.scheme() != "https"),
                &["operators", "public_url"],
                "with `tls`, it must start with https://",
            ),
            (
                !(Duration::from_secs(1)..=LONGEST_SESSION).contains(&session.0),
                &["operators", "session"],
                "it must be from 1s to 24h",
            ),
            (
                oidc.is_some_and(|it| !it.issuer.parse().is_ok_and(|url| is_safe(&url))),
                &["operators", "oidc", "issuer"],
                "it must be the issuer's https:// URL",
            ),
            (
                oidc.is_some_and(|it| {
                    let values = || it.roles.values().flatten();
                    values().next().is_none() || values().any(String::is_empty)
                }),
                &["operators", "oidc", "roles"],
                "say which values of the claim give a role, as in `roles.admin = [\"security\"]`",
            ),
            (
                metrics.is_some_and(|it| is_partners(it.listen)),
                &["metrics", "listen"],
                "metrics are never served on the partners' listener; choose another port",
            ),
            (
                metrics.is_some_and(|it| {
                    !it.listen.ip().is_loopback() && it.secret.is_none() && !it.public
                }),
                &["metrics", "listen"],
                "metrics name agents, hooks and secrets; off loopback, add `secret = \"NAME\"` for a \
                 bearer token, or `public = true`",
            ),
            (
                traces.is_some_and(|it| !is_plain(&it.endpoint)),
                &["traces", "endpoint"],
                super::PLAIN_URL,
            ),
            (
                traces.is_some_and(|it| !(0.0..=1.0).contains(&it.sample)),
                &["traces", "sample"],
                "it must be from 0 to 1",
            ),
        ];
        if let Some((_, keys, message)) = rules.into_iter().find(|(broken, ..)| *broken) {
            return Err(self.source.mistake(keys, message));
        }
        let issuer = oidc.and_then(|it| it.issuer.parse().ok());
        let written: [(&[&str], _); 2] = [
            (&["operators", "oidc", "issuer"], issuer),
            (&["traces", "endpoint"], traces.map(TracesConfig::url)),
        ];
        written.into_iter().try_for_each(|(keys, url)| {
            match url.map(|url| self.check_written(&url)) {
                Some(Err(error)) => Err(self.source.mistake(keys, error)),
                _ => Ok(()),
            }
        })
    }
}

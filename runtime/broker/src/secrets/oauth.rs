//! Trades a client secret for an access token (RFC 6749, 4.4), or it and a token that names the
//! caller (RFC 8693), and keeps the result until it nears its end.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use aws_lc_rs::digest;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use http::{HeaderValue, Method, StatusCode, header};
use lazaret_net::{Client, Request};
use percent_encoding::percent_encode;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::time::Instant;
use url::Url;
use zeroize::Zeroizing;

use super::swap::{ESCAPED, sensitive};
use crate::{Hub, Secret, Subject, Veto};

/// For a token that does not say how long it lasts.
const ASSUMED_LIFE: Duration = Duration::from_secs(120);
const LONGEST_LIFE: Duration = Duration::from_secs(24 * 60 * 60);
/// A token is renewed this long before its end, or halfway if that is later.
const MARGIN: Duration = Duration::from_secs(60);
const MOST_CACHED: usize = 1024;
/// Each one slows the scrubbing of every reply.
const MOST_SCRUBBED: usize = 8;
const MAX_REPLY_BYTES: u64 = 64 * 1024;
/// The only words of an endpoint that are repeated: any others might quote a secret.
const ERRORS: [&str; 7] = [
    "invalid_request",
    "invalid_client",
    "invalid_grant",
    "invalid_scope",
    "invalid_target",
    "unauthorized_client",
    "unsupported_grant_type",
];

#[derive(Debug, Clone, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(inline)]
pub(super) struct OAuth {
    token_url: Endpoint,
    client_id: String,
    #[serde(default)]
    grant: Grant,
    #[serde(default)]
    client_auth: ClientAuth,
    scope: Option<String>,
    audience: Option<String>,
    resource: Option<String>,
    subject_audience: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(inline, !try_from, with = "String")]
struct Endpoint(Url);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(inline)]
enum Grant {
    #[default]
    ClientCredentials,
    TokenExchange,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(inline)]
enum ClientAuth {
    #[default]
    Basic,
    Post,
}

impl TryFrom<String> for Endpoint {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let url = Url::parse(&text).ok().filter(|url| {
            matches!(url.scheme(), "http" | "https") && !url.authority().contains('@')
        });
        url.map(Self).ok_or("token_url must be an https:// or http:// URL with no user name")
    }
}

#[derive(Deserialize)]
struct Issued {
    access_token: Option<String>,
    /// Some endpoints write the number as a string.
    expires_in: Option<serde_json::Value>,
    error: Option<String>,
}

impl OAuth {
    pub(super) async fn subject(&self, hub: &(impl Hub + ?Sized)) -> Result<Option<Subject>, Veto> {
        if self.grant != Grant::TokenExchange {
            return Ok(None);
        }
        let audience = self.subject_audience.as_deref().unwrap_or(self.token_url.0.as_str());
        hub.subject(audience).await.map(Some).map_err(|error| {
            tracing::warn!(%error, "cannot name a caller for a token exchange");
            Veto::new("no_subject", "the token is for a caller, and the hub can name none here")
        })
    }

    fn request(&self, secret: &[u8], subject: Option<&Subject>) -> Result<Request, Veto> {
        let escape = |text: &[u8]| Zeroizing::new(percent_encode(text, ESCAPED).to_string());
        let mut request = Request::new(Method::POST, self.token_url.0.clone());
        let mut form: Vec<(&str, &[u8])> = match subject {
            None => vec![("grant_type", b"client_credentials")],
            Some(subject) => vec![
                ("grant_type", b"urn:ietf:params:oauth:grant-type:token-exchange"),
                ("subject_token", subject.token.usable().unwrap_or_default()),
                ("subject_token_type", b"urn:ietf:params:oauth:token-type:jwt"),
                ("requested_token_type", b"urn:ietf:params:oauth:token-type:access_token"),
            ],
        };
        let optional =
            [("scope", &self.scope), ("audience", &self.audience), ("resource", &self.resource)];
        form.extend(
            optional.iter().filter_map(|(n, value)| Some((*n, value.as_ref()?.as_bytes()))),
        );
        let id = self.client_id.as_bytes();
        match self.client_auth {
            ClientAuth::Post => form.extend([("client_id", id), ("client_secret", secret)]),
            ClientAuth::Basic => {
                let pair = Zeroizing::new([escape(id).as_str(), &escape(secret)].join(":"));
                let pair = Zeroizing::new(STANDARD.encode(&*pair));
                let value = sensitive(Zeroizing::new([b"Basic ", pair.as_bytes()].concat()))?;
                request = request.header(header::AUTHORIZATION, value);
            }
        }
        let form = form.iter().map(|(name, value)| [name, escape(value).as_str()].join("="));
        let form = Zeroizing::new(form.collect::<Vec<_>>());
        let media_type = HeaderValue::from_static("application/x-www-form-urlencoded");
        Ok(request
            .header(header::CONTENT_TYPE, media_type)
            .header(header::ACCEPT, HeaderValue::from_static("application/json"))
            .body(Bytes::from_owner(Zeroizing::new(form.join("&").into_bytes())))
            .no_redirects()
            .max_bytes(MAX_REPLY_BYTES))
    }

    async fn fetch(&self, request: Request, client: &Client) -> Result<Token, Veto> {
        let failed = |why: String| {
            let endpoint = self.token_url.0.authority();
            Veto::bad_gateway("token_failed", format!("no token came from {endpoint}: {why}"))
        };
        let unreachable = |error: lazaret_net::Error| match error {
            lazaret_net::Error::PrivateAddress { .. } => Veto::from(error),
            error => failed(error.to_string()),
        };
        let asked = Instant::now();
        let reply = client.send(request).await.map_err(unreachable)?;
        let status = reply.status();
        let issued = serde_json::from_slice::<Issued>(&reply.bytes().await.map_err(unreachable)?);
        let Ok(Issued { access_token, expires_in, error }) = issued else {
            return Err(failed(format!("it answered {} without readable JSON", status.as_u16())));
        };
        let value = access_token.map(|token| Secret::from(token.into_bytes()));
        let Some(value) = value.filter(|v| status == StatusCode::OK && v.usable().is_some()) else {
            let known = ERRORS.into_iter().find(|known| error.as_deref() == Some(known));
            let why = known.unwrap_or("no usable token");
            return Err(failed(format!("it answered {} with {why}", status.as_u16())));
        };
        let seconds = expires_in.and_then(|n| n.as_u64().or_else(|| n.as_str()?.parse().ok()));
        let life = seconds.map_or(ASSUMED_LIFE, Duration::from_secs).min(LONGEST_LIFE);
        Ok(Token { value: Arc::new(value), renew_at: asked + (life - MARGIN.min(life / 2)) })
    }
}

struct Token {
    value: Arc<Secret>,
    renew_at: Instant,
}

/// Locked during a fetch, so that requests which arrive together make one.
type Entry = Arc<tokio::sync::Mutex<Option<Token>>>;

/// One binding's tokens, newest first.
#[derive(Default)]
pub(super) struct Tokens {
    cache: Mutex<VecDeque<(Vec<u8>, Entry)>>,
    recent: Mutex<VecDeque<Arc<Secret>>>,
}

impl Tokens {
    pub(super) async fn get(
        &self,
        oauth: &OAuth,
        secret: &[u8],
        subject: Option<&Subject>,
        client: &Client,
    ) -> Result<Arc<Secret>, Veto> {
        let entry = self.entry(secret, subject);
        let mut entry = entry.lock().await;
        if let Some(token) = entry.as_ref().filter(|token| Instant::now() < token.renew_at) {
            return Ok(token.value.clone());
        }
        let token = oauth.fetch(oauth.request(secret, subject)?, client).await?;
        let mut recent = lock(&self.recent);
        recent.truncate(MOST_SCRUBBED - 1);
        recent.push_front(token.value.clone());
        Ok(entry.insert(token).value.clone())
    }

    /// The secret's value is part of the key, so a new one never finds the old one's token.
    fn entry(&self, secret: &[u8], subject: Option<&Subject>) -> Entry {
        let mut key = digest::digest(&digest::SHA256, secret).as_ref().to_vec();
        key.extend(subject.iter().flat_map(|subject| subject.key.bytes()));
        let mut cache = lock(&self.cache);
        let found = cache.iter().position(|(own, _)| *own == key).and_then(|at| cache.remove(at));
        let entry = found.map(|(_, entry)| entry).unwrap_or_default();
        cache.truncate(MOST_CACHED - 1);
        cache.push_front((key, entry.clone()));
        entry
    }

    pub(super) fn recent(&self) -> Vec<Arc<Secret>> {
        lock(&self.recent).iter().cloned().collect()
    }

    pub(super) fn forget(&self, rejected: &[Arc<Secret>]) {
        for (_, entry) in lock(&self.cache).iter() {
            // One that is locked is most likely being replaced, and else the next 401 finds it.
            if let Ok(mut entry) = entry.try_lock() {
                entry.take_if(|token| rejected.iter().any(|one| Arc::ptr_eq(one, &token.value)));
            }
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

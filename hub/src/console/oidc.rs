//! Signs operators in at their company's OpenID provider: the authorization code flow, with PKCE.
//!
//! Nothing is kept for a browser that has only begun. Its cookie holds a seed, from which a key of
//! this hub's makes the state, the nonce and the verifier.

use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::hmac;
use axum::extract::{RawQuery, State};
use axum::response::{IntoResponse, Redirect};
use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use chrono::Utc;
use http::{HeaderMap, HeaderValue, Method, header};
use lazaret_identity::{JwkSet, Jwt, json};
use lazaret_provenance::Hash;
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::{Semaphore, SemaphorePermit};
use url::Url;
use url::form_urlencoded::{Serializer, byte_serialize, parse};

use super::Operator;
use super::gate::Gate;
use super::roles::LONGEST_NAME;
use super::sessions::random;
use crate::agents::Site;
use crate::config::{OidcConfig, is_loopback};
use crate::log::Event;
use crate::providers::metadata_url;
use crate::refusal::{Refusal, Result};
use crate::telemetry::metrics;
use crate::text;

pub(super) const CALLBACK: &str = "/oidc/callback";
/// The provider's redirect comes from another site, so the cookie cannot be strict.
const FLOW: (&str, &str) = ("-flow", "Lax");
const FLOW_LIFETIME: Duration = Duration::from_mins(10);
const DEADLINE: Duration = Duration::from_secs(10);
const LARGEST: u64 = 256 * 1024;
/// Anyone who reaches the listener can have the hub ask the provider.
const AT_ONCE: usize = 16;

#[derive(Debug)]
pub(super) struct Client {
    key: hmac::Key,
    turns: Semaphore,
}

#[derive(Deserialize)]
struct Metadata {
    issuer: String,
    authorization_endpoint: Url,
    token_endpoint: Url,
    jwks_uri: Url,
    token_endpoint_auth_methods_supported: Option<Vec<String>>,
}

/// A code for the page, and a cause for the operator's log alone.
struct Failure(&'static str, String);

struct Provider<'a> {
    site: &'a Site,
    config: &'a OidcConfig,
    metadata: Metadata,
}

fn unavailable(cause: impl ToString) -> Failure {
    Failure("provider_unavailable", cause.to_string())
}

fn invalid(cause: impl ToString) -> Failure {
    Failure("invalid_token", cause.to_string())
}

impl Client {
    pub(super) fn new() -> Result<Self> {
        let key = lazaret_identity::random::<32>().map_err(Refusal::internal)?;
        Ok(Self { key: hmac::Key::new(hmac::HMAC_SHA256, &key), turns: Semaphore::new(AT_ONCE) })
    }

    /// In the order of asking, so that a few clients in a loop cannot keep others out.
    async fn turn(&self) -> Result<SemaphorePermit<'_>, Failure> {
        let turn = tokio::time::timeout(DEADLINE, self.turns.acquire()).await;
        turn.map_err(|_| unavailable("too many at once"))?.map_err(unavailable)
    }

    fn derive(&self, what: &str, seed: &str) -> String {
        URL_SAFE_NO_PAD.encode(hmac::sign(&self.key, format!("{what} {seed}").as_bytes()))
    }

    /// Whether this browser began the flow that has this state, and not long ago.
    fn began(&self, seed: &str, state: &str) -> bool {
        let expires = seed.split_once('.').and_then(|(expires, _)| expires.parse::<i64>().ok());
        let state = URL_SAFE_NO_PAD.decode(state).unwrap_or_default();
        hmac::verify(&self.key, format!("state {seed}").as_bytes(), &state).is_ok()
            && expires > Some(Utc::now().timestamp())
    }
}

/// Only the issuer's own origin is the operator's word. The rest come from a document.
async fn fetch(
    (site, config): (&Site, &OidcConfig),
    url: &Url,
    form: Option<(HeaderMap, String)>,
) -> Result<bytes::Bytes, Failure> {
    if url.scheme() != "https" && !is_loopback(url) {
        return Err(unavailable(format!("{url} is not https://")));
    }
    let is_written = Url::parse(&config.issuer).is_ok_and(|it| it.origin() == url.origin());
    let client = if is_written { &site.written } else { &site.untrusted };
    let request = match form {
        Some((headers, body)) => {
            lazaret_net::Request::new(Method::POST, url.clone()).headers(headers).body(body)
        }
        None => lazaret_net::Request::get(url.clone()),
    };
    let reply = client.send(request.no_redirects().timeout(DEADLINE).max_bytes(LARGEST)).await;
    let reply = reply.map_err(unavailable)?;
    let (status, body) = (reply.status(), reply.bytes().await.map_err(unavailable)?);
    if !status.is_success() {
        let error = json::parse::<Value>(&body).ok();
        let error = error.as_ref().and_then(|it| it.get("error")?.as_str()).map(text::quote);
        return Err(unavailable(format!("{url} answered {status} {}", error.unwrap_or_default())));
    }
    Ok(body)
}

impl<'a> Provider<'a> {
    async fn discover(site: &'a Site) -> Result<Self, Failure> {
        let config = site.config.operators.oidc.as_ref();
        let config = config.ok_or(Failure("no_provider", "there is no [operators.oidc]".into()))?;
        let url = metadata_url(&config.issuer).parse().map_err(unavailable)?;
        let metadata = json::parse(&fetch((site, config), &url, None).await?);
        let metadata: Metadata = metadata.map_err(unavailable)?;
        let login = &metadata.authorization_endpoint;
        if metadata.issuer != config.issuer {
            return Err(unavailable(format!("{url} is for {}", text::quote(&metadata.issuer))));
        }
        if login.scheme() != "https" && !(login.scheme() == "http" && is_loopback(login)) {
            return Err(unavailable(format!("{login} is not https://")));
        }
        Ok(Self { site, config, metadata })
    }

    async fn id_token(&self, gate: &Gate, code: &str, seed: &str) -> Result<Jwt, Failure> {
        let OidcConfig { client_id, secret, .. } = self.config;
        let mut form = vec![
            ("grant_type", "authorization_code".to_owned()),
            ("code", code.into()),
            ("redirect_uri", format!("{}{CALLBACK}", gate.url)),
            ("code_verifier", gate.oidc.derive("verifier", seed)),
        ];
        let kind = HeaderValue::from_static("application/x-www-form-urlencoded");
        let mut headers = HeaderMap::from_iter([(header::CONTENT_TYPE, kind)]);
        let methods = self.metadata.token_endpoint_auth_methods_supported.as_ref();
        let takes_basic =
            methods.is_none_or(|all| all.iter().any(|it| it == "client_secret_basic"));
        match secret {
            None => form.push(("client_id", client_id.clone())),
            Some(name) => {
                let secret = gate.hub.secrets.get(name).await.map_err(unavailable)?;
                let missing = || unavailable(format!("run `lazaret secret set {name}`"));
                let secret = secret.ok_or_else(missing)?;
                if takes_basic {
                    let [id, secret] = [client_id.as_bytes(), &secret]
                        .map(|it| String::from_iter(byte_serialize(it)));
                    let basic = format!("Basic {}", STANDARD.encode(format!("{id}:{secret}")));
                    let mut basic = HeaderValue::try_from(basic).map_err(unavailable)?;
                    basic.set_sensitive(true);
                    headers.insert(header::AUTHORIZATION, basic);
                } else {
                    form.push(("client_id", client_id.clone()));
                    form.push(("client_secret", String::from_utf8_lossy(&secret).into()));
                }
            }
        }
        let form = Serializer::new(String::new()).extend_pairs(form).finish();
        let whose = (self.site, self.config);
        let reply = fetch(whose, &self.metadata.token_endpoint, Some((headers, form))).await?;
        let reply: Value = json::parse(&reply).map_err(|_| invalid("the answer is not JSON"))?;
        let token = reply.get("id_token").and_then(Value::as_str);
        let token =
            Jwt::read(token.ok_or_else(|| invalid("there is no ID token"))?).map_err(invalid)?;

        let keys = JwkSet::read(&fetch(whose, &self.metadata.jwks_uri, None).await?);
        token.verify(&keys.map_err(unavailable)?, client_id, Utc::now()).map_err(invalid)?;
        let audiences = token.claims().get("aud").and_then(Value::as_array).map_or(1, Vec::len);
        let party = token.text("azp").or((audiences == 1).then_some(client_id));
        let rules = [
            (token.text("iss") == Some(&self.config.issuer), "it is from another issuer"),
            (party == Some(client_id), "it was issued to another client"),
            (
                token.text("nonce") == Some(&gate.oidc.derive("nonce", seed)),
                "it is for another sign-in",
            ),
        ];
        rules
            .into_iter()
            .find(|(holds, _)| !holds)
            .map_or(Ok(token), |(_, cause)| Err(invalid(cause)))
    }
}

/// Whom a checked token names, with the roles that the configuration gives them.
fn operator(config: &OidcConfig, token: &Jwt) -> Result<Operator, Failure> {
    let subject = token.text("sub").filter(|it| (1..=LONGEST_NAME).contains(&it.len()));
    let subject = subject.ok_or_else(|| invalid("it has no `sub`"))?;
    let claims = Value::Object(token.claims().clone());
    // At some providers, anyone can give themselves any address.
    let has_email = claims.get("email_verified").is_some_and(|it| *it == true || *it == "true");
    let nested = || config.claim.split('.').try_fold(&claims, |value, name| value.get(name));
    let claim = claims.get(&config.claim).or_else(nested);
    let claim = claim.filter(|_| config.claim != "email" || has_email);
    let held = claim.map(|it| it.as_array().map_or(std::slice::from_ref(it), Vec::as_slice));
    let is_held = |value: &String| held.into_iter().flatten().any(|it| it == value);
    let roles = config.roles.iter().filter(|(_, values)| values.iter().any(is_held));
    let name = token.text("email").filter(|_| has_email).or(token.text("preferred_username"));
    Ok(Operator {
        name: name.filter(|it| (1..=LONGEST_NAME).contains(&it.len())).unwrap_or(subject).into(),
        roles: roles.map(|(role, _)| *role).collect(),
        issuer: Some(config.issuer.clone()),
        subject: Some(subject.into()),
    })
}

/// The page explains the code. Nothing that the provider wrote goes back to the browser.
fn turn_back(gate: &Gate, Failure(code, cause): Failure) -> Redirect {
    if gate.reloader.site().config.operators.oidc.is_some() {
        metrics::signed_in(false);
        tracing::warn!(code, cause = text::cut(&cause), "a sign-in to the console failed");
    }
    Redirect::to(&format!("{}/#error={code}", gate.url))
}

pub(super) async fn start(State(gate): State<Arc<Gate>>) -> Result<impl IntoResponse> {
    let seed = format!("{}.{}", (Utc::now() + FLOW_LIFETIME).timestamp(), random()?);
    let site = gate.reloader.site();
    let login = async {
        let _turn = gate.oidc.turn().await?;
        let Provider { config, metadata, .. } = Provider::discover(&site).await?;
        let challenge = Hash::of(&[gate.oidc.derive("verifier", &seed).as_bytes()]);
        let more = config.scopes.iter().map(String::as_str).filter(|it| *it != "openid");
        let mut url = metadata.authorization_endpoint;
        url.query_pairs_mut().extend_pairs([
            ("response_type", "code"),
            ("client_id", &config.client_id),
            ("redirect_uri", &format!("{}{CALLBACK}", gate.url)),
            ("scope", &["openid"].into_iter().chain(more).collect::<Vec<_>>().join(" ")),
            ("state", &gate.oidc.derive("state", &seed)),
            ("nonce", &gate.oidc.derive("nonce", &seed)),
            ("code_challenge", &URL_SAFE_NO_PAD.encode(challenge.0)),
            ("code_challenge_method", "S256"),
        ]);
        Ok(Redirect::to(url.as_str()))
    };
    let redirect = login.await.unwrap_or_else(|failure| turn_back(&gate, failure));
    Ok((gate.set_cookie(FLOW, &seed, FLOW_LIFETIME), redirect))
}

/// Ends in a link like the CLI's, which the page then redeems.
pub(super) async fn callback(
    State(gate): State<Arc<Gate>>,
    RawQuery(query): RawQuery,
    headers: HeaderMap,
) -> impl IntoResponse {
    let (site, query) = (gate.reloader.site(), query.unwrap_or_default());
    let given = |name| parse(query.as_bytes()).find(|it| it.0 == name).map(|it| it.1.into_owned());
    let state = given("state").unwrap_or_default();
    let seed = gate.cookies(&headers, FLOW.0).find(|seed| gate.oidc.began(seed, &state));
    let finish = async {
        let stale = || Failure("sign_in_expired", "this browser has not just begun it".into());
        let seed = seed.ok_or_else(stale)?;
        let refused = || Failure("provider_refused", given("error").unwrap_or_default());
        let code = given("code").ok_or_else(refused)?;
        let _turn = gate.oidc.turn().await?;
        let provider = Provider::discover(&site).await?;
        if given("iss").is_some_and(|issuer| issuer != provider.config.issuer) {
            return Err(invalid("the answer is from another issuer"));
        }
        let operator = operator(provider.config, &provider.id_token(&gate, &code, seed).await?)?;
        if operator.roles.is_empty() {
            if let Ok(entry) = (Event::SignIn { operator: &operator, verdict: "deny" }).entry() {
                // They are refused either way, and the store has reported its own failure.
                let _ = gate.hub.store.log(entry).await;
            }
            let (name, claim) = (operator.name, &provider.config.claim);
            return Err(Failure("no_role", format!("no value of {name}'s `{claim}` gives a role")));
        }
        let link = gate.hub.console.sessions.invite(operator, Some(provider.config.clone()));
        Ok(Redirect::to(&format!("{}/#code={}", gate.url, link.map_err(unavailable)?.0)))
    };
    let redirect = finish.await.unwrap_or_else(|failure| turn_back(&gate, failure));
    (gate.set_cookie(FLOW, "", Duration::ZERO), redirect)
}

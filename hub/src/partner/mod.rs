//! A partner's side of the hub: it signs each request, checks the card, and attests when asked.

mod attester;
mod connect;
mod front;
mod identity;
mod pack;
mod pinned;
mod proof;
pub(crate) mod reply;
mod submitting;

use std::path::Path;
use std::time::Duration;

use a2a::AgentCard;
use bytes::Bytes;
use chrono::Utc;
use futures_util::stream::{self, BoxStream, StreamExt};
use http::{HeaderMap, HeaderValue, Method, header};
use lazaret_attestation::Appraisal;
use lazaret_identity::vouch::{Purpose, VouchedKeys};
use lazaret_identity::{Did, Jwk, SigningKey, request_signature};
use serde_json::{Value, json};
use url::Url;

pub(crate) use attester::{Attester, Platform};
pub(crate) use connect::Proxy;
pub(crate) use front::Front;
pub(crate) use identity::{Identity, carried, read_chain, read_key, speaking_for};
pub(crate) use pack::pack;
pub(crate) use pinned::HubPolicy;
use pinned::Pinned;
pub(crate) use proof::Proof;

use crate::admission::wire::{ATTESTATION, CREDENTIAL, HubDocument, Lodged, PROTECTED, Token};
use crate::protocols::problem;
use crate::refusal::{Kind, Refusal, Result};
use crate::{config, text};

const CONNECT_DEADLINE: Duration = Duration::from_secs(10);
/// For all but a task's own calls, which last as long as the task does.
const DEADLINE: Duration = Duration::from_secs(60);
const LARGEST_RECEIPT: usize = 256 << 20;
const ESCAPED: &percent_encoding::AsciiSet = &percent_encoding::NON_ALPHANUMERIC.remove(b'-');
const KEEP_ALIVE: Duration = Duration::from_secs(30);

/// A client of one hub.
pub(crate) struct Session {
    http: reqwest::Client,
    /// Speaks HTTP/2 from the start, as gRPC must.
    http2: reqwest::Client,
    /// The hub's public URL, with no slash at its end.
    url: String,
    document: HubDocument,
    identity: Option<Identity>,
    /// Set if the hub must attest.
    pinned: Option<Pinned>,
}

impl Session {
    /// Finds the hub at `url`. With an identity, it must be the hub that the credential names.
    pub(crate) async fn open(
        url: &Url,
        identity: Option<Identity>,
        ca: Option<&Path>,
        demand: Option<HubPolicy>,
    ) -> Result<Self> {
        if demand.is_some() && url.scheme() != "https" {
            let message = "`--hub-policy` needs https://: a hub's evidence is bound to its TLS key";
            return Err(Kind::Usage.refuse("insecure_url", message));
        }
        if url.scheme() != "https" && !(url.scheme() == "http" && config::is_loopback(url)) {
            let message = format!("{url} must start with https://, unless it is on loopback");
            return Err(Kind::Usage.refuse("insecure_url", message));
        }
        let pem = ca.map(text::read).transpose()?;
        let roots = match ca.zip(pem.as_ref()) {
            Some((path, pem)) => {
                let roots =
                    reqwest::Certificate::from_pem_bundle(pem.as_bytes()).unwrap_or_default();
                if roots.is_empty() {
                    return Err(Refusal::file(path, "it holds no PEM certificate"));
                }
                Some(roots)
            }
            // So that a machine with no system bundle can still reach its own loopback.
            None => (url.scheme() == "http").then(Vec::new),
        };
        let pinned = demand.map(|demand| Pinned::new(demand, pem.as_deref())).transpose()?;
        let tls = pinned.as_ref().map(Pinned::tls).transpose()?;
        let builder = || {
            let builder = reqwest::Client::builder()
                .redirect(reqwest::redirect::Policy::none())
                .connect_timeout(CONNECT_DEADLINE)
                .tcp_keepalive(KEEP_ALIVE);
            let builder = if config::is_loopback(url) { builder.no_proxy() } else { builder };
            match (&tls, &roots) {
                (Some(tls), _) => builder.tls_backend_preconfigured(tls.clone()),
                (None, Some(roots)) => builder.tls_certs_only(roots.clone()),
                (None, None) => builder,
            }
        };
        let http = builder().build().map_err(reply::unreachable)?;
        let http2 = builder().http2_prior_knowledge().build().map_err(reply::unreachable)?;

        let url = url.as_str().trim_end_matches('/').to_owned();
        let document: HubDocument =
            reply::json(get(&http, format!("{url}/.well-known/lazaret.json")).await?).await?;
        // TLS has shown that the server is the one that a did:web names.
        let web = url.strip_prefix("https://").and_then(|location| Did::web(location).ok());
        let named = identity.as_ref().map(|identity| &identity.claims.hub);
        if let Some(expected) =
            named.filter(|hub| **hub != document.did && Some(*hub) != web.as_ref())
        {
            let message =
                format!("the credential is for the hub {expected}, and {url} is {}", document.did);
            return Err(Kind::Failed.refuse("wrong_hub", message));
        }
        Ok(Self { http, http2, url, document, identity, pinned })
    }

    /// The hub's proof of what it runs, renewed if it is due. `None` if none is demanded.
    pub(crate) async fn hub_proof(&self) -> Result<Option<Appraisal>> {
        let Some(pinned) = &self.pinned else { return Ok(None) };
        pinned.check(&self.http, &self.url, &self.document.did).await.map(Some)
    }

    /// An agent's card or the hub's own, signed by a key that the hub's root vouches for, for this very address.
    pub(crate) async fn card(&self, agent: Option<&str>) -> Result<AgentCard> {
        let url = format!(
            "{}/{}",
            self.url,
            agent.map(|name| format!("agents/{name}/")).unwrap_or_default()
        );
        let bytes =
            reply::bytes(get(&self.http, format!("{url}.well-known/agent-card.json")).await?)
                .await?;
        let card =
            lazaret_agent_cards::verify(&bytes, &self.card_keys().await?).map_err(untrusted)?;
        let here = |signed: &str| {
            signed == url || signed.replacen("://127.0.0.1", "://localhost", 1) == url
        };
        if !card.supported_interfaces.iter().any(|interface| here(&interface.url)) {
            let signed =
                card.supported_interfaces.first().map(|interface| text::quote(&interface.url));
            return Err(untrusted(format!(
                "the card is for {}; call that URL",
                signed.unwrap_or_default()
            )));
        }
        Ok(card)
    }

    /// Asked for each time, since the hub may have rotated or withdrawn one.
    async fn card_keys(&self) -> Result<Vec<Jwk>> {
        let now: HubDocument =
            reply::json(get(&self.http, format!("{}/.well-known/lazaret.json", self.url)).await?)
                .await?;
        let vouched = VouchedKeys::verify(&now.keys, &self.document.did).map_err(|error| {
            untrusted(format!("the hub's DID does not vouch for its keys: {error}"))
        })?;
        let keys =
            vouched.keys(Purpose::Cards).iter().filter_map(|did| did.key().ok().map(Into::into));
        Ok(keys.collect())
    }

    pub(crate) async fn token(&self) -> Result<Token> {
        reply::json(self.ask("/token", Vec::new(), None).await?).await
    }

    pub(crate) async fn lodge(&self) -> Result<Lodged> {
        reply::json(self.ask("/credential", Vec::new(), None).await?).await
    }

    /// Calls a JSON-RPC method, and returns each result: one, or a stream's many.
    pub(crate) async fn call(
        &self,
        agent: &str,
        method: &str,
        params: &Value,
        proof: Option<&Proof>,
    ) -> Result<BoxStream<'static, Result<Value>>> {
        let body =
            json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params }).to_string();
        let (key, token) = proof.map(|proof| (&proof.key, proof.result.token.as_str())).unzip();
        let response = self.post(&format!("/agents/{agent}/"), body.into(), key, token).await?;
        let replies = match crate::sse::is_stream(response.headers()) {
            true => reply::events(response),
            false => stream::once(reply::json(response)).boxed(),
        };
        let result = |mut reply: Value| match problem::read(&reply) {
            Some(refusal) => Err(refusal),
            None => reply
                .get_mut("result")
                .map(Value::take)
                .ok_or_else(|| reply::unreadable("it has no result")),
        };
        Ok(replies.map(move |reply| result(reply?)).boxed())
    }

    /// The receipt of a task that has ended, not yet checked.
    pub(crate) async fn receipt(
        &self,
        agent: &str,
        task: &str,
        proof: Option<&Proof>,
    ) -> Result<Vec<u8>> {
        let (key, token) = proof.map(|proof| (&proof.key, proof.result.token.as_str())).unzip();
        let task = percent_encoding::utf8_percent_encode(task, ESCAPED);
        let path = format!("/agents/{agent}/receipts/{task}");
        let response = self.send(Method::GET, &path, HeaderMap::new(), Bytes::new(), key, token);
        reply::at_most(LARGEST_RECEIPT, reply::successful(response.await?).await?).await
    }

    async fn ask(
        &self,
        path: &str,
        body: Vec<u8>,
        attested_key: Option<&SigningKey>,
    ) -> Result<reqwest::Response> {
        let late = |_| {
            Kind::Failed
                .refuse("unreachable", format!("{} did not answer within {DEADLINE:?}", self.url))
        };
        tokio::time::timeout(DEADLINE, self.post(path, body, attested_key, None))
            .await
            .map_err(late)?
    }

    async fn post(
        &self,
        path: &str,
        body: Vec<u8>,
        attested_key: Option<&SigningKey>,
        ear: Option<&str>,
    ) -> Result<reqwest::Response> {
        let mut headers = HeaderMap::new();
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        headers.insert("a2a-version", HeaderValue::from_static(a2a::VERSION));
        reply::successful(
            self.send(Method::POST, path, headers, body.into(), attested_key, ear).await?,
        )
        .await
    }

    /// Signs a request and sends it.
    async fn send(
        &self,
        method: Method,
        path: &str,
        mut headers: HeaderMap,
        body: Bytes,
        attested_key: Option<&SigningKey>,
        ear: Option<&str>,
    ) -> Result<reqwest::Response> {
        self.hub_proof().await?;
        let invalid = |error: String| Kind::Usage.refuse("invalid_url", error);
        // Parsed first, so that what is signed is what will be sent.
        let url = Url::parse(&format!("{}{path}", self.url))
            .map_err(|error| invalid(error.to_string()))?;
        if let Some(ear) = ear {
            headers.insert(ATTESTATION, ear.try_into().map_err(reply::unreadable)?);
        }
        if let Some(Identity { key, credential, .. }) = &self.identity {
            headers.insert(CREDENTIAL, credential.clone());
            let target =
                http::Uri::try_from(url.as_str()).map_err(|error| invalid(error.to_string()))?;
            let request = request_signature::Request {
                method: &method,
                target: &target,
                headers: &headers,
                body: &body,
            };
            let keys: Vec<_> = [key].into_iter().chain(attested_key).collect();
            headers = request_signature::sign(request, PROTECTED, &keys, Utc::now())
                .map_err(Refusal::internal)?;
        }
        let client = if crate::protocols::is_grpc(&headers) { &self.http2 } else { &self.http };
        client
            .request(method, url)
            .headers(headers)
            .body(body)
            .send()
            .await
            .map_err(reply::unreachable)
    }
}

fn untrusted(cause: impl std::fmt::Display) -> Refusal {
    Kind::Failed.refuse("untrusted_card", cause)
}

async fn get(http: &reqwest::Client, url: String) -> Result<reqwest::Response> {
    reply::successful(
        http.get(url)
            .header("a2a-version", a2a::VERSION)
            .timeout(DEADLINE)
            .send()
            .await
            .map_err(reply::unreachable)?,
    )
    .await
}

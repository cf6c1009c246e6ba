//! A client of Vault or OpenBao: its logins, its KV engines and its Transit engine.

use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use http::{HeaderName, HeaderValue, Method, StatusCode};
use lazaret_net::Request;
use serde_json::{Value as Json, json};
use tokio::sync::Mutex;
use url::Url;
use zeroize::Zeroizing;

use super::{Value, local};
use crate::config::Config;
use crate::config::secrets::{AppRole, KvEntry, KvVersion, Login, VaultPath};
use crate::refusal::{Kind, Result};
use crate::text;

const TOKEN: HeaderName = HeaderName::from_static("x-vault-token");
const NAMESPACE: HeaderName = HeaderName::from_static("x-vault-namespace");
/// A Vault Agent or Proxy can demand it.
const REQUEST: HeaderName = HeaderName::from_static("x-vault-request");
/// For each exchange, and for a login with its wait for others'.
const PATIENCE: Duration = Duration::from_secs(5);

pub(super) struct VaultServer {
    client: lazaret_net::Client,
    url: Url,
    namespace: Option<HeaderValue>,
    login: Login,
    /// The token of the last AppRole login.
    session: Arc<Mutex<Option<Value>>>,
}

struct Answer {
    status: StatusCode,
    body: Json,
}

impl Answer {
    fn accepted(self, path: &str) -> Result<Json, String> {
        let errors = self.body.get("errors").and_then(Json::as_array).into_iter().flatten();
        let words = errors.filter_map(Json::as_str).flat_map(str::split_whitespace).take(40);
        let said = words.collect::<Vec<_>>().join(" ");
        match self.status {
            StatusCode::OK => Ok(self.body),
            StatusCode::NOT_FOUND if said.is_empty() => Err(format!("Vault has nothing at {path}")),
            status => Err(format!("Vault answered {status} for {path}: {said}")),
        }
    }
}

fn text_at<'a>(answer: &'a Json, pointer: &str) -> Result<&'a str, String> {
    let text = answer.pointer(pointer).and_then(Json::as_str);
    text.ok_or_else(|| format!("Vault's answer has no {pointer}"))
}

impl VaultServer {
    /// The configuration's server. It shares the login of `same`, since a secret ID may be for one
    /// use.
    pub(super) fn new(config: &Config, same: Option<&Self>) -> Result<Self> {
        let written = config.vault.as_ref().ok_or_else(|| {
            let message = "the configuration needs a [vault] table, with a `url` and a `token`";
            Kind::Usage.refuse("invalid_config", message)
        })?;
        let client = config.outbound_client(&config.allow_private)?;
        client.check(&written.url).map_err(|e| config.source.mistake(&["vault", "url"], e))?;
        let namespace = written.namespace.as_ref().map(|name| name.as_str().parse()).transpose();
        let namespace = namespace.map_err(|e| config.source.mistake(&["vault", "namespace"], e))?;
        let mut login = written.login.clone();
        let (Login::Token(proof) | Login::AppRole(AppRole { secret_id: proof, .. })) = &mut login;
        *proof = local::resolved(proof, config);
        let session = same.map(|server| server.session.clone()).unwrap_or_default();
        Ok(Self { client, url: written.url.clone(), namespace, login, session })
    }

    pub(super) async fn read(&self, entry: &KvEntry) -> Result<Value, String> {
        let KvEntry { mount, path, field, kv } = entry;
        let (path, pointer) = match kv {
            KvVersion::One => (format!("{mount}/{path}"), "/data"),
            KvVersion::Two => (format!("{mount}/data/{path}"), "/data/data"),
        };
        let answer = self.ask(&path, None).await?;
        let about = |cause: &str| format!("the field {} of {path}: {cause}", text::quote(field));
        match answer.pointer(pointer).and_then(|fields| fields.get(field)) {
            Some(Json::String(text)) => {
                local::value(text.as_bytes()).map_err(|cause| about(&cause))
            }
            Some(_) => Err(about("it is not a string")),
            None => Err(about("there is none")),
        }
    }

    pub(super) async fn wrap(
        &self,
        mount: &VaultPath,
        key: &VaultPath,
        plain: &[u8],
    ) -> Result<String, String> {
        let body = json!({ "plaintext": BASE64_STANDARD.encode(plain) });
        let answer = self.ask(&format!("{mount}/encrypt/{key}"), Some(body)).await?;
        text_at(&answer, "/data/ciphertext").map(String::from)
    }

    pub(super) async fn unwrap(
        &self,
        mount: &VaultPath,
        key: &VaultPath,
        wrapped: &str,
    ) -> Result<Value, String> {
        let body = json!({ "ciphertext": wrapped });
        let answer = self.ask(&format!("{mount}/decrypt/{key}"), Some(body)).await?;
        let plain = BASE64_STANDARD.decode(text_at(&answer, "/data/plaintext")?);
        plain.map(Zeroizing::new).map_err(|_| "Vault's plaintext is not base64".into())
    }

    async fn ask(&self, path: &str, body: Option<Json>) -> Result<Json, String> {
        let token = self.token(None).await?;
        let answer = self.send(path, Some(&token), body.as_ref()).await?;
        if answer.status == StatusCode::FORBIDDEN && matches!(self.login, Login::AppRole(_)) {
            // A policy's refusal looks the same as a token's end, and must not cause a login each.
            let lookup = self.send("auth/token/lookup-self", Some(&token), None).await?;
            if lookup.status == StatusCode::FORBIDDEN {
                let token = self.token(Some(&token)).await?;
                return self.send(path, Some(&token), body.as_ref()).await?.accepted(path);
            }
        }
        answer.accepted(path)
    }

    /// A token other than `ended`.
    async fn token(&self, ended: Option<&Value>) -> Result<Value, String> {
        let role = match &self.login {
            Login::AppRole(role) => role,
            Login::Token(token) => {
                return local::read(token).await.map_err(|cause| format!("Vault's token: {cause}"));
            }
        };
        let turn = async {
            let mut session = self.session.lock().await;
            session.take_if(|token| Some(&*token) == ended);
            match &*session {
                Some(token) => Ok(token.clone()),
                None => Ok(session.insert(self.log_in(role).await?).clone()),
            }
        };
        let late = |_| format!("Vault gave no token within {PATIENCE:?}");
        tokio::time::timeout(PATIENCE, turn).await.map_err(late)?
    }

    async fn log_in(&self, role: &AppRole) -> Result<Value, String> {
        let secret_id = local::read(&role.secret_id).await;
        let secret_id = secret_id.map_err(|cause| format!("the AppRole's secret ID: {cause}"))?;
        let body =
            json!({ "role_id": role.role_id, "secret_id": String::from_utf8_lossy(&secret_id) });
        let path = format!("auth/{}/login", role.mount);
        let answer = self.send(&path, None, Some(&body)).await?.accepted(&path)?;
        local::value(text_at(&answer, "/auth/client_token")?.as_bytes())
    }

    async fn send(
        &self,
        path: &str,
        token: Option<&Value>,
        body: Option<&Json>,
    ) -> Result<Answer, String> {
        let mut url = self.url.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().push("v1").extend(path.split('/'));
        }
        let mut request = match body {
            Some(body) => Request::new(Method::POST, url)
                .body(Bytes::from_owner(Zeroizing::new(body.to_string().into_bytes()))),
            None => Request::get(url),
        };
        request = request.timeout(PATIENCE).header(REQUEST, HeaderValue::from_static("true"));
        if let Some(token) = token {
            let mut token = HeaderValue::from_bytes(token).map_err(|error| error.to_string())?;
            token.set_sensitive(true);
            request = request.header(TOKEN, token);
        }
        if let Some(namespace) = &self.namespace {
            request = request.header(NAMESPACE, namespace.clone());
        }
        let failed = |error| format!("Vault cannot be reached: {error}");
        let reply = self.client.send(request).await.map_err(failed)?;
        let status = reply.status();
        // A parser's message could quote the secret.
        match lazaret_identity::json::parse(&reply.bytes().await.map_err(failed)?) {
            Ok(body) => Ok(Answer { status, body }),
            Err(_) => Err(format!("Vault answered {status} for {path}, and not in JSON")),
        }
    }
}

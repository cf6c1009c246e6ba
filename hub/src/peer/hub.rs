//! A remote agent that is on another Lazaret hub. This hub calls it as a partner in its own right,
//! says on whose behalf, and exchanges receipts with it.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use chrono::{DateTime, Utc};
use http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use lazaret_identity::request_signature::{self, Request};
use lazaret_identity::vouch::Purpose;
use lazaret_identity::{Did, SigningKey};
use lazaret_provenance::Salt;
use lazaret_provenance::delegation::{Acknowledgment, OnBehalfOf};
use lazaret_provenance::receipt::Receipt;
use url::{Position, Url};

use super::{Link, invalid};
use crate::admission::speaker;
use crate::admission::wire::{CREDENTIAL, ON_BEHALF_OF, PROTECTED, SALT, SPEAKER};
use crate::config::{AgentConfig, Config, PeerConfig};
use crate::locked::Locked;
use crate::partner::{carried, read_chain};
use crate::refusal::{Kind, Refusal, Result};
use crate::state::Keys;

const LARGEST_RECEIPT: usize = 4 << 20;

#[derive(Debug)]
pub(crate) struct PeerHub {
    pub(crate) did: Did,
    /// The agent's name there.
    pub(crate) agent: String,
    /// That, and the agents that it may call in turn.
    pub(crate) scope: BTreeSet<String>,
    url: Url,
    keys: Arc<Keys>,
    credential: HeaderValue,
    /// The root's word for a key, and when that was given.
    speaker: Mutex<Option<(Did, DateTime<Utc>, HeaderValue)>>,
}

fn header_value(text: String) -> Result<HeaderValue> {
    text.try_into().map_err(Refusal::internal)
}

impl PeerHub {
    /// `None` unless the agent has a `peer`.
    pub(crate) fn load(
        agent: &AgentConfig,
        config: &Config,
        keys: &Arc<Keys>,
    ) -> Result<Option<Arc<Self>>> {
        let (Some(PeerConfig { credential, scope }), Some(url), Some(name)) =
            (&agent.peer, &agent.url, agent.name_on_peer())
        else {
            return Ok(None);
        };
        let path = config.resolve(credential);
        let chain = read_chain(&path)?;
        let (claims, own) = (chain.last(), &keys.did);
        let mistake = |why: String| {
            Err(Kind::Usage.refuse("invalid_config", format!("{}: {why}", path.display())))
        };
        if claims.subject != *own || claims.hub.key().is_err() {
            return mistake(format!(
                "it must be from the other hub's `lazaret partner admit {own}`"
            ));
        }
        let scope: BTreeSet<_> =
            scope.as_ref().unwrap_or(&claims.agents).iter().cloned().chain([name.into()]).collect();
        if let Some(other) = scope.iter().find(|name| !claims.agents.contains(name)) {
            return mistake(format!("it does not allow the agent `{other}`"));
        }
        Ok(Some(Arc::new(Self {
            did: claims.hub.clone(),
            agent: name.into(),
            scope,
            url: url.clone(),
            keys: keys.clone(),
            credential: carried(&chain)?,
            speaker: Mutex::default(),
        })))
    }

    fn speaker(&self, key: &SigningKey) -> Result<HeaderValue> {
        let mut held = self.speaker.locked();
        match &*held {
            Some((did, at, word))
                if did == key.did() && Utc::now() < *at + speaker::LIFETIME / 2 =>
            {
                Ok(word.clone())
            }
            _ => {
                let word =
                    header_value(speaker::appoint(&self.keys.root()?, key.did(), &self.did)?)?;
                Ok(held.insert((key.did().clone(), Utc::now(), word)).2.clone())
            }
        }
    }

    /// All of a request's headers, with the credential and the signature.
    pub(super) fn sign(
        &self,
        method: &Method,
        url: &Url,
        mut headers: HeaderMap,
        body: &[u8],
    ) -> Result<HeaderMap> {
        let key = self.keys.current(Purpose::Requests);
        headers.insert(CREDENTIAL, self.credential.clone());
        headers.insert(SPEAKER, self.speaker(&key)?);
        let target = url[..Position::AfterQuery].parse().map_err(invalid)?;
        let request = Request { method, target: &target, headers: &headers, body };
        request_signature::sign(request, PROTECTED, &[&key], Utc::now()).map_err(Refusal::internal)
    }

    /// The headers that go with a task's first message.
    pub(crate) fn on_behalf_of(&self, claims: OnBehalfOf, salt: &Salt) -> Result<HeaderMap> {
        let mut headers = HeaderMap::new();
        headers.insert(ON_BEHALF_OF, header_value(self.keys.say(&self.did, claims)?)?);
        headers.insert(SALT, header_value(hex::encode(salt.0))?);
        Ok(headers)
    }

    async fn exchange(
        &self,
        link: &Link,
        method: Method,
        task: &str,
        body: String,
    ) -> Result<Vec<u8>> {
        let mut url = self.url.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().extend(["receipts", task]);
        }
        let kind = (header::CONTENT_TYPE, HeaderValue::from_static("application/jose"));
        let headers = (!body.is_empty()).then_some(kind).into_iter().collect();
        let reply = link.exchange(method, url, headers, body.into()).await?;
        let status = reply.status;
        match status.is_success() {
            true => reply.whole(LARGEST_RECEIPT).await,
            false if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS => {
                Err(Kind::Busy.refuse("agent_unreachable", format!("it answered {status}")))
            }
            false => Err(Kind::Failed.refuse("receipt_refused", format!("it answered {status}"))),
        }
    }

    /// Not yet checked.
    pub(crate) async fn receipt(&self, link: &Link, task: &str) -> Result<Receipt> {
        Receipt::read(&self.exchange(link, Method::GET, task, String::new()).await?)
            .map_err(invalid)
    }

    pub(crate) async fn acknowledge(&self, link: &Link, claims: Acknowledgment) -> Result<()> {
        let task = claims.task.clone();
        self.exchange(link, Method::POST, &task, self.keys.say(&self.did, claims)?).await.map(drop)
    }
}

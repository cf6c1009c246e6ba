//! A request that a rule allows, as the hub holds it while it decides.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::StreamExt;
use http::HeaderMap;
use http_body_util::BodyExt;

use crate::body::{self, Held};
use crate::broker::Agent;
use crate::exchange::Line;
use crate::ready::Upload;
use crate::secrets::{self, Cleared, Loaded};
use crate::{Content, Decision, Form, Hub, Ready, Target, Veto};

/// Digests that would no longer match a replaced body.
const DIGESTS: [&str; 4] = ["content-md5", "digest", "content-digest", "repr-digest"];

/// A request that the rules allow. Nothing has been looked up or sent.
pub struct Action {
    pub(crate) agent: Arc<Agent>,
    pub(crate) line: Arc<Line>,
    pub(crate) target: Arc<Target>,
    pub(crate) headers: HeaderMap,
    pub(crate) cleared: Cleared,
    /// The body's length, unless it is chunked.
    pub(crate) length: Option<u64>,
    pub(crate) states_length: bool,
    pub(crate) held: Option<Held>,
    pub(crate) plain_reply: bool,
}

impl Action {
    /// Where it goes.
    pub fn target(&self) -> &Arc<Target> {
        &self.target
    }

    /// The names of the stored secrets that it would use.
    pub fn secrets(&self) -> &[String] {
        &self.line.decision.secrets
    }

    /// The record of its being allowed.
    pub fn decision(&self) -> &Decision {
        &self.line.decision
    }

    /// The headers that will be forwarded, with handles in place of secrets. Of an AWS signature
    /// only the region and service are left. Framing and `Accept-Encoding` are settled later.
    pub fn headers(&self) -> &HeaderMap {
        &self.headers
    }

    /// Whether it has a body, or a chunked one that has not been read.
    pub fn has_body(&self) -> bool {
        self.length != Some(0)
    }

    /// Reads the whole body, which is then what is sent. It is held in memory up to 16 MiB, and in
    /// an unnamed file up to 4 GiB. If this fails or is dropped midway, nothing can be sent.
    pub async fn content(&mut self) -> Result<Content, Veto> {
        if let Some(held) = &self.held {
            return Ok(held.content.clone());
        }
        let unread = self.line.unread.take().ok_or_else(body::unfinished)?;
        let held = Held::read(unread, &self.agent.room).await?;
        Ok(self.hold(held))
    }

    /// Sends `body` in place of the agent's.
    pub fn replace_body(&mut self, body: Bytes) {
        for name in DIGESTS {
            self.headers.remove(name);
        }
        let content = self.hold(Held::new(body));
        secrets::restate_payload(&mut self.headers, &content);
    }

    fn hold(&mut self, held: Held) -> Content {
        self.states_length |= self.length.is_none();
        self.length = Some(held.content.len);
        self.held.insert(held).content.clone()
    }

    /// Says that the hub will read the reply, which then arrives uncompressed or not at all.
    pub fn plain_reply(&mut self) {
        self.plain_reply = true;
    }

    /// Fetches the stored secrets and checks that they are usable. It contacts nobody, and succeeds
    /// only once, since it takes the body.
    pub async fn prepare(&mut self, hub: &(impl Hub + ?Sized)) -> Result<Ready, Veto> {
        let content = match self.cleared.signs_body(&self.headers) {
            true => Some(self.content().await?),
            false => None,
        };
        let request = (&self.headers, content.as_ref());
        let loaded = match self.target.form() {
            Form::Tunnel => Loaded::default(),
            _ => self.agent.secrets.load(&self.cleared, request, hub).await?,
        };
        let (mut url, mut headers) = (self.target.url().clone(), self.headers.clone());
        loaded.swap(&mut url, &mut headers)?;
        let chunks = match self.held.take() {
            Some(held) => held.into_chunks(),
            None => {
                self.line.unread.take().ok_or_else(body::unfinished)?.into_data_stream().boxed()
            }
        };
        Ok(Ready {
            agent: self.agent.clone(),
            line: self.line.clone(),
            target: self.target.clone(),
            url,
            headers,
            upload: Upload { chunks, length: self.length, states_length: self.states_length },
            loaded,
            plain_reply: self.plain_reply,
        })
    }
}

// Queries and headers often hold credentials.
impl fmt::Debug for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Action").field(self.decision()).finish()
    }
}

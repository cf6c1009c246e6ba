//! One HTTP exchange inside JWE. The hub signs its request and seals it to the attested key. The
//! request holds a new key, under which the reply comes back in numbered frames.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD as BASE64URL;
use chrono::{DateTime, Utc};
use http::{HeaderMap, HeaderName, HeaderValue};
use lazaret_identity::Did;
use lazaret_identity::jwe::{self, Header, OpeningKey, SharedKey};
use lazaret_provenance::Hash;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::wire::{Heard, Signed};
use crate::refusal::{Kind, Refusal, Result};
use crate::state::Keys;

pub(crate) const MEDIA_TYPE: &str = "application/jose";
/// The path of a request that only asks whether the agent still holds its key.
pub(crate) const PROBE: &str = "*";
/// The most plaintext in one frame, and the most that such a frame takes on the wire.
pub(crate) const FRAME: usize = 64 << 10;
pub(crate) const LARGEST_FRAME: usize = 2 * FRAME;
const REQUEST_TYP: &str = "lazaret-sealed-request+jwt";

/// Headers as they travel inside a seal.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Fields(BTreeMap<String, String>);

/// A request, but for its body.
#[derive(Serialize, Deserialize)]
pub(crate) struct Call {
    pub(crate) method: String,
    pub(crate) path: String,
    pub(crate) headers: Fields,
}

#[derive(Serialize, Deserialize)]
struct Claims {
    aud: Did,
    #[serde(flatten)]
    call: Call,
    body_sha256: Hash,
    reply_key: String,
}

/// The first frame of a reply.
#[derive(Serialize, Deserialize)]
pub(crate) struct Head {
    pub(crate) status: u16,
    pub(crate) headers: Fields,
}

/// A request that the hub signed for this key. It may yet be a replay.
pub(crate) struct Request {
    pub(crate) call: Call,
    pub(crate) body: Vec<u8>,
    /// The same for every copy of the request.
    pub(crate) id: Hash,
    pub(crate) expires: i64,
    pub(crate) reply: Frames,
}

/// One end of a reply.
#[derive(Debug)]
pub(crate) struct Frames {
    key: SharedKey,
    next: u64,
}

impl Fields {
    pub(crate) fn of(headers: &HeaderMap) -> Result<Self> {
        let field = |(name, value): (&HeaderName, &HeaderValue)| {
            let value = std::str::from_utf8(value.as_bytes())
                .map_err(|_| invalid(format!("the header {name} is not UTF-8")))?;
            Ok((name.to_string(), value.into()))
        };
        headers.iter().map(field).collect::<Result<_>>().map(Self)
    }

    pub(crate) fn headers(self) -> Result<HeaderMap> {
        let header = |(name, value): (String, String)| {
            // From text, `http` takes only ASCII.
            let value = HeaderValue::from_bytes(value.as_bytes()).map_err(invalid)?;
            Ok((name.parse::<HeaderName>().map_err(invalid)?, value))
        };
        self.0.into_iter().map(header).collect()
    }
}

fn invalid(cause: impl std::fmt::Display) -> Refusal {
    Kind::InvalidRequest.refuse("invalid_seal", cause)
}

/// The sealed request, and what opens its reply.
pub(crate) fn seal(keys: &Keys, to: &Did, call: Call, body: &[u8]) -> Result<(String, Frames)> {
    let key = lazaret_identity::random().map_err(Refusal::internal)?;
    let (body_sha256, reply_key) = (Hash::of(&[body]), BASE64URL.encode(key));
    let claims = Claims { aud: to.clone(), call, body_sha256, reply_key };
    let line = json!(Signed::new(keys, REQUEST_TYP, claims)?).to_string();
    let plaintext = [line.as_bytes(), b"\n", body].concat();
    let sealed = to.key().and_then(|to| jwe::seal(&to, Header::new(), &plaintext));
    Ok((sealed.map_err(invalid)?, Frames::new(key)))
}

impl Request {
    pub(crate) fn open(
        sealed: &[u8],
        key: &OpeningKey,
        hub: &Did,
        now: DateTime<Utc>,
    ) -> Result<Self> {
        let sealed = std::str::from_utf8(sealed).map_err(invalid)?;
        let mut line = key.open(sealed).map_err(invalid)?.plaintext;
        let end = line.iter().position(|byte| *byte == b'\n');
        let body = line.split_off(end.ok_or_else(|| invalid("it has no signed line"))? + 1);
        let Heard::<Claims> { said, expires, .. } = Signed::read(&line, REQUEST_TYP, hub, now)?;
        if said.aud != Did::of(key.public()) || said.body_sha256 != Hash::of(&[&body]) {
            return Err(invalid("the hub signed it for another key or body"));
        }
        let reply = BASE64URL.decode(said.reply_key).ok().and_then(|key| key.try_into().ok());
        let reply: [u8; 32] = reply.ok_or_else(|| invalid("`reply_key` has 32 bytes"))?;
        let id = Hash::of(&[&reply]);
        Ok(Self { call: said.call, body, id, expires, reply: Frames::new(reply) })
    }
}

impl Frames {
    fn new(key: [u8; 32]) -> Self {
        Self { key: SharedKey::new(key), next: 0 }
    }

    /// The next frame as a Server-Sent Event. An empty one ends the reply.
    pub(crate) fn seal(&mut self, plaintext: &[u8]) -> Result<String> {
        let header = Header::from_iter([("seq".into(), self.next.into())]);
        self.next += 1;
        Ok(format!("data: {}\n\n", self.key.seal(header, plaintext).map_err(Refusal::internal)?))
    }

    /// The content of the next frame, or why this is not it.
    pub(crate) fn open(&mut self, frame: &str) -> Result<Vec<u8>, String> {
        let opened = self.key.open(frame).map_err(|error| error.to_string())?;
        if opened.header.get("seq").and_then(Value::as_u64) != Some(self.next) {
            return Err(format!("frame {} is missing or out of order", self.next));
        }
        self.next += 1;
        Ok(opened.plaintext)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_in_utf_8_arrives_as_it_was_sent_and_a_line_break_does_not() {
        let value = HeaderValue::from_bytes("inline; filename=é".as_bytes()).unwrap();
        let sent = HeaderMap::from_iter([(http::header::CONTENT_DISPOSITION, value)]);
        assert_eq!(Fields::of(&sent).unwrap().headers().unwrap(), sent);
        assert!(Fields([("a".into(), "b\r\nc: d".into())].into()).headers().is_err());
    }
}

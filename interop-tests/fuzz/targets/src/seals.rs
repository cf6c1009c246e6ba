//! The hub's sealed requests to a remote agent, and the frames of a reply.

#[path = "../../../../hub/src/mutual/sealed.rs"]
#[allow(dead_code, reason = "nothing is sent")]
mod sealed;
#[path = "../../../../hub/src/mutual/wire.rs"]
#[allow(dead_code, reason = "only its signed line is needed")]
mod wire;

use std::sync::LazyLock;

use chrono::Utc;
use lazaret_identity::jwe::{self, Header, OpeningKey};
use lazaret_identity::{Did, json};
use lazaret_provenance::Hash;
use sealed::{Call, Fields, Request};
use serde_json::{Value, json};

use crate::state::Keys;
use crate::{Parser, Seeds, base64url, texts};

pub(crate) const PARSERS: &[Parser] = &[
    (|| vec![PLAINTEXT.clone()], plaintext),
    (claims, signed),
    (|| texts(["\0\x01\x02"]), frames),
];

const BODY: &[u8] = b"a\nbody";
static HUB: LazyLock<Keys> = LazyLock::new(Keys::new);
static AGENT: LazyLock<OpeningKey> = LazyLock::new(|| OpeningKey::generate().unwrap());
static PLAINTEXT: LazyLock<Vec<u8>> = LazyLock::new(|| AGENT.open(&seal().0).unwrap().plaintext);

fn seal() -> (String, sealed::Frames) {
    let call = Call { method: "POST".into(), path: "/a".into(), headers: Fields::default() };
    sealed::seal(&HUB, &Did::of(AGENT.public()), call, BODY).unwrap()
}

/// Anyone can seal to the agent's key. It is opened at a time when no request has expired.
fn open(plaintext: &[u8]) -> Option<Request> {
    let sealed = jwe::seal(AGENT.public(), Header::new(), plaintext).ok()?;
    Request::open(sealed.as_bytes(), &AGENT, &HUB.did, Default::default()).ok()
}

/// Nothing is accepted but what the hub signed.
fn plaintext(input: &[u8]) -> Option<()> {
    let Request { call, body, .. } = open(input)?;
    assert!(body == BODY && call.method == "POST" && call.path == "/a");
    assert!(call.headers.headers().unwrap().is_empty());
    Some(())
}

fn claims() -> Seeds {
    texts([json!({
        "aud": Did::of(AGENT.public()), "body_sha256": Hash::of(&[BODY]), "reply_key": base64url([1; 32]),
        "method": "GET", "path": "/", "headers": { "a": "é" },
    })])
}

/// Whatever the hub signs counts only for this key and this body.
fn signed(input: &[u8]) -> Option<()> {
    let claims: Value = json::parse(input).ok()?;
    let line = wire::Signed::new(&HUB, "lazaret-sealed-request+jwt", &claims).ok()?;
    let request = open(&[json!(line).to_string().as_bytes(), b"\n", BODY].concat())?;
    assert_eq!(claims["aud"], json!(Did::of(AGENT.public())));
    assert_eq!(serde_json::from_value(claims["body_sha256"].clone()).ok(), Some(Hash::of(&[BODY])));
    request.call.headers.headers().ok().map(drop)
}

/// Each byte names the frame that arrives next. Only the one that is due opens.
fn frames(input: &[u8]) -> Option<()> {
    let (request, mut reader) = seal();
    let mut writer = Request::open(request.as_bytes(), &AGENT, &HUB.did, Utc::now()).unwrap().reply;
    let events = [0, 1, 2, 3].map(|number| writer.seal(&[number]).unwrap());
    let mut due = 0;
    for number in input.iter().take(16).map(|byte| byte % 4) {
        let frame = events[usize::from(number)].strip_prefix("data: ").unwrap().trim_end();
        assert_eq!(reader.open(frame).ok(), (number == due).then(|| vec![number]));
        due += u8::from(number == due);
    }
    (due > 0).then_some(())
}

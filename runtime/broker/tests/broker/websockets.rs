//! WebSockets, with the test writing each frame of the server.

use std::sync::atomic::Ordering::SeqCst;

use lazaret_broker::{Form, Via};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::net::TcpStream;

use crate::rig::{ByHand, Rig, SECRET, read_until, rest, soon};

const CONFIG: &str = r#"
    egress = ["GET http://api.test:OWN/*"]
    secrets.TOKEN = { secret = "api", hosts = ["http://api.test:OWN"] }
"#;
/// The key and its answer are the example in RFC 6455.
const ASK: &str = "Connection: Upgrade\nUpgrade: websocket\nSec-WebSocket-Version: 13\n\
    Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\nSec-WebSocket-Extensions: permessage-deflate";
const ACCEPT: &str = "Upgrade: websocket\nSec-WebSocket-Accept: s3pPLMBiTxaQ9kYGzzhZRbK+xOo=";

struct Ends {
    rig: Rig,
    agent: DuplexStream,
    server: TcpStream,
    /// The heads that each received.
    asked: String,
    answered: String,
}

async fn open(answer: &str) -> Ends {
    let (rig, server) = ByHand::behind(CONFIG).await;
    let mut agent = rig.open(Via::Proxy);
    let url = format!("http://api.test:{}/", server.port);
    let request = format!("GET {url} HTTP/1.1\nAuthorization: $TOKEN\n{ASK}\n\n");
    agent.write_all(rig.fill(&request).replace('\n', "\r\n").as_bytes()).await.unwrap();
    let mut server = server.accept().await;
    let asked = read_until(&mut server, "\r\n\r\n").await;
    let reply = format!("HTTP/1.1 101 Switching\nConnection: Upgrade\n{answer}\n\n");
    server.write_all(reply.replace('\n', "\r\n").as_bytes()).await.unwrap();
    let answered = read_until(&mut agent, "\r\n\r\n").await;
    Ends { rig, agent, server, asked, answered }
}

fn frame(first: u8, payload: &str) -> Vec<u8> {
    let length = match payload.len() {
        short @ ..126 => vec![short as u8],
        long => [&[127][..], &(long as u64).to_be_bytes()].concat(),
    };
    [&[first][..], &length, payload.as_bytes()].concat()
}

async fn read_frame(agent: &mut DuplexStream) -> (u8, String) {
    let first = soon(agent.read_u8()).await.unwrap();
    let length = match agent.read_u8().await.unwrap() {
        126 => agent.read_u16().await.unwrap().into(),
        127 => agent.read_u64().await.unwrap(),
        short => short.into(),
    };
    let mut payload = String::new();
    agent.take(length).read_to_string(&mut payload).await.unwrap();
    (first, payload)
}

fn stars() -> String {
    "*".repeat(SECRET.len())
}

#[tokio::test]
async fn the_handshake_carries_the_secret_and_offers_no_compression() {
    let ends = open(&format!("{ACCEPT}\nX-Seen: {SECRET}")).await;
    assert!(ends.asked.contains(SECRET) && !ends.asked.contains("deflate"), "{}", ends.asked);
    assert!(ends.answered.starts_with("HTTP/1.1 101") && ends.answered.contains(&stars()));
    assert_eq!(ends.rig.hub.seen().0.form(), Form::WebSocket);
}

#[tokio::test]
async fn a_secret_is_scrubbed_across_frames_and_in_control_frames() {
    let Ends { mut agent, mut server, .. } = open(ACCEPT).await;
    let (start, end) = SECRET.split_at(9);
    let frames = [
        frame(0x81, "whole"),
        frame(0x01, &format!("key {start}")),
        frame(0x89, SECRET),
        frame(0x80, end),
    ];
    server.write_all(&frames.concat()).await.unwrap();
    for (first, payload) in [(0x81, "whole"), (0x01, "key "), (0x89, &stars()), (0x80, &stars())] {
        assert_eq!(read_frame(&mut agent).await, (first, payload.into()));
    }
}

#[tokio::test]
async fn however_messages_are_cut_into_frames_they_lose_each_secret_and_nothing_else() {
    let Ends { mut agent, mut server, .. } = open(ACCEPT).await;
    let mut random = SmallRng::seed_from_u64(13);
    let escaped: String = SECRET.bytes().map(|byte| format!("%{byte:02x}")).collect();
    let harmless =
        [" ", "\n", "%", "\\", &"z".repeat(99), SECRET.split_at(9).0, SECRET.split_at(10).1];
    let (mut sent, mut expected) = (Vec::new(), Vec::new());
    for _ in 0..200 {
        let (mut message, mut scrubbed) = (String::new(), String::new());
        for _ in 0..random.random_range(0..9) {
            let choice = random.random_range(0..harmless.len() + 2);
            let piece = *harmless.get(choice).unwrap_or(&[SECRET, &escaped][choice % 2]);
            message += piece;
            scrubbed +=
                &if choice < harmless.len() { piece.into() } else { "*".repeat(piece.len()) };
        }
        let (mut left, mut opcode) = (message.as_str(), 0x01);
        while !left.is_empty() {
            let (start, end) = left.split_at(random.random_range(0..=left.len().min(40)));
            sent.extend(frame(opcode, start));
            sent.extend(frame(0x89, "").repeat(random.random_bool(0.2).into()));
            (left, opcode) = (end, 0);
        }
        sent.extend(frame(0x80 | opcode, ""));
        expected.push(scrubbed);
    }
    let _server = tokio::spawn(async move { server.write_all(&sent).await.map(|()| server) });
    for scrubbed in expected {
        let (mut first, mut message) = (0, String::new());
        while first & 0x88 != 0x80 {
            let payload;
            (first, payload) = read_frame(&mut agent).await;
            message += &payload;
        }
        assert_eq!(message, scrubbed);
    }
}

#[tokio::test]
async fn a_long_frame_arrives_as_one_message_with_a_secret_on_the_seam() {
    let Ends { mut agent, mut server, .. } = open(ACCEPT).await;
    let padding = " ".repeat(256 * 1024 - 5);
    let sent = frame(0x82, &format!("{padding}{SECRET}"));
    tokio::spawn(async move { server.write_all(&sent).await });
    assert!(read_frame(&mut agent).await == (0x02, padding));
    assert_eq!(read_frame(&mut agent).await, (0x80, stars()));
}

#[tokio::test]
async fn a_frame_that_cannot_be_scrubbed_ends_the_connection() {
    let masked = b"\x81\x81mask?".to_vec();
    for sent in [frame(0xc1, "compressed"), masked, frame(0x80, "continues nothing")] {
        let Ends { mut agent, mut server, .. } = open(ACCEPT).await;
        server.write_all(&sent).await.unwrap();
        assert_eq!(rest(&mut agent).await, b"");
    }
}

#[tokio::test]
async fn a_server_that_has_not_agreed_gets_no_bytes() {
    let compressing = format!("{ACCEPT}\nSec-WebSocket-Extensions: permessage-deflate");
    for answer in [&ACCEPT.replace("s3p", "aaa"), &ACCEPT.replace("websocket", "h2c"), &compressing]
    {
        let Ends { mut server, answered, .. } = open(answer).await;
        assert!(answered.contains("lazaret-code: unreadable_reply"), "{answered}");
        assert_eq!(rest(&mut server).await, b"");
    }
}

#[tokio::test]
async fn the_meter_counts_messages_and_can_close_the_socket() {
    let Ends { rig, mut agent, mut server, .. } = open(ACCEPT).await;
    let before = rig.hub.sent.load(SeqCst);
    agent.write_all(b"first").await.unwrap();
    read_until(&mut server, "first").await;
    assert_eq!(rig.hub.sent.load(SeqCst), before + 5);
    rig.hub.allow(0);
    agent.write_all(b"second").await.unwrap();
    assert_eq!(rest(&mut server).await, b"");
    rig.hub.meter_is_dropped().await;
    assert_eq!(rig.hub.codes(), ["allowed", "spent"]);
}

#[tokio::test]
async fn only_a_get_without_a_body_may_ask_and_a_refusal_is_a_plain_reply() {
    let rig = Rig::new(r#"egress = ["* https://api.test:PORT/*"]"#).await;
    let ask = |line: &str, more: &str| format!("{line} https://api.test:PORT/\n{ASK}{more}");
    rig.assert_denied(&rig.proxy(&ask("POST", "")).await, "unsupported_request");
    rig.assert_denied(&rig.proxy(&ask("GET", "\nContent-Length: 1")).await, "malformed_request");
    rig.assert_nothing_left();
    assert_eq!(rig.proxy(&ask("GET", "")).await.body, "hello");
}

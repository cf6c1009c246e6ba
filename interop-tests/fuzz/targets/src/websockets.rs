//! The frames that a server sends an agent. The server is this process, on a loopback port.

use std::sync::{Arc, LazyLock};

use lazaret_broker::{Broker, Decision, Hub, HubError, Secret, Via};
use lazaret_net::Client;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;
use tokio::runtime::{Builder, Runtime};

use crate::{Parser, Seeds};

pub(crate) const PARSERS: &[Parser] = &[(streams, relayed)];

const SECRET: &[u8] = b"sk-correct-horse";
/// The key and its answer are the example in RFC 6455.
const KEY: &str = "Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==";
const ACCEPT: &str = "Sec-WebSocket-Accept: s3pPLMBiTxaQ9kYGzzhZRbK+xOo=";
const UPGRADE: &str = "Connection: Upgrade\r\nUpgrade: websocket";

struct OneSecret;

impl Hub for OneSecret {
    async fn record(&self, _: &Decision) -> Result<(), HubError> {
        Ok(())
    }

    async fn secret(&self, _: &str) -> Result<Option<Secret>, HubError> {
        Ok(Some(SECRET.to_vec().into()))
    }
}

static RIG: LazyLock<(Runtime, TcpListener, Broker)> = LazyLock::new(|| {
    let runtime = Builder::new_current_thread().enable_all().build().unwrap();
    let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
    let address = listener.local_addr().unwrap();
    let client = Client::builder().allow_private([address.to_string().parse().unwrap()]).build();
    let rules = vec![format!("GET http://{address}/").parse().unwrap()];
    let secrets = format!("TOKEN = {{ secret = 'a', hosts = ['http://{address}'] }}");
    let broker = Broker::new("a", rules, toml::from_str(&secrets).unwrap(), client).unwrap();
    (runtime, listener, broker)
});

fn streams() -> Seeds {
    let split = [b"\x01\x07a sk-co", &b"\x89\x10"[..], SECRET, b"\x80\x0drrect-horse b"].concat();
    let lengths = [b"\x82\x7e\0\x10", SECRET, b"\x81\x7f\0\0\0\0\0\0\0\x01a\x88\0"].concat();
    vec![split, lengths]
}

async fn skip_head(stream: &mut (impl AsyncRead + Unpin)) -> Vec<u8> {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        head.push(stream.read_u8().await.unwrap());
    }
    head
}

/// What the agent receives when the server sends `frames` and hangs up.
async fn relay(listener: &TcpListener, broker: &Broker, frames: &[u8]) -> Vec<u8> {
    let (mut agent, guest) = tokio::io::duplex(1 << 20);
    let address = listener.local_addr().unwrap();
    let exchange = async move {
        let ask = format!("GET http://{address}/ HTTP/1.1\r\n{UPGRADE}\r\n{KEY}\r\n\r\n");
        agent.write_all(ask.as_bytes()).await.unwrap();
        let (mut server, _) = listener.accept().await.unwrap();
        skip_head(&mut server).await;
        let answer = format!("HTTP/1.1 101 Switching\r\n{UPGRADE}\r\n{ACCEPT}\r\n\r\n");
        server.write_all(&[answer.as_bytes(), frames].concat()).await.unwrap();
        server.shutdown().await.unwrap();
        assert!(skip_head(&mut agent).await.starts_with(b"HTTP/1.1 101"));
        let mut received = Vec::new();
        agent.read_to_end(&mut received).await.unwrap();
        received
    };
    tokio::join!(exchange, broker.serve(Via::Proxy, guest, Arc::new(OneSecret))).0
}

/// The opcode and content of each whole message and control frame, and then of what is unfinished.
fn messages(mut stream: &[u8]) -> Vec<(u8, Vec<u8>)> {
    let (mut whole, mut open) = (Vec::new(), (0, Vec::new()));
    let mut next = || {
        let &[first, short] = stream.split_off(..2)? else { return None };
        let long =
            stream.split_off(..[0, 2, 8][usize::from((short & 0x7f).saturating_sub(125))])?;
        let length = long.iter().fold(0, |length, byte| length << 8 | usize::from(*byte));
        Some((first, stream.split_off(..if long.is_empty() { short.into() } else { length })?))
    };
    while let Some((first, payload)) = next() {
        if first & 0x08 != 0 {
            whole.push((first & 0x0f, payload.to_vec()));
            continue;
        }
        open.0 |= first & 0x0f;
        open.1.extend(payload);
        whole.extend((first & 0x80 != 0).then(|| std::mem::take(&mut open)));
    }
    whole.extend([open]);
    whole
}

/// The agent gets the server's messages, scrubbed as if each had come whole, until one is refused.
fn relayed(input: &[u8]) -> Option<()> {
    // More could fill the socket before the broker reads from it.
    (input.len() <= 16 << 10).then_some(())?;
    let (runtime, listener, broker) = &*RIG;
    let (sent, mut received) =
        (messages(input), messages(&runtime.block_on(relay(listener, broker, input))));
    let (_, unfinished) = received.pop().unwrap();
    assert!(!unfinished.windows(SECRET.len()).any(|window| window == SECRET));
    assert!(received.len() < sent.len());
    for ((opcode, content), got) in sent.iter().zip(&received) {
        assert_eq!(*got, (*opcode, lazaret_broker::scrub(SECRET, content)));
    }
    (!received.is_empty() && received.len() + 1 == sent.len()).then_some(())
}

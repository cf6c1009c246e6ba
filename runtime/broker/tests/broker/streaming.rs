//! Bodies flow while they are still being written, and stop when the connection is dropped.

use std::io::Write;

use lazaret_broker::Via;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::net::{TcpListener, TcpStream};

use crate::rig::{Rig, SECRET, WITH_SECRET, read_until};

/// Starts a request whose body the upstream sends straight back.
async fn echo(rig: &Rig, query: &str) -> DuplexStream {
    let mut stream = rig.open(Via::Proxy);
    let head = "HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n";
    let request = rig.fill(&format!("POST https://api.test:PORT/echo?{query} {head}"));
    stream.write_all(request.as_bytes()).await.unwrap();
    assert!(read_until(&mut stream, "\r\n\r\n").await.starts_with("HTTP/1.1 200"));
    stream
}

async fn send_chunk(stream: &mut DuplexStream, data: &[u8]) {
    let chunk = [format!("{:x}\r\n", data.len()).as_bytes(), data, b"\r\n"].concat();
    stream.write_all(&chunk).await.unwrap();
}

/// Reads chunks until their contents end in `end`.
async fn receive(stream: &mut DuplexStream, end: &str) -> String {
    let mut text = String::new();
    while !text.ends_with(end) {
        let size = usize::from_str_radix(read_until(stream, "\r\n").await.trim(), 16).unwrap();
        let mut chunk = vec![0; size + 2];
        stream.read_exact(&mut chunk).await.unwrap();
        text.push_str(std::str::from_utf8(&chunk[..size]).unwrap());
    }
    text
}

#[tokio::test]
async fn events_arrive_one_by_one_and_a_split_secret_is_caught() {
    let rig = Rig::new(WITH_SECRET).await;
    let mut stream = echo(&rig, "").await;
    send_chunk(&mut stream, b"data: one\n\n").await;
    assert_eq!(receive(&mut stream, "\n\n").await, "data: one\n\n");

    let (start, rest) = SECRET.split_at(10);
    send_chunk(&mut stream, format!("data: {start}").as_bytes()).await;
    assert_eq!(receive(&mut stream, " ").await, "data: ");
    send_chunk(&mut stream, format!("{rest}\n\n").as_bytes()).await;
    assert_eq!(receive(&mut stream, "\n\n").await, "*".repeat(SECRET.len()) + "\n\n");
}

#[tokio::test]
async fn compressed_events_arrive_one_by_one() {
    let rig = Rig::new(WITH_SECRET).await;
    let mut stream = echo(&rig, "gzip").await;
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    for _ in 0..2 {
        write!(gzip, "data: {SECRET}\n\n").unwrap();
        gzip.flush().unwrap();
        send_chunk(&mut stream, &std::mem::take(gzip.get_mut())).await;
        let expected = format!("data: {}\n\n", "*".repeat(SECRET.len()));
        assert_eq!(receive(&mut stream, "\n\n").await, expected);
    }
}

#[tokio::test]
async fn a_denied_upload_leaves_the_connection_usable() {
    let rig = Rig::new(WITH_SECRET).await;
    let mut stream = rig.open(Via::Proxy);
    let upload =
        rig.fill("PUT https://third.test:PORT/ HTTP/1.1\r\nContent-Length: 500000\r\n\r\n");
    stream.write_all((upload + &"x".repeat(500_000)).as_bytes()).await.unwrap();
    assert!(read_until(&mut stream, "}\n").await.starts_with("HTTP/1.1 403"));
    assert_eq!(rig.ask(stream, "GET https://api.test:PORT/").await.body, "hello");
}

/// Sends a request to an upstream that the test plays itself, and returns both ends.
async fn by_hand() -> (DuplexStream, TcpStream, tokio::task::JoinHandle<()>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    let secret = r#"secrets.TOKEN = { secret = "api", hosts = ["api.test"] }"#;
    let Rig { broker, hub, .. } = Rig::new(&format!("egress = [\"GET {url}\"]\n{secret}")).await;
    let (mut agent, guest) = tokio::io::duplex(4096);
    let serving = tokio::spawn(async move { broker.serve(Via::Proxy, guest, hub).await });
    let request = format!("GET {url} HTTP/1.1\r\nConnection: close\r\n\r\n");
    agent.write_all(request.as_bytes()).await.unwrap();
    let (mut upstream, _) = listener.accept().await.unwrap();
    read_until(&mut upstream, "\r\n\r\n").await;
    (agent, upstream, serving)
}

#[tokio::test]
async fn dropping_the_future_closes_the_upstream_connection() {
    for started in ["", "HTTP/1.1 200 OK\r\n\r\n"] {
        let (mut agent, mut upstream, serving) = by_hand().await;
        upstream.write_all(started.as_bytes()).await.unwrap();
        read_until(&mut agent, if started.is_empty() { "" } else { "\r\n\r\n" }).await;
        serving.abort();
        let closed = tokio::time::timeout(std::time::Duration::from_secs(20), upstream.read_u8());
        assert!(closed.await.unwrap().is_err());
    }
}

#[tokio::test]
async fn a_reply_that_breaks_off_stays_unfinished_and_keeps_a_partial_secret() {
    let (mut agent, mut upstream, _) = by_hand().await;
    let reply = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n40\r\nkey: ";
    upstream.write_all((reply.to_owned() + SECRET.split_at(20).0).as_bytes()).await.unwrap();
    read_until(&mut agent, "key: \r\n").await;
    drop(upstream);
    let mut rest = String::new();
    agent.read_to_string(&mut rest).await.unwrap();
    assert_eq!(rest, "");
}

#[tokio::test]
async fn an_upstream_that_talks_nonsense_or_nothing_is_named() {
    for (reply, status, code) in [
        ("nonsense\r\n\r\n", "502", "exchange_failed"),
        ("HTTP/1.1 200 OK\r\nTransfer-Encoding: gzip, chunked\r\n\r\n", "502", "unreadable_reply"),
        ("", "504", "timeout"),
    ] {
        let (mut agent, mut upstream, _) = by_hand().await;
        upstream.write_all(reply.as_bytes()).await.unwrap();
        if reply.is_empty() {
            tokio::time::pause();
        }
        let mut text = String::new();
        agent.read_to_string(&mut text).await.unwrap();
        assert_eq!(text.split(' ').nth(1), Some(status), "{text}");
        assert!(text.contains(&format!("lazaret-code: {code}\r\n")), "{text}");
    }
}

//! Connections that programs make reach the host's `Egress`, which here answers them itself.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use lazaret_runtime::{ByteStream, Egress, Input, Mode, Spec, Via};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use crate::harness::*;

/// Answers an HTTP request with the way it came and its first line.
#[derive(Default)]
struct Mirror {
    connections: AtomicUsize,
}

impl Egress for Mirror {
    fn connect(&self, via: Via, stream: Box<dyn ByteStream>) {
        self.connections.fetch_add(1, Ordering::SeqCst);
        tokio::spawn(async move {
            let (mut stream, mut head) = (BufReader::new(stream), String::new());
            while !head.ends_with("\r\n\r\n") && stream.read_line(&mut head).await? > 0 {}
            let line = head.split(" HTTP/").next().unwrap();
            let reply = format!("HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n{via:?} {line}\n");
            stream.write_all(reply.as_bytes()).await?;
            stream.shutdown().await
        });
    }
}

struct Echo;

impl Egress for Echo {
    fn connect(&self, _: Via, stream: Box<dyn ByteStream>) {
        let (mut from, mut to) = tokio::io::split(stream);
        tokio::spawn(async move {
            tokio::io::copy(&mut from, &mut to).await?;
            to.shutdown().await
        });
    }
}

async fn through(egress: impl Egress + 'static, mut spec: Spec) -> String {
    spec.egress_ports = vec![9000, 3128];
    Hub::new().run_with(spec, Input::default(), Arc::new(egress)).await.success().into()
}

#[tokio::test]
async fn curl_goes_by_the_proxy() {
    if lacks("curl") {
        return;
    }
    let script = "curl -sS http://api.test/a http://127.0.0.1:9000/b http://localhost:9001/c";
    assert_eq!(
        through(Mirror::default(), shell(script)).await,
        "Proxy GET http://api.test/a\nProxy GET http://127.0.0.1:9000/b\n\
         Proxy GET http://localhost:9001/c"
    );
}

#[tokio::test]
async fn programs_that_ignore_the_proxy_are_caught_on_the_allowed_ports() {
    if lacks("curl") {
        return;
    }
    // The literal address is bound first, so it is dialled only if it is the sandbox's own.
    let script = "unset http_proxy
        curl -sS -4 api.test/a api.test:443/b localhost:9000/c 127.0.0.1:3128/d
        curl -sS --interface 192.0.2.1 192.0.2.1:9000/e
        curl -s api.test:9001; echo $?";
    assert_eq!(
        through(Mirror::default(), shell(script)).await,
        "Port(80) GET /a\nPort(443) GET /b\nPort(9000) GET /c\nPort(3128) GET /d\n\
         Port(9000) GET /e\n7"
    );
}

#[tokio::test]
async fn nodes_fetch_is_caught() {
    if lacks("node") {
        return;
    }
    let script = "for (const url of ['http://api.test/a', 'http://localhost:9000/b'])
                      process.stdout.write(await (await fetch(url)).text())";
    let spec = command(&["node", "--input-type=module", "-e", script]);
    assert_eq!(through(Mirror::default(), spec).await, "Port(80) GET /a\nPort(9000) GET /b");
}

#[tokio::test]
async fn the_resolver_answers_every_name_and_survives_nonsense() {
    if lacks("python3") {
        return;
    }
    let script = r"
import socket
for junk in [b'', b'\0' * 5, b'\0\0\0\0\0\1' + b'\xff' * 600]:
    socket.socket(type=socket.SOCK_DGRAM).sendto(junk, ('127.0.0.1', 53))
for family in [socket.AF_UNSPEC, socket.AF_INET]:
    print(socket.getaddrinfo('a.b.test', 80, family, flags=socket.AI_ADDRCONFIG)[0][4][0])";
    assert_eq!(run(python(script)).await.success(), "127.0.0.1\n127.0.0.1");
}

#[tokio::test]
async fn the_agents_authority_is_the_only_one_trusted() {
    let mut spec = shell(
        "cat $SSL_CERT_FILE $REQUESTS_CA_BUNDLE $CURL_CA_BUNDLE $NODE_EXTRA_CA_CERTS \
         $GIT_SSL_CAINFO /etc/ssl/certs/* /etc/pki/tls/certs/ca-bundle.crt",
    );
    spec.ca_certificate = "CA;".into();
    assert_eq!(run(spec).await.success(), "CA;".repeat(7));
}

#[tokio::test]
async fn there_is_no_egress_before_a_task_is_bound() {
    if lacks("curl") {
        return;
    }
    let mut spec = shell("curl -s api.test/early || echo refused; cat; curl -s api.test/late");
    spec.mode = Mode::Command { prestart: true };
    let hub = Hub::new();
    with_a_head_start(async |head_start| {
        let (sandbox, mirror) = (hub.sandbox(spec.clone()).await, Arc::new(Mirror::default()));
        tokio::time::sleep(head_start).await;
        // A connection that was held back until the task came would never be seen refused.
        let task = finish(sandbox.run(Input::default(), mirror.clone())).await;
        let Some(rest) = task.success().strip_prefix("refused\n") else { return false };
        assert_eq!(rest, "Proxy GET http://api.test/late");
        assert_eq!(mirror.connections.load(Ordering::SeqCst), 1);
        true
    })
    .await;
}

#[tokio::test]
async fn many_connections_wait_their_turn_and_large_bodies_pass() {
    if lacks("python3") {
        return;
    }
    let script = "
import os, socket, threading
def echo(connection, data):
    send = lambda: (connection.sendall(data), connection.shutdown(socket.SHUT_WR))
    threading.Thread(target=send).start()
    with connection: return connection.makefile('rb').read() == data
dial = lambda: socket.create_connection(('127.0.0.1', 9000))
print(sum(sum(echo(c, b'x') for c in [dial() for _ in range(200)]) for _ in range(3)))
print(echo(dial(), os.urandom(8 << 20)))";
    assert_eq!(through(Echo, python(script)).await, "600\nTrue");
}

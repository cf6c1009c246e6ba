//! Sandboxes that keep a server across tasks.

use std::sync::Arc;
use std::time::Duration;

use lazaret_runtime::{Error, Event, Limit, Mode, Outcome, Server, Spec};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::harness::*;

/// Starts slowly, then tells each connection its number. `grow` makes it use 256 MiB.
const COUNTER: &str = "
import itertools, os, socket, time
time.sleep(0.3)
server = socket.create_server(('127.0.0.1', int(os.environ['PORT'])))
print('up', end='')
for count in itertools.count(1):
    with server.accept()[0] as connection:
        if connection.makefile('rb').read() == b'grow': held = b'x' * (256 << 20)
        connection.sendall(b'%d' % count)";

async fn serve(hub: &Hub, mut spec: Spec) -> Server {
    spec.mode = Mode::Server;
    hub.sandbox(spec).await.serve(Arc::new(NoEgress)).unwrap()
}

async fn ask(server: &Server, question: &str) -> String {
    let (mut stream, mut answer) = (server.connect().await.unwrap(), String::new());
    stream.write_all(question.as_bytes()).await.unwrap();
    stream.shutdown().await.unwrap();
    let _ = stream.read_to_string(&mut answer).await;
    answer
}

async fn reason(server: &Server) -> Outcome {
    match server.connect().await.map(drop) {
        Err(Error::Unreachable(outcome)) => outcome,
        other => panic!("{other:?}"),
    }
}

#[tokio::test]
async fn a_server_is_awaited_and_lives_across_connections() {
    if lacks("python3") {
        return;
    }
    let hub = Hub::new();
    let server = serve(&hub, python(COUNTER)).await;
    // More than a channel can have open at once.
    for count in 1..=600 {
        assert_eq!(ask(&server, "count").await, count.to_string());
    }
    assert_eq!(server.output().await, Some(Event::Stdout("up".into())));
}

#[tokio::test]
async fn a_server_that_exits_gives_its_reason() {
    let hub = Hub::new();
    let server = serve(&hub, shell("echo bad flag >&2; exit 2")).await;
    assert_eq!(reason(&server).await, Outcome::Exited(2));
    assert_eq!(server.output().await, Some(Event::Stderr("bad flag\n".into())));
    assert_eq!(server.output().await, None);
}

#[tokio::test]
async fn a_server_that_never_listens_meets_the_deadline_and_ends_when_dropped() {
    let hub = Hub::new();
    let watch = hub.watch();
    let mut spec = command(&["sleep", &watch.marker]);
    spec.limits.timeout = Duration::from_millis(200);
    let server = serve(&hub, spec).await;
    assert_eq!(
        reason(&server).await,
        Outcome::LimitExceeded(Limit::Time(Duration::from_millis(200)))
    );
    let processes = watch.until(1).await.concat();
    drop(server);
    until_gone(&processes).await;
}

#[tokio::test]
async fn a_server_is_held_to_its_limits() {
    if lacks("python3") {
        return;
    }
    let hub = Hub::new();
    let mut spec = python(COUNTER);
    spec.limits.memory = 64 << 20;
    let server = serve(&hub, spec).await;
    ask(&server, "grow").await;
    let ended = tokio::time::timeout(rig().patience(60), server.ended()).await.unwrap();
    assert_eq!(ended, Outcome::LimitExceeded(Limit::Memory(64 << 20)));
    assert_eq!(reason(&server).await, ended);
}

#[tokio::test]
async fn output_that_nobody_collects_does_not_stall_a_server() {
    let hub = Hub::new();
    let server = serve(&hub, shell("head -c 32M /dev/zero")).await;
    assert_eq!(reason(&server).await, Outcome::Exited(0));
}

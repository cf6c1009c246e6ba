//! Unmodified programs, through a loopback listener that plays the guest.

use std::io::Write;

use lazaret_broker::Via;
use tempfile::NamedTempFile;
use tokio::net::TcpListener;
use tokio::process::Command;

use crate::rig::{Rig, SECRET, WITH_SECRET};

fn is_installed(program: &str) -> bool {
    let found = std::process::Command::new(program).arg("--version").output().is_ok();
    if !found {
        assert!(std::env::var_os("CI").is_none(), "{program} is not installed");
        // The test harness would swallow `eprintln!`.
        writeln!(std::io::stderr(), "SKIPPED: {program} is not installed").unwrap();
    }
    found
}

async fn listen(rig: &Rig, via: Via) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    let (broker, hub) = (rig.broker.clone(), rig.hub.clone());
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let (broker, hub) = (broker.clone(), hub.clone());
            tokio::spawn(async move { broker.serve(via, socket, hub).await });
        }
    });
    port
}

/// Runs a program that trusts the agent's CA and inherits no proxy setting.
async fn run(rig: &Rig, program: &str, arguments: &[&str]) -> String {
    let mut ca = NamedTempFile::new().unwrap();
    ca.write_all(rig.broker.ca_certificate().as_bytes()).unwrap();
    let output = Command::new(program)
        .args(arguments.iter().map(|argument| rig.fill(argument)))
        .env_clear()
        .envs(std::env::vars_os().filter(|(name, _)| name == "PATH" || name == "HOME"))
        .envs(["SSL_CERT_FILE", "CURL_CA_BUNDLE"].map(|name| (name, ca.path())))
        .output()
        .await
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

async fn curl(rig: &Rig, route: &str, arguments: &[&str]) -> String {
    run(
        rig,
        "curl",
        &[&["-q", "-sS", "-m", "60"], &*route.split(' ').collect::<Vec<_>>(), arguments].concat(),
    )
    .await
}

#[tokio::test]
async fn curl_works_with_and_without_the_proxy_setting() {
    if !is_installed("curl") {
        return;
    }
    let rig = Rig::new(WITH_SECRET).await;
    let proxy = format!("--proxy http://127.0.0.1:{}", listen(&rig, Via::Proxy).await);
    let direct = listen(&rig, Via::Port(rig.upstream.port)).await;
    for route in [&proxy, &format!("{proxy} -p"), &format!("--connect-to ::127.0.0.1:{direct}")] {
        let secret = ["-H", "Authorization: Bearer $TOKEN", "https://api.test:PORT/reflect"];
        let seen = curl(&rig, route, &secret).await;
        assert_eq!(seen, format!("seen Bearer {}", "*".repeat(SECRET.len())));
        assert_eq!(rig.upstream.last().headers["authorization"], format!("Bearer {SECRET}"));

        let twice = ["http://api.test:PORT/", "http://api.test:PORT/"];
        assert_eq!(curl(&rig, route, &twice).await, "hellohello");
        let head = curl(&rig, route, &["-I", "http://api.test:PORT/"]).await;
        assert!(head.contains("content-length: 5\r\n"), "{head}");

        let denied = curl(&rig, route, &["-w", "%{http_code}", "https://third.test:PORT/"]).await;
        assert!(denied.contains(r#""code":"no_rule""#) && denied.ends_with("403"), "{denied}");
    }

    let text = "0123456789 ".repeat(200_000);
    let mut upload = NamedTempFile::new().unwrap();
    upload.write_all(text.as_bytes()).unwrap();
    let file = format!("@{}", upload.path().display());
    let echoed = curl(&rig, &proxy, &["--data-binary", &file, "https://api.test:PORT/echo"]).await;
    assert!(echoed == text, "{} bytes came back of {}", echoed.len(), text.len());
    assert_eq!(rig.upstream.last().headers["content-length"], text.len().to_string());

    let chunked = ["-XGET", "-HTransfer-Encoding:chunked", "-dquery", "http://api.test:PORT/echo"];
    assert_eq!(curl(&rig, &proxy, &chunked).await, "query");
}

#[tokio::test]
async fn a_strict_verifier_accepts_the_certificates() {
    if !is_installed("python3") {
        return;
    }
    let script = "
import socket, ssl, sys
context = ssl.create_default_context()
context.verify_flags |= ssl.VERIFY_X509_STRICT
for name in ['api.test', '127.0.0.1', 'a' * 60 + '.example.test']:
    plain = socket.create_connection(('127.0.0.1', int(sys.argv[1])), timeout=60)
    with context.wrap_socket(plain, server_hostname=name) as tls:
        leaf = tls.getpeercert()
        start, end = (ssl.cert_time_to_seconds(leaf[key]) for key in ['notBefore', 'notAfter'])
        print((end - start) // 86400, end=' ')
";
    let rig = Rig::new("").await;
    let port = listen(&rig, Via::Port(443)).await.to_string();
    assert_eq!(run(&rig, "python3", &["-c", script, &port]).await, "4 4 4 ");
}

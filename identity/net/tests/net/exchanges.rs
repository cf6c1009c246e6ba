//! Trust, redirects, limits and connection reuse.

use std::time::Duration;

use futures_util::StreamExt;
use http::Method;
use lazaret_net::{Client, Request};

use crate::server::{Server, client};

const HTTP: &str = "http://api.test";
const HTTPS: &str = "https://api.test";
const HOUR: Duration = Duration::from_secs(3600);

async fn start() -> (Server, Client) {
    let server = Server::start().await;
    let client = client(&["127.0.0.1"]).add_roots(server.ca.as_bytes()).unwrap().build();
    (server, client)
}

#[tokio::test]
async fn clones_reuse_verified_connections() {
    let (server, client) = start().await;
    for _ in 0..10 {
        let request = Request::new(Method::PUT, server.url(HTTPS, "/")).body("hello");
        assert_eq!(client.clone().send(request).await.unwrap().bytes().await.unwrap(), "PUT hello");
    }
    // A request can start just before the last one's connection is back in the pool.
    assert!(server.connections() <= 3, "{} connections", server.connections());
}

/// Runs the test above in a process of its own, since only that can have another environment.
#[test]
fn proxy_variables_and_a_missing_system_bundle_change_nothing() {
    // A proxy on port 0 can never be reached.
    let output = std::process::Command::new(std::env::current_exe().unwrap())
        .args(["--exact", "exchanges::clones_reuse_verified_connections"])
        .envs(["HTTPS_PROXY", "https_proxy", "ALL_PROXY"].map(|name| (name, "http://127.0.0.1:0")))
        .envs(["NO_PROXY", "no_proxy"].map(|name| (name, "")))
        .envs(["SSL_CERT_FILE", "SSL_CERT_DIR"].map(|name| (name, "/nonexistent")))
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && report.contains("1 passed"), "{report}");
}

#[tokio::test]
async fn an_unknown_issuer_or_another_name_is_not_trusted() {
    let (server, trusting) = start().await;
    let stranger = client(&["127.0.0.1"]).build();
    let error = stranger.send(Request::get(server.url(HTTPS, "/?key=hush"))).await.unwrap_err();
    assert_eq!(error.code(), "certificate_not_trusted");
    assert!(error.to_string().contains("ca_files"), "{error}");
    assert!(!format!("{error} {error:?}").contains("hush"));

    let error = trusting.send(Request::get(server.url("https://other.test", "/"))).await;
    assert_eq!(error.unwrap_err().code(), "certificate_not_trusted");
}

#[test]
fn roots_must_be_certificates() {
    for pem in ["", "hello", "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"] {
        assert!(Client::builder().add_roots(pem.as_bytes()).is_err(), "{pem}");
    }
}

#[tokio::test]
async fn redirects_are_followed_within_the_origin_if_wanted() {
    let (server, client) = start().await;
    let post = |path| Request::new(Method::POST, server.url(HTTP, path)).body("hello");
    for (path, seen) in [("/moved?/", "POST hello"), ("/see-other?/", "GET ")] {
        assert_eq!(client.send(post(path)).await.unwrap().bytes().await.unwrap(), seen);
    }
    assert_eq!(client.send(post("/moved?/").no_redirects()).await.unwrap().status(), 307);
    assert_eq!(client.send(post("/loop")).await.unwrap_err().code(), "redirect_refused");
}

#[tokio::test]
async fn a_redirect_to_another_scheme_host_or_port_is_refused() {
    let ((server, client), other) = (start().await, Server::start().await);
    for to in [server.url(HTTP, "/"), server.url("https://other.test", "/"), other.url(HTTPS, "/")]
    {
        let error = client.send(Request::get(server.url(HTTPS, &format!("/moved?{to}")))).await;
        assert_eq!(error.unwrap_err().code(), "redirect_refused", "{to}");
    }
    assert_eq!(other.connections(), 0);
}

#[tokio::test]
async fn the_size_limit_holds_with_and_without_a_declared_length() {
    let (server, client) = start().await;
    let get = |path, limit| client.send(Request::get(server.url(HTTP, path)).max_bytes(limit));
    assert_eq!(get("/sized", 4999).await.unwrap_err().code(), "too_large");
    assert_eq!(get("/chunked", 4999).await.unwrap().bytes().await.unwrap_err().code(), "too_large");
    for path in ["/sized", "/chunked"] {
        assert_eq!(get(path, 5000).await.unwrap().bytes().await.unwrap().len(), 5000);
    }
}

#[tokio::test]
async fn a_reply_that_never_starts_times_out() {
    let (server, client) = start().await;
    let request = Request::get(server.url(HTTP, "/silent")).timeout(Duration::from_secs(5));
    tokio::time::pause();
    assert_eq!(client.send(request).await.unwrap_err().code(), "timeout");
}

#[tokio::test]
async fn a_stream_outlives_its_idle_limit_but_not_a_total_one() {
    let (server, client) = start().await;
    let get = || Request::get(server.url(HTTP, "/stall"));
    let mut total = client.send(get().timeout(HOUR)).await.unwrap().into_stream();
    let mut idle = client.send(get().idle_timeout(HOUR)).await.unwrap().into_stream();
    tokio::time::pause();
    tokio::time::advance(2 * HOUR).await;
    tokio::time::resume();
    assert_eq!(total.next().await.unwrap().unwrap_err().code(), "timeout");
    assert_eq!(idle.next().await.unwrap().unwrap().len(), 1000);
    tokio::time::pause();
    assert_eq!(idle.next().await.unwrap().unwrap_err().code(), "timeout");
    assert!(idle.next().await.is_none());
}

//! The address guard and its allow-list.

use lazaret_net::{PrivateDestination, Request};

use crate::server::{Answer, Server, client};

#[tokio::test]
async fn loopback_is_refused_however_it_is_spelt() {
    let server = Server::start().await;
    let client = client(&[]).build();
    for host in ["api.test", "127.0.0.1", "0x7f.1", "2130706433", "[::ffff:127.0.0.1]"] {
        let url = server.url(&format!("http://{host}"), "/");
        let error = client.send(Request::get(url)).await.unwrap_err();
        assert_eq!(error.code(), "private_address", "{host}: {error}");
    }
    assert_eq!(server.connections(), 0);
}

#[tokio::test]
async fn the_suggested_entry_opens_that_port_and_no_other() {
    let (server, other) = (Server::start().await, Server::start().await);
    let entry = format!("127.0.0.1:{}", server.port);
    for base in ["http://api.test", "http://127.0.0.1"] {
        let get = |server: &Server| Request::get(server.url(base, "/"));
        let error = client(&[]).build().send(get(&server)).await.unwrap_err();
        assert!(
            error.to_string().contains(&format!("add \"{entry}\" to allow_private")),
            "{error}"
        );

        let opened = client(&[&entry]).build();
        assert_eq!(opened.send(get(&server)).await.unwrap().status(), 200);
        assert_eq!(opened.send(get(&other)).await.unwrap_err().code(), "private_address");
    }
    assert_eq!(other.connections(), 0);
}

#[tokio::test]
async fn only_the_permitted_part_of_an_answer_is_dialled() {
    let server = Server::start().await;
    let get = || Request::get(server.url("http://api.test", "/"));
    let both = || Answer(&["::ffff:127.0.0.1", "127.0.0.1"]);
    let client_for = |entry| client(&[entry]).resolver(both()).build();
    assert_eq!(client_for("127.0.0.1").send(get()).await.unwrap().status(), 200);

    // Nothing listens on the permitted address, and the one that would answer must not be tried.
    let client = client(&["127.0.0.2"]).resolver(Answer(&["127.0.0.1", "127.0.0.2"])).build();
    assert!(client.send(get()).await.is_err());
    assert_eq!(server.connections(), 1);
}

#[tokio::test]
async fn an_unknown_name_and_an_unfit_url_are_named() {
    let client = client(&[]).resolver(Answer(&[])).build();
    for (url, code) in [
        ("http://api.test/", "lookup_failed"),
        ("ftp://api.test/", "invalid_url"),
        ("http://user:password@api.test/", "invalid_url"),
    ] {
        assert_eq!(client.send(Request::get(url.parse().unwrap())).await.unwrap_err().code(), code);
    }
}

#[test]
fn entries_print_as_they_were_written() {
    let entries = "127.0.0.1 127.0.0.1:9000 10.0.0.0/8 10.1.2.0/24:443 ::1 [::1]:9000 fd00::/8:443";
    for entry in entries.split(' ') {
        let parsed: PrivateDestination = serde_json::from_value(entry.into()).unwrap();
        assert_eq!(parsed.to_string(), entry);
    }
}

#[test]
fn a_bad_entry_says_how_to_write_it() {
    for (entry, advice) in [
        ("localhost:9000", "not a name"),
        ("http://127.0.0.1", "not a name or URL"),
        ("10.0.0.0/33", "from 0 to 32"),
        ("10.1.2.3/8", "write 10.0.0.0/8"),
        ("127.0.0.1:0", "from 1 to 65535"),
        ("127.0.0.1:", "from 1 to 65535"),
    ] {
        let error = serde_json::from_value::<PrivateDestination>(entry.into()).unwrap_err();
        assert!(error.to_string().contains(advice), "{error}");
    }
}

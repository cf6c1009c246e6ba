//! Image references, a registry's challenge, and private destinations.

#[path = "../../../../runtime/image/src/challenge.rs"]
mod challenge;

use challenge::Challenge;
use http::header::WWW_AUTHENTICATE;
use lazaret_image::{Digest, Reference};
use lazaret_net::PrivateDestination;
use url::Url;

use crate::{Parser, Seeds, round_trip, texts};

pub(crate) const PARSERS: &[Parser] = &[
    (references, reference),
    (|| texts([r#"Basic realm="a", Bearer realm="https://a.example/\"t,", service=b"#]), challenge),
    (|| texts(["127.0.0.1:9000", "[::1]:9000", "10.0.0.0/8", "fd00::/8:443"]), destination),
];

fn references() -> Seeds {
    let pinned = format!("[::1]:5000/a:1@{}", Digest::of(b""));
    texts(["python", "index.docker.io/a/b__c:3.12-slim", "A.example:5000/b/c", &pinned])
}

/// Nothing in a reference can steer the URL that is made of it.
fn reference(input: &[u8]) -> Option<()> {
    let reference: Reference = round_trip(input)?;
    let url = Url::parse(&format!("https://{reference}")).unwrap();
    assert_eq!(format!("{}{}", reference.registry(), url.path()), reference.to_string());
    assert_eq!(url.username(), "");
    Some(())
}

/// A challenge that is written out again, in quotes, says the same.
fn challenge(input: &[u8]) -> Option<()> {
    let read = |value: &[u8]| {
        Challenge::read(&[(WWW_AUTHENTICATE, value.try_into().ok()?)].into_iter().collect())
    };
    let found = read(input)?;
    if let Challenge::Bearer { realm, service } = &found {
        let quoted = |text: &str| text.replace('\\', r"\\").replace('"', r#"\""#);
        let service = service.iter().map(|it| format!(r#", service="{}""#, quoted(it)));
        let written = format!(r#"Bearer realm="{}"{}"#, quoted(realm), String::from_iter(service));
        assert_eq!(read(written.as_bytes()).as_ref(), Some(&found));
    }
    Some(())
}

fn destination(input: &[u8]) -> Option<()> {
    round_trip::<PrivateDestination>(input).map(drop)
}

//! Image references and private destinations.

use lazaret_image::{Digest, Reference};
use lazaret_net::PrivateDestination;
use url::Url;

use crate::{Parser, Seeds, round_trip, texts};

pub(crate) const PARSERS: &[Parser] = &[
    (references, reference),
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

fn destination(input: &[u8]) -> Option<()> {
    round_trip::<PrivateDestination>(input).map(drop)
}

//! DIDs, their documents, and key files.

use lazaret_identity::{Did, Document, SigningKey};
use serde_json::Value;
use url::{Host, Url};

use crate::{NOW, Parser, Seeds, base64url, key, round_trip, text, texts};

pub(crate) const PARSERS: &[Parser] = &[
    (dids, did),
    (|| texts([key(1).key_id(), "did:web:a.example#key-2"]), key_id),
    (|| texts([Document::write_web("a.example", key(1)).unwrap().1]), web_document),
    (|| texts([bound().1]), bound_document),
    (|| texts([key(1).to_pem().unwrap().as_str()]), key_file),
];

fn dids() -> Seeds {
    let p256 = lazaret_identity::jwe::OpeningKey::generate().unwrap();
    texts([
        key(1).did().to_string(),
        Did::of(p256.public()).to_string(),
        format!("did:jwk:{}", base64url(key(1).public_jwk().to_string())),
        "did:web:a.example%3A8443:b:c%20d".into(),
        "did:wba:a.b:.c".into(),
        bound().0.to_string(),
    ])
}

/// A DID holds a key, or its document is at the place that it seems to name.
fn did(input: &[u8]) -> Option<()> {
    let did: Did = round_trip(input)?;
    assert_eq!(Did::from_key_id(&did.key_id()).unwrap(), did);
    let Some(written) = did.document_url() else {
        let own = did.key().unwrap();
        assert_eq!(Did::of(&own).key().unwrap(), own);
        assert_eq!(Document::implied(&did).unwrap().authentication_key(&did.key_id()), Ok(own));
        return Some(());
    };
    // A name such as `xn--a` is no URL, and nothing is fetched for it.
    let url = Url::parse(&written).ok()?;
    let name = did.as_str().splitn(3, ':').last().unwrap();
    let host = name.split([':', '%']).next().unwrap().to_ascii_lowercase();
    assert_eq!(url.host(), Some(Host::Domain(host.as_str())));
    let path = name.split_once(':').map_or(".well-known", |(_, path)| path).replace(':', "/");
    assert_eq!(url.path(), format!("/{path}/did.json"));
    Some(())
}

fn key_id(input: &[u8]) -> Option<()> {
    let did = Did::from_key_id(text(input)?).ok()?;
    assert!(input.starts_with(format!("{did}#").as_bytes()));
    did.as_str().parse::<Did>().map(drop).unwrap();
    Some(())
}

fn web_document(input: &[u8]) -> Option<()> {
    let did = Did::web("a.example").unwrap();
    let document = Document::check(&did, input, NOW).ok()?;
    let written = serde_json::to_vec(document.members()).unwrap();
    let keys = |it: &Document| {
        [it.authentication_key(&did.key_id()).ok(), it.assertion_key(&did.key_id()).ok()]
    };
    assert_eq!(keys(&Document::check(&did, &written, NOW).unwrap()), keys(&document));
    assert!(Document::check(&Did::web("b.example").unwrap(), input, NOW).is_err());
    Some(())
}

fn bound() -> (Did, Value) {
    Document::write_wba("a.example/b", key(1).clone(), NOW).unwrap()
}

/// Its proof leaves nothing else open to change.
fn bound_document(input: &[u8]) -> Option<()> {
    let (did, mut signed) = bound();
    let mut members = Document::check(&did, input, NOW).ok()?.members().clone();
    members.remove("proof");
    signed.as_object_mut().unwrap().remove("proof");
    assert_eq!(Value::Object(members), signed);
    Some(())
}

fn key_file(input: &[u8]) -> Option<()> {
    let key = SigningKey::from_pem(text(input)?).ok()?;
    assert!(key.public().verifies(b"a", &key.sign(b"a")));
    assert_eq!(SigningKey::from_pem(&key.to_pem().unwrap()).unwrap().key_id(), key.key_id());
    Some(())
}

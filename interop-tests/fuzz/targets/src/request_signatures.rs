//! RFC 9421's signatures, and ANP's older header.

use aws_lc_rs::digest::{SHA256, digest};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Uri};
use lazaret_identity::anp::{self, LegacyHeader};
use lazaret_identity::request_signature::{self, Request};
use lazaret_identity::{Did, Document, jcs};
use serde_json::json;

use crate::{NOW, Parser, Seeds, base64url, key, text, texts};

pub(crate) const PARSERS: &[Parser] = &[
    (signed_requests, only_what_was_signed_verifies),
    (|| texts([REQUEST]), whatever_is_signed_verifies),
    (legacy_headers, legacy_header),
    (|| texts([r#"DIDWba realm="hub.example", nonce="abc""#]), challenge),
];

const PROTECTED: &[&str] = &["authorization"];
const REQUEST: &str = "POST https://hub.example/agents/a/?b=c\nauthorization:a\naccept:*/*\n\n{}";

struct Sent(Method, Uri, HeaderMap, String);

impl Sent {
    fn read(input: &[u8]) -> Option<Self> {
        let (head, body) = text(input)?.split_once("\n\n")?;
        let mut lines = head.split('\n');
        let (method, target) = lines.next()?.split_once(' ')?;
        let header = |line: &str| -> Option<(HeaderName, HeaderValue)> {
            let (name, value) = line.split_once(':')?;
            Some((name.parse().ok()?, value.parse().ok()?))
        };
        let headers = lines.map(header).collect::<Option<_>>()?;
        Some(Self(method.parse().ok()?, target.parse().ok()?, headers, body.into()))
    }

    fn request(&self) -> Request<'_> {
        Request { method: &self.0, target: &self.1, headers: &self.2, body: self.3.as_bytes() }
    }

    /// What no signature may leave open to change.
    fn meaning(&self) -> (String, Vec<&[u8]>) {
        let authority = self.2.get_all(PROTECTED[0]).iter().map(|it| it.as_bytes().trim_ascii());
        (format!("{} {} {}", self.0, self.1, self.3), authority.collect())
    }

    fn signers(&self) -> Option<Vec<Did>> {
        let claimed = request_signature::claimed_signers(&self.2);
        let verified = request_signature::verify(self.request(), PROTECTED, &[], NOW).ok()?;
        assert!(verified.iter().map(|it| it.signer()).eq(&claimed));
        Some(claimed)
    }
}

fn signed_requests() -> Seeds {
    let sent = Sent::read(REQUEST.as_bytes()).unwrap();
    texts([&[key(1)][..], &[key(1), key(2)]].map(|keys| {
        let headers = request_signature::sign(sent.request(), PROTECTED, keys, NOW).unwrap();
        let lines = headers.iter().map(|(name, it)| format!("{name}:{}\n", it.to_str().unwrap()));
        format!("{} {}\n{}\n{}", sent.0, sent.1, lines.collect::<String>(), sent.3)
    }))
}

fn only_what_was_signed_verifies(input: &[u8]) -> Option<()> {
    let sent = Sent::read(input)?;
    assert!(sent.signers()?.iter().all(|did| did == key(1).did() || did == key(2).did()));
    assert_eq!(sent.meaning(), Sent::read(REQUEST.as_bytes()).unwrap().meaning());
    Some(())
}

fn whatever_is_signed_verifies(input: &[u8]) -> Option<()> {
    let mut sent = Sent::read(input)?;
    // With no body to describe, the signer leaves such a header as it is.
    sent.2.remove("content-digest");
    sent.2 = request_signature::sign(sent.request(), PROTECTED, &[key(1)], NOW).ok()?;
    assert_eq!(sent.signers(), Some(vec![key(1).did().clone()]));
    sent.3.push(' ');
    assert_eq!(sent.signers(), None);
    Some(())
}

fn legacy_headers() -> Seeds {
    let (did, time) = (Did::web("a.example").unwrap(), NOW.to_rfc3339());
    let claims = json!({ "did": did, "nonce": "n", "timestamp": time, "aud": "hub.example" });
    let hash = digest(&SHA256, &jcs::canonical(&claims).unwrap());
    let signature = base64url(key(1).sign(hash.as_ref()));
    texts([format!(
        r#"DIDWba v="1.1", did="{did}", nonce="n", timestamp="{time}", verification_method="key-1", signature="{signature}""#
    )])
}

fn legacy_header(input: &[u8]) -> Option<()> {
    let header = LegacyHeader::parse(text(input)?).ok()??;
    let (did, document) = Document::write_web("a.example", key(1)).unwrap();
    let document = Document::check(&did, document.to_string().as_bytes(), NOW).unwrap();
    assert!(header.verify(&document, "other.example", NOW).is_err());
    assert_eq!(*header.verify(&document, "hub.example", NOW).ok()?.signer(), did);
    Some(())
}

/// A server's nonce goes into a signature's parameters, and must not break out of them.
fn challenge(input: &[u8]) -> Option<()> {
    let value = HeaderValue::from_bytes(input).ok()?;
    let reply = HeaderMap::from_iter([(http::header::WWW_AUTHENTICATE, value)]);
    let (nonce, mut sent) = (anp::challenged_nonce(&reply)?, Sent::read(REQUEST.as_bytes())?);
    sent.2 = anp::sign_request(sent.request(), PROTECTED, key(1), Some(nonce), NOW).ok()?;
    assert_eq!(sent.signers(), Some(vec![key(1).did().clone()]));
    Some(())
}

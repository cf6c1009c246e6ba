use http::{HeaderMap, Method, Uri};
use lazaret_identity::request_signature::{Request, Verified, sign, verify};

use crate::{at, key};

const PROTECTED: &[&str] = &["authorization"];

struct Sent {
    method: Method,
    target: Uri,
    headers: HeaderMap,
    body: &'static [u8],
}

impl Sent {
    fn signed(body: &'static [u8], protected: &[&str]) -> Self {
        let headers = HeaderMap::from_iter([(http::header::AUTHORIZATION, "a".parse().unwrap())]);
        let target = "https://hub.example/agents/a/".parse().unwrap();
        let mut sent = Self { method: Method::POST, target, headers, body };
        sent.headers = sign(sent.request(), protected, &[&key(1), &key(2)], at(0)).unwrap();
        sent
    }

    fn request(&self) -> Request<'_> {
        Request {
            method: &self.method,
            target: &self.target,
            headers: &self.headers,
            body: self.body,
        }
    }

    fn check(&self, seconds: i64) -> Result<Vec<Verified>, &'static str> {
        verify(self.request(), PROTECTED, &[], at(seconds)).map_err(|error| error.code())
    }

    fn rewrite(&mut self, header: &'static str, from: &str, to: &str) {
        let text = self.headers[header].to_str().unwrap().replace(from, to);
        self.headers.insert(header, text.parse().unwrap());
    }
}

fn refusal(change: impl FnOnce(&mut Sent)) -> &'static str {
    let mut sent = Sent::signed(b"{}", PROTECTED);
    change(&mut sent);
    sent.check(0).unwrap_err()
}

#[test]
fn names_every_signer_within_the_window() {
    let sent = Sent::signed(b"{}", PROTECTED);
    let signers: Vec<_> = sent.check(300).unwrap().iter().map(|v| v.signer().clone()).collect();
    assert_eq!(signers, [key(1).did().clone(), key(2).did().clone()]);
    assert!(sent.check(-60).is_ok());
    assert_eq!(sent.check(301).unwrap_err(), "signature_stale");
    assert_eq!(sent.check(-61).unwrap_err(), "signature_stale");
}

#[test]
fn refuses_any_change_to_the_request() {
    assert_eq!(refusal(|sent| sent.method = Method::PUT), "invalid_signature");
    let elsewhere = "https://other.example/agents/a/".parse().unwrap();
    assert_eq!(refusal(|sent| sent.target = elsewhere), "invalid_signature");
    assert_eq!(refusal(|sent| sent.rewrite("authorization", "a", "b")), "invalid_signature");
    assert_eq!(refusal(|sent| sent.body = b"[]"), "invalid_content_digest");
    assert_eq!(refusal(|sent| sent.body = b""), "invalid_content_digest");
    let (second, third) = (key(2).did().key_id(), key(3).did().key_id());
    assert_eq!(refusal(|s| s.rewrite("signature-input", &second, &third)), "invalid_signature");
    assert_eq!(refusal(|sent| sent.rewrite("signature", "sig2", "sig3")), "invalid_signature");
    assert_eq!(refusal(|sent| sent.rewrite("signature-input", "(", "")), "invalid_signature");
}

#[test]
fn refuses_a_signature_that_covers_too_little() {
    assert_eq!(Sent::signed(b"{}", &[]).check(0).unwrap_err(), "signature_incomplete");
    let mut bodiless = Sent::signed(b"", PROTECTED);
    bodiless.body = b"{}";
    assert_eq!(bodiless.check(0).unwrap_err(), "signature_incomplete");
    for component in ["\"@method\" ", "\"@target-uri\" "] {
        assert_eq!(
            refusal(|s| s.rewrite("signature-input", component, "")),
            "signature_incomplete"
        );
    }
}

#[test]
fn a_replay_keeps_its_fingerprint_under_another_label() {
    let mut sent = Sent::signed(b"{}", PROTECTED);
    let first = sent.check(0).unwrap();
    sent.rewrite("signature", "sig1=", "other=");
    sent.rewrite("signature-input", "sig1=", "other=");
    assert_eq!(
        sent.check(1).unwrap()[0].single_use().fingerprint(),
        first[0].single_use().fingerprint()
    );
    let again = Sent::signed(b"{}", PROTECTED).check(0).unwrap();
    assert_ne!(again[0].single_use().fingerprint(), first[0].single_use().fingerprint());
}

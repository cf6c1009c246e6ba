//! HTTP Message Signatures (RFC 9421), with Content-Digest (RFC 9530) for the body.
//!
//! A signature must cover the method, the target URI, the body and every header that carries
//! authority. A request may hold several, and all of them must be good.

use std::borrow::Cow;
use std::fmt::Write;

use aws_lc_rs::digest::{SHA256, SHA512, digest};
use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use chrono::{DateTime, SubsecRound, TimeDelta, Utc};
use http::{HeaderMap, HeaderValue, Method, Uri};
use sfv::{Dictionary, InnerList, ListEntry, ListSerializer, Parser};

use crate::error::quote;
use crate::{Did, Document, Error, PublicKey, SigningKey, SingleUse, random};

/// How long after `created` a signature counts.
pub const LIFETIME: TimeDelta = TimeDelta::seconds(300);
/// How far the signer's clock may run ahead.
pub(crate) const SKEW: TimeDelta = TimeDelta::seconds(60);
const MOST_SIGNATURES: usize = 4;
const MOST_COMPONENTS: usize = 32;

const SIGNATURE: &str = "signature";
const SIGNATURE_INPUT: &str = "signature-input";
const CONTENT_DIGEST: &str = "content-digest";

/// The parts of a request that a signature can cover.
#[derive(Debug, Clone, Copy)]
pub struct Request<'a> {
    /// The method.
    pub method: &'a Method,
    /// The absolute URL. A server builds it from its own public origin, never from the request's.
    pub target: &'a Uri,
    /// The headers.
    pub headers: &'a HeaderMap,
    /// The body, as received.
    pub body: &'a [u8],
}

/// One good signature. Whether it is a replay is for the caller to find out.
#[derive(Debug, Clone)]
pub struct Verified {
    pub(crate) signer: Did,
    pub(crate) single_use: SingleUse,
}

impl Verified {
    /// Who signed.
    pub fn signer(&self) -> &Did {
        &self.signer
    }

    /// What to remember, so that it counts once.
    pub fn single_use(&self) -> SingleUse {
        self.single_use
    }
}

/// Whether the headers claim to hold a signature.
pub fn is_signed(headers: &HeaderMap) -> bool {
    headers.contains_key(SIGNATURE) || headers.contains_key(SIGNATURE_INPUT)
}

/// The DIDs that a request's signatures name, before any of them is checked.
pub fn claimed_signers(headers: &HeaderMap) -> Vec<Did> {
    let signer = |input: &ListEntry| match input {
        ListEntry::InnerList(input) => {
            Did::from_key_id(input.params.get(sfv::key_ref("keyid"))?.as_string()?.as_str()).ok()
        }
        ListEntry::Item(_) => None,
    };
    let inputs = dictionary(headers, SIGNATURE_INPUT).unwrap_or_default();
    inputs.values().take(MOST_SIGNATURES).filter_map(signer).collect()
}

/// Signs a request with each key, covering those of the `protected` headers that it has.
/// Returns all of its headers, the new ones among them.
pub fn sign(
    request: Request<'_>,
    protected: &[&str],
    keys: &[&SigningKey],
    now: DateTime<Utc>,
) -> Result<HeaderMap, Error> {
    let value = |text: String| HeaderValue::try_from(text).map_err(|e| invalid(e.to_string()));
    let mut headers = request.headers.clone();
    if !request.body.is_empty() {
        headers.insert(CONTENT_DIGEST, value(sha_256_field(request.body))?);
    }
    let request = Request { headers: &headers, ..request };
    let names: Vec<&str> = required_components(request, protected).collect();
    let (mut inputs, mut signatures) = (Vec::new(), Vec::new());
    for (number, key) in (1..).zip(keys) {
        let nonce = URL_SAFE_NO_PAD.encode(random::<16>()?);
        let parameters = signature_params(&names, key, &nonce, now);
        let signature = key.sign(&signature_base(request, &names, &parameters)?);
        inputs.push(format!("sig{number}={parameters}"));
        signatures.push(format!("sig{number}=:{}:", STANDARD.encode(signature)));
    }
    headers.insert(SIGNATURE_INPUT, value(inputs.join(", "))?);
    headers.insert(SIGNATURE, value(signatures.join(", "))?);
    Ok(headers)
}

/// Checks every signature of a request. Each must cover those of the `protected` headers that
/// the request has, and be by a DID that holds its own key or whose document is given.
pub fn verify(
    request: Request<'_>,
    protected: &[&str],
    documents: &[&Document],
    now: DateTime<Utc>,
) -> Result<Vec<Verified>, Error> {
    let verified = verify_head(request, protected, documents, now)?;
    if !request.body.is_empty() || request.headers.contains_key(CONTENT_DIGEST) {
        check_content_digest(request)?;
    }
    Ok(verified)
}

/// Checks the signatures and not the body, to decide whether that is worth reading. A request
/// must still pass [`verify`] before it is believed.
pub fn verify_head(
    request: Request<'_>,
    protected: &[&str],
    documents: &[&Document],
    now: DateTime<Utc>,
) -> Result<Vec<Verified>, Error> {
    let inputs = dictionary(request.headers, SIGNATURE_INPUT).map_err(invalid)?;
    let signatures = dictionary(request.headers, SIGNATURE).map_err(invalid)?;
    if inputs.is_empty() || inputs.len() > MOST_SIGNATURES {
        return Err(invalid(format!("a request holds 1 to {MOST_SIGNATURES} signatures")));
    }
    let verified = inputs.iter().map(|(label, input)| {
        let (ListEntry::InnerList(list), Some(signature)) =
            (input, signatures.get(label).and_then(byte_sequence))
        else {
            return Err(invalid(format!("{} needs an input and a value", quote(label.as_str()))));
        };
        let mut parameters = String::with_capacity(512);
        ListSerializer::with_buffer(&mut parameters).member(input);
        verify_one(request, protected, documents, (list, &parameters), signature, now)
    });
    verified.collect()
}

fn verify_one(
    request: Request<'_>,
    protected: &[&str],
    documents: &[&Document],
    (input, parameters): (&InnerList, &str),
    signature: &[u8],
    now: DateTime<Utc>,
) -> Result<Verified, Error> {
    let names = covered_components(input)?;
    if let Some(name) = required_components(request, protected).find(|name| !names.contains(name)) {
        return Err(Error::SignatureIncomplete(name.into()));
    }
    let parameter = |name| input.params.get(sfv::key_ref(name));
    let text = |name| parameter(name).and_then(|value| value.as_string()).map(|s| s.as_str());
    let time = |name| {
        let seconds = parameter(name).and_then(|value| value.as_integer()).map(i64::from);
        // The bound leaves room for the arithmetic below.
        let seconds = seconds.filter(|seconds| (0..1 << 40).contains(seconds));
        let time = seconds.and_then(|seconds| DateTime::from_timestamp(seconds, 0));
        time.ok_or_else(|| invalid(format!("`{name}` must be a time in seconds")))
    };
    let created = time("created")?;
    let (from, mut until) = (created - SKEW, created + LIFETIME);
    if parameter("expires").is_some() {
        until = until.min(time("expires")?);
    }
    if now < from || now > until {
        return Err(Error::SignatureStale { from, until, now: now.trunc_subsecs(0) });
    }
    let key_id = text("keyid").ok_or_else(|| invalid("no `keyid`".into()))?;
    let (signer, key) = signer(key_id, documents)?;
    if parameter("alg").is_some()
        && (text("alg").is_none() || text("alg") != key.curve().names().http)
    {
        return Err(invalid("`alg` is not that of the key".into()));
    }

    let base = signature_base(request, &names, parameters)?;
    if !key.verifies(&base, signature) {
        let (method, target) = (request.method, quote(&request.target.to_string()));
        return Err(invalid(format!("{signer} did not sign this {method} of {target}")));
    }
    Ok(Verified { signer, single_use: SingleUse::new(&base, until) })
}

fn signer(key_id: &str, documents: &[&Document]) -> Result<(Did, PublicKey), Error> {
    let named = key_id.split_once('#').filter(|(_, name)| !name.is_empty()).map(|(did, _)| did);
    let on_the_web = |document: &&&Document| {
        named == Some(document.did().as_str()) && matches!(document.did().method(), "web" | "wba")
    };
    if let Some(document) = documents.iter().find(on_the_web) {
        return Ok((document.did().clone(), document.authentication_key(key_id)?));
    }
    let (signer, own) = Did::with_key(key_id)?;
    let key = match documents.iter().find(|document| *document.did() == signer) {
        Some(document) => document.authentication_key(key_id)?,
        None => own.map_or_else(|| signer.key(), Ok)?,
    };
    Ok((signer, key))
}

fn required_components<'a>(
    request: Request<'a>,
    protected: &'a [&'a str],
) -> impl Iterator<Item = &'a str> {
    let body = (!request.body.is_empty()).then_some(CONTENT_DIGEST);
    let present = protected.iter().copied().filter(move |name| request.headers.contains_key(*name));
    ["@method", "@target-uri"].into_iter().chain(body).chain(present)
}

fn covered_components(input: &InnerList) -> Result<Vec<&str>, Error> {
    let mut names = Vec::with_capacity(8);
    for item in &input.items {
        let name = item.bare_item.as_string().filter(|_| item.params.is_empty());
        let name = name.ok_or_else(|| invalid("components take no parameters here".into()))?;
        if names.contains(&name.as_str()) || names.len() == MOST_COMPONENTS {
            return Err(invalid(format!("it may cover {MOST_COMPONENTS} components, each once")));
        }
        names.push(name.as_str());
    }
    Ok(names)
}

/// ANP's verifier accepts these parameters in this order only.
pub(crate) fn signature_params(
    names: &[&str],
    key: &SigningKey,
    nonce: &str,
    now: DateTime<Utc>,
) -> String {
    let list = names.iter().map(|name| format!("\"{name}\"")).collect::<Vec<_>>().join(" ");
    let (created, expires) = (now.timestamp(), (now + LIFETIME).timestamp());
    format!(
        "({list});created={created};expires={expires};nonce=\"{nonce}\";keyid=\"{}\"",
        key.key_id()
    )
}

pub(crate) fn signature_base(
    request: Request<'_>,
    names: &[&str],
    parameters: &str,
) -> Result<Vec<u8>, Error> {
    let mut base = Vec::with_capacity(4096);
    for name in names {
        let value = component(request, name)
            .ok_or_else(|| invalid(format!("it covers {}, which is missing", quote(name))))?;
        for part in [b"\"", name.as_bytes(), b"\": ", &value, b"\n"] {
            base.extend_from_slice(part);
        }
    }
    base.extend_from_slice(b"\"@signature-params\": ");
    base.extend_from_slice(parameters.as_bytes());
    Ok(base)
}

fn component<'a>(request: Request<'a>, name: &str) -> Option<Cow<'a, [u8]>> {
    let target = request.target;
    Some(match name {
        "@method" => request.method.as_str().as_bytes().into(),
        "@target-uri" => {
            let mut text = String::with_capacity(256);
            write!(text, "{target}").ok()?;
            text.into_bytes().into()
        }
        "@authority" => target.authority()?.as_str().as_bytes().to_ascii_lowercase().into(),
        "@scheme" => target.scheme_str()?.as_bytes().into(),
        "@request-target" => target.path_and_query()?.as_str().as_bytes().into(),
        "@path" => target.path().as_bytes().into(),
        "@query" => format!("?{}", target.query().unwrap_or_default()).into_bytes().into(),
        header => field(request.headers, header)?,
    })
}

/// All lines of one header, joined as RFC 9421 section 2.1 says.
fn field<'a>(headers: &'a HeaderMap, name: &str) -> Option<Cow<'a, [u8]>> {
    let mut lines = headers.get_all(name).iter().map(|line| line.as_bytes().trim_ascii());
    let mut joined = Cow::from(lines.next()?);
    lines.for_each(|line| joined.to_mut().extend(b", ".iter().chain(line)));
    Some(joined)
}

fn dictionary(headers: &HeaderMap, name: &str) -> Result<Dictionary, String> {
    let value = field(headers, name).ok_or_else(|| format!("the {name} header is missing"))?;
    Parser::new(&value).parse().map_err(|error| format!("the {name} header is malformed: {error}"))
}

fn byte_sequence(entry: &ListEntry) -> Option<&[u8]> {
    match entry {
        ListEntry::Item(item) => item.bare_item.as_byte_sequence(),
        ListEntry::InnerList(_) => None,
    }
}

pub(crate) fn sha_256_field(body: &[u8]) -> String {
    ["sha-256=:", &STANDARD.encode(digest(&SHA256, body)), ":"].concat()
}

fn check_content_digest(request: Request<'_>) -> Result<(), Error> {
    // Nearly every client writes just this, which needs no parsing.
    let usual = sha_256_field(request.body);
    if field(request.headers, CONTENT_DIGEST).as_deref() == Some(usual.as_bytes()) {
        return Ok(());
    }
    let digests = dictionary(request.headers, CONTENT_DIGEST)
        .map_err(|cause| Error::ContentDigest(format!("is unusable: {cause}")))?;
    let mut checked = false;
    for (name, algorithm) in [("sha-256", &SHA256), ("sha-512", &SHA512)] {
        if let Some(claimed) = digests.get(sfv::key_ref(name)) {
            if byte_sequence(claimed) != Some(digest(algorithm, request.body).as_ref()) {
                return Err(Error::ContentDigest("does not match the body".into()));
            }
            checked = true;
        }
    }
    checked.then_some(()).ok_or_else(|| Error::ContentDigest("needs sha-256 or sha-512".into()))
}

fn invalid(cause: String) -> Error {
    Error::Signature(cause)
}

#[cfg(test)]
mod tests {
    use lazaret_testkit::shared_json;

    use super::*;

    /// The example of RFC 9421, section 2.1.
    #[test]
    fn joins_the_lines_of_a_header() {
        let mut headers = HeaderMap::new();
        for line in ["max-age=60", "   must-revalidate"] {
            headers.append("cache-control", line.parse().unwrap());
        }
        assert_eq!(*field(&headers, "cache-control").unwrap(), *b"max-age=60, must-revalidate");
        assert_eq!(field(&headers, "date"), None);
    }

    /// The RFC's example covers less than this profile demands, so it is checked from inside.
    #[test]
    fn builds_the_signature_base_of_rfc_9421() {
        let Some(vector) = shared_json("vectors/rfc9421/b26-ed25519.json") else { return };
        let text = |name: &str| vector[name].as_str().unwrap();
        let (head, body) = text("request").split_once("\n\n").unwrap();
        let headers: HeaderMap = (head.lines().skip(1).chain(text("headers").lines()))
            .map(|line| line.split_once(": ").unwrap())
            .map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()))
            .collect();
        let target = "https://example.com/foo?param=Value&Pet=dog".parse().unwrap();
        let request = Request {
            method: &Method::POST,
            target: &target,
            headers: &headers,
            body: body.as_bytes(),
        };

        let inputs = dictionary(&headers, SIGNATURE_INPUT).unwrap();
        let entry = inputs.values().next().unwrap();
        let ListEntry::InnerList(input) = entry else { panic!("not a list") };
        let mut parameters = ListSerializer::new();
        parameters.member(entry);
        let names = covered_components(input).unwrap();
        let base = signature_base(request, &names, &parameters.finish().unwrap()).unwrap();

        assert_eq!(String::from_utf8(base).unwrap(), text("signature_base"));
        assert_eq!(check_content_digest(request), Ok(()));
    }
}

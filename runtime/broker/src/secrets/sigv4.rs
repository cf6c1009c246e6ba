//! AWS Signature Version 4. The agent's SDK signs with handles; the broker keeps only the region and
//! service of that signature, and signs what it really sends with the real key.

use std::collections::BTreeMap;
use std::time::SystemTime;

use aws_lc_rs::{digest, hmac};
use chrono::{DateTime, Utc};
use http::{HeaderMap, HeaderName, HeaderValue, header};
use percent_encoding::{percent_decode_str, percent_encode};
use schemars::JsonSchema;
use serde::Deserialize;
use url::Url;
use zeroize::Zeroizing;

use super::binding::{SecretName, is_plain};
use super::swap::{ESCAPED, Place, pairs, sensitive};
use crate::{Content, Target, Veto, body};

const ALGORITHM: &str = "AWS4-HMAC-SHA256";
const DATE: HeaderName = HeaderName::from_static("x-amz-date");
const PAYLOAD: HeaderName = HeaderName::from_static("x-amz-content-sha256");
const SESSION_TOKEN: HeaderName = HeaderName::from_static("x-amz-security-token");
/// These change with each attempt, and would make a repeated request look like a new one.
const PER_ATTEMPT: [&str; 3] = ["date", "amz-sdk-invocation-id", "amz-sdk-request"];
const UNSIGNED: [&str; 2] = ["UNSIGNED-PAYLOAD", "STREAMING-UNSIGNED-PAYLOAD-TRAILER"];
/// These sign a path as it stands. All others tidy it and escape it a second time.
const LIKE_S3: [&str; 4] = ["s3", "s3-object-lambda", "s3-outposts", "s3express"];

#[derive(Debug, Clone, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(inline)]
pub(super) struct Aws {
    pub(super) key_id: SecretName,
    pub(super) session_token: Option<SecretName>,
    #[serde(default = "usual_variable")]
    pub(super) key_id_variable: String,
    regions: Option<Vec<String>>,
    services: Option<Vec<String>>,
}

fn usual_variable() -> String {
    "AWS_ACCESS_KEY_ID".into()
}

impl Aws {
    pub(super) fn secrets(&self) -> impl Iterator<Item = &str> {
        std::iter::once(&self.key_id).chain(&self.session_token).map(|name| name.0.as_str())
    }

    pub(super) fn permit(&self, scope: Scope, variable: &str) -> Result<Scope, Veto> {
        let limits = [
            ("regions", &self.regions, &scope.region),
            ("services", &self.services, &scope.service),
        ];
        for (key, allowed, asked) in limits {
            if allowed.as_ref().is_some_and(|allowed| !allowed.contains(asked)) {
                let message = format!("the key in {variable} may not sign for {asked}");
                return Err(Veto::new("secret_wrong_scope", message)
                    .suggest(format!("secrets.{variable}.aws.{key} = [\"{asked}\"]")));
            }
        }
        Ok(scope)
    }
}

#[derive(Clone)]
pub(super) struct Scope {
    region: String,
    service: String,
}

pub(super) fn is_signed_by(key_id: &str, url: &Url, headers: &HeaderMap) -> bool {
    Place::Header(header::AUTHORIZATION).holds(key_id, url, headers) || is_presigned(key_id, url)
}

fn is_presigned(key_id: &str, url: &Url) -> bool {
    url.query_pairs().any(|(name, value)| {
        matches!(&*name, "X-Amz-Credential" | "AWSAccessKeyId") && value.contains(key_id)
    })
}

fn unsupported(why: &str) -> Veto {
    Veto::new("unsupported_signature", format!("the broker cannot sign this request: {why}"))
}

impl Scope {
    /// Reads the agent's signature, and leaves of it only what is the same at every attempt.
    pub(super) fn take(key_id: &str, url: &Url, headers: &mut HeaderMap) -> Result<Self, Veto> {
        if is_presigned(key_id, url) {
            return Err(unsupported("its URL is presigned; let the SDK make the request itself"));
        }
        let scope = Self::read(key_id, headers);
        let scope = scope.ok_or_else(|| unsupported("its signature is not AWS4-HMAC-SHA256"))?;
        let mut stated = headers.get_all(PAYLOAD).iter();
        let is_known = |value| is_hash(value) || UNSIGNED.iter().any(|word| value == word);
        if !stated.next().is_none_or(is_known) || stated.next().is_some() {
            return Err(unsupported("signed chunks are not carried; use an unsigned payload"));
        }
        for name in PER_ATTEMPT.into_iter().chain([DATE.as_str(), SESSION_TOKEN.as_str()]) {
            headers.remove(name);
        }
        let Self { region, service } = &scope;
        let rest = format!("{ALGORITHM} Credential={key_id}/{region}/{service}");
        headers.insert(header::AUTHORIZATION, sensitive(rest.into_bytes().into())?);
        Ok(scope)
    }

    fn read(key_id: &str, headers: &HeaderMap) -> Option<Self> {
        let fields = headers.get(header::AUTHORIZATION)?.to_str().ok()?.strip_prefix(ALGORITHM)?;
        let mut fields = fields.strip_prefix(' ')?.split(',');
        let credential = fields.find_map(|field| field.trim().strip_prefix("Credential="))?;
        let is_name = |name: &str| (1..=64).contains(&name.len()) && is_plain(name);
        match *credential.split('/').collect::<Vec<_>>() {
            [id, _, region, service, "aws4_request"]
                if id == key_id && is_name(region) && is_name(service) =>
            {
                Some(Self { region: region.into(), service: service.into() })
            }
            _ => None,
        }
    }
}

fn is_hash(value: &HeaderValue) -> bool {
    value.len() == 64 && value.as_bytes().iter().all(u8::is_ascii_hexdigit)
}

/// If so the body can stream: the server checks it against the header, which is signed.
pub(super) fn states_payload(headers: &HeaderMap) -> bool {
    headers.contains_key(PAYLOAD)
}

/// For a body that the hub has replaced.
pub(crate) fn restate_payload(headers: &mut HeaderMap, content: &Content) {
    if let Some(stated) = headers.get_mut(PAYLOAD).filter(|stated| is_hash(stated))
        && let Ok(hash) = hex::encode(content.sha256).try_into()
    {
        *stated = hash;
    }
}

pub(super) fn payload(headers: &HeaderMap, content: Option<&Content>) -> Result<String, Veto> {
    match headers.get(PAYLOAD) {
        Some(stated) => Ok(String::from_utf8_lossy(stated.as_bytes()).into()),
        None => Ok(hex::encode(content.ok_or_else(body::unfinished)?.sha256)),
    }
}

pub(super) struct Signer<'a> {
    pub(super) key_id: &'a [u8],
    pub(super) key: &'a [u8],
    pub(super) session_token: Option<&'a [u8]>,
    pub(super) scope: &'a Scope,
    pub(super) time: SystemTime,
}

impl Signer<'_> {
    pub(super) fn sign(
        &self,
        target: &Target,
        url: &Url,
        headers: &mut HeaderMap,
        payload: &str,
    ) -> Result<(), Veto> {
        let Scope { region, service } = self.scope;
        // 2026-01-02T03:04:05Z without its punctuation.
        let stamp = DateTime::<Utc>::from(self.time)
            .to_rfc3339_opts(chrono::SecondsFormat::Secs, true)
            .replace(['-', ':'], "");
        let day = stamp.split('T').next().unwrap_or_default();
        headers.insert(DATE, sensitive(stamp.clone().into_bytes().into())?);
        if let Some(token) = self.session_token {
            headers.insert(SESSION_TOKEN, sensitive(token.to_vec().into())?);
        }

        let signed = signed_headers(&target.origin.authority(), headers);
        let names = signed.keys().map(String::as_str).collect::<Vec<_>>().join(";");
        let mut canonical = digest::Context::new(&digest::SHA256);
        let start = format!("{}\n{}\n{}\n", target.method(), path(url, service), query(url));
        canonical.update(start.as_bytes());
        for (name, value) in &signed {
            [name.as_bytes(), b":", value, b"\n"].iter().for_each(|part| canonical.update(part));
        }
        canonical.update(format!("\n{names}\n{payload}").as_bytes());

        let scope = format!("{day}/{region}/{service}/aws4_request");
        let text = format!("{ALGORITHM}\n{stamp}\n{scope}\n{}", hex::encode(canonical.finish()));
        let mut key = Zeroizing::new([b"AWS4", self.key].concat());
        for part in [day, region, service, "aws4_request", &text] {
            let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), part.as_bytes());
            key = Zeroizing::new(tag.as_ref().to_vec());
        }
        let rest = format!("/{scope}, SignedHeaders={names}, Signature={}", hex::encode(&*key));
        let value = [ALGORITHM.as_bytes(), b" Credential=", self.key_id, rest.as_bytes()].concat();
        headers.insert(header::AUTHORIZATION, sensitive(value.into())?);
        Ok(())
    }
}

/// Those that AWS insists on. A proxy on the way may change the others.
fn signed_headers(host: &str, headers: &HeaderMap) -> BTreeMap<String, Zeroizing<Vec<u8>>> {
    let tidy = |value: &HeaderValue| {
        let words = value.as_bytes().split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
        words.collect::<Vec<_>>().join(&b' ')
    };
    let names = headers.keys().map(HeaderName::as_str).filter(|name| {
        name.starts_with("x-amz-") || matches!(*name, "content-type" | "content-md5")
    });
    let joined = names.map(|name| {
        let values = Zeroizing::new(headers.get_all(name).iter().map(tidy).collect::<Vec<_>>());
        (name.to_owned(), values.join(&b',').into())
    });
    joined.chain([("host".into(), host.as_bytes().to_vec().into())]).collect()
}

fn respell(text: &str) -> String {
    percent_encode(&percent_decode_str(text).collect::<Vec<_>>(), ESCAPED).to_string()
}

fn path(url: &Url, service: &str) -> String {
    let segments = url.path().split('/');
    if LIKE_S3.contains(&service) {
        return segments.map(respell).collect::<Vec<_>>().join("/");
    }
    let mut path = String::new();
    for segment in segments.filter(|segment| !segment.is_empty()) {
        path.push('/');
        path.extend(percent_encode(segment.as_bytes(), ESCAPED));
    }
    if url.path().ends_with('/') {
        path.push('/');
    }
    path
}

fn query(url: &Url) -> String {
    let split = pairs(url).filter(|pair| !pair.is_empty()).map(|pair| {
        let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
        [name, value].map(|text| respell(&text.replace('+', " ")))
    });
    let mut sorted: Vec<_> = split.collect();
    sorted.sort();
    sorted.iter().map(|pair| pair.join("=")).collect::<Vec<_>>().join("&")
}

//! Where an issuer revokes: W3C Bitstring Status Lists (and Status List 2021, their forerunner),
//! and the IETF's Token Status Lists, which SD-JWT VCs use.

use std::io::{Read, Write};
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::{URL_SAFE_NO_PAD, URL_SAFE_NO_PAD_INDIFFERENT};
use chrono::{DateTime, SubsecRound, Utc};
use flate2::read::{GzDecoder, ZlibDecoder};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::claims::{object, written};
use super::reading::{Envelope, member, required};
use super::secured::{self, Secured};
use super::{Format, V2, malformed};
use crate::data_integrity::Subject;
use crate::error::quote;
use crate::jwt::{self, SKEW};
use crate::{Did, Document, Error, SigningKey};

const TYPES: [&str; 2] = ["BitstringStatusListCredential", "StatusList2021Credential"];
const LONGEST_URL: usize = 512;
/// Sixteen million entries of one bit, once decompressed.
const LARGEST_LIST: usize = 2 << 20;

/// A credential's place in a status list.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StatusEntry {
    /// Where the list is.
    pub url: String,
    /// The credential's number in it.
    pub index: u32,
    purpose: Purpose,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Purpose {
    Revocation,
    Suspension,
    /// A Token Status List says which it is in each entry.
    Token,
}

/// What a list says of one credential.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Status {
    /// It counts.
    Good,
    /// It never counts again.
    Revoked,
    /// It does not count for now.
    Suspended,
}

/// A list that its issuer has signed, or is about to.
#[derive(Debug, Clone)]
pub struct StatusList {
    url: String,
    purposes: Vec<Purpose>,
    bytes: Vec<u8>,
    /// Bits for each entry.
    width: u8,
    ttl: Option<Duration>,
    valid_until: Option<DateTime<Utc>>,
}

fn problem(what: impl ToString) -> Error {
    Error::StatusList(what.to_string())
}

impl StatusEntry {
    /// A place in a Bitstring Status List for revocation.
    pub fn revocation(url: String, index: u32) -> Self {
        Self { url, index, purpose: Purpose::Revocation }
    }

    /// `None` for an entry that says nothing about validity.
    pub(super) fn read(entry: &Value) -> Result<Option<Self>, Error> {
        let known = |name| ["BitstringStatusListEntry", "StatusList2021Entry"].contains(&name);
        if !jwt::strings(entry.get("type")).any(known)
            || entry.get("statusSize").is_some_and(|size| size != 1)
        {
            return Err(malformed(
                "its `credentialStatus` must be a BitstringStatusListEntry of one bit",
            ));
        }
        let purpose = match entry.get("statusPurpose").and_then(Value::as_str) {
            Some("revocation") => Purpose::Revocation,
            Some("suspension") => Purpose::Suspension,
            Some("refresh") => return Ok(None),
            _ => return Err(malformed("`statusPurpose` must be revocation or suspension")),
        };
        Self::at(entry, "statusListCredential", "statusListIndex", purpose).map(Some)
    }

    /// Reads the `status` of a JWT.
    pub(super) fn read_claim(status: &Value) -> Result<Self, Error> {
        Self::at(
            required(status.get("status_list"), "status.status_list")?,
            "uri",
            "idx",
            Purpose::Token,
        )
    }

    fn at(entry: &Value, url: &str, index: &str, purpose: Purpose) -> Result<Self, Error> {
        let number = |value: &Value| {
            value.as_str().map_or_else(|| value.to_string(), String::from).parse().ok()
        };
        let address = entry.get(url).and_then(Value::as_str).filter(|url| url.len() <= LONGEST_URL);
        Ok(Self {
            url: address
                .ok_or_else(|| {
                    malformed(format!("`{url}` must be a URL of up to {LONGEST_URL} bytes"))
                })?
                .into(),
            index: entry
                .get(index)
                .and_then(number)
                .ok_or_else(|| malformed(format!("`{index}` must be a whole number")))?,
            purpose,
        })
    }

    pub(super) fn written(&self) -> Result<Value, Error> {
        if self.purpose == Purpose::Token {
            return Err(malformed("a Token Status List is not for a W3C credential"));
        }
        Ok(json!({
            "id": format!("{}#{}", self.url, self.index),
            "type": "BitstringStatusListEntry",
            "statusPurpose": self.purpose,
            "statusListIndex": self.index.to_string(),
            "statusListCredential": self.url,
        }))
    }
}

impl StatusList {
    /// The entries of a new list, and the fewest that the specification allows.
    pub const ENTRIES: u32 = 131_072;
    /// The largest signed list that is read, in bytes.
    pub const MAX_SIZE: usize = 1 << 20;

    /// A list for revocation, to be served at `url`, in which nothing is revoked.
    pub fn new(url: String) -> Self {
        let (purposes, bytes) = (vec![Purpose::Revocation], vec![0; Self::ENTRIES as usize / 8]);
        Self { url, purposes, bytes, width: 1, ttl: None, valid_until: None }
    }

    /// Checks that `issuer` signed the list, for this URL, and that it has begun to count.
    /// Its end is checked on each use.
    pub fn verify(
        bytes: &[u8],
        url: &str,
        issuer: &Document,
        now: DateTime<Utc>,
    ) -> Result<Self, Error> {
        let read = || {
            if bytes.len() > Self::MAX_SIZE {
                return Err(malformed("it is too large"));
            }
            let secured = Secured::read(&secured::parse(bytes)?)?;
            secured.verify(issuer, Subject::Credential, now)?;
            match &secured {
                Secured::Jwt(jwt) if jwt.typ() == "statuslist+jwt" => {
                    jwt.check_times(now)?;
                    Self::read_token(jwt.claims(), url)
                }
                _ => Self::read_bitstring(&secured, url, issuer.did(), now),
            }
        };
        read().map_err(|error| match error {
            Error::Credential(cause) | Error::Token(cause) => problem(cause),
            other => problem(other),
        })
    }

    /// Reads an issuer's own copy of a Bitstring Status List, to change it and sign it again. The
    /// signature is not checked, since its key may have been replaced. Returns the issuer too.
    pub fn reopen(bytes: &[u8], now: DateTime<Utc>) -> Result<(Self, Did, Format), Error> {
        let secured = Secured::read(&secured::parse(bytes)?)?;
        let Envelope { id, issuer, .. } = Envelope::read(&secured, &TYPES)?;
        let list = Self::read_bitstring(&secured, required(id, "id")?, &issuer, now)?;
        let format = if matches!(secured, Secured::Integrity(_)) {
            Format::DataIntegrity
        } else {
            Format::Jwt
        };
        Ok((list, issuer, format))
    }

    /// Where it is served.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// The bytes that it takes in memory.
    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    fn read_bitstring(
        secured: &Secured,
        url: &str,
        issuer: &Did,
        now: DateTime<Utc>,
    ) -> Result<Self, Error> {
        let list = Envelope::read(secured, &TYPES)?;
        if list.issuer != *issuer {
            return Err(malformed(format!("it is issued by {}, not by {issuer}", list.issuer)));
        }
        if let Some(id) = list.id.filter(|id| *id != url) {
            return Err(malformed(format!("it is the list {}", quote(id))));
        }
        if let Some(from) = list.valid_from.filter(|from| now + SKEW < *from) {
            return Err(malformed(format!("it counts only from {from}")));
        }
        let encoded: String = required(member(list.subject, "encodedList")?, "encodedList")?;
        // GZIP's first bytes are never a `u` in base64url, so the older form cannot be mistaken.
        let bytes = inflate(encoded.strip_prefix('u').unwrap_or(&encoded), |zipped| {
            Box::new(GzDecoder::new(zipped))
        })?;
        if bytes.len() < Self::ENTRIES as usize / 8 {
            return Err(malformed(format!("it has fewer than {} entries", Self::ENTRIES)));
        }
        let purposes =
            jwt::strings(list.subject.get("statusPurpose")).filter_map(|name| match name {
                "revocation" => Some(Purpose::Revocation),
                "suspension" => Some(Purpose::Suspension),
                _ => None,
            });
        let ttl = member(list.subject, "ttl")?.map(Duration::from_millis);
        Ok(Self {
            url: url.into(),
            purposes: purposes.collect(),
            bytes,
            width: 1,
            ttl,
            valid_until: list.valid_until,
        })
    }

    fn read_token(claims: &Map<String, Value>, url: &str) -> Result<Self, Error> {
        #[derive(Deserialize)]
        struct List {
            bits: u8,
            lst: String,
        }
        let List { bits, lst } = required(member(claims, "status_list")?, "status_list")?;
        if claims.get("sub").is_none_or(|subject| subject != url) || ![1, 2, 4, 8].contains(&bits) {
            return Err(malformed("its `sub` must be its URL, and `bits` 1, 2, 4 or 8"));
        }
        Ok(Self {
            url: url.into(),
            purposes: vec![Purpose::Token],
            bytes: inflate(&lst, |zipped| Box::new(ZlibDecoder::new(zipped)))?,
            width: bits,
            ttl: member(claims, "ttl")?.map(Duration::from_secs),
            valid_until: jwt::time(claims, "exp")?,
        })
    }

    /// How long its issuer lets it be kept from now, where it says.
    pub fn lasts(&self, now: DateTime<Utc>) -> Option<Duration> {
        let left = self.valid_until.map(|until| (until - now).to_std().unwrap_or_default());
        self.ttl.into_iter().chain(left).min()
    }

    /// What the list says of an entry.
    pub fn status(&self, entry: &StatusEntry, now: DateTime<Utc>) -> Result<Status, Error> {
        if let Some(until) = self.valid_until.filter(|until| now >= *until) {
            return Err(problem(format!("it expired at {until}")));
        }
        if entry.url != self.url || !self.purposes.contains(&entry.purpose) {
            return Err(problem("it is not for the purpose that the credential names"));
        }
        let bit = u64::from(entry.index) * u64::from(self.width);
        let byte = self.bytes.get((bit / 8) as usize).ok_or_else(|| no_entry(entry.index))?;
        // The W3C counts from a byte's highest bit, and the IETF from its lowest.
        let shift = if entry.purpose == Purpose::Token { bit % 8 } else { 7 - bit % 8 };
        Ok(match ((byte >> shift) & (u8::MAX >> (8 - self.width)), entry.purpose) {
            (0, _) => Status::Good,
            (_, Purpose::Suspension) | (2, _) => Status::Suspended,
            _ => Status::Revoked,
        })
    }

    /// Revokes the credential at `index`.
    pub fn revoke(&mut self, index: u32) -> Result<(), Error> {
        if self.purposes != [Purpose::Revocation] {
            return Err(problem("it is not a Bitstring Status List for revocation"));
        }
        *self.bytes.get_mut(index as usize / 8).ok_or_else(|| no_entry(index))? |=
            0x80 >> (index % 8);
        Ok(())
    }

    /// Signs it as a Bitstring Status List, which verifiers may keep for `ttl`.
    pub fn issue(
        &self,
        key: &SigningKey,
        format: Format,
        ttl: Duration,
        from: DateTime<Utc>,
        until: Option<DateTime<Utc>>,
    ) -> Result<Value, Error> {
        let [purpose @ (Purpose::Revocation | Purpose::Suspension)] = self.purposes[..] else {
            return Err(problem("it is not a Bitstring Status List of one purpose"));
        };
        let mut zipped = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
        let zipped =
            zipped.write_all(&self.bytes).and_then(|()| zipped.finish()).map_err(problem)?;
        let subject = json!({
            "id": format!("{}#list", self.url),
            "type": "BitstringStatusList",
            "statusPurpose": purpose,
            "encodedList": format!("u{}", URL_SAFE_NO_PAD.encode(zipped)),
            "ttl": ttl.as_millis(),
        });
        let document = object([
            ("@context", json!([V2])),
            ("id", json!(self.url)),
            ("type", json!(["VerifiableCredential", "BitstringStatusListCredential"])),
            ("issuer", json!(key.did())),
            ("validFrom", json!(written(from.trunc_subsecs(0)))),
            ("validUntil", json!(until.map(|until| written(until.trunc_subsecs(0))))),
            ("credentialSubject", subject),
        ]);
        format.sign(document, key, from)
    }
}

fn no_entry(index: u32) -> Error {
    problem(format!("it has no entry {index}"))
}

fn inflate(encoded: &str, decoder: fn(&[u8]) -> Box<dyn Read + '_>) -> Result<Vec<u8>, Error> {
    let zipped = URL_SAFE_NO_PAD_INDIFFERENT
        .decode(encoded)
        .map_err(|_| malformed("it is not base64url"))?;
    let mut bytes = Vec::new();
    match decoder(&zipped).take(LARGEST_LIST as u64 + 1).read_to_end(&mut bytes) {
        Ok(..=LARGEST_LIST) => Ok(bytes),
        Ok(_) => Err(malformed(format!("it holds more than {LARGEST_LIST} bytes"))),
        Err(error) => Err(malformed(format!("it cannot be decompressed: {error}"))),
    }
}

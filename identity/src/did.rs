//! Decentralized identifiers. A `did:key` or `did:jwk` holds its own key. A `did:web` or `did:wba`
//! names the URL of a [`Document`](crate::Document) that lists its keys.

use std::fmt;
use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::{Deserialize, Serialize};

use crate::error::quote;
use crate::{Error, Jwk, PublicKey, json};

const LONGEST: usize = 1024;
/// The name that tools give the first key of a document.
const FIRST_KEY: &str = "key-1";

/// A well-formed `did:key`, `did:jwk`, `did:web` or `did:wba`.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Did(String);

impl Did {
    /// The `did:key` of a key.
    pub fn of(key: &PublicKey) -> Self {
        Self(format!("did:key:{}", key.to_multibase()))
    }

    /// The `did:web` whose document is served under a host, with any port and path.
    pub fn web(location: &str) -> Result<Self, Error> {
        format!("did:web:{}", crate::document::method_specific(location)).parse()
    }

    /// The DID that a key id (`DID#name`) belongs to. Where the DID holds its own key, the
    /// fragment must name that one.
    pub fn from_key_id(key_id: &str) -> Result<Self, Error> {
        Ok(Self::with_key(key_id)?.0)
    }

    /// As [`Self::from_key_id`], with the key if the DID holds its own.
    pub(crate) fn with_key(key_id: &str) -> Result<(Self, Option<PublicKey>), Error> {
        let (did, fragment) = key_id.split_once('#').unwrap_or((key_id, ""));
        let did = Self(did.into());
        let key = did.check()?;
        if fragment.is_empty() || (key.is_some() && fragment != did.fragment()) {
            return Err(Error::Did(format!(
                "the key id {} should be like {}",
                quote(key_id),
                did.key_id()
            )));
        }
        Ok((did, key))
    }

    /// The method's name, such as `key` or `web`.
    pub fn method(&self) -> &str {
        self.parts().0
    }

    fn parts(&self) -> (&str, &str) {
        self.0.strip_prefix("did:").and_then(|rest| rest.split_once(':')).unwrap_or_default()
    }

    /// The URL of the DID's own key or, for one that has a document, the usual one of its first.
    pub fn key_id(&self) -> String {
        format!("{self}#{}", self.fragment())
    }

    fn fragment(&self) -> &str {
        match self.parts() {
            ("key", key) => key,
            ("jwk", _) => "0",
            _ => FIRST_KEY,
        }
    }

    /// The key inside a `did:key` or `did:jwk`.
    pub fn key(&self) -> Result<PublicKey, Error> {
        let key = match self.parts() {
            ("key", key) => PublicKey::from_multibase(key),
            ("jwk", jwk) => {
                (URL_SAFE_NO_PAD.decode(jwk).map_err(|_| Error::Key("it is not base64url".into())))
                    .and_then(|jwk| json::parse::<Jwk>(&jwk)?.into_curve_key())
            }
            _ => Err(Error::Key("its keys are in its document".into())),
        };
        key.map_err(|cause| self.problem(&format!("holds no usable key: {cause}")))
    }

    /// Where the document of a `did:web` or `did:wba` is.
    pub fn document_url(&self) -> Option<String> {
        let ("web" | "wba", name) = self.parts() else { return None };
        let (authority, path) = name.split_once(':').unwrap_or((name, ".well-known"));
        let authority = authority.replace("%3A", ":").replace("%3a", ":");
        Some(format!("https://{authority}/{}/did.json", path.replace(':', "/")))
    }

    /// The thumbprint of the key that a `did:wba:…:e1_…` is bound to.
    pub(crate) fn bound_thumbprint(&self) -> Option<&str> {
        let ("wba", name) = self.parts() else { return None };
        name.rsplit_once(':')?.1.strip_prefix("e1_")
    }

    /// The DID as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    fn problem(&self, what: &str) -> Error {
        Error::Did(format!("{} {what}", quote(&self.0)))
    }

    /// Checks the form, and returns the key if the DID holds its own.
    fn check(&self) -> Result<Option<PublicKey>, Error> {
        match self.parts() {
            _ if self.0.len() > LONGEST => Err(self.problem("is too long")),
            ("key" | "jwk", _) => self.key().map(Some),
            ("web" | "wba", name) => self.check_location(name).map(|()| None),
            ("", _) => Err(self.problem("is not a DID; `lazaret id new` makes one")),
            _ => Err(self.problem("is not a did:key, did:jwk, did:web or did:wba")),
        }
    }

    /// Nothing in the name may make its URL lead elsewhere than it seems to.
    fn check_location(&self, name: &str) -> Result<(), Error> {
        let mut segments = name.split(':');
        let authority = segments.next().unwrap_or_default().replace("%3a", "%3A");
        let (host, port) = authority.split_once("%3A").unwrap_or((&authority, "443"));
        let is_label = |label: &str| {
            !label.is_empty() && label.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-')
        };
        // URL parsers read a name whose last label is a number, in any base, as an address.
        let is_named = host
            .rsplit('.')
            .next()
            .is_some_and(|last| last.starts_with(|c: char| c.is_ascii_alphabetic()));
        if !host.split('.').all(is_label) || !is_named {
            return Err(self.problem("must have a host name, and not an IP address"));
        }
        if !port.parse::<u16>().is_ok_and(|number| number > 0 && number.to_string() == port) {
            return Err(self.problem("has a bad port; write one as in example.com%3A8443"));
        }
        let is_segment = |segment: &str| {
            let plain = segment.to_ascii_lowercase().replace("%2e", ".");
            let escaped = plain.split('%').skip(1).all(|rest| {
                rest.get(..2).is_some_and(|hex| {
                    hex.bytes().all(|b| b.is_ascii_hexdigit()) && !["2f", "5c"].contains(&hex)
                })
            });
            escaped
                && !plain.trim_matches('.').is_empty()
                && plain.bytes().all(|b| b.is_ascii_alphanumeric() || b"._-%".contains(&b))
        };
        if !segments.clone().all(is_segment) {
            return Err(self.problem("has a part that cannot be a segment of a path"));
        }
        if self.method() == "wba"
            && segments.next_back().is_some_and(|last| last.starts_with("k1_"))
        {
            return Err(self.problem(
                "is bound to a secp256k1 key, which is not checked here; use an e1_ DID",
            ));
        }
        Ok(())
    }
}

impl TryFrom<String> for Did {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        let did = Self(text);
        did.check().map(|_| did)
    }
}

impl FromStr for Did {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        text.to_owned().try_into()
    }
}

impl From<Did> for String {
    fn from(did: Did) -> Self {
        did.0
    }
}

impl fmt::Display for Did {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

//! How the operator says where a secret may go, and in what form.

use http::{HeaderName, header};
use schemars::JsonSchema;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

use super::oauth::OAuth;
use super::sigv4::Aws;
use super::swap::Place;
use crate::headers;
use crate::origin::{Origin, Scheme};

/// Where a stored secret may be sent: `{ secret = "github", hosts = ["api.github.com"] }`.
///
/// It goes in `Authorization`, or in another `header` or a `query` parameter. With `oauth` it is a
/// client secret and a token goes there instead, and with `aws` it signs the request.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(try_from = "Written")]
#[schemars(inline, !try_from, with = "Written")]
pub struct SecretBinding {
    secret: SecretName,
    #[schemars(with = "Vec<String>")]
    pub(super) hosts: Vec<Origin>,
    pub(super) prefix: String,
    pub(super) usage: Usage,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Usage {
    Value(Place),
    Token(Place, Box<OAuth>),
    Signature(Box<Aws>),
}

#[derive(Debug, Clone, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(inline, !try_from, with = "String")]
pub(super) struct SecretName(pub(super) String);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(inline)]
struct Written {
    secret: SecretName,
    #[serde(deserialize_with = "hosts")]
    #[schemars(with = "Vec<String>")]
    hosts: Vec<Origin>,
    #[serde(default, deserialize_with = "header_name")]
    #[schemars(with = "Option<String>")]
    header: Option<HeaderName>,
    query: Option<String>,
    #[serde(default)]
    prefix: String,
    oauth: Option<Box<OAuth>>,
    aws: Option<Box<Aws>>,
}

impl SecretBinding {
    /// The secret's name in the hub's store.
    pub fn secret(&self) -> &str {
        &self.secret.0
    }

    /// The names of all the stored secrets that it needs.
    pub fn secrets(&self) -> impl Iterator<Item = &str> {
        let more = self.aws().into_iter().flat_map(Aws::secrets);
        std::iter::once(self.secret()).chain(more)
    }

    /// The origins to which it may be sent.
    pub fn hosts(&self) -> impl Iterator<Item = String> {
        self.hosts.iter().map(Origin::to_string)
    }

    pub(super) fn aws(&self) -> Option<&Aws> {
        match &self.usage {
            Usage::Signature(aws) => Some(aws),
            _ => None,
        }
    }
}

impl TryFrom<Written> for SecretBinding {
    type Error = &'static str;

    fn try_from(written: Written) -> Result<Self, Self::Error> {
        let Written { secret, hosts, header, query, prefix, oauth, aws } = written;
        // A client has no reason to escape these, so the handle arrives as it was given.
        if prefix.len() > 32 || !is_plain(&prefix) {
            return Err("a prefix is at most 32 letters, digits, -, _ and .");
        }
        let place = match (header, query) {
            (Some(_), Some(_)) => return Err("a secret has one place: write header or query"),
            (_, Some(name)) if name.is_empty() => return Err("query must name a parameter"),
            (header, query) => header.map(Place::Header).or(query.map(Place::Query)),
        };
        let usual = Place::Header(header::AUTHORIZATION);
        let usage = match (aws, oauth, place) {
            (None, None, place) => Usage::Value(place.unwrap_or(usual)),
            (None, Some(oauth), place) => Usage::Token(place.unwrap_or(usual), oauth),
            (Some(aws), None, None) => Usage::Signature(aws),
            (Some(_), ..) => return Err("aws goes with none of header, query and oauth"),
        };
        Ok(Self { secret, hosts, prefix, usage })
    }
}

impl TryFrom<String> for SecretName {
    type Error = &'static str;

    fn try_from(name: String) -> Result<Self, Self::Error> {
        if name.is_empty() || !is_plain(&name) {
            return Err("a secret's name is made of letters, digits, -, _ and .");
        }
        Ok(Self(name))
    }
}

pub(super) fn is_plain(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}

fn hosts<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Origin>, D::Error> {
    let entries = Vec::<String>::deserialize(deserializer)?;
    if entries.is_empty() {
        return Err(D::Error::custom("hosts must name at least one host"));
    }
    let parse = |entry: &str| {
        let (scheme, authority) = entry.split_once("://").unwrap_or(("https", entry));
        if authority.contains(['*', '/']) {
            return Err("write host, host:port or http://host:port, with no path and no *");
        }
        Origin::parse(Scheme::parse(scheme)?, authority)
    };
    let invalid = |entry, why| D::Error::custom(format!("invalid host {entry:?}: {why}"));
    entries.iter().map(|entry| parse(entry).map_err(|why| invalid(entry, why))).collect()
}

fn header_name<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<HeaderName>, D::Error> {
    let text = String::deserialize(deserializer)?;
    match text.parse() {
        Ok(name) if !headers::stops_at_broker(&name) => Ok(Some(name)),
        Ok(_) => Err(D::Error::custom(format!("the header {text:?} is never forwarded"))),
        Err(_) => Err(D::Error::custom(format!("{text:?} is not a header's name"))),
    }
}

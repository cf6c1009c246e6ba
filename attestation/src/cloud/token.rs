//! The checks that every cloud's token gets: issuer, signature and dates.

use chrono::{DateTime, TimeDelta, Utc};
use lazaret_attester::{Evidence, Kind};
use lazaret_identity::Jwt;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::{ConfidentialSpaceClaims, IssuerKeys, MaaClaims, confidential_space, maa};
use crate::{Code, Hex, Reason, reason::require};

const MAX_TOKEN_BYTES: usize = 64 << 10;
/// How far a cloud's clock may run ahead. A token is presented as soon as it is made.
const SKEW: TimeDelta = TimeDelta::seconds(60);

/// What a cloud says about a guest. No hardware signature backs it: in JSON, `trusting` names the
/// cloud whose word it is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "trusting")]
pub enum TokenClaims {
    /// From Google Confidential Space.
    #[serde(rename = "google")]
    ConfidentialSpace(ConfidentialSpaceClaims),
    /// From Azure Attestation.
    #[serde(rename = "azure")]
    Maa(MaaClaims),
}

impl TokenClaims {
    /// The cloud whose word this is: `google` or `azure`.
    pub fn trusting(&self) -> &'static str {
        match self {
            Self::ConfidentialSpace(_) => "google",
            Self::Maa(_) => "azure",
        }
    }

    /// When the token ends.
    pub fn expires(&self) -> DateTime<Utc> {
        match self {
            Self::ConfidentialSpace(claims) => claims.expires,
            Self::Maa(claims) => claims.expires,
        }
    }

    /// The 64 bytes that the guest chose.
    pub fn report_data(&self) -> &Hex<64> {
        match self {
            Self::ConfidentialSpace(claims) => &claims.report_data,
            Self::Maa(claims) => &claims.report_data,
        }
    }
}

/// Where the issuer that a token names has its keys. Only a policy can say whether to fetch them.
pub(crate) fn keys_url(evidence: &Evidence) -> Option<String> {
    let issuer = || Token::read(evidence).ok()?.claim::<String>("/iss").ok();
    match evidence.kind() {
        Kind::ConfidentialSpace => confidential_space::keys_url(&issuer()?),
        Kind::Maa => Some(maa::keys_url(&issuer()?)),
        _ => None,
    }
}

/// A token with no envelope, if that is what the text is.
pub(crate) fn as_evidence(text: &[u8]) -> Option<Evidence> {
    let kinds =
        [Kind::ConfidentialSpace, Kind::Maa].into_iter().filter(|_| text.starts_with(b"eyJ"));
    kinds.map(|kind| Evidence::new(kind, text.into())).find(|token| keys_url(token).is_some())
}

/// Accepts a token that its issuer signed, that is valid at `at`, and whose guest is not open to
/// debugging. Anyone can be an Azure Attestation issuer: only a policy makes one trusted.
pub fn verify_token(
    evidence: &Evidence,
    keys: &IssuerKeys,
    at: DateTime<Utc>,
) -> Result<TokenClaims, Reason> {
    let token = Token::read(evidence)?;
    let issuer: String = token.claim("/iss")?;
    let url = keys_url(evidence);
    require!(
        url.as_ref() == Some(&keys.url),
        CloudToken,
        "the keys at {} are not for {} tokens of the issuer {issuer:?}",
        keys.url,
        evidence.kind()
    );
    keys.check_signature(token.text)?;
    let (from, until) = (token.time("/nbf")?, token.time("/exp")?);
    require!(
        from.signed_duration_since(at) <= SKEW && at < until,
        CloudToken,
        "the token is valid from {from} until {until}, and it is now {at}"
    );
    match evidence.kind() {
        Kind::Maa => maa::claims(&token).map(TokenClaims::Maa),
        _ => confidential_space::claims(&token).map(TokenClaims::ConfidentialSpace),
    }
}

/// A token that has been read and not checked.
pub(super) struct Token<'a> {
    text: &'a str,
    claims: Value,
}

impl<'a> Token<'a> {
    pub(super) fn read(evidence: &'a Evidence) -> Result<Self, Reason> {
        let text = str::from_utf8(evidence.report().trim_ascii()).ok();
        let text = text.filter(|text| text.len() <= MAX_TOKEN_BYTES).ok_or_else(|| {
            Reason::new(
                Code::CloudToken,
                format!("a token is text of {MAX_TOKEN_BYTES} bytes at most"),
            )
        })?;
        let jwt =
            Jwt::read(text).map_err(|error| Reason::new(Code::CloudToken, error.to_string()))?;
        Ok(Self { text, claims: Value::Object(jwt.claims().clone()) })
    }

    /// The claim at a JSON pointer. One that is absent is read as null.
    pub(super) fn claim<T: DeserializeOwned>(&self, pointer: &str) -> Result<T, Reason> {
        T::deserialize(self.claims.pointer(pointer).unwrap_or(&Value::Null)).map_err(|error| {
            Reason::new(Code::CloudToken, format!("the token's {pointer} is unusable: {error}"))
        })
    }

    /// Refuses with `code` unless the claim is there and is `wanted`.
    pub(super) fn demand(
        &self,
        pointer: &str,
        wanted: impl Into<Value>,
        code: Code,
    ) -> Result<(), Reason> {
        let (found, wanted) = (self.claim::<Value>(pointer)?, wanted.into());
        if found == wanted {
            return Ok(());
        }
        Err(Reason::new(code, format!("the token's {pointer} must be {wanted}, and is {found}")))
    }

    pub(super) fn time(&self, pointer: &str) -> Result<DateTime<Utc>, Reason> {
        DateTime::from_timestamp(self.claim(pointer)?, 0).ok_or_else(|| {
            Reason::new(Code::CloudToken, format!("the token's {pointer} is no time"))
        })
    }
}

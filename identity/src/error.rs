//! Why something was not believed. Each cause has a stable code and carries its facts.

use chrono::{DateTime, Utc};

/// A failed check or unusable input.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum Error {
    #[error("{0}")]
    Json(String),
    #[error("{0}")]
    Key(String),
    #[error("{0}")]
    Did(String),
    #[error("{0}")]
    Document(String),
    #[error("{0}")]
    UnlistedKey(String),
    #[error("the DID is deactivated{}", successor.as_ref().map(|next| format!(", and names {next} as its successor")).unwrap_or_default())]
    Deactivated { successor: Option<crate::Did> },
    #[error("the proof is not valid: {0}")]
    Proof(String),
    #[error("the credential is malformed: {0}")]
    Credential(String),
    #[error("the delegation is not valid: {0}")]
    Delegation(String),
    #[error("the presentation is not valid: {0}")]
    Presentation(String),
    #[error("the status list is not valid: {0}")]
    StatusList(String),
    #[error("the DPoP proof is not valid: {0}")]
    Dpop(String),
    #[error("the credential expired at {at}, and it is now {now}")]
    CredentialExpired { at: DateTime<Utc>, now: DateTime<Utc> },
    #[error("the credential is valid from {from}, and it is now {now}")]
    CredentialNotYetValid { from: DateTime<Utc>, now: DateTime<Utc> },
    #[error("the request signature is not valid: {0}")]
    Signature(String),
    #[error("the request signature does not cover {0}")]
    SignatureIncomplete(String),
    #[error("the request signature is good from {from} to {until}, and it is now {now}")]
    SignatureStale { from: DateTime<Utc>, until: DateTime<Utc>, now: DateTime<Utc> },
    #[error("Content-Digest {0}")]
    ContentDigest(String),
    #[error("the sealed message is not valid: {0}")]
    Sealed(String),
    #[error("the token is not valid: {0}")]
    Token(String),
    #[error("the token expired at {at}, and it is now {now}")]
    TokenExpired { at: DateTime<Utc>, now: DateTime<Utc> },
}

impl Error {
    /// A stable name for the cause.
    pub fn code(&self) -> &'static str {
        match self {
            Self::Json(_) => "invalid_json",
            Self::Key(_) => "invalid_key",
            Self::Did(_) => "invalid_did",
            Self::Document(_) => "invalid_did_document",
            Self::UnlistedKey(_) => "invalid_verification_method",
            Self::Deactivated { successor: Some(_) } => "did_superseded",
            Self::Deactivated { successor: None } => "did_deactivated",
            Self::Proof(_) => "invalid_proof",
            Self::Credential(_) => "invalid_credential",
            Self::Delegation(_) => "invalid_delegation",
            Self::Presentation(_) => "invalid_presentation",
            Self::StatusList(_) => "invalid_status_list",
            Self::Dpop(_) => "invalid_dpop_proof",
            Self::CredentialExpired { .. } => "credential_expired",
            Self::CredentialNotYetValid { .. } => "credential_not_yet_valid",
            Self::Signature(_) => "invalid_signature",
            Self::SignatureIncomplete(_) => "signature_incomplete",
            Self::SignatureStale { .. } => "signature_stale",
            Self::ContentDigest(_) => "invalid_content_digest",
            Self::Sealed(_) => "invalid_seal",
            Self::Token(_) => "invalid_token",
            Self::TokenExpired { .. } => "token_expired",
        }
    }
}

/// Outside text as an error may quote it: short, and with no control characters.
pub(crate) fn quote(text: &str) -> String {
    const LONGEST: usize = 120;
    let mut quoted: String = text.chars().take(LONGEST).flat_map(char::escape_debug).collect();
    if text.chars().nth(LONGEST).is_some() {
        quoted.push('…');
    }
    format!("`{quoted}`")
}

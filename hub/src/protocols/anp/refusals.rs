//! Admission's refusals as ANP words them.

use axum::Json;
use axum::response::{IntoResponse, Response};
use http::{HeaderMap, HeaderValue, StatusCode, header};
use lazaret_identity::anp::{LegacyHeader, SCHEME};
use lazaret_identity::{Did, request_signature};
use serde_json::{Value, json};

use crate::agents::Site;
use crate::refusal::{Kind, Refusal};

const ACCEPT_SIGNATURE: &str =
    r#"sig1=("@method" "@target-uri" "@authority" "content-digest");created;expires;nonce;keyid"#;
const LONGEST_DESCRIPTION: usize = 400;

/// How a request tried to authenticate. It chooses the wording of a refusal, and nothing else.
pub(super) struct Attempt {
    realm: String,
    claimed: Option<Did>,
    bearer: bool,
}

impl Attempt {
    pub(super) fn of(site: &Site, headers: &HeaderMap) -> Self {
        let authorization =
            headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
        let legacy = || Some(LegacyHeader::parse(authorization?).ok()??.did().clone());
        let scheme = authorization.and_then(|value| value.split(' ').next());
        let url = url::Url::parse(&site.url).ok();
        Self {
            realm: url.as_ref().and_then(url::Url::host_str).unwrap_or_default().into(),
            claimed: request_signature::claimed_signers(headers).into_iter().next().or_else(legacy),
            bearer: scheme.is_some_and(|scheme| scheme.eq_ignore_ascii_case("bearer")),
        }
    }

    /// Adds ANP's challenge to the `response` that carries a refusal, if that is admission's.
    pub(super) fn refused(&self, refusal: &Refusal, mut response: Response) -> Response {
        let Some(error) = self.error(refusal) else { return response };
        if refusal.code == "did_superseded" {
            response = (StatusCode::CONFLICT, Json(self.superseded(refusal))).into_response();
        } else if let Ok(challenge) = self.challenge(error, &refusal.message).try_into() {
            response.headers_mut().insert(header::WWW_AUTHENTICATE, challenge);
        }
        if response.status() == StatusCode::UNAUTHORIZED {
            let wanted = HeaderValue::from_static(ACCEPT_SIGNATURE);
            response.headers_mut().insert("accept-signature", wanted);
        }
        response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
        response
    }

    /// A client signs again after most of these, and not after those about its DID.
    fn error(&self, refusal: &Refusal) -> Option<&'static str> {
        Some(match (refusal.kind, &*refusal.code) {
            (Kind::Forbidden, _) => "forbidden_did",
            (Kind::Unauthenticated, code) => match code {
                // That has a challenge of its own.
                "invalid_dpop_proof" => return None,
                "signature_replayed" => "invalid_nonce",
                "signature_stale" => "invalid_timestamp",
                "invalid_signature" | "signature_incomplete" | "holder_signature_required" => {
                    "invalid_signature"
                }
                "invalid_verification_method" => "invalid_verification_method",
                "invalid_content_digest" => "invalid_content_digest",
                // The hub fetches no stranger's document, so it has found none.
                "credential_required" if self.claimed.is_some() => "invalid_did",
                "credential_required" => "invalid_request",
                _ if code.starts_with("did_") || code.starts_with("invalid_did") => "invalid_did",
                _ if code.contains("attest") => "forbidden_did",
                _ if self.bearer => "invalid_access_token",
                _ if code.contains("credential") => "forbidden_did",
                _ => "invalid_request",
            },
            _ => return None,
        })
    }

    fn challenge(&self, error: &str, message: &str) -> String {
        let quotable = |c: char| match c {
            '"' | '\\' => '\'',
            ' '..='~' => c,
            _ => '?',
        };
        let about: String = message.chars().take(LONGEST_DESCRIPTION).map(quotable).collect();
        format!(r#"{SCHEME} realm="{}", error="{error}", error_description="{about}""#, self.realm)
    }

    /// The successor is only a hint, which a client must check against the old document.
    fn superseded(&self, refusal: &Refusal) -> Value {
        let named = refusal.message.split([' ', ',', ';']).filter_map(|word| word.parse().ok());
        let current: Option<Did> = { named }.find(|did| Some(did) != self.claimed.as_ref());
        let subject = self
            .claimed
            .as_ref()
            .and_then(|did| Some(did.as_str().strip_prefix("did:wba:")?.rsplit_once(":e1_")?.0));
        json!({
            "code": refusal.code,
            "message": refusal.message,
            "requestedDid": self.claimed,
            "currentDid": current,
            "stableSubjectId": subject,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_cannot_add_a_parameter_to_the_challenge() {
        let attempt = Attempt { realm: "hub".into(), claimed: None, bearer: false };
        assert_eq!(
            attempt.challenge("invalid_did", "é\\\", nonce=\"x\r\n"),
            r#"DIDWba realm="hub", error="invalid_did", error_description="?'', nonce='x??""#
        );
    }
}

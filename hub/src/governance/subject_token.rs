//! What the hub offers in a token exchange, when an agent acts for its caller.

use chrono::Utc;
use lazaret_identity::jws;
use lazaret_identity::vouch::Purpose;
use serde_json::json;

use super::Mandate;
use crate::refusal::{Kind, Refusal, Result};

const SUBJECT_TYP: &str = "lazaret-subject+jwt";
const SUBJECT_LIFETIME: i64 = 300;

impl Mandate {
    /// A token in which the hub names its caller to an authorization server.
    pub(crate) fn subject_token(&self, audience: &str) -> Result<String> {
        let (caller, keys, now) = (self.caller(), &self.governor.keys, Utc::now().timestamp());
        if caller.subject.is_empty() {
            return Err(Kind::Forbidden.refuse("no_subject", "the task's caller has no identity"));
        }
        let claims = json!({
            "iss": keys.did,
            "aud": audience,
            "sub": caller.subject,
            "authority": caller.authority,
            "partner": caller.partner,
            "agent": self.scope.agent,
            "jti": uuid::Uuid::new_v4().to_string(),
            "iat": now,
            "exp": now + SUBJECT_LIFETIME,
        });
        jws::sign(&keys.current(Purpose::Requests), SUBJECT_TYP, &claims).map_err(Refusal::internal)
    }
}

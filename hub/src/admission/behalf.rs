//! Another hub's statement that it asks on somebody's behalf. It grants nothing: it only narrows what
//! that hub's own credential allows.

use std::sync::Arc;

use chrono::Utc;
use http::HeaderMap;
use lazaret_identity::request_signature::LIFETIME;
use lazaret_provenance::Salt;
use lazaret_provenance::delegation::{LONGEST_PATH, OnBehalfOf, Said, Terms};

use super::identity::Identified;
use super::wire::{ON_BEHALF_OF, SALT};
use super::{Admission, single_header};
use crate::refusal::{Kind, Refusal, Result};

/// It is logged for good.
const LONGEST: usize = 24 << 10;

#[derive(Debug, Clone, serde::Serialize, serde::Deserialize)]
pub(crate) struct Behalf {
    pub(crate) token: String,
    pub(crate) claims: OnBehalfOf,
    /// Both hubs hash the task's payloads under this, so that their logs can be compared.
    pub(crate) salt: Salt,
}

pub(crate) fn invalid_statement(cause: impl std::fmt::Display) -> Refusal {
    Kind::Forbidden.refuse("invalid_statement", format!("the on-behalf-of statement: {cause}"))
}

/// Refuses a task that would come back to an agent above it, or be too far down.
pub(crate) fn check_path(terms: &Terms, hub: &str, agent: &str) -> Result<()> {
    let refuse =
        |code: &'static str, why| Err(Kind::InvalidParams.refuse(code, format!("{code}: {why}")));
    if terms.path.contains(&Terms::place(hub, agent)) {
        return refuse("delegation_cycle", format!("`{agent}` is already at work above this task"));
    }
    if terms.path.len() >= LONGEST_PATH {
        return refuse("delegation_too_deep", format!("a chain has at most {LONGEST_PATH} tasks"));
    }
    Ok(())
}

impl Admission {
    pub(super) fn behalf(
        &self,
        who: Option<&Identified>,
        agent: &str,
        headers: &HeaderMap,
    ) -> Result<Option<Arc<Behalf>>> {
        let Some(token) = single_header(headers, ON_BEHALF_OF)? else { return Ok(None) };
        if token.len() > LONGEST {
            return Err(invalid_statement(format!("it is longer than {LONGEST} bytes")));
        }
        let holder = who.and_then(|who| who.grant.basis.holder());
        let holder = holder.ok_or_else(|| invalid_statement("it needs a credential"))?;
        let Said { iss, aud, iat, claims, .. } =
            Said::<OnBehalfOf>::open(token).map_err(invalid_statement)?;
        let salt = single_header(headers, SALT)?.and_then(|salt| hex::FromHex::from_hex(salt).ok());
        let problem = match salt.filter(|salt| *salt != [0; 16]) {
            _ if iss != *holder => "it is not the credential's holder's",
            _ if aud != self.keys.did || claims.agent != agent => "it is for another hub or agent",
            _ if iat.abs_diff(Utc::now().timestamp()) > LIFETIME.num_seconds().unsigned_abs() => {
                "it is out of date; check both clocks"
            }
            _ if !claims.terms.scope.contains(agent) => "its scope leaves out this agent",
            None => "it needs a `lazaret-salt` of 16 random bytes, in hex",
            Some(salt) => {
                check_path(&claims.terms, self.keys.did.as_str(), agent)?;
                return Ok(Some(Behalf { token: token.into(), claims, salt: Salt(salt) }.into()));
            }
        };
        Err(invalid_statement(problem))
    }
}

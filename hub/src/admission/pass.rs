//! What is left of an admission after its request: enough to tell later whether results may still
//! go to that caller, under whatever terms and configuration hold by then.

use std::sync::Arc;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use super::Admission;
use super::attestation::policy_id;
use super::basis::Basis;
use super::roster::Standing;
use crate::config::Config;
use crate::refusal::{Kind, Result};
use crate::resolver::Freshness;

/// This is a stored format, inside each webhook.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Pass {
    pub(super) basis: Option<Basis>,
    /// The caller had been granted the agent, and did not merely find it public.
    pub(super) granted: bool,
    /// The policies that the caller had satisfied, and until when.
    pub(super) policies: Vec<String>,
    pub(super) attested_until: Option<DateTime<Utc>>,
    #[serde(default = "unrecorded")]
    pub(super) caller: Arc<lazaret_policy::Caller>,
}

fn unrecorded() -> Arc<lazaret_policy::Caller> {
    lazaret_policy::Caller::unrecorded().into()
}

/// How much a caller may be told.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Hearing {
    Everything,
    /// It has not lost the agent, and must attest or show a new credential for any content.
    StatesOnly,
    Nothing,
}

impl Pass {
    pub(crate) fn is_anonymous(&self) -> bool {
        self.basis.is_none()
    }

    /// What policies see of the caller, as it was when admitted.
    pub(crate) fn caller(&self) -> &Arc<lazaret_policy::Caller> {
        &self.caller
    }

    /// Refuses if the caller has lost the agent. `terms` is `None` for an anonymous caller.
    pub(super) fn hearing(
        &self,
        config: &Config,
        agent: &str,
        terms: Option<&Standing>,
    ) -> Result<Hearing> {
        let granted = self.granted
            && terms.is_some_and(|terms| terms.agents.iter().any(|name| name == agent));
        let Some(agent) = config.agents.get(agent).filter(|agent| agent.public || granted) else {
            return Err(super::not_granted(agent));
        };
        super::policies::check(config, agent, || {
            let facts =
                |(basis, terms): (&Basis, _)| basis.facts(terms, self.caller.attestation.clone());
            let now = self.basis.as_ref().zip(terms).map(facts).unwrap_or_default();
            lazaret_policy::Caller { via: self.caller.via.clone(), ..now }
        })?;
        let in_date = self.attested_until.is_some_and(|until| Utc::now() < until);
        let satisfied = |name: &String| {
            in_date
                && config
                    .policy(name)
                    .is_ok_and(|policy| self.policies.contains(&policy_id(policy)))
        };
        let mut demanded =
            agent.attestation.iter().chain(terms.and_then(|terms| terms.attestation.as_ref()));
        // The hub knows whether it has renewed a partner, and not whether anyone else has.
        let mut links = self.basis.iter().flat_map(|basis| &basis.links);
        let lapsed =
            terms.is_some_and(|terms| !terms.direct) && links.any(|link| link.until <= Utc::now());
        Ok(if demanded.all(satisfied) && !lapsed {
            Hearing::Everything
        } else {
            Hearing::StatesOnly
        })
    }
}

impl Admission {
    /// Whether the operator has revoked what a pass rests on. Nothing brings such a pass back.
    pub(crate) fn has_revoked(&self, pass: &Pass) -> bool {
        let refusal = pass.basis.as_ref().and_then(|basis| self.standing(basis).err());
        refusal.is_some_and(|refusal| refusal.code.ends_with("_revoked"))
    }

    /// What the holder of a pass may be told now about its tasks on an agent.
    pub(crate) async fn hearing(
        &self,
        config: &Config,
        agent: &str,
        pass: &Pass,
    ) -> Result<Hearing> {
        let Some(basis) = &pass.basis else { return Ok(Hearing::Nothing) };
        let terms = async {
            self.store.current().await?;
            self.standing(basis)?;
            self.check_status(basis, Freshness::Ahead).await?;
            self.standing(basis)
        };
        match terms.await {
            Ok(terms) => Ok(pass.hearing(config, agent, Some(&terms)).unwrap_or(Hearing::Nothing)),
            Err(for_now) if for_now.code == "credential_suspended" => Err(for_now),
            Err(refusal) if refusal.kind == Kind::Unauthenticated => Ok(Hearing::Nothing),
            Err(fault) => Err(fault),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pass_stored_without_its_caller_opens_and_is_not_taken_for_anonymous() {
        let stored = r#"{"basis":null,"granted":true,"policies":[],"attested_until":null}"#;
        let pass: Pass = serde_json::from_str(stored).unwrap();
        assert_eq!(**pass.caller(), lazaret_policy::Caller::unrecorded());
    }
}

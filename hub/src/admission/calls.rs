//! Admits one of the hub's own tasks to another agent. The call is for the task's caller and within
//! that one's grant, but holds neither its credential nor its attestation.

use std::collections::BTreeSet;
use std::sync::Arc;

use lazaret_provenance::delegation::{Origin, Terms};

use super::admitted::{Sender, allowances};
use super::{Admission, Admitted, Caller, Pass, check_path, not_granted, policies};
use crate::agents::{Agent, Site};
use crate::governance::Parent;
use crate::refusal::{Kind, Refusal, Result};
use crate::store::{Allowance, Labels};
use crate::text;

/// A task, as the caller of another agent.
#[derive(Debug)]
pub(super) struct Calling {
    pub(super) caller: Caller,
    pub(super) parent: Parent,
    pub(super) pass: Pass,
    pub(super) allowances: Vec<Allowance>,
    admission: Arc<Admission>,
}

impl Calling {
    /// Returns when the calling task ends, or its own caller loses this agent.
    pub(super) async fn withdrawn(&self, agent: &Arc<Agent>) -> Refusal {
        let lost = async {
            match self.pass.caller.kind.as_str() {
                "operator" => std::future::pending().await,
                _ => self.admission.clone().withdrawn(agent.clone(), self.pass.clone()).await,
            }
        };
        tokio::select! {
            biased;
            () = self.parent.mandate.has_ended() => {
                Kind::Forbidden.refuse("parent_ended", "the task that started this one has ended")
            }
            refusal = lost => refusal,
        }
    }
}

impl Admission {
    /// Whether a task's terms let it reach an agent at all.
    pub(crate) fn check_callee(&self, parent: &Parent, callee: &str) -> Result<()> {
        let (task, name) = (&parent.mandate, text::quote(callee));
        let config = task.rulebook.now();
        let mut listed =
            config.agents.get(&task.scope.agent).into_iter().flat_map(|it| it.callees());
        let terms = task.trail.terms.as_ref().filter(|_| listed.any(|rule| rule.agent == callee));
        let refuse = |code: &'static str, why: String| Err(Kind::Forbidden.refuse(code, why));
        let Some(terms) = terms else {
            return refuse(
                "call_not_allowed",
                format!("this agent's `calls` does not name {name}"),
            );
        };
        check_path(terms, self.keys.did.as_str(), callee)
            .map_err(|refusal| Refusal { kind: Kind::Forbidden, ..refusal })?;
        if !terms.scope.contains(callee) {
            return refuse(
                "call_not_granted",
                format!("whoever asked for this task may not use {name}"),
            );
        }
        if terms.depth == 0 {
            return refuse(
                "delegation_too_deep",
                "this task may start no other (limits.depth)".into(),
            );
        }
        Ok(())
    }

    /// Admits a task to an agent, or logs why not.
    pub(crate) async fn admit_call(
        self: &Arc<Self>,
        site: &Site,
        agent: &Arc<Agent>,
        parent: Parent,
    ) -> Result<Admitted> {
        match self.check_call(site, agent, parent.clone()).await {
            Err(refusal) => Err(parent.refuse(&agent.name, refusal).await),
            admitted => admitted,
        }
    }

    async fn check_call(
        self: &Arc<Self>,
        site: &Site,
        agent: &Arc<Agent>,
        parent: Parent,
    ) -> Result<Admitted> {
        let caller = Caller::agent(&parent.mandate.scope.agent);
        self.check_callee(&parent, &agent.name)?;
        let above = &parent.mandate.pass;
        let terms = above.basis.as_ref().map(|basis| self.standing(basis)).transpose()?;
        let granted = terms.as_ref().is_some_and(|terms| terms.agents.contains(&agent.name));
        if !(granted || agent.config.public || above.caller.kind == "operator") {
            return Err(not_granted(&agent.name));
        }
        if agent.config.attestation.is_some() {
            let message = "the agent demands attestation, which is never handed down";
            return Err(Kind::Forbidden.refuse("attestation_required", message));
        }
        let mut facts = lazaret_policy::Caller::clone(&above.caller);
        facts.attestation = None;
        facts.via.push(parent.mandate.scope.agent.clone());
        if facts.kind != "operator" {
            policies::check(&site.config, &agent.config, || &facts)?;
        }
        let allowances =
            above.basis.as_ref().zip(terms.as_ref()).map(allowances).unwrap_or_default();
        let pass =
            Pass { basis: above.basis.clone(), granted, caller: facts.into(), ..Pass::default() };
        let calling = Calling { caller, parent, pass, allowances, admission: self.clone() };
        let admitted = Admitted::new(agent.clone(), Sender::Task(calling.into()), None);
        self.rates.take(&site.config, &admitted, &self.store).await.map(|()| admitted)
    }
}

impl Admitted {
    /// The bounds of a new task. `None` if it has not been handed down, and cannot hand down in turn.
    pub(crate) fn bounds(&self, hub: &str, task: &str, labels: &Labels) -> Option<Terms> {
        let (agent, config) = (&self.agent().config, self.agent().rulebook.now());
        let may_use = |name: &String| match self.who() {
            _ if let Some(player) = self.replay() => player.scope.contains(name),
            _ if self.parent().is_some() || self.caller().is_operator() => true,
            Some(who) if who.terms.agents.contains(name) => true,
            _ => config.agents.get(name).is_some_and(|agent| agent.public),
        };
        let scope: BTreeSet<_> =
            agent.callees().map(|it| it.agent.clone()).filter(may_use).collect();
        let above = match (self.parent(), self.behalf()) {
            (Some(parent), _) => {
                let terms = Terms::clone(parent.mandate.trail.terms.as_ref()?);
                Terms { depth: terms.depth.saturating_sub(1), ..terms }
            }
            (None, Some(behalf)) => behalf.claims.terms.clone(),
            (None, None) if agent.callees().next().is_none() && agent.peer.is_none() => {
                return None;
            }
            (None, None) => {
                let lazaret_policy::Caller { kind, authority, subject, .. } = self.caller().facts();
                let origin =
                    Origin { hub: hub.into(), task: task.into(), kind, authority, subject };
                let (path, budget, deadline_ms, labels) = Default::default();
                Terms {
                    origin,
                    path,
                    scope: scope.clone(),
                    depth: u8::MAX,
                    budget,
                    deadline_ms,
                    labels,
                }
            }
        };
        let mut terms = above.below((hub, &agent.name), &scope, agent.limits.depth());
        terms.labels.extend(labels.iter().cloned());
        Some(terms)
    }
}

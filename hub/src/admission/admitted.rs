//! The proof that task operations demand. Only this folder can make one.

use std::sync::{Arc, OnceLock};

use chrono::Utc;
use futures_util::future::BoxFuture;

use super::attestation::Attested;
use super::basis::{Basis, Grant};
use super::behalf::Behalf;
use super::calls::Calling;
use super::identity::Identified;
use super::roster::Standing;
use super::{Admission, Caller, Changes, Hearing, Pass};
use crate::agents::Agent;
use crate::config::Config;
use crate::governance::{Parent, Player};
use crate::log::Delegation;
use crate::refusal::{Kind, Refusal};
use crate::resolver::Freshness;
use crate::store::{Allowance, Keeping, Scope, Span};
use crate::telemetry::trace::Context;

/// One caller's right to use one agent.
#[derive(Debug, Clone)]
pub(crate) struct Admitted {
    agent: Arc<Agent>,
    sender: Sender,
    attested: Option<Attested>,
    /// `None` for the operator, whose right nothing can take away.
    changes: Option<Changes>,
    /// Worked out when first needed, which for many requests is never.
    facts: OnceLock<Arc<lazaret_policy::Caller>>,
    /// The hub's public URL, for a caller from outside.
    url: Option<String>,
    behalf: Option<Arc<Behalf>>,
    replay: Option<Arc<Player>>,
    is_forwarded: bool,
    /// The span that its request says it comes from.
    trace: Option<Context>,
}

#[derive(Debug, Clone)]
pub(super) enum Sender {
    Identified(Arc<Identified>, Arc<Admission>),
    Task(Arc<Calling>),
    /// Anyone at all, or the operator.
    Other(Caller),
}

fn name(parts: [&str; 3]) -> String {
    serde_json::json!(parts).to_string()
}

/// A new period starts a new count, or a long one's end would outlive the change.
pub(crate) fn quota_counter(role: &str, partner: &str, quota: crate::config::Quota) -> String {
    name([role, partner, &quota.period.as_millis().to_string()])
}

/// What a new task counts against: every budget in the chain, and the partner's quota.
pub(super) fn allowances((basis, terms): (&Basis, &Standing)) -> Vec<Allowance> {
    let budgets = basis.links.iter().filter_map(|link| {
        let (most, span) = (link.budget?, Span::Credential(link.id.clone(), link.until));
        Some(Allowance { name: name(["budget", link.issuer.as_str(), &link.id]), most, span })
    });
    let quota = terms.quota.map(|quota| Allowance {
        name: quota_counter(terms.role, &terms.partner, quota),
        most: quota.tasks,
        span: Span::Every(quota.period),
    });
    budgets.chain(quota).collect()
}

impl Admitted {
    pub(super) fn new(agent: Arc<Agent>, sender: Sender, changes: Option<Changes>) -> Self {
        let (attested, facts, url, behalf, replay) = Default::default();
        let (is_forwarded, trace) = (false, None);
        Self { agent, sender, attested, changes, facts, url, behalf, replay, is_forwarded, trace }
    }

    pub(super) fn identified(
        agent: Arc<Agent>,
        who: Identified,
        attested: Option<Attested>,
        by: Arc<Admission>,
        changes: Changes,
    ) -> Self {
        Self { attested, ..Self::new(agent, Sender::Identified(who.into(), by), Some(changes)) }
    }

    pub(super) fn anonymous(agent: Arc<Agent>, changes: Changes) -> Self {
        Self::new(agent, Sender::Other(Caller::anonymous()), Some(changes))
    }

    /// The author's loop: the operators' socket stands in for a credential.
    pub(crate) fn operator(agent: Arc<Agent>, _: &crate::operator::Door) -> Self {
        Self::new(agent, Sender::Other(Caller::operator()), None)
    }

    pub(super) fn at(self, url: &str, behalf: Option<Arc<Behalf>>) -> Self {
        Self { url: Some(url.into()), behalf, ..self }
    }

    pub(crate) fn traced(self, trace: Option<Context>) -> Self {
        Self { trace, ..self }
    }

    /// The parent of its task's span.
    pub(crate) fn trace(&self) -> Option<Context> {
        self.parent().map_or(self.trace, |parent| parent.mandate.span_for(self.trace))
    }

    pub(super) fn forwarded(self) -> Self {
        Self { is_forwarded: true, ..self }
    }

    /// Whether its request came to this very hub, and not from an operator, a task or another replica.
    pub(crate) fn is_from_outside(&self) -> bool {
        self.url.is_some() && self.parent().is_none() && !self.is_forwarded
    }

    /// Returns once a revocation at another replica would have been heard of.
    pub(crate) async fn confirmed(&self) -> Result<(), Refusal> {
        match &self.sender {
            Sender::Identified(_, admission) => admission.store.current().await,
            _ => Ok(()),
        }
    }

    /// Its task's actions are answered from a recording.
    pub(crate) fn replaying(self, player: Arc<Player>) -> Self {
        Self { replay: Some(player), ..self }
    }

    pub(crate) fn replay(&self) -> Option<&Arc<Player>> {
        self.replay.as_ref()
    }

    pub(crate) fn behalf(&self) -> Option<&Behalf> {
        self.behalf.as_deref()
    }

    /// The task that is calling, if one is.
    pub(crate) fn parent(&self) -> Option<&Parent> {
        match &self.sender {
            Sender::Task(calling) => Some(&calling.parent),
            _ => None,
        }
    }

    /// Where its caller gets a task's receipt, if it gets any.
    pub(crate) fn receipt_url(&self, task: &str) -> Option<String> {
        let url = self.url.as_ref().filter(|_| self.agent.config.gives_receipts())?;
        Some(format!("{url}/agents/{}/receipts/{task}", self.agent.name))
    }

    /// What the log keeps of how the caller was known. The request's head goes with its task.
    pub(crate) fn keeping(&self) -> (Keeping, Option<Arc<str>>) {
        self.who().map(|who| (who.keeping(), who.signed_head.clone())).unwrap_or_default()
    }

    pub(crate) fn agent(&self) -> &Arc<Agent> {
        &self.agent
    }

    pub(super) fn who(&self) -> Option<&Identified> {
        match &self.sender {
            Sender::Identified(who, _) => Some(who),
            _ => None,
        }
    }

    pub(crate) fn caller(&self) -> &Caller {
        match &self.sender {
            Sender::Identified(who, _) => &who.caller,
            Sender::Task(calling) => &calling.caller,
            Sender::Other(caller) => caller,
        }
    }

    /// Who answers for the caller: a partner's or issuer's DID, or `provider:NAME`.
    pub(crate) fn partner(&self) -> Option<&str> {
        match &self.sender {
            Sender::Task(calling) => calling.pass.caller.partner.as_deref(),
            _ => Some(&self.who()?.terms.partner),
        }
    }

    pub(crate) fn credential(&self) -> Option<&str> {
        self.who()?.grant.basis.credential()
    }

    pub(crate) fn delegations(&self) -> Vec<Delegation<'_>> {
        let links = self.who().into_iter().flat_map(|who| &who.grant.basis.links).skip(1);
        links.map(|link| Delegation { issuer: link.issuer.as_str(), id: &link.id }).collect()
    }

    pub(crate) fn provider(&self) -> Option<&str> {
        Some(&self.who()?.grant.basis.vouch.as_ref()?.provider)
    }

    pub(crate) fn attested(&self) -> Option<&Attested> {
        self.attested.as_ref()
    }

    /// The tasks that this admission reaches.
    pub(crate) fn scope(&self) -> Scope {
        let owner = match self.parent() {
            Some(parent) => parent.mandate.as_owner(),
            None => self.caller().key(self.who().map(|who| &who.terms)),
        };
        Scope { owner, agent: self.agent.name.clone() }
    }

    pub(crate) fn allowances(&self) -> Vec<Allowance> {
        match &self.sender {
            Sender::Identified(who, _) => allowances((&who.grant.basis, &who.terms)),
            Sender::Task(calling) => calling.allowances.clone(),
            Sender::Other(_) => Vec::new(),
        }
    }

    /// Whether this admission rests on simulated hardware.
    pub(crate) fn simulated(&self) -> bool {
        self.attested.as_ref().is_some_and(|attested| attested.simulated)
            || self.parent().is_some_and(|parent| parent.mandate.trail.simulated)
    }

    /// What the caller is allowed, in words for the caller itself.
    pub(crate) fn terms(&self) -> Option<serde_json::Value> {
        let Identified { caller, terms: Standing { partner, agents, expires, .. }, .. } =
            self.who()?;
        let subject = caller.subject();
        Some(
            serde_json::json!({ "subject": subject, "partner": partner, "agents": agents, "expires": expires }),
        )
    }

    /// What policies see of the caller.
    pub(crate) fn facts(&self) -> &Arc<lazaret_policy::Caller> {
        self.facts.get_or_init(|| {
            let attestation = self.attested.as_ref().map(|proof| proof.facts.clone());
            match &self.sender {
                Sender::Identified(who, _) => who.grant.basis.facts(&who.terms, attestation).into(),
                Sender::Task(calling) => calling.pass.caller.clone(),
                Sender::Other(caller) => caller.facts().into(),
            }
        })
    }

    pub(crate) fn pass(&self) -> Pass {
        if let Sender::Task(calling) = &self.sender {
            return calling.pass.clone();
        }
        let (policies, attested_until) =
            self.attested.as_ref().map(|proof| (proof.policies.clone(), proof.expires)).unzip();
        Pass {
            basis: self.who().map(|who| who.grant.basis.clone()),
            granted: self.who().is_some_and(|who| who.terms.agents.contains(&self.agent.name)),
            policies: policies.unwrap_or_default(),
            attested_until,
            caller: self.facts().clone(),
        }
    }

    /// Returns when the caller loses the agent altogether. Running tasks end then.
    pub(crate) async fn withdrawn(&self) -> Refusal {
        self.changed(|_, _| false).await
    }

    /// Returns when the right is withdrawn or narrowed, or its credential or attestation runs out.
    /// Streams and waits end then.
    pub(crate) async fn lapsed(&self) -> Refusal {
        let credential = self.who().map(|who| (who.terms.expires, "credential"));
        let narrowed = self.changed(|hearing, terms| {
            hearing != Hearing::Everything
                || terms.zip(credential).is_some_and(|(now, (then, _))| now.expires < then)
        });
        let attestation = self.attested.as_ref().map(|proof| (proof.expires, "attestation"));
        let Some((at, what)) = credential.into_iter().chain(attestation).min() else {
            return narrowed.await;
        };
        let left = (at - Utc::now()).to_std().unwrap_or_default();
        tokio::time::timeout(left, narrowed).await.unwrap_or_else(|_| {
            lapse(format!("{what}_expired"), &format!("the {what} expired at {at}"))
        })
    }

    async fn changed(&self, narrowed: impl Fn(Hearing, Option<&Standing>) -> bool) -> Refusal {
        // Apart, so that a slow fetch cannot hold up the operator's revocation.
        tokio::select! {
            biased;
            refusal = self.agent_stopped() => refusal,
            refusal = self.parent_left() => refusal,
            refusal = self.terms_changed(narrowed) => refusal,
            refusal = self.revoked_by_issuer() => refusal,
        }
    }

    fn parent_left(&self) -> BoxFuture<'_, Refusal> {
        match &self.sender {
            Sender::Task(calling) => Box::pin(calling.withdrawn(&self.agent)),
            _ => Box::pin(std::future::pending()),
        }
    }

    /// A submitted agent takes its tasks with it, the operator's too.
    async fn agent_stopped(&self) -> Refusal {
        match &self.agent.config.submitted {
            Some(origin) => origin.ended.cancelled().await,
            None => std::future::pending().await,
        }
        crate::submissions::stopped()
    }

    /// Looks again after each change of a partner's terms or of the configuration.
    async fn terms_changed(
        &self,
        narrowed: impl Fn(Hearing, Option<&Standing>) -> bool,
    ) -> Refusal {
        if let Some(mut changes) = self.changes.clone() {
            while changes.changed().await.is_ok() {
                let config: Arc<Config> = changes.borrow_and_update().clone();
                let terms = match &self.sender {
                    Sender::Task(_) | Sender::Other(_) => None,
                    Sender::Identified(who, admission) => {
                        match admission.standing(&who.grant.basis) {
                            Ok(terms) => Some(terms),
                            Err(refusal) => return refusal,
                        }
                    }
                };
                match self.pass().hearing(&config, &self.agent.name, terms.as_ref()) {
                    Err(refusal) => return refusal,
                    Ok(hearing) if narrowed(hearing, terms.as_ref()) => {
                        return lapse("terms_changed".into(), "the terms of admission changed");
                    }
                    _ => {}
                }
            }
        }
        std::future::pending().await
    }

    /// Looks again whenever a status list is due. One that cannot be had ends the admission too.
    async fn revoked_by_issuer(&self) -> Refusal {
        while let Sender::Identified(who, admission) = &self.sender
            && who.grant.basis.has_status()
        {
            // Boxed, since every stream and task holds this future and few have a list.
            match Box::pin(admission.check_status(&who.grant.basis, Freshness::Ahead)).await {
                Ok(Some(again)) => tokio::time::sleep_until(again).await,
                Ok(None) => break,
                Err(refusal) => return refusal,
            }
        }
        std::future::pending().await
    }
}

impl Admission {
    /// Returns when the holder of a pass has lost the agent, which may be at once. This is all that
    /// a stored pass is good for: it admits no request.
    pub(crate) async fn withdrawn(self: Arc<Self>, agent: Arc<Agent>, pass: Pass) -> Refusal {
        let mut changes = self.changes();
        changes.mark_changed();
        let Some(basis) = pass.basis else {
            let anonymous = Admitted::anonymous(agent, changes);
            return Admitted { facts: pass.caller.into(), ..anonymous }.withdrawn().await;
        };
        let mut terms = match self.standing(&basis) {
            Ok(terms) => terms,
            Err(refusal) => return refusal,
        };
        terms.agents.retain(|_| pass.granted);
        let who = Identified::of(Grant::new(basis, None, terms.expires), terms);
        let admitted = Admitted::identified(agent, who, None, self, changes);
        Admitted { facts: pass.caller.into(), ..admitted }.withdrawn().await
    }
}

fn lapse(code: String, cause: &str) -> Refusal {
    Kind::Unauthenticated.refuse(code, format!("{cause}; the task goes on, so subscribe again"))
}

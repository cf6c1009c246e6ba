//! Whose task it is, as far as running it needs to know. This admits no request.

use std::sync::Arc;

use crate::admission::{Admitted, Pass};
use crate::agents::{Agent, Observer, Owner, Tenancy};
use crate::config::SandboxPer;
use crate::store::Scope;

#[derive(Debug)]
pub(super) struct Tenant {
    pub(super) agent: Arc<Agent>,
    pub(super) scope: Scope,
    pub(super) pass: Pass,
    pub(super) partner: Option<String>,
    pub(super) is_anonymous: bool,
    /// False for an author's task, which ends when its author stops watching.
    pub(super) is_durable: bool,
}

impl Tenant {
    pub(super) fn of(admitted: &Admitted, observer: &Observer) -> Arc<Self> {
        Arc::new(Self {
            agent: admitted.agent().clone(),
            scope: admitted.scope(),
            pass: admitted.pass(),
            partner: admitted.partner().map(String::from),
            is_anonymous: admitted.caller().is_anonymous(),
            is_durable: matches!(observer, Observer::Console),
        })
    }

    /// Whose sandbox a task in this context gets, and whom it shares that with.
    pub(super) fn owner(&self, context: String) -> (Owner, Tenancy) {
        let per = self.agent.config.sandbox_per.unwrap_or(SandboxPer::Context);
        let tenancy = match per {
            // Anonymous callers cannot be told apart, so they share nothing.
            _ if self.is_anonymous => Tenancy::Anonymous,
            SandboxPer::Context | SandboxPer::Caller if self.is_durable => Tenancy::Shared,
            _ => Tenancy::Alone,
        };
        let owner = Owner {
            key: self.scope.owner.clone(),
            partner: self.partner.clone(),
            context: (tenancy != Tenancy::Shared || per != SandboxPer::Caller).then_some(context),
            pass: self.pass.clone(),
        };
        (owner, tenancy)
    }
}

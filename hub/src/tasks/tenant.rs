//! Whose task it is, as far as running it needs to know. This admits no request.

use std::sync::Arc;

use crate::agents::{Agent, Backend, Owner, Tenancy};
use crate::config::SandboxPer;
use crate::governance::Mandate;
use crate::peer::{Link, PeerHub};

#[derive(Debug)]
pub(super) struct Tenant {
    pub(super) agent: Arc<Agent>,
    pub(super) mandate: Arc<Mandate>,
    /// False for an author's task, which ends when its author stops watching.
    pub(super) is_durable: bool,
}

impl Tenant {
    pub(super) fn partner(&self) -> Option<&str> {
        self.mandate.pass.caller().partner.as_deref()
    }

    pub(super) fn is_anonymous(&self) -> bool {
        self.mandate.is_anonymous()
    }

    /// The way to its agent, if that is on another hub.
    pub(super) fn peer(&self) -> Option<(&Link, &Arc<PeerHub>)> {
        match &self.agent.backend {
            Backend::Remote(remote) => Some((&remote.link, remote.link.hub()?)),
            _ => None,
        }
    }

    /// Whether a later hub may take it up. One that another task started ends with that one's hub.
    pub(super) fn may_outlive_the_hub(&self) -> bool {
        self.is_durable && self.mandate.parent.is_none()
    }

    /// Whether nothing that lasts comes of the task before its first change is stored. One that has
    /// entered a shared sandbox may be named in the log, so only a command's is.
    pub(super) fn starts_with_a_commit(&self) -> bool {
        matches!(self.agent.backend, Backend::Command(_))
    }

    /// Whose sandbox a task in this context gets, and whom it shares that with.
    pub(super) fn owner(&self, context: String) -> (Owner, Tenancy) {
        let per = self.agent.config.sandbox_per.unwrap_or(SandboxPer::Context);
        let tenancy = match per {
            // Anonymous callers cannot be told apart, so they share nothing.
            _ if self.is_anonymous() => Tenancy::Anonymous,
            SandboxPer::Context | SandboxPer::Caller if self.is_durable => Tenancy::Shared,
            _ => Tenancy::Alone,
        };
        let owner = Owner {
            key: self.mandate.scope.owner.clone(),
            partner: self.partner().map(String::from),
            context: (tenancy != Tenancy::Shared || per != SandboxPer::Caller).then_some(context),
            pass: self.mandate.pass.clone(),
        };
        (owner, tenancy)
    }
}

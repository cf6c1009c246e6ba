//! The configuration brought to life: each agent with whatever runs its tasks.

mod calls;
pub(crate) mod card;
mod deferring;
mod egress;
mod examiner;
pub(crate) mod interpreter;
mod keys;
mod loader;
mod observer;
mod remote;
mod residents;
mod sandboxes;
mod schemes;
mod site;
mod spec;
mod supply;
pub(crate) mod tools;
mod undoing;
mod usage;

use std::sync::Arc;
use std::time::Duration;

pub(crate) use calls::{FromSandbox, Switchboard};
pub(crate) use deferring::prepare_deferred;
pub(crate) use egress::Gateway;
pub(crate) use examiner::GuestRecord;
pub(crate) use loader::{Loader, take_gpus};
pub(crate) use observer::{Denial, Notice, Observer};
use remote::Remote;
pub(crate) use residents::{
    Checkpoint, Condition, Done, Enrolled, Lease, Listed, Owner, Receipt, Residents, Running,
    Tenancy,
};
pub(crate) use sandboxes::{Sandboxes, bound_to, bound_to_resident};
pub(crate) use site::Site;
pub(crate) use spec::for_building;
pub(crate) use supply::Supply;
pub(crate) use undoing::Undone;
pub(crate) use usage::Used;

use crate::config::AgentConfig;
use crate::governance::{Rulebook, Turns};
use crate::peer::Profile;
use crate::refusal::Result;

/// A remote agent that takes longer to give its card is listed by its description alone.
const CARD_WAIT: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(crate) struct Agent {
    pub(crate) name: String,
    pub(crate) config: AgentConfig,
    pub(crate) backend: Backend,
    pub(crate) turns: Arc<Turns>,
    pub(crate) rulebook: Rulebook,
}

#[derive(Debug)]
pub(crate) enum Backend {
    Command(Arc<Sandboxes>),
    Server(Arc<Sandboxes>, Arc<Profile>),
    Interpreter(Arc<Sandboxes>),
    Remote(Box<Remote>),
}

impl Agent {
    /// What an A2A agent says about itself. A command says nothing.
    pub(crate) async fn profile(&self) -> Result<Option<Arc<Profile>>> {
        match &self.backend {
            Backend::Command(_) | Backend::Interpreter(_) => Ok(None),
            Backend::Server(_, profile) => Ok(Some(profile.clone())),
            Backend::Remote(remote) => Box::pin(remote.profile(&self.config)).await.map(Some),
        }
    }

    /// `None` for a remote agent.
    pub(crate) fn sandboxes(&self) -> Option<&Arc<Sandboxes>> {
        match &self.backend {
            Backend::Command(sandboxes)
            | Backend::Server(sandboxes, _)
            | Backend::Interpreter(sandboxes) => Some(sandboxes),
            Backend::Remote(_) => None,
        }
    }

    /// Whether the agent's own attestation rests on simulated hardware. It attests now if it must.
    pub(crate) async fn is_simulated(&self) -> Result<bool> {
        let Backend::Remote(remote) = &self.backend else {
            return Ok(self.sandboxes().is_some_and(|it| it.simulated || it.tools.simulated));
        };
        let Some(sealing) = remote.link.sealing() else { return Ok(false) };
        Ok(Box::pin(sealing.agent.key()).await?.0.simulated)
    }

    /// For a listing, which one slow agent must not hold up.
    pub(crate) async fn profile_if_quick(self: &Arc<Self>) -> Option<Arc<Profile>> {
        // Apart, so that a slow card still arrives for the next listing.
        let agent = self.clone();
        let fetching = tokio::spawn(async move { agent.profile().await.ok().flatten() });
        tokio::time::timeout(CARD_WAIT, fetching).await.ok()?.ok()?
    }
}

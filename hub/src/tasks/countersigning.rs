//! What two hubs sign for each other when a task between them ends: the one that ran it gives its
//! receipt, and the one that asked checks and logs that, and acknowledges it.

use std::sync::Arc;
use std::time::Duration;

use a2a::{Role, TaskState};
use lazaret_provenance::delegation::Acknowledgment;
use lazaret_provenance::receipt::{Hop, Receipt};
use lazaret_provenance::{Digest, Hash, Salt};
use tokio::time::{sleep, timeout};

use super::Tasks;
use super::content::digest;
use super::ending::Ending;
use super::progress::Progress;
use super::tenant::Tenant;
use crate::log::Peered;
use crate::peer::{PeerHub, REFUSED};
use crate::refusal::{Kind, Result};
use crate::store::{Blob, Keeping};
use crate::text;

/// For each of the two exchanges, with its retries.
const DEADLINE: Duration = Duration::from_secs(10);
const PAUSES: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(2)];

/// An acknowledgment that waits for the entry that it is to name.
#[derive(Debug)]
pub(super) struct Owed {
    tenant: Arc<Tenant>,
    claims: Acknowledgment,
}

/// What this hub has seen of a completed task, under the other hub's salt.
#[derive(Debug, Default)]
struct Seen {
    /// The parts of each message that was not refused.
    sent: Vec<Digest>,
    /// `None` if a hook or a label may have altered what an earlier turn gave.
    result: Option<Hash>,
}

impl Seen {
    fn of(progress: &Progress, ending: &Ending, salt: &Salt) -> Self {
        let (turns, sent) = progress.feed.read(|task| {
            let messages = task.history.iter().flatten().filter(|it| it.role == Role::User);
            let parts = messages.clone().flat_map(|message| message.parts.chunks(1));
            (messages.count(), parts.map(|part| digest(salt, part)).collect())
        });
        let result = (turns == 1 || !progress.is_muted()).then(|| {
            let artifacts = progress.said_so_far().into_iter().map(|it| digest(salt, &it.parts));
            let message = ending.message.as_ref().map(|message| digest(salt, &message.parts));
            Digest::of_result(&artifacts.collect::<Vec<_>>(), message)
        });
        Self { sent, result }
    }
}

/// Whether all of `some` come in `all`, in their order.
fn is_among(some: &[Digest], all: &[Digest]) -> bool {
    let mut all = all.iter();
    some.iter().all(|one| all.any(|other| one == other))
}

/// Rides out a short outage.
async fn patiently<T, F: Future<Output = Result<T>>>(attempt: impl Fn() -> F) -> Result<T> {
    let attempts = async {
        for pause in PAUSES {
            match attempt().await {
                Err(refusal) if refusal.kind == Kind::Busy => sleep(pause).await,
                outcome => return outcome,
            }
        }
        attempt().await
    };
    let late = |_| Kind::Busy.refuse("agent_unreachable", "it did not answer in time");
    timeout(DEADLINE, attempts).await.map_err(late)?
}

impl Tasks {
    /// Gets the receipt of a task that went to a remote agent. One that contradicts what the agent has
    /// sent fails the task.
    pub(super) async fn take_receipt(
        &self,
        tenant: &Arc<Tenant>,
        progress: &mut Progress,
        ending: Ending,
    ) -> Ending {
        let none =
            |why: &str| Peered { receipt: "none", why: Some(why.into()), ..Peered::default() };
        let Some((link, hub)) = tenant.peer() else {
            progress.peer = Some(none("not_a_peer"));
            return ending;
        };
        let theirs = progress.counterpart.task.clone().or(progress.replied_as.take());
        let fetched = match &theirs {
            Some(task) => {
                self.stopping.run_until_cancelled(patiently(|| hub.receipt(link, task))).await
            }
            None => None,
        };
        if theirs.is_none() && [REFUSED, "agent_failed"].contains(&&*ending.code) {
            tenant.mandate.recall(std::mem::take(&mut progress.loan), |_| Some(0));
        }
        let salt = progress.trail.peer_salt.filter(|_| ending.state == TaskState::Completed);
        let seen = salt.map(|salt| Seen::of(progress, &ending, &salt)).unwrap_or_default();
        let result = seen.result;
        let verdict = match fetched {
            None => none(if theirs.is_some() { "hub_stopping" } else { "no_task" }),
            Some(Err(refusal)) => none(&refusal.code),
            Some(Ok(receipt)) => {
                self.judge(tenant, hub, progress, (&receipt, theirs.as_deref(), seen)).await
            }
        };
        let is_false = verdict.receipt == "invalid" && ending.state == TaskState::Completed;
        let (hub, agent) = (Some(hub.did.to_string()), Some(hub.agent.clone()));
        progress.peer =
            Some(Peered { hub, agent, task: theirs.as_deref().map(text::cut), result, ..verdict });
        match is_false {
            true => Ending::failed(
                "receipt_invalid",
                "the other hub's receipt contradicts what it has sent",
            ),
            false => ending,
        }
    }

    async fn judge(
        &self,
        tenant: &Arc<Tenant>,
        hub: &PeerHub,
        progress: &mut Progress,
        (receipt, task, Seen { sent, result }): (&Receipt, Option<&str>, Seen),
    ) -> Peered {
        let verdict = |receipt, why: Option<&str>| Peered {
            receipt,
            why: why.map(String::from),
            ..Peered::default()
        };
        // Even a false one is kept, as the other hub's own word against it.
        let kept = Blob::of(receipt.to_kept());
        let digest = kept.digest;
        match self.store.keep(Keeping::default().with("receipt", [kept])).await {
            Ok(kept) => progress.kept = kept,
            Err(refusal) => return verdict("none", Some(&refusal.code)),
        }
        let is_ours = |hop: &Hop| {
            let asked = hop.asked.as_ref().filter(|said| said.iss == self.governor.keys().did);
            hop.name.hub == hub.did.as_str()
                && Some(hop.name.task.as_str()) == task
                && asked.is_some_and(|said| said.claims.task == progress.trail.task)
        };
        // The hubs further down are for the other hub to choose, and for a receipt's reader to trust.
        let receipt = receipt.clone();
        let verified = tokio::task::spawn_blocking(move || receipt.verify(&|_| true)).await;
        let why = match verified {
            Err(_) => "internal",
            Ok(Err(failure)) => failure.code,
            Ok(Ok(hop)) if !is_ours(&hop) => "receipt_swapped",
            Ok(Ok(hop)) if !is_among(&sent, &hop.inputs) => "request_changed",
            Ok(Ok(hop)) if result.is_some() && result != hop.outcome.get("result") => {
                "artifact_changed"
            }
            Ok(Ok(hop)) => {
                let spent = |measure: &str| hop.outcome.get(&format!("spent/{measure}"));
                tenant.mandate.recall(std::mem::take(&mut progress.loan), spent);
                let (task, outcome) = (hop.name.task, hop.outcome.hash);
                let claims = Acknowledgment { task, outcome, receipt: digest, entry: outcome };
                progress.owed = Some(Owed { tenant: tenant.clone(), claims });
                return verdict("verified", None);
            }
        };
        tracing::error!(agent = tenant.agent.name, why, "another hub has given a false receipt");
        verdict("invalid", Some(why))
    }
}

impl Owed {
    /// `entry` is the outcome in which this hub has logged the receipt.
    pub(super) async fn send(self, entry: Hash) {
        let Some((link, hub)) = self.tenant.peer() else { return };
        let claims = Acknowledgment { entry, ..self.claims };
        if let Err(refusal) = patiently(|| hub.acknowledge(link, claims.clone())).await {
            tracing::warn!(
                agent = self.tenant.agent.name,
                "a receipt was not acknowledged: {refusal}"
            );
        }
    }
}

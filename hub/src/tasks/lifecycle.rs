//! A task's life from acceptance to its end. Each runs in a Tokio task of its own, so a caller
//! that hangs up changes nothing.

use std::sync::Arc;
use std::time::Duration;

use a2a::{Task, TaskState};
use tokio::sync::{OwnedSemaphorePermit, mpsc, oneshot};
use tokio_util::sync::CancellationToken;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::ending::Ending;
use super::feed::{Feed, Subscription};
use super::oversight::Begin;
use super::progress::{Progress, status};
use super::sending::Delivery;
use super::tenant::Tenant;
use super::{FollowUp, Live, PROVENANCE_EXTENSION, Tasks, Turn, id, stopping};
use crate::admission::Admitted;
use crate::agents::Observer;
use crate::config::Moment;
use crate::governance::{Berth, Mandate, Parent, Subject, Tape, task_span};
use crate::log::{By, Trail, new_salt};
use crate::refusal::{Kind, Refusal, Result};
use crate::store::{Arrival, Change};

const RETRY: Duration = Duration::from_secs(1);

/// A task that has been checked and not yet stored.
struct Accepted {
    admitted: Admitted,
    tenant: Arc<Tenant>,
    turn: Turn,
    progress: Progress,
    observer: Observer,
    /// Its place among its parent's children, and what keeps that one's outcome back.
    berth: Option<Berth>,
    _awaited: Option<TaskTrackerToken>,
    _room: OwnedSemaphorePermit,
}

impl Tasks {
    /// Stores a new task and starts it. Returns it as stored, with everything that follows.
    pub(super) async fn start(
        self: &Arc<Self>,
        admitted: &Admitted,
        mut delivery: Delivery<'_>,
    ) -> Result<(Task, Subscription)> {
        // A task that is given time to end may need others for that.
        if self.draining.is_cancelled() && admitted.parent().is_none() {
            return Err(stopping());
        }
        let _room = self.room.clone().try_acquire_owned().map_err(|_| {
            let message = "the hub holds as many tasks as `limits.tasks` allows; try again";
            Kind::Busy.refuse("too_many_tasks", message)
        })?;
        self.governor.foresee_room(admitted.facts(), (self.room.available_permits(), self.most))?;
        let (agent, scope, parent) = (admitted.agent(), admitted.scope(), admitted.parent());
        let (behalf, config, message) =
            (admitted.behalf(), agent.rulebook.now(), &mut delivery.turn.message);
        let stated = behalf.into_iter().flat_map(|behalf| &behalf.claims.terms.labels);
        let stated: Vec<_> = stated.collect();
        let mut labels =
            self.governor.labels_of_message(&config, &scope, message, stated.into_iter()).await?;
        labels.extend(parent.into_iter().flat_map(|parent| parent.mandate.labels()));
        labels.extend(admitted.replay().into_iter().flat_map(|player| player.labels.clone()));
        let id = id::new(&agent.name);
        let context_id = message.context_id.get_or_insert_with(id::new_context).clone();
        message.task_id = Some(id.clone());
        delivery.arrival.home = self.home(admitted, &context_id);

        let simulated = agent.is_simulated().await? || admitted.simulated();
        let salt = behalf.map_or_else(new_salt, |behalf| Ok(behalf.salt))?;
        let terms = admitted.bounds(self.governor.keys().did.as_str(), &id, &labels).map(Arc::new);
        let cause = delivery.cause.or(behalf.map(|behalf| behalf.claims.parent));
        let event = self.admission(admitted, &mut delivery, (&salt, terms.as_deref())).await?;
        let entry = event.entry_for(Some(&id), cause, simulated)?;
        let Delivery { turn, arrival, observer, berth, .. } = delivery;
        let peer_salt = agent.config.peer.as_ref().map(|_| new_salt()).transpose()?;
        let (task, admission) = (id.clone(), entry.hash());
        let trail = Trail { task, admission, salt, peer_salt, simulated, terms };
        let status = status(TaskState::Submitted, None);
        let mut provenance = serde_json::json!({
            "entry": trail.admission,
            "salt": salt,
            "simulated": simulated,
            "accepted": status.timestamp,
        });
        if let (Some(members), Some(url)) = (provenance.as_object_mut(), admitted.receipt_url(&id))
        {
            members.insert("receipt".into(), url.into());
        }
        let task = Task {
            id,
            context_id: context_id.clone(),
            status,
            artifacts: None,
            history: Some(vec![turn.message.clone()]),
            metadata: Some([(PROVENANCE_EXTENSION.into(), provenance)].into()),
        };
        let mut change = Change::new(&task, &task.status, vec![entry])?;
        change.set_message(0, &turn.message)?;
        let feed = Feed::new(task, agent.config.converses());
        let subscribed = feed.subscribe(Task::clone);

        let (rulebook, pass) = (agent.rulebook.clone(), admitted.pass());
        let tape = match admitted.replay() {
            Some(player) => Some(Tape::Playing(player.clone())),
            None => agent.config.record.then(|| Tape::Recording(Arc::default())),
        };
        let (_awaited, parent) = (parent.map(Parent::await_child).transpose()?, parent.cloned());
        let subject = Subject {
            span: task_span(&agent.name, &trail.task, admitted.trace()),
            rulebook,
            scope,
            context: context_id,
            pass,
            trail: trail.clone(),
            parent,
            tape,
        };
        let mandate =
            self.governor.mandate(subject, labels, (self.room.available_permits(), self.most))?;
        let progress = Progress::new(trail, feed, self.store.clone()).under(&mandate);
        let is_durable = matches!(observer, Observer::Console);
        let tenant = Arc::new(Tenant { agent: agent.clone(), mandate, is_durable });
        let (acknowledge, stored) = oneshot::channel();
        let accepted = Accepted {
            admitted: admitted.clone(),
            tenant,
            turn,
            progress,
            observer,
            berth,
            _awaited,
            _room,
        };
        self.running.spawn(self.clone().live_out(accepted, change, arrival, acknowledge));
        stored.await.map_err(|_| stopping())??;
        Ok(subscribed)
    }

    /// Makes a task live, and returns where its cancel and its later messages arrive.
    pub(super) fn register(
        &self,
        mandate: &Arc<Mandate>,
        feed: &Feed,
    ) -> (CancellationToken, mpsc::Receiver<FollowUp>) {
        let ((follow_ups, inbox), cancel) = (mpsc::channel(1), CancellationToken::new());
        let live = Live {
            mandate: mandate.clone(),
            feed: feed.clone(),
            cancel: cancel.clone(),
            follow_ups,
        };
        self.live().insert(mandate.trail.task.clone(), live);
        (cancel, inbox)
    }

    async fn live_out(
        self: Arc<Self>,
        accepted: Accepted,
        creation: Change,
        arrival: Arrival,
        acknowledge: oneshot::Sender<Result<()>>,
    ) {
        let Accepted { admitted, tenant, mut turn, mut progress, observer, berth, _awaited, _room } =
            accepted;
        let _memory = turn.memory.take();
        let trail = progress.trail.clone();
        // Registered first, so that a stored task which has not ended is always live.
        let (cancel, inbox) = self.register(&tenant.mandate, &progress.feed);
        let partner = admitted.partner().or(admitted.replay().map(|_| super::REPLAYS));
        let (partner, mut allowances) = (partner.map(String::from), admitted.allowances());
        if self.store.is_shared() {
            allowances.extend(tenant.mandate.at_once());
        }
        let stored = CancellationToken::new();
        let create = async {
            let created =
                self.store.create_task(partner, allowances, &trail, creation, arrival).await;
            created.as_ref().map_or(&cancel, |()| &stored).cancel();
            berth.filter(|_| created.is_ok()).into_iter().for_each(Berth::use_up);
            let _ = acknowledge.send(created);
        };
        let work = async {
            // A command's first step is itself a change of the task, which fails if there is no
            // such task. So unless something comes before that, the two can share one commit.
            let mandate = &tenant.mandate;
            if !tenant.starts_with_a_commit()
                || mandate.is_hooked(Moment::TaskStart)
                || !mandate.labels().is_empty()
            {
                cancel.run_until_cancelled(stored.cancelled()).await;
            }
            let stop = self.stop(admitted.withdrawn(), &cancel, &observer);
            let begin = Begin::New(turn.into(), observer.clone());
            self.oversee(&tenant, begin, &mut progress, inbox, stop).await
        };
        let ((), ending) = tokio::join!(biased; create, work);
        self.conclude(progress, ending.filter(|_| stored.is_cancelled())).await;
    }

    /// Stores how a task ended, if it did, and lets it go.
    pub(super) async fn conclude(&self, mut progress: Progress, ending: Option<Ending>) {
        let Some(mandate) = progress.mandate.clone() else { return };
        // What is over its budget has been used all the same.
        let _ = mandate.charge_cpu(progress.used.and_then(|used| used.cpu_us).unwrap_or(0));
        let had_children = mandate.end_children().await;
        progress.spent = mandate.spent_of_grant();
        mandate.close(ending.is_some());
        if let Some(ending) = ending.map(|ending| progress.censor(ending)) {
            let finish = async {
                // An ending that cannot be stored is not announced. The next start fails the task.
                loop {
                    match progress.finish(&ending).await {
                        Err(_) if !self.stopping.is_cancelled() => tokio::time::sleep(RETRY).await,
                        finished => break finished.ok().flatten(),
                    }
                }
            };
            let ((), outcome) = tokio::join!(biased; mandate.flush(), finish);
            mandate.report_end(&ending.state, &ending.code);
            if let Some((owed, entry)) = progress.owed.take().zip(outcome) {
                self.running
                    .spawn(self.stopping.clone().run_until_cancelled_owned(owed.send(entry)));
            }
            if had_children && !mandate.is_replay() {
                // Nobody can reach their sandboxes any more. Those that stay go when they are idle.
                let task = &progress.trail.task;
                let _ = self.residents.discard(By::Parent, |owner| owner.key.contains(task)).await;
            }
            tokio::spawn(progress.feed.retire());
            mandate.tidy().await;
        }
        self.live().remove(&progress.trail.task);
    }

    /// Returns when the hub, and not the agent, ends a task.
    pub(super) async fn stop(
        &self,
        withdrawn: impl Future<Output = Refusal>,
        cancel: &CancellationToken,
        observer: &Observer,
    ) -> Ending {
        tokio::select! {
            biased;
            refusal = withdrawn => Ending::canceled(refusal.code, refusal.message),
            () = cancel.cancelled() => Ending::canceled("canceled", "the caller canceled the task"),
            () = observer.left() => Ending::canceled("canceled", "its author stopped watching"),
            () = self.stopping.cancelled() => Ending::interrupted(),
        }
    }

    /// Takes no new task, lets go of those that wait for their callers, gives running ones until
    /// `patience` returns, and fails the rest.
    pub(crate) async fn drain(&self, patience: impl Future<Output = ()>) {
        self.draining.cancel();
        self.running.close();
        tokio::select! {
            () = self.running.wait() => {}
            () = patience => self.stopping.cancel(),
        }
        self.running.wait().await;
    }
}

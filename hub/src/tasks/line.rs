//! One task's line to its A2A agent: where it runs, and what the agent is asked.

use std::sync::Arc;
use std::time::Duration;

use a2a::{Message, SendMessageConfiguration, SendMessageRequest, StreamResponse, TaskStatus};
use chrono::{DateTime, Utc};
use futures_util::stream::{self, StreamExt};
use http::HeaderMap;
use lazaret_provenance::Hash;
use lazaret_provenance::delegation::{OnBehalfOf, Terms};
use lazaret_runtime::{Limit, Outcome};
use tokio::time::{sleep, timeout};

use super::Turn;
use super::content::digest;
use super::ending::Ending;
use super::progress::Progress;
use super::revival::{Place, Waiting};
use super::tenant::Tenant;
use crate::agents::{Backend, Lease, Observer, Running, Used, bound_to_resident};
use crate::log::{Digest, Event};
use crate::peer::{Answers, Ask, Link, Peer};
use crate::refusal::{Kind, Refusal, Result};

const FIRST_POLL: Duration = Duration::from_millis(25);
const SLOWEST_POLL: Duration = Duration::from_secs(2);
const CANCEL_DEADLINE: Duration = Duration::from_secs(5);
/// A snapshot repeats the caller's own messages beside the agent's output.
const ECHOED_INPUT: u64 = 128 << 20;

#[derive(Debug)]
pub(super) struct Line {
    tenant: Arc<Tenant>,
    lease: Option<Lease>,
    /// `None` until a task that has outlived a hub gets its next message.
    reach: Option<Reach>,
    simulated: bool,
    /// What another hub is held to, and the entry that says so once that is stored.
    handed: Option<(Terms, Option<Hash>)>,
}

/// The way to the agent, for as long as one machine runs it.
#[derive(Debug)]
struct Reach {
    peer: Peer,
    streams: bool,
    machine: Option<Arc<Running>>,
    /// Where a sealed task goes, and the appraisal of the key that it is sealed to.
    sealed: Option<(url::Url, Hash)>,
}

impl Line {
    /// Finds a new task its sandbox or its remote agent.
    pub(super) async fn open(
        tenant: &Arc<Tenant>,
        progress: &Progress,
        observer: Observer,
    ) -> Result<Self> {
        let lease = match tenant.agent.sandboxes() {
            Some(source) => {
                let owner = tenant.owner(progress.feed.read(|task| task.context_id.clone()));
                Some(source.residents.lease(source, owner, &tenant.mandate, observer).await?)
            }
            None => None,
        };
        Ok(Self::new(tenant, lease, progress))
    }

    pub(super) fn new(tenant: &Arc<Tenant>, lease: Option<Lease>, progress: &Progress) -> Self {
        let simulated = progress.trail.simulated;
        Self { tenant: tenant.clone(), lease, reach: None, simulated, handed: None }
    }

    /// Has the task's sandbox running, which may mean waiting for room. It opens no way out.
    pub(super) async fn wake(&mut self) -> Result<()> {
        match &mut self.lease {
            Some(lease) if lease.is_resting() => lease.wake().await.map(drop),
            _ => Ok(()),
        }
    }

    /// Finds the way to a new task's agent, so that the log can name it. It opens no way out.
    pub(super) async fn approach(&mut self) -> Result<()> {
        let machine = match &mut self.lease {
            Some(lease) => {
                let machine = lease.wake().await?;
                lease.share_labels().await.map(|()| Some(machine))?
            }
            None => None,
        };
        self.connect(machine).await
    }

    pub(super) async fn floor(&self) -> Option<tokio::sync::OwnedMutexGuard<()>> {
        Some(self.lease.as_ref().filter(|_| self.tenant.mandate.works_alone())?.floor().await)
    }

    /// Readies the agent to work on the task, waking its sandbox if need be. True if the task has not
    /// been to this machine or remote agent since the hub started.
    pub(super) async fn work(&mut self) -> Result<bool> {
        let machine = match &mut self.lease {
            Some(lease) if lease.is_resting() => Some(lease.work().await?),
            _ if self.reach.is_some() => return Ok(false),
            _ => None,
        };
        let before = self.reach.as_ref().and_then(|reach| reach.machine.as_ref());
        if before.zip(machine.as_ref()).is_some_and(|(before, now)| Arc::ptr_eq(before, now)) {
            return Ok(false);
        }
        self.connect(machine).await.map(|()| true)
    }

    async fn connect(&mut self, machine: Option<Arc<Running>>) -> Result<()> {
        let agent = &self.tenant.agent;
        let (Some(profile), Some(mut link)) = (
            agent.profile().await?,
            match &agent.backend {
                Backend::Remote(remote) => Some(remote.link.clone()),
                _ => machine.as_ref().map(|machine| Link::Sandbox(machine.connections.clone())),
            },
        ) else {
            return Err(Refusal::internal("a command has no line"));
        };
        let mut sealed = None;
        if let Link::Remote { sealing: Some(sealing), .. } = &mut link {
            sealing.allow_simulated = self.simulated;
            sealed = Some((sealing.url()?, Box::pin(sealing.confirm()).await?.appraisal));
        }
        let largest = (agent.config.limits.resolve().output + ECHOED_INPUT) as usize;
        let peer = Peer { link, endpoint: profile.endpoint.clone(), largest };
        self.reach = Some(Reach { peer, streams: profile.streams(), machine, sealed });
        Ok(())
    }

    fn reach(&self) -> Result<&Reach> {
        self.reach.as_ref().ok_or_else(|| Refusal::internal("a task's line is not open"))
    }

    /// Those of the sandbox that it leads to.
    pub(super) fn facts(&self) -> Option<&lazaret_runtime::Facts> {
        Some(&self.reach.as_ref()?.machine.as_ref()?.facts)
    }

    /// If the agent is on another hub, works out what that is to be held to.
    pub(super) fn set_terms(&mut self, progress: &mut Progress) {
        let (Tenant { agent, mandate, .. }, hub) = (&*self.tenant, self.tenant.peer());
        let Some(((_, hub), own)) = hub.zip(mandate.trail.terms.as_deref()) else { return };
        let limit = agent.config.limits.resolve().timeout;
        let left = mandate.time_left().into_iter().fold(limit, Ord::min).as_millis();
        let left = own.deadline_ms.into_iter().fold(left.try_into().unwrap_or(u64::MAX), Ord::min);
        progress.loan = mandate.lend();
        let mut terms = Terms { scope: hub.scope.clone(), deadline_ms: Some(left), ..own.clone() };
        terms.budget.extend(progress.loan.amounts.clone());
        terms.labels.extend(mandate.labels());
        self.handed = Some((terms, None));
    }

    pub(super) fn dispatched(&mut self, entry: Hash) {
        self.handed.iter_mut().for_each(|(_, logged)| *logged = Some(entry));
    }

    /// For the first message to another hub, the statement on whose behalf it is sent.
    fn statement(&self, message: &Message) -> Result<HeaderMap> {
        let trail = &self.tenant.mandate.trail;
        let (Some((terms, Some(parent))), Some((_, hub)), Some(salt), None) =
            (self.handed.clone(), self.tenant.peer(), trail.peer_salt, &message.task_id)
        else {
            return Ok(HeaderMap::new());
        };
        let (task, agent) = (trail.task.clone(), hub.agent.clone());
        let parts: Vec<_> = message.parts.chunks(1).map(|part| digest(&salt, part)).collect();
        hub.on_behalf_of(
            OnBehalfOf { task, parent, agent, request: Digest::of_request(&parts), terms },
            &salt,
        )
    }

    /// The log entry that says where the task goes.
    pub(super) fn event(&self, forgotten: bool) -> Result<Event<'_>> {
        let (Reach { peer, machine, sealed, .. }, config) =
            (self.reach()?, &self.tenant.agent.config);
        Ok(match self.lease.as_ref().zip(machine.as_ref()) {
            Some((lease, machine)) => {
                bound_to_resident(lease.name(), &machine.facts, machine.restored, forgotten)
            }
            None => Event::Dispatch {
                url: &sealed.as_ref().map_or(&peer.endpoint.url, |(url, _)| url)
                    [..url::Position::AfterPath],
                appraisal: sealed.as_ref().map(|(_, appraisal)| *appraisal),
                card_verified: config.signer.is_some() || config.peer.is_some(),
                labels: self.tenant.mandate.labels(),
                terms: self.handed.as_ref().filter(|(_, logged)| logged.is_none()).map(|it| &it.0),
                secret: config.credential.as_ref().map(|credential| credential.secret.as_str()),
            },
        })
    }

    /// A task that waits for input gives its sandbox no egress: its clock is stopped.
    pub(super) async fn rest(&mut self) {
        if let Some(lease) = &mut self.lease {
            lease.rest().await;
        }
    }

    /// What a later hub needs to take the task up, unless it cannot outlive this one.
    pub(super) fn waiting(
        &self,
        since: DateTime<Utc>,
        spent: u64,
        last_status: Option<TaskStatus>,
    ) -> Option<Waiting> {
        let place = match &self.lease {
            Some(lease) => Place::Sandbox(lease.name().into()),
            None => Place::Remote(self.tenant.agent.config.url.clone()?),
        };
        let pass = self.tenant.may_outlive_the_hub().then(|| self.tenant.mandate.pass.clone())?;
        Some(Waiting::new(place, pass, since, spent, last_status, self.used()))
    }

    pub(super) fn used(&self) -> Option<Used> {
        self.lease.as_ref().map(Lease::used)
    }

    /// Leaves the task waiting while the hub stops.
    pub(super) fn park(self) {
        self.lease.into_iter().for_each(Lease::park);
    }

    pub(super) fn is_sandboxed(&self) -> bool {
        self.lease.is_some()
    }

    pub(super) fn streams(&self) -> bool {
        self.reach.as_ref().is_some_and(|reach| reach.streams)
    }

    /// How the agent's own task stands, if it still has it and can go on with it. Agents differ in
    /// how they say that they do not, but one that says nothing in time has not said so.
    pub(super) async fn recall(&self, task: &str) -> Result<Option<TaskStatus>, Ending> {
        let mut answers = self.reach()?.peer.ask(Ask::Get(task.into()), &[]);
        let limit = self.tenant.agent.config.limits.resolve().timeout;
        tokio::select! {
            biased;
            ending = self.broken(false) => Err(ending),
            () = sleep(limit) => Err(Outcome::LimitExceeded(Limit::Time(limit)).into()),
            answer = answers.next() => Ok(match answer {
                Some(Ok(StreamResponse::Task(known))) if known.id == task => {
                    Some(known.status).filter(|status| !status.state.is_terminal())
                }
                _ => None,
            }),
        }
    }

    /// Sends a caller's message in the agent's own terms.
    pub(super) async fn send(&self, turn: Turn, progress: &Progress) -> Result<Answers> {
        let Turn { message, metadata, accepted_output_modes, extensions, .. } = turn;
        let (scope, store, theirs) =
            (&self.tenant.mandate.scope, &progress.store, &progress.counterpart);
        if let Some(lease) = &self.lease {
            lease.share_labels().await?;
        }
        let mut references = Vec::new();
        for id in message.reference_task_ids.iter().flatten() {
            references.extend(store.counterpart_of(scope, id).await?);
        }
        // A remote agent sees every caller as the hub. So it never gets an id that a caller chose,
        // with which one could reach another's context or have another's message repeated.
        let (message_id, context_id) = match (&self.lease, &message.context_id) {
            (Some(_), ours) => {
                (message.message_id.clone(), theirs.context.clone().or(ours.clone()))
            }
            (None, ours) => {
                let hash =
                    Hash::of(&[progress.trail.task.as_bytes(), message.message_id.as_bytes()]);
                let id = uuid::Builder::from_random_bytes(
                    hash.0.first_chunk().copied().unwrap_or_default(),
                );
                let context = match (&theirs.context, ours) {
                    (None, Some(ours)) if !self.tenant.is_anonymous() => {
                        store.counterpart_context(scope, ours).await?
                    }
                    (known, _) => known.clone(),
                };
                (id.into_uuid().to_string(), context)
            }
        };
        let reference_task_ids = Some(references).filter(|all| !all.is_empty());
        let mut message = Message {
            message_id,
            context_id,
            task_id: theirs.task.clone(),
            reference_task_ids,
            ..message
        };
        self.tenant.mandate.mark(&mut message.metadata);
        let configuration = SendMessageConfiguration {
            accepted_output_modes,
            task_push_notification_config: None,
            history_length: None,
            // The first answer must come early, since it names the task that a cancel needs.
            return_immediately: Some(!self.streams() && theirs.task.is_none()),
        };
        let mut headers = self.statement(&message)?;
        if let Some(Ok(value)) = self.tenant.mandate.traceparent().map(TryInto::try_into) {
            headers.insert(crate::telemetry::trace::TRACEPARENT, value);
        }
        let request = Box::new(SendMessageRequest {
            message,
            configuration: Some(configuration),
            metadata,
            tenant: None,
        });
        Ok(self.reach()?.peer.ask_with(
            if self.streams() { Ask::Stream(request) } else { Ask::Send(request) },
            &extensions,
            headers,
        ))
    }

    /// Asks for the task again and again, ever more slowly. It rides out an outage.
    pub(super) fn poll(&self, task: &str) -> Result<Answers> {
        let (peer, task) = (self.reach()?.peer.clone(), task.to_owned());
        let pauses =
            std::iter::successors(Some(FIRST_POLL), |pause| Some(SLOWEST_POLL.min(*pause * 2)));
        let answers = stream::iter(pauses)
            .then(sleep)
            .flat_map(move |()| peer.ask(Ask::Get(task.clone()), &[]));
        let counts =
            |answer: &Result<_>| !answer.as_ref().is_err_and(|refusal| refusal.kind == Kind::Busy);
        Ok(answers.filter(move |answer| std::future::ready(counts(answer))).boxed())
    }

    /// Returns when the sandbox can no longer serve the task.
    pub(super) async fn broken(&self, waiting: bool) -> Ending {
        let Some(lease) = &self.lease else { return std::future::pending().await };
        tokio::select! {
            outcome = lease.lost() => outcome.into(),
            () = lease.denied_too_often() => Ending::denied_too_often(),
            () = lease.aged(), if waiting => {
                Ending::failed("sandbox_expired", "the sandbox reached its age while the task waited (limits.age)")
            }
        }
    }

    /// Stops the agent's work on a task that the hub has ended. A sandbox whose agent does not
    /// confirm that, or is `suspect`, gets no more tasks. Returns the agent's id for it, if it was told.
    pub(super) fn abandon(
        mut self,
        task: Option<String>,
        mut answers: Answers,
        suspect: bool,
    ) -> impl Future<Output = Option<String>> {
        // The lease goes at once: it is what keeps the sandbox's way out open.
        let lease = self.lease.take();
        let aftermath = lease.as_ref().map(Lease::aftermath);
        let retire = move || aftermath.iter().for_each(|aftermath| aftermath.retire());
        if suspect || task.is_none() {
            retire();
        }
        // A machine that is saved, or that ends with this task, is doing nothing for it.
        let machine = self.reach.as_ref().and_then(|reach| reach.machine.as_ref());
        let is_needless =
            lease.is_some_and(|lease| !machine.is_some_and(|it| lease.is_outlived_by(it)));
        async move {
            if is_needless || (self.reach.is_none() && self.connect(None).await.is_err()) {
                return None;
            }
            let Reach { peer, .. } = self.reach?;
            // A remote agent that has not yet named the task is heard out, so that it can be told.
            let task = match (task, &peer.link) {
                (None, Link::Remote { .. }) => match timeout(CANCEL_DEADLINE, answers.next()).await
                {
                    Ok(Some(Ok(StreamResponse::Task(task)))) => Some(task.id),
                    Ok(Some(Ok(StreamResponse::StatusUpdate(update)))) => Some(update.task_id),
                    _ => None,
                },
                (task, _) => task,
            };
            match timeout(CANCEL_DEADLINE, peer.ask(Ask::Cancel(task.clone()?), &[]).next()).await {
                Ok(Some(Ok(StreamResponse::Task(task)))) if task.status.state.is_terminal() => {}
                _ => retire(),
            }
            task
        }
    }
}

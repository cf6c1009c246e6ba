//! What becomes of the tasks that a hub left unfinished. One that was waiting for input goes on
//! waiting, if its agent is remote or its sandbox is saved as its last turn left it. A command with
//! `retries` is run again, held to its ledger. Any other fails. In a cluster, the same becomes of the tasks
//! of a replica that is lost, at whichever other takes them over.

use std::sync::Arc;

use a2a::{Role, TaskState, TaskStatus};
use chrono::{DateTime, Utc};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use url::Url;

use super::Tasks;
use super::ending::Ending;
use super::feed::Feed;
use super::forwarding::home_of;
use super::line::Line;
use super::oversight::Begin;
use super::progress::Progress;
use super::tenant::Tenant;
use super::weight::Weight;
use crate::admission::{Admission, Pass};
use crate::agents::{Backend, Observer, Site, Used};
use crate::config::Config;
use crate::governance::{Recorder, Subject, Tape};
use crate::refusal::Result;
use crate::store::{Detail, StoredTask, Unfinished};

const FORMAT: u32 = 1;
/// So that the other replicas get their share of a lost one's tasks.
const ADOPTED_AT_ONCE: usize = 128;
/// Each is read whole, since its outcome commits to its artifacts.
const FAILED_AT_ONCE: usize = 16;

/// What a task needs beyond its own record to outlive a hub. This is a stored format.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Waiting {
    v: u32,
    place: Place,
    pass: Pass,
    pub(super) since: DateTime<Utc>,
    /// Of its limit on output.
    pub(super) spent: u64,
    /// As the agent sent it.
    pub(super) last_status: Option<TaskStatus>,
    used: Option<Used>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Place {
    Sandbox(String),
    Remote(Url),
    /// It has been started this many times.
    Command {
        attempts: u8,
    },
}

impl Waiting {
    pub(super) fn new(
        place: Place,
        pass: Pass,
        since: DateTime<Utc>,
        spent: u64,
        last_status: Option<TaskStatus>,
        used: Option<Used>,
    ) -> Self {
        Self { v: FORMAT, place, pass, since, spent, last_status, used }
    }

    pub(super) fn attempts(&self) -> u8 {
        if let Place::Command { attempts } = self.place { attempts } else { 0 }
    }

    /// Whether a later hub can take the task up from this state.
    pub(super) fn lasts_in(&self, state: &TaskState) -> bool {
        match self.place {
            Place::Command { .. } => *state == TaskState::Working,
            _ => *state == TaskState::InputRequired,
        }
    }

    fn of(task: &Unfinished) -> Option<Self> {
        serde_json::from_str::<Self>(task.waiting.as_ref()?).ok().filter(|read| read.v == FORMAT)
    }
}

impl Tasks {
    /// This hub's tasks that have not ended and are not live. None can become so but through this file.
    async fn stranded(&self) -> Result<Vec<Unfinished>> {
        let mut ids = self.store.unfinished_ids().await?;
        ids.retain(|id| !self.live().contains_key(id));
        // Read again, since one that was live a moment ago has ended.
        if ids.is_empty() { Ok(Vec::new()) } else { self.store.unfinished_tasks(&ids).await }
    }

    /// Fails the stranded tasks that no hub can take up, and returns those that any replica can.
    pub(crate) async fn recover(&self) -> Result<Vec<String>> {
        let (stranded, mut failing, mut portable) =
            (self.stranded().await?, Vec::new(), Vec::new());
        for task in &stranded {
            match Waiting::of(task).map(|waiting| waiting.place) {
                Some(Place::Sandbox(name)) if self.residents.is_resumable(&name) => {}
                Some(Place::Remote(_) | Place::Command { .. }) => portable.push(task.id.clone()),
                _ => failing.push(self.interrupt(task)),
            }
        }
        let failed = stream::iter(failing).buffer_unordered(FAILED_AT_ONCE).try_collect().await;
        // A replica comes back to them as it does to others' tasks.
        if self.store.is_shared() { Ok(portable) } else { failed.map(|()| portable) }
    }

    /// Takes up the tasks of replicas that are gone, and any of its own whose first commit seemed to fail.
    pub(crate) async fn take_over(
        self: &Arc<Self>,
        site: &Site,
        admission: &Arc<Admission>,
    ) -> Result<()> {
        if self.draining.is_cancelled() {
            return Ok(());
        }
        self.store.adopt_tasks(self.room.available_permits().min(ADOPTED_AT_ONCE) as u32).await?;
        self.revive(site, admission).await
    }

    /// Tells the other replicas which contexts' tasks must come here. One that `is_leaving` keeps
    /// only what it has saved.
    pub(crate) async fn keep_homes(&self, config: &Config, is_leaving: bool) -> Result<()> {
        if !self.store.is_shared() {
            return Ok(());
        }
        let key = |agent: &str, owner: &str, context: &str| {
            home_of(config, config.agents.get(agent)?, owner, context)
        };
        let of_task = |live: &super::Live| {
            let Subject { scope, context, parent, .. } = &**live.mandate;
            key(&scope.agent, &scope.owner, context)
                .filter(|_| parent.is_none() && !live.mandate.is_anonymous())
        };
        let mut homes: Vec<_> = self.live().values().filter_map(of_task).collect();
        let residents = self.residents.homes(key);
        homes.extend(residents.iter().map(|(home, _)| *home));
        let lost = self.store.keep_homes(&homes, is_leaving).await?;
        residents
            .iter()
            .filter(|(home, _)| lost.contains(home))
            .for_each(|(_, name)| self.residents.disown(name));
        Ok(())
    }

    async fn interrupt(&self, task: &Unfinished) -> Result<()> {
        let mut progress = self.progress(task).await?;
        progress.used = Waiting::of(task).and_then(|waiting| waiting.used);
        progress.finish(&Ending::interrupted()).await?;
        crate::telemetry::metrics::task_ended(&task.scope.agent, "failed", None);
        Ok(())
    }

    async fn progress(&self, unfinished: &Unfinished) -> Result<Progress> {
        let StoredTask { task, trail, .. } =
            self.store.any_task(&unfinished.id, Detail::ALL).await?;
        let mut progress = Progress::new(trail, Feed::new(task, false), self.store.clone());
        progress.counterpart = unfinished.counterpart.clone();
        Ok(progress)
    }

    /// Makes each stranded task live again, or else fails it.
    pub(crate) async fn revive(
        self: &Arc<Self>,
        site: &Site,
        admission: &Arc<Admission>,
    ) -> Result<()> {
        for task in self.stranded().await?.into_iter().take_while(|_| !self.draining.is_cancelled())
        {
            let progress = match self.progress(&task).await {
                // Its object may be out of reach, which must not hold up the rest. It is tried again.
                Err(_) if self.store.is_shared() => continue,
                progress => progress?,
            };
            let Some((waiting, agent)) = Waiting::of(&task).zip(site.agent(&task.scope.agent).ok())
            else {
                self.interrupt(&task).await?;
                continue;
            };
            let tape = match agent.config.record {
                true => {
                    Some(Tape::Recording(Recorder::resume(&self.store, &task.id).await?.into()))
                }
                false => None,
            };
            let subject = Subject {
                span: crate::governance::task_span(&agent.name, &task.id, None),
                parent: None,
                tape,
                rulebook: agent.rulebook.clone(),
                scope: task.scope.clone(),
                context: progress.feed.read(|task| task.context_id.clone()),
                pass: waiting.pass.clone(),
                trail: progress.trail.clone(),
            };
            let cpu = waiting.used.and_then(|used| used.cpu_us).unwrap_or(0);
            let mandate = self.governor.mandate_again(subject, cpu).await?;
            let tenant = Arc::new(Tenant { agent: agent.clone(), mandate, is_durable: true });
            if self.take_up(&tenant, waiting, progress.under(&tenant.mandate), admission).is_none()
            {
                tenant.mandate.close(true);
                self.interrupt(&task).await?;
            }
        }
        Ok(())
    }

    /// `None` if the agent is no longer what it was, or the hub has no room.
    fn take_up(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        waiting: Waiting,
        mut progress: Progress,
        admission: &Arc<Admission>,
    ) -> Option<()> {
        let (Tenant { agent, mandate, .. }, room) =
            (&**tenant, self.room.clone().try_acquire_owned().ok()?);
        let memory = progress.feed.read(|task| {
            let sent = task.history.iter().flatten().filter(|message| message.role == Role::User);
            sent.map(|message| self.reserve(Weight::of(message).memory)).collect::<Result<Vec<_>>>()
        });
        let memory = memory.ok()?;
        let waits = |lease| {
            Begin::Waiting(Line::new(tenant, lease, &progress).into(), waiting.clone().into())
        };
        let begin = match (&waiting.place, &agent.backend) {
            (Place::Sandbox(name), Backend::Server(source, _))
                if self.residents.is_resumable(name) =>
            {
                let earlier = waiting.used.unwrap_or_default();
                waits(Some(source.residents.lease_again(source, name, mandate, earlier)?))
            }
            (Place::Remote(url), _) if agent.config.url.as_ref() == Some(url) => waits(None),
            (Place::Command { attempts }, Backend::Command(_))
                if *attempts <= agent.config.retries =>
            {
                Begin::Again(
                    progress.feed.read(|task| task.history.as_ref()?.first().cloned())?.into(),
                )
            }
            _ => return None,
        };
        let withdrawn = admission.clone().withdrawn(agent.clone(), waiting.pass.clone());
        progress.waiting = Some(waiting);
        let (cancel, inbox) = self.register(mandate, &progress.feed);
        let (this, tenant) = (self.clone(), tenant.clone());
        self.running.spawn(async move {
            let stop = this.stop(withdrawn, &cancel, &Observer::Console);
            let ending = this.oversee(&tenant, begin, &mut progress, inbox, stop).await;
            this.conclude(progress, ending).await;
            drop((room, memory));
        });
        Some(())
    }
}

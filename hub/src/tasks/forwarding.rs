//! In a cluster, a task that has not ended lives on one replica, and so does a context's sandbox. Any
//! other admits the caller, and has that one do the operation.

use std::sync::Arc;
use std::time::Duration;

use a2a::{SendMessageRequest, SendMessageResponse, StreamResponse, Task};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use futures_util::stream::{self, StreamExt};
use lazaret_provenance::Kept;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;

use super::reading::while_admitted;
use super::{Events, Sent, Tasks};
use crate::admission::{Admission, Admitted};
use crate::agents::{Observer, Site};
use crate::cluster::link::{self, Stream};
use crate::cluster::{Errand, away};
use crate::config::{AgentConfig, Config, SandboxPer};
use crate::refusal::{Refusal, Result};
use crate::store::{Holding, HomeKey, SealedWebhook};

const BEAT: Duration = Duration::from_secs(1);

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Operation {
    Send(Box<Carried>),
    Stream(Box<Carried>),
    Get(String, Option<i32>),
    Settled(String, Duration),
    Subscribe(String),
    Watch(String),
    Cancel(String),
}

/// A [`Sent`], with the bytes that were received in base64.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Carried {
    request: SendMessageRequest,
    received: String,
    extensions: Vec<String>,
    webhook: Option<SealedWebhook>,
}

#[derive(Serialize, Deserialize)]
enum Line {
    /// It is still at it.
    Alive,
    /// What follows are the operation's events. One that has a single answer has one.
    Accepted,
    Event(Arc<StreamResponse>),
    Refused(Refusal),
    Ended,
}

impl Carried {
    pub(super) fn of(Sent { request, received, extensions, webhook, .. }: Sent<'_>) -> Box<Self> {
        Box::new(Self { request, received: STANDARD.encode(received), extensions, webhook })
    }
}

/// What an agent's sandboxes keep between a caller's tasks, if anything: all in one, or by context.
pub(super) fn home_of(
    config: &Config,
    agent: &AgentConfig,
    owner: &str,
    context: &str,
) -> Option<HomeKey> {
    let lasting = Some(agent).filter(|agent| agent.url.is_none() && !agent.is_command());
    let all = lasting.into_iter().chain(config.interpreters_of(agent));
    let pers: Vec<_> = all.map(|it| it.sandbox_per.unwrap_or(SandboxPer::Context)).collect();
    let context = match () {
        () if pers.contains(&SandboxPer::Caller) => None,
        () if pers.contains(&SandboxPer::Context) => Some(context),
        () => return None,
    };
    Some(HomeKey::new(&agent.name, owner, context))
}

fn address(holding: Holding) -> Result<Option<String>> {
    match holding {
        Holding::Here => Ok(None),
        Holding::At(address) => Ok(Some(address)),
        Holding::Away => Err(away()),
    }
}

pub(super) async fn only_task(events: &mut Events) -> Result<Task> {
    match only_answer(events).await? {
        SendMessageResponse::Task(task) => Ok(task),
        SendMessageResponse::Message(_) => Err(away()),
    }
}

pub(super) async fn only_answer(events: &mut Events) -> Result<SendMessageResponse> {
    match Arc::unwrap_or_clone(events.next().await.ok_or_else(away)??) {
        StreamResponse::Task(task) => Ok(SendMessageResponse::Task(task)),
        StreamResponse::Message(message) => Ok(SendMessageResponse::Message(message)),
        _ => Err(away()),
    }
}

impl Tasks {
    pub(super) fn may_forward(&self, admitted: &Admitted) -> bool {
        self.store.is_shared() && admitted.is_from_outside()
    }

    /// The home that a new task makes this replica's.
    pub(super) fn home(&self, admitted: &Admitted, context: &str) -> Option<HomeKey> {
        let (agent, is_shared) = (admitted.agent(), self.store.is_shared());
        let has_one = is_shared && admitted.parent().is_none() && admitted.partner().is_some();
        has_one.then(|| {
            home_of(&agent.rulebook.now(), &agent.config, &admitted.scope().owner, context)
        })?
    }

    /// The address of the replica that has a task, unless this one can answer for it.
    pub(super) async fn holder(&self, admitted: &Admitted, id: &str) -> Result<Option<String>> {
        if !self.may_forward(admitted) || self.find_live(admitted, id).is_some() {
            return Ok(None);
        }
        address(self.store.task_holder(&admitted.scope(), id).await?)
    }

    /// The same for a message: by its task, by an earlier try with its id, or by its context.
    pub(super) async fn recipient(
        &self,
        admitted: &Admitted,
        sent: &Sent<'_>,
    ) -> Result<Option<String>> {
        if !self.may_forward(admitted) {
            return Ok(None);
        }
        let message = &sent.request.message;
        if let Some(task) = message.task_id.as_ref().filter(|id| !id.is_empty()) {
            return self.holder(admitted, task).await;
        }
        if super::sending::deduplicates(admitted)
            && let Some((task, _)) =
                self.store.first_use(&admitted.scope(), &message.message_id).await?
        {
            return self.holder(admitted, &task).await;
        }
        let context = message.context_id.as_deref().unwrap_or_default();
        // A context that the hub is about to name is nobody's yet.
        let is_new = |home| context.is_empty() && self.home(admitted, "another") != Some(home);
        match self.home(admitted, context).filter(|home| !is_new(*home)) {
            Some(home) => address(self.store.home_holder(home).await?),
            None => Ok(None),
        }
    }

    pub(super) async fn forward(
        &self,
        address: &str,
        admitted: &Admitted,
        operation: Operation,
    ) -> Result<Events> {
        let kept = match operation {
            Operation::Send(_) | Operation::Stream(_) => {
                self.store.keep(admitted.keeping().0).await?
            }
            _ => Kept::default(),
        };
        let silence = self.cluster.settings.lease.0;
        let next = async move |stream: &mut Stream| loop {
            match link::receive(stream, u32::MAX, silence).await.map_err(|_| away())? {
                Line::Alive => {}
                Line::Refused(refusal) => return Err(refusal),
                line => return Ok(line),
            }
        };
        let asking = async {
            let mut stream = self.cluster.peers.open(address, Errand::Task).await?;
            link::send(&mut stream, &(admitted.voucher(kept), operation))
                .await
                .map_err(|_| away())?;
            next(&mut stream).await.map(|_| stream)
        };
        let stream = tokio::select! {
            biased;
            refusal = admitted.lapsed() => return Err(refusal),
            stream = asking => stream?,
        };
        let events = stream::try_unfold(stream, move |mut stream| async move {
            match next(&mut stream).await? {
                Line::Event(event) => Ok(Some((event, stream))),
                _ => Ok(None),
            }
        });
        Ok(while_admitted(admitted, events.boxed()))
    }

    /// Does one operation for another replica. It stops waiting when that one does.
    pub(crate) async fn serve_forwarded(
        self: Arc<Self>,
        admission: Arc<Admission>,
        site: Option<Arc<Site>>,
        mut stream: Stream,
    ) -> std::io::Result<()> {
        let (voucher, operation) =
            link::receive(&mut stream, u32::MAX, self.cluster.settings.lease.0).await?;
        let performing = async move {
            let admitted = admission.honour(&*site.ok_or_else(away)?, voucher).await?;
            self.perform(&admitted, operation).await
        };
        let lines = |events: Result<Events>| match events {
            Err(refusal) => stream::iter([Line::Refused(refusal)]).boxed(),
            Ok(events) => {
                let events = events.map(|event| event.map_or_else(Line::Refused, Line::Event));
                stream::iter([Line::Accepted])
                    .chain(events)
                    .chain(stream::iter([Line::Ended]))
                    .boxed()
            }
        };
        let mut lines = stream::once(Box::pin(performing)).flat_map(lines);
        while let Some(line) = timeout(BEAT, lines.next()).await.unwrap_or(Some(Line::Alive)) {
            link::send(&mut stream, &line).await?;
        }
        stream.shutdown().await
    }

    async fn perform(
        self: &Arc<Self>,
        admitted: &Admitted,
        operation: Operation,
    ) -> Result<Events> {
        let only = |event| stream::iter([Ok(Arc::new(event))]);
        let is_stream = matches!(operation, Operation::Stream(_));
        let task = match operation {
            Operation::Send(carried) | Operation::Stream(carried) => {
                let Carried { request, received, extensions, webhook } = *carried;
                let received = &STANDARD.decode(received).map_err(Refusal::internal)?;
                let sent =
                    Sent { request, received, extensions, webhook, observer: Observer::Console };
                if is_stream {
                    return self.stream_here(admitted, sent).await;
                }
                match self.send_here(admitted, sent).await? {
                    SendMessageResponse::Task(task) => task,
                    SendMessageResponse::Message(it) => {
                        return Ok(only(StreamResponse::Message(it)).boxed());
                    }
                }
            }
            Operation::Get(id, history) => self.get(admitted, &id, history).await?,
            Operation::Settled(id, patience) => self.settled(admitted, &id, patience).await?,
            Operation::Cancel(id) => self.cancel(admitted, &id).await?,
            Operation::Subscribe(id) => return self.subscribe(admitted, &id).await,
            Operation::Watch(id) => {
                let (task, events) = self.watch(admitted, &id).await?;
                return Ok(only(StreamResponse::Task(task)).chain(events).boxed());
            }
        };
        Ok(only(StreamResponse::Task(task)).boxed())
    }
}

//! Takes a caller's message: as a new task, as the next turn of one, or as a retry.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use a2a::{
    Message, Role, SendMessageRequest, SendMessageResponse, StreamResponse, Task, TaskState,
};
use futures_util::stream::{self, StreamExt};
use lazaret_provenance::delegation::Terms;
use lazaret_provenance::{Hash, Salt};
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use super::content::digest;
use super::feed::{Feed, Opening, Subscription, is_waiting};
use super::forwarding::{Carried, Operation, only_answer};
use super::reading::{Until, detail, follow, view, while_admitted};
use super::weight::Weight;
use super::{Events, FollowUp, Tasks, Turn, not_waiting};
use crate::admission::{Admitted, invalid_statement};
use crate::agents::Observer;
use crate::agents::interpreter::Order;
use crate::governance::Berth;
use crate::log::{Digest, Event, Trail};
use crate::refusal::{Kind, Refusal, Result};
use crate::store::{Arrival, Detail, Keeping, SealedWebhook, id_reused};

const MOST_PARTS: usize = 256;
const MOST_REFERENCES: usize = 64;
/// A lighter message is bounded by the number of tasks alone.
const LIGHT: usize = 64 * 1024;
const LONGEST_ID: usize = 256;
/// How long a caller that will not wait still waits, in case the agent answers with a message.
const BRIEFLY: Duration = Duration::from_secs(2);

/// A message as a protocol hands it over.
#[derive(Debug)]
pub(crate) struct Sent<'a> {
    pub(crate) request: SendMessageRequest,
    /// The request as it arrived, for the log.
    pub(crate) received: &'a [u8],
    /// The agent's extensions that the caller activated.
    pub(crate) extensions: Vec<String>,
    pub(crate) webhook: Option<SealedWebhook>,
    pub(crate) observer: Observer,
}

/// A message that has been checked, with all that goes into the store and the log with it.
pub(super) struct Delivery<'a> {
    pub(super) turn: Turn,
    pub(super) arrival: Arrival,
    pub(super) observer: Observer,
    /// If another task sent it: the entry of that action, and its place among that task's children.
    pub(super) cause: Option<Hash>,
    pub(super) berth: Option<Berth>,
    received: &'a [u8],
    keeping: Keeping,
}

impl Tasks {
    /// Sends a message and, unless told not to, waits until the task ends or needs its caller.
    pub(crate) async fn send(
        self: &Arc<Self>,
        admitted: &Admitted,
        sent: Sent<'_>,
    ) -> Result<SendMessageResponse> {
        let Some(replica) = self.recipient(admitted, &sent).await? else {
            return self.send_here(admitted, sent).await;
        };
        let forwarding = self.forward(&replica, admitted, Operation::Send(Carried::of(sent)));
        only_answer(&mut Box::pin(forwarding).await?).await
    }

    pub(super) async fn send_here(
        self: &Arc<Self>,
        admitted: &Admitted,
        sent: Sent<'_>,
    ) -> Result<SendMessageResponse> {
        let configuration = sent.request.configuration.as_ref();
        let patient = configuration.and_then(|c| c.return_immediately) != Some(true);
        let detail = detail(configuration.and_then(|c| c.history_length))?;
        let unanswered = Arc::new(AtomicBool::new(true));
        let (_, mut events) = self.accept(admitted, sent, unanswered.clone()).await?;
        let answer = async {
            let early = if patient {
                None
            } else {
                Some(tokio::time::timeout(BRIEFLY, events.opening()).await)
            };
            let opening = match early {
                Some(Ok(opening)) => opening?,
                Some(Err(_)) if unanswered.swap(false, Ordering::Relaxed) => Opening::Task,
                _ => events.opening().await?,
            };
            let done = |state: &TaskState| !patient || state.is_terminal() || is_waiting(state);
            match opening {
                Opening::Refused(refusal) => Err(refusal),
                Opening::Reply(message) => Ok(SendMessageResponse::Message((*message).clone())),
                Opening::Task => {
                    events
                        .until(done, |task| match direct_reply(task) {
                            Some(message) => SendMessageResponse::Message(message.clone()),
                            None => SendMessageResponse::Task(view(task, detail)),
                        })
                        .await
                }
            }
        };
        tokio::select! {
            biased;
            refusal = admitted.lapsed() => Err(refusal),
            answer = async {
                let answer = answer.await?;
                admitted.confirmed().await.map(|()| answer)
            } => answer,
        }
    }

    /// Sends a message, and streams the task until it ends or needs its caller.
    pub(crate) async fn stream(
        self: &Arc<Self>,
        admitted: &Admitted,
        sent: Sent<'_>,
    ) -> Result<Events> {
        match self.recipient(admitted, &sent).await? {
            Some(replica) => {
                Box::pin(self.forward(&replica, admitted, Operation::Stream(Carried::of(sent))))
                    .await
            }
            None => self.stream_here(admitted, sent).await,
        }
    }

    pub(super) async fn stream_here(
        self: &Arc<Self>,
        admitted: &Admitted,
        sent: Sent<'_>,
    ) -> Result<Events> {
        let detail = detail(sent.request.configuration.as_ref().and_then(|c| c.history_length))?;
        let (task, mut events) =
            self.accept(admitted, sent, Arc::new(AtomicBool::new(true))).await?;
        let only = |item: Result<StreamResponse>| stream::iter([item.map(Arc::new)]).boxed();
        let opened = async move {
            match (events.opening().await.unwrap_or_else(Opening::Refused), direct_reply(&task)) {
                (Opening::Refused(refusal), _) => only(Err(refusal)),
                (Opening::Reply(message), _) => {
                    only(Ok(StreamResponse::Message((*message).clone())))
                }
                (Opening::Task, Some(message)) => {
                    only(Ok(StreamResponse::Message(message.clone())))
                }
                (Opening::Task, None) if is_waiting(&task.status.state) => {
                    only(Ok(StreamResponse::Task(view(&task, detail))))
                }
                (Opening::Task, None) => follow(view(&task, detail), events, Until::Pause),
            }
        };
        Ok(while_admitted(admitted, stream::once(opened).flatten().boxed()))
    }

    async fn accept(
        self: &Arc<Self>,
        admitted: &Admitted,
        sent: Sent<'_>,
        unanswered: Arc<AtomicBool>,
    ) -> Result<(Task, Subscription)> {
        let Sent { request, received, extensions, webhook, observer } = sent;
        let SendMessageRequest { message, configuration, metadata, .. } = request;
        let message = checked(message)?;
        if admitted.agent().config.is_interpreter() && message.task_id.is_none() {
            Order::of_message(&message)?;
        }
        let content = || {
            let mut content = serde_json::json!([message, metadata]);
            content.sort_all_objects();
            Hash::of(&[content.to_string().as_bytes()])
        };
        let identity = deduplicates(admitted).then(|| (message.message_id.clone(), content()));
        let (keeping, signature) = admitted.keeping();
        let parent = admitted.parent().map(|parent| parent.mandate.trail.task.clone());
        let arrival =
            Arrival { scope: admitted.scope(), identity, webhook, signature, parent, home: None };
        let accepted_output_modes = configuration.and_then(|c| c.accepted_output_modes);
        let memory = match self.reserve(Weight::of(&(&message, &metadata)).memory) {
            Ok(memory) => memory,
            Err(full) => return self.unless_retried(admitted, arrival.identity, full).await,
        };
        let turn =
            Turn { message, metadata, accepted_output_modes, extensions, unanswered, memory };
        let delivery =
            Delivery { turn, arrival, received, observer, keeping, cause: None, berth: None };
        match admitted.parent() {
            Some(parent) => Box::pin(self.deliver_call(admitted, parent, delivery)).await,
            None => self.deliver(admitted, delivery).await,
        }
    }

    pub(super) async fn deliver(
        self: &Arc<Self>,
        admitted: &Admitted,
        delivery: Delivery<'_>,
    ) -> Result<(Task, Subscription)> {
        let identity = delivery.arrival.identity.clone();
        let outcome = match delivery.turn.message.task_id.clone() {
            Some(id) => Box::pin(self.resume(admitted, &id, delivery)).await,
            None => self.start(admitted, delivery).await,
        };
        match outcome {
            Err(refusal) => self.unless_retried(admitted, identity, refusal).await,
            accepted => accepted,
        }
    }

    /// The store refuses a second use of an id. So any refusal may be of a retry, which deserves its
    /// first answer even from a hub that is full or a task that has since ended.
    async fn unless_retried(
        &self,
        admitted: &Admitted,
        identity: Option<(String, Hash)>,
        refusal: Refusal,
    ) -> Result<(Task, Subscription)> {
        let refuse = |refusal: Refusal| {
            if matches!(refusal.kind, Kind::Quota | Kind::Busy) {
                crate::telemetry::metrics::refused(&refusal.code);
            }
            Err(refusal)
        };
        let Some((id, content)) = identity else { return refuse(refusal) };
        match self.store.first_use(&admitted.scope(), &id).await? {
            // Another replica is in the middle of storing it.
            None if refusal.code == id_reused().code && self.store.is_shared() => {
                Err(crate::cluster::away())
            }
            None => refuse(refusal),
            Some((_, first)) if first != content => Err(id_reused()),
            Some((task, _)) => self.again(admitted, &task).await,
        }
    }

    /// A task that the same message has started before.
    pub(super) async fn again(
        &self,
        admitted: &Admitted,
        task: &str,
    ) -> Result<(Task, Subscription)> {
        Ok(match self.find_live(admitted, task) {
            Some(live) => live.feed.subscribe(Task::clone),
            None => {
                let task = self.find(admitted, task, Detail::ALL).await?;
                if let Some(refusal) = self.left_waiting(&task).filter(|_| self.store.is_shared()) {
                    return Err(refusal);
                }
                Feed::new(task, false).subscribe(Task::clone)
            }
        })
    }

    /// The entry for a message. What it names as kept is stored now, or with the message.
    pub(super) async fn admission<'a>(
        &self,
        admitted: &'a Admitted,
        delivery: &mut Delivery<'_>,
        (salt, terms): (&Salt, Option<&'a Terms>),
    ) -> Result<Event<'a>> {
        let (agent, message) = (admitted.agent(), &delivery.turn.message);
        let parts: Vec<_> = message.parts.chunks(1).map(|part| digest(salt, part)).collect();
        let behalf = admitted.behalf().filter(|_| terms.is_some());
        if behalf.is_some_and(|behalf| behalf.claims.request != Digest::of_request(&parts)) {
            return Err(invalid_statement("it is for another message"));
        }
        let mut keeping = std::mem::take(&mut delivery.keeping)
            .with("policy", [agent.rulebook.now().policy_text()]);
        if let Some(head) = &delivery.arrival.signature {
            keeping.name("request", Hash::of(&[head.as_bytes()]));
        }
        Ok(Event::Admission {
            agent: &agent.name,
            submitted: agent.config.submitted.as_deref(),
            caller: admitted.caller(),
            partner: admitted.partner(),
            credential: admitted.credential(),
            delegations: admitted.delegations(),
            provider: admitted.provider(),
            appraisal: admitted.attested().map(|attested| attested.appraisal),
            request: Digest::of(salt, delivery.received),
            parts,
            terms,
            on_behalf_of: behalf.map(|behalf| behalf.token.as_str()),
            replay_of: admitted.replay().map(|player| player.task.as_str()),
            kept: self.store.keep(keeping).await?,
        })
    }

    pub(super) fn reserve(&self, memory: usize) -> Result<Option<OwnedSemaphorePermit>> {
        let full = |_| {
            Kind::Busy
                .refuse("too_much_in_memory", "the hub holds too many large messages; try again")
        };
        let reserve = || {
            self.memory
                .clone()
                .try_acquire_many_owned(memory.try_into().unwrap_or(u32::MAX))
                .map_err(full)
        };
        (memory > LIGHT).then(reserve).transpose()
    }

    async fn resume(
        &self,
        admitted: &Admitted,
        id: &str,
        mut delivery: Delivery<'_>,
    ) -> Result<(Task, Subscription)> {
        let turn = &mut delivery.turn;
        let task = self.find(admitted, id, Detail::NONE).await?;
        if *turn.message.context_id.get_or_insert_with(|| task.context_id.clone())
            != task.context_id
        {
            return Err(Refusal::invalid_params("contextId is not that of the task"));
        }
        let ended = || {
            self.left_waiting(&task).unwrap_or_else(|| {
                Kind::Unsupported
                    .refuse("task_ended", "the task has ended; leave out taskId to start another")
            })
        };
        let live = self
            .find_live(admitted, id)
            .filter(|_| !task.status.state.is_terminal())
            .ok_or_else(ended)?;
        if !is_waiting(&task.status.state) {
            return Err(not_waiting());
        }
        live.mandate.receive(&turn.message).await?;
        let trail = live.mandate.trail.clone();
        let trail = Trail { simulated: trail.simulated || admitted.simulated(), ..trail };
        let entry =
            trail.entry(&self.admission(admitted, &mut delivery, (&trail.salt, None)).await?)?;
        let Delivery { turn, arrival, .. } = delivery;
        let (answer, answered) = oneshot::channel();
        live.follow_ups
            .send(FollowUp { turn, arrival, entry, answer })
            .await
            .map_err(|_| ended())?;
        answered.await.map_err(|_| ended())?
    }
}

/// Anonymous callers cannot be told apart, so one's id must not find another's task.
pub(super) fn deduplicates(admitted: &Admitted) -> bool {
    admitted.agent().config.deduplicates()
        && !admitted.caller().is_anonymous()
        && admitted.replay().is_none()
}

/// The message with which an agent answered instead of with a task.
fn direct_reply(task: &Task) -> Option<&Message> {
    task.status.message.as_ref().filter(|message| message.task_id.is_none())
}

fn checked(mut message: Message) -> Result<Message> {
    // Protobuf cannot tell an empty string from none.
    message.context_id = message.context_id.filter(|id| !id.is_empty());
    message.task_id = message.task_id.filter(|id| !id.is_empty());
    let ids = [Some(&message.message_id), message.context_id.as_ref(), message.task_id.as_ref()];
    let problem = if ids.iter().flatten().any(|id| !(1..=LONGEST_ID).contains(&id.len())) {
        format!("an id has 1 to {LONGEST_ID} bytes")
    } else if message.role != Role::User {
        "message.role must be ROLE_USER".into()
    } else if !(1..=MOST_PARTS).contains(&message.parts.len()) {
        format!("a message has 1 to {MOST_PARTS} parts")
    } else if message.reference_task_ids.as_ref().is_some_and(|all| all.len() > MOST_REFERENCES) {
        format!("a message refers to at most {MOST_REFERENCES} tasks")
    } else {
        return Ok(message);
    };
    Err(Refusal::invalid_params(problem))
}

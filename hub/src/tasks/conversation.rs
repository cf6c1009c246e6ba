//! Runs a task on an A2A agent, over as many turns as the agent and its caller take.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use a2a::TaskState;
use chrono::Utc;
use futures_util::stream::{self, StreamExt};
use lazaret_runtime::{Limit, Outcome};
use tokio::sync::{OwnedMutexGuard, OwnedSemaphorePermit, mpsc};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::ending::{Ending, Form};
use super::feed::{Item, is_waiting};
use super::line::Line;
use super::progress::{Before, Progress};
use super::relay::Relay;
use super::revival::Waiting;
use super::tenant::Tenant;
use super::weight::Weight;
use super::{FollowUp, Tasks, Turn};
use crate::agents::Observer;
use crate::governance::Turn as Place;
use crate::peer::{Answers, REFUSED, invalid};
use crate::refusal::{Kind, Refusal};

/// How long after a broken exchange the sandbox has to say that it ended, and why.
const LAST_WORD: Duration = Duration::from_millis(250);
/// All of a task's messages are held in memory while it lives.
const LARGEST_HISTORY: usize = 128 << 20;

struct Conversation<'a> {
    tenant: &'a Arc<Tenant>,
    progress: &'a mut Progress,
    inbox: mpsc::Receiver<FollowUp>,
    /// The agent's answer to the latest message.
    answers: &'a mut Answers,
    draining: &'a CancellationToken,
    /// What later messages have reserved.
    memory: Vec<OwnedSemaphorePermit>,
    /// Held for as long as its way out is open, if it must be alone in its sandbox.
    floor: Option<OwnedMutexGuard<()>>,
}

/// One message of the caller's, and the agent's work on it.
struct Exchange {
    unanswered: Arc<AtomicBool>,
    before: Option<Before>,
    running: Option<Place>,
    /// What is left of each clock. Only a new message winds them, so an agent cannot.
    work_left: Duration,
    wait_left: Duration,
    paused: bool,
}

/// How a conversation starts.
pub(super) enum Start {
    With(Box<Turn>, Observer),
    /// It was waiting for input when the hub last stopped, and has its line.
    Waiting(Box<Waiting>),
}

impl Tasks {
    /// Runs a task on an A2A agent until that or `stop` ends it. `None` if it is left waiting for a
    /// later hub.
    pub(super) async fn converse(
        &self,
        tenant: &Arc<Tenant>,
        (mut line, start): (Option<Line>, Start),
        progress: &mut Progress,
        inbox: mpsc::Receiver<FollowUp>,
        stop: impl Future<Output = Ending>,
    ) -> Option<Ending> {
        let mut answers = stream::empty().boxed();
        let conversation = Conversation {
            tenant,
            progress,
            inbox,
            answers: &mut answers,
            draining: &self.draining,
            memory: Vec::new(),
            floor: None,
        };
        let ending = tokio::select! {
            biased;
            ending = stop => ending,
            ending = conversation.run(start, &mut line) => ending,
        };
        let Some(line) = line else { return Some(ending) };
        let can_wait = progress.waiting.is_some() && progress.state() == TaskState::InputRequired;
        if can_wait && ending.code == "interrupted" {
            line.park();
            return None;
        }
        progress.used = line.used();
        if !ending.is_agents_own() {
            let suspect = ending.state == TaskState::Failed && ending.code != "input_timeout";
            let abandon =
                Box::pin(line.abandon(progress.counterpart.task.clone(), answers, suspect));
            match tenant.peer() {
                // Another hub has a receipt only once its own task has ended.
                Some(_) => {
                    progress.counterpart.task = abandon.await.or(progress.counterpart.task.take())
                }
                None => drop(self.running.spawn(abandon)),
            }
        }
        match tenant.agent.sandboxes() {
            None => Some(Box::pin(self.take_receipt(tenant, progress, ending)).await),
            Some(_) => Some(ending),
        }
    }
}

impl Conversation<'_> {
    /// Leaves its line in `line`, so that the agent can be told if the hub ends the task first.
    async fn run(mut self, start: Start, line: &mut Option<Line>) -> Ending {
        let talk = async {
            let limits = &self.tenant.agent.config.limits;
            let mut relay = Relay::new(limits.resolve().output);
            let (line, mut exchange) = match start {
                Start::With(first, observer) => {
                    self.let_out(&first).await?;
                    let opening = Line::open(self.tenant, self.progress, observer);
                    let mut opened = match self.tenant.agent.sandboxes() {
                        Some(_) => self.tenant.mandate.getting_a_sandbox(opening).await?,
                        None => opening.await?,
                    };
                    let running = self.turn(&mut opened).await?;
                    opened.approach().await?;
                    opened.set_terms(self.progress);
                    let entry =
                        self.progress.start_working(&opened.event(false)?, opened.facts()).await?;
                    opened.dispatched(entry);
                    // The operator may have put another machine in its place meanwhile.
                    if opened.work().await? {
                        Box::pin(self.reintroduce(&opened, &mut relay)).await?;
                    }
                    let line = line.insert(opened);
                    let exchange = self.begin(line, *first, None, running).await?;
                    (line, exchange)
                }
                Start::Waiting(waiting) => {
                    let waited = (Utc::now() - waiting.since).to_std().unwrap_or_default();
                    (relay.spent, relay.last_status) = (waiting.spent, waiting.last_status);
                    *self.answers = stream::pending().boxed();
                    let exchange = Exchange {
                        unanswered: Arc::default(),
                        before: None,
                        running: None,
                        work_left: Duration::ZERO,
                        wait_left: limits.input().saturating_sub(waited),
                        paused: true,
                    };
                    (line.as_mut().ok_or_else(Ending::interrupted)?, exchange)
                }
            };
            loop {
                if let Some(follow_up) = self.step(line, &mut relay, &mut exchange).await?
                    && let Some(next) =
                        Box::pin(self.follow_up(line, &mut relay, &mut exchange, follow_up)).await?
                {
                    exchange = next;
                }
            }
        };
        let Err::<std::convert::Infallible, Ending>(ending) = talk.await;
        ending
    }

    /// The sandbox comes first: the turns of tasks that already have one may be what frees it.
    async fn turn(&mut self, line: &mut Line) -> Result<Place, Refusal> {
        line.wake().await?;
        self.take_floor(line).await;
        Ok(self.tenant.agent.turns.take(self.tenant.mandate.partner()).await)
    }

    async fn take_floor(&mut self, line: &Line) {
        if self.floor.is_none() {
            self.floor = line.floor().await;
        }
    }

    /// A message to a remote agent leaves the hub.
    async fn let_out(&mut self, turn: &Turn) -> Result<(), Refusal> {
        if self.tenant.agent.sandboxes().is_some() {
            return Ok(());
        }
        Box::pin(self.tenant.mandate.dispatch(turn.described())).await
    }

    async fn begin(
        &mut self,
        line: &Line,
        mut turn: Turn,
        before: Option<Before>,
        running: Place,
    ) -> Result<Exchange, Refusal> {
        let (limits, unanswered) = (&self.tenant.agent.config.limits, turn.unanswered.clone());
        self.memory.extend(turn.memory.take());
        self.tenant.mandate.start_clock(limits.resolve().timeout);
        *self.answers = line.send(turn, self.progress).await?;
        let (work_left, wait_left) = (limits.resolve().timeout, limits.input());
        Ok(Exchange {
            unanswered,
            before,
            running: Some(running),
            work_left,
            wait_left,
            paused: false,
        })
    }

    /// Handles whatever happens next. A caller's message is handed back.
    async fn step(
        &mut self,
        line: &mut Line,
        relay: &mut Relay,
        exchange: &mut Exchange,
    ) -> Result<Option<FollowUp>, Ending> {
        let (waiting, start) = (is_waiting(&self.progress.state()), Instant::now());
        let left = if waiting { exchange.wait_left } else { exchange.work_left };
        let mut follow_up = None;
        // An agent may stop waiting for input by itself, and its last save is then out of date.
        let is_open = self.progress.state() != TaskState::InputRequired;
        if !is_open {
            self.floor = None;
        } else if exchange.running.is_none() {
            self.take_floor(line).await;
            if !waiting {
                exchange.running = Some(self.turn(line).await?);
            }
        }
        if is_open {
            line.work().await?;
        }
        let mandate = self.tenant.mandate.clone();
        let mut held = mandate.held();
        let ticks = waiting || held.borrow_and_update().is_empty();
        tokio::select! {
            biased;
            () = sleep(left), if ticks => return Err(self.out_of_time(waiting)),
            _ = held.changed() => {}
            () = mandate.cpu_is_due(), if is_open => {
                mandate.charge_cpu(line.used().and_then(|used| used.cpu_us).unwrap_or(0))?;
            }
            () = self.draining.cancelled(), if waiting => return Err(Ending::interrupted()),
            Some(message) = self.inbox.recv() => follow_up = Some(message),
            answer = self.answers.next() => match answer {
                Some(Ok(event)) => relay.take(event, line, self.progress).await?,
                Some(Err(refusal)) => Box::pin(self.failure(line, relay, exchange, refusal)).await?,
                None => self.silence(line, exchange)?,
            },
            ending = line.broken(waiting) => return Err(ending),
        }
        if ticks {
            *(if waiting { &mut exchange.wait_left } else { &mut exchange.work_left }) =
                left.saturating_sub(start.elapsed());
        }
        match self.progress.state() {
            TaskState::InputRequired => self.pause(exchange),
            // The agent's own stream says whether it will go on by itself.
            TaskState::AuthRequired => exchange.running = None,
            _ => exchange.paused = false,
        }
        Ok(follow_up)
    }

    fn pause(&self, exchange: &mut Exchange) {
        exchange.running = None;
        if !std::mem::replace(&mut exchange.paused, true) {
            self.progress.feed.publish(Item::Paused, |_| ());
        }
    }

    fn out_of_time(&self, waiting: bool) -> Ending {
        let limits = &self.tenant.agent.config.limits;
        if waiting {
            let text = format!(
                "the task waited for its caller longer than {:?} (limits.input)",
                limits.input()
            );
            return Ending::failed("input_timeout", text);
        }
        Outcome::LimitExceeded(Limit::Time(limits.resolve().timeout)).into()
    }

    /// The agent's answer has ended before its task. Unless it waits for input, it is polled.
    fn silence(&mut self, line: &Line, exchange: &mut Exchange) -> Result<(), Ending> {
        let state = self.progress.state();
        if is_waiting(&state) {
            self.pause(exchange);
        }
        *self.answers = match &self.progress.counterpart.task {
            _ if state == TaskState::InputRequired => stream::pending().boxed(),
            Some(task) => line.poll(task)?,
            None => return Err(invalid("it is empty").into()),
        };
        Ok(())
    }

    async fn failure(
        &mut self,
        line: &mut Line,
        relay: &mut Relay,
        exchange: &mut Exchange,
        refusal: Refusal,
    ) -> Result<(), Ending> {
        if refusal.code == REFUSED && self.progress.feed.is_pending() {
            let Some(before) = exchange.before.take() else {
                let form = if exchange.unanswered.swap(false, Ordering::Relaxed) {
                    Form::Refusal(Box::new(refusal.clone()))
                } else {
                    Form::Task
                };
                return Err(Ending { state: TaskState::Rejected, form, ..refusal.into() });
            };
            if before.status.state == TaskState::InputRequired {
                relay.rest(line, self.progress).await;
            }
            self.progress.take_back(before, refusal).await?;
            return self.silence(line, exchange);
        }
        if refusal.kind != Kind::Busy {
            return Err(refusal.into());
        }
        match timeout(LAST_WORD, line.broken(false)).await {
            Ok(ending) => Err(ending),
            // The agent has the message, so a lost connection loses nothing.
            Err(_) if !self.progress.feed.is_pending() => self.silence(line, exchange),
            Err(_) => Err(refusal.into()),
        }
    }

    /// Takes the caller's next message, if the task is waiting for one.
    async fn follow_up(
        &mut self,
        line: &mut Line,
        relay: &mut Relay,
        exchange: &mut Exchange,
        follow_up: FollowUp,
    ) -> Result<Option<Exchange>, Ending> {
        let FollowUp { turn, arrival, entry, answer } = follow_up;
        let claimed = arrival.identity.as_ref().map(|(id, _)| (arrival.scope.clone(), id.clone()));
        let (state, held) = self
            .progress
            .feed
            .read(|task| (task.status.state.clone(), Weight::of(&task.history).memory));
        let received = if !is_waiting(&state) {
            Err(super::not_waiting())
        } else if held + Weight::of(&turn.message).memory > LARGEST_HISTORY {
            Err(Kind::TooLarge
                .refuse("history_too_large", "a task's messages may have 128 MiB in all"))
        } else {
            self.progress.receive(turn.message.clone(), arrival, entry).await
        };
        let doubt = received.as_ref().err().filter(|it| it.code == "store_unavailable").cloned();
        let (before, subscribed) = match received {
            Ok(before) => (Some(before), Ok(self.progress.feed.subscribe(Clone::clone))),
            Err(refusal) => (None, Err(refusal)),
        };
        // A sender that has hung up changes nothing.
        let _ = answer.send(subscribed);
        // A commit whose answer was lost has taken the message's id, so no retry would deliver it.
        while let Some((refusal, (scope, id))) = doubt.as_ref().zip(claimed.as_ref()) {
            match self.progress.store.first_use(scope, id).await {
                Ok(Some(_)) => return Err(refusal.clone().into()),
                Ok(None) => break,
                Err(_) => tokio::time::sleep(std::time::Duration::from_secs(1)).await,
            }
        }
        let Some(before) = before else { return Ok(None) };
        self.let_out(&turn).await?;
        let running = match self.turn(line).await {
            // The message has reached nothing, so the task can go on waiting.
            Err(refusal) if refusal.kind == Kind::Busy => {
                relay.rest(line, self.progress).await;
                self.progress.take_back(before, refusal).await?;
                exchange.paused = false;
                self.pause(exchange);
                return Ok(None);
            }
            running => running?,
        };
        (relay.resting, relay.waiting_since) = (Some(state), None);
        if line.work().await? {
            self.reintroduce(line, relay).await?;
        }
        // An agent that does not stream is asked to wait, so its answer is never the old status.
        relay.last_status.take_if(|_| !line.streams());
        Ok(Some(self.begin(line, turn, Some(before), running).await?))
    }

    /// Logs where the task goes now. A program that has started afresh, or has been rolled back, may
    /// not know the task: the message then starts a new one of its own, in the same context.
    async fn reintroduce(&mut self, line: &Line, relay: &mut Relay) -> Result<(), Ending> {
        let theirs = &mut self.progress.counterpart.task;
        if let Some(task) = theirs.as_ref().filter(|_| line.is_sandboxed()) {
            relay.last_status = line.recall(task).await?;
            if theirs.take_if(|_| relay.last_status.is_none()).is_some() {
                self.tenant.mandate.forget_since(chrono::DateTime::UNIX_EPOCH);
            }
        }
        let entry = self.progress.trail.entry(&line.event(theirs.is_none())?)?;
        Ok(self.progress.store.log(entry).await?)
    }
}

//! Starts, reads, resumes and cancels runs.

use std::time::Duration;

use a2a::{Message, Role, SendMessageResponse, StreamResponse, Task};
use axum::Json;
use axum::extract::{Path, Request, State};
use axum::response::sse::Event;
use axum::response::{IntoResponse, Response};
use futures_util::stream::{self, StreamExt};
use http::{StatusCode, header};
use serde::Deserialize;
use serde_json::{Value, json};
use uuid::Uuid;

use super::events::Narration;
use super::parts::MessagePart;
use super::run::{output, run};
use super::{Answer, Failure};
use crate::admission::Admitted;
use crate::protocols::a2a::{check_content_type, event_stream, parse};
use crate::protocols::incoming::{Audience, Incoming};
use crate::protocols::{Front, plain};
use crate::refusal::{Kind, Refusal, Result};
use crate::tasks::{belongs_to, is_settled, not_found};

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Mode {
    #[default]
    Sync,
    Async,
    Stream,
}

#[derive(Deserialize)]
struct Said {
    parts: Vec<MessagePart>,
}

#[derive(Deserialize)]
struct Creation {
    session_id: Option<String>,
    session: Option<Session>,
    input: Vec<Said>,
    #[serde(default)]
    mode: Mode,
}

#[derive(Deserialize)]
struct Session {
    id: String,
    #[serde(default)]
    history: Vec<String>,
    state: Option<String>,
}

#[derive(Deserialize)]
struct Resumption {
    await_resume: Resume,
    #[serde(default)]
    mode: Mode,
}

#[derive(Deserialize)]
struct Resume {
    message: Said,
}

/// An admitted request about runs.
struct Exchange {
    front: Front,
    admitted: Admitted,
    request: Incoming,
}

pub(super) async fn create(State(front): State<Front>, request: Request) -> Answer {
    let request = Incoming::read(&front, Audience::AnyAgent, request).await?;
    let body = body(&request)?;
    let name = body.get("agent_name").and_then(Value::as_str);
    let name = name.ok_or_else(|| Refusal::invalid_params("name the agent in `agent_name`"))?;
    let agent = front.site.agent(name)?;
    let admitted = request.admit(&front, agent).await?;

    let Creation { session_id, session, input, mode } =
        serde_json::from_value(body).map_err(Refusal::invalid_params)?;
    let message = Message { context_id: Some(context(session_id, session)?), ..message(input)? };
    Ok(Exchange { front, admitted, request }.send(message, mode, None).await?)
}

pub(super) async fn resume(
    State(front): State<Front>,
    Path(id): Path<String>,
    request: Request,
) -> Answer {
    let exchange = Exchange::about(front, &id, request).await?;
    let known = output(&exchange.task(&id).await?).count();
    let Resumption { await_resume, mode } =
        serde_json::from_value(body(&exchange.request)?).map_err(Refusal::invalid_params)?;
    let message = Message { task_id: Some(id), ..message(vec![await_resume.message])? };
    Ok(exchange.send(message, mode, Some(known)).await?)
}

pub(super) async fn read(
    State(front): State<Front>,
    Path(id): Path<String>,
    request: Request,
) -> Answer {
    let exchange = Exchange::about(front, &id, request).await?;
    Ok(exchange.show(StatusCode::OK, &exchange.task(&id).await?))
}

pub(super) async fn cancel(
    State(front): State<Front>,
    Path(id): Path<String>,
    request: Request,
) -> Answer {
    let exchange = Exchange::about(front, &id, request).await?;
    let task = exchange.front.hub.tasks.cancel(&exchange.admitted, &id).await?;
    Ok(exchange.show(StatusCode::ACCEPTED, &task))
}

/// The hub keeps a task and not its events, so these are the ones that would lead to it.
pub(super) async fn history(
    State(front): State<Front>,
    Path(id): Path<String>,
    request: Request,
) -> Answer {
    let exchange = Exchange::about(front, &id, request).await?;
    let task = exchange.task(&id).await?;
    let mut narration = Narration::new(exchange.agent(), &task, 0);
    let events = [vec![narration.created()], narration.catch_up(&task)].concat();
    Ok(Json(json!({ "events": events })).into_response())
}

impl Exchange {
    /// Admits a request to the agent that a run's id belongs to.
    async fn about(front: Front, id: &str, request: Request) -> Result<Self> {
        let agent = front.site.agents().find(|agent| belongs_to(id, &agent.name));
        let agent = agent.ok_or_else(|| not_found(id))?;
        let request = Incoming::read(&front, Audience::Agent(agent), request).await?;
        let admitted = request.admit(&front, agent).await?;
        Ok(Self { front, admitted, request })
    }

    fn agent(&self) -> &str {
        &self.admitted.agent().name
    }

    async fn task(&self, id: &str) -> Result<Task> {
        self.front.hub.tasks.get(&self.admitted, id, Some(0)).await
    }

    fn show(&self, status: StatusCode, task: &Task) -> Response {
        (status, [("run-id", task.id.clone())], Json(run(self.agent(), task))).into_response()
    }

    /// `known` is how many parts a run that is being resumed already had.
    async fn send(self, message: Message, mode: Mode, known: Option<usize>) -> Result<Response> {
        let (tasks, admitted) = (&self.front.hub.tasks, &self.admitted);
        let (message_id, context) = (message.message_id.clone(), message.context_id.clone());
        let id = match plain::submit(&self.front, admitted, &self.request, message).await? {
            SendMessageResponse::Task(Task { id, .. })
            | SendMessageResponse::Message(Message { task_id: Some(id), .. }) => id,
            SendMessageResponse::Message(_) => {
                tasks.started_by(admitted, context, &message_id).await?
            }
        };
        Ok(match mode {
            Mode::Async => self.show(StatusCode::ACCEPTED, &self.task(&id).await?),
            Mode::Sync => {
                self.show(StatusCode::OK, &tasks.settled(admitted, &id, Duration::MAX).await?)
            }
            Mode::Stream => {
                ([("run-id", id.clone())], self.stream(id, known).await?).into_response()
            }
        })
    }

    async fn stream(self, id: String, known: Option<usize>) -> Result<Response> {
        let (task, rest) = self.front.hub.tasks.watch(&self.admitted, &id).await?;
        let mut narration = Narration::new(self.agent(), &task, known.unwrap_or(0));
        let mut first = Vec::from_iter(known.is_none().then(|| narration.created()));
        first.extend(narration.catch_up(&task));

        let Self { front, admitted, .. } = self;
        let state = (!is_settled(&task.status.state)).then_some((front, admitted, rest, narration));
        let later = stream::unfold(state, async |state| {
            let (front, admitted, mut rest, mut narration) = state?;
            let last = match rest.next().await?.as_deref() {
                Ok(StreamResponse::StatusUpdate(update)) if is_settled(&update.status.state) => {
                    let task = front.hub.tasks.get(&admitted, &update.task_id, Some(0)).await;
                    task.map(|task| Task { status: update.status.clone(), ..task })
                }
                Ok(event) => {
                    return Some((
                        narration.follow(event),
                        Some((front, admitted, rest, narration)),
                    ));
                }
                Err(refusal) => Err(refusal.clone()),
            };
            let events = last.map(|task| narration.close(&task)).unwrap_or_else(|refusal| {
                let error = Failure(refusal).body(StatusCode::INTERNAL_SERVER_ERROR);
                vec![json!({ "type": "error", "error": error })]
            });
            Some((events, None))
        });
        let events = stream::iter([first]).chain(later).flat_map(stream::iter);
        Ok(event_stream(events.map(|event| Event::default().json_data(event))))
    }
}

/// The SDK sends no `Content-Type`. So can a web page, without asking first, but it sends `Origin`.
fn body(request: &Incoming) -> Result<Value> {
    if [header::CONTENT_TYPE, header::ORIGIN].iter().any(|name| request.headers.contains_key(name))
    {
        check_content_type(request)?;
    }
    parse(&request.body)
}

/// ACP's input is a list of messages, and a task takes one.
fn message(input: Vec<Said>) -> Result<Message> {
    let parts = input.into_iter().flat_map(|said| said.parts).map(MessagePart::into_part);
    let parts = parts.filter_map(Result::transpose).collect::<Result<_>>()?;
    Ok(Message { message_id: Uuid::new_v4().to_string(), ..Message::new(Role::User, parts) })
}

fn context(id: Option<String>, session: Option<Session>) -> Result<String> {
    if session.as_ref().is_some_and(|given| !given.history.is_empty() || given.state.is_some()) {
        let message = "the hub fetches no session's history or state; send the messages in `input`";
        return Err(Kind::Unsupported.refuse("session_not_portable", message));
    }
    let given = id.into_iter().chain(session.map(|session| session.id));
    let given: Result<Vec<_>, _> = given.map(|id| Uuid::try_parse(&id)).collect();
    match given.map_err(|_| Refusal::invalid_params("a session's id must be a UUID"))?[..] {
        [] => Ok(Uuid::new_v4().to_string()),
        [one, other] if one != other => {
            Err(Refusal::invalid_params("`session_id` is not the id of `session`"))
        }
        [id, ..] => Ok(id.to_string()),
    }
}

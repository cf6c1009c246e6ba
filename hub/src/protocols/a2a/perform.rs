//! The one way from a parsed call, in any binding, through admission to its answer.

use std::sync::Arc;
use std::time::Duration;

use a2a::{
    AgentCard, ListTaskPushNotificationConfigsResponse, ListTasksResponse, SendMessageRequest,
    SendMessageResponse, Task, TaskPushNotificationConfig,
};
use axum::extract::Request;
use axum::response::Response;
use futures_util::stream::{self, StreamExt};
use http::HeaderValue;

use super::{Call, Version, cards, directory, receipts};
use crate::admission::{Admitted, wire};
use crate::agents::card::RECEIPT_EXTENSION;
use crate::agents::{Agent, Observer, card};
use crate::protocols::Front;
use crate::protocols::incoming::{Audience, Incoming};
use crate::push::{Webhook, Webhooks};
use crate::refusal::{Kind, Refusal, Result};
use crate::tasks::{Events, Sent};

const EXTENSION_HEADERS: [&str; 2] = ["a2a-extensions", "x-a2a-extensions"];
/// How long a stream's head waits for its first event, so that a refusal is a plain error.
const FIRST_EVENT: Duration = Duration::from_secs(5);

pub(super) enum Answer {
    Sent(SendMessageResponse),
    Task(Task),
    Tasks(ListTasksResponse),
    Webhook(TaskPushNotificationConfig),
    Webhooks(ListTaskPushNotificationConfigsResponse),
    Card(AgentCard),
    Done,
}

pub(super) enum Reply {
    One(Box<Answer>),
    Stream(Events),
}

/// One request, and what its response's headers must say whether or not it succeeds.
pub(super) struct Exchange {
    pub(super) front: Front,
    /// From the path, or else from the request's `tenant`.
    agent: Option<Arc<Agent>>,
    pub(super) version: Version,
    activated: Vec<String>,
    must_attest: bool,
}

impl Exchange {
    pub(super) fn new(front: Front) -> Self {
        Self {
            front,
            agent: None,
            version: Version::Current,
            activated: Vec::new(),
            must_attest: false,
        }
    }

    pub(super) async fn read(&mut self, agent: Option<&str>, request: Request) -> Result<Incoming> {
        self.agent = agent.map(|name| self.front.site.agent(name).cloned()).transpose()?;
        let audience = self.agent.as_deref().map_or(Audience::AnyAgent, Audience::Agent);
        Incoming::read(&self.front, audience, request).await
    }

    /// Admission comes first, so that a stranger learns nothing from how its call is refused.
    pub(super) async fn perform(
        &mut self,
        request: &Incoming,
        tenant: Option<&str>,
        call: Result<Call>,
    ) -> Result<Reply> {
        let (Front { hub, site }, tenant) =
            (&self.front, tenant.filter(|tenant| !tenant.is_empty()));
        if self.agent.is_none() {
            self.agent = tenant.map(|name| site.agent(name).cloned()).transpose()?;
        }
        let Some(agent) = &self.agent else {
            return directory::perform(&self.front, request, call).await;
        };
        let admitted = match &request.sandbox {
            Some(from) => {
                let admitted = Box::pin(hub.admission.admit_call(site, agent, from.parent.clone()));
                let trace = crate::telemetry::trace::Context::of(&request.headers);
                admitted.await.map(|admitted| admitted.traced(trace))
            }
            None => request.admit(&self.front, agent).await,
        };
        self.must_attest = admitted.as_ref().is_err_and(|refusal| refusal.code.contains("attest"));
        let (admitted, call) = (admitted?, call?);
        if tenant.is_some_and(|tenant| tenant != agent.name) {
            return Err(Refusal::invalid_params("`tenant` names another agent than the URL does"));
        }
        let reply = self.answer(&admitted, request, call).await?;
        if admitted.receipt_url("").is_none()
            || !asked_for(request).any(|uri| uri == RECEIPT_EXTENSION)
        {
            return Ok(reply);
        }
        self.activated.push(RECEIPT_EXTENSION.into());
        Ok(Box::pin(receipts::attach(self.front.hub.catalog.clone(), reply)).await)
    }

    async fn answer(
        &mut self,
        admitted: &Admitted,
        request: &Incoming,
        call: Call,
    ) -> Result<Reply> {
        let Front { hub, site } = &self.front;
        let (tasks, webhooks) = (&hub.tasks, Webhooks::of(hub, site, admitted));
        let answer = match call {
            Call::Send { request: send, stream } => {
                return self.send(admitted, request, *send, stream).await;
            }
            Call::Subscribe(id) => return tasks.subscribe(admitted, &id).await.map(Reply::Stream),
            Call::Get { id, history } => Answer::Task(tasks.get(admitted, &id, history).await?),
            Call::List(list) => Answer::Tasks(tasks.list(admitted, list).await?),
            Call::Cancel(id) => Answer::Task(tasks.cancel(admitted, &id).await?),
            Call::SetWebhook(config) => Answer::Webhook(webhooks?.set(self.webhook(config)).await?),
            Call::GetWebhook { task, id } => Answer::Webhook(webhooks?.get(&task, &id).await?),
            Call::ListWebhooks(list) => Answer::Webhooks(webhooks?.page(list).await?),
            Call::DeleteWebhook { task, id } => {
                webhooks?.delete(&task, &id).await.map(|()| Answer::Done)?
            }
            Call::ExtendedCard => Answer::Card(cards::extended(&self.front, admitted).await?),
        };
        Ok(Reply::One(Box::new(answer)))
    }

    fn webhook(&self, config: TaskPushNotificationConfig) -> Webhook {
        Webhook::new(config, self.version == Version::Legacy)
    }

    async fn send(
        &mut self,
        admitted: &Admitted,
        request: &Incoming,
        mut send: SendMessageRequest,
        stream: bool,
    ) -> Result<Reply> {
        self.activated = activate(admitted.agent(), request).await?;
        let Front { hub, site } = &self.front;
        let config =
            send.configuration.as_mut().and_then(|c| c.task_push_notification_config.take());
        let webhook = config
            .map(|config| Webhooks::of(hub, site, admitted)?.seal(&mut self.webhook(config)))
            .transpose()?;
        let extensions = self.activated.clone();
        let sent = Sent {
            request: send,
            received: &request.body,
            extensions,
            webhook,
            observer: request.sandbox.as_ref().map_or(Observer::Console, |it| it.observer.clone()),
        };
        if !stream {
            return Ok(Reply::One(Box::new(Answer::Sent(hub.tasks.send(admitted, sent).await?))));
        }
        let mut events = hub.tasks.stream(admitted, sent).await?;
        let first =
            tokio::time::timeout(FIRST_EVENT, events.next()).await.ok().flatten().transpose()?;
        Ok(Reply::Stream(stream::iter(first.map(Ok)).chain(events).boxed()))
    }

    /// Adds the headers that every binding shares.
    pub(super) fn finish(self, mut response: Response) -> Response {
        let [current, legacy] = EXTENSION_HEADERS;
        let extensions = if self.version == Version::Legacy { legacy } else { current };
        let attest_for = self.agent.filter(|_| self.must_attest).map(|agent| agent.name.clone());
        for (name, value) in [
            (extensions, self.activated.join(",")),
            (wire::ATTEST_FOR, attest_for.unwrap_or_default()),
        ] {
            if let Some(value) = HeaderValue::try_from(value).ok().filter(|value| !value.is_empty())
            {
                response.headers_mut().insert(name, value);
            }
        }
        response
    }
}

fn asked_for(request: &Incoming) -> impl Iterator<Item = &str> {
    let lines = EXTENSION_HEADERS.into_iter().flat_map(|name| request.headers.get_all(name));
    lines.filter_map(|line| line.to_str().ok()).flat_map(|line| line.split(',')).map(str::trim)
}

/// The agent's extensions that the request asks for, which must include the required ones.
pub(in crate::protocols) async fn activate(
    agent: &Agent,
    request: &Incoming,
) -> Result<Vec<String>> {
    let asked: Vec<_> = asked_for(request).collect();
    let (profile, mut activated) = (agent.profile().await?, Vec::new());
    for extension in profile
        .iter()
        .flat_map(|profile| card::extensions_of(profile.extended.as_ref().unwrap_or(&profile.card)))
    {
        if asked.contains(&extension.uri.as_str()) {
            activated.push(extension.uri.clone());
        } else if extension.required == Some(true) {
            let message = format!(
                "the agent requires the extension {}; name it in A2A-Extensions",
                extension.uri
            );
            return Err(Kind::ExtensionRequired.refuse("extension_required", message));
        }
    }
    Ok(activated)
}

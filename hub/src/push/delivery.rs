//! Delivers the outbox: in order for each webhook, at least once, and signed.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use a2a::{StreamResponse, Task, TaskArtifactUpdateEvent};
use chrono::Utc;
use http::{HeaderValue, Method, StatusCode, header};
use lazaret_identity::request_signature;
use lazaret_identity::vouch::Purpose;
use serde_json::json;
use tokio::sync::watch;
use tokio::task::JoinSet;
use url::Url;

use super::{TOKEN_HEADER, Webhook};
use crate::admission::Hearing;
use crate::agents::Site;
use crate::hub::Hub;
use crate::legacy::{self, To};
use crate::log::{Digest, Event};
use crate::refusal::{Refusal, Result};
use crate::store::{Detail, Owed};

const AT_ONCE: usize = 64;
/// So that one partner's slow receivers leave room for the others.
const AT_ONCE_PER_PARTNER: usize = 8;
const DEADLINE: Duration = Duration::from_secs(15);
/// The pauses double from one second, so the last attempt is about two hours after the first.
const MOST_ATTEMPTS: u32 = 14;
const AFTER_FAULT: Duration = Duration::from_secs(1);

/// Delivers for as long as it is polled.
pub(crate) async fn deliver(hub: Arc<Hub>, site: watch::Receiver<Arc<Site>>) {
    let (mut sending, mut busy) = (JoinSet::new(), HashMap::<_, (i64, String)>::new());
    loop {
        let heads = hub.store.outbox_heads(2 * AT_ONCE_PER_PARTNER as u32).await;
        // A replica that is lost leaves its notifications to the others, and tells nobody.
        let mut pause = if heads.is_ok() && !hub.store.is_shared() {
            Duration::from_hours(1)
        } else {
            AFTER_FAULT
        };
        for (number, partner, due) in heads.unwrap_or_default() {
            let theirs = busy.values().filter(|(_, other)| *other == partner).count();
            let taken = busy.values().any(|(other, _)| *other == number);
            if let Ok(wait) = (due - Utc::now()).to_std() {
                pause = pause.min(wait);
            } else if !taken && theirs < AT_ONCE_PER_PARTNER && busy.len() < AT_ONCE {
                let (hub, site) = (hub.clone(), site.borrow().clone());
                let attempt = async move {
                    // The fault has been reported, and the notification is still owed.
                    if attempt(&hub, &site, number).await.is_err() {
                        tokio::time::sleep(AFTER_FAULT).await;
                    }
                };
                busy.insert(sending.spawn(attempt).id(), (number, partner));
            }
        }
        tokio::select! {
            () = hub.store.notification_queued() => {}
            () = tokio::time::sleep(pause) => {}
            Some(done) = sending.join_next_with_id() => {
                busy.remove(&done.map_or_else(|error| error.id(), |(id, ())| id));
            }
        }
    }
}

async fn attempt(hub: &Hub, site: &Site, number: i64) -> Result<()> {
    let Some(owed) = hub.store.take_owed(number).await? else { return Ok(()) };
    let give_up = async || {
        tracing::warn!(task = owed.trail.task, "a webhook's notifications are given up");
        hub.store.settle_notification(number, true).await
    };
    let Ok(webhook) = Webhook::unseal(hub, &owed.scope, &owed.webhook) else {
        return give_up().await;
    };
    if owed.attempts >= MOST_ATTEMPTS {
        return give_up().await;
    }
    let retry_at = Utc::now() + Duration::from_secs(1 << owed.attempts);
    let hearing = match hub.admission.hearing(&site.config, &owed.scope.agent, &webhook.pass).await
    {
        Ok(hearing) => hearing,
        // The caller's status is unknown or suspended, so nothing is sent and the attempt is used up.
        Err(_) => return hub.store.attempt_notification(owed.number, retry_at, None).await,
    };
    let mut url = Url::parse(&webhook.config.url).map_err(Refusal::internal)?;
    url.set_fragment(None);
    let mut content = match hearing {
        Hearing::Nothing => return give_up().await,
        Hearing::StatesOnly => None,
        Hearing::Everything => Some(body(hub, &owed, webhook.legacy).await?),
    };
    // After the content has been read, so that every label which it may carry is known.
    if let Some(Some(_)) = content
        && !hub.governor.disclose_by_push(&site.config, &owed.trail, &url).await?
    {
        content = None;
    }
    let body = match content {
        Some(body) => body,
        None => bare_state(hub, &owed, webhook.legacy).await?,
    };
    let Some(body) = body else { return hub.store.settle_notification(number, false).await };

    // A webhook's path is often its secret, so only its origin is logged.
    let origin = url.origin().ascii_serialization();
    let event = Event::Push {
        origin: &origin,
        attempt: owed.attempts + 1,
        content: Digest::of(&owed.trail.salt, &body),
    };
    hub.store.attempt_notification(owed.number, retry_at, Some(owed.trail.entry(&event)?)).await?;

    let mut headers = webhook.credentials().unwrap_or_default();
    let media_type = if webhook.legacy { "application/json" } else { "application/a2a+json" };
    headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(media_type));
    let target = url.as_str().parse().map_err(Refusal::internal)?;
    let unsigned = request_signature::Request {
        method: &Method::POST,
        target: &target,
        headers: &headers,
        body: &body,
    };
    let headers = request_signature::sign(
        unsigned,
        &["authorization", TOKEN_HEADER],
        &[&hub.keys.current(Purpose::Requests)],
        Utc::now(),
    );
    let request =
        lazaret_net::Request::new(Method::POST, url).headers(headers.map_err(Refusal::internal)?);
    let settled = match site
        .untrusted
        .send(request.body(body).timeout(DEADLINE).max_bytes(u64::MAX).no_redirects())
        .await
    {
        Ok(reply) => {
            let status = reply.status();
            !status.is_server_error()
                && ![StatusCode::REQUEST_TIMEOUT, StatusCode::TOO_MANY_REQUESTS].contains(&status)
        }
        Err(error) => {
            tracing::warn!(
                task = owed.trail.task,
                origin,
                code = error.code(),
                "a notification was not delivered"
            );
            matches!(error, lazaret_net::Error::PrivateAddress { .. })
        }
    };
    if settled { hub.store.settle_notification(number, false).await } else { Ok(()) }
}

/// A2A 1.0 sends each event. 0.3 sends the whole task, so its artifacts need no notice of their own.
async fn body(hub: &Hub, owed: &Owed, legacy: bool) -> Result<Option<Vec<u8>>> {
    let read = async |detail| hub.store.task(&owed.scope, &owed.trail.task, detail).await;
    let event = match (owed.artifact, legacy) {
        (None, false) => return Ok(owed.event.clone().map(String::into_bytes)),
        (Some(_), true) => None,
        (None, true) => read(Detail::ALL)
            .await?
            .map(|task| legacy::event(json!(StreamResponse::Task(task)), To::Legacy)),
        (Some(position), false) => {
            let artifact = hub.store.artifact(&owed.trail.task, position).await?;
            read(Detail::NONE).await?.zip(artifact).map(|(task, artifact)| {
                let (task_id, context_id, append) = (task.id, task.context_id, Some(false));
                let event = TaskArtifactUpdateEvent {
                    task_id,
                    context_id,
                    artifact,
                    append,
                    last_chunk: None,
                    metadata: None,
                };
                json!(StreamResponse::ArtifactUpdate(event))
            })
        }
    };
    Ok(event.map(|event| event.to_string().into_bytes()))
}

/// The task's present state with nothing that its agent said, for a webhook that may not be told more.
async fn bare_state(hub: &Hub, owed: &Owed, legacy: bool) -> Result<Option<Vec<u8>>> {
    let task = hub.store.task(&owed.scope, &owed.trail.task, Detail::NONE).await?;
    Ok(task.filter(|_| owed.artifact.is_none()).map(|mut task| {
        task.status.message = None;
        let event = json!(StreamResponse::Task(Task { metadata: None, ..task }));
        if legacy { legacy::event(event, To::Legacy) } else { event }.to_string().into_bytes()
    }))
}

//! What ANP and ACP share: each sends a message with no options, and describes an agent from its card.

use a2a::{AgentCard, Message, SendMessageConfiguration, SendMessageRequest, SendMessageResponse};
use serde_json::Value;

use super::Front;
use super::a2a::activate;
use super::incoming::Incoming;
use crate::admission::Admitted;
use crate::agents::{Agent, Observer, card};
use crate::peer::Profile;
use crate::refusal::Result;
use crate::tasks::{PROVENANCE_EXTENSION, Sent};

/// Sends a message, without waiting for the task's end.
pub(super) async fn submit(
    front: &Front,
    admitted: &Admitted,
    request: &Incoming,
    message: Message,
) -> Result<SendMessageResponse> {
    let configuration = Some(SendMessageConfiguration {
        accepted_output_modes: None,
        task_push_notification_config: None,
        history_length: Some(0),
        return_immediately: Some(true),
    });
    let sent = Sent {
        request: SendMessageRequest { message, configuration, metadata: None, tenant: None },
        received: &request.body,
        extensions: activate(admitted.agent(), request).await?,
        webhook: None,
        observer: Observer::Console,
    };
    front.hub.tasks.send(admitted, sent).await
}

pub(super) fn public_card(front: &Front, agent: &Agent, own: Option<&Profile>) -> AgentCard {
    card::for_agent(&front.site, &front.hub.keys.did, agent, own.map(|own| &own.card), None)
}

/// A task's place in the log.
pub(super) fn provenance(task: &a2a::Task) -> Option<&Value> {
    task.metadata.as_ref()?.get(PROVENANCE_EXTENSION)
}

/// The stable code with which the hub ended a task.
pub(super) fn ending_code(task: &a2a::Task) -> Option<&str> {
    task.status
        .message
        .as_ref()?
        .metadata
        .as_ref()?
        .get(PROVENANCE_EXTENSION)?
        .get("code")?
        .as_str()
}

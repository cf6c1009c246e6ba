//! What ANP and ACP share: each sends a message with no options, and describes an agent from its card.

use a2a::{AgentCard, Message, SendMessageConfiguration, SendMessageRequest, SendMessageResponse};

use super::Front;
use super::a2a::activate;
use super::incoming::Incoming;
use crate::admission::Admitted;
use crate::agents::{Agent, Observer, card};
use crate::peer::Profile;
use crate::refusal::Result;
use crate::tasks::Sent;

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

//! Puts a task's receipt in the answer that tells of its end, for a caller that activates the extension.

use std::sync::Arc;

use a2a::{Message, SendMessageResponse, StreamResponse, Task};
use futures_util::StreamExt;

use super::{Answer, Reply};
use crate::agents::card::RECEIPT_EXTENSION;
use crate::log::{Catalog, Reader};
use crate::tasks::{Metadata, task_of_reply};

/// The id of a task that has ended, and where its receipt goes.
type Place<'a> = Option<(String, &'a mut Metadata)>;

fn in_task(task: &mut Task) -> Place<'_> {
    task.status.state.is_terminal().then(|| (task.id.clone(), &mut task.metadata))
}

fn in_reply(reply: &mut Message) -> Place<'_> {
    let task = task_of_reply(reply)?.to_owned();
    Some((task, &mut reply.metadata))
}

/// If it cannot be made, the answer still goes, and its link says why.
async fn put(catalog: &Arc<Catalog>, place: Place<'_>) {
    if let Some((task, metadata)) = place
        && let Ok(receipt) = catalog.receipt(&task, Reader::Caller).await
        // As text, since protobuf's clients would turn its integers into floats.
        && let Ok(text) = serde_json::to_string(&receipt)
    {
        metadata.get_or_insert_default().insert(RECEIPT_EXTENSION.into(), text.into());
    }
}

pub(super) async fn attach(catalog: Arc<Catalog>, reply: Reply) -> Reply {
    let events = match reply {
        Reply::Stream(events) => events,
        Reply::One(mut answer) => {
            let place = match &mut *answer {
                Answer::Task(task) | Answer::Sent(SendMessageResponse::Task(task)) => in_task(task),
                Answer::Sent(SendMessageResponse::Message(reply)) => in_reply(reply),
                _ => None,
            };
            put(&catalog, place).await;
            return Reply::One(answer);
        }
    };
    let with_receipt = move |event: crate::refusal::Result<Arc<StreamResponse>>| {
        let catalog = catalog.clone();
        async move {
            let mut event = event?;
            if !matches!(*event, StreamResponse::ArtifactUpdate(_)) {
                let place = match Arc::make_mut(&mut event) {
                    StreamResponse::Task(task) => in_task(task),
                    StreamResponse::Message(reply) => in_reply(reply),
                    StreamResponse::StatusUpdate(update) if update.status.state.is_terminal() => {
                        Some((update.task_id.clone(), &mut update.metadata))
                    }
                    _ => None,
                };
                put(&catalog, place).await;
            }
            Ok(event)
        }
    };
    Reply::Stream(events.then(with_receipt).boxed())
}

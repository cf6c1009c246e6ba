//! An interpreter's command and a call of another agent are actions like any other, which the hub's
//! own tasks perform.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::Response;
use http_body_util::BodyExt;
use lazaret_broker::{Failure, Veto};
use lazaret_provenance::Hash;
use serde_json::Value;
use tokio::sync::oneshot;

use super::{Aim, Courier, Launch, Mandate, Occupants, Request, Scene, whole};
use crate::refusal::{Refusal, Result};

/// An action that has been decided and logged, and whose reply is awaited.
pub(crate) struct Permit {
    /// A hook must see the whole reply before any of it is passed on.
    pub(crate) is_inspected: bool,
    /// The entry that allows it.
    pub(crate) entry: Hash,
    reply: oneshot::Sender<Result<(Bytes, usize), Veto>>,
    acting: BoxFuture<'static, Result<Bytes>>,
}

pub(crate) enum Permitted {
    Now(Permit),
    /// It has been done before, with this reply.
    Earlier(Bytes),
}

struct ByItsTask {
    go: oneshot::Sender<(bool, Hash)>,
    reply: oneshot::Receiver<Result<(Bytes, usize), Veto>>,
}

impl Courier for ByItsTask {
    async fn prepare(self, is_inspected: bool, _: Option<Bytes>) -> Result<Launch, Veto> {
        Ok(Box::new(move |meter, entry| {
            let _ = self.go.send((is_inspected, entry));
            let replying = async move {
                let gone = |_| Failure { veto: Veto::record_failed(), maybe_sent: true };
                let unsent = |veto| Failure { veto, maybe_sent: false };
                let (reply, size) = self.reply.await.map_err(gone)?.map_err(unsent)?;
                meter.inbound(size);
                Ok(Response::new(whole(reply)))
            };
            replying.boxed()
        }))
    }
}

impl Mandate {
    /// The task need not be at work, so that its sandbox has no way out while this is decided.
    pub(crate) async fn permit(
        self: &Arc<Self>,
        sandbox: &str,
        occupants: &Occupants,
        aim: Aim,
        content: Value,
    ) -> Result<Permit> {
        match self.permit_or_repeat(sandbox, occupants, aim, content).await? {
            Permitted::Now(permit) => Ok(permit),
            Permitted::Earlier(_) => Err(Refusal::internal("a command was not performed")),
        }
    }

    pub(super) async fn permit_or_repeat(
        self: &Arc<Self>,
        sandbox: &str,
        occupants: &Occupants,
        aim: Aim,
        content: Value,
    ) -> Result<Permitted> {
        let scene = Scene::of_one(self, Some(sandbox), occupants);
        let ((go, going), (reply, replied)) = (oneshot::channel(), oneshot::channel());
        let acting = async move {
            let request = Request::carrying(aim.clone(), content);
            match scene.clone().act(request, ByItsTask { go, reply: replied }).await {
                Ok(reply) => {
                    let body = reply.into_body().collect().await.map_err(Refusal::internal)?;
                    Ok(body.to_bytes())
                }
                Err(denied) => Err(scene.refuse(denied, &aim).await),
            }
        };
        let mut acting = acting.boxed();
        tokio::select! {
            biased;
            ended = &mut acting => ended.map(Permitted::Earlier),
            Ok((is_inspected, entry)) = going => {
                Ok(Permitted::Now(Permit { is_inspected, entry, reply, acting }))
            }
        }
    }
}

impl Permit {
    /// Gives the reply, or only its size if no hook will see it, and returns what the hooks leave.
    pub(crate) async fn conclude(self, reply: Bytes, size: usize) -> Result<Bytes> {
        let _ = self.reply.send(Ok((reply, size)));
        self.acting.await
    }

    /// Says that nothing came of it, and why.
    pub(crate) async fn forgo(self, Refusal { code, message, .. }: Refusal) {
        let _ = self.reply.send(Err(Veto::new(code, message).failure()));
        let _ = self.acting.await;
    }
}

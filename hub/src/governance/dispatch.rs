//! Handing a message to a remote agent is an action like any other, with the hub as its sender.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;
use lazaret_broker::Veto;

use super::{Aim, Courier, Launch, Mandate, Occupants, Request, Scene};
use crate::refusal::Result;

/// The task's own line sends it, once this has let it through.
struct ByItsLine;

impl Courier for ByItsLine {
    async fn prepare(self, _: bool, _: Option<Bytes>) -> Result<Launch, Veto> {
        Ok(Box::new(|_, _| std::future::ready(Ok(Default::default())).boxed()))
    }
}

impl Mandate {
    /// `sent` is all that the caller has had a hand in.
    pub(crate) async fn dispatch(self: &Arc<Self>, sent: serde_json::Value) -> Result<()> {
        let (occupants, aim) = (Occupants::default(), Aim::Agent(self.scope.agent.clone()));
        let _present = occupants.enter(self, false);
        let scene = Scene::of_one(self, None, &occupants);
        let request = Request::carrying(aim.clone(), sent);
        let Err(denied) = scene.clone().act(request, ByItsLine).await else { return Ok(()) };
        Err(scene.refuse(denied, &aim).await)
    }
}

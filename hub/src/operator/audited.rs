//! Holds a request from the console to its roles, and logs what an operator asks before it is done.

use std::sync::Arc;

use axum::extract::connect_info::Connected;
use axum::extract::{ConnectInfo, Request, State};
use axum::middleware::Next;
use axum::response::Response;
use axum::serve::IncomingStream;
use tokio::net::UnixListener;

use super::Door;
use super::door::Via;
use crate::console::{Operator, Right};
use crate::log::Event;
use crate::refusal::{Kind, Result};
use crate::text;

#[derive(Debug, Clone, Copy)]
pub(super) struct User(Option<u32>);

impl Connected<IncomingStream<'_, UnixListener>> for User {
    fn connect_info(stream: IncomingStream<'_, UnixListener>) -> Self {
        Self(stream.io().peer_cred().ok().map(|peer| peer.uid()))
    }
}

pub(super) async fn allow(
    State((Door { hub, via, .. }, right)): State<(Door, Right)>,
    request: Request,
    next: Next,
) -> Result<Response> {
    let method = request.method();
    let operator = request.extensions().get::<Arc<Operator>>().map(|it| &**it);
    let is_allowed = via != Via::Console || operator.is_some_and(|it| it.has(right));

    let is_logged = !method.is_safe() || right == Right::Read || !is_allowed;
    if is_logged && via != Via::Replica {
        let user = request.extensions().get().and_then(|ConnectInfo(User(user))| *user);
        let (path, verdict) = (&text::cut(request.uri().path()), (!is_allowed).then_some("deny"));
        let event = Event::Operator { method: method.as_str(), path, user, operator, verdict };
        hub.store.log(event.entry()?).await?;
    }
    match is_allowed {
        true => Ok(next.run(request).await),
        false => Err(Kind::Forbidden.refuse("role_forbids", right.needs())),
    }
}

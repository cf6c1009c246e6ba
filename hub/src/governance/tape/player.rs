//! Answers a task's actions from a recording, and sends nothing.

use std::collections::BTreeSet;
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{Response, StatusCode};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use lazaret_broker::{Body, Veto};

use super::{Answer, Asked, Difference, END, Ended, Exchange, FORMAT, Last, place};
use crate::governance::replies::whole;
use crate::governance::{Denied, Governor, Mandate, Request};
use crate::locked::Locked;
use crate::refusal::{Kind, Refusal, Result};
use crate::store::Labels;

#[derive(Debug)]
pub(crate) struct Player {
    /// The one that was recorded.
    pub(crate) task: String,
    pub(crate) labels: Labels,
    /// The agents that it could call.
    pub(crate) scope: BTreeSet<String>,
    pub(crate) actions: usize,
    ended: Ended,
    /// In order, each with its number and its reply's body.
    unused: Mutex<Vec<(u32, Exchange, Bytes)>>,
    has_holes: bool,
    difference: OnceLock<Difference>,
}

/// A reply that breaks off, once its start has had time to reach the agent.
fn broken(start: Bytes) -> Body {
    let end = async {
        tokio::time::sleep(Duration::from_millis(100)).await;
        Err(std::io::ErrorKind::UnexpectedEof.into())
    };
    let pieces = stream::iter([Ok(Frame::data(start))]).chain(stream::once(end));
    BodyExt::boxed_unsync(StreamBody::new(pieces))
}

impl Player {
    pub(crate) async fn load(governor: &Governor, task: &str) -> Result<Self> {
        let (mut last, mut unused) = (None::<Last>, Vec::new());
        for (number, sealed) in governor.store.recording(task).await? {
            let row = governor.secrets.vault.unseal(&place(task, number), &sealed)?;
            let mut parts = row.splitn(2, |byte| *byte == b'\n');
            let (head, body) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
            match &last {
                None if number == END => last = serde_json::from_slice(head).ok(),
                Some(last) if last.actions.contains(&number) => {
                    let exchange = serde_json::from_slice(head).map_err(Refusal::internal)?;
                    unused.push((
                        number - last.actions.start() + 1,
                        exchange,
                        body.to_vec().into(),
                    ));
                }
                _ => {}
            }
        }
        let Some(Last { actions, labels, ended, .. }) = last.filter(|last| last.v == FORMAT) else {
            let message = "the task has no whole recording: its agent needs `record = true`, it must \
                           have ended, and its recording must not have expired or been erased";
            return Err(Kind::NotFound.refuse("no_recording", message));
        };
        for call in governor.store.calls(task).await? {
            if governor.store.salted_trail(&call.task).await?.is_none() {
                let message =
                    format!("the answer of {}, which it called, has been erased", call.task);
                return Err(Kind::NotFound.refuse("no_recording", message));
            }
        }
        let terms = governor.store.salted_trail(task).await?.and_then(|trail| trail.terms);
        let scope = terms.map(|terms| terms.scope.clone()).unwrap_or_default();
        let (task, actions, difference) = (task.into(), actions.count(), OnceLock::new());
        let has_holes = unused.len() < actions;
        Ok(Self {
            task,
            labels,
            scope,
            actions,
            ended,
            unused: unused.into(),
            has_holes,
            difference,
        })
    }

    /// Actions that overlap may come in another order, so the first that is the same counts.
    fn take(&self, asked: &Asked) -> Result<(u32, Answer, Bytes), Box<Difference>> {
        let mut unused = self.unused.locked();
        let is_alike = |(_, exchange, _): &(_, Exchange, _)| exchange.asked.line == asked.line;
        let same = unused.iter().position(|one| is_alike(one) && one.1.asked.body == asked.body);
        if let Some((number, exchange, body)) = same.map(|at| unused.remove(at)) {
            return Ok((number, exchange.answer, body));
        }
        Err(Box::new(match (unused.iter().find(|one| is_alike(one)), unused.first()) {
            _ if self.has_holes => Difference::not_recorded(None, &asked.line),
            (Some((number, exchange, _)), _) => {
                let (what, bodies) = (
                    format!("the body of action {number}, {}", asked.line),
                    [&exchange.asked, asked],
                );
                Difference::within("request_body", what, bodies.map(|it| it.start.as_bytes()))
            }
            (None, Some((number, exchange, _))) => Difference::new(
                "request",
                format!("action {number}"),
                [&exchange.asked.line, &asked.line],
            ),
            (None, None) => {
                Difference::new("request", "one more action".into(), ["nothing", &asked.line])
            }
        }))
    }

    pub(in crate::governance) async fn answer(
        &self,
        task: &Mandate,
        request: &Request,
    ) -> Result<Response<Body>, Denied> {
        let (asked, status) =
            (Asked::of(request), |code| StatusCode::from_u16(code).unwrap_or_default());
        let difference = match self.take(&asked) {
            Ok((_, Answer::Reply { status, headers, is_whole }, body)) => {
                let head = Response::builder().status(status);
                let head =
                    headers.into_iter().fold(head, |head, (name, value)| head.header(name, value));
                let body = if is_whole { whole(body) } else { broken(body) };
                return Ok(head.body(body).map_err(Refusal::internal)?);
            }
            Ok((_, Answer::Veto { status: code_of_status, code, message }, _)) => {
                return Err(Veto::new(code, message)
                    .with_status(status(code_of_status))
                    .failure()
                    .into());
            }
            Ok((_, Answer::None, _)) => return std::future::pending().await,
            Ok((number, Answer::NotRecorded, _)) => {
                Difference::not_recorded(Some(number), &asked.line)
            }
            Err(difference) => *difference,
        };
        let _ = self.difference.set(difference);
        let refusal = Kind::Failed.refuse("replay_differs", "the recording has no answer to this");
        drop(task.stop.set(refusal.clone()));
        Err(Veto::new(refusal.code, refusal.message).failure().into())
    }

    /// The first way in which a replay that ended so differs from the recording.
    pub(crate) fn compare(&self, ended: &Ended) -> Option<Difference> {
        let skipped = || {
            let unused = self.unused.locked();
            let (number, exchange, _) = unused.first()?;
            Some(Difference::new(
                "request",
                format!("action {number}"),
                [&exchange.asked.line, "nothing"],
            ))
        };
        (self.difference.get().cloned()).or_else(skipped).or_else(|| self.ended.difference(ended))
    }
}

//! What happens to a reply on its way to the agent: it is counted, shown to hooks and, for a write,
//! recorded so that it can be given again.

use std::sync::Arc;

use bytes::Bytes;
use http::response::Parts;
use http::{HeaderName, HeaderValue, Response, StatusCode, header};
use http_body_util::{BodyExt, BodyStream, Full, Limited, StreamBody};
use lazaret_broker::{Body, Form, Meter, Veto};
use serde_json::json;

use super::approvals::Question;
use super::decision::Plan;
use super::denials::veto;
use super::gauge::Gauge;
use super::ledger::Row;
use super::pump::{self, Tap};
use super::request::describe;
use super::{Denied, Mandate, Request, Scene, undo};
use crate::config::Moment;
use crate::refusal::{Refusal, Result};
use crate::store::{Fate, Sealed, Store};

const LARGEST_RECORDED: usize = 1 << 20;
/// A second apart. After these a write stays `sending` until its hub next starts.
const SETTLING_TRIES: u32 = 20;
const LARGEST_INSPECTED: usize = 16 << 20;
/// With these a server says that it has not acted, and that the request may be sent again.
const NOT_ACTED: [u16; 4] = [401, 408, 425, 429];
const REPLAYED: HeaderName = HeaderName::from_static("lazaret-replayed");

/// A write whose fate is not yet stored. Dropping it stores what is known by then.
#[derive(Debug)]
pub(super) struct Pending {
    task: Arc<Mandate>,
    row: Arc<Row>,
    stored: bool,
    fate: Fate,
    status: Option<u16>,
    sealed: Sealed,
}

pub(super) fn place(what: &str, task: &str, number: u32) -> String {
    format!("{what} {task} {number}")
}

pub(crate) fn whole(bytes: Bytes) -> Body {
    Full::new(bytes).map_err(|never| match never {}).boxed_unsync()
}

impl Pending {
    pub(super) fn new(task: Arc<Mandate>, row: Arc<Row>) -> Self {
        Self {
            task,
            row,
            stored: false,
            fate: Fate::Unsent,
            status: None,
            sealed: Sealed::default(),
        }
    }

    pub(super) fn is_stored(&mut self) {
        self.stored = true;
    }

    pub(super) fn leaves(&mut self) {
        self.fate = Fate::Unknown;
    }

    pub(super) fn did_not_happen(&mut self) {
        self.fate = Fate::Unsent;
    }

    fn answered(&mut self, status: StatusCode) {
        self.status = Some(status.as_u16());
        self.fate =
            if NOT_ACTED.contains(&status.as_u16()) { Fate::Unsent } else { Fate::Answered };
        if self.fate == Fate::Unsent {
            // At once, since the agent may send it again as soon as it has seen the status.
            self.row.fate.send_replace(Fate::Unsent);
        }
    }

    fn seal(&self, what: &str, value: &[u8]) -> Option<Vec<u8>> {
        let place = place(what, &self.task.trail.task, self.row.number);
        self.task.governor.secrets.vault.seal(&place, value).ok()
    }

    fn record(self, head: &Parts, undo: Option<undo::Draft>) -> Recording {
        let headers = head.headers.iter().map(|(name, value)| (name.as_str(), value.as_bytes()));
        let head = json!([head.status.as_u16(), headers.collect::<Vec<_>>()]);
        Recording { write: self, head: format!("{head}\n"), body: Vec::new(), undo }
    }
}

/// Keeps the reply to a write, if it is small and whole.
struct Recording {
    write: Pending,
    head: String,
    body: Vec<u8>,
    undo: Option<undo::Draft>,
}

impl Tap for Recording {
    fn piece(&mut self, chunk: Bytes) -> Bytes {
        if self.wants_more() {
            self.body.extend_from_slice(&chunk);
        }
        chunk
    }

    fn wants_more(&self) -> bool {
        self.body.len() <= LARGEST_RECORDED
    }

    fn end(self, is_whole: bool) -> Bytes {
        let fits = self.wants_more();
        let Self { mut write, head, body, undo } = self;
        if !is_whole {
            write.row.went_unheard();
        }
        let body = (is_whole && fits).then_some(&body[..]);
        write.sealed.reply =
            body.and_then(|body| write.seal("reply", &[head.as_bytes(), body].concat()));
        write.sealed.undo = undo.and_then(|undo| write.seal("undo", &undo.finish(body)?));
        Bytes::new()
    }
}

/// Has the gauge count a model's reply. Its tokens come last, and hanging up must not dodge them.
impl Tap for Arc<Gauge> {
    fn piece(&mut self, chunk: Bytes) -> Bytes {
        self.read(Some(chunk))
    }

    fn wants_more(&self) -> bool {
        true
    }

    fn end(self, is_whole: bool) -> Bytes {
        if is_whole { self.read(None) } else { Bytes::new() }
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        let (task, row, fate) = (self.task.clone(), self.row.clone(), self.fate);
        if !self.stored {
            row.fate.send_replace(fate);
            return;
        }
        let (status, sealed, governor) =
            (self.status, std::mem::take(&mut self.sealed), self.task.governor.clone());
        // The agent may send it again at once. Only an answer must wait until it can be read back.
        if fate != Fate::Answered {
            row.fate.send_replace(fate);
        }
        governor.settling.spawn(async move {
            let store = &task.governor.store;
            let settle =
                || store.settle_effect(&task.trail, row.number, (fate, status), sealed.clone());
            let mut stored = settle().await;
            for _ in 0..SETTLING_TRIES {
                if stored.is_err() && !store.fenced().is_cancelled() {
                    tokio::time::sleep(std::time::Duration::from_secs(1)).await;
                    stored = settle().await;
                }
            }
            if fate == Fate::Answered {
                row.fate.send_replace(stored.map_or(Fate::Unknown, |()| fate));
            }
        });
    }
}

/// Notes in the ledger if the agent does not get the reply, because it hangs up or is refused.
pub(super) async fn unless_unheard<T, E>(
    row: &Row,
    reply: impl Future<Output = Result<T, E>>,
) -> Result<T, E> {
    struct Waiting<'a>(Option<&'a Row>);
    impl Drop for Waiting<'_> {
        fn drop(&mut self) {
            self.0.inspect(|row| row.went_unheard());
        }
    }
    let mut waiting = Waiting(Some(row));
    let reply = reply.await?;
    waiting.0 = None;
    Ok(reply)
}

/// The reply that a write got, once it has one.
pub(super) async fn recorded(task: &Mandate, row: &Row) -> Result<Response<Body>, Veto> {
    let (mut fate, number) = (row.fate.subscribe(), row.number);
    let fate =
        fate.wait_for(|fate| *fate != Fate::Sending).await.map_or(Fate::Unknown, |fate| *fate);
    let conflict =
        |code, message: String| Veto::new(code, message).with_status(StatusCode::CONFLICT);
    match fate {
        Fate::Answered => row.heard(),
        Fate::Unsent => {
            let veto =
                Veto::new("not_sent", "the same request has just failed to leave; send it again");
            return Err(veto.with_status(StatusCode::SERVICE_UNAVAILABLE).failure());
        }
        _ => {
            let message = format!(
                "this was sent as write {number} and may have happened, so it is not sent again"
            );
            return Err(conflict("outcome_unknown", message));
        }
    }
    let governor = &task.governor;
    let sealed = governor.store.sealed_effect(&task.trail.task, number).await.map_err(veto)?.reply;
    let sealed = sealed.ok_or_else(|| {
        conflict(
            "reply_not_kept",
            format!("this was done as write {number}, and its reply cannot be given again"),
        )
    })?;
    let kept = governor
        .secrets
        .vault
        .unseal(&place("reply", &task.trail.task, number), &sealed)
        .map_err(veto)?;
    let read = || {
        let (head, body) =
            kept.split_at_checked(kept.iter().position(|byte| *byte == b'\n')? + 1)?;
        let (status, headers): (u16, Vec<(String, Vec<u8>)>) = serde_json::from_slice(head).ok()?;
        let mut reply = Response::builder().status(status).header(REPLAYED, number);
        for (name, value) in headers {
            reply = reply.header(name, value);
        }
        reply.body(whole(Bytes::copy_from_slice(body))).ok()
    };
    read().ok_or_else(|| veto(Refusal::internal("a recorded reply is damaged")))
}

/// Holds each piece back while this replica may not know of a label on the store that it is from.
fn while_current(store: Store, gauge: Arc<Gauge>, body: Body) -> Body {
    let checked = move |frame| {
        let (store, gauge) = (store.clone(), gauge.clone());
        async move {
            store.current().await.map_err(std::io::Error::other)?;
            gauge.inbound(0);
            frame
        }
    };
    BodyExt::boxed_unsync(StreamBody::new(futures_util::StreamExt::then(
        BodyStream::new(body),
        checked,
    )))
}

impl Scene {
    pub(super) async fn filter(
        &self,
        request: Request,
        plan: Plan,
        gauge: Arc<Gauge>,
        mut pending: Option<Pending>,
        reply: Response<Body>,
    ) -> Result<Response<Body>, Denied> {
        // A remote agent's answer comes later, on the task's own line.
        if self.sandbox.is_none() {
            return Ok(reply);
        }
        let (mut head, mut body) = reply.into_parts();
        let kind = head.headers.get(header::CONTENT_TYPE).map(HeaderValue::as_bytes);
        gauge
            .answered(head.status, kind.is_some_and(|kind| kind.starts_with(b"text/event-stream")));
        pending.iter_mut().for_each(|pending| pending.answered(head.status));
        // A store may have been written to meanwhile, and an MCP server may have read something.
        gauge.inbound(0);
        if self.first.governor.stores.anything_is_labelled() {
            self.taint(&Default::default(), &request.aim.url()).await.map_err(|_| {
                let veto = Veto::new(
                    "unreadable_reply",
                    "it was sent, and the hub could not store its reply's labels",
                );
                veto.with_status(StatusCode::SERVICE_UNAVAILABLE).failure()
            })?;
        }
        if request.aim.form() != Form::Http {
            return Ok(Response::from_parts(head, body));
        }
        head.headers.remove(REPLAYED);
        if self.first.governor.store.is_shared() && !plan.config.labels.is_empty() {
            body = while_current(self.first.governor.store.clone(), gauge.clone(), body);
        }
        if gauge.call.is_some() {
            head.headers.remove(header::CONTENT_LENGTH);
            body = pump::through(gauge.clone(), body);
        }
        if self.inspects(&plan) {
            body = whole(
                Box::pin(self.inspect(&request, &plan, &mut head, body))
                    .await
                    .map_err(|veto| plan.deny(veto))?,
            );
        }
        if let Some(pending) = pending {
            let undo = plan.found.undo.filter(|_| head.status.is_success());
            let undo = undo.map(|undo| undo::Draft::new(undo, request, &head.headers));
            body = pump::through(pending.record(&head, undo), body);
        }
        Ok(Response::from_parts(head, body))
    }

    /// Holds a reply back until the hooks have seen all of it.
    async fn inspect(
        &self,
        request: &Request,
        plan: &Plan,
        head: &mut Parts,
        body: Body,
    ) -> Result<Bytes, Veto> {
        let body = Limited::new(body, LARGEST_INSPECTED).collect().await.map_err(|_| {
            Veto::new(
                "hook_failed",
                "the reply was withheld: a hook must see it whole, within 16 MiB",
            )
        })?;
        let (body, task, effect) = (body.to_bytes(), &self.first, plan.found.effect);
        let told = |body: &[u8]| {
            let mut reply = describe(&head.headers, Some(body));
            reply.insert("status".into(), head.status.as_u16().into());
            let more = json!({ "effect": effect, "action": request.describe(), "reply": reply });
            task.briefing(Moment::AfterAction, more)
        };
        let occasion = task.occasion_of(Moment::AfterAction, plan);
        let hearing = task
            .governor
            .hear(&plan.config, occasion, Some(&task.trail), told(&body))
            .await
            .map_err(veto)?;
        let (is_redacted, body) = (hearing.body.is_some(), hearing.body.map_or(body, Bytes::from));
        if let Some(reason) = hearing.asks {
            let digest = task.trail.salt.hash(
                &[&self.digest(request, plan).0, head.status.as_str().as_bytes(), &body].concat(),
            );
            let summary =
                task.summary(format!("the reply to {}", request.aim), "hook_asks", reason);
            task.ask_and_spend(Question { digest, summary, shown: told(&body) })
                .await
                .map_err(veto)?;
        }
        if is_redacted {
            // They would describe, and so tell of, what was taken out.
            for name in
                ["content-length", "content-md5", "content-digest", "repr-digest", "digest", "etag"]
            {
                head.headers.remove(name);
            }
        }
        Ok(body)
    }
}

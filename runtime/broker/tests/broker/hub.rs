//! A hub that remembers what it was asked, and that a test can make difficult.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::{HeaderMap, Request, Response, StatusCode};
use lazaret_broker::{
    Action, Body, Content, Decision, Hub, HubError, Meter, Secret, Subject, Target, Veto,
};
use tokio::sync::Notify;

use crate::rig::{sized, soon};

#[derive(Default)]
pub(crate) struct TestHub {
    pub(crate) decisions: Mutex<Vec<Decision>>,
    pub(crate) secrets: Mutex<BTreeMap<&'static str, &'static str>>,
    pub(crate) caller: Mutex<Option<&'static str>>,
    pub(crate) vetoes: AtomicBool,
    pub(crate) log_is_broken: AtomicBool,
    pub(crate) store_is_broken: AtomicBool,
    /// It reads each body twice, and sends the request even if that fails.
    pub(crate) reads_bodies: AtomicBool,
    pub(crate) reads_replies: AtomicBool,
    pub(crate) withholds_replies: AtomicBool,
    pub(crate) replacement: Mutex<Option<&'static str>>,
    pub(crate) content: Mutex<Option<Result<Content, Veto>>>,
    pub(crate) maybe_sent: Mutex<Option<bool>>,
    /// The meter's limit on `sent`.
    pub(crate) budget: Mutex<Option<usize>>,
    pub(crate) sent: AtomicUsize,
    pub(crate) received: AtomicUsize,
    seen: Mutex<Option<(Target, HeaderMap)>>,
    meter_dropped: Notify,
}

impl TestHub {
    /// The last request that it governed.
    pub(crate) fn seen(&self) -> (Target, HeaderMap) {
        self.seen.lock().unwrap().clone().unwrap()
    }

    /// Lets only `more` further bytes out.
    pub(crate) fn allow(&self, more: usize) {
        *self.budget.lock().unwrap() = Some(self.sent.load(SeqCst) + more);
    }

    pub(crate) async fn meter_is_dropped(&self) {
        soon(self.meter_dropped.notified()).await;
    }

    pub(crate) fn codes(&self) -> Vec<String> {
        self.decisions.lock().unwrap().iter().map(|decision| decision.code.clone()).collect()
    }
}

struct Counter(Arc<TestHub>);

impl Meter for Counter {
    fn outbound(&self, bytes: usize) -> Result<(), Veto> {
        let sent = self.0.sent.fetch_add(bytes, SeqCst) + bytes;
        if self.0.budget.lock().unwrap().is_some_and(|budget| sent > budget) {
            return Err(Veto::new("spent", "the budget is spent")
                .with_status(StatusCode::TOO_MANY_REQUESTS)
                .retry_after(Duration::from_millis(1500)));
        }
        Ok(())
    }

    fn inbound(&self, bytes: usize) {
        self.0.received.fetch_add(bytes, SeqCst);
    }
}

impl Drop for Counter {
    fn drop(&mut self) {
        self.0.meter_dropped.notify_one();
    }
}

impl Hub for TestHub {
    async fn govern(self: &Arc<Self>, mut action: Action) -> Result<Response<Body>, Veto> {
        *self.seen.lock().unwrap() =
            Some((Target::clone(action.target()), action.headers().clone()));
        if self.vetoes.load(SeqCst) {
            return Err(Veto::new("frozen", format!("{} is frozen", action.target().url().path())));
        }
        if self.reads_bodies.load(SeqCst) {
            let mut content = action.content().await;
            if content.is_ok() {
                content = action.content().await;
            }
            *self.content.lock().unwrap() = Some(content);
        }
        if let Some(body) = *self.replacement.lock().unwrap() {
            action.replace_body(body.into());
        }
        if self.reads_replies.load(SeqCst) {
            action.plain_reply();
        }
        let ready = action.prepare(&**self).await?;
        self.record(action.decision()).await.map_err(|_| Veto::record_failed())?;
        let reply = ready.send(Arc::new(Counter(self.clone()))).await.map_err(|failure| {
            *self.maybe_sent.lock().unwrap() = Some(failure.maybe_sent);
            failure.veto
        })?;
        match self.withholds_replies.load(SeqCst) {
            true => Err(Veto::new("withheld", "the reply is withheld")),
            false => Ok(reply),
        }
    }

    async fn record(&self, decision: &Decision) -> Result<(), HubError> {
        if self.log_is_broken.load(SeqCst) {
            return Err("the disk is full".into());
        }
        self.decisions.lock().unwrap().push(decision.clone());
        Ok(())
    }

    async fn secret(&self, name: &str) -> Result<Option<Secret>, HubError> {
        if self.store_is_broken.load(SeqCst) {
            return Err("the key is gone".into());
        }
        Ok(self.secrets.lock().unwrap().get(name).map(|value| value.as_bytes().to_vec().into()))
    }

    async fn subject(&self, audience: &str) -> Result<Subject, HubError> {
        let caller = self.caller.lock().unwrap().ok_or("there is no caller")?;
        Ok(Subject {
            key: caller.into(),
            token: format!("{caller}.{audience}").into_bytes().into(),
        })
    }

    async fn serve_local(self: &Arc<Self>, request: Request<Body>) -> Response<Body> {
        Response::new(sized(format!("local {}", request.uri())))
    }
}

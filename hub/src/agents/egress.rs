//! Connects a sandbox to its agent's broker, and the broker to the governor and the secret store.
//! What is seen inside the sandbox goes to its journal.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use http::Response;
use http_body_util::BodyExt;
use lazaret_broker::{
    Action, Body, Broker, Decision, Failure, Form, HubError, Secret, SecretBinding, Subject, Veto,
};
use lazaret_runtime::{Activity, Alert, ByteStream, Egress, Via};
use serde_json::Value;
use tokio::time::Instant;

use super::observer::Denial;
use super::tools::{self, Toolbox};
use super::{Notice, Observer, Sandboxes, Switchboard};
use crate::governance::{
    Aim, Courier, Denied, Journal, Launch, Mandate, Occupants, Presence, Request, Rulebook, Scene,
    Source, rule_withdrawn, whole,
};
use crate::locked::Locked;
use crate::refusal::Result;
use crate::secrets::Secrets;

/// How much of what a sandbox prints reaches the hub's console in a minute.
const PRINTED_PER_MINUTE: usize = 256 * 1024;
const LINE_OVERHEAD: usize = 128;

/// The hub as one sandbox's requests meet it.
#[derive(Debug)]
pub(crate) struct Gateway {
    pub(super) agent: String,
    pub(super) sandbox: String,
    broker: Arc<tokio::sync::OnceCell<Broker>>,
    pub(super) secrets: Secrets,
    /// The agent's secrets as they were bound when its broker was made.
    pub(super) bindings: Arc<BTreeMap<String, SecretBinding>>,
    pub(super) tools: Arc<Toolbox>,
    pub(super) switchboard: Switchboard,
    /// In bytes.
    pub(super) room_for_calls: tokio::sync::Semaphore,
    pub(super) observer: Observer,
    pub(super) occupants: Occupants,
    pub(super) printed: Mutex<Option<(Instant, usize)>>,
    pub(crate) journal: Arc<Journal>,
    rulebook: Rulebook,
}

/// Keeps an MCP server's way out open for the tasks that are calling it.
#[derive(Debug)]
pub(super) struct Visit {
    _present: Vec<Presence>,
}

struct Connections(Arc<Gateway>);

struct ByBroker<'a>(Action, &'a Gateway, &'a Scene);

pub(super) struct ByToolbox<F>(pub(super) F);

impl Gateway {
    pub(super) fn new(
        source: &Sandboxes,
        sandbox: &str,
        observer: Observer,
        occupants: Occupants,
    ) -> Arc<Self> {
        let (agent, simulated) = (source.agent.clone(), source.simulated);
        let of = Source { sandbox: sandbox.into(), agent, parent: None, simulated };
        Arc::new(Self {
            journal: Journal::open(&source.governor, of, &occupants),
            rulebook: source.rulebook.clone(),
            agent: source.agent.clone(),
            sandbox: sandbox.into(),
            broker: source.broker.clone(),
            secrets: source.secrets.clone(),
            observer,
            bindings: source.bindings.clone(),
            tools: source.tools.clone(),
            switchboard: source.switchboard.clone(),
            room_for_calls: tokio::sync::Semaphore::new(tools::LARGEST_REQUEST),
            printed: Default::default(),
            occupants,
        })
    }

    pub(crate) fn egress(self: &Arc<Self>) -> Arc<dyn Egress> {
        Arc::new(Connections(self.clone()))
    }

    /// Opens the way out for a task.
    pub(crate) fn enter(&self, task: &Arc<Mandate>) -> Presence {
        self.occupants.enter(task, false)
    }

    pub(crate) async fn tell(&self, notice: Notice) {
        let notice = match (&self.observer, notice) {
            (Observer::Console | Observer::Tapped(_), Notice::Stderr(text)) => {
                self.ration(text).map(Notice::Stderr)
            }
            (_, notice) => Some(notice),
        };
        if let Some(notice) = notice {
            self.observer.tell(&self.agent, &self.sandbox, notice).await;
        }
    }

    fn ration(&self, text: String) -> Option<String> {
        let mut printed = self.printed.locked();
        printed.take_if(|(since, _)| since.elapsed() > Duration::from_mins(1));
        let (_, used) = printed.get_or_insert((Instant::now(), 0));
        let before = std::mem::replace(used, used.saturating_add(text.len() + LINE_OVERHEAD));
        match *used <= PRINTED_PER_MINUTE {
            true => Some(text),
            false => (before <= PRINTED_PER_MINUTE)
                .then(|| "(the rest of this minute is left out)".into()),
        }
    }

    pub(crate) async fn denied_too_often(&self) {
        self.occupants.denied_too_often().await;
    }

    pub(super) fn scene(&self) -> Result<Arc<Scene>, Veto> {
        let working = self.occupants.working();
        let first = working.first().cloned().ok_or_else(|| {
            Veto::new("task_waiting", "every task in this sandbox is waiting for input")
        })?;
        let (sandbox, by) = (Some(self.sandbox.clone()), self.agent.clone());
        Ok(Arc::new(Scene { sandbox, by, occupants: self.occupants.clone(), first, working }))
    }

    /// Whether the secrets that a request uses are still bound as its broker has them.
    fn still_binds(&self, scene: &Scene, used: &[String]) -> bool {
        let config = scene.first.rulebook.now();
        let now = |variable| config.sandboxed(&self.agent)?.secrets.get(variable);
        self.bindings.iter().all(|(variable, bound)| {
            !bound.secrets().any(|name| used.iter().any(|it| it == name))
                || now(variable) == Some(bound)
        })
    }

    /// Logs a denial, and returns it as something that needs no further record.
    pub(super) async fn deny(&self, mut denied: Denied, aim: &Aim, secrets: &[String]) -> Veto {
        if !denied.veto.is_refusal() {
            return denied.veto;
        }
        if denied.log(&self.occupants, Some(&self.sandbox), (aim, secrets)).await.is_err() {
            return Veto::record_failed();
        }
        let (code, message) = (denied.veto.code(), Some(denied.veto.message()));
        self.tell(Notice::Denial(Denial::new(aim.method(), &aim.url(), code, message, None))).await;
        denied.veto.failure()
    }

    /// Takes a call of a tool down the path of every action. `perform` gives its result as JSON.
    pub(super) async fn call_tool(
        self: &Arc<Self>,
        server: &str,
        tool: &str,
        arguments: Value,
        perform: impl Future<Output = Result<Bytes, Failure>> + Send + 'static,
    ) -> Result<Bytes, Veto> {
        let aim = Aim::tool(server, tool, arguments.clone());
        let mut secrets = Vec::new();
        let call = async {
            let scene = self.scene()?;
            let config = scene.first.rulebook.now();
            let credential = config.mcp.get(server).and_then(|it| it.table.credential.as_ref());
            secrets.extend(credential.map(|credential| credential.secret.clone()));
            let request =
                Request { secrets: secrets.clone(), ..Request::carrying(aim.clone(), arguments) };
            let reply = scene.act(request, ByToolbox(perform)).await?;
            let result = reply.into_body().collect().await.map_err(|_| Veto::record_failed())?;
            Ok(result.to_bytes())
        };
        match call.await {
            Ok(result) => Ok(result),
            Err(denied) => Err(self.deny(denied, &aim, &secrets).await),
        }
    }

    pub(super) async fn deny_tool(&self, server: &str, tool: &str, veto: &Veto) {
        self.deny(veto.clone().into(), &Aim::tool(server, tool, Value::Null), &[]).await;
    }

    /// The key of the caller whose tasks are at work here.
    pub(super) fn owner(&self) -> Option<String> {
        self.occupants.working().first().map(|task| task.owner())
    }

    pub(super) async fn visit(&self, server: &Arc<Gateway>) -> Result<Visit, Veto> {
        let _present = self.scene()?.working.iter().map(|task| server.enter(task)).collect();
        let shared =
            server.occupants.taint(&server.sandbox, &Default::default(), &server.agent).await;
        shared.map(|()| Visit { _present }).map_err(|_| Veto::record_failed())
    }
}

impl Courier for ByBroker<'_> {
    async fn prepare(self, plain: bool, body: Option<Bytes>) -> Result<Launch, Veto> {
        let Self(mut action, gateway, scene) = self;
        // Again, since it may have waited for an operator.
        if !gateway.still_binds(scene, action.secrets()) {
            return Err(rule_withdrawn());
        }
        if plain {
            action.plain_reply();
        }
        body.into_iter().for_each(|body| action.replace_body(body));
        let ready = action.prepare(gateway).await?;
        Ok(Box::new(|meter, _| ready.send(meter).boxed()))
    }
}

impl<F: Future<Output = Result<Bytes, Failure>> + Send + 'static> Courier for ByToolbox<F> {
    async fn prepare(self, _: bool, _: Option<Bytes>) -> Result<Launch, Veto> {
        Ok(Box::new(|meter, _| {
            let call = async move {
                let result = self.0.await?;
                meter.inbound(result.len());
                Ok(Response::new(whole(result)))
            };
            call.boxed()
        }))
    }
}

impl Egress for Connections {
    fn connect(&self, via: Via, stream: Box<dyn ByteStream>) {
        let via = match via {
            Via::Proxy => lazaret_broker::Via::Proxy,
            Via::Port(port) => lazaret_broker::Via::Port(port),
        };
        if let Some((closed, broker)) = self.0.occupants.opening().zip(self.0.broker.get().cloned())
        {
            let gateway = self.0.clone();
            let serving = async move { broker.serve(via, stream, gateway).await };
            tokio::spawn(closed.run_until_cancelled_owned(serving));
        }
    }

    fn observe(&self, activity: Activity) {
        self.0.journal.observe(activity);
    }

    fn alert(&self, alert: Alert) {
        if let Some(raised) = self.0.journal.raise(&alert) {
            raised.send(self.0.rulebook.now());
        }
    }
}

impl lazaret_broker::Hub for Gateway {
    async fn govern(self: &Arc<Self>, mut action: Action) -> Result<Response<Body>, Veto> {
        // The body comes first: labels that the work gains while it uploads must count.
        let has_body = action.target().form() == Form::Http && action.has_body();
        let content = if has_body { Some(action.content().await?) } else { None };
        let (scene, secrets) = (self.scene()?, action.secrets().to_vec());
        if !self.still_binds(&scene, &secrets) {
            return Err(rule_withdrawn());
        }
        let (aim, headers) = (Aim::Url(action.target().clone()), action.headers().clone());
        let request = Request { aim: aim.clone(), secrets: secrets.clone(), headers, content };
        match scene.clone().act(request, ByBroker(action, self, &scene)).await {
            Ok(reply) => Ok(reply),
            // The broker records these, with its suggestions.
            Err(Denied { veto, found: None, .. }) => Err(veto),
            Err(denied) => Err(self.deny(denied, &aim, &secrets).await),
        }
    }

    async fn record(&self, decision: &Decision) -> Result<(), HubError> {
        self.occupants.log_denial(Some(&self.sandbox), &decision.into()).await?;
        let Decision { method, url, code, message, suggestion, .. } = decision;
        let denial = Denial::new(method, url, code, message.as_deref(), suggestion.as_deref());
        self.tell(Notice::Denial(denial)).await;
        Ok(())
    }

    async fn secret(&self, name: &str) -> Result<Option<Secret>, HubError> {
        Ok(self.secrets.get(name).await?.map(Secret::from))
    }

    async fn subject(&self, audience: &str) -> Result<Subject, HubError> {
        let task = self.occupants.working().into_iter().next().ok_or("no task is at work")?;
        Ok(Subject { token: task.subject_token(audience)?.into_bytes().into(), key: task.owner() })
    }

    async fn serve_local(self: &Arc<Self>, request: http::Request<Body>) -> Response<Body> {
        match request.uri().path().split('/').nth(1) {
            Some("agents") => Box::pin(self.serve_call(request)).await,
            _ => tools::serve(self, &self.tools, request).await,
        }
    }
}

//! The operator's routes for agents: what each is, its card, a trial run, and MCP servers' tools.

use std::collections::BTreeMap;
use std::sync::Arc;

use a2a::{Message, SendMessageRequest, StreamResponse};
use axum::extract::{Path, State};
use axum::{Json, Router};
use futures_util::{StreamExt, stream};
use lazaret_agent_cards::Readers;
use lazaret_identity::vouch::Purpose;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::{mpsc, watch};

use super::Door;
use super::route::{Events, Foreign, Received, Route, route};
use crate::admission::Admitted;
use crate::agents::tools::{self, Listing};
use crate::agents::{Agent, Loader, Notice, Observer, Site, card};
use crate::config::{AgentConfig, Config};
use crate::console::Right::{Administer, Own, See};
use crate::protocols;
use crate::refusal::{Kind, Result};
use crate::tasks::Sent;

const QUEUED_NOTICES: usize = 16;

/// Held for as long as an agent that was loaded for one run is to reach those that it calls.
type Calls = Option<Arc<Router>>;

/// One event of `lazaret run`.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum RunLine {
    /// An A2A 1.0 `StreamResponse`.
    Task(Foreign<Box<StreamResponse>>),
    Notice(Notice),
    /// A code and a message.
    Refused(String, String),
}

impl RunLine {
    pub(super) fn of(event: Result<Arc<StreamResponse>>) -> Self {
        match event {
            Ok(event) => Self::Task(Foreign(Box::new(Arc::unwrap_or_clone(event)))),
            Err(refusal) => Self::Refused(refusal.code.into(), refusal.message),
        }
    }
}

/// An agent as it is configured.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Agent")]
pub(crate) struct Described {
    pub(crate) name: String,
    pub(crate) description: String,
    /// `command`, `a2a`, `interpreter` or `remote`.
    pub(crate) kind: String,
    /// `None` for a remote agent.
    pub(crate) tier: Option<String>,
    /// Where partners call it, if that is known yet.
    pub(crate) url: Option<String>,
    pub(crate) public: bool,
    /// The policy that its callers must satisfy.
    pub(crate) attestation: Option<String>,
    /// The partner that has submitted it.
    pub(crate) submitted_by: Option<String>,
    pub(crate) egress: Vec<String>,
    /// Each secret's name, and the origins that it is sent to.
    pub(crate) secrets: BTreeMap<String, Vec<String>>,
    pub(crate) tools: Vec<String>,
    pub(crate) models: Vec<String>,
    pub(crate) calls: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Agents {
    pub(crate) agents: Vec<Described>,
    /// The names of the attestation policies that a partner can be held to.
    pub(crate) attestation: Vec<String>,
}

#[derive(Debug, Serialize, JsonSchema)]
struct Reloaded {
    agents: Vec<String>,
}

#[rustfmt::skip]
pub(super) fn routes() -> Vec<Route> {
    vec![
        route("GET /v1/agents", (See, "agent describe"), list, "List the agents, and what each may reach"),
        route("GET /v1/agents/{name}/card", (See, "agent card"), card, "An agent's signed A2A Agent Card"),
        route("POST /v1/agents/{name}/run", (Administer, "run"), run, "Run one task from an A2A Message, as the operator"),
        route("POST /v1/reload", (Administer, "reload"), reload, "Read the configuration again"),
        route("GET /v1/mcp/{server}/tools", (Own, "mcp list"), survey, "Ask an MCP server for its tools"),
    ]
}

fn describe(agent: &AgentConfig, hub_url: Option<&str>) -> Described {
    let kind = match () {
        () if agent.url.is_some() => "remote",
        () if agent.is_command() => "command",
        () if agent.is_interpreter() => "interpreter",
        () => "a2a",
    };
    let asks = |rule: String, ask: bool| if ask { format!("{rule} (asks first)") } else { rule };
    let mut secrets = BTreeMap::<_, Vec<_>>::new();
    for bound in agent.secrets.values() {
        secrets.entry(bound.secret().into()).or_default().extend(bound.hosts());
    }
    if let Some((credential, url)) = agent.credential.as_ref().zip(agent.url.as_ref()) {
        secrets.insert(credential.secret.clone(), vec![url.origin().ascii_serialization()]);
    }
    Described {
        name: agent.name.clone(),
        description: agent.description.clone(),
        kind: kind.into(),
        tier: agent.url.is_none().then(|| agent.tier.to_string()),
        url: hub_url.map(|url| format!("{url}/agents/{}/", agent.name)),
        public: agent.public,
        attestation: agent.attestation.clone(),
        submitted_by: agent.submitted.as_ref().map(|origin| origin.signer.to_string()),
        egress: agent.egress.iter().map(|it| asks(it.rule.to_string(), it.ask)).collect(),
        secrets,
        tools: agent.tools.iter().map(|it| asks(it.to_string(), it.ask)).collect(),
        models: agent.models.clone(),
        calls: agent.callees().map(|it| asks(it.agent.clone(), it.ask)).collect(),
    }
}

async fn list(State(door): State<Door>) -> Result<Json<Agents>> {
    // What is served can be read while the file is broken.
    let (config, url) = match door.site() {
        Ok(site) => (site.config.clone(), Some(site.url.clone())),
        Err(_) => door.config().await?,
    };
    let agents = config.agents.values().map(|agent| describe(agent, url.as_deref())).collect();
    Ok(Json(Agents { agents, attestation: config.policies().map(|it| it.0.clone()).collect() }))
}

async fn card(State(door): State<Door>, Path(name): Path<String>) -> Result<Json<Foreign<Value>>> {
    let (site, keys) = (door.site()?, &door.hub.keys);
    let agent = site.agent(&name)?;
    let profile = agent.profile().await?;
    let card = card::for_agent(&site, &keys.did, agent, profile.as_ref().map(|it| &it.card), None);
    protocols::signed_card(&card, Readers::Current, &keys.current(Purpose::Cards), &site.url)
        .map(|card| Json(Foreign(card)))
}

async fn reload(State(door): State<Door>) -> Result<Json<Reloaded>> {
    let site = door.serving.upgrade().ok_or_else(crate::server::not_serving)?.reload().await?;
    Ok(Json(Reloaded { agents: site.agents().map(|agent| agent.name.clone()).collect() }))
}

async fn survey(State(door): State<Door>, Path(server): Path<String>) -> Result<Json<Listing>> {
    let config = door.config_to_run()?;
    door.prepare_appraiser(&config)?;
    tools::survey(&server, &Loader::new(&door.hub, &config, false)?).await.map(Json)
}

impl Door {
    /// A submitted agent as it is served, or one loaded from the file as that is now.
    async fn agent_to_run(&self, name: &str) -> Result<(Arc<Agent>, Calls)> {
        let served = self.site().ok().and_then(|site| site.agent(name).ok().cloned());
        if let Some(agent) = served.filter(|agent| agent.config.submitted.is_some()) {
            return Ok((agent, None));
        }
        let config = self.config_to_run()?;
        if config.agent(name).is_err() && self.hub.submissions.names().iter().any(|it| it == name) {
            let message = format!(
                "`{name}` is a submitted agent, which runs only once it is approved and while the hub \
                 serves; see `lazaret agent show {name}`"
            );
            return Err(Kind::Failed.refuse("not_approved", message));
        }
        self.load_for_one_run(config, name).await
    }

    pub(super) async fn load_for_one_run(
        &self,
        config: Config,
        name: &str,
    ) -> Result<(Arc<Agent>, Calls)> {
        let makes_calls = config.agent(name)?.callees().next().is_some();
        let config = Arc::new(config);
        self.prepare_appraiser(&config)?;
        self.follow_secret_sources().await?;
        let loader = Loader::for_one_run(&self.hub, &config)?;
        if !makes_calls {
            return Ok((loader.load(name).await?, None));
        }
        let site = Arc::new(Site::for_one_run(&loader, config.clone(), name).await?);
        let routes = protocols::for_calls(self.hub.clone(), watch::channel(site.clone()).1);
        Ok((site.agent(name)?.clone(), Some(loader.switchboard.connect(routes))))
    }
}

async fn run(
    State(door): State<Door>,
    Path(name): Path<String>,
    Received(Foreign(message), body): Received<Foreign<Message>>,
) -> Result<Events<RunLine>> {
    let hub = &door.hub;
    let (agent, calls) = door.agent_to_run(&name).await?;

    let (author, mut notices) = mpsc::channel(QUEUED_NOTICES);
    let request = SendMessageRequest { message, configuration: None, metadata: None, tenant: None };
    let admitted = Admitted::operator(agent, &door);
    let observer = Observer::Author(author);
    let sent = Sent { request, received: &body, extensions: Vec::new(), webhook: None, observer };
    let mut events = hub.tasks.stream(&admitted, sent).await?;
    // Notices go first, so that all of them are out before the event that ends the task.
    let lines = stream::poll_fn(move |context| match notices.poll_recv(context) {
        std::task::Poll::Ready(Some(notice)) => {
            std::task::Poll::Ready(Some(RunLine::Notice(notice)))
        }
        _ => events.poll_next_unpin(context).map(|event| event.map(RunLine::of)),
    });
    let lines = lines.map(move |line| {
        let _held = &calls;
        line
    });
    Ok(Events(lines.boxed()))
}

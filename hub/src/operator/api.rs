//! What an operator can ask of a hub. These routes are never on the partners' listener.
//!
//! Those that need the configuration read the file as it is now, so an author's edit counts at
//! the next `lazaret run`.

use std::sync::{Arc, Weak};

use a2a::{Message, SendMessageRequest, StreamResponse};
use axum::extract::{DefaultBodyLimit, Path, State};
use axum::response::IntoResponse;
use axum::response::sse::{Event, Sse};
use axum::routing::{get, post, put};
use axum::{Json, Router};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use lazaret_identity::{Did, json};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::{mpsc, watch};

use crate::admission::{Admitted, Revocation};
use crate::agents::{Agent, Loader, Notice, Observer, Site, outbound_client};
use crate::config::Config;
use crate::hub::Hub;
use crate::protocols;
use crate::refusal::{Kind, Refusal, Result};
use crate::secrets::master::{self, Whereabouts};
use crate::secrets::{Listing, Secrets};
use crate::server::{Reloader, not_serving};
use crate::state::Listed;
use crate::store::{Issued, Partner, Role};
use crate::tasks::Sent;

const LARGEST_BODY: usize = 128 << 20;
const QUEUED_NOTICES: usize = 16;

/// Proof that a request came through the operators' socket.
#[derive(Debug, Clone)]
pub(crate) struct Door {
    pub(super) hub: Arc<Hub>,
    /// Dangling unless the hub is serving.
    pub(super) serving: Weak<Reloader>,
    /// It came through another replica's socket, and has been logged there.
    pub(super) is_forwarded: bool,
}

/// Held for as long as an agent that was loaded for one run is to reach those that it calls.
type Calls = Option<Arc<Router>>;

/// One event of `lazaret run`.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum RunLine {
    Task(Box<StreamResponse>),
    Notice(Notice),
    Refused(String, String),
}

pub(super) fn router(door: Door) -> Router {
    Router::new()
        .route("/v1/partners", get(partners).post(admit))
        .route("/v1/partners/revoke", post(|State(door), body| revoke(Role::Partner, door, body)))
        .route("/v1/issuers", get(issuers).post(trust))
        .route("/v1/issuers/revoke", post(|State(door), body| revoke(Role::Issuer, door, body)))
        .route("/v1/credentials", get(credentials))
        .route("/v1/credentials/revoke", post(revoke_credential))
        .route("/v1/secrets", get(|State(door)| secrets(door, false)))
        .route("/v1/secret-checks", post(|State(door)| secrets(door, true)))
        .route("/v1/secrets/{name}", put(set_secret).delete(remove_secret))
        .route("/v1/keys/master", get(master_key).put(move_master_key))
        .route("/v1/keys", get(keys))
        .route("/v1/keys/rotate", post(rotate))
        .route("/v1/keys/withdraw", post(withdraw))
        .route("/v1/reload", post(reload))
        .route("/v1/agents/{name}/run", post(run))
        .merge(super::cluster::routes())
        .merge(super::collateral::routes())
        .merge(super::governance::routes())
        .merge(super::provenance::routes())
        .merge(super::sandboxes::routes())
        .merge(super::submissions::routes())
        .merge(super::tools::routes())
        .layer(DefaultBodyLimit::max(LARGEST_BODY))
        .layer(axum::middleware::from_fn_with_state(door.clone(), super::replicas::find_sandbox))
        .layer(axum::middleware::from_fn_with_state(door.clone(), super::audited::record))
        .with_state(door)
}

pub(super) fn read<T: serde::de::DeserializeOwned>(body: &[u8]) -> Result<T> {
    json::parse(body).map_err(Refusal::invalid_params)
}

async fn partners(State(Door { hub, .. }): State<Door>) -> Result<Json<Vec<Partner>>> {
    hub.store.partners(Role::Partner).await.map(Json)
}

async fn issuers(State(Door { hub, .. }): State<Door>) -> Result<Json<Vec<Partner>>> {
    hub.store.partners(Role::Issuer).await.map(Json)
}

async fn credentials(State(Door { hub, .. }): State<Door>) -> Result<Json<Vec<Issued>>> {
    hub.store.credentials().await.map(Json)
}

impl Door {
    /// What partners are being served.
    pub(super) fn site(&self) -> Result<Arc<Site>> {
        Ok(self.serving.upgrade().ok_or_else(not_serving)?.site())
    }

    pub(super) async fn reload_if_serving(&self) -> Result<()> {
        let Some(serving) = self.serving.upgrade() else { return Ok(()) };
        serving.reload().await.map(drop)
    }

    /// Tells it where collateral comes from, unless a serving hub has.
    pub(super) fn prepare_appraiser(&self, config: &Config) -> Result<()> {
        if self.serving.upgrade().is_none() {
            self.hub.appraiser.configure(config, outbound_client(config, &config.allow_private)?);
        }
        Ok(())
    }

    /// Has a serving hub take up edited sources of secrets now, and not in a moment.
    async fn follow_secret_sources(&self) -> Result<()> {
        let Some(serving) = self.serving.upgrade() else { return Ok(()) };
        if !self.hub.secrets.follow(&Config::load_secret_sources(&self.hub.config_path)?) {
            serving.current().await?;
        }
        Ok(())
    }

    /// The secrets, which can be changed under a serving hub even while its file is broken.
    async fn secrets(&self) -> &Secrets {
        // The hub reports a file that does not load, and keeps the old sources.
        let _ = self.follow_secret_sources().await;
        &self.hub.secrets
    }

    /// A submitted agent as it is served, or one loaded from the file as that is now.
    async fn agent_to_run(&self, name: &str) -> Result<(Arc<Agent>, Calls)> {
        let served = self.site().ok().and_then(|site| site.agent(name).ok().cloned());
        if let Some(agent) = served.filter(|agent| agent.config.submitted.is_some()) {
            return Ok((agent, None));
        }
        let config = Config::load(&self.hub.config_path)?;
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

    /// The configuration, and the hub's URL if that can be known. A serving hub gives its own, so
    /// that terms name only what is really being served.
    pub(super) async fn config(&self) -> Result<(Arc<Config>, Option<String>)> {
        if let Some(serving) = self.serving.upgrade() {
            return serving
                .current()
                .await
                .map(|site| (site.config.clone(), Some(site.url.clone())));
        }
        let config = Config::load(&self.hub.config_path)?;
        let known = config.public_url.is_some() || config.listen.port() != 0;
        let url = known.then(|| config.url(config.listen)).transpose()?;
        Ok((config.into(), url))
    }
}

async fn admit(State(door): State<Door>, body: Bytes) -> Result<Json<Value>> {
    let (terms, (config, url)) = (read(&body)?, door.config().await?);
    let Hub { admission, submissions, .. } = &*door.hub;
    let credential = admission.admit_partner((config, submissions.names()), url, terms).await?;
    submissions.enforced().await;
    Ok(Json(credential))
}

async fn trust(State(door): State<Door>, body: Bytes) -> Result<Json<Partner>> {
    let (terms, (config, _)) = (read(&body)?, door.config().await?);
    door.hub.admission.trust_issuer((config, door.hub.submissions.names()), terms).await.map(Json)
}

async fn reload(State(Door { serving, .. }): State<Door>) -> Result<Json<Value>> {
    let site = serving.upgrade().ok_or_else(not_serving)?.reload().await?;
    Ok(Json(json!({ "agents": site.agents().map(|agent| &agent.name).collect::<Vec<_>>() })))
}

async fn revoke(role: Role, Door { hub, .. }: Door, body: Bytes) -> Result<Json<Value>> {
    let did: Did = read(&body)?;
    hub.admission.revoke(role, did.clone()).await?;
    hub.submissions.enforced().await;
    Ok(Json(json!({ "revoked": did })))
}

async fn revoke_credential(
    State(Door { hub, .. }): State<Door>,
    body: Bytes,
) -> Result<Json<Value>> {
    let revocation: Revocation = read(&body)?;
    let answer = json!({ "revoked": revocation.id });
    hub.admission.revoke_credential(revocation).await.map(|()| Json(answer))
}

async fn secrets(door: Door, check: bool) -> Result<Json<Vec<Listing>>> {
    door.secrets().await.list(check).await.map(Json)
}

async fn remove_secret(State(door): State<Door>, Path(name): Path<String>) -> Result<Json<Value>> {
    door.secrets().await.remove(&name).await?;
    Ok(Json(json!({ "removed": name })))
}

async fn master_key(State(Door { hub, .. }): State<Door>) -> Result<Json<Whereabouts>> {
    master::whereabouts(&hub).map(Json)
}

async fn move_master_key(State(door): State<Door>, body: Bytes) -> Result<Json<Whereabouts>> {
    master::relocate(&door.hub, read(&body)?, door.serving.upgrade().is_some()).await.map(Json)
}

async fn set_secret(
    State(door): State<Door>,
    Path(name): Path<String>,
    value: Bytes,
) -> Result<Json<Value>> {
    door.secrets().await.set(&name, &value).await?;
    Ok(Json(json!({ "secret": name })))
}

async fn keys(State(Door { hub, .. }): State<Door>) -> Json<Vec<Listed>> {
    Json(hub.keys.listed())
}

async fn rotate(State(Door { hub, .. }): State<Door>, body: Bytes) -> Result<Json<Vec<Listed>>> {
    hub.rotate_keys(read(&body)?).await.map(|()| Json(hub.keys.listed()))
}

async fn withdraw(State(Door { hub, .. }): State<Door>, body: Bytes) -> Result<Json<Vec<Listed>>> {
    hub.withdraw_key(read(&body)?).await.map(|()| Json(hub.keys.listed()))
}

async fn run(
    State(door): State<Door>,
    Path(name): Path<String>,
    body: Bytes,
) -> Result<impl IntoResponse> {
    let (hub, message) = (&door.hub, read::<Message>(&body)?);
    let (agent, calls) = door.agent_to_run(&name).await?;

    let (author, mut notices) = mpsc::channel(QUEUED_NOTICES);
    let request = SendMessageRequest { message, configuration: None, metadata: None, tenant: None };
    let admitted = Admitted::operator(agent, &door);
    let observer = Observer::Author(author);
    let sent = Sent { request, received: &body, extensions: Vec::new(), webhook: None, observer };
    let mut events = hub.tasks.stream(&admitted, sent).await?;
    // Notices go first, so that all of them are out before the event that ends the task.
    let lines = stream::poll_fn(move |context| match notices.poll_recv(context) {
        std::task::Poll::Ready(Some(notice)) => Some(Ok(RunLine::Notice(notice))).into(),
        _ => events
            .poll_next_unpin(context)
            .map_ok(|event| RunLine::Task(Box::new((*event).clone()))),
    });
    let lines = lines.map(move |line| {
        let _held = &calls;
        line.unwrap_or_else(|refusal| RunLine::Refused(refusal.code.into(), refusal.message))
    });
    Ok(Sse::new(lines.map(|line| Event::default().json_data(line))))
}

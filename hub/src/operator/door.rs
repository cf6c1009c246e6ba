//! The way in to the operator's routes, which are never on the partners' listener.
//!
//! Those that need the configuration read the file as it is now, so an author's edit counts at
//! the next `lazaret run`.

use std::sync::{Arc, Weak};

use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::middleware::{from_fn, from_fn_with_state, map_response};
use axum::response::{IntoResponse, Response};

use super::route::Route;
use super::{
    agents, audited, cluster, collateral, governance, keys, partners, provenance, replicas,
    sandboxes, sessions, status, submissions, tasks,
};
use crate::agents::Site;
use crate::config::Config;
use crate::hub::Hub;
use crate::refusal::{Kind, Result};
use crate::server::{Reloader, not_serving};

const LARGEST_BODY: usize = 128 << 20;

/// Proof that a request came through an operators' door.
#[derive(Debug, Clone)]
pub(crate) struct Door {
    pub(super) hub: Arc<Hub>,
    /// Dangling unless the hub is serving.
    pub(super) serving: Weak<Reloader>,
    pub(super) via: Via,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Via {
    Socket,
    /// With a session, whose roles decide.
    Console,
    /// Another replica has allowed and logged it.
    Replica,
}

/// Every route. The router, the check of roles and the OpenAPI document have no other source.
pub(super) fn routes() -> Vec<Route> {
    let all = [
        status::routes,
        agents::routes,
        partners::routes,
        tasks::routes,
        governance::routes,
        sandboxes::routes,
        provenance::routes,
        submissions::routes,
        keys::routes,
        collateral::routes,
        cluster::routes,
        sessions::routes,
    ];
    all.into_iter().flat_map(|routes| routes()).collect()
}

/// The API as the console has it. A request must carry its [`crate::console::Operator`].
pub(crate) fn for_console(hub: Arc<Hub>, serving: &Arc<Reloader>) -> Router {
    router(Door { hub, serving: Arc::downgrade(serving), via: Via::Console })
}

pub(super) fn router(door: Door) -> Router {
    let add = |router: Router<Door>, Route { path, right, handler, .. }| {
        let handler = handler
            .route_layer(from_fn_with_state(door.clone(), replicas::find_holder))
            .route_layer(from_fn_with_state((door.clone(), right), audited::allow));
        router.route(path, handler)
    };
    let router = (routes().into_iter().fold(Router::new(), add))
        .layer(DefaultBodyLimit::max(LARGEST_BODY))
        .fallback(async || Kind::NotFound.refuse("not_found", "`lazaret openapi` lists the routes"))
        .layer(map_response(in_the_documented_form));
    match door.via {
        Via::Socket => router.layer(from_fn(super::unread::discard)).with_state(door),
        _ => router.with_state(door),
    }
}

/// The router's own refusals, of a path's parameter or of a method, are plain text.
async fn in_the_documented_form(response: Response) -> Response {
    let kind = response.headers().get(http::header::CONTENT_TYPE);
    let status = response.status();
    if !status.is_client_error() || kind.is_some_and(|it| it == "application/json") {
        return response;
    }
    let cause = axum::body::to_bytes(response.into_body(), 4096).await.unwrap_or_default();
    let cause = format!("{status} {}", String::from_utf8_lossy(&cause));
    (status, Kind::InvalidRequest.refuse("invalid_request", cause.trim_end())).into_response()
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
            self.hub.appraiser.configure(config, config.outbound_client(&config.allow_private)?);
        }
        Ok(())
    }

    /// Has a serving hub take up edited sources of secrets now, and not in a moment.
    pub(super) async fn follow_secret_sources(&self) -> Result<()> {
        let Some(serving) = self.serving.upgrade() else { return Ok(()) };
        if !self.hub.secrets.follow(&Config::load_secret_sources(&self.hub.config_path)?) {
            serving.current().await?;
        }
        Ok(())
    }

    /// What is being served, which can be read while the file is broken; or else the file.
    pub(super) fn config_in_force(&self) -> Result<Arc<Config>> {
        self.site().map(|site| site.config.clone()).or_else(|_| self.config_to_run().map(Arc::new))
    }

    /// The file as it is now. The console gets only what is in force, since a hook may have held or
    /// denied the file's last edit.
    pub(super) fn config_to_run(&self) -> Result<Config> {
        match self.via {
            Via::Socket => Config::load(&self.hub.config_path),
            _ => Ok(Config::clone(&self.serving.upgrade().ok_or_else(not_serving)?.written())),
        }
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

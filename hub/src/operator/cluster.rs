//! The operator's routes for replicas, workers and backups.

use std::time::Duration;

use axum::Json;
use axum::extract::{Path, State};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Door;
use super::route::{Download, Given, Route, route};
use crate::cluster::workers::Listed;
use crate::console::Right::{Administer, Own, See};
use crate::refusal::Result;
use crate::store::{Duty, Replica};

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct NewToken {
    pub(crate) uses: u32,
    /// In seconds.
    pub(crate) expires_in: u64,
}

#[derive(Serialize, JsonSchema)]
struct WorkerState {
    worker: String,
    state: Duty,
}

#[derive(Serialize, JsonSchema)]
struct JoinToken {
    token: String,
}

#[rustfmt::skip]
pub(super) fn routes() -> Vec<Route> {
    vec![
        route("GET /v1/replicas", (See, "replica list"), replicas, "List a cluster's replicas"),
        route("GET /v1/workers", (See, "worker list"), workers, "List the workers"),
        route("PUT /v1/workers/{name}/state", (Administer, "worker drain"), set_state, "Drain, resume or revoke a worker"),
        route("POST /v1/join-tokens", (Own, "worker token"), new_token, "Make a token with which workers join"),
        route("POST /v1/backup", (Own, "backup"), |door| backup(door, false), "All that the hub stores, less its keys"),
        route("POST /v1/backup-with-keys", (Own, "backup"), |door| backup(door, true), "The same with its keys"),
    ]
}

async fn replicas(State(door): State<Door>) -> Result<Json<Vec<Replica>>> {
    door.hub.store.replicas().await.map(Json)
}

async fn workers(State(door): State<Door>) -> Result<Json<Vec<Listed>>> {
    door.hub.cluster.fleet.list().await.map(Json)
}

async fn set_state(
    State(door): State<Door>,
    Path(name): Path<String>,
    Given(state): Given<Duty>,
) -> Result<Json<WorkerState>> {
    let worker = door.hub.cluster.fleet.clone().set_duty(name, state).await?;
    Ok(Json(WorkerState { worker, state }))
}

async fn new_token(
    State(door): State<Door>,
    Given(new): Given<NewToken>,
) -> Result<Json<JoinToken>> {
    let token =
        door.hub.cluster.fleet.new_token(new.uses, Duration::from_secs(new.expires_in)).await?;
    Ok(Json(JoinToken { token: token.to_string() }))
}

async fn backup(State(door): State<Door>, with_keys: bool) -> Result<Download> {
    let file = crate::backup::make(&door.hub, with_keys).await?;
    Ok(Download::of_file("application/octet-stream", file))
}

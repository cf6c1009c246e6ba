//! The operator's routes for replicas, workers and backups.

use std::time::Duration;

use axum::body::Body;
use axum::extract::{Path, State};
use axum::routing::{get, post, put};
use axum::{Json, Router};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio_util::io::ReaderStream;

use super::api::{Door, read};
use crate::cluster::workers::Listed;
use crate::refusal::Result;
use crate::store::Replica;

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct NewToken {
    pub(crate) uses: u32,
    /// In seconds.
    pub(crate) expires_in: u64,
}

pub(super) fn routes() -> Router<Door> {
    Router::new()
        .route("/v1/replicas", get(replicas))
        .route("/v1/workers", get(workers))
        .route("/v1/workers/{name}/state", put(set_state))
        .route("/v1/join-tokens", post(new_token))
        .route("/v1/backup", post(|State(door)| backup(door, false)))
        .route("/v1/backup-with-keys", post(|State(door)| backup(door, true)))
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
    body: Bytes,
) -> Result<Json<Value>> {
    let state = read(&body)?;
    let worker = door.hub.cluster.fleet.clone().set_duty(name, state).await?;
    Ok(Json(json!({ "worker": worker, "state": state })))
}

async fn new_token(State(door): State<Door>, body: Bytes) -> Result<Json<Value>> {
    let NewToken { uses, expires_in } = read(&body)?;
    let token = door.hub.cluster.fleet.new_token(uses, Duration::from_secs(expires_in)).await?;
    Ok(Json(json!({ "token": token })))
}

async fn backup(door: Door, with_keys: bool) -> Result<Body> {
    let file = tokio::fs::File::from_std(crate::backup::make(&door.hub, with_keys).await?);
    Ok(Body::from_stream(ReaderStream::with_capacity(file, 1 << 16)))
}

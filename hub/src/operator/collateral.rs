//! The operator's routes for collateral.

use axum::extract::State;
use axum::routing::{get, post};
use axum::{Json, Router};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use serde_json::{Value, json};

use super::api::{Door, read};
use crate::appraiser::{Listed, Transferred};
use crate::refusal::{Kind, Refusal, Result};

pub(super) fn routes() -> Router<Door> {
    Router::new()
        .route("/v1/collateral", get(list).post(import))
        .route("/v1/collateral/export", get(export))
        .route("/v1/collateral/fetch", post(fetch))
        .route("/v1/collateral/forget", post(forget))
}

/// Each with its name.
fn files(body: &[u8]) -> Result<Vec<(String, Vec<u8>)>> {
    let decode = |(name, text): (String, String)| {
        Ok((name, STANDARD.decode(text).map_err(Refusal::invalid_params)?))
    };
    read::<Vec<_>>(body)?.into_iter().map(decode).collect()
}

async fn list(State(door): State<Door>) -> Result<Json<Vec<Listed>>> {
    door.hub.appraiser.list().await.map(Json)
}

async fn export(State(door): State<Door>) -> Result<Json<Value>> {
    door.hub.appraiser.export().await.map(Json)
}

async fn import(State(door): State<Door>, body: Bytes) -> Result<Json<Transferred>> {
    door.hub.appraiser.import(files(&body)?).await.map(Json)
}

async fn fetch(State(door): State<Door>, body: Bytes) -> Result<Json<Vec<Listed>>> {
    let (config, _) = door.config().await?;
    if config.collateral.offline {
        return Err(Kind::Usage
            .refuse("offline", "`collateral.offline` is set; fetch elsewhere, and import here"));
    }
    door.prepare_appraiser(&config)?;
    let evidence = |(name, file): (String, Vec<u8>)| {
        lazaret_attestation::vendor::evidence(&file).map_err(|reason| {
            Kind::Failed.refuse(reason.code.as_str(), format!("{name}: {}", reason.message))
        })
    };
    door.hub
        .appraiser
        .fetch_for(files(&body)?.into_iter().map(evidence).collect::<Result<_>>()?)
        .await
        .map(Json)
}

async fn forget(State(door): State<Door>, body: Bytes) -> Result<Json<Value>> {
    let key: String = read(&body)?;
    door.hub.appraiser.forget(&key).await.map(|()| Json(json!({ "forgotten": key })))
}

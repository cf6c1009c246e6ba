//! The operator's routes for collateral.

use axum::Json;
use axum::extract::State;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Door;
use super::route::{Foreign, Given, Route, route};
use crate::appraiser::{Listed, Transferred};
use crate::console::Right::{Own, See};
use crate::refusal::{Kind, Refusal, Result};

/// Each file's name, and its content in base64.
#[derive(Deserialize, JsonSchema)]
struct Files(Vec<(String, String)>);

#[derive(Serialize, JsonSchema)]
struct Forgotten {
    forgotten: String,
}

#[rustfmt::skip]
pub(super) fn routes() -> Vec<Route> {
    vec![
        route("GET /v1/collateral", (See, "collateral list"), list, "List the vendors' collateral that is stored"),
        route("POST /v1/collateral", (Own, "collateral import"), import, "Store collateral from files"),
        route("GET /v1/collateral/export", (Own, "collateral export"), export, "All of it, as a file that can be imported"),
        route("POST /v1/collateral/fetch", (Own, "collateral fetch"), fetch, "Fetch what this evidence needs, or refresh all"),
        route("POST /v1/collateral/forget", (Own, "collateral forget"), forget, "Remove one item"),
    ]
}

fn decoded(Files(files): Files) -> Result<Vec<(String, Vec<u8>)>> {
    let decode = |(name, text): (String, String)| {
        Ok((name, STANDARD.decode(text).map_err(Refusal::invalid_params)?))
    };
    files.into_iter().map(decode).collect()
}

async fn list(State(door): State<Door>) -> Result<Json<Vec<Listed>>> {
    door.hub.appraiser.list().await.map(Json)
}

async fn export(State(door): State<Door>) -> Result<Json<Foreign<Value>>> {
    door.hub.appraiser.export().await.map(|it| Json(Foreign(it)))
}

async fn import(State(door): State<Door>, Given(files): Given<Files>) -> Result<Json<Transferred>> {
    door.hub.appraiser.import(decoded(files)?).await.map(Json)
}

async fn fetch(State(door): State<Door>, Given(files): Given<Files>) -> Result<Json<Vec<Listed>>> {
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
        .fetch_for(decoded(files)?.into_iter().map(evidence).collect::<Result<_>>()?)
        .await
        .map(Json)
}

async fn forget(State(door): State<Door>, Given(key): Given<String>) -> Result<Json<Forgotten>> {
    door.hub.appraiser.forget(&key).await.map(|()| Json(Forgotten { forgotten: key }))
}

//! The operator's routes for secrets and for the hub's keys.

use axum::Json;
use axum::extract::{Path, State};
use bytes::Bytes;
use lazaret_identity::Did;
use lazaret_identity::vouch::Purpose;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Door;
use super::route::{Given, Route, route};
use crate::console::Right::{Administer, Own, See};
use crate::refusal::Result;
use crate::secrets::master::{self, Destination, Whereabouts};
use crate::secrets::{Listing, Secrets};
use crate::state::Listed;

/// Such as `cards` or `log`.
#[derive(Deserialize, JsonSchema)]
struct Purposes(#[schemars(with = "Vec<String>")] Vec<Purpose>);

/// A `did:key`.
#[derive(Deserialize, JsonSchema)]
struct RetiredKey(#[schemars(with = "String")] Did);

#[derive(Serialize, JsonSchema)]
struct SecretSet {
    secret: String,
}

#[derive(Serialize, JsonSchema)]
struct SecretRemoved {
    removed: String,
}

#[rustfmt::skip]
pub(super) fn routes() -> Vec<Route> {
    vec![
        route("GET /v1/secrets", (Administer, "secret list"), |door| secrets(door, false), "List the secrets, without their values"),
        route("POST /v1/secret-checks", (Administer, "secret list --check"), |door| secrets(door, true), "Try to read each secret"),
        route("PUT /v1/secrets/{name}", (Own, "secret set"), set_secret, "Store a secret"),
        route("DELETE /v1/secrets/{name}", (Own, "secret remove"), remove_secret, "Delete a stored secret"),
        route("GET /v1/keys", (See, "key list"), keys, "List the hub's public keys"),
        route("POST /v1/keys/rotate", (Own, "key rotate"), rotate, "Make new keys for these purposes"),
        route("POST /v1/keys/withdraw", (Own, "key withdraw"), withdraw, "Stop believing a retired key"),
        route("GET /v1/keys/master", (Own, "key master"), master_key, "Where the master key is kept"),
        route("PUT /v1/keys/master", (Own, "key master"), move_master_key, "Move the master key"),
    ]
}

impl Door {
    /// The secrets, which can be changed under a serving hub even while its file is broken.
    async fn secrets(&self) -> &Secrets {
        // The hub reports a file that does not load, and keeps the old sources.
        let _ = self.follow_secret_sources().await;
        &self.hub.secrets
    }
}

async fn secrets(State(door): State<Door>, check: bool) -> Result<Json<Vec<Listing>>> {
    door.secrets().await.list(check).await.map(Json)
}

async fn set_secret(
    State(door): State<Door>,
    Path(name): Path<String>,
    value: Bytes,
) -> Result<Json<SecretSet>> {
    door.secrets().await.set(&name, &value).await?;
    Ok(Json(SecretSet { secret: name }))
}

async fn remove_secret(
    State(door): State<Door>,
    Path(name): Path<String>,
) -> Result<Json<SecretRemoved>> {
    door.secrets().await.remove(&name).await?;
    Ok(Json(SecretRemoved { removed: name }))
}

async fn master_key(State(Door { hub, .. }): State<Door>) -> Result<Json<Whereabouts>> {
    master::whereabouts(&hub).map(Json)
}

async fn move_master_key(
    State(door): State<Door>,
    Given(to): Given<Destination>,
) -> Result<Json<Whereabouts>> {
    master::relocate(&door.hub, to, door.serving.upgrade().is_some()).await.map(Json)
}

async fn keys(State(Door { hub, .. }): State<Door>) -> Json<Vec<Listed>> {
    Json(hub.keys.listed())
}

async fn rotate(
    State(Door { hub, .. }): State<Door>,
    Given(Purposes(purposes)): Given<Purposes>,
) -> Result<Json<Vec<Listed>>> {
    hub.rotate_keys(purposes).await.map(|()| Json(hub.keys.listed()))
}

async fn withdraw(
    State(Door { hub, .. }): State<Door>,
    Given(RetiredKey(key)): Given<RetiredKey>,
) -> Result<Json<Vec<Listed>>> {
    hub.withdraw_key(key).await.map(|()| Json(hub.keys.listed()))
}

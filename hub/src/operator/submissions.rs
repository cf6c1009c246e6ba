//! The operator's routes for submitted agents.

use axum::Json;
use axum::extract::{Path, State};
use lazaret_image::Digest;

use super::Door;
use super::route::{Download, Given, Route, route};
use crate::console::Right::{Administer, Own, See};
use crate::refusal::Result;
use crate::submissions::{Decision, Grant, Listed, Manifest, Rejection, Review};

#[rustfmt::skip]
pub(super) fn routes() -> Vec<Route> {
    vec![
        route("GET /v1/submissions", (See, "agent list"), list, "List the agents that partners have submitted"),
        route("GET /v1/submissions/{name}", (Own, "agent show"), review, "What a version asks for, and what has changed"),
        route("GET /v1/submissions/{name}/archives/{digest}", (Own, "agent unpack"), archive, "A version's files, as a tar archive"),
        route("GET /v1/submissions/{name}/granted", (Own, "policy explain"), granted, "The approved manifest, and its grant"),
        route("POST /v1/submissions/{name}/approve", (Own, "agent approve"), approve, "Let one version run"),
        route("POST /v1/submissions/{name}/reject", (Own, "agent reject"), reject, "Turn down the pending version"),
        route("POST /v1/submissions/{name}/stop", (Administer, "agent stop"), stop, "End an agent's tasks and sandboxes"),
        route("POST /v1/submissions/{name}/release", (Own, "agent release"), release, "Stop an agent, remove its code and free its name"),
    ]
}

async fn list(State(Door { hub, .. }): State<Door>) -> Json<Vec<Listed>> {
    Json(hub.submissions.list())
}

async fn review(State(door): State<Door>, Path(name): Path<String>) -> Result<Json<Review>> {
    let (config, _) = door.config().await?;
    door.hub.submissions.review(&name, &config).await.map(Json)
}

async fn granted(
    State(Door { hub, .. }): State<Door>,
    Path(name): Path<String>,
) -> Result<Json<(Manifest, Grant)>> {
    hub.submissions.granted(&name).map(Json)
}

async fn archive(
    State(Door { hub, .. }): State<Door>,
    Path((name, digest)): Path<(String, Digest)>,
) -> Result<Download> {
    Ok(Download::new("application/x-tar", hub.submissions.archive(&name, digest)?))
}

async fn approve(
    State(door): State<Door>,
    Path(name): Path<String>,
    Given(decision): Given<Decision>,
) -> Result<Json<Listed>> {
    let ((config, _), hub) = (door.config().await?, &door.hub);
    hub.submissions.approve(&name, decision, (config, hub.residents.clone())).await.map(Json)
}

async fn reject(
    State(Door { hub, .. }): State<Door>,
    Path(name): Path<String>,
    Given(rejection): Given<Rejection>,
) -> Result<Json<Listed>> {
    hub.submissions.reject(&name, rejection).await.map(Json)
}

async fn stop(
    State(Door { hub, .. }): State<Door>,
    Path(name): Path<String>,
) -> Result<Json<Listed>> {
    hub.submissions.stop(&name).await.map(Json)
}

async fn release(
    State(Door { hub, .. }): State<Door>,
    Path(name): Path<String>,
) -> Result<Json<Listed>> {
    hub.submissions.release(&name, &hub.residents).await.map(Json)
}

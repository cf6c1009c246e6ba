//! The routes for receipts, for the log's hashes in the C2SP formats, and for this hub as a witness.

use axum::Json;
use axum::extract::{Path, Request, State};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use http::{StatusCode, header};
use lazaret_provenance::tile;

use super::incoming::{Audience, Incoming};
use super::{Front, Reloading, access};
use crate::log::Reader;
use crate::log::witness::Answer;
use crate::refusal::{Kind, Refusal, Result};
use crate::store::Detail;

const TEXT: &str = "text/plain; charset=utf-8";

pub(super) fn routes() -> Vec<(&'static str, MethodRouter<Reloading>)> {
    vec![
        ("GET /agents/{agent}/receipts/{task}", get(receipt)),
        ("POST /agents/{agent}/receipts/{task}", post(acknowledge)),
        ("GET /log/checkpoint", get(checkpoint)),
        ("GET /log/consistency/{old}", get(consistency)),
        ("GET /log/tile/{*path}", get(tile)),
        ("POST /witness/add-checkpoint", post(add_checkpoint)),
        ("GET /witness/{origin}/checkpoint", get(witnessed)),
    ]
}

/// Admits a request about one of its sender's own tasks.
async fn own_task(
    front: &Front,
    (agent, task): &(String, String),
    request: Request,
) -> Result<Incoming> {
    let (hub, agent) = (&front.hub, front.site.agent(agent)?);
    let request = Incoming::read(front, Audience::Partners, request).await?;
    let admitted = request.admit(front, agent).await?;
    hub.tasks.find(&admitted, task, Detail::NONE).await?;
    if !agent.config.gives_receipts() {
        return Err(
            Kind::Forbidden.refuse("no_receipts", "this agent gives its callers no receipts")
        );
    }
    Ok(request)
}

async fn receipt(
    State(front): State<Front>,
    Path(path): Path<(String, String)>,
    request: Request,
) -> Result<impl IntoResponse> {
    own_task(&front, &path, request).await?;
    front.hub.catalog.receipt(&path.1, Reader::Caller).await.map(access::private)
}

async fn acknowledge(
    State(front): State<Front>,
    Path(path): Path<(String, String)>,
    request: Request,
) -> Result<impl IntoResponse> {
    let request = own_task(&front, &path, request).await?;
    let trail = front.hub.store.any_task(&path.1, Detail::NONE).await?.trail;
    front.hub.catalog.acknowledge(&trail, &String::from_utf8_lossy(&request.body)).await?;
    Ok(Json(serde_json::json!({ "acknowledged": path.1 })))
}

fn not_found() -> Refusal {
    Kind::NotFound.refuse("not_found", "the log has nothing here, or is not public")
}

fn public(front: &Front) -> Result<&crate::log::Catalog> {
    front.site.config.log.public.then_some(&*front.hub.catalog).ok_or_else(not_found)
}

fn text(body: String) -> Response {
    ([(header::CONTENT_TYPE, TEXT), (header::CACHE_CONTROL, "no-cache")], body).into_response()
}

async fn checkpoint(State(front): State<Front>) -> Result<Response> {
    let note = public(&front)?.published().await?.note;
    front.hub.store.with_cosignatures(note).await.map(text)
}

async fn consistency(State(front): State<Front>, Path(old): Path<String>) -> Result<Response> {
    let (catalog, old) = (public(&front)?, old.parse().map_err(|_| not_found())?);
    Ok(text(catalog.update(old, catalog.published().await?).await?.to_string()))
}

async fn tile(State(front): State<Front>, Path(path): Path<String>) -> Result<impl IntoResponse> {
    let tile = public(&front)?.tile(tile::Path::read(&path).ok_or_else(not_found)?).await?;
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream"),
        (header::CACHE_CONTROL, "max-age=86400, immutable"),
    ];
    Ok((headers, tile.ok_or_else(not_found)?))
}

async fn add_checkpoint(State(front): State<Front>, request: Request) -> Result<Response> {
    let request = Incoming::read(&front, Audience::Partners, request).await?;
    Ok(
        match front.hub.witness.add(&front.site.config.log.witnessed_logs(), &request.body).await? {
            Answer::Cosigned(line) => text(line),
            Answer::Conflict(size) => (
                StatusCode::CONFLICT,
                [(header::CONTENT_TYPE, "text/x.tlog.size")],
                format!("{size}\n"),
            )
                .into_response(),
            Answer::Inconsistent => {
                let words = "the proof does not lead from the last checkpoint to this one\n";
                (StatusCode::UNPROCESSABLE_ENTITY, text(words.into())).into_response()
            }
        },
    )
}

async fn witnessed(
    State(Front { hub, site }): State<Front>,
    Path(origin): Path<String>,
) -> Result<Response> {
    hub.witness.latest(&site.config.log.witnessed_logs(), &origin).await.map(text)
}

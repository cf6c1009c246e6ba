//! The operator's routes for anybody's tasks: to list, follow, undo, replay and erase them.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, State};
use futures_util::StreamExt;
use lazaret_provenance::receipt::Receipt;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::route::{Asked, Events, Foreign, Given, Route, route};
use super::{Door, RunLine};
use crate::admission::Admitted;
use crate::agents::{Loader, Undone};
use crate::config::{Config, HeldImage, ImageSource};
use crate::console::Right::{Administer, Own, Read, See};
use crate::governance::{Difference, Player};
use crate::images::Images;
use crate::log::{By, Node, Page, Question, Reader};
use crate::refusal::{Kind, Refusal, Result};
use crate::retention::Erased;
use crate::store::{Erasable, StoredEffect, TaskRow, TaskSearch, TaskUsage};
use crate::tasks::{Replayed, not_found};
use crate::telemetry::metrics;

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Replay {
    /// In place of the one that the task ran on.
    pub(crate) image: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "ReplayReport")]
pub(crate) struct Report {
    #[serde(flatten)]
    pub(crate) replayed: Replayed,
    /// The `image` and `code` that the task ran with, and those of the replay.
    pub(crate) ran_with: [Value; 2],
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Undoing {
    number: Option<u32>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Recent {
    agent: Option<String>,
    last: Option<u32>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Start {
    /// The `next` of the page before.
    #[serde(default)]
    from: u64,
}

/// A task, and one page of its entries in the log.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Timeline {
    pub(crate) task: TaskRow,
    #[serde(flatten)]
    pub(crate) page: Page,
}

#[rustfmt::skip]
pub(super) fn routes() -> Vec<Route> {
    vec![
        route("GET /v1/tasks", (See, "task list"), list, "List tasks, the latest first"),
        route("GET /v1/tasks/{id}", (See, "task show"), tree, "A task and all that it has started, here and on other hubs"),
        route("GET /v1/tasks/{id}/timeline", (See, "task watch"), timeline, "What the log says of a task so far"),
        route("GET /v1/tasks/{id}/events", (Read, "task output"), events, "A task with its messages and artifacts, and then its events"),
        route("GET /v1/tasks/{id}/effects", (See, "task effects"), effects, "List a task's writes"),
        route("GET /v1/tasks/{id}/receipt", (Read, "receipt export"), receipt, "A task's receipt, with its salts"),
        route("POST /v1/tasks/{id}/undo", (Administer, "task undo"), undo, "Take back a task's reversible writes"),
        route("POST /v1/tasks/{id}/replay", (Own, "task replay"), replay, "Run a recorded task again"),
        route("POST /v1/tasks/{id}/erase", (Own, "task erase"), erase_task, "Erase a task's payloads"),
        route("GET /v1/usage", (See, "sandbox usage"), usage, "What the latest tasks have used of their sandboxes"),
    ]
}

async fn list(
    State(door): State<Door>,
    Asked(mut search): Asked<TaskSearch>,
) -> Result<Json<Vec<TaskRow>>> {
    if let Some(partner) = &mut search.partner {
        *partner = door.partner(partner).await?;
    }
    door.hub.store.task_rows(&search).await.map(Json)
}

async fn usage(
    State(door): State<Door>,
    Asked(recent): Asked<Recent>,
) -> Result<Json<Vec<TaskUsage>>> {
    door.hub.store.task_usage(recent.agent.as_deref(), recent.last.unwrap_or(20)).await.map(Json)
}

async fn timeline(
    State(Door { hub, .. }): State<Door>,
    Path(id): Path<String>,
    Asked(Start { from }): Asked<Start>,
) -> Result<Json<Timeline>> {
    // First, so that a task which has ended has its outcome in the log that is read.
    let search = TaskSearch { id: Some(id.clone()), ..TaskSearch::default() };
    let task = hub.store.task_rows(&search).await?.pop().ok_or_else(|| not_found(&id))?;
    hub.governor.flush().await?;
    let page = hub.catalog.ask(&Question { task: Some(id), from, ..Question::default() }).await?;
    Ok(Json(Timeline { task, page }))
}

async fn events(State(door): State<Door>, Path(id): Path<String>) -> Result<Events<RunLine>> {
    Ok(Events(door.hub.tasks.overhear(&id, &door).await?.map(RunLine::of).boxed()))
}

async fn effects(
    State(Door { hub, .. }): State<Door>,
    Path(id): Path<String>,
) -> Result<Json<Vec<StoredEffect>>> {
    hub.store.task_standing(&id).await?.ok_or_else(|| crate::tasks::not_found(&id))?;
    hub.store.effects(&id).await.map(Json)
}

async fn undo(
    State(door): State<Door>,
    Path(id): Path<String>,
    Given(Undoing { number }): Given<Undoing>,
) -> Result<Json<Vec<Undone>>> {
    // Apart, so that an operator who hangs up leaves none half done.
    let undoing = tokio::spawn(async move {
        let config = door.config_to_run()?;
        door.prepare_appraiser(&config)?;
        Loader::new(&door.hub, &config, false)?.undo(&id, number).await
    });
    undoing.await.map_err(Refusal::internal)?.map(Json)
}

async fn tree(State(door): State<Door>, Path(id): Path<String>) -> Result<Json<Node>> {
    door.hub.governor.flush().await?;
    door.hub.catalog.tree(&id).await.map(Json)
}

async fn receipt(
    State(door): State<Door>,
    Path(id): Path<String>,
) -> Result<Json<Foreign<Receipt>>> {
    door.hub.catalog.receipt(&id, Reader::Operator).await.map(|it| Json(Foreign(it)))
}

/// The one that was asked for, or else the very root that the task had, if that was an image.
async fn image_for_replay(
    config: &Config,
    asked: Option<String>,
    ran_with: &Value,
) -> Result<Option<ImageSource>> {
    let root = ran_with.get("image").and_then(|root| root.as_str()?.parse().ok());
    let (None, Some(root)) = (&asked, root) else {
        return Ok(asked.map(|image| image.parse()).transpose()?);
    };
    let image = Images::open(config, None)?.cache.by_digest(root).await?.ok_or_else(|| {
        let message = format!("the task's image, {root}, has been pruned; name one with `--image`");
        Kind::NotFound.refuse("image_pruned", message)
    })?;
    Ok(Some(ImageSource::Held(HeldImage(image))))
}

async fn replay(
    State(door): State<Door>,
    Path(id): Path<String>,
    Given(Replay { image }): Given<Replay>,
) -> Result<Json<Report>> {
    // Apart, so that an operator who hangs up leaves no copy of the task's messages.
    let replaying = tokio::spawn(async move {
        let (hub, recorded) = (&door.hub, door.hub.catalog.tree(&id).await?);
        let player = Arc::new(Player::load(&hub.governor, &id).await?);
        let (name, ran_with) = (recorded.text("agent"), recorded.ran_with());
        let mut config = Config::load(&hub.config_path)?;
        if let Some(source) = image_for_replay(&config, image, &ran_with).await? {
            config.run_on(name, source);
        }
        let (agent, _calls) = door.load_for_one_run(config, name).await?;
        let mut replayed = hub.tasks.replay(Admitted::operator(agent, &door), player).await?;
        hub.erase(Erasable::Task(&replayed.task), By::Operator).await?;
        let denied = [hub.catalog.denials(&id).await?, hub.catalog.denials(&replayed.task).await?];
        replayed.difference = Difference::with_denials(replayed.difference, denied);
        metrics::replayed(replayed.difference.is_none());
        let ran_with = [ran_with, hub.catalog.tree(&replayed.task).await?.ran_with()];
        Ok(Report { replayed, ran_with })
    });
    replaying.await.map_err(Refusal::internal)?.map(Json)
}

async fn erase_task(
    State(Door { hub, .. }): State<Door>,
    Path(id): Path<String>,
) -> Result<Json<Erased>> {
    let (_, _, has_ended) = hub.store.task_standing(&id).await?.ok_or_else(|| not_found(&id))?;
    if !has_ended {
        return Err(Kind::Failed.refuse("task_not_ended", "a task can be erased once it has ended"));
    }
    hub.erase_replays().await?;
    let (mut erased, mut tree) = (Erased::default(), vec![id]);
    while let Some(task) = tree.pop() {
        erased.tasks += hub.erase(Erasable::Task(&task), By::Operator).await?;
        tree.extend(hub.store.calls(&task).await?.into_iter().map(|call| call.task));
    }
    Ok(Json(erased))
}

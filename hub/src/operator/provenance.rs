//! The operator's routes for the log, receipts, replays and erasure.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::response::IntoResponse;
use axum::routing::{get, post};
use axum::{Json, Router};
use bytes::Bytes;
use lazaret_provenance::receipt::Receipt;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Door;
use super::api::read;
use crate::admission::Admitted;
use crate::config::{Config, HeldImage, ImageSource};
use crate::governance::{Difference, Player};
use crate::images::Images;
use crate::log::{By, Export, Node, Page, Question, Reader, witness};
use crate::refusal::{Kind, Refusal, Result};
use crate::retention::Erased;
use crate::store::{Erasable, Role};
use crate::tasks::{Replayed, not_found};
use crate::text;

/// On a bundle, how many entries it has.
pub(crate) const ENTRIES: &str = "lazaret-entries";

/// What is asked, as JSON.
#[derive(Debug, Deserialize)]
struct Asked {
    #[serde(default)]
    q: Option<String>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Replay {
    /// In place of the one that the task ran on.
    pub(crate) image: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Report {
    #[serde(flatten)]
    pub(crate) replayed: Replayed,
    /// The `image` and `code` that the task ran with, and those of the replay.
    pub(crate) ran_with: [Value; 2],
}

pub(super) fn routes() -> Router<Door> {
    Router::new()
        .route("/v1/log/key", get(keys))
        .route("/v1/log/checkpoint", get(checkpoint))
        .route("/v1/log/bundle", get(bundle))
        .route("/v1/log/entries", get(entries))
        .route("/v1/tasks/{id}", get(tree))
        .route("/v1/tasks/{id}/receipt", get(receipt))
        .route("/v1/tasks/{id}/replay", post(replay))
        .route("/v1/tasks/{id}/erase", post(erase_task))
        .route("/v1/partners/erase", post(erase_partner))
}

impl Asked {
    fn read<T: serde::de::DeserializeOwned>(&self) -> Result<T> {
        read(self.q.as_deref().unwrap_or("{}").as_bytes())
    }
}

impl Door {
    /// Logs what has been waiting for a commit to share.
    async fn settle(&self) -> Result<()> {
        self.hub.admission.record_skipped_refusals().await?;
        self.hub.governor.flush().await
    }

    /// Has the log witnessed as it is now. The log can be read whatever comes of that.
    async fn have_witnessed(&self) -> Vec<(String, String)> {
        let served = self.site().map(|site| site.config.clone());
        match served.or_else(|_| Config::load(&self.hub.config_path).map(Arc::new)) {
            Ok(config) => witness::gather(&self.hub.catalog, &config, true).await,
            Err(_) => Vec::new(),
        }
    }

    /// A partner's DID, from that or from its name.
    async fn partner(&self, given: &str) -> Result<String> {
        let mut all = self.hub.store.partners(Role::Partner).await?;
        all.extend(self.hub.store.partners(Role::Issuer).await?);
        let mut named: Vec<_> = all
            .into_iter()
            .filter(|it| it.name.as_deref() == Some(given))
            .map(|it| it.did)
            .collect();
        named.sort();
        named.dedup();
        let refuse = |why| {
            Err(Kind::Usage.refuse("unknown_partner", format!("{} {why}", text::quote(given))))
        };
        match named.as_slice() {
            _ if given.starts_with("did:") || given.starts_with("provider:") => Ok(given.into()),
            [did] => Ok(did.clone()),
            [] => {
                refuse("is no partner's name, DID or `provider:NAME`; see `lazaret partner list`")
            }
            _ => refuse("is the name of several partners; give the DID"),
        }
    }
}

async fn keys(State(Door { hub, .. }): State<Door>) -> Json<Value> {
    let keys: Vec<_> = hub.log.keys().iter().map(ToString::to_string).collect();
    let witness: Vec<_> = hub.witness.keys().iter().map(ToString::to_string).collect();
    Json(json!({ "key": keys.first(), "keys": keys, "witness_keys": witness, "hub": hub.keys.did }))
}

async fn checkpoint(State(door): State<Door>) -> Result<Json<Value>> {
    door.settle().await?;
    let failures: serde_json::Map<_, _> =
        door.have_witnessed().await.into_iter().map(|(name, why)| (name, why.into())).collect();
    let note = door.hub.log.checkpoint().await?.checkpoint;
    let note = door.hub.store.with_cosignatures(note).await?;
    Ok(Json(json!({ "checkpoint": note, "not_witnessed": failures })))
}

async fn bundle(State(door): State<Door>, Query(asked): Query<Asked>) -> Result<impl IntoResponse> {
    let asked: Export = asked.read()?;
    door.settle().await?;
    door.have_witnessed().await;
    let (count, lines) = door.hub.catalog.export(asked).await?;
    Ok(([(ENTRIES, count.to_string())], Body::from_stream(lines)))
}

async fn entries(State(door): State<Door>, Query(asked): Query<Asked>) -> Result<Json<Page>> {
    let mut question: Question = asked.read()?;
    if let Some(partner) = &mut question.partner {
        *partner = door.partner(partner).await?;
    }
    door.hub.governor.flush().await?;
    door.hub.catalog.ask(&question).await.map(Json)
}

async fn tree(State(door): State<Door>, Path(id): Path<String>) -> Result<Json<Node>> {
    door.hub.governor.flush().await?;
    door.hub.catalog.tree(&id).await.map(Json)
}

async fn receipt(State(door): State<Door>, Path(id): Path<String>) -> Result<Json<Receipt>> {
    door.hub.catalog.receipt(&id, Reader::Operator).await.map(Json)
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
    body: Bytes,
) -> Result<Json<Report>> {
    let Replay { image } = read(&body)?;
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

async fn erase_partner(State(door): State<Door>, body: Bytes) -> Result<Json<Erased>> {
    let partner = door.partner(&read::<String>(&body)?).await?;
    door.erase_partner(&partner).await.map(Json)
}

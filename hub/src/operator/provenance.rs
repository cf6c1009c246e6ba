//! The operator's routes for the log.

use std::collections::BTreeMap;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use schemars::JsonSchema;
use serde::Serialize;

use super::Door;
use super::route::{Download, Question as InQuery, Route, route};
use crate::console::Right::{Audit, See};
use crate::log::{Export, Page, Question, witness};
use crate::refusal::Result;

/// On a bundle, how many entries it has.
pub(crate) const ENTRIES: &str = "lazaret-entries";

/// In the form of a signed note's verifier keys, the newest first.
#[derive(Serialize, JsonSchema)]
struct LogKeys {
    key: Option<String>,
    keys: Vec<String>,
    /// Those with which this hub cosigns other logs.
    witness_keys: Vec<String>,
    hub: String,
}

#[derive(Serialize, JsonSchema)]
struct Signed {
    checkpoint: String,
    /// Why each of these witnesses has not cosigned.
    not_witnessed: BTreeMap<String, String>,
}

#[rustfmt::skip]
pub(super) fn routes() -> Vec<Route> {
    vec![
        route("GET /v1/log/key", (See, "log key"), keys, "The keys that verify the log"),
        route("GET /v1/log/checkpoint", (Audit, "log checkpoint"), checkpoint, "The log's signed size and root"),
        route("GET /v1/log/bundle", (Audit, "log export"), bundle, "The log or one period of it, as JSON Lines that can be verified"),
        route("GET /v1/log/entries", (Audit, "log query"), entries, "One page of the entries that match"),
    ]
}

impl Door {
    /// Logs what has been waiting for a commit to share.
    async fn settle(&self) -> Result<()> {
        self.hub.admission.record_skipped_refusals().await?;
        self.hub.governor.flush().await
    }

    /// Has the log witnessed as it is now. The log can be read whatever comes of that.
    async fn have_witnessed(&self) -> Vec<(String, String)> {
        match self.config_in_force() {
            Ok(config) => witness::gather(&self.hub.catalog, &config, true).await,
            Err(_) => Vec::new(),
        }
    }
}

async fn keys(State(Door { hub, .. }): State<Door>) -> Json<LogKeys> {
    let keys: Vec<_> = hub.log.keys().iter().map(ToString::to_string).collect();
    let witness_keys = hub.witness.keys().iter().map(ToString::to_string).collect();
    Json(LogKeys { key: keys.first().cloned(), keys, witness_keys, hub: hub.keys.did.to_string() })
}

async fn checkpoint(State(door): State<Door>) -> Result<Json<Signed>> {
    door.settle().await?;
    let not_witnessed = door.have_witnessed().await.into_iter().collect();
    let note = door.hub.log.checkpoint().await?.checkpoint;
    Ok(Json(Signed { checkpoint: door.hub.store.with_cosignatures(note).await?, not_witnessed }))
}

async fn bundle(State(door): State<Door>, InQuery(asked): InQuery<Export>) -> Result<Download> {
    door.settle().await?;
    door.have_witnessed().await;
    let (count, lines) = door.hub.catalog.export(asked).await?;
    Download::new("application/jsonl", Body::from_stream(lines)).with(ENTRIES, count)
}

async fn entries(
    State(door): State<Door>,
    InQuery(mut question): InQuery<Question>,
) -> Result<Json<Page>> {
    if let Some(partner) = &mut question.partner {
        *partner = door.partner(partner).await?;
    }
    door.hub.governor.flush().await?;
    door.hub.catalog.ask(&question).await.map(Json)
}

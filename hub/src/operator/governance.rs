//! The operator's routes for approvals, labels and spending.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::{Path, State};
use axum::{Extension, Json};
use chrono::NaiveDate;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Door;
use super::route::{Asked, Given, Route, route};
use crate::console::Operator;
use crate::console::Right::{Approve, Own, Read, See};
use crate::governance::is_volatile;
use crate::refusal::{Refusal, Result};
use crate::store::{Approval, Consent, Holder, Labels, Usage};

const MOST_LISTED: u32 = 1000;
const LONGEST_NOTE: usize = 1000;

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "HeldApproval")]
pub(crate) struct Shown {
    #[serde(flatten)]
    pub(crate) approval: Approval,
    /// Exactly what it is for, until it is closed.
    pub(crate) held: Option<Value>,
    /// Those of its headers that may differ if the agent sends it again.
    pub(crate) volatile: Vec<String>,
}

#[derive(Debug, Deserialize, JsonSchema)]
struct Listing {
    #[serde(default)]
    all: bool,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "ApprovalAnswer")]
struct Answer {
    note: Option<String>,
}

#[derive(Debug, Serialize, JsonSchema)]
struct Cleared {
    cleared: String,
}

#[derive(Debug, Deserialize, JsonSchema)]
struct Period {
    since: NaiveDate,
}

#[rustfmt::skip]
pub(super) fn routes() -> Vec<Route> {
    let approve = |door, id, note| answer(Consent::Approved, door, id, note);
    let reject = |door, id, note| answer(Consent::Rejected, door, id, note);
    vec![
        route("GET /v1/approvals", (See, "approval list"), approvals, "List what waits for an answer"),
        route("GET /v1/approvals/{id}", (Read, "approval show"), approval, "An approval, with exactly what would be sent"),
        route("POST /v1/approvals/{id}/approve", (Approve, "approval approve"), approve, "Let it be sent, once"),
        route("POST /v1/approvals/{id}/reject", (Approve, "approval reject"), reject, "Refuse it"),
        route("GET /v1/labels/{kind}", (See, "label list"), labelled, "Each store, sandbox or task that holds labelled data"),
        route("POST /v1/labels/store/clear", (Own, "label clear"), clear_store, "Say that an outside store no longer holds any"),
        route("GET /v1/spending", (See, "usage"), usage, "What each partner has used of each agent"),
    ]
}

async fn approvals(
    State(Door { hub, .. }): State<Door>,
    Asked(listing): Asked<Listing>,
    operator: Option<Extension<Arc<Operator>>>,
) -> Result<Json<Vec<Approval>>> {
    hub.store.close_stale_approvals().await?;
    let mut all = hub.store.approvals(listing.all, MOST_LISTED).await?;
    if operator.is_some_and(|operator| !operator.has(Read)) {
        // A hook's own words may quote what it found.
        let hooked = all.iter_mut().filter(|it| it.summary.code == "hook_asks");
        hooked.for_each(|it| it.summary.reason = "a hook asks".into());
    }
    Ok(Json(all))
}

async fn approval(State(door): State<Door>, Path(id): Path<String>) -> Result<Json<Shown>> {
    let (approval, held) = door.hub.governor.show(&id).await?;
    let config = door.config_in_force().unwrap_or_default();
    let headers =
        held.as_ref().and_then(|held| held.get("headers")?.as_array()).into_iter().flatten();
    let names = headers.filter_map(|header| header.get(0)?.as_str());
    let volatile = names.filter(|name| is_volatile(name, &config)).map(String::from).collect();
    Ok(Json(Shown { approval, held, volatile }))
}

async fn answer(
    state: Consent,
    State(door): State<Door>,
    Path(id): Path<String>,
    Given(Answer { note }): Given<Answer>,
) -> Result<Json<Approval>> {
    if note.as_ref().is_some_and(|note| note.len() > LONGEST_NOTE) {
        return Err(Refusal::invalid_params(format!("a note has at most {LONGEST_NOTE} bytes")));
    }
    let approval = door.hub.governor.answer(&id, state, note).await?;
    if approval.task.is_none() && state == Consent::Approved {
        door.reload_if_serving().await?;
    }
    Ok(Json(approval))
}

async fn labelled(
    State(Door { hub, .. }): State<Door>,
    Path(kind): Path<Holder>,
) -> Result<Json<BTreeMap<String, Labels>>> {
    let mut holders = BTreeMap::<_, Labels>::new();
    for (holder, label) in hub.store.labelled(kind).await? {
        holders.entry(holder).or_default().insert(label);
    }
    Ok(Json(holders))
}

async fn clear_store(
    State(door): State<Door>,
    Given(store): Given<String>,
) -> Result<Json<Cleared>> {
    door.hub.governor.clear_store(&store).await.map(|()| Json(Cleared { cleared: store }))
}

async fn usage(
    State(Door { hub, .. }): State<Door>,
    Asked(period): Asked<Period>,
) -> Result<Json<Vec<Usage>>> {
    hub.governor.flush().await?;
    hub.store.usage_since(period.since, None).await.map(Json)
}

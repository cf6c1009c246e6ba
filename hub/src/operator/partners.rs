//! The operator's routes for partners, their issuers and their credentials.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, State};
use chrono::{TimeDelta, Utc};
use lazaret_identity::Did;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Door;
use super::appraisals::Appraised;
use super::route::{Asked, Foreign, Given, Route, route};
use crate::admission::{Admit, Revocation, Terms, quota_counter};
use crate::config::Config;
use crate::console::Right::{Administer, Own, See};
use crate::hub::Hub;
use crate::log::Question;
use crate::refusal::{Kind, Refusal, Result};
use crate::retention::Erased;
use crate::store::{Issued, Partner, Role, Share, Usage};
use crate::text;

const APPRAISALS_SHOWN: u32 = 5;
const USAGE_SHOWN: TimeDelta = TimeDelta::days(30);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct As {
    /// For a DID that has both. It is `partner` by default.
    role: Option<Role>,
}

#[derive(Serialize, JsonSchema)]
struct Revoked {
    revoked: String,
}

/// How one partner or issuer stands.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Standing {
    pub(crate) role: Role,
    pub(crate) terms: Partner,
    /// Its quota, and each cap of its budget.
    pub(crate) shares: Vec<Share>,
    /// Of each agent, in the last 30 days.
    pub(crate) usage: Vec<Usage>,
    pub(crate) credentials: Vec<Arc<Issued>>,
    /// The last few, the newest first.
    pub(crate) appraisals: Vec<Appraised>,
}

#[rustfmt::skip]
pub(super) fn routes() -> Vec<Route> {
    vec![
        route("GET /v1/partners", (See, "partner list"), |door| list(Role::Partner, door), "List the partners"),
        route("POST /v1/partners", (Administer, "partner admit"), admit, "Set a partner's terms, and issue it a W3C Verifiable Credential"),
        route("GET /v1/partners/{partner}/standing", (See, "partner show"), standing, "A partner's or issuer's terms, use and appraisals"),
        route("POST /v1/partners/revoke", (Administer, "partner revoke"), |door, did| revoke(Role::Partner, door, did), "Revoke a partner, by its DID or its name"),
        route("POST /v1/partners/erase", (Own, "partner erase"), erase, "Erase the payloads of all a partner's tasks"),
        route("GET /v1/issuers", (See, "issuer list"), |door| list(Role::Issuer, door), "List the trusted issuers"),
        route("POST /v1/issuers", (Administer, "issuer trust"), trust, "Trust an issuer"),
        route("POST /v1/issuers/revoke", (Administer, "issuer revoke"), |door, did| revoke(Role::Issuer, door, did), "Revoke an issuer, likewise"),
        route("GET /v1/credentials", (See, "credential list"), credentials, "List the credentials that the hub has issued"),
        route("POST /v1/credentials/revoke", (Administer, "credential revoke"), revoke_credential, "Revoke one credential"),
    ]
}

impl Door {
    /// For each of these, how much of its quota and of its budget is used.
    pub(super) async fn shares(
        &self,
        config: &Config,
        role: Role,
        all: &[Arc<Partner>],
    ) -> Result<Vec<Vec<Share>>> {
        let counter = |one: &Arc<Partner>| Some(quota_counter(role.name(), &one.did, one.quota?));
        let names: Vec<_> = all.iter().filter_map(counter).collect();
        let counts = self.hub.store.counters_named(&names).await?;
        let shares = |one: &Arc<Partner>| {
            let counted = counter(one).and_then(|name| counts.get(&name).copied());
            let of = |quota: crate::config::Quota| {
                Share::of("tasks", &String::from(quota), quota.tasks.into(), counted)
            };
            let budget = config.budgets.of_partner([Some(&one.did), one.name.as_deref()]);
            let caps = self.hub.governor.shares("partner", &one.did, budget);
            one.quota.map(of).into_iter().chain(caps).collect()
        };
        Ok(all.iter().map(shares).collect())
    }

    /// A partner's DID, from that or from its name.
    pub(super) async fn partner(&self, given: &str) -> Result<String> {
        if given.starts_with("did:") || given.starts_with("provider:") {
            return Ok(given.into());
        }
        let refuse = |why| {
            Err(Kind::Usage.refuse("unknown_partner", format!("{} {why}", text::quote(given))))
        };
        match self.hub.store.named(given).await?.as_slice() {
            [did] => Ok(did.clone()),
            [] => {
                refuse("is no partner's name, DID or `provider:NAME`; see `lazaret partner list`")
            }
            _ => refuse("is the name of several partners; give the DID"),
        }
    }
}

async fn list(role: Role, State(Door { hub, .. }): State<Door>) -> Result<Json<Vec<Arc<Partner>>>> {
    hub.store.partners(role).await.map(Json)
}

async fn credentials(State(Door { hub, .. }): State<Door>) -> Result<Json<Vec<Arc<Issued>>>> {
    hub.store.credentials(None).await.map(Json)
}

async fn standing(
    State(door): State<Door>,
    Path(given): Path<String>,
    Asked(As { role }): Asked<As>,
) -> Result<Json<Standing>> {
    let (Hub { store, governor, catalog, .. }, did) = (&*door.hub, door.partner(&given).await?);
    let mut found = None;
    for role in
        [Role::Issuer, Role::Partner].into_iter().filter(|it| role.is_none_or(|role| role == *it))
    {
        found = store.terms(role, &did).await?.map(|terms| (role, terms)).or(found);
    }
    let (role, terms) = found.ok_or_else(|| {
        let message = format!("{} has never been admitted", text::quote(&given));
        Kind::NotFound.refuse("unknown_partner", message)
    })?;
    let config = door.config_in_force()?;
    governor.flush().await?;
    let shares = door.shares(&config, role, &[terms.clone().into()]).await?.pop();
    let usage = store.usage_since((Utc::now() - USAGE_SHOWN).date_naive(), Some(&did)).await?;
    let credentials = store.credentials(Some(&did)).await?;
    let (kind, latest) = (Some("appraisal".into()), Some(APPRAISALS_SHOWN));
    let question = Question { partner: Some(did), kind, latest, ..Question::default() };
    let appraisals = catalog.ask(&question).await?.rows.iter().map(Appraised::of).collect();
    let shares = shares.unwrap_or_default();
    Ok(Json(Standing { role, terms, shares, usage, credentials, appraisals }))
}

async fn admit(
    State(door): State<Door>,
    Given(terms): Given<Admit>,
) -> Result<Json<Foreign<Value>>> {
    let (config, url) = door.config().await?;
    let Hub { admission, submissions, .. } = &*door.hub;
    let credential = admission.admit_partner((config, submissions.names()), url, terms).await?;
    submissions.enforced().await;
    Ok(Json(Foreign(credential)))
}

async fn trust(State(door): State<Door>, Given(terms): Given<Terms>) -> Result<Json<Partner>> {
    let (config, _) = door.config().await?;
    door.hub.admission.trust_issuer((config, door.hub.submissions.names()), terms).await.map(Json)
}

async fn revoke(
    role: Role,
    State(door): State<Door>,
    Given(given): Given<String>,
) -> Result<Json<Revoked>> {
    let did: Did = door.partner(&given).await?.parse().map_err(Refusal::invalid_params)?;
    let hub = &door.hub;
    hub.admission.revoke(role, did.clone()).await?;
    hub.submissions.enforced().await;
    Ok(Json(Revoked { revoked: did.to_string() }))
}

async fn revoke_credential(
    State(Door { hub, .. }): State<Door>,
    Given(revocation): Given<Revocation>,
) -> Result<Json<Revoked>> {
    let revoked = revocation.id.clone();
    hub.admission.revoke_credential(revocation).await.map(|()| Json(Revoked { revoked }))
}

async fn erase(State(door): State<Door>, Given(given): Given<String>) -> Result<Json<Erased>> {
    door.erase_partner(&door.partner(&given).await?).await.map(Json)
}

//! The operator's routes for who is signed in to the console.

use axum::Json;
use axum::extract::State;
use chrono::{DateTime, Utc};
use http::Method;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Door;
use super::route::{Given, Route, route};
use crate::console::Right::{Administer, Own};
use crate::console::{Operator, Role, SignedIn};
use crate::log::Event;
use crate::refusal::Result;

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Invitation {
    /// Whom the log is to name.
    pub(crate) name: String,
    pub(crate) roles: Vec<Role>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Link {
    /// It signs in whoever opens it first.
    pub(crate) link: String,
    pub(crate) expires: DateTime<Utc>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Dismissal {
    /// Everybody, if there is none.
    pub(crate) name: Option<String>,
}

#[rustfmt::skip]
pub(super) fn routes() -> Vec<Route> {
    vec![
        route("POST /v1/console/links", (Own, "console"), link, "Make a link that signs in to the console, once"),
        route("GET /v1/console/sessions", (Administer, "console sessions"), list, "List who is signed in"),
        route("POST /v1/console/sign-out", (Administer, "console sign-out"), sign_out, "End somebody's sessions and unused links, or everybody's"),
    ]
}

async fn link(
    State(door): State<Door>,
    Given(invitation): Given<Invitation>,
) -> Result<Json<Link>> {
    let operator = Operator::invited(invitation.name, invitation.roles)?;
    door.site()?;
    door.hub.store.log(Event::ConsoleLink { operator: &operator }.entry()?).await?;
    let (link, expires) = door.hub.console.link(operator).await?;
    Ok(Json(Link { link, expires }))
}

async fn list(State(door): State<Door>) -> Result<Json<Vec<SignedIn>>> {
    let own = door.hub.console.sessions.list();
    door.with_others(own, Method::GET, "/v1/console/sessions", String::new()).await.map(Json)
}

async fn sign_out(
    State(door): State<Door>,
    Given(whose): Given<Dismissal>,
) -> Result<Json<Vec<SignedIn>>> {
    let is_meant = |operator: &Operator| whose.name.iter().all(|name| *name == operator.name);
    let (own, body) =
        (door.hub.console.sessions.end(is_meant), serde_json::json!(whose).to_string());
    let entries: Vec<_> =
        own.iter().map(|it| Event::SignOut { operator: &it.operator }.entry()).collect();
    let all = door.with_others(own, Method::POST, "/v1/console/sign-out", body).await;
    for entry in entries {
        door.hub.store.log(entry?).await?;
    }
    all.map(Json)
}

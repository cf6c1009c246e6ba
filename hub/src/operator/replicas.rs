//! Each sandbox and live task is one replica's. This lets the operator reach any at any replica.

use std::sync::{Arc, Weak};

use axum::body::Body;
use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use http::Method;
use http_body_util::BodyExt;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use serde::de::DeserializeOwned;

use super::door::{Door, Via, router};
use super::route::read;
use crate::agents::Listed;
use crate::cluster::link::Stream;
use crate::cluster::{Errand, away};
use crate::hub::Hub;
use crate::refusal::{Kind, Refusal, Result};
use crate::retention::Erased;
use crate::server::Reloader;
use crate::store::Holding;

/// Answers one request that another replica has logged and passed on.
pub(crate) async fn serve_forwarded(hub: Arc<Hub>, serving: Weak<Reloader>, stream: Stream) {
    let routes = router(Door { hub, serving, via: Via::Replica });
    let service = TowerToHyperService::new(routes);
    let _ = hyper::server::conn::http1::Builder::new()
        .serve_connection(TokioIo::new(stream), service)
        .await;
}

impl Door {
    fn has_others(&self) -> bool {
        self.hub.store.is_shared() && self.via != Via::Replica
    }

    async fn pass_on(&self, address: &str, mut request: Request) -> Result<Response> {
        // A browser may have spoken HTTP/2, whose requests name their origin.
        let path = request.uri().path_and_query().cloned();
        (*request.uri_mut(), *request.version_mut()) =
            (path.map(Into::into).unwrap_or_default(), http::Version::HTTP_11);
        let stream = self.hub.cluster.peers.open(address, Errand::Operator).await?;
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream))
            .await
            .map_err(|_| away())?;
        tokio::spawn(connection);
        Ok(sender.send_request(request).await.map_err(|_| away())?.map(Body::new))
    }

    /// Each other replica's address and answer. One that gives none keeps no other from being asked.
    async fn ask_others<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: String,
    ) -> Result<Vec<(String, T)>> {
        let (mut answers, mut silent) = (Vec::new(), Vec::new());
        for (name, address) in self.hub.cluster.others().await? {
            let request =
                Request::builder().method(&method).uri(path).body(Body::from(body.clone()));
            let asking = async {
                let response = self.pass_on(&address, request.map_err(Refusal::internal)?).await?;
                let is_answered = response.status().is_success();
                let body = response.into_body().collect().await.ok().filter(|_| is_answered);
                read(&body.ok_or_else(away)?.to_bytes())
            };
            match asking.await {
                Ok(answer) => answers.push((address, answer)),
                Err(_) => silent.push(name),
            }
        }
        let message =
            format!("the replica {} gave no answer; try again shortly", silent.join(", and "));
        silent.is_empty().then_some(answers).ok_or(Refusal { message, ..away() })
    }

    /// This replica's list, and then each other's.
    pub(super) async fn with_others<T: DeserializeOwned>(
        &self,
        mut own: Vec<T>,
        method: Method,
        path: &str,
        body: String,
    ) -> Result<Vec<T>> {
        if self.has_others() {
            let answers = self.ask_others::<Vec<T>>(method, path, body).await?;
            own.extend(answers.into_iter().flat_map(|(_, theirs)| theirs));
        }
        Ok(own)
    }

    /// Those of other replicas, each with the address of one that is serving it.
    async fn others_sandboxes(&self) -> Result<Vec<(Option<String>, Listed)>> {
        let mut all = Vec::new();
        for (address, theirs) in
            self.ask_others::<Vec<Listed>>(Method::GET, "/v1/sandboxes", String::new()).await?
        {
            all.extend(theirs.into_iter().map(|listed| (Some(address.clone()), listed)));
        }
        for listed in self.hub.residents.stored_elsewhere().await? {
            if !all.iter().any(|(_, other)| other.name == listed.name) {
                all.push((None, listed));
            }
        }
        Ok(all)
    }

    pub(super) async fn sandboxes(&self) -> Result<Vec<Listed>> {
        let mut all = self.hub.residents.list();
        all.iter_mut().for_each(|listed| listed.replica.clone_from(&self.hub.cluster.name));
        if self.has_others() {
            all.extend(self.others_sandboxes().await?.into_iter().map(|(_, listed)| listed));
            all.sort_by_key(|listed| listed.created);
        }
        Ok(all)
    }

    pub(super) async fn erase_partner(&self, partner: &str) -> Result<Erased> {
        let mut elsewhere = Vec::<(_, Erased)>::new();
        if self.has_others() {
            let body = serde_json::json!(partner).to_string();
            elsewhere = self.ask_others(Method::POST, "/v1/partners/erase", body).await?;
            let is_idle = self.hub.store.unfinished_of(partner).await? == 0;
            for listed in self.hub.residents.stored_elsewhere().await? {
                if is_idle && listed.partner.as_deref() == Some(partner) {
                    self.hub.residents.adopt(&listed.name).await?;
                }
            }
        }
        let mut erased = self.hub.erase_partner(partner).await?;
        for (_, Erased { tasks, sandboxes, .. }) in elsewhere {
            (erased.tasks, erased.sandboxes) = (erased.tasks + tasks, erased.sandboxes + sandboxes);
        }
        Ok(erased)
    }
}

/// Sends a request about another replica's sandbox, or for the events of its task, there. If that replica has left the cluster, this
/// one takes the sandbox over, to restore it from the object store or to delete it.
pub(super) async fn find_holder(
    State(door): State<Door>,
    request: Request,
    next: Next,
) -> Result<Response> {
    let task =
        request.uri().path().strip_prefix("/v1/tasks/").and_then(|it| it.strip_suffix("/events"));
    if let Some(task) = task.filter(|_| door.has_others())
        && let Holding::At(address) = door.hub.store.any_task_holder(task).await?
    {
        return door.pass_on(&address, request).await;
    }
    let rest = request.uri().path().strip_prefix("/v1/sandboxes/").unwrap_or_default();
    let (given, is_whole) = rest.split_once('/').map_or((rest, true), |(name, _)| (name, false));
    if !door.has_others() || given.len() < 4 || door.hub.residents.knows(given) {
        return Ok(next.run(request).await);
    }
    let mut found = door.others_sandboxes().await?;
    found.retain(|(_, listed)| listed.name.starts_with(given));
    match &found[..] {
        [(Some(address), _)] => return door.pass_on(address, request).await,
        // Taking it over is a change, which looking at it in the console must not make.
        [(None, _)] if door.via == Via::Console && request.method().is_safe() => {
            return Ok(axum::Json([(); 0]).into_response());
        }
        [(None, listed)]
            if listed.archive.is_some() || (is_whole && request.method() == Method::DELETE) =>
        {
            door.hub.residents.adopt(&listed.name).await?;
        }
        [(None, _)] => {
            let message = "its files are with a replica that is not serving; start that, or delete the sandbox";
            return Err(Kind::Failed.refuse("replica_away", message));
        }
        _ => {}
    }
    Ok(next.run(request).await)
}

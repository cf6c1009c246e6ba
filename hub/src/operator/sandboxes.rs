//! The operator's routes for sandboxes. Those that start one need a serving hub; those that only read
//! or remove what is saved do not.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::response::IntoResponse;
use axum::response::sse::{Event, Sse};
use axum::routing::{delete, get, post};
use axum::{Json, Router};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use lazaret_runtime::{Change, Outcome};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::io::AsyncWriteExt;
use tokio_util::io::ReaderStream;

use super::api::{Door, read};
use crate::agents::{Checkpoint, Done, Listed, Receipt, Sandboxes};
use crate::refusal::{Kind, Refusal, Result};
use crate::store::TaskUsage;

/// The header in which a copy out carries its [`Receipt`], as JSON.
pub(crate) const RECEIPT: &str = "lazaret-receipt";

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Exec {
    pub(crate) command: Vec<String>,
    /// In base64.
    #[serde(default)]
    pub(crate) stdin: String,
}

/// One event of `lazaret sandbox exec`. Output is in base64.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum ExecLine {
    Logged(Receipt),
    Stdout(String),
    Stderr(String),
    /// The exit code, or 128 and the signal, as a shell gives it.
    Exited(i32),
    /// It was stopped at a limit, or the sandbox ended.
    Failed(String),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Spawn {
    agent: String,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct At {
    checkpoint: Option<u32>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Between {
    from: Option<u32>,
    to: Option<u32>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Recent {
    agent: Option<String>,
    last: Option<u32>,
}

type Name = Path<String>;
type Answer<T = Done> = Result<Json<T>>;

pub(super) fn routes() -> Router<Door> {
    Router::new()
        .route("/v1/usage", get(usage))
        .route("/v1/sandboxes", get(list).post(spawn))
        .route("/v1/sandboxes/{name}", delete(remove))
        .route("/v1/sandboxes/{name}/checkpoints", get(checkpoints).post(checkpoint))
        .route("/v1/sandboxes/{name}/checkpoints/{number}", delete(remove_checkpoint))
        .route("/v1/sandboxes/{name}/exec", post(exec))
        .route("/v1/sandboxes/{name}/files/{path}", get(copy_out).put(copy_in))
        .route("/v1/sandboxes/{name}/pause", post(pause))
        .route("/v1/sandboxes/{name}/resume", post(resume))
        .route("/v1/sandboxes/{name}/fork", post(fork))
        .route("/v1/sandboxes/{name}/diff", post(diff))
        .route("/v1/sandboxes/{name}/rollback", post(roll_back))
        .route("/v1/sandboxes/{name}/kill", post(kill))
        .route("/v1/sandboxes/{name}/archive", post(archive))
}

fn options<T: serde::de::DeserializeOwned + Default>(body: &[u8]) -> Result<T> {
    if body.is_empty() { Ok(T::default()) } else { read(body) }
}

impl Door {
    fn source(&self, agent: &str) -> Result<Arc<Sandboxes>> {
        self.site()?.agent(agent)?.sandboxes().cloned().ok_or_else(|| {
            Kind::Usage.refuse("remote_agent", format!("`{agent}` is remote, and has no sandbox"))
        })
    }

    fn source_of(&self, sandbox: &str) -> Result<Arc<Sandboxes>> {
        self.source(&self.hub.residents.agent_of(sandbox)?)
    }
}

async fn usage(State(door): State<Door>, Query(recent): Query<Recent>) -> Answer<Vec<TaskUsage>> {
    door.hub.store.task_usage(recent.agent.as_deref(), recent.last.unwrap_or(20)).await.map(Json)
}

async fn list(State(door): State<Door>) -> Answer<Vec<Listed>> {
    door.sandboxes().await.map(Json)
}

async fn spawn(State(door): State<Door>, body: Bytes) -> Answer {
    let source = door.source(&read::<Spawn>(&body)?.agent)?;
    door.hub.residents.clone().spawn(source).await.map(Json)
}

async fn remove(State(door): State<Door>, Path(name): Name) -> Answer {
    door.hub.residents.delete(&name, None).await.map(Json)
}

async fn checkpoints(State(door): State<Door>, Path(name): Name) -> Answer<Vec<Checkpoint>> {
    door.hub.residents.checkpoints(&name).map(Json)
}

async fn checkpoint(State(door): State<Door>, Path(name): Name) -> Answer {
    door.hub.residents.checkpoint(&name).await.map(Json)
}

async fn remove_checkpoint(
    State(door): State<Door>,
    Path((name, number)): Path<(String, u32)>,
) -> Answer {
    door.hub.residents.delete(&name, Some(number)).await.map(Json)
}

async fn pause(State(door): State<Door>, Path(name): Name) -> Answer {
    door.hub.residents.pause(&name).await.map(Json)
}

async fn resume(State(door): State<Door>, Path(name): Name) -> Answer {
    door.hub.residents.resume(&name, door.source_of(&name)?).await.map(Json)
}

async fn fork(State(door): State<Door>, Path(name): Name, body: Bytes) -> Answer {
    let At { checkpoint } = options(&body)?;
    door.hub.residents.fork(&name, door.source_of(&name)?, checkpoint).await.map(Json)
}

async fn roll_back(State(door): State<Door>, Path(name): Name, body: Bytes) -> Answer {
    let At { checkpoint } = options(&body)?;
    door.hub.residents.roll_back(&name, door.source_of(&name)?, checkpoint).await.map(Json)
}

async fn diff(State(door): State<Door>, Path(name): Name, body: Bytes) -> Answer<Vec<Change>> {
    let Between { from, to } = options(&body)?;
    door.hub.residents.diff(&name, from, to).await.map(Json)
}

async fn kill(State(door): State<Door>, Path(name): Name) -> Answer {
    door.hub.residents.kill(&name).await.map(Json)
}

async fn archive(State(door): State<Door>, Path(name): Name) -> Answer {
    door.hub.residents.archive(&name).await.map(Json)
}

/// The command ends when the operator hangs up.
async fn exec(
    State(door): State<Door>,
    Path(name): Name,
    body: Bytes,
) -> Result<impl IntoResponse> {
    let Exec { command, stdin } = read(&body)?;
    if command.is_empty() {
        return Err(Refusal::invalid_params("`command` needs at least the program"));
    }
    let stdin = STANDARD.decode(stdin).map_err(Refusal::invalid_params)?;
    let (run, visit) = door.hub.residents.exec(&name, command, stdin.into()).await?;
    let logged = ExecLine::Logged(visit.receipt);
    let rest = stream::unfold(Some((run, visit)), async |going| {
        use lazaret_runtime::Event::{Ended, Stderr, Stdout};
        let (mut run, visit) = going?;
        // The visit is over before the last line, so that the operator's next command finds it so.
        Some(match run.next().await {
            Some(Stdout(bytes)) => (ExecLine::Stdout(STANDARD.encode(bytes)), Some((run, visit))),
            Some(Stderr(bytes)) => (ExecLine::Stderr(STANDARD.encode(bytes)), Some((run, visit))),
            Some(Ended(Outcome::Exited(code))) => (ExecLine::Exited(code), None),
            Some(Ended(Outcome::Signalled(signal))) => (ExecLine::Exited(128 + signal), None),
            Some(Ended(outcome)) => (ExecLine::Failed(outcome.to_string()), None),
            _ => (ExecLine::Failed("it ended without an outcome".into()), None),
        })
    });
    Ok(Sse::new(stream::iter([logged]).chain(rest).map(|line| Event::default().json_data(line))))
}

async fn copy_in(
    State(door): State<Door>,
    Path((name, folder)): Path<(String, String)>,
    body: Body,
) -> Answer<Receipt> {
    let (scratch, mut room) = door.hub.residents.inbound(&name)?;
    let (file, tar) = scratch.into_parts();
    let (mut file, mut chunks) = (tokio::fs::File::from_std(file), body.into_data_stream());
    while let Some(chunk) = chunks.next().await {
        let chunk = chunk.map_err(Refusal::invalid_params)?;
        room = room.checked_sub(chunk.len() as u64).ok_or_else(|| {
            Kind::TooLarge.refuse("too_large", "it cannot fit in the sandbox (limits.disk)")
        })?;
        file.write_all(&chunk).await.map_err(|error| Refusal::file(&tar, error))?;
    }
    file.flush().await.map_err(|error| Refusal::file(&tar, error))?;
    door.hub.residents.copy_in(&name, &folder, &tar).await.map(Json)
}

async fn copy_out(
    State(door): State<Door>,
    Path((name, path)): Path<(String, String)>,
) -> Result<impl IntoResponse> {
    let (tar, receipt) = door.hub.residents.copy_out(&name, &path).await?;
    let head =
        [("content-type", "application/x-tar".into()), (RECEIPT, json!(receipt).to_string())];
    let tar = ReaderStream::with_capacity(tokio::fs::File::from_std(tar), 1 << 16);
    Ok((head, Body::from_stream(tar)))
}

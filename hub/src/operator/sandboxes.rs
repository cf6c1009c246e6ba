//! The operator's routes for sandboxes. Those that start one need a serving hub; those that only read
//! or remove what is saved do not.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::{Path, State};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use futures_util::{StreamExt, stream};
use lazaret_runtime::{Change, Outcome};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::io::AsyncWriteExt;

use super::Door;
use super::route::{Download, Events, Given, Route, route};
use crate::agents::{Checkpoint, Done, Listed, Receipt, Sandboxes};
use crate::console::Right::{Administer, Own, See};
use crate::refusal::{Kind, Refusal, Result};

/// The header in which a copy out carries its [`Receipt`], as JSON.
pub(crate) const RECEIPT: &str = "lazaret-receipt";

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Exec {
    pub(crate) command: Vec<String>,
    /// In base64.
    #[serde(default)]
    pub(crate) stdin: String,
}

/// One event of `lazaret sandbox exec`. Output is in base64.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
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

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Spawn {
    agent: String,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "AtCheckpoint")]
struct At {
    checkpoint: Option<u32>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Between {
    from: Option<u32>,
    to: Option<u32>,
}

type Name = Path<String>;
type Answer<T = Done> = Result<Json<T>>;

#[rustfmt::skip]
pub(super) fn routes() -> Vec<Route> {
    vec![
        route("GET /v1/sandboxes", (See, "sandbox list"), list, "List the sandboxes"),
        route("POST /v1/sandboxes", (Administer, "sandbox spawn"), spawn, "Start a sandbox of the operator's own"),
        route("DELETE /v1/sandboxes/{name}", (Administer, "sandbox delete"), remove, "End a sandbox, and remove all that is saved of it"),
        route("GET /v1/sandboxes/{name}/checkpoints", (See, "sandbox checkpoints"), checkpoints, "List a sandbox's checkpoints"),
        route("POST /v1/sandboxes/{name}/checkpoints", (Administer, "sandbox checkpoint"), checkpoint, "Save a checkpoint"),
        route("DELETE /v1/sandboxes/{name}/checkpoints/{number}", (Administer, "sandbox delete"), remove_checkpoint, "Remove one checkpoint"),
        route("POST /v1/sandboxes/{name}/exec", (Own, "sandbox exec"), exec, "Run a command inside"),
        route("GET /v1/sandboxes/{name}/files/{path}", (Own, "sandbox copy"), copy_out, "Copy a file or folder out, as a tar archive"),
        route("PUT /v1/sandboxes/{name}/files/{path}", (Own, "sandbox copy"), copy_in, "Unpack a tar archive in a folder inside"),
        route("POST /v1/sandboxes/{name}/pause", (Administer, "sandbox pause"), pause, "Save it, and stop it"),
        route("POST /v1/sandboxes/{name}/resume", (Administer, "sandbox resume"), resume, "Start it again from where it was saved"),
        route("POST /v1/sandboxes/{name}/fork", (Administer, "sandbox fork"), fork, "Start a copy of it"),
        route("POST /v1/sandboxes/{name}/diff", (Administer, "sandbox diff"), diff, "List the files that differ between two states"),
        route("POST /v1/sandboxes/{name}/rollback", (Administer, "sandbox rollback"), roll_back, "Take it back to a checkpoint"),
        route("POST /v1/sandboxes/{name}/kill", (Administer, "sandbox kill"), kill, "End it without saving"),
        route("POST /v1/sandboxes/{name}/archive", (Administer, "sandbox archive"), archive, "Pack it away"),
    ]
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

async fn list(State(door): State<Door>) -> Answer<Vec<Listed>> {
    door.sandboxes().await.map(Json)
}

async fn spawn(State(door): State<Door>, Given(Spawn { agent }): Given<Spawn>) -> Answer {
    let source = door.source(&agent)?;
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

async fn fork(
    State(door): State<Door>,
    Path(name): Name,
    Given(At { checkpoint }): Given<At>,
) -> Answer {
    door.hub.residents.fork(&name, door.source_of(&name)?, checkpoint).await.map(Json)
}

async fn roll_back(
    State(door): State<Door>,
    Path(name): Name,
    Given(At { checkpoint }): Given<At>,
) -> Answer {
    door.hub.residents.roll_back(&name, door.source_of(&name)?, checkpoint).await.map(Json)
}

async fn diff(
    State(door): State<Door>,
    Path(name): Name,
    Given(Between { from, to }): Given<Between>,
) -> Answer<Vec<Change>> {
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
    Given(Exec { command, stdin }): Given<Exec>,
) -> Result<Events<ExecLine>> {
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
    Ok(Events(stream::iter([logged]).chain(rest).boxed()))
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
) -> Result<Download> {
    let (tar, receipt) = door.hub.residents.copy_out(&name, &path).await?;
    Download::of_file("application/x-tar", tar).with(RECEIPT, json!(receipt))
}

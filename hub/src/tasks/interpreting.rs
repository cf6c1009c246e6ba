//! Runs a task as one order to an interpreter, in the sandbox of the task's context.

use std::pin::pin;

use a2a::{Artifact, Message, Part, TaskState};
use lazaret_runtime::interpreter::News;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use super::artifacts::{GATHER, Printed, STDOUT, artifact, file};
use super::content::Join;
use super::ending::Ending;
use super::progress::Progress;
use super::tenant::Tenant;
use crate::agents::interpreter::{Broken, Order, Ran, Sitting};
use crate::agents::{Observer, Sandboxes};

/// The ids of the artifacts that hold standard error, and the exit code with all other facts.
pub(crate) const STDERR: &str = "stderr";
pub(crate) const RESULT: &str = "result";
/// The metadata key that marks those two as an interpreter's.
pub(crate) const INTERPRETER_KEY: &str = "urn:lazaret:interpreter:v1";

impl From<Broken> for Ending {
    fn from(broken: Broken) -> Self {
        match broken {
            Broken::Refused(refusal) => refusal.into(),
            Broken::Lost(outcome) => outcome.into(),
            Broken::DeniedTooOften => Self::denied_too_often(),
        }
    }
}

/// Standard output and standard error on their way to the caller.
struct Streams([Printed; 2]);

pub(super) async fn attempt(
    tenant: &Tenant,
    source: &std::sync::Arc<Sandboxes>,
    message: Message,
    progress: &mut Progress,
    observer: Observer,
    stop: impl Future<Output = Ending>,
) -> Ending {
    let (mut sitting, mut streams) = (None, Streams([STDOUT, STDERR].map(Printed::to)));
    let working = async {
        let order = Order::of_message(&message)?;
        drop(message);
        let owner = tenant.owner(tenant.mandate.context.clone());
        let sitting = sitting
            .insert(Sitting::open(source, owner, (&tenant.mandate, &order), observer).await?);
        run(tenant, sitting, order, progress, &mut streams).await
    };
    let ran = tokio::select! {
        biased;
        ending = stop => Err(ending),
        ran = working => ran.map_err(Ending::from),
    };
    progress.used = sitting.map(|sitting| sitting.used());
    streams.finish(progress);
    let ran = match ran {
        Ok(ran) => ran,
        Err(ending) => return ending,
    };
    let result = artifact(RESULT.into(), RESULT.into(), Part::data(ran.summary().into()));
    for (name, bytes) in ran.files {
        let file = file(format!("file:{name}"), name, bytes.into());
        progress.artifact(file, Join::Replace, Some(true), None);
    }
    progress.artifact(marked(result), Join::Replace, Some(true), None);
    Ending::of_agent(TaskState::Completed, None)
}

async fn run(
    Tenant { agent, mandate, .. }: &Tenant,
    sitting: &mut Sitting,
    order: Order,
    progress: &mut Progress,
    streams: &mut Streams,
) -> Result<Ran, Broken> {
    let _turn = agent.turns.take(mandate.partner()).await;
    progress.start_working(&sitting.event(), Some(&sitting.machine.facts)).await?;
    let permit = sitting.permit(&order).await?;

    let (live, mut printed) = mpsc::unbounded_channel();
    let live = (!permit.is_inspected).then_some(live);
    let (mut performing, mut quiet_until) =
        (pin!(sitting.perform(order, &mandate.context, live)), Instant::now());
    let ran = loop {
        tokio::select! {
            biased;
            ran = &mut performing => break ran,
            Some(news) = printed.recv() => streams.add(news),
            () = sleep_until(quiet_until), if streams.0.iter().any(Printed::has_news) => {}
        }
        if quiet_until <= Instant::now() {
            streams.pass_on(progress);
            quiet_until = Instant::now() + GATHER;
        }
    };
    while let Ok(news) = printed.try_recv() {
        streams.add(news);
    }
    let mut ran = ran?;
    if permit.is_inspected {
        let whole = bytes::Bytes::from(ran.whole().to_string());
        let left = permit.conclude(whole.clone(), whole.len()).await?;
        if left != whole {
            ran = Ran::redacted(&left);
        }
        streams.add(News::Stdout(std::mem::take(&mut ran.stdout).into()));
        streams.add(News::Stderr(std::mem::take(&mut ran.stderr).into()));
    } else {
        let sizes = streams.0.iter().map(|stream| stream.all.len());
        let size = sizes.chain(ran.files.iter().map(|(_, bytes)| bytes.len())).sum();
        permit.conclude(Default::default(), size).await?;
    }
    Ok(ran)
}

fn marked(mut artifact: Artifact) -> Artifact {
    if artifact.artifact_id != STDOUT {
        artifact.metadata = Some([(INTERPRETER_KEY.into(), true.into())].into());
    }
    artifact
}

impl Streams {
    fn add(&mut self, news: News) {
        match (news, &mut self.0) {
            (News::Stdout(bytes), [stream, _]) | (News::Stderr(bytes), [_, stream]) => {
                stream.all.extend_from_slice(&bytes);
            }
            _ => {}
        }
    }

    fn pass_on(&mut self, progress: &mut Progress) {
        for (chunk, join) in self.0.iter_mut().filter_map(Printed::take) {
            progress.artifact(marked(chunk), join, Some(false), None);
        }
    }

    fn finish(self, progress: &mut Progress) {
        for (chunk, join) in self.0.into_iter().filter_map(Printed::finish) {
            progress.artifact(marked(chunk), join, Some(true), None);
        }
    }
}

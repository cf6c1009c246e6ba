//! Runs a task as a command in a sandbox of its own: the message becomes its input, and its
//! output becomes artifacts.

use std::collections::HashSet;
use std::sync::Arc;

use a2a::{Message, Part, PartContent, TaskState};
use bytes::Bytes;
use chrono::Utc;
use lazaret_runtime::{Event, Input, Outcome, Run};
use tokio::time::{Instant, sleep_until};

use super::artifacts::{GATHER, Printed, STDOUT, artifact, file, file_name};
use super::content::Join;
use super::ending::Ending;
use super::progress::Progress;
use super::revival::{Place, Waiting};
use super::tenant::Tenant;
use crate::agents::{Enrolled, Notice, Observer, Sandboxes, Used, bound_to};
use crate::governance::{Journal, Presence, Tape};
use crate::refusal::{Refusal, Result};

/// The ways of ending after which a command may be run again.
const CRASHES: [&str; 2] = ["agent_failed", "sandbox_failed"];

/// A command that has been given its task.
struct Started {
    run: Run,
    since: Instant,
    journal: Arc<Journal>,
    presence: Presence,
    _enrolled: Enrolled,
}

impl Started {
    fn used(&self) -> Used {
        Used::of(self.run.usage()).over(self.since.elapsed())
    }
}

/// What a later hub needs to run the command again, if it has retries left after these attempts.
fn to_outlive(tenant: &Tenant, attempts: u8) -> Option<Waiting> {
    let may_retry = tenant.may_outlive_the_hub() && tenant.agent.config.retries >= attempts;
    let pass = may_retry.then(|| tenant.mandate.pass.clone())?;
    Some(Waiting::new(Place::Command { attempts }, pass, Utc::now(), 0, None, None))
}

/// Runs the command, and again after a crash while it has retries. `None` if it is left for a later
/// hub.
pub(super) async fn attempt(
    tenant: &Tenant,
    sandboxes: &Sandboxes,
    mut message: Message,
    progress: &mut Progress,
    observer: Observer,
    mut stop: impl Future<Output = Ending> + Unpin,
) -> Option<Ending> {
    let mut attempts = progress.waiting.as_ref().map_or(0, Waiting::attempts);
    if let Some(Tape::Playing(player)) = &tenant.mandate.tape {
        message.task_id = Some(player.task.clone());
    }
    let input = match input(message) {
        Ok(input) => Input { traceparent: tenant.mandate.traceparent(), ..input },
        Err(refusal) => return Some(refusal.into()),
    };
    loop {
        if attempts > 0 {
            tenant.mandate.retry();
            if progress.with_artifact(STDOUT, |stdout| stdout.is_some()) {
                let nothing = artifact(STDOUT.into(), STDOUT.into(), Part::text(""));
                progress.artifact(nothing, Join::Replace, Some(false), None);
            }
        }
        attempts = attempts.saturating_add(1);
        progress.waiting = to_outlive(tenant, attempts);
        let mut started = None;
        let running =
            run(tenant, sandboxes, input.clone(), progress, observer.clone(), &mut started);
        let ending = tokio::select! {
            biased;
            ending = &mut stop => ending,
            ending = running => ending.unwrap_or_else(Ending::from),
        };
        if let Some(started) = &mut started {
            // The task stays for the guest's last report, but its connections do not.
            started.presence.set_resting(true);
            started.run.halt().await;
            let used = started.used();
            progress.used = Some(progress.used.map_or(used, |before| before.plus(used)));
        }
        let has_begun = progress.state() == TaskState::Working;
        if ending.code == "interrupted" && progress.waiting.is_some() && has_begun {
            return None;
        }
        if attempts > tenant.agent.config.retries.min(u8::MAX - 1)
            || !CRASHES.contains(&&*ending.code)
            || tenant.mandate.is_replay()
        {
            // A hook can put the outcome off for long. The journal then stores this by itself.
            let started = started.filter(|_| !progress.awaits_hooks);
            progress.activity = started.and_then(|started| started.journal.take());
            return Some(ending);
        }
    }
}

/// Leaves the command in `started`, so that its use can be read however the task ends.
async fn run(
    Tenant { agent, mandate, .. }: &Tenant,
    sandboxes: &Sandboxes,
    input: Input,
    progress: &mut Progress,
    observer: Observer,
    started: &mut Option<Started>,
) -> Result<Ending> {
    let partner = mandate.pass.caller().partner.as_deref();
    let is_flood = sandboxes.governor.floods.has(mandate.partner());
    let _turn = agent.turns.take_as(mandate.partner(), is_flood).await;
    let (sandbox, gateway) =
        mandate.getting_a_sandbox(sandboxes.take_for(mandate, observer)).await?;
    let (facts, task) = (sandbox.facts(), &progress.trail.task);
    let _enrolled = sandboxes.residents.enrol(facts, &agent.name, task, partner);
    let killed = _enrolled.killed.clone();
    progress.start_working(&bound_to(facts), Some(facts)).await?;

    let (presence, mut held) = (gateway.enter(mandate), mandate.held());
    let earlier = progress.used.and_then(|used| used.cpu_us).unwrap_or(0);
    mandate.start_clock(agent.config.limits.resolve().timeout);
    let (since, run) = (Instant::now(), sandbox.run(input, gateway.egress()));
    let journal = gateway.journal.clone();
    let Started { run, .. } = started.insert(Started { run, since, journal, presence, _enrolled });
    let (mut stdout, mut quiet_until) = (Printed::to(STDOUT), Instant::now());
    let ending = loop {
        run.stop_clock(!held.borrow_and_update().is_empty());
        let event = tokio::select! {
            _ = held.changed() => continue,
            () = mandate.cpu_is_due() => {
                match mandate.charge_cpu(earlier + Used::of(run.usage()).cpu_us.unwrap_or(0)) {
                    Ok(()) => continue,
                    Err(spent) => break spent.into(),
                }
            }
            event = run.next() => Some(event),
            () = sleep_until(quiet_until), if stdout.has_news() => None,
            () = gateway.denied_too_often() => break Ending::denied_too_often(),
            () = killed.cancelled() => break Ending::killed(),
        };
        match event {
            None => {}
            Some(Some(Event::Stdout(bytes))) => stdout.all.extend_from_slice(&bytes),
            Some(Some(Event::Stderr(bytes))) => gateway.tell(Notice::printed(&bytes)).await,
            Some(Some(Event::File { name, bytes })) => {
                progress.artifact(
                    file(format!("file:{name}"), name, bytes.into()),
                    Join::Replace,
                    Some(true),
                    None,
                );
            }
            Some(Some(Event::Ended(Outcome::Exited(0)))) => {
                break Ending::of_agent(TaskState::Completed, None);
            }
            Some(Some(Event::Ended(outcome))) => break outcome.into(),
            Some(_) => break Outcome::Fault("it ended without an outcome".into()).into(),
        }
        if stdout.has_news()
            && quiet_until <= Instant::now()
            && let Some((chunk, join)) = stdout.take()
        {
            progress.artifact(chunk, join, Some(false), None);
            quiet_until = Instant::now() + GATHER;
        }
    };
    if let Some((chunk, join)) = stdout.finish() {
        progress.artifact(chunk, join, Some(true), None);
    }
    Ok(ending)
}

fn input(message: Message) -> Result<Input> {
    let whole = serde_json::to_vec(&message).map_err(Refusal::internal)?;
    let (mut texts, mut files, mut taken) = (Vec::new(), Vec::new(), HashSet::new());
    for (number, part) in (1..).zip(message.parts) {
        match part.content {
            PartContent::Text(text) => texts.push(text),
            PartContent::Raw(bytes) => {
                let name = file_name(part.filename.as_deref(), number, &taken);
                taken.insert(name.clone());
                files.push((name, Bytes::from(bytes)));
            }
            PartContent::Url(_) | PartContent::Data(_) => {}
        }
    }
    Ok(Input { stdin: texts.join("\n").into(), message: whole.into(), files, traceparent: None })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_file_gets_a_safe_name_of_its_own() {
        let names = ["../../etc/passwd", "C:\\Users\\a\\passwd", "message.json", "..", "a\nb", ""];
        let parts = names.map(|name| Part::raw(vec![1]).with_filename(name));
        let input = input(Message::new(a2a::Role::User, parts.into())).unwrap();
        let names: Vec<_> = input.files.iter().map(|(name, _)| name).collect();
        let expected =
            ["passwd", "part-2-passwd", "part-3-message.json", "part-4-..", "part-5", "part-6"];
        assert_eq!(names, expected);
    }
}

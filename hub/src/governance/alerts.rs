//! Tells the operator that a sandbox was ended for what its agent did: in the log, on the console,
//! and through the hooks that ask for it.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use lazaret_provenance::Hash;
use lazaret_runtime::{Alert, Limit, Outcome};
use serde_json::{Value, json};

use super::{Journal, Mandate};
use crate::config::{Config, Hook, Moment};
use crate::log::Inside;
use crate::refusal::{Kind, Result};

/// The wait before each further try of a hook that has failed.
const PAUSES: [Duration; 3] =
    [Duration::from_secs(1), Duration::from_secs(2), Duration::from_secs(4)];

/// An alert that is on its way into the log, and that no hook has been told of yet.
#[derive(Debug)]
#[must_use]
pub(crate) struct Raised {
    journal: Arc<Journal>,
    tasks: Vec<Arc<Mandate>>,
    entry: Hash,
    input: Value,
}

impl Journal {
    /// `None` only if no entry can be made.
    pub(crate) fn raise(self: &Arc<Self>, alert: &Alert) -> Option<Raised> {
        let Alert { code, outcome, guest_reported, .. } = alert;
        let (_page, tasks) = (self.turn_page(), self.occupants.all());
        let (agent, sandbox, place) =
            (&self.of.agent, &self.of.sandbox, self.place(&tasks, *guest_reported));
        tracing::warn!(agent, sandbox, tasks = ?place.tasks, code, guest_reported, "alert: {outcome}");
        // The agent's own tasks end with their sandbox. These were calling an MCP server in it.
        for task in tasks.iter().filter(|task| task.scope.agent != *agent) {
            let message = format!("in the sandbox of a tool that it called, {outcome}");
            drop(task.stop.set(Kind::Forbidden.refuse(*code, message)));
        }
        let (call, limit) = match outcome {
            Outcome::Forbidden(call) => (Some(call.as_str()), None),
            Outcome::LimitExceeded(Limit::Forks(most) | Limit::Processes(most)) => {
                (None, Some(*most))
            }
            _ => (None, None),
        };
        let named = json!(place.tasks);
        let entry = self.seal(&Inside::Alert { place, code, call, limit }, &tasks);
        let entry = entry.inspect_err(|why| tracing::error!("cannot log an alert: {why}")).ok()?;
        let input = json!({
            "v": 1,
            "event": Moment::Alert,
            "entry": entry.hash(),
            "agent": agent,
            "sandbox": sandbox,
            "tasks": named,
            "caller": tasks.first().map(|task| task.caller()),
            "code": code,
            "call": call,
            "limit": limit,
            "guest_reported": guest_reported,
            "text": format!("{agent}: {outcome}"),
        });
        let hash = entry.hash();
        self.queue(entry, &tasks);
        Some(Raised { journal: self.clone(), tasks, entry: hash, input })
    }
}

impl Raised {
    /// Delivers it without holding up any task. The hub waits for that before it stops.
    pub(crate) fn send(self, config: Arc<Config>) {
        let governor = self.journal.governor.clone();
        governor.settling.spawn(async move { self.deliver(&config).await });
    }

    pub(crate) async fn deliver(self, config: &Config) {
        // The store reports its own failures, and the operator is to be told all the same.
        let _ = self.journal.governor.flush().await;
        let concerns = |hook: &Hook| {
            let agents = self.tasks.iter().map(|task| &task.scope.agent);
            (agents.chain([&self.journal.of.agent]))
                .any(|agent| hook.applies(Moment::Alert, Some(agent), None))
        };
        let hooks = config.hooks.iter().filter(|(_, hook)| concerns(hook));
        join_all(hooks.map(|(name, hook)| self.tell(config, name, hook))).await;
    }

    async fn tell(&self, config: &Config, name: &str, hook: &Hook) -> Result<()> {
        let (governor, mut pauses) = (&self.journal.governor, PAUSES.into_iter());
        let partner = self.tasks.first().map_or("", |task| task.partner());
        let delivered = loop {
            let Err(cause) = governor.call_hook(config, hook, partner, &self.input).await else {
                break true;
            };
            tracing::error!(
                hook = name,
                "a hook missed an alert: {}",
                crate::text::harmless(&cause)
            );
            match pauses.next().filter(|_| !governor.settling.is_closed()) {
                Some(pause) => tokio::time::sleep(pause).await,
                None => break false,
            }
        };
        // It names no task, since it may come after the task's outcome.
        let sent = Inside::AlertSent { alert: self.entry, hook: name, delivered };
        governor.store.log(sent.entry(None, None, self.journal.of.simulated)?).await
    }
}

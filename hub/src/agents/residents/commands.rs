//! The sandboxes of running command tasks, which the operator can list and kill.

use std::sync::Arc;

use chrono::{DateTime, Utc};
use lazaret_runtime::Tier;
use tokio_util::sync::CancellationToken;

use super::Residents;
use crate::log::{Event, Operation};
use crate::refusal::Result;

#[derive(Debug, Clone)]
pub(super) struct Command {
    pub(super) agent: String,
    pub(super) tier: Tier,
    pub(super) task: String,
    pub(super) partner: Option<String>,
    pub(super) started: DateTime<Utc>,
    pub(super) worker: Option<String>,
    killed: CancellationToken,
}

/// Keeps a command's sandbox on the list.
#[derive(Debug)]
pub(crate) struct Enrolled {
    residents: Arc<Residents>,
    name: String,
    pub(crate) killed: CancellationToken,
}

impl Residents {
    pub(crate) fn enrol(
        self: &Arc<Self>,
        facts: &lazaret_runtime::Facts,
        agent: &str,
        task: &str,
        partner: Option<&str>,
    ) -> Enrolled {
        let killed = CancellationToken::new();
        let command = Command {
            agent: agent.into(),
            tier: facts.tier,
            task: task.into(),
            partner: partner.map(String::from),
            started: Utc::now(),
            worker: facts.worker.clone(),
            killed: killed.clone(),
        };
        self.index().commands.insert(facts.id.clone(), command);
        Enrolled { residents: self.clone(), name: facts.id.clone(), killed }
    }

    /// `None` if no command runs in a sandbox of this name.
    pub(super) async fn kill_command(&self, sandbox: &str) -> Result<Option<Command>> {
        let Some(command) = self.index().commands.get(sandbox).cloned() else { return Ok(None) };
        let event = Event::Lifecycle { sandbox, agent: &command.agent, operation: Operation::Kill };
        self.store.log(event.entry()?).await?;
        command.killed.cancel();
        Ok(Some(command))
    }
}

impl Drop for Enrolled {
    fn drop(&mut self) {
        self.residents.index().commands.remove(&self.name);
    }
}

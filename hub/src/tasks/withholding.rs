//! Keeps what an agent says from its caller: until the hooks at the task's end have seen it, and
//! for good if the task holds a label that its caller may not be shown.

use a2a::{Artifact, Message, Task, TaskState};

use super::content::{Join, merge};
use super::ending::{Ending, Form, words};
use super::progress::Progress;
use crate::refusal::Result;

impl Progress {
    fn barred_by(&self) -> Option<String> {
        self.mandate.as_ref()?.barred_by()
    }

    /// Whether what the agent says as it works is kept back.
    pub(super) fn is_muted(&self) -> bool {
        self.awaits_hooks || self.barred_by().is_some()
    }

    /// The hub's words in place of the agent's, if its caller may not hear those.
    pub(super) fn instead(&self) -> Option<Message> {
        let label = self.barred_by()?;
        let text =
            format!("the agent's output is withheld: its work holds data labelled `{label}`");
        Some(self.claim(words("output_withheld", text)))
    }

    /// Even the hub's own account of an ending can quote the agent, and no hook has seen its metadata.
    pub(super) fn censor(&self, ending: Ending) -> Ending {
        match self.instead() {
            Some(words) => {
                Ending { message: Some(words.into()), metadata: None, form: Form::Task, ..ending }
            }
            None => Ending { metadata: ending.metadata.filter(|_| !self.awaits_hooks), ..ending },
        }
    }

    /// One of the task's artifacts as its agent last left it.
    pub(super) fn with_artifact<T>(
        &self,
        id: &str,
        look: impl FnOnce(Option<&Artifact>) -> T,
    ) -> T {
        self.feed.read(|task: &Task| {
            look(
                self.held
                    .iter()
                    .chain(task.artifacts.iter().flatten())
                    .find(|it| it.artifact_id == id),
            )
        })
    }

    /// All of them, shown or not.
    pub(super) fn said_so_far(&self) -> Vec<Artifact> {
        let mut all = self.feed.read(|task| task.artifacts.clone()).unwrap_or_default();
        for held in &self.held {
            merge(&mut all, held.clone(), Join::Replace);
        }
        all
    }

    pub(super) fn hold_back(&mut self, chunk: Artifact, join: Join) {
        if self.held.iter().all(|held| held.artifact_id != chunk.artifact_id) {
            let shown = self.with_artifact(&chunk.artifact_id, |shown| shown.cloned());
            self.held.extend(shown);
        }
        merge(&mut self.held, chunk, join);
    }

    /// Shows the hooks all that has been held back, and passes on what they leave. The task is about
    /// to end, or to wait for its caller.
    pub(super) async fn release(
        &mut self,
        state: &TaskState,
        message: Option<&Message>,
    ) -> Result<()> {
        let Some(mandate) = self.mandate.clone().filter(|_| self.awaits_hooks) else {
            return Ok(());
        };
        let artifacts =
            Box::pin(mandate.vet_end((state, message), std::mem::take(&mut self.held))).await?;
        if self.barred_by().is_none() {
            artifacts
                .into_iter()
                .for_each(|artifact| self.publish(artifact, Join::Replace, Some(true), None));
        }
        Ok(())
    }
}

//! What a task and its actions tell the hub's metrics and traces.

use std::sync::Arc;

use a2a::TaskState;

use super::accounts;
use super::{Governor, Mandate, Request};
use crate::config::Budget;
use crate::log::Attempt;
use crate::refusal::Result;
use crate::store::Share;
use crate::tasks::state_word;
use crate::telemetry::metrics;
use crate::telemetry::trace::{Context, Span, SpanKind};

pub(crate) fn task_span(agent: &str, task: &str, parent: Option<Context>) -> Arc<Span> {
    let span = Span::start(format_args!("invoke_agent {agent}"), SpanKind::Server, parent);
    span.set("gen_ai.operation.name", "invoke_agent").set("gen_ai.agent.name", agent);
    span.set("lazaret.task", task);
    Arc::new(span)
}

impl Mandate {
    /// What its agent is given. A replay has none, since no two would be alike.
    pub(crate) fn traceparent(&self) -> Option<String> {
        self.span.context().filter(|_| !self.is_replay()).map(|context| context.to_string())
    }

    pub(crate) async fn getting_a_sandbox<T>(
        &self,
        getting: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let span = self.span.child("sandbox", SpanKind::Internal);
        getting.await.inspect_err(|refusal| span.fail(&refusal.code))
    }

    pub(crate) fn report_end(&self, state: &TaskState, code: &str) {
        let (agent, task, word) = (&self.scope.agent, &self.trail.task, state_word(state));
        metrics::task_ended(agent, word, Some(self.span.elapsed()));
        self.span.set("lazaret.partner", self.partner()).set("lazaret.state", word);
        self.span.set("lazaret.simulated", self.trail.simulated);
        if matches!(state, TaskState::Failed | TaskState::Rejected) {
            self.span.fail(code);
        }
        self.span.end();
        let trace_id = || self.span.context().map(Context::trace_id);
        tracing::debug!(agent, task, state = word, code, trace_id = trace_id(), "a task has ended");
    }

    /// The span of an action that has been allowed.
    pub(super) fn report_action(&self, request: &Request, effect: &str) -> Span {
        metrics::action_allowed(&self.scope.agent, effect, &request.secrets);
        let parent = self.span.parent_for(Context::of(&request.headers));
        let span = Span::start("action", SpanKind::Client, parent);
        span.set("lazaret.method", request.aim.method()).set("lazaret.effect", effect);
        span.set("lazaret.url", std::fmt::from_fn(|f| f.write_str(&request.aim.url())));
        span
    }

    pub(super) fn report_denial(&self, Attempt { method, url, code, .. }: &Attempt<'_>) {
        metrics::action_denied(&self.scope.agent, code);
        let span = self.span.child("action", SpanKind::Client);
        span.set("lazaret.method", method).set("lazaret.url", url).fail(code);
    }
}

impl Governor {
    /// How much of each cap of a `partner`'s or an `agent`'s budget is used.
    pub(crate) fn shares(&self, whose: &'static str, name: &str, budget: &Budget) -> Vec<Share> {
        let mut lines = Vec::new();
        accounts::lines(whose, name, budget, &mut lines);
        lines.iter().map(|line| self.books().accounts.share(line)).collect()
    }
}

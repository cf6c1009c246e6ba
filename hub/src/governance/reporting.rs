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

    /// The parent of what its agent asks for. Labelled work chooses nothing that a span holds, since
    /// no label lists the receiver.
    pub(crate) fn span_for(&self, claimed: Option<Context>) -> Option<Context> {
        self.span.parent_for(claimed.filter(|_| self.labels().is_empty()))
    }

    fn action_span(&self, claimed: Option<Context>, aim: impl FnOnce(&Span)) -> Span {
        let span = Span::start("action", SpanKind::Client, self.span_for(claimed));
        if span.is_recorded() && self.labels().is_empty() {
            aim(&span);
        }
        span
    }

    /// The span of an action that has been allowed.
    pub(super) fn report_action(&self, request: &Request, effect: &str) -> Span {
        metrics::action_allowed(&self.scope.agent, effect, &request.secrets);
        let span = self.action_span(Context::of(&request.headers), |span| {
            span.set("lazaret.method", request.aim.method()).set("lazaret.url", request.aim.url());
        });
        span.set("lazaret.effect", effect);
        span
    }

    pub(super) fn report_denial(&self, Attempt { method, url, code, .. }: &Attempt<'_>) {
        metrics::action_denied(&self.scope.agent, code);
        let aim = |span: &Span| {
            span.set("lazaret.method", method).set("lazaret.url", url);
        };
        self.action_span(None, aim).fail(code);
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

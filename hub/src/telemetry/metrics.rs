//! Counters and histograms. A label is never a caller's own text, and each family has a most series.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::sync::{LazyLock, Mutex};
use std::time::Duration;

use prometheus::core::{Collector, MetricVec, MetricVecBuilder};
use prometheus::proto::MetricFamily;
use prometheus::{
    GaugeVec, HistogramOpts, HistogramVec, IntCounterVec, Opts, Registry, TextEncoder,
};
use serde::Serialize;

use super::history;
use crate::locked::Locked;

/// Past this, a family's new series share one whose labels are all [`OTHER`].
const MOST_SERIES: usize = 512;
const OTHER: &str = "(other)";
const SECONDS: &[f64] =
    &[0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1., 2.5, 5., 10., 30., 60., 300.];
const BYTES: &[f64] = &[1e4, 1e5, 1e6, 1e7, 5e7, 1e8, 2.5e8, 5e8, 1e9, 4e9, 1.6e10];

static METRICS: LazyLock<Option<Metrics>> = LazyLock::new(|| {
    Metrics::new().inspect_err(|error| tracing::error!("there are no metrics: {error}")).ok()
});

struct Bounded<V, const N: usize> {
    family: V,
    hasher: RandomState,
    seen: Mutex<HashSet<u64>>,
}

type Counter<const N: usize> = Bounded<IntCounterVec, N>;
type Histogram<const N: usize> = Bounded<HistogramVec, N>;

struct Metrics {
    registry: Registry,
    tasks: Counter<2>,
    task_time: Histogram<1>,
    refusals: Counter<1>,
    actions: Counter<2>,
    blocks: Counter<2>,
    breaks: Counter<1>,
    secrets: Counter<1>,
    hook_time: Histogram<2>,
    approvals: Counter<1>,
    appraisals: Counter<4>,
    start_time: Histogram<1>,
    resume_time: Histogram<1>,
    snapshot_size: Histogram<2>,
    recordings: Counter<1>,
    replays: Counter<1>,
    recovery_time: Histogram<1>,
    sign_ins: Counter<1>,
    spans: Counter<1>,
}

impl<B: MetricVecBuilder + 'static, const N: usize> Bounded<MetricVec<B>, N> {
    fn register(registry: &Registry, family: MetricVec<B>) -> prometheus::Result<Self> {
        registry.register(Box::new(family.clone()))?;
        Ok(Self { family, hasher: RandomState::new(), seen: Mutex::default() })
    }

    fn with(&self, labels: [&str; N]) -> B::M {
        let key = self.hasher.hash_one(labels);
        let mut seen = self.seen.locked();
        let has_room = seen.contains(&key) || (seen.len() < MOST_SERIES && seen.insert(key));
        drop(seen);
        self.family.with_label_values(&if has_room { labels } else { [OTHER; N] })
    }
}

fn counter<const N: usize>(
    registry: &Registry,
    name: &str,
    labels: [&str; N],
    help: &str,
) -> prometheus::Result<Counter<N>> {
    let options = Opts::new(format!("lazaret_{name}_total"), help);
    Bounded::register(registry, IntCounterVec::new(options, &labels)?)
}

fn histogram<const N: usize>(
    registry: &Registry,
    name: &str,
    labels: [&str; N],
    help: &str,
) -> prometheus::Result<Histogram<N>> {
    let buckets = if name.ends_with("bytes") { BYTES } else { SECONDS };
    let options = HistogramOpts::new(format!("lazaret_{name}"), help).buckets(buckets.into());
    Bounded::register(registry, HistogramVec::new(options, &labels)?)
}

impl Metrics {
    #[rustfmt::skip]
    fn new() -> prometheus::Result<Self> {
        let all = &Registry::new();
        let metrics = Self {
            registry: all.clone(),
            tasks: counter(all, "tasks", ["agent", "state"], "Tasks that have ended.")?,
            task_time: histogram(all, "task_duration_seconds", ["agent"], "From a task's acceptance to its end.")?,
            refusals: counter(all, "refusals", ["code"], "Requests that were denied by admission, a quota or a full hub.")?,
            actions: counter(all, "actions", ["agent", "effect"], "Actions that were allowed.")?,
            blocks: counter(all, "egress_blocks", ["agent", "code"], "Actions that were denied.")?,
            breaks: counter(all, "loop_interventions", ["breaker"], "Actions stopped as a loop, and tasks frozen for a spike.")?,
            secrets: counter(all, "secret_uses", ["secret"], "Allowed actions that carried a secret.")?,
            hook_time: histogram(all, "hook_duration_seconds", ["hook", "verdict"], "How long hooks take to answer.")?,
            approvals: counter(all, "approvals", ["state"], "Approvals that have come to a state.")?,
            appraisals: counter(all, "appraisals", ["of", "platform", "verdict", "simulated"], "Appraisals of evidence.")?,
            start_time: histogram(all, "sandbox_start_seconds", ["tier"], "The wait for a fresh sandbox, warm or not.")?,
            resume_time: histogram(all, "sandbox_resume_seconds", ["tier"], "The wait for a saved sandbox.")?,
            snapshot_size: histogram(all, "snapshot_size_bytes", ["tier", "holds"], "Checkpoints of sandboxes, on disk.")?,
            recordings: counter(all, "recordings", ["complete"], "Recorded tasks, by whether a replay would have every reply.")?,
            replays: counter(all, "replays", ["result"], "Replays, by whether they matched their recordings.")?,
            recovery_time: histogram(all, "recovery_seconds", ["from"], "How long work stood still before it went on.")?,
            sign_ins: counter(all, "sign_ins", ["verdict"], "Attempts to sign in to the console.")?,
            spans: counter(all, "spans", ["fate"], "Spans that were exported, or dropped.")?,
        };
        // A counter must be seen at zero, or its first step is no increase.
        let known: [(_, &[_]); 6] = [
            (&metrics.breaks, &["loop_detected", "egress_frozen"]),
            (&metrics.approvals, &["pending", "approved", "rejected", "spent", "expired", "void"]),
            (&metrics.recordings, &["true", "false"]),
            (&metrics.replays, &["same", "different"]),
            (&metrics.sign_ins, &["allow", "deny"]),
            (&metrics.spans, &["exported", "dropped"]),
        ];
        for (counter, values) in known {
            values.iter().for_each(|value| drop(counter.with([value])));
        }
        Ok(metrics)
    }
}

fn note(change: impl FnOnce(&Metrics)) {
    if let Some(metrics) = &*METRICS {
        change(metrics);
    }
}

/// The name that JSON has for a state or the like.
fn word(value: impl Serialize) -> String {
    serde_json::json!(value).as_str().unwrap_or_default().into()
}

fn truth(is_so: bool) -> &'static str {
    if is_so { "true" } else { "false" }
}

/// `lasted` is `None` for a task that an earlier hub left.
pub(crate) fn task_ended(agent: &str, state: &str, lasted: Option<Duration>) {
    history::task_ended(state == "completed", lasted);
    note(|all| {
        all.tasks.with([agent, state]).inc();
        lasted.inspect(|lasted| all.task_time.with([agent]).observe(lasted.as_secs_f64()));
    });
}

pub(crate) fn refused(code: &str) {
    history::refused();
    note(|all| all.refusals.with([code]).inc());
}

pub(crate) fn action_allowed(agent: &str, effect: &str, secrets: &[String]) {
    note(|all| {
        all.actions.with([agent, effect]).inc();
        secrets.iter().for_each(|secret| all.secrets.with([secret]).inc());
    });
}

pub(crate) fn action_denied(agent: &str, code: &str) {
    history::blocked();
    note(|all| all.blocks.with([agent, code]).inc());
    if code == "loop_detected" {
        intervened(code);
    }
}

/// `breaker` is `loop_detected` for each action that is stopped, or `egress_frozen` for each freeze.
pub(crate) fn intervened(breaker: &str) {
    note(|all| all.breaks.with([breaker]).inc());
}

/// `verdict` is `None` if the hook gave none.
pub(crate) fn hook_heard(hook: &str, verdict: Option<lazaret_policy::Verdict>, took: Duration) {
    let verdict = verdict.map_or("failed".into(), word);
    note(|all| all.hook_time.with([hook, &verdict]).observe(took.as_secs_f64()));
}

pub(crate) fn approval(state: impl Serialize) {
    note(|all| all.approvals.with([&word(state)]).inc());
}

pub(crate) fn appraised(of: &str, platform: &str, verdict: &str, simulated: bool) {
    note(|all| all.appraisals.with([of, platform, verdict, truth(simulated)]).inc());
}

pub(crate) fn sandbox_launched(tier: &str, was_saved: bool, took: Duration) {
    note(|all| {
        let family = if was_saved { &all.resume_time } else { &all.start_time };
        family.with([tier]).observe(took.as_secs_f64());
    });
}

pub(crate) fn sandbox_saved(tier: &str, has_memory: bool, bytes: u64) {
    let holds = if has_memory { "memory" } else { "workspace" };
    note(|all| all.snapshot_size.with([tier, holds]).observe(bytes as f64));
}

pub(crate) fn recorded(is_complete: bool) {
    note(|all| all.recordings.with([truth(is_complete)]).inc());
}

pub(crate) fn replayed(is_same: bool) {
    note(|all| all.replays.with([if is_same { "same" } else { "different" }]).inc());
}

/// `from` is `start`, `store_outage` or `lost_replica`.
pub(crate) fn recovered(from: &str, took: Duration) {
    note(|all| all.recovery_time.with([from]).observe(took.as_secs_f64()));
}

pub(crate) fn signed_in(is_allowed: bool) {
    note(|all| all.sign_ins.with([if is_allowed { "allow" } else { "deny" }]).inc());
}

pub(super) fn spans(were_exported: bool, count: usize) {
    let fate = if were_exported { "exported" } else { "dropped" };
    note(|all| all.spans.with([fate]).inc_by(count as u64));
}

/// One scrape: all that has been counted, and gauges that are read for the occasion.
pub(crate) struct Scrape(Vec<MetricFamily>);

impl Scrape {
    pub(crate) fn new() -> Self {
        Self(METRICS.iter().flat_map(|all| all.registry.gather()).collect())
    }

    /// Series with the same labels add up.
    pub(crate) fn gauge<'a, const N: usize>(
        &mut self,
        name: &str,
        labels: [&str; N],
        help: &str,
        series: impl IntoIterator<Item = ([&'a str; N], f64)>,
    ) -> prometheus::Result<()> {
        let family = GaugeVec::new(Opts::new(format!("lazaret_{name}"), help), &labels)?;
        let gauge = Bounded::<_, N>::register(&Registry::new(), family)?;
        series.into_iter().for_each(|(labels, value)| gauge.with(labels).add(value));
        self.0.extend(gauge.family.collect().into_iter().filter(|it| !it.get_metric().is_empty()));
        Ok(())
    }

    /// In Prometheus's text format, version 0.0.4.
    pub(crate) fn text(&self) -> prometheus::Result<String> {
        TextEncoder::new().encode_to_string(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_family_stops_growing_and_loses_no_count() {
        let metrics = Metrics::new().unwrap();
        for number in (0..3 * MOST_SERIES).chain([0]) {
            metrics.blocks.with(["agent", &number.to_string()]).inc();
        }
        assert_eq!(metrics.blocks.family.collect()[0].get_metric().len(), MOST_SERIES + 1);
        assert_eq!(metrics.blocks.with(["agent", "0"]).get(), 2);
        assert_eq!(metrics.blocks.with([OTHER; 2]).get(), 2 * MOST_SERIES as u64);
    }
}

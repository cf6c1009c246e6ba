//! `status`, `metrics`, `partner show` and `agent describe`: how things stand, as the console has it.

use http::Method;

use super::ConfigFile;
use super::output::{self, Output, listing, table, time, validity, word};
use super::usage::usage_table;
use crate::operator::{Agents, Appraised, Client, Described, Standing, Status};
use crate::partner::reply;
use crate::refusal::{Kind, Result};
use crate::store::Share;
use crate::telemetry::history::Sample;
use crate::text;

/// Those that have a value, aligned.
fn facts<const N: usize>(facts: [(&str, String); N]) -> String {
    let facts = facts.into_iter().filter(|(_, value)| !value.is_empty());
    table(&facts.map(|(name, value)| [name.into(), value]).collect::<Vec<_>>())
}

fn list(items: impl IntoIterator<Item = String>) -> String {
    Vec::from_iter(items).join(", ")
}

pub(super) async fn status(hub: &ConfigFile, output: Output) -> Result<()> {
    let now: Status = hub.ask(Method::GET, &["status"], "").await?;
    let samples = || now.history.iter().chain([&now.latest]);
    let sum = |count: fn(&Sample) -> u32| samples().map(|it| u64::from(count(it))).sum::<u64>();
    let states = |all: &std::collections::BTreeMap<String, u32>| {
        list(all.iter().map(|(state, count)| format!("{count} {state}")))
    };
    let recent = [
        format!("{} tasks completed", sum(|it| it.completed)),
        format!("{} did not", sum(|it| it.failed)),
        format!("{} requests refused", sum(|it| it.refusals)),
        format!("{} actions denied", sum(|it| it.blocks)),
    ];
    let latest = samples().rev().find_map(|it| Some((it.p50_ms?, it.p95_ms?, it.time)));
    let latency = |(p50, p95, at)| {
        format!("median {p50:.1} ms, p95 {p95:.1} ms, in the {} s to {}", now.step, time(at))
    };
    let stored = |show: &dyn Fn(&crate::operator::Stored) -> String| {
        now.stored.as_ref().map(show).unwrap_or_default()
    };
    let pools = now.pools.iter().filter(|it| it.size > 0);
    let text = facts([
        ("hub", now.hub.clone()),
        ("version", now.version.clone()),
        ("url", now.url.clone()),
        ("replica", now.replica.clone().unwrap_or_default()),
        ("started", time(now.started)),
        ("store", if now.stored.is_some() { "up" } else { "CANNOT BE READ" }.into()),
        ("live tasks", format!("{} of {}", now.live, now.most_live)),
        ("last hour", list(recent)),
        ("latency", latest.map(latency).unwrap_or_default()),
        ("approvals", stored(&|it| format!("{} waiting", it.approvals_pending))),
        ("partners", stored(&|it| it.partners.to_string())),
        (
            "log",
            stored(&|it| {
                format!("{} entries, and {} not yet signed", it.log.entries, it.log.unsigned)
            }),
        ),
        ("pools", list(pools.map(|it| format!("{} {}/{}", it.agent, it.ready, it.size)))),
        ("sandboxes", states(&now.sandboxes)),
        ("GPUs", states(&now.gpus)),
    ]);
    output.result(&now, text)
}

pub(super) async fn metrics(hub: &ConfigFile) -> Result<()> {
    let ask = async |hub: &Client| {
        reply::bytes(hub.send(Method::GET, &["metrics"], Vec::new()).await?).await
    };
    output::content(&Client::with(&hub.config, ask).await?)
}

fn appraisal(one: &Appraised) -> String {
    let about = [
        one.time.map(time),
        Some(if one.accepted { "accepted" } else { "rejected" }.into()),
        one.simulated.then(|| "SIMULATED".into()),
        Some(one.platform.clone()),
        one.agent.as_ref().map(|agent| format!("for {agent}")),
        one.measurement.clone(),
    ];
    let checks = one
        .checks
        .iter()
        .map(|it| [format!("  {}", word(it.result)), it.check.clone(), it.reasons.join(" ")]);
    format!("appraisal {}\n{}", list(about.into_iter().flatten()), table(&Vec::from_iter(checks)))
}

pub(super) async fn partner(
    given: &str,
    as_issuer: bool,
    hub: &ConfigFile,
    output: Output,
) -> Result<()> {
    let role = serde_json::json!({ "role": as_issuer.then_some("issuer") });
    let ask = async |hub: &Client| hub.get(&["partners", given, "standing"], role).await;
    let standing: Standing = Client::with(&hub.config, ask).await?;
    let Standing { role, terms, shares, usage, credentials, appraisals } = &standing;
    let share = |it: &Share| format!("{:.0}% of {} = {}", 100.0 * it.ratio(), it.of, it.limit);
    let good = credentials.iter().filter(|it| validity(it.revoked, it.expires, "").is_empty());
    let mut parts = vec![facts([
        (role.name(), terms.did.clone()),
        ("name", terms.name.clone().unwrap_or_default()),
        ("status", validity(terms.revoked, terms.expires, "admitted")),
        ("expires", time(terms.expires)),
        ("agents", list(terms.agents.clone())),
        ("attestation", terms.attestation.clone().unwrap_or_default()),
        ("used", list(shares.iter().map(share))),
        (
            "credentials",
            format!("{} issued, {} in date and not revoked", credentials.len(), good.count()),
        ),
    ])];
    parts.extend(
        (!usage.is_empty()).then(|| format!("In the last 30 days:\n{}", usage_table(usage))),
    );
    parts.extend(appraisals.iter().map(appraisal));
    output.result(&standing, parts.join("\n\n"))
}

pub(super) async fn agents(name: Option<&str>, hub: &ConfigFile, output: Output) -> Result<()> {
    let Agents { agents, .. } = hub.ask(Method::GET, &["agents"], "").await?;
    let callers = |it: &Described| match (it.public, &it.attestation) {
        (true, _) => "anyone".into(),
        (false, Some(policy)) => format!("partners that satisfy {policy}"),
        (false, None) => "partners".into(),
    };
    let Some(name) = name else {
        let row = |it: &Described| {
            let tier = it.tier.clone().unwrap_or("-".into());
            [it.name.clone(), it.kind.clone(), tier, callers(it), it.description.clone()]
        };
        let header = ["NAME", "KIND", "TIER", "CALLERS", "DESCRIPTION"];
        return output.rows(&agents, listing(header, agents.iter().map(row)));
    };
    let agent = agents.iter().find(|it| it.name == name).ok_or_else(|| {
        let nearest = text::nearest(name, agents.iter().map(|it| it.name.as_str()));
        Kind::Usage
            .refuse("unknown_agent", format!("there is no agent {}; {nearest}", text::quote(name)))
    })?;
    let secrets =
        agent.secrets.iter().map(|(name, hosts)| format!("{name} for {}", hosts.join(" ")));
    let text = facts([
        ("agent", agent.name.clone()),
        ("description", agent.description.clone()),
        ("kind", agent.kind.clone()),
        ("tier", agent.tier.clone().unwrap_or_default()),
        ("url", agent.url.clone().unwrap_or_default()),
        ("callers", callers(agent)),
        ("submitted by", agent.submitted_by.clone().unwrap_or_default()),
        ("egress", list(agent.egress.clone())),
        ("secrets", list(secrets)),
        ("tools", list(agent.tools.clone())),
        ("models", list(agent.models.clone())),
        ("calls", list(agent.calls.clone())),
    ]);
    output.result(agent, text)
}

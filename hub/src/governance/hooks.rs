//! Asks the operator's own programs. Anything but a clear answer in time is a denial.

use std::sync::Arc;

use a2a::{Artifact, Message};
use lazaret_policy::{Effect, Verdict};
use lazaret_provenance::Hash;
use serde::Deserialize;
use serde_json::{Value, json};

use super::approvals::{Question, used_up};
use super::decision::Plan;
use super::{Governor, Mandate};
use crate::config::{Config, Hook, Moment};
use crate::log::{Event, Trail};
use crate::refusal::{Kind, Refusal, Result};
use crate::store::{Consent, Summary};

const LONGEST_REASON: usize = 500;

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Answer {
    verdict: Verdict,
    reason: Option<String>,
    /// In place of a reply's, after an action.
    body: Option<String>,
    /// In place of the task's, at its end.
    artifacts: Option<Vec<Artifact>>,
}

/// What all the hooks of one moment said, when none denied.
#[derive(Debug, Default)]
pub(super) struct Hearing {
    pub(super) asks: Option<String>,
    pub(super) body: Option<String>,
    artifacts: Option<Vec<Artifact>>,
}

/// Which hooks are meant.
#[derive(Debug, Clone, Copy)]
pub(super) struct Occasion<'a> {
    pub(super) moment: Moment,
    pub(super) agent: Option<&'a str>,
    /// An interpreter that the agent uses, whose own hooks are asked too.
    pub(super) lent: Option<&'a str>,
    pub(super) effect: Option<Effect>,
    /// Whose share of the places for hooks they take.
    partner: &'a str,
}

impl<'a> Occasion<'a> {
    fn hooks(self, config: &'a Config) -> impl Iterator<Item = (&'a String, &'a Hook)> {
        let agents = [self.agent].into_iter().chain(self.lent.map(Some));
        config.hooks.iter().filter(move |(_, hook)| {
            agents.clone().any(|agent| hook.applies(self.moment, agent, self.effect))
        })
    }

    pub(super) fn is_hooked(self, config: &'a Config) -> bool {
        self.hooks(config).next().is_some()
    }
}

pub(super) fn sees_actions(config: &Config, agent: &str) -> bool {
    [Moment::BeforeAction, Moment::AfterAction].into_iter().any(|moment| {
        Occasion { moment, agent: Some(agent), lent: None, effect: None, partner: "" }
            .is_hooked(config)
    })
}

impl Governor {
    async fn answer_of(
        &self,
        config: &Config,
        hook: &Hook,
        occasion: Occasion<'_>,
        input: &Value,
    ) -> Result<Answer, String> {
        let answer = self.call_hook(config, hook, occasion.partner, input).await?;
        let text = crate::text::decode(answer.into()).ok_or("its answer is not text")?;
        let answer: Answer = lazaret_identity::json::parse(text.as_bytes())
            .map_err(|error| format!("its answer is unreadable: {error}"))?;
        match (occasion.moment, &answer.body, &answer.artifacts) {
            (Moment::AfterAction, _, None) | (Moment::TaskEnd, None, _) | (_, None, None) => {
                Ok(answer)
            }
            _ => Err("it replaces something that this moment does not have".into()),
        }
    }

    /// Asks each hook in the order of their names. Each sees what those before it left.
    pub(super) async fn hear(
        &self,
        config: &Config,
        occasion: Occasion<'_>,
        trail: Option<&Trail>,
        mut input: Value,
    ) -> Result<Hearing> {
        let (mut hearing, on) = (Hearing::default(), occasion.moment);
        for (name, hook) in occasion.hooks(config) {
            let asked = std::time::Instant::now();
            let answer = self.answer_of(config, hook, occasion, &input).await;
            let (verdict, redacted) = answer.as_ref().map_or((None, false), |answer| {
                (Some(answer.verdict), answer.body.is_some() || answer.artifacts.is_some())
            });
            crate::telemetry::metrics::hook_heard(name, verdict, asked.elapsed());
            let event = Event::Hook { hook: name, on, verdict, redacted };
            let entry = trail.map_or_else(|| event.entry(), |trail| trail.entry(&event))?;
            self.enter_in_books(|books| books.backlog.entries.push(entry));
            let Answer { verdict, reason, body, artifacts } = answer.map_err(|cause| {
                tracing::error!(hook = name, "a hook failed: {}", crate::text::harmless(&cause));
                Kind::Forbidden.refuse("hook_failed", format!("the hook `{name}` gave no verdict"))
            })?;
            let reason: String = reason
                .iter()
                .flat_map(|why| ": ".chars().chain(why.chars()))
                .take(LONGEST_REASON)
                .collect();
            match verdict {
                Verdict::Allow => {}
                Verdict::Ask => {
                    hearing.asks = hearing.asks.or(Some(format!("the hook `{name}` asks{reason}")))
                }
                Verdict::Deny => {
                    return Err(Kind::Forbidden
                        .refuse("hook_denied", format!("the hook `{name}` denies this{reason}")));
                }
            }
            if let Some((body, reply)) =
                body.zip(input.get_mut("reply").and_then(Value::as_object_mut))
            {
                reply.remove("body_base64");
                reply.insert("body".into(), hearing.body.insert(body).as_str().into());
            }
            if let Some((artifacts, old)) = artifacts.zip(input.get_mut("artifacts")) {
                *old = json!(hearing.artifacts.insert(artifacts));
            }
        }
        Ok(hearing)
    }

    /// Whether the hooks in force let a new configuration in. One that waits for an operator is
    /// refused for now, and is loaded when it is approved.
    pub(crate) async fn vet_configuration(
        self: &Arc<Self>,
        old: &Arc<Config>,
        new: &Config,
    ) -> Result<()> {
        let occasion = Occasion {
            moment: Moment::ConfigChange,
            agent: None,
            lent: None,
            effect: None,
            partner: "",
        };
        let side = |config: &Config| {
            let files: serde_json::Map<_, _> = config
                .named_files()
                .iter()
                .map(|[name, text]| (name.clone(), json!(text)))
                .collect();
            json!({ "text": config.source.text(), "files": files, "edition": config.edition() })
        };
        let (before, after) = (side(old), side(new));
        if !occasion.is_hooked(old) || before == after {
            return Ok(());
        }
        let digest = Hash::of(&[json!([before, after]).to_string().as_bytes()]);
        let shown = json!({ "v": 1, "event": occasion.moment, "before": before, "after": after });
        let Some(reason) = self.hear(old, occasion, None, shown.clone()).await?.asks else {
            return Ok(());
        };
        let (what, code) = ("a change of the configuration".into(), "hook_asks".into());
        let summary = Summary {
            agent: None,
            partner: None,
            what,
            effect: None,
            labels: Vec::new(),
            code,
            reason,
        };
        let approval = self.put_to_operator(old, None, Question { digest, summary, shown }).await?;
        if approval.state == Consent::Pending && !approval.announced {
            let (this, old, approval) = (self.clone(), old.clone(), approval.clone());
            tokio::spawn(async move { this.see_through(&old, &approval).await });
        }
        self.store.spend_approval(approval.granted()?).await?.then_some(()).ok_or_else(used_up)
    }
}

impl Mandate {
    fn occasion(&self, moment: Moment) -> Occasion<'_> {
        let (agent, partner) = (Some(self.scope.agent.as_str()), self.partner());
        Occasion { moment, agent, lent: None, effect: None, partner }
    }

    pub(super) fn occasion_of<'a>(&'a self, moment: Moment, plan: &'a Plan) -> Occasion<'a> {
        let (lent, effect) = (plan.lent.as_deref(), Some(plan.found.effect));
        Occasion { lent, effect, ..self.occasion(moment) }
    }

    /// What every hook is told about a task, with `more`.
    pub(super) fn briefing(&self, moment: Moment, more: Value) -> Value {
        let mut all = json!({
            "v": 1,
            "event": moment,
            "agent": self.scope.agent,
            "task": self.trail.task,
            "caller": self.caller(),
            "labels": self.labels(),
        });
        if let (Some(all), Value::Object(more)) = (all.as_object_mut(), more) {
            all.extend(more);
        }
        all
    }

    pub(crate) fn is_hooked(&self, moment: Moment) -> bool {
        !self.is_replay() && self.occasion(moment).is_hooked(&self.rulebook.now())
    }

    async fn vet(
        self: &Arc<Self>,
        moment: Moment,
        what: &str,
        mut more: Value,
    ) -> Result<Hearing, Refusal> {
        self.has_acted.store(true, std::sync::atomic::Ordering::Relaxed);
        more.sort_all_objects();
        let (config, digest) =
            (self.rulebook.now(), self.trail.salt.hash(more.to_string().as_bytes()));
        let mut shown = self.briefing(moment, more);
        let occasion = self.occasion(moment);
        let hearing =
            self.governor.hear(&config, occasion, Some(&self.trail), shown.clone()).await?;
        if let Some(reason) = hearing.asks.clone() {
            if let Some((left, old)) = hearing.artifacts.as_ref().zip(shown.get_mut("artifacts")) {
                *old = json!(left);
            }
            let summary = self.summary(what.into(), "hook_asks", reason);
            self.ask_and_spend(Question { digest, summary, shown }).await?;
        }
        Ok(hearing)
    }

    pub(crate) async fn vet_start(self: &Arc<Self>, message: &Message) -> Result<()> {
        if self.is_hooked(Moment::TaskStart) {
            Box::pin(self.vet(Moment::TaskStart, "a task's start", json!({ "message": message })))
                .await?;
        }
        Ok(())
    }

    /// For a task that the hub has stopped, whose output nobody gets.
    pub(crate) async fn tell_end(self: Arc<Self>, state: a2a::TaskState) {
        let (config, occasion) = (self.rulebook.now(), self.occasion(Moment::TaskEnd));
        if self.is_hooked(Moment::TaskEnd) {
            let more = json!({ "state": state, "message": null, "artifacts": [] });
            let input = self.briefing(Moment::TaskEnd, more);
            let _ = self.governor.hear(&config, occasion, Some(&self.trail), input).await;
        }
    }

    /// Returns the artifacts that may go to the caller.
    pub(crate) async fn vet_end(
        self: &Arc<Self>,
        (state, message): (&a2a::TaskState, Option<&Message>),
        artifacts: Vec<Artifact>,
    ) -> Result<Vec<Artifact>> {
        let more = json!({ "state": state, "message": message, "artifacts": artifacts });
        Ok(self.vet(Moment::TaskEnd, "a task's result", more).await?.artifacts.unwrap_or(artifacts))
    }
}

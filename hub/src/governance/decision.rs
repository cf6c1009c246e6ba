//! Decides one action: what forbids it, what repeats it, and who must agree.

use std::sync::{Arc, OnceLock};

use http::StatusCode;
use lazaret_broker::{Form, Veto};
use lazaret_policy::{Effect, Verdict};
use lazaret_provenance::Hash;
use serde_json::json;

use super::accounts::{Charge, Line, once_each};
use super::approvals::Question;
use super::assess::{Assessment, apply_policies, assess, interpreter_at, is_sandboxed};
use super::denials::{Denied, veto};
use super::ledger::{Finding, MOST_WRITES, Row};
use super::tokens::Call;
use super::{Aim, Mandate, Request, Scene};
use crate::config::{Config, Moment};
use crate::locked::Locked;
use crate::log::Governed;
use crate::refusal::{Kind, Result};
use crate::store::{Labels, Summary};

/// An action that nothing forbids.
#[derive(Debug)]
pub(super) struct Plan {
    pub(super) config: Arc<Config>,
    pub(super) found: Assessment,
    /// The interpreter that it is for or from, if that is not the task's own agent.
    pub(super) lent: Option<String>,
    pub(super) labels: Labels,
    /// See [`Scene::digest`].
    digest: OnceLock<Hash>,
    pub(super) lines: Vec<Line>,
    pub(super) charge: Charge,
    pub(super) call: Option<Call>,
    /// Why an operator must agree, with a code.
    asks: Option<(&'static str, String)>,
    pub(super) frozen: bool,
    /// It is a sandbox's message to another agent.
    is_call: bool,
    is_inside: bool,
    server: Option<String>,
}

pub(super) enum Decided {
    Perform(Box<Plan>, Option<String>),
    Repeat(Arc<Row>),
}

impl Plan {
    /// Whether it goes in the ledger. A remote agent's task has ids of its own against repeats.
    pub(super) fn is_write(&self, request: &Request) -> bool {
        self.found.effect != Effect::Read && (self.is_call || !matches!(request.aim, Aim::Agent(_)))
    }

    pub(super) fn governed(&self) -> Governed {
        Governed {
            call: self.is_call,
            inside: self.is_inside,
            server: self.server.clone(),
            policies: self.found.policies.clone(),
            policy: self.config.policy_digest(),
            model: self.call.as_ref().map(|call| call.name.clone()),
            ..Governed::plain(self.found.effect, self.labels.clone())
        }
    }

    fn obey_rules(&self, request: &Request) -> Result<(), Veto> {
        match (&self.found.verdict, self.found.code) {
            // The broker has found a rule among those that the sandbox started with.
            (Verdict::Deny, "no_rule") if request.aim.target().is_some() => Err(rule_withdrawn()),
            (Verdict::Deny, code) => Err(Veto::new(code, &self.found.reason)),
            _ => Ok(()),
        }
    }

    pub(super) fn deny(&self, veto: Veto) -> Denied {
        Denied {
            veto,
            found: Some(Box::new((self.found.rule.clone(), self.governed()))),
            ends_task: None,
        }
    }
}

impl Scene {
    pub(super) async fn decide(&self, request: &Request) -> Result<Decided, Denied> {
        let mut approval = None;
        loop {
            let mut plan = self.classify(request)?;
            if approval.is_none() {
                self.break_loops(request, &plan).map_err(|veto| plan.deny(veto))?;
            }
            // A repeat sends nothing, so it stands whatever has been forbidden since.
            let finding = self.look_up(request, &plan);
            if let Finding::Repeat(row) = finding {
                return Ok(Decided::Repeat(row));
            }
            plan.obey_rules(request).map_err(|veto| plan.deny(veto))?;
            self.heed(finding, &plan)?;
            if let Err(veto) = self.weigh(request, &mut plan).await {
                return Err(plan.deny(veto));
            }
            let Some((code, reason)) = plan.asks.clone() else {
                return Ok(Decided::Perform(plan.into(), approval.map(|(id, _)| id)));
            };
            // An approval that was given before a freeze does not lift it.
            if let Some((id, _)) = approval.take().filter(|(_, frozen)| *frozen || !plan.frozen) {
                return Ok(Decided::Perform(plan.into(), Some(id)));
            }
            if request.is_too_large_to_show() {
                let message =
                    format!("{reason}, and a body over 16 MiB cannot be held for approval");
                return Err(plan.deny(Veto::new("too_large_to_approve", message)));
            }
            let summary = self.first.summary(request.aim.to_string(), code, reason);
            let question = Question {
                digest: Hash::of(&[&self.digest(request, &plan).0, &[plan.frozen.into()]]),
                summary: Summary { effect: Some(plan.found.effect), ..summary },
                shown: request.describe(),
            };
            let id = Box::pin(self.first.ask(question))
                .await
                .map_err(|refusal| plan.deny(veto(refusal)))?;
            approval = Some((id, plan.frozen));
        }
    }

    pub(super) fn classify(&self, request: &Request) -> Result<Plan, Denied> {
        let config = self.first.rulebook.now();
        let agent = config.sandboxed(&self.by).ok_or_else(rule_withdrawn)?;
        let labels = self.occupants.spread(&Labels::new());
        let callers: Vec<_> = self.working.iter().map(|task| task.caller()).collect();
        let mut found = assess(&config, agent, &callers, &request.aim, &request.secrets, &labels);
        // An MCP server acts for the agent that has called it, and may do no more than that may.
        if self.by != self.first.scope.agent {
            let served = config.agents.get(&self.first.scope.agent).ok_or_else(rule_withdrawn)?;
            apply_policies(
                &config,
                served,
                &callers,
                (&request.aim, &request.secrets, &labels),
                &mut found,
            );
        }
        let interpreter = interpreter_at(&config, &request.aim).or(config.interpreter(&self.by));
        let lent = interpreter.map(|it| it.name.clone()).filter(|it| *it != self.first.scope.agent);
        let mut lines = self.first.lines_with(&config, lent.as_deref());
        for task in self.others() {
            task.own_lines(&config, &mut lines);
            once_each(&mut lines);
        }
        let charge = Charge {
            actions: 1,
            bytes_out: request.size(),
            cost: found.cost.0,
            ..Charge::default()
        };
        let is_call = self.sandbox.is_some() && matches!(request.aim, Aim::Agent(_));
        let server = match &request.aim {
            Aim::Tool { server, .. } => config.mcp_origin(server),
            _ => None,
        };
        Ok(Plan {
            server,
            is_call,
            // A remote agent gets it only by the action of the task that stands for that agent.
            is_inside: is_call || is_sandboxed(&config, &request.aim),
            config,
            found,
            lent,
            labels,
            digest: OnceLock::new(),
            lines,
            charge,
            call: None,
            asks: None,
            frozen: false,
        })
    }

    fn others(&self) -> impl Iterator<Item = &Arc<Mandate>> {
        self.working.iter().filter(|task| !Arc::ptr_eq(task, &self.first))
    }

    /// What the request is known by when it comes again. Most reads never need it.
    pub(super) fn digest(&self, request: &Request, plan: &Plan) -> Hash {
        *plan.digest.get_or_init(|| request.digest(&plan.config, &self.first.trail.salt))
    }

    fn break_loops(&self, request: &Request, plan: &Plan) -> Result<(), Veto> {
        let caps = self.first.task_budget(&plan.config).map_or(&[][..], |it| &it.repeats.0);
        if caps.is_empty() {
            return Ok(());
        }
        let digest = self.digest(request, plan);
        self.first.breakers.locked().repeat(caps, digest).map_or(Ok(()), |cap| {
            let message = format!("the same action keeps coming (repeats = {})", cap.written);
            let veto =
                Veto::new("loop_detected", message).with_status(StatusCode::TOO_MANY_REQUESTS);
            Err(veto.retry_after(cap.per.unwrap_or_default()))
        })
    }

    fn look_up(&self, request: &Request, plan: &Plan) -> Finding {
        if !plan.is_write(request) {
            return Finding::New;
        }
        let (key, digest) = (request.key(&self.first.trail.salt), self.digest(request, plan));
        self.first.ledger.locked().find(key, digest)
    }

    /// Everything else that can deny an action or make it ask, the cheapest first.
    async fn weigh(&self, request: &Request, plan: &mut Plan) -> Result<(), Veto> {
        let (config, Assessment { verdict, code, reason, effect, model, .. }) =
            (&plan.config, &plan.found);
        if let Some((model, target)) =
            model.as_ref().and_then(|name| config.models.get(name)).zip(request.aim.target())
        {
            let call = plan.call.insert(Call::read(model, target, request.body())?);
            let estimate = call.estimate.cost(&call.prices).0;
            (plan.charge.cost, plan.charge.estimated) =
                (plan.charge.cost.saturating_add(estimate), estimate > 0);
        }
        if request.aim.form() != Form::Http && self.inspects(plan) {
            let message = "a hook must see each reply, which a WebSocket or a tunnel does not have";
            return Err(Veto::new("hook_denied", message));
        }
        let spent = self.first.governor.books().accounts.spent(&plan.lines, &plan.charge);
        if let Some(spent) = spent.as_ref().filter(|spent| !spent.asks) {
            return Err(spent.veto());
        }
        let (governor, occasion) =
            (&self.first.governor, self.first.occasion_of(Moment::BeforeAction, plan));
        let mut hook_asks = None;
        if occasion.is_hooked(config) {
            let input = self.first.briefing(
                occasion.moment,
                json!({ "effect": effect, "action": request.describe() }),
            );
            hook_asks = Box::pin(governor.hear(config, occasion, Some(&self.first.trail), input))
                .await
                .map_err(veto)?
                .asks;
        }
        let frozen = self.foresee(config, plan.charge.bytes_out);
        plan.frozen = frozen.is_some();
        let reasons = [
            frozen.map(|why| ("egress_frozen", why)),
            spent.map(|spent| ("budget_spent", spent.reason)),
            (*verdict == Verdict::Ask).then(|| (*code, reason.clone())),
            hook_asks.map(|why| ("hook_asks", why)),
        ];
        plan.asks = reasons
            .into_iter()
            .flatten()
            .reduce(|(code, one), (_, more)| (code, format!("{one}; {more}")));
        Ok(())
    }

    pub(super) fn heed(&self, finding: Finding, plan: &Plan) -> Result<(), Denied> {
        let conflict = |code, message: String| {
            plan.deny(Veto::new(code, message).with_status(StatusCode::CONFLICT))
        };
        match finding {
            Finding::New | Finding::Repeat(_) => Ok(()),
            Finding::KeyReused(number) => Err(conflict(
                "idempotency_key_reused",
                format!("write {number} had this key, and other content"),
            )),
            Finding::Departs(number) => {
                let message = format!(
                    "an earlier attempt made write {number}, which cannot be undone, and this one does something else"
                );
                let guard = self.first.stop.set(Kind::Failed.refuse("ledger_departed", &message));
                Err(Denied { ends_task: Some(guard), ..conflict("ledger_departed", message) })
            }
            Finding::Full => {
                let message = format!("a task may make {MOST_WRITES} writes");
                Err(plan.deny(Veto::new("too_many_writes", message)))
            }
        }
    }

    /// Another agent's answer is not the reply to an action, and has hooks of its own.
    pub(super) fn inspects(&self, plan: &Plan) -> bool {
        self.sandbox.is_some()
            && !plan.is_call
            && self.first.occasion_of(Moment::AfterAction, plan).is_hooked(&plan.config)
    }

    /// Why the task is frozen, which these bytes may be the cause of.
    pub(super) fn foresee(&self, config: &Config, bytes: u64) -> Option<String> {
        let caps = self.first.task_budget(config).map_or(&[][..], |budget| &budget.spike.0);
        let mut breakers = self.first.breakers.locked();
        breakers.foresee(caps, bytes);
        breakers.frozen.clone()
    }
}

pub(crate) fn rule_withdrawn() -> Veto {
    let message =
        "the configuration has changed since this sandbox started, and no longer allows this";
    Veto::new("rule_withdrawn", message)
}

//! The one path that every action takes: classify, decide, log, perform, filter.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use chrono::Utc;
use futures_util::future::BoxFuture;
use http::Response;
use lazaret_broker::{Body, Failure, Meter, Veto};
use lazaret_policy::Effect;
use lazaret_provenance::{Entry, Hash};

use super::accounts::{Charge, Line, Spent};
use super::approvals::{ended, used_up};
use super::assess::labels_from;
use super::decision::{Decided, Plan};
use super::denials::{Denied, veto};
use super::gauge::Gauge;
use super::ledger::{Finding, Row};
use super::replies::{self, Pending};
use super::{Aim, Mandate, Occupants, Request, Tape};
use crate::config::Config;
use crate::locked::Locked;
use crate::log::{Attempt, Digest, Governed};
use crate::refusal::{Kind, Refusal, Result};
use crate::store::{Committed, Fate, Intent, Labels, StoredEffect, Write};

/// Sends an action, which this entry has allowed. Nothing has been contacted before it is called.
pub(crate) type Launch = Box<
    dyn FnOnce(Arc<dyn Meter>, Hash) -> BoxFuture<'static, Result<Response<Body>, Failure>> + Send,
>;

/// What carries out one kind of action.
pub(crate) trait Courier: Send {
    /// `plain` if the hub will read the reply, and `body` to send in place of the agent's.
    fn prepare(
        self,
        plain: bool,
        body: Option<Bytes>,
    ) -> impl Future<Output = Result<Launch, Veto>> + Send;
}

/// The sandbox that an action comes from, and the tasks that it is charged to.
#[derive(Debug)]
pub(crate) struct Scene {
    /// `None` where the hub itself hands a task to a remote agent.
    pub(crate) sandbox: Option<String>,
    /// The agent or MCP server whose rules apply.
    pub(crate) by: String,
    pub(crate) occupants: Occupants,
    /// The oldest task at work, whose ledger and approvals are used.
    pub(crate) first: Arc<Mandate>,
    pub(crate) working: Vec<Arc<Mandate>>,
}

impl Scene {
    /// That of an action which the hub itself performs for one task.
    pub(super) fn of_one(
        task: &Arc<Mandate>,
        sandbox: Option<&str>,
        occupants: &Occupants,
    ) -> Arc<Self> {
        Arc::new(Self {
            sandbox: sandbox.map(String::from),
            by: task.scope.agent.clone(),
            occupants: occupants.clone(),
            first: task.clone(),
            working: vec![task.clone()],
        })
    }

    /// Logs a denial, unless it is the hub's own fault, and returns it as its task is told of it.
    pub(super) async fn refuse(&self, mut denied: Denied, aim: &Aim) -> Refusal {
        if denied.veto.is_refusal()
            && let Err(unlogged) =
                denied.log(&self.occupants, self.sandbox.as_deref(), (aim, &[])).await
        {
            return unlogged;
        }
        Kind::Forbidden.refuse(denied.veto.code().to_owned(), denied.veto.message())
    }

    pub(crate) async fn act(
        self: Arc<Self>,
        request: Request,
        courier: impl Courier,
    ) -> Result<Response<Body>, Denied> {
        // What an MCP server or an interpreter does for it is behind the replies that it gets.
        let take = match self.first.tape.as_ref().filter(|_| self.by == self.first.scope.agent) {
            Some(Tape::Playing(player)) => {
                return Box::pin(player.answer(&self.first, &request)).await;
            }
            Some(Tape::Recording(recorder)) => Some(recorder.begin(&self.first, &request)),
            None => None,
        };
        let outcome = self.govern(request, courier).await;
        take.into_iter().fold(outcome, |outcome, take| take.record(outcome))
    }

    async fn govern(
        self: Arc<Self>,
        request: Request,
        courier: impl Courier,
    ) -> Result<Response<Body>, Denied> {
        self.working.iter().for_each(|task| task.has_acted.store(true, Ordering::Relaxed));
        let (plan, approval) = match self.occupants.unless_abandoned(self.decide(&request)).await? {
            Decided::Perform(plan, approval) => (*plan, approval),
            Decided::Repeat(row) => return Box::pin(self.repeat(&request, row)).await,
        };
        let reads_reply = plan.call.is_some() || plan.found.undo.is_some() || self.inspects(&plan);
        let amended = plan.call.as_ref().and_then(|call| call.amended.clone());
        let launch = courier.prepare(reads_reply, amended).await?;
        if !plan.is_write(&request) && plan.call.is_none() {
            return self.perform(request, plan, approval, None, launch).await;
        }
        // These go on if their agent hangs up, so that the ledger learns what came of a write, and the
        // budgets what a model has cost.
        let place =
            self.first.in_flight.clone().acquire_owned().await.map_err(Refusal::internal)?;
        let (mut row, mut write) = (None, None);
        if plan.is_write(&request) {
            let (reserved, effect) = self.reserve(&request, &plan)?;
            let Some(effect) = effect else {
                return Box::pin(self.repeat(&request, reserved)).await;
            };
            write = Some((Pending::new(self.first.clone(), reserved.clone()), effect));
            row = Some(reserved);
        }
        let performing = Box::pin(self.perform(request, plan, approval, write, launch));
        let performing = tokio::spawn(async move { (performing.await, place).0 });
        let performed = async { performing.await.map_err(Refusal::internal)? };
        match &row {
            Some(row) => replies::unless_unheard(row, performed).await,
            None => performed.await,
        }
    }

    /// Checks and counts in one step, since other actions are being decided meanwhile.
    pub(super) fn take(
        &self,
        config: &Config,
        lines: &[Line],
        charge: &Charge,
        approved: bool,
    ) -> Result<(), Spent> {
        if !lines.is_empty() {
            self.first.governor.enter_in_books(|books| {
                match books.accounts.spent(lines, charge) {
                    Some(spent) if !(spent.asks && approved) => Err(spent),
                    _ => {
                        books.accounts.add(lines, charge);
                        Ok(())
                    }
                }
            })?;
        }
        let caps = self.first.task_budget(config).map_or(&[][..], |budget| &budget.spike.0);
        self.first.breakers.locked().count(caps, charge.bytes_out);
        Ok(())
    }

    /// Gives a write its row and what is to be stored, or only the row of one that got there first.
    fn reserve(
        &self,
        request: &Request,
        plan: &Plan,
    ) -> Result<(Arc<Row>, Option<StoredEffect>), Denied> {
        let (key, digest) = (request.key(&self.first.trail.salt), self.digest(request, plan));
        let mut ledger = self.first.ledger.locked();
        match ledger.find(key, digest) {
            Finding::Repeat(row) => return Ok((row, None)),
            finding => self.heed(finding, plan)?,
        }
        let effect = StoredEffect {
            number: ledger.next_number(),
            state: Fate::Sending,
            made: Utc::now(),
            status: None,
            has_undo: false,
            write: Write {
                what: request.aim.to_string(),
                effect: plan.found.effect,
                by: self.by.clone(),
            },
            key,
            digest,
        };
        Ok((ledger.add(&effect), Some(effect)))
    }

    async fn repeat(&self, request: &Request, row: Arc<Row>) -> Result<Response<Body>, Denied> {
        let mut plan = self.classify(request)?;
        let reply = replies::unless_unheard(&row, async {
            plan.charge = Charge { actions: 1, ..Charge::default() };
            self.take(&plan.config, &plan.lines, &plan.charge, true)
                .map_err(|spent| spent.veto())?;
            let reply = replies::recorded(&self.first, &row).await?;
            let governed = Governed { write: Some(row.number), ..plan.governed() };
            let entry = self.allowance(request, &plan, "replayed", &governed).map_err(veto)?;
            self.first.governor.commit(Some(Intent::of(entry))).await.map_err(veto)?;
            Ok(reply)
        });
        reply.await.map_err(|veto| plan.deny(veto))
    }

    fn allowance(
        &self,
        request: &Request,
        plan: &Plan,
        code: &str,
        governed: &Governed,
    ) -> Result<Entry> {
        let attempt = Attempt {
            method: request.aim.method(),
            url: &request.aim.url(),
            verdict: lazaret_broker::Verdict::Allow,
            code,
            rule: plan.found.rule.as_deref(),
            secrets: &request.secrets,
            governed: Some(governed),
        };
        let tasks = self.occupants.all();
        attempt.entry(
            self.sandbox.as_deref(),
            &self.first.trail,
            tasks.iter().map(|task| &task.trail),
        )
    }

    pub(super) async fn taint(&self, labels: &Labels, source: &str) -> Result<()> {
        match &self.sandbox {
            Some(sandbox) => self.occupants.taint(sandbox, labels, source).await,
            None => Ok(()),
        }
    }

    async fn perform(
        self: Arc<Self>,
        request: Request,
        mut plan: Plan,
        approval: Option<String>,
        write: Option<(Pending, StoredEffect)>,
        launch: Launch,
    ) -> Result<Response<Body>, Denied> {
        let (mut pending, effect) = write.unzip();
        let logged = self.log(&request, &mut plan, approval, effect, pending.as_mut()).await;
        let gauge = Arc::new(logged.map_err(|veto| plan.deny(veto))?);
        if let Err(veto) = self.label(&request, &plan).await.map_err(veto) {
            gauge.failed(&veto, false);
            return Err(plan.deny(veto));
        }
        pending.iter_mut().for_each(Pending::leaves);
        match launch(gauge.clone(), gauge.entry).await {
            Ok(reply) => self.filter(request, plan, gauge, pending, reply).await,
            Err(Failure { veto, maybe_sent }) => {
                gauge.failed(&veto, maybe_sent);
                pending.iter_mut().filter(|_| !maybe_sent).for_each(Pending::did_not_happen);
                Err(veto.into())
            }
        }
    }

    /// The commit that comes before the action: its entry, its row, its budgets and its approval.
    async fn log(
        self: &Arc<Self>,
        request: &Request,
        plan: &mut Plan,
        approval: Option<String>,
        effect: Option<StoredEffect>,
        pending: Option<&mut Pending>,
    ) -> Result<Gauge, Veto> {
        let (Mandate { governor, .. }, trail) = (&*self.first, &self.first.trail);
        let governed = Governed {
            approval: approval.clone(),
            write: effect.as_ref().map(|effect| effect.number),
            content: request
                .body()
                .filter(|body| !body.is_empty())
                .map(|body| Digest::of(&trail.salt, body)),
            ..plan.governed()
        };
        let entry = self.allowance(request, plan, "allowed", &governed).map_err(veto)?;
        // Requests that were decided together may only together make a spike.
        if let Some(why) =
            self.foresee(&plan.config, plan.charge.bytes_out).filter(|_| !plan.frozen)
        {
            return Err(Veto::new("egress_frozen", why));
        }
        self.take(&plan.config, &plan.lines, &plan.charge, approval.is_some())
            .map_err(|spent| spent.veto())?;
        let taken = Utc::now().timestamp_micros();
        let (hash, effect) = (entry.hash(), effect.map(|effect| (trail.clone(), effect)));
        let caps = governor.books().accounts.caps(&plan.lines, &plan.charge, approval.is_some());
        let committed = governor.commit(Some(Intent { entry, approval, effect, caps })).await;
        if matches!(committed, Ok(Committed::OverCap)) {
            let spent = governor.enter_in_books(|books| {
                books.accounts.give_back(&plan.lines, &plan.charge);
                books.accounts.spent(&plan.lines, &plan.charge)
            });
            return Err(spent.unwrap_or_else(Spent::elsewhere).veto());
        }
        if !matches!(committed, Ok(Committed::Yes)) {
            governor.enter_in_books(|books| {
                books.accounts.refund(&plan.lines, plan.charge.cost, taken)
            });
            return Err(veto(committed.err().unwrap_or_else(used_up)));
        }
        pending.into_iter().for_each(Pending::is_stored);
        if plan.frozen {
            self.first.breakers.locked().thaw();
        }
        let from_here = labels_from(&plan.config, &request.aim);
        Ok(Gauge {
            scene: self.clone(),
            config: plan.config.clone(),
            entry: hash,
            form: request.aim.form(),
            store: request.aim.store(),
            labels: plan.labels.union(&from_here).cloned().collect(),
            lines: plan.lines.clone(),
            paid: (plan.charge, taken),
            price: plan.found.cost,
            call: plan.call.clone(),
            span: self.first.report_action(request, plan.found.effect.name()),
            tally: Default::default(),
        })
    }

    /// Lets labels flow both ways, before any byte does.
    async fn label(&self, request: &Request, plan: &Plan) -> Result<()> {
        let (governor, aim) = (&self.first.governor, &request.aim);
        if !plan.config.labels.is_empty() || governor.stores.anything_is_labelled() {
            let mut from_there = labels_from(&plan.config, aim);
            from_there.extend(governor.stores.labels_of(&aim.store()));
            self.taint(&from_there, &aim.url()).await?;
            if !plan.labels.is_empty()
                && matches!(plan.found.effect, Effect::Reversible | Effect::Irreversible)
            {
                governor.label_store(&self.first.trail, &aim.store(), &plan.labels).await?;
            }
        }
        let is_over = self.first.ended.is_cancelled() || self.first.stop.reason().is_some();
        if is_over { Err(ended()) } else { Ok(()) }
    }
}

//! One task as it is governed: whose it is, and what it has come to hold, owe and wait for.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use chrono::{DateTime, Utc};
use lazaret_policy::Caller;
use tokio::sync::{Semaphore, watch};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::accounts::{self, Charge, Line, Measure};
use super::breakers::Breakers;
use super::family::Family;
use super::ledger::Ledger;
use super::stop::Stop;
use super::{Governor, Parent, Rulebook, Tape};
use crate::admission::Pass;
use crate::config::{Budget, Config};
use crate::locked::Locked;
use crate::log::Trail;
use crate::refusal::{Kind, Refusal, Result};
use crate::store::{Allowance, Labels, Scope, Span, Totals};

/// How often processor time is read, where a budget limits it.
pub(crate) const CPU_READING: Duration = Duration::from_millis(100);
const MOST_IN_FLIGHT: usize = 32;

/// What a mandate is made from.
#[derive(Debug, Clone)]
pub(crate) struct Subject {
    pub(crate) rulebook: Rulebook,
    pub(crate) scope: Scope,
    pub(crate) context: String,
    pub(crate) pass: Pass,
    pub(crate) trail: Trail,
    pub(crate) parent: Option<Parent>,
    pub(crate) tape: Option<Tape>,
    pub(crate) span: Arc<crate::telemetry::trace::Span>,
}

#[derive(Debug)]
pub(crate) struct Mandate {
    pub(super) governor: Arc<Governor>,
    pub(super) of: Subject,
    pub(super) labels: Mutex<Labels>,
    /// Those of the labels that are on disk.
    pub(super) kept: tokio::sync::Mutex<Labels>,
    pub(super) ledger: Mutex<Ledger>,
    pub(super) breakers: Mutex<Breakers>,
    /// For the actions that go on if its agent hangs up, until their replies begin.
    pub(super) in_flight: Arc<Semaphore>,
    /// The approvals that it waits for.
    pub(super) held: watch::Sender<BTreeSet<String>>,
    pub(super) stop: Stop,
    pub(super) ended: CancellationToken,
    /// It has taken an action or asked to, and so has left something to tidy.
    pub(super) has_acted: AtomicBool,
    pub(super) family: Family,
    /// The last that the log says of what its caller hears.
    pub(super) told: Mutex<(Labels, bool)>,
    /// The microseconds of processor time that have been counted, and when they were.
    cpu: Mutex<(u64, Instant)>,
}

impl std::ops::Deref for Mandate {
    type Target = Subject;

    fn deref(&self) -> &Subject {
        &self.of
    }
}

impl Subject {
    pub(super) fn caller(&self) -> &Caller {
        self.pass.caller()
    }

    pub(crate) fn is_anonymous(&self) -> bool {
        self.caller().kind == "anonymous"
    }

    /// Whom its use is counted against.
    pub(crate) fn partner(&self) -> &str {
        let caller = self.caller();
        caller.partner.as_deref().unwrap_or(&caller.kind)
    }

    pub(super) fn task_budget<'a>(&self, config: &'a Config) -> Option<&'a Budget> {
        config.agents.get(&self.scope.agent).map(|agent| &agent.task_budget)
    }

    /// The partner's and the agent's, each with its name.
    fn shared_budgets<'a>(
        &'a self,
        config: &'a Config,
    ) -> [(&'static str, &'a str, Option<&'a Budget>); 2] {
        let agent = config.agents.get(&self.scope.agent).map(|agent| &agent.budget);
        [
            ("partner", self.partner(), config.budgets.of(self.caller())),
            ("agent", &self.scope.agent, agent),
        ]
    }

    /// The bounds on tasks at once, for a store that other replicas add tasks to.
    pub(crate) fn at_once(&self) -> Vec<Allowance> {
        let config = self.rulebook.now();
        let bound = |(whose, name, budget): (_, &str, Option<&Budget>)| {
            Some(Allowance {
                name: name.into(),
                most: budget?.tasks?.get(),
                span: Span::AtOnce(whose),
            })
        };
        self.shared_budgets(&config).into_iter().filter_map(bound).collect()
    }

    /// Those of the task, and of each task above it.
    pub(super) fn own_lines(&self, config: &Config, into: &mut Vec<Line>) {
        self.lines_that_end_with_it(config, into);
        self.parent.iter().for_each(|parent| parent.mandate.own_lines(config, into));
    }

    fn lines_that_end_with_it(&self, config: &Config, into: &mut Vec<Line>) {
        if let Some(budget) = self.task_budget(config) {
            accounts::lines("task", &self.trail.task, budget, into);
        }
        self.granted_lines(into);
    }

    /// What another hub has allowed is counted by the task that it asked for.
    pub(super) fn granted_lines(&self, into: &mut Vec<Line>) {
        if let Some(terms) = self.trail.terms.as_ref().filter(|_| self.parent.is_none()) {
            accounts::granted(&self.trail.task, &terms.budget, into);
        }
    }

    pub(super) fn lines(&self, config: &Config) -> Vec<Line> {
        let mut lines = Vec::new();
        self.own_lines(config, &mut lines);
        for (whose, name, budget) in self.shared_budgets(config) {
            budget.inspect(|budget| accounts::lines(whose, name, budget, &mut lines));
        }
        lines
    }

    /// With those of an interpreter that its agent uses.
    pub(super) fn lines_with(&self, config: &Config, lent: Option<&str>) -> Vec<Line> {
        let mut lines = self.lines(config);
        if let Some(interpreter) = lent.and_then(|name| config.interpreter(name)) {
            accounts::lines("agent", &interpreter.name, &interpreter.budget, &mut lines);
        }
        lines
    }

    /// Whether its sandbox's actions must all be its own: approvals, calls and recordings are each
    /// one task's.
    pub(crate) fn works_alone(&self) -> bool {
        let calls = self.trail.terms.as_ref().is_some_and(|terms| !terms.scope.is_empty());
        calls || self.tape.is_some() || self.may_ask()
    }

    fn may_ask(&self) -> bool {
        let config = self.rulebook.now();
        let Some(agent) = config.agents.get(&self.scope.agent) else { return false };
        let shared = self.shared_budgets(&config).into_iter().filter_map(|(.., budget)| budget);
        agent.egress.iter().any(|entry| entry.ask)
            || agent.tools.iter().any(|rule| rule.ask)
            || config.interpreters_of(agent).any(|interpreter| {
                interpreter.commands.ask
                    || interpreter.egress.iter().any(|entry| entry.ask)
                    || interpreter.tools.iter().any(|rule| rule.ask)
                    || interpreter.budget.may_ask()
                    || super::hooks::sees_actions(&config, &interpreter.name)
            })
            || shared.chain([&agent.task_budget]).any(Budget::may_ask)
            || self.parent.as_ref().is_some_and(|parent| parent.mandate.may_ask())
            || config.policies_may_ask()
            || super::hooks::sees_actions(&config, &agent.name)
    }
}

/// `free` of the hub's `most` places for tasks are left beside a new one. The last quarter are not for
/// a partner that has `held` more than that, or over three times what is left.
fn check_share(held: u32, (free, most): (usize, usize)) -> Result<()> {
    if free < most / 4 && held as usize > (most / 4).min(3 * free) {
        let message = "the hub is nearly full, and keeps the rest for partners with fewer tasks";
        return Err(Kind::Quota.refuse("too_many_tasks", message));
    }
    Ok(())
}

impl Governor {
    /// Refuses a flood before anything has been prepared for it. [`Self::mandate`] has the last word.
    pub(crate) fn foresee_room(&self, caller: &Caller, room: (usize, usize)) -> Result<()> {
        let partner = caller.partner.as_deref().unwrap_or(&caller.kind);
        let [of_partners, _] = &self.books().live;
        let held = of_partners.get(partner).copied().unwrap_or(0);
        check_share(held, room).inspect_err(|_| self.floods.note(partner))
    }

    /// A new task's mandate, unless it would pass a budget or its partner's share of the `room`.
    pub(crate) fn mandate(
        self: &Arc<Self>,
        of: Subject,
        labels: Labels,
        room: (usize, usize),
    ) -> Result<Arc<Mandate>> {
        let (config, mut books) = (of.rulebook.now(), self.books());
        for ((whose, name, budget), live) in of.shared_budgets(&config).into_iter().zip(&books.live)
        {
            let held = live.get(name).copied().unwrap_or(0);
            if let Some(most) = budget.and_then(|budget| budget.tasks).filter(|n| held >= n.get()) {
                let message =
                    format!("the {whose}'s budget allows {most} tasks at once; try again");
                return Err(Kind::Quota.refuse("too_many_tasks", message));
            }
            if whose == "partner" {
                check_share(held, room)?;
            }
        }
        let any_time = Charge { cpu: 1, ..Charge::default() };
        if let Some(spent) = books.accounts.spent(&of.lines(&config), &any_time) {
            return Err(Kind::Quota.refuse("budget_spent", spent.reason));
        }
        Ok(self.enlist(&mut books, of, labels, Ledger::default()))
    }

    /// That of a task which an earlier hub left. Its agent may not know what it has done, and `cpu`
    /// has been counted.
    pub(crate) async fn mandate_again(
        self: &Arc<Self>,
        of: Subject,
        cpu: u64,
    ) -> Result<Arc<Mandate>> {
        let labels = self.store.labels_of_task(&of.scope.owner, &of.trail.task).await?;
        let mut ledger = Ledger::of(&self.store.effects(&of.trail.task).await?);
        ledger.forget_since(DateTime::UNIX_EPOCH);
        let children = self.store.calls(&of.trail.task).await?;
        if self.store.is_shared() {
            let mut lines = Vec::new();
            of.own_lines(&of.rulebook.now(), &mut lines);
            let names: Vec<_> = lines.iter().map(Line::counter).collect();
            let counts = self.store.counters_named(&names).await?;
            self.books().accounts.learn(counts);
        }
        let mandate = self.enlist(&mut self.books(), of, labels, ledger);
        mandate.has_acted.store(true, Ordering::Relaxed);
        mandate.cpu.locked().0 = cpu;
        mandate.family.children.store(children.len() as u32, Ordering::Relaxed);
        Ok(mandate)
    }

    fn enlist(
        self: &Arc<Self>,
        books: &mut super::Books,
        of: Subject,
        labels: Labels,
        ledger: Ledger,
    ) -> Arc<Mandate> {
        for (live, name) in books.live.iter_mut().zip([of.partner(), &of.scope.agent]) {
            *live.entry(name.into()).or_default() += 1;
        }
        let (kept, breakers, held, stop, ended, has_acted) = Default::default();
        let (governor, labels, ledger) = (self.clone(), labels.into(), ledger.into());
        Arc::new(Mandate {
            governor,
            of,
            labels,
            kept,
            ledger,
            breakers,
            in_flight: Semaphore::new(MOST_IN_FLIGHT).into(),
            held,
            stop,
            ended,
            has_acted,
            family: Family::default(),
            told: Mutex::default(),
            cpu: (0, Instant::now()).into(),
        })
    }
}

impl Mandate {
    /// The approvals that it waits for, during which its clock stands still.
    pub(crate) fn held(&self) -> watch::Receiver<BTreeSet<String>> {
        self.held.subscribe()
    }

    /// Returns when something that it did has ended it.
    pub(crate) async fn stopped(&self) -> Refusal {
        self.stop.due().await
    }

    /// The same refusal, as soon as it is known.
    pub(crate) fn why_stopped(&self) -> Option<Refusal> {
        self.stop.reason().cloned()
    }

    /// Its agent starts again from the task's message.
    pub(crate) fn retry(&self) {
        self.ledger.locked().retry();
        if let Some(Tape::Recording(recorder)) = &self.tape {
            recorder.start_again();
        }
    }

    /// Its agent may no longer know what it did after this time.
    pub(crate) fn forget_since(&self, time: DateTime<Utc>) {
        self.ledger.locked().forget_since(time);
    }

    /// Counts the processor time that it has used in all, in microseconds.
    pub(crate) fn charge_cpu(&self, used: u64) -> Result<()> {
        let cpu = {
            let mut counted = self.cpu.locked();
            let before = counted.0;
            *counted = (used.max(before), Instant::now());
            used.saturating_sub(before)
        };
        self.charge_more_cpu(cpu, None)
    }

    /// Counts some more, which a `lent` interpreter may have used for it.
    pub(crate) fn charge_more_cpu(&self, cpu: u64, lent: Option<&str>) -> Result<()> {
        if cpu == 0 {
            return Ok(());
        }
        let (lines, charge) =
            (self.lines_with(&self.rulebook.now(), lent), Charge { cpu, ..Charge::default() });
        let spent = self.governor.enter_in_books(|books| {
            let spent = books.accounts.spent(&lines, &charge);
            books.accounts.add(&lines, &charge);
            self.tally(books, Totals { cpu_us: cpu, ..Totals::default() });
            spent
        });
        spent.map_or(Ok(()), |spent| Err(Kind::Quota.refuse("budget_spent", spent.reason)))
    }

    pub(crate) fn limits_cpu(&self, lent: Option<&str>) -> bool {
        self.lines_with(&self.rulebook.now(), lent).iter().any(|line| line.measures(Measure::Cpu))
    }

    /// Returns when processor time should be read again, which is never if no budget limits it.
    pub(crate) fn cpu_is_due(&self) -> impl Future<Output = ()> + use<> {
        let is_limited = self.limits_cpu(None);
        let due = self.cpu.locked().1 + CPU_READING;
        async move {
            match is_limited {
                true => tokio::time::sleep_until(due).await,
                false => std::future::pending().await,
            }
        }
    }

    pub(super) fn tally(&self, books: &mut super::Books, more: Totals) {
        let whose = (self.partner().into(), self.scope.agent.clone());
        books.backlog.totals.entry(whose).or_default().add(more);
    }

    /// Lets nothing more be done for it. `ran` if it has come to an end, and is not left for a later
    /// hub.
    pub(crate) fn close(&self, ran: bool) {
        self.ended.cancel();
        let mut own = Vec::new();
        self.lines_that_end_with_it(&self.rulebook.now(), &mut own);
        self.governor.enter_in_books(|books| {
            for (live, name) in books.live.iter_mut().zip([self.partner(), &self.scope.agent]) {
                live.entry(name.into()).and_modify(|count| *count -= 1);
                if live.get(name) == Some(&0) {
                    live.remove(name);
                }
            }
            if ran {
                books.accounts.close(&own);
                self.tally(books, Totals { tasks: 1, ..Totals::default() });
            }
        });
    }

    /// Stores the usage of its actions, which can share the commit of its end.
    pub(crate) async fn flush(&self) {
        if self.has_acted.load(Ordering::Relaxed) {
            let _ = self.governor.flush().await;
        }
    }

    /// Once its end is stored. The hub's housekeeping makes up for a failure.
    pub(crate) async fn tidy(&self) {
        if self.has_acted.load(Ordering::Relaxed) {
            let _ = self.governor.tidy().await;
        }
    }

    /// The key of its caller. Anonymous callers cannot be told apart, so each task is one.
    pub(crate) fn owner(&self) -> String {
        match self.is_anonymous() {
            true => format!("task {}", self.trail.task),
            false => self.scope.owner.clone(),
        }
    }
}

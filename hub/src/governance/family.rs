//! What a task shares with those that it starts: labels, budgets, its clock and its end.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use serde_json::Value;
use tokio::time::Instant;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::accounts::{Charge, Line};
use super::approvals::ended;
use super::permit::Permitted;
use super::{Aim, Denied, Mandate, Occupants, Tape};
use crate::locked::Locked;
use crate::refusal::{Kind, Refusal, Result};

/// The most tasks that one task may lead to on one hub.
const LARGEST_TREE: u32 = 256;

/// A task that calls another agent, and the sandbox that it calls from.
#[derive(Debug, Clone)]
pub(crate) struct Parent {
    pub(crate) mandate: Arc<Mandate>,
    pub(crate) sandbox: String,
    pub(crate) occupants: Occupants,
}

#[derive(Debug, Default)]
pub(super) struct Family {
    /// Its children that have not ended.
    living: TaskTracker,
    pub(super) children: AtomicU32,
    /// Counted by the first task alone.
    descendants: AtomicU32,
    /// When its time is up, while it works.
    deadline: Mutex<Option<Instant>>,
    /// When the hub that asked for it stops waiting.
    awaited_until: Mutex<Option<Instant>>,
}

/// A place among a task's children. It is given back unless it is [used](Self::use_up).
#[derive(Debug)]
pub(crate) struct Berth(Option<Arc<Mandate>>);

/// The part of its budgets that a task has set aside for another hub.
#[derive(Debug, Default)]
pub(crate) struct Loan {
    pub(crate) amounts: BTreeMap<String, u64>,
    lines: Vec<Line>,
}

impl Berth {
    pub(crate) fn use_up(mut self) {
        self.0 = None;
    }
}

impl Drop for Berth {
    fn drop(&mut self) {
        if let Some(task) = &self.0 {
            for count in task.counts() {
                count.fetch_sub(1, Ordering::Relaxed);
            }
        }
    }
}

impl Parent {
    /// Takes a message for another agent down the path of every action.
    pub(crate) async fn call(&self, agent: &str, content: Value) -> Result<Permitted> {
        self.mandate
            .permit_or_repeat(&self.sandbox, &self.occupants, Aim::Agent(agent.into()), content)
            .await
    }

    /// Refuses one more child than its limits allow, and logs that.
    pub(crate) async fn berth(&self, agent: &str) -> Result<Berth> {
        let (task, config) = (&self.mandate, self.mandate.rulebook.now());
        let most = config.agents.get(&task.scope.agent).map_or(0, |agent| agent.limits.calls());
        let [own, all] = task.counts().map(|count| count.fetch_add(1, Ordering::Relaxed));
        let berth = Berth(Some(task.clone()));
        let message = match () {
            () if own >= most => {
                format!("a task of this agent may start {most} others (limits.calls)")
            }
            () if all >= LARGEST_TREE => format!("one task may lead to {LARGEST_TREE} others"),
            () => return Ok(berth),
        };
        let refusal = Kind::Quota.refuse("too_many_calls", message);
        Err(self.refuse(agent, refusal).await)
    }

    /// Logs a refused call as one of its denials.
    pub(crate) async fn refuse(&self, agent: &str, refusal: Refusal) -> Refusal {
        let (mut denied, aim) = (Denied::from(refusal.clone()), Aim::Agent(agent.into()));
        if !denied.veto.is_refusal() {
            return refusal;
        }
        denied.log(&self.occupants, Some(&self.sandbox), (&aim, &[])).await.err().unwrap_or(refusal)
    }

    /// Keeps its outcome back until this is dropped, so that the outcome lists the child.
    pub(crate) fn await_child(&self) -> Result<TaskTrackerToken> {
        let token = self.mandate.family.living.token();
        if self.mandate.ended.is_cancelled() { Err(ended()) } else { Ok(token) }
    }
}

/// The task that a call has led to before, from the ledger or a recording.
pub(crate) fn task_in(reply: &Bytes) -> String {
    String::from_utf8_lossy(reply).into_owned()
}

impl Mandate {
    /// It, its parent, and so on up.
    pub(super) fn lineage(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |task| Some(&*task.parent.as_ref()?.mandate))
    }

    fn counts(&self) -> [&AtomicU32; 2] {
        [&self.family.children, &self.lineage().last().unwrap_or(self).family.descendants]
    }

    /// As the store compares callers. A replay reads the tasks that its original started.
    pub(crate) fn as_owner(&self) -> String {
        let task = match &self.tape {
            Some(Tape::Playing(player)) => &player.task,
            _ => &self.trail.task,
        };
        serde_json::json!(["agent", "hub", self.scope.agent, "task", task]).to_string()
    }

    pub(crate) async fn has_ended(&self) {
        self.ended.cancelled().await;
    }

    /// Lets nothing more be done for it, and waits until its children have ended. True if it had any.
    pub(crate) async fn end_children(&self) -> bool {
        self.ended.cancel();
        self.family.living.close();
        self.family.living.wait().await;
        self.family.children.load(Ordering::Relaxed) > 0
    }

    /// Its agent starts work, and has this long.
    pub(crate) fn start_clock(&self, limit: Duration) {
        *self.family.deadline.locked() = Instant::now().checked_add(limit);
    }

    pub(crate) fn expect_end_within(&self, limit: Option<Duration>) {
        *self.family.awaited_until.locked() = limit.and_then(|it| Instant::now().checked_add(it));
    }

    /// Its clock has stood still for this long.
    pub(super) fn extend_clock(&self, pause: Duration) {
        self.family.deadline.locked().iter_mut().for_each(|deadline| *deadline += pause);
    }

    /// How long until its time is up, or that of a task above it.
    pub(crate) fn time_left(&self) -> Option<Duration> {
        let clocks = self.lineage().flat_map(|it| [&it.family.deadline, &it.family.awaited_until]);
        let deadlines = clocks.filter_map(|clock| *clock.locked());
        deadlines.min().map(|deadline| deadline.saturating_duration_since(Instant::now()))
    }

    /// Sets aside what is left of its budgets. Half is kept, for its later messages and the tasks above.
    pub(crate) fn lend(&self) -> Loan {
        let mut lines = Vec::new();
        self.own_lines(&self.rulebook.now(), &mut lines);
        lines.retain(Line::is_for_a_whole_task);
        let amounts = self.governor.enter_in_books(|books| {
            let mut amounts = books.accounts.left(&lines);
            amounts.values_mut().for_each(|left| *left = left.div_ceil(2));
            books.accounts.add(&lines, &Charge::named(&amounts));
            amounts
        });
        Loan { amounts, lines }
    }

    /// Takes back what the other hub says that it did not spend.
    pub(crate) fn recall(
        &self,
        Loan { mut amounts, lines }: Loan,
        spent: impl Fn(&str) -> Option<u64>,
    ) {
        for (name, lent) in &mut amounts {
            *lent = lent.saturating_sub(spent(name).unwrap_or(u64::MAX));
        }
        self.governor
            .enter_in_books(|books| books.accounts.give_back(&lines, &Charge::named(&amounts)));
    }

    /// What it and its children have spent of the budget that another hub gave it.
    pub(crate) fn spent_of_grant(&self) -> BTreeMap<String, u64> {
        let mut lines = Vec::new();
        self.granted_lines(&mut lines);
        self.governor.books().accounts.used(&lines)
    }
}

//! What each partner, agent and task has spent of its budgets.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use chrono::{TimeDelta, Utc};
use http::StatusCode;
use lazaret_broker::Veto;

use crate::config::{Budget, Cap, WhenSpent};
use crate::store::{COUNTER, Counts};

/// How long a count with no period is kept unused, which is longer than any task waits.
const WHOLE_TASK: TimeDelta = TimeDelta::days(31);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Measure {
    Actions,
    BytesOut,
    Cpu,
    Cost,
}

/// One cap, and the count that is held to it.
#[derive(Debug, Clone)]
pub(super) struct Line {
    counter: String,
    whose: &'static str,
    measure: Measure,
    cap: Cap,
    asks: bool,
}

/// What an action needs.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Charge {
    pub(super) actions: u64,
    pub(super) bytes_out: u64,
    pub(super) cpu: u64,
    pub(super) cost: u64,
    /// The cost is an upper estimate, which is taken so long as anything is left.
    pub(super) estimated: bool,
}

#[derive(Debug, Clone)]
pub(super) struct Spent {
    pub(super) asks: bool,
    pub(super) reason: String,
    again: Option<Duration>,
}

#[derive(Debug, Default)]
pub(super) struct Accounts {
    /// What is used, and the microsecond at which that starts again.
    counters: Counts,
    unsaved: HashSet<String>,
    /// In a cluster, what this replica has yet to add to partners' and agents' counters.
    shares: Option<HashMap<String, i64>>,
}

/// Whether a counter is a partner's or an agent's.
pub(super) fn is_shared(counter: &str) -> bool {
    counter.split(' ').nth(3) != Some("task")
}

impl Measure {
    const ALL: [Self; 4] = [Self::Actions, Self::BytesOut, Self::Cpu, Self::Cost];

    fn key(self) -> &'static str {
        match self {
            Self::Actions => "actions",
            Self::BytesOut => "bytes_out",
            Self::Cpu => "cpu",
            Self::Cost => "cost",
        }
    }
}

/// `whose` is `partner`, `agent` or `task`.
pub(super) fn lines(whose: &'static str, name: &str, budget: &Budget, into: &mut Vec<Line>) {
    let measures = [
        (Measure::Actions, &budget.actions.0),
        (Measure::BytesOut, &budget.bytes_out.0),
        (Measure::Cpu, &budget.cpu.0),
        (Measure::Cost, &budget.cost.0),
    ];
    for (measure, caps) in measures {
        into.extend(caps.iter().map(|cap| {
            let period = cap.per.unwrap_or_default().as_millis();
            let counter = format!("{COUNTER}{} {period} {whose} {name}", measure.key());
            let asks = budget.when_spent == WhenSpent::Ask;
            Line { counter, whose, measure, cap: cap.clone(), asks }
        }));
    }
}

/// The caps that another hub has put on a task.
pub(super) fn granted(task: &str, budget: &BTreeMap<String, u64>, into: &mut Vec<Line>) {
    into.extend(Measure::ALL.into_iter().filter_map(|measure| {
        let most = *budget.get(measure.key())?;
        let cap = Cap { most, per: None, written: format!("{most}, from the hub that asked") };
        let counter = format!("{COUNTER}{} granted task {task}", measure.key());
        Some(Line { counter, whose: "task", measure, cap, asks: false })
    }));
}

/// Leaves out each line that an earlier one repeats, as those of two tasks with one parent do.
pub(super) fn once_each(lines: &mut Vec<Line>) {
    let mut seen = HashSet::new();
    lines.retain(|line| seen.insert(line.counter.clone()));
}

impl Line {
    pub(super) fn counter(&self) -> String {
        self.counter.clone()
    }

    pub(super) fn is_for_a_whole_task(&self) -> bool {
        self.cap.per.is_none()
    }

    pub(super) fn measures(&self, measure: Measure) -> bool {
        self.measure == measure
    }
}

impl Charge {
    pub(super) fn named(amounts: &BTreeMap<String, u64>) -> Self {
        let [actions, bytes_out, cpu, cost] =
            Measure::ALL.map(|measure| amounts.get(measure.key()).copied().unwrap_or(0));
        Self { actions, bytes_out, cpu, cost, estimated: false }
    }

    fn of(&self, measure: Measure) -> u64 {
        match measure {
            Measure::Actions => self.actions,
            Measure::BytesOut => self.bytes_out,
            Measure::Cpu => self.cpu,
            Measure::Cost => self.cost,
        }
    }
}

impl Spent {
    pub(super) fn elsewhere() -> Self {
        Self {
            asks: false,
            reason: "other work has just spent the rest of the budget".into(),
            again: None,
        }
    }

    pub(super) fn veto(&self) -> Veto {
        let veto =
            Veto::new("budget_spent", &self.reason).with_status(StatusCode::TOO_MANY_REQUESTS);
        self.again.into_iter().fold(veto, Veto::retry_after)
    }
}

impl Accounts {
    pub(super) fn new(counters: Counts, is_shared: bool) -> Self {
        Self { counters, unsaved: HashSet::new(), shares: is_shared.then(HashMap::new) }
    }

    /// Notes that a line's count has changed by this much.
    fn changed(&mut self, line: &Line, more: u64, less: u64) {
        let bounded = |amount: u64| amount.min(1 << 61).cast_signed();
        match self.shares.as_mut().filter(|_| line.whose != "task") {
            Some(shares) => {
                let share = shares.entry(line.counter.clone()).or_default();
                *share = share.saturating_add(bounded(more) - bounded(less));
            }
            None => drop(self.unsaved.insert(line.counter.clone())),
        }
    }

    /// Takes counts from the store, which lack what this replica has yet to add.
    pub(super) fn learn(&mut self, counts: Counts) {
        for (name, (used, ends)) in counts {
            let share = self.shares.as_ref().and_then(|shares| shares.get(&name)).copied();
            self.counters.insert(name, (used.saturating_add_signed(share.unwrap_or(0)), ends));
        }
    }

    /// What the store must hold a charge to, since other replicas spend of these too.
    pub(super) fn caps(
        &self,
        lines: &[Line],
        charge: &Charge,
        approved: bool,
    ) -> Vec<(String, u64)> {
        let is_held = |line: &&Line| {
            self.shares.is_some()
                && line.whose != "task"
                && !(line.asks && approved)
                && charge.of(line.measure) > 0
        };
        let cap = |line: &Line| {
            let is_estimated = charge.estimated && line.measures(Measure::Cost);
            (
                line.counter.clone(),
                line.cap.most.saturating_add(if is_estimated { charge.cost - 1 } else { 0 }),
            )
        };
        lines.iter().filter(is_held).map(cap).collect()
    }

    /// The cap that a charge would pass. One that denies comes before one that asks.
    pub(super) fn spent(&self, lines: &[Line], charge: &Charge) -> Option<Spent> {
        let now = Utc::now().timestamp_micros();
        let passed = lines.iter().filter_map(|line| {
            let live = self.counters.get(&line.counter).filter(|(_, ends)| *ends > now);
            let (used, ends) = live.copied().unwrap_or((0, now));
            let amount = match charge.of(line.measure) {
                0 => return None,
                _ if charge.estimated && line.measures(Measure::Cost) => 1,
                amount => amount,
            };
            (used.saturating_add(amount) > line.cap.most).then_some((line, ends - now))
        });
        let (line, left) = passed.min_by_key(|(line, _)| line.asks)?;
        let Line { whose, measure, cap, asks, .. } = line;
        let reason = format!("the {whose}'s budget is spent ({} = {})", measure.key(), cap.written);
        let again =
            cap.per.filter(|_| left > 0).map(|_| Duration::from_micros(left.unsigned_abs()));
        Some(Spent { asks: *asks, reason, again })
    }

    pub(super) fn add(&mut self, lines: &[Line], charge: &Charge) {
        let now = Utc::now();
        for line in lines.iter().filter(|line| charge.of(line.measure) > 0) {
            let (used, ends) = self.counters.entry(line.counter.clone()).or_default();
            match line.cap.per {
                Some(period) if *ends <= now.timestamp_micros() => {
                    (*used, *ends) = (0, (now + period).timestamp_micros());
                }
                Some(_) => {}
                None => *ends = (now + WHOLE_TASK).timestamp_micros(),
            }
            *used = used.saturating_add(charge.of(line.measure));
            self.changed(line, charge.of(line.measure), 0);
        }
    }

    /// Gives back a cost that was taken at this microsecond, unless its period has ended since.
    pub(super) fn refund(&mut self, lines: &[Line], cost: u64, taken: i64) {
        for line in lines.iter().filter(|line| line.measures(Measure::Cost)) {
            if let Some((used, ends)) = self.counters.get_mut(&line.counter)
                && line.cap.per.is_none_or(|period| *ends - period.as_micros() as i64 <= taken)
            {
                *used = used.saturating_sub(cost);
                self.changed(line, 0, cost);
            }
        }
    }

    pub(super) fn share(&self, line: &Line) -> crate::store::Share {
        let counted = self.counters.get(&line.counter).copied();
        crate::store::Share::of(line.measure.key(), &line.cap.written, line.cap.most, counted)
    }

    fn count(&self, line: &Line) -> u64 {
        self.counters.get(&line.counter).map_or(0, |(used, _)| *used)
    }

    /// By measure, of lines that have no period.
    pub(super) fn used(&self, lines: &[Line]) -> BTreeMap<String, u64> {
        lines.iter().map(|line| (line.measure.key().into(), self.count(line))).collect()
    }

    /// The least that any of them has left of each measure.
    pub(super) fn left(&self, lines: &[Line]) -> BTreeMap<String, u64> {
        let mut least = BTreeMap::new();
        for line in lines {
            let left = least.entry(line.measure.key().into()).or_insert(u64::MAX);
            *left = line.cap.most.saturating_sub(self.count(line)).min(*left);
        }
        least
    }

    pub(super) fn give_back(&mut self, lines: &[Line], charge: &Charge) {
        for line in lines {
            if let Some((used, _)) = self.counters.get_mut(&line.counter) {
                *used = used.saturating_sub(charge.of(line.measure));
                self.changed(line, 0, charge.of(line.measure));
            }
        }
    }

    /// Ends the counts of a task that has ended.
    pub(super) fn close(&mut self, lines: &[Line]) {
        for line in lines.iter().filter(|line| line.whose == "task") {
            if self.counters.remove(&line.counter).is_some() {
                self.unsaved.insert(line.counter.clone());
            }
        }
    }

    pub(super) fn has_unsaved(&self) -> bool {
        !self.unsaved.is_empty() || self.has_shares()
    }

    pub(super) fn has_shares(&self) -> bool {
        self.shares.as_ref().is_some_and(|shares| !shares.is_empty())
    }

    pub(super) fn take_shares(&mut self) -> HashMap<String, (i64, i64)> {
        let shares = self.shares.as_mut().map(std::mem::take).unwrap_or_default();
        let ends = |name: &String| self.counters.get(name).map_or(0, |(_, ends)| *ends);
        shares.into_iter().map(|(name, share)| (name.clone(), (share, ends(&name)))).collect()
    }

    pub(super) fn take_unsaved(&mut self) -> Counts {
        let count = |name: String| {
            let count = self.counters.get(&name).copied().unwrap_or_default();
            (name, count)
        };
        std::mem::take(&mut self.unsaved).into_iter().map(count).collect()
    }

    pub(super) fn forget_ended(&mut self) {
        let now = Utc::now().timestamp_micros();
        self.counters.retain(|_, (_, ends)| *ends > now);
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn what_is_allowed_never_adds_up_to_more_than_a_cap() {
        let budget = toml::from_str("actions = 40\nbytes_out = ['9kB', '5kB/h']").unwrap();
        for seed in 0..50 {
            let (mut random, mut caps) = (SmallRng::seed_from_u64(seed), Vec::new());
            lines("task", "t", &budget, &mut caps);
            let (mut accounts, mut sums) = (Accounts::default(), (0, 0));
            for _ in 0..100 {
                let bytes_out = random.random_range(0..=10 * (seed + 1));
                let charge = Charge { actions: 1, bytes_out, ..Charge::default() };
                let fits = sums.0 < 40 && sums.1 + bytes_out <= 5000;
                assert_eq!(accounts.spent(&caps, &charge).is_none(), fits);
                if fits {
                    accounts.add(&caps, &charge);
                    sums = (sums.0 + 1, sums.1 + bytes_out);
                }
            }
        }
    }
}

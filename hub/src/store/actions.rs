//! The commit that comes before every action, and the usage that rides along with it.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use chrono::Utc;
use lazaret_provenance::Entry;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::effects::{self, StoredEffect};
use super::sql::{self, Value, query};
use super::writer::{Reach, Writing};
use super::{Store, approvals, usage};
use crate::config::Money;
use crate::log::Trail;
use crate::refusal::Result;

/// An action that follows another's end this closely is part of a burst.
const BURST: Duration = Duration::from_millis(1);
/// With the next action's entry, these fill one statement.
const MOST_ENDS: usize = 63;

/// Budgets' counters share a table with quotas', under names that start so.
pub(crate) const COUNTER: &str = "budget ";

/// By counter: what is used, and until when.
pub(crate) type Counts = HashMap<String, (u64, i64)>;

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Totals {
    pub(crate) tasks: u64,
    pub(crate) cpu_us: u64,
    pub(crate) actions: u64,
    pub(crate) bytes_out: u64,
    pub(crate) bytes_in: u64,
    pub(crate) tokens_in: u64,
    pub(crate) tokens_out: u64,
    pub(crate) cost: Money,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Usage {
    pub(crate) partner: String,
    pub(crate) agent: String,
    pub(crate) used: Totals,
}

/// What has happened since the last commit, and needs none of its own.
#[derive(Debug, Clone, Default)]
pub(crate) struct Backlog {
    pub(crate) entries: Vec<Entry>,
    pub(crate) counters: Counts,
    /// For counters that other replicas add to too: what to add, and when a new count would end.
    pub(crate) shares: HashMap<String, (i64, i64)>,
    /// By partner and agent.
    pub(crate) totals: HashMap<(String, String), Totals>,
    /// How many of the entries say that an action has ended, and when the last came.
    pub(crate) ends: Option<(usize, Instant)>,
}

/// An action that is about to be performed.
#[derive(Debug)]
pub(crate) struct Intent {
    pub(crate) entry: Entry,
    pub(crate) approval: Option<String>,
    pub(crate) effect: Option<(Trail, StoredEffect)>,
    /// Counters that other replicas add to too, and the most that each may stand at.
    pub(crate) caps: Vec<(String, u64)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Committed {
    Yes,
    ApprovalGone,
    OverCap,
}

impl Intent {
    pub(crate) fn of(entry: Entry) -> Self {
        Self { entry, approval: None, effect: None, caps: Vec::new() }
    }
}

impl Totals {
    fn columns(&mut self) -> [&mut u64; 8] {
        let Self { tasks, cpu_us, actions, bytes_out, bytes_in, tokens_in, tokens_out, cost } =
            self;
        [tasks, cpu_us, actions, bytes_out, bytes_in, tokens_in, tokens_out, &mut cost.0]
    }

    pub(crate) fn add(&mut self, mut more: Self) {
        for (sum, more) in self.columns().into_iter().zip(more.columns()) {
            *sum = sum.saturating_add(*more);
        }
    }
}

/// Small enough that a database's sums of them stay whole numbers.
fn bounded(amount: u64) -> i64 {
    amount.min(1 << 61) as i64
}

impl Backlog {
    pub(crate) fn add_end(&mut self, entry: Entry) {
        self.entries.push(entry);
        self.ends = Some((self.ends.map_or(1, |(count, _)| count + 1), Instant::now()));
    }

    /// The entries that must be stored before the next action. In a burst, those of actions' ends wait
    /// and share one statement, so that most commits write a single page.
    pub(crate) fn take_due(&mut self) -> Vec<Entry> {
        let may_wait = |(count, last): (usize, Instant)| {
            count == self.entries.len() && count < MOST_ENDS && last.elapsed() < BURST
        };
        if self.ends.is_some_and(may_wait) {
            return Vec::new();
        }
        self.ends = None;
        std::mem::take(&mut self.entries)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.entries.is_empty() && self.counters.is_empty() && self.totals.is_empty()
    }

    /// Returns how the shared counters then stand.
    async fn write(self, writing: &mut Writing<'_>, replica: &str) -> sql::Result<Counts> {
        let (db, now, mut counts) = (&mut *writing.db, Utc::now(), Counts::new());
        for (name, (used, ends)) in self.counters {
            db.run(usage::set(&name, bounded(used), ends)).await?;
        }
        for (name, (more, ends)) in self.shares {
            let (used, ends) = usage::standing(db, &name).await?.unwrap_or((0, ends));
            let used = used.saturating_add_signed(more);
            db.run(usage::set(&name, bounded(used), ends)).await?;
            counts.insert(name, (used, ends));
        }
        for ((partner, agent), mut totals) in self.totals {
            let mut add = query(
                "INSERT INTO daily_usage AS old VALUES (?, ?, ?, ?, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12)
                 ON CONFLICT (day, partner, agent, share) DO UPDATE SET tasks = old.tasks + ?5,
                     cpu_us = old.cpu_us + ?6, actions = old.actions + ?7,
                     bytes_out = old.bytes_out + ?8, bytes_in = old.bytes_in + ?9,
                     tokens_in = old.tokens_in + ?10, tokens_out = old.tokens_out + ?11,
                     cost = CASE WHEN old.cost < ?13 THEN old.cost + ?12 ELSE old.cost END",
                (now.date_naive().to_string(), partner, agent, replica),
            );
            let amounts = totals.columns().map(|amount| *amount).into_iter().chain([u64::MAX]);
            add.push("", amounts.map(|amount| bounded(amount).into()).collect::<Vec<Value>>());
            db.run(add).await?;
        }
        writing.entries.extend(self.entries);
        Ok(counts)
    }
}

impl Store {
    /// Stores a backlog and, unless something stands in its way, an intent. `has_shares` says
    /// whether the backlog may have any.
    pub(crate) async fn commit_action(
        &self,
        backlog: impl FnOnce() -> Backlog + Send + 'static,
        has_shares: bool,
        intent: Option<Intent>,
    ) -> Result<(Committed, Counts)> {
        let is_contended =
            intent.as_ref().is_some_and(|it| it.approval.is_some() || !it.caps.is_empty());
        let (reach, me) =
            (Reach::cluster_if(has_shares || is_contended), self.replica().to_owned());
        let commit = self.writer.write(reach, move |mut writing| {
            Box::pin(async move {
                // Taken only now, so that an older count never overwrites a newer.
                let mut counts = backlog().write(&mut writing, &me).await?;
                let Some(Intent { entry, approval, effect, caps }) = intent else {
                    return Ok((Committed::Yes, counts));
                };
                for (name, most) in caps {
                    let count = usage::standing(writing.db, &name).await?.unwrap_or_default();
                    counts.insert(name, count);
                    if count.0 > most {
                        return Ok((Committed::OverCap, counts));
                    }
                }
                if let Some(id) = approval
                    && !approvals::spend(&mut writing, &id).await?
                {
                    return Ok((Committed::ApprovalGone, counts));
                }
                if let Some((trail, effect)) = effect {
                    writing.db.run(effects::insert(&trail, &effect, &me)?).await?;
                }
                writing.entries.push(entry);
                Ok((Committed::Yes, counts))
            })
        });
        commit.await
    }

    /// Stores the entries of a backlog, and then that of an action which changes nothing else.
    pub(crate) async fn log_action(
        &self,
        backlog: impl FnOnce() -> Vec<Entry> + Send + 'static,
        entry: Entry,
    ) -> Result<()> {
        self.writer.append_at_once(|| backlog().into_iter().chain([entry]).collect()).await
    }

    /// Those of all budgets' counters that have not ended.
    pub(crate) async fn counters(&self) -> Result<Counts> {
        let all = "SELECT name, used, ends_at FROM usage WHERE name LIKE ? || '%' AND ends_at > ?";
        self.counts(query(all, (COUNTER, Utc::now()))).await
    }

    pub(crate) async fn counters_named(&self, names: &[String]) -> Result<Counts> {
        self.counts(query("SELECT name, used, ends_at FROM usage WHERE name IN ?", (names,))).await
    }

    async fn counts(&self, query: sql::Query) -> Result<Counts> {
        let rows: Vec<(String, u64, i64)> = self.readers.all(query).await?;
        Ok(rows.into_iter().map(|(name, used, ends)| (name, (used, ends))).collect())
    }

    /// By partner and agent, from the start of one day in UTC.
    pub(crate) async fn usage_since(
        &self,
        day: chrono::NaiveDate,
        partner: Option<&str>,
    ) -> Result<Vec<Usage>> {
        let mut rows = query(
            "SELECT partner, agent, tasks, cpu_us, actions, bytes_out, bytes_in, tokens_in,
                    tokens_out, cost
             FROM daily_usage WHERE day >= ?",
            (day.to_string(),),
        );
        if let Some(partner) = partner {
            rows.push(" AND partner = ?", (partner,));
        }
        let mut sums = BTreeMap::<_, Totals>::new();
        for (
            partner,
            agent,
            tasks,
            cpu_us,
            actions,
            bytes_out,
            bytes_in,
            tokens_in,
            tokens_out,
            cost,
        ) in self.readers.all(rows).await?
        {
            let cost = Money(cost);
            let more =
                Totals { tasks, cpu_us, actions, bytes_out, bytes_in, tokens_in, tokens_out, cost };
            sums.entry((partner, agent)).or_default().add(more);
        }
        Ok(sums
            .into_iter()
            .map(|((partner, agent), used)| Usage { partner, agent, used })
            .collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_the_ends_of_a_burst_wait_and_only_so_many() {
        let entry = || Entry { salt: lazaret_provenance::Salt([0; 16]), text: String::new() };
        let mut backlog = Backlog::default();
        let mut end = |other: Option<Entry>| {
            backlog.add_end(entry());
            backlog.entries.extend(other);
            backlog.take_due().len()
        };
        let taken: Vec<_> = (0..MOST_ENDS).map(|_| end(None)).filter(|count| *count > 0).collect();
        assert_eq!(taken, [MOST_ENDS]);
        assert_eq!([end(None), end(Some(entry()))], [0, 3]);
        backlog.add_end(entry());
        tokio::time::advance(BURST).await;
        assert_eq!(backlog.take_due().len(), 1);
    }
}

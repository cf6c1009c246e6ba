//! Counts tasks against budgets and quotas, in the transaction that creates each task.

use chrono::{DateTime, Utc};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Store;
use super::sql::{self, Db, Query, query};
use super::writer::Reach;
use crate::refusal::{Kind, Refusal, Result};

/// One limit that a new task, or a request, counts against.
#[derive(Debug, Clone)]
pub(crate) struct Allowance {
    /// Everything that shares this name shares the count.
    pub(crate) name: String,
    pub(crate) most: u32,
    pub(crate) span: Span,
}

/// How much of a quota, or of one cap of a budget, is used in its present period.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Share {
    /// `tasks`, `actions`, `bytes_out`, `cpu` in microseconds, or `cost` in billionths.
    pub(crate) of: String,
    /// As it was written.
    pub(crate) limit: String,
    pub(crate) used: u64,
    pub(crate) most: u64,
    pub(crate) resets: Option<DateTime<Utc>>,
}

impl Share {
    /// `counted` is a counter's use, and the microsecond at which that ends.
    pub(crate) fn of(of: &str, limit: &str, most: u64, counted: Option<(u64, i64)>) -> Self {
        let (used, ends) = counted.filter(|it| it.1 > Utc::now().timestamp_micros()).unzip();
        let resets = ends.and_then(DateTime::from_timestamp_micros);
        Self { of: of.into(), limit: limit.into(), used: used.unwrap_or(0), most, resets }
    }

    pub(crate) fn ratio(&self) -> f64 {
        self.used as f64 / self.most.max(1) as f64
    }
}

#[derive(Debug, Clone)]
pub(crate) enum Span {
    /// A quota. The count starts again this long after its first task.
    Every(std::time::Duration),
    /// The budget of a credential, which has this id and ends then.
    Credential(String, DateTime<Utc>),
    /// The unfinished tasks of the `partner` or the `agent` of that name.
    AtOnce(&'static str),
}

/// What a counter has used and when it ends, unless it has.
pub(super) async fn standing(db: &mut Db, name: &str) -> sql::Result<Option<(u64, i64)>> {
    let find = "SELECT used, ends_at FROM usage WHERE name = ? AND ends_at > ?";
    db.first(query(find, (name, Utc::now()))).await
}

pub(super) fn set(name: &str, used: i64, ends: i64) -> Query {
    let set = "INSERT INTO usage VALUES (?1, ?2, ?3)
               ON CONFLICT (name) DO UPDATE SET used = ?2, ends_at = ?3";
    query(set, (name, used, ends))
}

/// The first allowance that is used up, and when its count ends.
pub(super) async fn exceeded(
    db: &mut Db,
    allowances: &[Allowance],
) -> sql::Result<Option<(usize, DateTime<Utc>)>> {
    for (at, Allowance { name, most, span }) in allowances.iter().enumerate() {
        let (used, ends) = match span {
            // Its count has ended with it, and would read as nothing used.
            Span::Credential(_, ends) if *ends <= Utc::now() => return Ok(Some((at, *ends))),
            Span::AtOnce(whose) => {
                let count = format!(
                    r#"SELECT count(*) FROM tasks WHERE ended = 0
                       AND ({whose} = ?1 OR {whose} IS NULL AND owner LIKE '["' || ?1 || '"%')"#
                );
                (db.first(query(count, (name,))).await?.unwrap_or(0), 0)
            }
            _ => standing(db, name).await?.unwrap_or_default(),
        };
        if used >= u64::from(*most) {
            return Ok(Some((at, DateTime::from_timestamp_micros(ends).unwrap_or_default())));
        }
    }
    Ok(None)
}

impl Allowance {
    pub(crate) fn refusal(&self, ends: DateTime<Utc>) -> Refusal {
        let most = self.most;
        match &self.span {
            Span::Every(_) => Kind::Quota
                .refuse(
                    "quota_exceeded",
                    format!("the quota of {most} tasks is used up until {}", ends.format("%FT%TZ")),
                )
                .lasting((ends - Utc::now()).to_std().unwrap_or_default()),
            Span::Credential(_, ends) if *ends <= Utc::now() => Kind::Unauthenticated
                .refuse("credential_expired", "the credential has just expired"),
            Span::Credential(id, _) => {
                let (id, advice) = (crate::text::quote(id), "ask its issuer for another");
                let message = format!("the budget of {most} tasks in {id} is spent; {advice}");
                Kind::Forbidden.refuse("budget_spent", message)
            }
            Span::AtOnce(whose) => Kind::Quota.refuse(
                "too_many_tasks",
                format!("the {whose}'s budget allows {most} tasks at once; try again"),
            ),
        }
    }
}

pub(super) async fn count(db: &mut Db, allowances: &[Allowance]) -> sql::Result<()> {
    for Allowance { name, span, .. } in allowances {
        let (ends, extends) = match span {
            Span::Every(period) => (Utc::now() + *period, false),
            Span::Credential(_, ends) => (*ends, true),
            Span::AtOnce(_) => continue,
        };
        let ends = ends.timestamp_micros();
        let (used, old) = standing(db, name).await?.unwrap_or((0, ends));
        db.run(set(name, used.cast_signed() + 1, if extends { old.max(ends) } else { old }))
            .await?;
    }
    Ok(())
}

impl Store {
    /// Counts a request against all of these, or says which is used up and until when.
    pub(crate) async fn count_request(
        &self,
        rates: Vec<Allowance>,
    ) -> Result<Option<(usize, DateTime<Utc>)>> {
        let counting = self.writer.write(Reach::Cluster, move |writing| {
            Box::pin(async move {
                match exceeded(writing.db, &rates).await? {
                    None => count(writing.db, &rates).await.map(|()| None),
                    used_up => Ok(used_up),
                }
            })
        });
        counting.await
    }
}

//! Counts tasks against budgets and quotas, in the transaction that creates each task.

use chrono::{DateTime, Utc};
use sqlx::SqliteConnection;

use super::time;
use crate::refusal::{Kind, Refusal};

/// One limit that a new task counts against.
#[derive(Debug, Clone)]
pub(crate) struct Allowance {
    /// Everything that shares this name shares the count.
    pub(crate) name: String,
    pub(crate) most: u32,
    pub(crate) span: Span,
}

#[derive(Debug, Clone)]
pub(crate) enum Span {
    /// A quota. The count starts again this long after its first task.
    Every(std::time::Duration),
    /// The budget of a credential, which has this id and ends then.
    Credential(String, DateTime<Utc>),
}

/// The refusal of the first allowance that is used up.
pub(super) async fn exceeded(
    db: &mut SqliteConnection,
    allowances: &[Allowance],
) -> sqlx::Result<Option<Refusal>> {
    for Allowance { name, most, span } in allowances {
        let now = Utc::now();
        // Its count has ended with it, and would read as nothing used.
        if matches!(span, Span::Credential(_, ends) if *ends <= now) {
            return Ok(Some(
                Kind::Unauthenticated
                    .refuse("credential_expired", "the credential has just expired"),
            ));
        }
        let query =
            sqlx::query_as("SELECT used, ends_at FROM usage WHERE name = ? AND ends_at > ?");
        let query = query.bind(name).bind(now.timestamp_micros());
        let (used, ends): (u32, i64) = query.fetch_optional(&mut *db).await?.unwrap_or_default();
        if used >= *most {
            return Ok(Some(match span {
                Span::Every(_) => {
                    let ends = time(ends).format("%FT%TZ");
                    Kind::Quota.refuse(
                        "quota_exceeded",
                        format!("the quota of {most} tasks is used up until {ends}"),
                    )
                }
                Span::Credential(id, _) => {
                    let id = crate::text::quote(id);
                    Kind::Forbidden.refuse("budget_spent", format!("the budget of {most} tasks in {id} is spent; ask its issuer for another"))
                }
            }));
        }
    }
    Ok(None)
}

pub(super) async fn count(db: &mut SqliteConnection, allowances: &[Allowance]) -> sqlx::Result<()> {
    for Allowance { name, span, .. } in allowances {
        let now = Utc::now();
        let (ends, extend) = match span {
            Span::Every(period) => (now + *period, false),
            Span::Credential(_, ends) => (*ends, true),
        };
        let query = sqlx::query(
            "INSERT INTO usage VALUES (?1, 1, ?2) ON CONFLICT DO UPDATE
             SET used = iif(ends_at > ?3, used + 1, 1),
                 ends_at = iif(ends_at <= ?3 OR ?4, max(ends_at, ?2), ends_at)",
        );
        let query = query.bind(name).bind(ends.timestamp_micros()).bind(now.timestamp_micros());
        query.bind(extend).execute(&mut *db).await?;
    }
    Ok(())
}

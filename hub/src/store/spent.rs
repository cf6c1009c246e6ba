//! The record of what has been spent.
//!
//! Fingerprints are random, so putting one in an index rewrites a page. A commit only appends its
//! own to `spent_lately`, which is mirrored in memory and moved to the index `spent` in bulk.

use std::collections::HashSet;
use std::fmt::Write;

use lazaret_identity::SingleUse;
use sqlx::SqliteConnection;

pub(super) const MOST_LATELY: usize = 8192;

/// What `spent_lately` holds, if that is known. It passes through each transaction by value, so
/// one that fails leaves it unknown.
#[derive(Debug, Default)]
pub(super) struct Spent(Option<Lately>);

/// Half of a fingerprint is kept. Two that are alike in it can only cause a refusal.
type Lately = HashSet<(i64, [u8; 16])>;

impl Spent {
    /// Spends all that each request names or, if any of it was spent before, none. Says which.
    pub(super) async fn spend(
        self,
        db: &mut SqliteConnection,
        requests: Vec<Vec<SingleUse>>,
    ) -> sqlx::Result<(Self, Vec<bool>)> {
        let mut lately = match self.0.filter(|lately| lately.len() < MOST_LATELY) {
            Some(lately) => lately,
            None => index(db).await?,
        };
        let mut fresh = vec![true; requests.len()];
        if !append(db, &mut lately, &requests.concat()).await? {
            for (fresh, request) in fresh.iter_mut().zip(&requests) {
                *fresh = append(db, &mut lately, request).await?;
            }
        }
        Ok((Self(Some(lately)), fresh))
    }
}

async fn index(db: &mut SqliteConnection) -> sqlx::Result<Lately> {
    for statement in [
        "INSERT OR IGNORE INTO spent SELECT value, unhex(key) FROM spent_lately, json_each(batch)",
        "DELETE FROM spent_lately",
    ] {
        sqlx::query(statement).execute(&mut *db).await?;
    }
    Ok(Lately::with_capacity(MOST_LATELY))
}

/// Appends all or, if any is on record or comes twice, none.
async fn append(
    db: &mut SqliteConnection,
    lately: &mut Lately,
    all: &[SingleUse],
) -> sqlx::Result<bool> {
    let (mut new, mut rows) =
        (Lately::with_capacity(all.len()), String::with_capacity(52 * all.len()));
    for one in all {
        let fingerprint = one.fingerprint().first_chunk().copied().unwrap_or_default();
        let at = one.stale_after().timestamp_micros();
        if lately.contains(&(at, fingerprint)) || !new.insert((at, fingerprint)) {
            return Ok(false);
        }
        let mut digits = [0; 32];
        let _ = hex::encode_to_slice(fingerprint, &mut digits);
        let _ = write!(rows, "\"{}\":{at},", str::from_utf8(&digits).unwrap_or_default());
    }
    let query = sqlx::query(
        "INSERT INTO spent_lately SELECT ?1 WHERE NOT EXISTS (SELECT 1 FROM json_each(?1)
            CROSS JOIN spent ON stale_at = value AND fingerprint = unhex(key))",
    );
    let batch = format!("{{{}}}", rows.trim_end_matches(','));
    let appended = query.bind(batch).execute(db).await?.rows_affected() == 1;
    if appended {
        lately.extend(new);
    }
    Ok(appended)
}

//! The record of what has been spent.
//!
//! Fingerprints are random, so putting one in an index rewrites a page. With SQLite, a commit only appends its
//! own to `spent_lately`, which is mirrored in memory and moved to the index `spent` in bulk.

use std::collections::{BTreeSet, HashSet};
use std::fmt::Write;

use lazaret_identity::SingleUse;

use super::sql::{self, Db, Pool, query};

pub(super) const MOST_LATELY: usize = 8192;

/// What `spent_lately` holds, if that is known. It passes through each transaction by value, so
/// one that fails leaves it unknown.
#[derive(Debug, Default)]
pub(super) struct Spent(Option<Lately>);

/// Half of a fingerprint is kept. Two that are alike in it can only cause a refusal.
type Key = (i64, [u8; 16]);
type Lately = HashSet<Key>;

fn key(one: &SingleUse) -> Key {
    (
        one.stale_after().timestamp_micros(),
        one.fingerprint().first_chunk().copied().unwrap_or_default(),
    )
}

/// As [`Spent::spend`], on PostgreSQL. Keys go in in order, so that two replicas cannot deadlock.
pub(super) async fn among_replicas(
    pool: &Pool,
    requests: Vec<Vec<SingleUse>>,
) -> crate::refusal::Result<Vec<bool>> {
    let listed = |keys: BTreeSet<Key>| -> (Vec<i64>, Vec<Vec<u8>>) {
        keys.into_iter().map(|(at, fingerprint)| (at, fingerprint.into())).unzip()
    };
    let spend = "INSERT INTO spent SELECT * FROM unnest(?, ?) ON CONFLICT DO NOTHING RETURNING *";
    // If it is repeated, it can only find more to be spent.
    let new = pool.all::<Key>(query(spend, listed(requests.iter().flatten().map(key).collect())));
    let mut new: BTreeSet<_> = new.await?.into_iter().collect();
    let take = |request: &Vec<SingleUse>| {
        let keys: BTreeSet<_> = request.iter().map(key).collect();
        keys.len() == request.len()
            && keys.is_subset(&new)
            && keys.iter().all(|key| new.remove(key))
    };
    let fresh = requests.iter().map(take).collect();
    if !new.is_empty() {
        let give_back =
            "DELETE FROM spent WHERE (stale_at, fingerprint) IN (SELECT * FROM unnest(?, ?))";
        pool.once::<i64>(query(give_back, listed(new))).await?;
    }
    Ok(fresh)
}

impl Spent {
    /// Spends all that each request names or, if any of it was spent before, none. Says which.
    pub(super) async fn spend(
        self,
        db: &mut Db,
        requests: Vec<Vec<SingleUse>>,
    ) -> sql::Result<(Self, Vec<bool>)> {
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

async fn index(db: &mut Db) -> sql::Result<Lately> {
    for statement in [
        "INSERT OR IGNORE INTO spent SELECT value, unhex(key) FROM spent_lately, json_each(batch)",
        "DELETE FROM spent_lately",
    ] {
        db.run(query(statement, ())).await?;
    }
    Ok(Lately::with_capacity(MOST_LATELY))
}

/// Appends all or, if any is on record or comes twice, none.
async fn append(db: &mut Db, lately: &mut Lately, all: &[SingleUse]) -> sql::Result<bool> {
    let (mut new, mut rows) =
        (Lately::with_capacity(all.len()), String::with_capacity(52 * all.len()));
    for one in all {
        let (at, fingerprint) = key(one);
        if lately.contains(&(at, fingerprint)) || !new.insert((at, fingerprint)) {
            return Ok(false);
        }
        let mut digits = [0; 32];
        let _ = hex::encode_to_slice(fingerprint, &mut digits);
        let _ = write!(rows, "\"{}\":{at},", str::from_utf8(&digits).unwrap_or_default());
    }
    let append = "INSERT INTO spent_lately SELECT ?1 WHERE NOT EXISTS (SELECT 1 FROM json_each(?1)
                  CROSS JOIN spent ON stale_at = value AND fingerprint = unhex(key))";
    let batch = format!("{{{}}}", rows.trim_end_matches(','));
    let appended = db.run(query(append, (batch,))).await? == 1;
    if appended {
        lately.extend(new);
    }
    Ok(appended)
}

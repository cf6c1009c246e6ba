//! The log's index, in a database of its own: the tree's tiles, and where each term and time occurs.
//!
//! All of it follows from the log. So it needs no migration and no wait for the disk, it never holds
//! up the store's one writer, and a file that cannot be used is made again.

use std::ops::Range;
use std::path::Path;

use lazaret_provenance::Hash;
use lazaret_provenance::tile::{Place, Tiles};

use super::sql::{self, Location, Pool, query};
use crate::refusal::{Refusal, Result};

/// Raise it whenever the tables or an entry's terms change.
const FORMAT: u32 = 2;
/// The places that one row of `terms` covers, a bit for each.
const BLOCK: u64 = 63;
const SCHEMA: &str = "
    CREATE TABLE state (size INTEGER NOT NULL, checkpoint TEXT) STRICT;
    INSERT INTO state VALUES (0, NULL);
    CREATE TABLE tiles (level INTEGER, number INTEGER, hashes BLOB, PRIMARY KEY (level, number)) STRICT;
    CREATE TABLE terms (term INTEGER, block INTEGER, places INTEGER, PRIMARY KEY (term, block))
        STRICT, WITHOUT ROWID;
    -- Times are not quite in order, but these two are: the latest up to the end of a run of entries,
    -- and the earliest from its start.
    CREATE TABLE runs (start INTEGER PRIMARY KEY, latest INTEGER, earliest INTEGER) STRICT;
    CREATE INDEX runs_by_latest ON runs (latest);
    CREATE INDEX runs_by_earliest ON runs (earliest);";

#[derive(Debug)]
pub(crate) struct Index(Pool);

/// Entries that follow the last that were indexed.
#[derive(Debug, Default)]
pub(crate) struct Indexed {
    /// That of the log with them.
    pub(crate) size: u64,
    pub(crate) tiles: Tiles,
    /// Each with its places, in order.
    pub(crate) terms: Vec<(i64, Vec<u64>)>,
    /// Where each run starts, and its first and last microsecond.
    pub(crate) runs: Vec<(u64, i64, i64)>,
}

impl Index {
    pub(crate) async fn open(path: &Path) -> Result<Self> {
        if let Ok(Some(index)) = Self::connect(path).await {
            return Ok(index);
        }
        for end in ["", "-wal", "-shm"] {
            let mut name = path.as_os_str().to_owned();
            name.push(end);
            // If it stays, opening it again says why.
            let _ = std::fs::remove_file(name);
        }
        let index = Self::connect(path).await.map_err(|error| Refusal::file(path, error))?;
        index.ok_or_else(|| Refusal::file(path, "it is of another format; remove it"))
    }

    async fn connect(path: &Path) -> sql::Result<Option<Self>> {
        let greeting = "PRAGMA synchronous = NORMAL; PRAGMA secure_delete = OFF";
        let pool = Pool::new(Location::File(path.into()), 3, greeting);
        pool.all::<String>(query("PRAGMA journal_mode = WAL", ())).await?;
        let index = Self(pool);
        match index.0.first(query("PRAGMA user_version", ())).await? {
            Some(FORMAT) => {}
            Some(0) => index.script(format!("{SCHEMA} PRAGMA user_version = {FORMAT};")).await?,
            _ => return Ok(None),
        }
        Ok(Some(index))
    }

    async fn script(&self, text: String) -> sql::Result<()> {
        let script = format!("BEGIN; {text} COMMIT");
        self.0.with(|db| Box::pin(async move { db.script(&script).await.map(drop) })).await
    }

    /// How many entries it has, and the latest checkpoint that its tiles were found to match.
    pub(crate) async fn state(&self) -> Result<(u64, Option<String>)> {
        Ok(self.0.first(query("SELECT size, checkpoint FROM state", ())).await?.unwrap_or_default())
    }

    pub(crate) async fn confirm(&self, checkpoint: &str) -> Result<()> {
        self.0.all::<i64>(query("UPDATE state SET checkpoint = ?", (checkpoint,))).await?;
        Ok(())
    }

    pub(crate) async fn clear(&self) -> Result<()> {
        let script = "DELETE FROM tiles; DELETE FROM terms; DELETE FROM runs;
                      UPDATE state SET size = 0, checkpoint = NULL;";
        Ok(self.script(script.into()).await?)
    }

    pub(crate) async fn add(
        &self,
        Indexed { size, tiles, mut terms, runs }: Indexed,
    ) -> Result<()> {
        let add = self.0.with(move |db| {
            Box::pin(async move {
                db.script("BEGIN IMMEDIATE").await?;
                db.run(query("UPDATE state SET size = ?", (size,))).await?;
                for ((level, number), hashes) in tiles {
                    let hashes: Vec<u8> = hashes.iter().flat_map(|hash| hash.0).collect();
                    db.run(query("REPLACE INTO tiles VALUES (?, ?, ?)", (level, number, hashes))).await?;
                }
                for (start, earliest, latest) in runs {
                    db.run(query("UPDATE runs SET earliest = ?1 WHERE earliest > ?1", (earliest,))).await?;
                    let add = "INSERT INTO runs SELECT ?1, max(?2, coalesce(max(latest), ?2)), ?3 FROM runs";
                    db.run(query(add, (start, latest, earliest))).await?;
                }
                terms.sort_unstable();
                for (term, places) in terms {
                    for block in places.chunk_by(|one, next| one / BLOCK == next / BLOCK) {
                        let bits = block.iter().fold(0_i64, |bits, place| bits | 1 << (place % BLOCK));
                        let add = "INSERT INTO terms VALUES (?1, ?2, ?3)
                                   ON CONFLICT DO UPDATE SET places = places | ?3";
                        db.run(query(add, (term, block.first().map(|place| place / BLOCK), bits))).await?;
                    }
                }
                db.script("COMMIT").await.map(drop)
            })
        });
        Ok(add.await?)
    }

    /// Adds those of these tiles that exist and that `tiles` lacks.
    pub(crate) async fn load(&self, mut places: Vec<Place>, tiles: &mut Tiles) -> Result<()> {
        places.retain(|place| !tiles.contains_key(place));
        places.sort_unstable();
        places.dedup();
        if places.is_empty() {
            return Ok(());
        }
        let read = self.0.with(move |db| {
            Box::pin(async move {
                let mut found = Tiles::new();
                for place in places {
                    let find =
                        query("SELECT hashes FROM tiles WHERE level = ? AND number = ?", place);
                    let hashes =
                        |bytes: Vec<u8>| bytes.as_chunks().0.iter().copied().map(Hash).collect();
                    found.extend(db.first(find).await?.map(|bytes| (place, hashes(bytes))));
                }
                Ok(found)
            })
        });
        tiles.extend(read.await?);
        Ok(())
    }

    /// The first `most` places that have every one of some terms, the rarest of which comes first.
    /// `backwards`, they are the last, from the end.
    pub(crate) async fn find(
        &self,
        terms: &[i64],
        within: Range<u64>,
        most: u32,
        backwards: bool,
    ) -> Result<Vec<u64>> {
        let Some((first, others)) = terms.split_first() else {
            return Ok(match backwards {
                true => within.rev().take(most as usize).collect(),
                false => within.take(most as usize).collect(),
            });
        };
        let mut find = query("SELECT block, bits FROM (SELECT block, places", ());
        for term in others {
            find.push(
                " & (SELECT places FROM terms WHERE block = found.block AND term = ?)",
                (*term,),
            );
        }
        find.push(
            " AS bits FROM terms AS found WHERE term = ? AND block BETWEEN ? AND ?) WHERE bits > 0",
            (*first, within.start / BLOCK, within.end / BLOCK),
        );
        find.push(if backwards { " ORDER BY block DESC" } else { " ORDER BY block" }, ());
        // The block at which it starts may have none of them.
        find.push(" LIMIT ?", (u64::from(most) + 1,));
        let places = |(block, bits): (u64, u64)| {
            let all = (0..BLOCK).map(move |at| if backwards { BLOCK - 1 - at } else { at });
            all.filter(move |at| bits >> at & 1 == 1).map(move |at| block * BLOCK + at)
        };
        let found = self.0.all(find).await?.into_iter().flat_map(places);
        Ok(found.filter(|place| within.contains(place)).take(most as usize).collect())
    }

    /// Places outside which no entry is from these microseconds. The edges may hold others too.
    pub(crate) async fn around(&self, times: Range<i64>, size: u64) -> Result<Range<u64>> {
        let find = query(
            "SELECT (SELECT start FROM runs WHERE latest >= ? ORDER BY latest, start LIMIT 1),
                    (SELECT start FROM runs WHERE earliest >= ? ORDER BY earliest, start LIMIT 1)",
            (times.start, times.end),
        );
        let (start, end): (Option<u64>, Option<u64>) =
            self.0.first(find).await?.unwrap_or_default();
        let end = end.unwrap_or(size).min(size);
        Ok(start.unwrap_or(size).min(end)..end)
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[tokio::test]
    async fn it_finds_what_a_look_at_every_place_finds() {
        let (folder, mut random) = (tempfile::tempdir().unwrap(), SmallRng::seed_from_u64(1));
        let index = Index::open(&folder.path().join("index")).await.unwrap();
        let has = [0.02, 0.3, 0.9]
            .map(|odds| Vec::from_iter((0..900).filter(|_| random.random_bool(odds))));
        for batch in [0..1, 1..100, 100..126, 126..900] {
            let within =
                |all: &Vec<u64>| all.iter().copied().filter(|at| batch.contains(at)).collect();
            let terms = (0..).zip(has.iter().map(within)).collect();
            index.add(Indexed { terms, ..Indexed::default() }).await.unwrap();
        }
        for _ in 0..500 {
            let terms = Vec::from_iter((0..3).filter(|_| random.random()));
            let (start, most, backwards) =
                (random.random_range(0..900), random.random_range(1..9), random.random());
            let within = start..random.random_range(start..=900);
            let fits = |at: &u64| terms.iter().all(|term| has[*term as usize].contains(at));
            let mut expected = Vec::from_iter(within.clone().filter(fits));
            if backwards {
                expected.reverse();
            }
            expected.truncate(most as usize);
            assert_eq!(index.find(&terms, within, most, backwards).await.unwrap(), expected);
        }
    }
}

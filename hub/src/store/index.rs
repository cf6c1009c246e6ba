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
const FORMAT: u32 = 1;
const SCHEMA: &str = "
    CREATE TABLE state (size INTEGER NOT NULL, checkpoint TEXT) STRICT;
    INSERT INTO state VALUES (0, NULL);
    CREATE TABLE tiles (level INTEGER, number INTEGER, hashes BLOB, PRIMARY KEY (level, number)) STRICT;
    CREATE TABLE terms (term INTEGER, position INTEGER, PRIMARY KEY (term, position))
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
    pub(crate) terms: Vec<(i64, u64)>,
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
                for term in terms {
                    db.run(query("INSERT OR IGNORE INTO terms VALUES (?, ?)", term)).await?;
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
        let mut find = query(
            "SELECT position FROM terms AS found WHERE term = ? AND position >= ? AND position < ?",
            (*first, within.start, within.end),
        );
        for term in others {
            let also =
                " AND EXISTS (SELECT 1 FROM terms WHERE position = found.position AND term = ?)";
            find.push(also, (*term,));
        }
        find.push(if backwards { " ORDER BY position DESC" } else { " ORDER BY position" }, ());
        find.push(" LIMIT ?", (most,));
        Ok(self.0.all(find).await?)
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

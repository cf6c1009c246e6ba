//! Log entries, their places in the tree, and the signed head.

use lazaret_provenance::{Entry, Hash, Record, Salt};

use super::Store;
use super::sql::{self, Db, Query, Value, query};
use super::writer::{Reach, Writing};
use crate::refusal::Result;

/// In one of SQLite's statements: exactly the first, or up to the second. Each count is prepared and kept.
const ENTRIES_AT_ONCE: (usize, usize) = (64, 8);
const HEAD: &str = "SELECT origin, size, edge, checkpoint FROM log_head";

/// An entry in its place.
#[derive(Debug)]
pub(crate) struct Leaf {
    pub(crate) index: u64,
    /// As it was stored, and so as it was signed.
    pub(crate) hash: Hash,
    pub(crate) entry: Entry,
}

impl Leaf {
    pub(crate) fn record(&self) -> Record {
        Record::read(self.hash, &self.entry.text)
    }
}

/// The tree as the sequencer last left it.
#[derive(Debug, Clone)]
pub(crate) struct Head {
    pub(crate) origin: String,
    pub(crate) size: u64,
    pub(crate) edge: Vec<u8>,
    pub(crate) checkpoint: String,
}

impl Head {
    fn of((origin, size, edge, checkpoint): (String, u64, Vec<u8>, String)) -> Self {
        Self { origin, size, edge, checkpoint }
    }
}

pub(super) async fn append(db: &mut Db, entries: Vec<Entry>) -> sql::Result<()> {
    if db.is_shared() && !entries.is_empty() {
        let hashes: Vec<Vec<u8>> = entries.iter().map(|entry| entry.hash().0.into()).collect();
        let salts: Vec<Vec<u8>> = entries.iter().map(|entry| entry.salt.0.into()).collect();
        let texts = Value::Texts(entries.into_iter().map(|entry| entry.text).collect());
        let append = "WITH new AS (
                          INSERT INTO log_entries (hash, salt, text) SELECT * FROM unnest(?, ?, ?)
                          RETURNING id, hash
                      ) INSERT INTO log_unplaced SELECT * FROM new";
        return db.run(query(append, (hashes, salts, texts))).await.map(drop);
    }
    let mut entries = entries.into_iter();
    while entries.len() > 0 {
        let (many, few) = ENTRIES_AT_ONCE;
        let count = if entries.len() >= many { many } else { entries.len().min(few) };
        // With `OR FAIL`, SQLite keeps no copies of pages by which to undo this statement alone.
        let mut append = query("INSERT OR FAIL INTO log_entries (hash, salt, text) VALUES ", ());
        for (at, entry) in entries.by_ref().take(count).enumerate() {
            let (hash, Entry { salt, text }) = (entry.hash(), entry);
            append.push(if at == 0 { "(?,?,?)" } else { ",(?,?,?)" }, (hash, &salt.0[..], text));
        }
        db.run(append).await?;
    }
    Ok(())
}

pub(super) async fn head(db: &mut Db) -> sql::Result<Option<Head>> {
    Ok(db.first(query(HEAD, ())).await?.map(Head::of))
}

pub(super) fn set_head(Head { origin, size, edge, checkpoint }: Head) -> Query {
    query(
        r#"INSERT INTO log_head VALUES (1, ?1, ?2, ?3, ?4)
           ON CONFLICT ("only") DO UPDATE SET origin = ?1, size = ?2, edge = ?3, checkpoint = ?4"#,
        (origin, size, edge, checkpoint),
    )
}

/// Selects the id and hash of committed entries that have no place in the tree yet, oldest first.
fn unplaced(is_shared: bool) -> &'static str {
    match is_shared {
        true => "SELECT entry AS id, hash FROM log_unplaced ORDER BY entry",
        // There is one writer, so ids rise in the order of commits and none is passed over.
        false => {
            "SELECT id, hash FROM log_entries
             WHERE id > coalesce((SELECT entry FROM log_leaves ORDER BY position DESC LIMIT 1), 0)
             ORDER BY id"
        }
    }
}

pub(super) async fn unplaced_entries(db: &mut Db) -> sql::Result<Vec<Entry>> {
    let which = unplaced(db.is_shared());
    let all =
        format!("SELECT salt, text FROM ({which}) AS it JOIN log_entries USING (id) ORDER BY id");
    let entry = |(salt, text)| Entry { salt: Salt(salt), text };
    Ok(db.all(query(all, ())).await?.into_iter().map(entry).collect())
}

impl Store {
    /// Stores an entry that goes with no other change.
    pub(crate) async fn log(&self, entry: Entry) -> Result<()> {
        self.writer.append(|| vec![entry]).await
    }

    pub(crate) async fn log_head(&self) -> Result<Option<Head>> {
        Ok(self.readers.first(query(HEAD, ())).await?.map(Head::of))
    }

    pub(crate) async fn unplaced_entries(&self, most: u32) -> Result<Vec<(i64, Hash)>> {
        Ok(self
            .readers
            .all(query(format!("{} LIMIT ?", unplaced(self.is_shared())), (most,)))
            .await?)
    }

    /// How many committed entries have no place in the tree yet, and the text of the oldest.
    pub(crate) async fn unplaced_backlog(&self) -> Result<(u64, Option<String>)> {
        let backlog = format!(
            "SELECT entries, (SELECT text FROM log_entries WHERE id = oldest)
             FROM (SELECT count(*) AS entries, min(id) AS oldest FROM ({}) AS it) AS backlog",
            unplaced(self.is_shared())
        );
        Ok(self.readers.first(query(backlog, ())).await?.unwrap_or_default())
    }

    /// Makes `ids` the last leaves under `new`, if the checkpoint is still `old`. Otherwise another
    /// replica was first, and the database is never shown the checkpoint that would fork its log.
    pub(crate) async fn place_entries(
        &self,
        old: Option<String>,
        ids: Vec<i64>,
        new: Head,
    ) -> Result<bool> {
        let place = self.writer.write(Reach::Cluster, move |Writing { db, .. }| {
            Box::pin(async move {
                if head(db).await?.map(|head| head.checkpoint) != old {
                    return Ok(false);
                }
                let first = new.size - ids.len() as u64;
                let place = match db.is_shared() {
                    true => query(
                        "WITH placed AS (DELETE FROM log_unplaced WHERE entry = ANY(?2))
                         INSERT INTO log_leaves
                         SELECT ?1 + place - 1, id FROM unnest(?2) WITH ORDINALITY AS it (id, place)",
                        (first, ids),
                    ),
                    false => query(
                        "INSERT INTO log_leaves SELECT ? + key, value FROM json_each(?)",
                        (first, super::encode(&ids)?),
                    ),
                };
                db.run(place).await?;
                db.run(set_head(new)).await.map(|_| true)
            })
        });
        place.await
    }

    /// The entries at these places in the tree, in order.
    pub(crate) async fn leaves(&self, places: impl IntoIterator<Item = u64>) -> Result<Vec<Leaf>> {
        let rows = query(
            "SELECT position, hash, salt, text FROM log_leaves JOIN log_entries ON id = entry
             WHERE position IN ? ORDER BY position",
            (places.into_iter().map(u64::cast_signed).collect::<Vec<_>>(),),
        );
        let leaf = |(index, hash, salt, text)| Leaf {
            index,
            hash,
            entry: Entry { salt: Salt(salt), text },
        };
        Ok(self.readers.all(rows).await?.into_iter().map(leaf).collect())
    }
}

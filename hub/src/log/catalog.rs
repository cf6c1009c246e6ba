//! Keeps the log's index in step with its checkpoints, and makes proofs from that.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use chrono::Utc;
use lazaret_provenance::proof::{self, Span};
use lazaret_provenance::tile::{self, Tiles, WIDTH};
use lazaret_provenance::{Checkpoint, Entry, Hash, Record, Update};
use tokio::sync::{Mutex, OnceCell, Semaphore};

use super::Sequencer;
use super::query::{Owners, term};
use super::sequencer::damaged;
use super::skim::skim;
use crate::refusal::{Kind, Refusal, Result};
use crate::state::Keys;
use crate::store::{Index, Indexed, Store};

/// How long entries gather before they are signed, so that signing stays off every task's path.
const INTERVAL: Duration = Duration::from_millis(500);
const BATCH: u64 = 4096;
/// The most entries that a search by time reads beyond those that it wants, at each end.
const RUN: usize = 64;

#[derive(Debug)]
pub(crate) struct Catalog {
    pub(super) store: Store,
    pub(super) keys: Arc<Keys>,
    pub(super) sequencer: Arc<Sequencer>,
    /// A partner can ask for receipts, each of which reads a whole tree's entries.
    pub(super) receipts: Semaphore,
    /// Held to log what must be logged only once.
    pub(super) once: Mutex<()>,
    path: PathBuf,
    /// Opened on first use, which most of the operator's commands never come to.
    index: OnceCell<Index>,
    turn: Mutex<Indexing>,
}

#[derive(Debug, Default)]
struct Indexing {
    owners: Owners,
    has_rebuilt: bool,
}

/// One signed state of the log, which the index has reached.
#[derive(Debug, Clone)]
pub(crate) struct Edition {
    pub(crate) checkpoint: Checkpoint,
    pub(crate) note: String,
}

/// How far the signed log and its index are behind what has been committed.
#[derive(Debug, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
pub(crate) struct Lag {
    /// Under the latest checkpoint.
    pub(crate) entries: u64,
    pub(crate) unsigned: u64,
    pub(crate) unindexed: u64,
    /// The age of the oldest entry that is not signed.
    pub(crate) seconds: f64,
}

impl Edition {
    fn read(note: String) -> Result<Self> {
        Ok(Self { checkpoint: Checkpoint::read(&note).map_err(|_| damaged())?, note })
    }
}

impl Catalog {
    pub(crate) fn new(
        store: Store,
        keys: Arc<Keys>,
        sequencer: Arc<Sequencer>,
        path: PathBuf,
    ) -> Arc<Self> {
        let (once, index, turn) = Default::default();
        let receipts = Semaphore::new(2);
        Arc::new(Self { store, keys, sequencer, receipts, once, path, index, turn })
    }

    pub(super) async fn index(&self) -> Result<&Index> {
        self.index.get_or_try_init(|| Index::open(&self.path)).await
    }

    /// Keeps the checkpoint and the index current, for as long as it is polled.
    pub(crate) async fn run(self: Arc<Self>) {
        // Apart, so that a long rebuild of the index does not leave new entries unsigned.
        let (signed, mut unindexed) = tokio::sync::mpsc::channel(1);
        let sign = async {
            loop {
                if let Err(refusal) = self.sequencer.checkpoint().await {
                    tracing::error!("the log could not be signed: {refusal}");
                }
                let _ = signed.try_send(());
                // Other replicas' commits wake nobody here.
                let quiet = if self.store.is_shared() { INTERVAL } else { Duration::MAX };
                let _ = tokio::time::timeout(quiet, self.store.committed()).await;
                tokio::time::sleep(INTERVAL).await;
            }
        };
        let index = async {
            while unindexed.recv().await.is_some() {
                if let Err(refusal) = self.follow().await {
                    tracing::error!("the log could not be indexed: {refusal}");
                }
            }
        };
        tokio::join!(sign, index);
    }

    /// The log with all that has been committed.
    pub(crate) async fn current(self: &Arc<Self>) -> Result<Edition> {
        self.sequencer.checkpoint().await?;
        let this = self.clone();
        tokio::spawn(async move { this.follow().await }).await.map_err(Refusal::internal)?
    }

    /// The log as it was a moment ago, which anyone may ask for: it costs no signature and no write.
    pub(crate) async fn published(&self) -> Result<Edition> {
        let busy = || Kind::Busy.refuse("log_unindexed", "the log is being indexed; try again");
        Edition::read(self.index().await?.state().await?.1.ok_or_else(busy)?)
    }

    pub(crate) async fn lag(&self) -> Result<Lag> {
        let entries = self.store.log_head().await?.map_or(0, |head| head.size);
        let (unsigned, oldest) = self.store.unplaced_backlog().await?;
        let since = oldest.and_then(|text| Record::read(Hash([0; 32]), &text).time());
        let seconds = since.map_or(0.0, |since| (Utc::now() - since).as_seconds_f64().max(0.0));
        let unindexed = entries.saturating_sub(self.index().await?.state().await?.0);
        Ok(Lag { entries, unsigned, unindexed, seconds })
    }

    async fn follow(&self) -> Result<Edition> {
        let (mut turn, index) = (self.turn.lock().await, self.index().await?);
        let edition = Edition::read(self.store.log_head().await?.ok_or_else(damaged)?.checkpoint)?;
        let (size, root) = edition.checkpoint.tree();
        loop {
            let (indexed, confirmed) = index.state().await?;
            if indexed == size && confirmed.as_ref() == Some(&edition.note) {
                return Ok(edition);
            }
            for from in (indexed..size).step_by(BATCH as usize) {
                self.take_in(from..size.min(from + BATCH), &mut turn.owners).await?;
            }
            let whole = self.hashes(std::iter::once(0..size), &mut Tiles::new()).await;
            if indexed <= size && whole.is_ok_and(|hashes| hashes == [root]) {
                return index.confirm(&edition.note).await.map(|()| edition);
            }
            // It is of another log, as after the store has been restored from a backup.
            if std::mem::replace(&mut turn.has_rebuilt, true) {
                return Err(damaged());
            }
            turn.owners = Owners::default();
            index.clear().await?;
        }
    }

    async fn take_in(&self, places: Span, owners: &mut Owners) -> Result<()> {
        let (index, mut batch) = (self.index().await?, Indexed::default());
        let partial = proof::subtrees(0..places.start).flat_map(|subtree| tile::needed(&subtree));
        index.load(partial.collect(), &mut batch.tiles).await?;
        batch.size = places.end;
        let leaves = self.store.leaves(places.clone()).await?;
        if leaves.len() as u64 != places.end - places.start {
            return Err(damaged());
        }
        let mut terms = HashMap::<String, Vec<u64>>::new();
        for run in leaves.chunks(RUN) {
            let (mut start, mut earliest, mut latest) = (u64::MAX, i64::MAX, i64::MIN);
            for leaf in run {
                tile::push(&mut batch.tiles, leaf.index, &Entry::leaf(&leaf.hash));
                let row = self.row(leaf.index, skim(leaf), owners).await?;
                row.each_term(|term| match terms.get_mut(term) {
                    Some(places) => places.push(leaf.index),
                    None => drop(terms.insert(term.into(), vec![leaf.index])),
                });
                let time = row.record.time().unwrap_or_else(Utc::now).timestamp_micros();
                (start, earliest, latest) =
                    (start.min(leaf.index), earliest.min(time), latest.max(time));
            }
            batch.runs.push((start, earliest, latest));
            tokio::task::yield_now().await;
        }
        batch.terms = terms.into_iter().map(|(text, places)| (term(&text), places)).collect();
        index.add(batch).await.inspect(|()| owners.trim())
    }

    /// The hashes of a proof's spans. `tiles` keeps what is read, for the next proof.
    pub(crate) async fn hashes(
        &self,
        spans: impl IntoIterator<Item = Span>,
        tiles: &mut Tiles,
    ) -> Result<Vec<Hash>> {
        let spans = Vec::from_iter(spans);
        self.index().await?.load(spans.iter().flat_map(tile::needed).collect(), tiles).await?;
        spans.iter().map(|span| tile::hash(span, tiles).ok_or_else(damaged)).collect()
    }

    /// A checkpoint, with the proof that it extends the log's first `old` entries.
    pub(crate) async fn update(
        &self,
        old: u64,
        Edition { checkpoint, note }: Edition,
    ) -> Result<Update> {
        if old > checkpoint.size {
            let message = format!("the log has only {} entries", checkpoint.size);
            return Err(Kind::NotFound.refuse("beyond_the_log", message));
        }
        let proof =
            self.hashes(proof::consistency(old, checkpoint.size), &mut Tiles::new()).await?;
        Ok(Update { old, proof, checkpoint: note })
    }

    /// A tile or a bundle of leaves, if the published log has all of it.
    pub(crate) async fn tile(&self, path: tile::Path) -> Result<Option<Vec<u8>>> {
        let (size, level) = (self.published().await?.checkpoint.size, path.level.unwrap_or(0));
        let nodes = size.checked_shr(8 * u32::from(level)).unwrap_or(0);
        let first = path.index.saturating_mul(WIDTH);
        if first.saturating_add(path.width) > nodes {
            return Ok(None);
        }
        if path.level.is_none() {
            let leaves = self.store.leaves(first..first + path.width).await?;
            let leaves = leaves.iter().map(|leaf| Entry::leaf(&leaf.hash));
            let framed =
                leaves.map(|leaf| [&(leaf.len() as u16).to_be_bytes(), &leaf[..]].concat());
            return Ok(Some(framed.flatten().collect()));
        }
        let mut tiles = Tiles::new();
        self.index().await?.load(vec![(level, path.index)], &mut tiles).await?;
        let hashes = tiles.values().flatten().take(path.width as usize);
        Ok(Some(hashes.flat_map(|hash| hash.0).collect()))
    }
}

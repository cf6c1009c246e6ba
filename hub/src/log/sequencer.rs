//! Places committed entries in the tree and signs the result. A checkpoint leaves it only after that
//! has been committed too. Replicas take turns: each extends only the head that it has read.

use std::sync::Arc;

use lazaret_identity::vouch::Purpose;
use lazaret_provenance::{Checkpoint, Entry, Tree, VerifierKey};
use tokio::sync::Mutex;

use crate::refusal::{Kind, Refusal, Result};
use crate::state::{Generation, Keys};
use crate::store::{Head, Store};

const BATCH: u32 = 4096;

#[derive(Debug)]
pub(crate) struct Sequencer {
    store: Store,
    keys: Arc<Keys>,
    origin: String,
    turn: Mutex<()>,
}

impl Sequencer {
    pub(crate) async fn open(store: Store, keys: Arc<Keys>) -> Result<Arc<Self>> {
        if store.log_head().await?.is_none() {
            // If another replica is quicker, its origin is the one.
            let first = sign(new_origin(&keys)?, &Tree::default(), &keys)?;
            store.place_entries(None, Vec::new(), first).await?;
        }
        let origin = store.log_head().await?.ok_or_else(damaged)?.origin;
        if !origin.starts_with(&Checkpoint::origin_prefix(&keys.did)) {
            let message = format!(
                "the store has the log {origin}, and keys/ those of {}; give this hub the keys of that one",
                keys.did
            );
            return Err(Kind::Failed.refuse("keys_mismatch", message));
        }
        let sequencer = Self { store, keys, origin, turn: Mutex::new(()) };
        sequencer.catch_up().await?;
        Ok(Arc::new(sequencer))
    }

    /// The same tree as the start of another log, so that going on from a backup forks none.
    pub(crate) fn under_a_new_origin(&self, head: &Head) -> Result<Head> {
        let (tree, _) = resume(head, &self.keys()).ok_or_else(damaged)?;
        sign(new_origin(&self.keys)?, &tree, &self.keys)
    }

    /// The key that signs, and then those that once did.
    pub(crate) fn keys(&self) -> Vec<VerifierKey> {
        let named = |log: Generation| VerifierKey::new(&self.origin, log.key.public().clone()).ok();
        self.keys.generations(Purpose::Log).into_iter().filter_map(named).collect()
    }

    /// Signs every entry that has been committed.
    pub(crate) async fn checkpoint(self: &Arc<Self>) -> Result<Head> {
        // Apart from its caller: a turn that ended while its write was queued would let the next
        // start from the old head.
        let this = self.clone();
        tokio::spawn(async move { this.catch_up().await }).await.map_err(Refusal::internal)?
    }

    async fn catch_up(&self) -> Result<Head> {
        let _turn = self.turn.lock().await;
        loop {
            let head = self.store.log_head().await?.ok_or_else(damaged)?;
            if resume(&head, &self.keys()).is_none() {
                // Another replica may have just rotated the key.
                self.keys.reread();
            }
            let (keys, entries) = (self.keys(), self.store.unplaced_entries(BATCH).await?);
            let (mut tree, is_current) = resume(&head, &keys).ok_or_else(damaged)?;
            if entries.is_empty() && is_current {
                // Another replica may have placed them since the head was read.
                let now = if self.store.is_shared() { self.store.log_head().await? } else { None };
                if now.is_none_or(|now| now.checkpoint == head.checkpoint) {
                    return Ok(head);
                }
                continue;
            }
            let is_all = entries.len() < BATCH as usize;
            entries.iter().for_each(|(_, hash)| tree.push(&Entry::leaf(hash)));
            let (ids, new) =
                (entries.into_iter().map(|(id, _)| id), sign(head.origin, &tree, &self.keys)?);
            if self.store.place_entries(Some(head.checkpoint), ids.collect(), new.clone()).await?
                && is_all
            {
                return Ok(new);
            }
        }
    }
}

/// The random end keeps a new database under old keys from forking the old log.
fn new_origin(keys: &Keys) -> Result<String> {
    let end = lazaret_identity::random::<4>().map_err(Refusal::internal)?;
    Ok(Checkpoint::origin_prefix(&keys.did) + &hex::encode(end))
}

fn sign(origin: String, tree: &Tree, keys: &Keys) -> Result<Head> {
    let checkpoint =
        Checkpoint::sign(&origin, tree, &keys.current(Purpose::Log)).map_err(Refusal::internal)?;
    Ok(Head { origin, size: tree.size(), edge: tree.edge(), checkpoint })
}

/// The stored tree, if it is the one that was last signed, and whether the first key did that. Whoever
/// can write to the database but lacks the keys must not get a rewritten tree signed.
fn resume(head: &Head, keys: &[VerifierKey]) -> Option<(Tree, bool)> {
    let opened = |(at, key)| Some((Checkpoint::open(&head.checkpoint, key).ok()?, at));
    let (signed, at) = keys.iter().enumerate().find_map(opened)?;
    let tree = Tree::resume(head.size, &head.edge)?;
    (tree.size() == signed.size && tree.root() == signed.root).then_some((tree, at == 0))
}

pub(super) fn damaged() -> Refusal {
    Kind::Failed.refuse(
        "log_damaged",
        "the stored log does not match its last signed checkpoint; unless `keys/` is behind another \
         replica's, restore a backup",
    )
}

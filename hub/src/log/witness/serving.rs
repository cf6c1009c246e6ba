//! This hub as a witness: it cosigns a checkpoint only if that extends the last one that it did.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use chrono::Utc;
use lazaret_identity::vouch::Purpose;
use lazaret_provenance::{Checkpoint, Error, Hash, Tree, Update, VerifierKey, WitnessKey, proof};

use crate::locked::Locked;
use crate::log::Event;
use crate::refusal::{Kind, Refusal, Result};
use crate::state::Keys;
use crate::store::Store;

#[derive(Debug)]
pub(crate) struct Witness {
    store: Store,
    keys: Arc<Keys>,
    /// The logs whose fork has been logged. Anyone can send its checkpoint again.
    reported: Mutex<HashSet<String>>,
}

#[derive(Debug)]
pub(crate) enum Answer {
    /// A line of a note.
    Cosigned(String),
    /// The last checkpoint had this size.
    Conflict(u64),
    Inconsistent,
}

impl Witness {
    pub(crate) fn new(store: Store, keys: Arc<Keys>) -> Self {
        Self { store, keys, reported: Mutex::default() }
    }

    fn name(&self) -> String {
        Checkpoint::origin_prefix(&self.keys.did) + "witness"
    }

    /// The key that cosigns, and then those that once did.
    pub(crate) fn keys(&self) -> Vec<WitnessKey> {
        let all = self.keys.generations(Purpose::Log).into_iter();
        all.filter_map(|one| WitnessKey::new(&self.name(), one.key.public().clone()).ok()).collect()
    }

    /// The last checkpoint of the log whose origin has this SHA-256.
    pub(crate) async fn latest(&self, logs: &[VerifierKey], origin: &str) -> Result<String> {
        let log = logs.iter().find(|key| Hash::of(&[key.name().as_bytes()]).to_string() == origin);
        self.store.witnessed(log.ok_or_else(unknown)?.name()).await?.ok_or_else(unknown)
    }

    pub(crate) async fn add(&self, logs: &[VerifierKey], body: &[u8]) -> Result<Answer> {
        let malformed = |error: Error| Kind::InvalidRequest.refuse(error.code(), error);
        let Update { old, proof, checkpoint: note } =
            str::from_utf8(body).unwrap_or_default().parse().map_err(malformed)?;
        let origin = Checkpoint::read(&note).map_err(malformed)?.origin;
        let keys: Vec<_> = logs.iter().filter(|key| key.name() == origin).collect();
        keys.first().ok_or_else(unknown)?;
        // Only what the log has signed is kept: whoever sends it may have added other lines.
        let note = keys.iter().find_map(|key| key.own_part(&note).ok());
        let note =
            note.ok_or_else(|| Kind::Forbidden.refuse("checkpoint_signature", Error::Signature))?;
        let new = Checkpoint::read(&note).map_err(malformed)?;
        if old > new.size {
            return Err(malformed(Error::Checkpoint("it is smaller than the old size")));
        }

        let held = self.store.witnessed(&origin).await?;
        let last = held.as_deref().map(Checkpoint::read).transpose().map_err(Refusal::internal)?;
        let last = last.map_or((0, Tree::default().root()), |last| last.tree());
        if old != last.0 {
            return Ok(Answer::Conflict(last.0));
        }
        if !proof::extends(new.tree(), last, &proof) {
            // A wrong proof may be anybody's doing. Two roots for one size are the log's own.
            if let Some(held) = held.filter(|_| new.size == last.0 && new.root != last.1) {
                self.report(&origin, [&held, &note]).await?;
            }
            return Ok(Answer::Inconsistent);
        }
        let signer = (&*self.name(), &*self.keys.current(Purpose::Log));
        let line = WitnessKey::cosign(&note, signer, Utc::now()).map_err(Refusal::internal)?;
        if held.is_none() || new.size > old {
            // Later ones are not logged, or two hubs that witness each other would never rest.
            let first =
                Event::Witness { origin: &origin, verdict: "accept", checkpoints: &[&note] };
            let entry = held.is_none().then(|| first.entry()).transpose()?;
            if !self.store.witness(&origin, (old, new.size), note + &line, entry).await? {
                let now = self.store.witnessed(&origin).await?.unwrap_or_default();
                return Ok(Answer::Conflict(
                    Checkpoint::read(&now).map_err(Refusal::internal)?.size,
                ));
            }
        }
        Ok(Answer::Cosigned(line))
    }

    async fn report(&self, origin: &str, both: [&str; 2]) -> Result<()> {
        if !self.reported.locked().insert(origin.into()) {
            return Ok(());
        }
        tracing::error!(origin, "a log that this hub witnesses has signed two different histories");
        let event = Event::Witness { origin, verdict: "reject", checkpoints: &both };
        self.store.log(event.entry()?).await
    }
}

fn unknown() -> Refusal {
    Kind::NotFound.refuse("unknown_log", "this hub does not witness that log")
}

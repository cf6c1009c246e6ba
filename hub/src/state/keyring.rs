//! The hub's signing keys: a long-lived root, which vouches for the keys of each purpose. One key
//! of a purpose signs, and those before it still verify until they are withdrawn.

use std::path::{Path, PathBuf};
use std::sync::{Arc, PoisonError, RwLock};

use chrono::{DateTime, SubsecRound, Utc};
use lazaret_identity::vouch::{Purpose, VouchedKeys};
use lazaret_identity::{Did, SigningKey, json};
use lazaret_provenance::delegation::{Claims, Said};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use super::keys::{MISSING, key_file};
use super::{Folder, replace_private};
use crate::config::LONGEST_TOKEN;
use crate::refusal::{Kind, Refusal, Result};
use crate::text;

/// It lies beside the keys and not in the database, so that whoever can write only to the database
/// cannot have the root vouch for a key of theirs.
const MANIFEST: &str = "keyring.json";
const FORMAT: u32 = 1;

#[derive(Debug)]
pub(crate) struct Keys {
    /// The root's DID, which is the hub's. The root key itself is not kept in memory.
    pub(crate) did: Did,
    folder: PathBuf,
    ring: RwLock<Arc<Ring>>,
}

/// A key that has not been withdrawn.
#[derive(Debug, Clone)]
pub(crate) struct Generation {
    /// Counts from 1 within the purpose.
    pub(crate) number: u32,
    pub(crate) key: Arc<SigningKey>,
    pub(crate) retired: Option<DateTime<Utc>>,
}

/// One line of the manifest.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Key")]
pub(crate) struct Listed {
    #[schemars(with = "String")]
    pub(crate) purpose: Purpose,
    number: u32,
    #[schemars(with = "String")]
    pub(crate) key: Did,
    pub(crate) created: DateTime<Utc>,
    pub(crate) retired: Option<DateTime<Utc>>,
    pub(crate) withdrawn: Option<DateTime<Utc>>,
}

#[derive(Serialize, Deserialize)]
struct Manifest {
    format: u32,
    keys: Vec<Listed>,
}

/// The keys as they stand, or as they will once [`Keys::adopt`] has been called.
#[derive(Debug)]
pub(crate) struct Ring {
    /// The root's signed list of the keys that count, the newest of each purpose first.
    pub(crate) statement: String,
    listed: Vec<Listed>,
    /// By [`Purpose::ALL`]: the current key, and the retired ones.
    purposes: [(Generation, Vec<Generation>); 6],
}

impl Listed {
    fn new(purpose: Purpose, number: u32, key: &SigningKey) -> Self {
        let (key, created) = (key.did().clone(), Utc::now().trunc_subsecs(0));
        Self { purpose, number, key, created, retired: None, withdrawn: None }
    }
}

fn file_name(purpose: Purpose, number: u32) -> String {
    match number {
        1 => format!("{}.pem", purpose.name()),
        _ => format!("{}.{number}.pem", purpose.name()),
    }
}

fn read_key(path: &Path) -> Result<SigningKey> {
    if !path.exists() {
        return Err(Refusal::file(path, MISSING));
    }
    SigningKey::from_pem(&Zeroizing::new(text::read(path)?)).map_err(|e| Refusal::file(path, e))
}

fn manifest(keys: Vec<Listed>) -> Result<String> {
    serde_json::to_string_pretty(&Manifest { format: FORMAT, keys }).map_err(Refusal::internal)
}

fn listed_in(folder: &Path, manifest: &str) -> Result<Vec<Listed>> {
    let unusable = |cause: String| Refusal::file(&folder.join(MANIFEST), cause);
    match json::parse(manifest.as_bytes()).map_err(|error| unusable(error.to_string()))? {
        Manifest { format: FORMAT, keys } => Ok(keys),
        Manifest { format, .. } => Err(unusable(format!("format {format} needs a newer Lazaret"))),
    }
}

impl Ring {
    fn load(folder: &Path, listed: Vec<Listed>) -> Result<Self> {
        let counting = || listed.iter().rev().filter(|line| line.withdrawn.is_none());
        let generation = |line: &Listed| {
            let path = folder.join(file_name(line.purpose, line.number));
            let key = Arc::new(read_key(&path)?);
            if *key.did() != line.key {
                return Err(Refusal::file(
                    &path,
                    format!("it is not the key that {MANIFEST} lists"),
                ));
            }
            Ok(Generation { number: line.number, key, retired: line.retired })
        };
        let [a, b, c, d, e, f] = Purpose::ALL.map(|purpose| {
            let mut keys = counting().filter(|line| line.purpose == purpose).map(generation);
            let none =
                || Refusal::file(&folder.join(MANIFEST), format!("no `{}` key", purpose.name()));
            Ok::<_, Refusal>((keys.next().ok_or_else(none)??, keys.collect::<Result<_>>()?))
        });
        let vouched: Vec<_> = counting().map(|line| (line.purpose, &line.key)).collect();
        let root = read_key(&folder.join("root.pem"))?;
        let statement = VouchedKeys::sign(&root, &vouched).map_err(Refusal::internal)?;
        Ok(Self { statement, purposes: [a?, b?, c?, d?, e?, f?], listed })
    }

    fn of(&self, purpose: Purpose) -> &(Generation, Vec<Generation>) {
        let [first, rest @ ..] = &self.purposes;
        let mut others = Purpose::ALL.into_iter().skip(1).zip(rest);
        others.find(|(other, _)| *other == purpose).map_or(first, |(_, keys)| keys)
    }
}

impl Keys {
    pub(crate) fn open(folder: &Folder) -> Result<Self> {
        let keys = folder.path().join("keys");
        let first = |name: &str| {
            let generate = || SigningKey::generate().and_then(|key| key.to_pem());
            key_file(folder, name, || generate().map_err(Refusal::internal))?;
            read_key(&keys.join(name))
        };
        let did = first("root.pem")?.did().clone();
        let text = key_file(folder, MANIFEST, || {
            let line = |purpose| Ok(Listed::new(purpose, 1, &first(&file_name(purpose, 1))?));
            manifest(Purpose::ALL.into_iter().map(line).collect::<Result<_>>()?).map(Zeroizing::new)
        })?;
        let ring = Ring::load(&keys, listed_in(&keys, &text)?)?;
        Ok(Self { did, ring: RwLock::new(ring.into()), folder: keys })
    }

    /// Takes up a change that another replica has made to the files. True if there was one. Files
    /// that are still arriving are passed over, and what cannot be read leaves the keys as they are.
    pub(crate) fn reread(&self) -> bool {
        let (before, text) = (self.ring(), text::read(&self.folder.join(MANIFEST)));
        let listed = text.and_then(|text| listed_in(&self.folder, &text)).ok();
        let changed = listed.filter(|listed| *listed != before.listed);
        let Some(Ok(new)) = changed.map(|listed| Ring::load(&self.folder, listed)) else {
            return false;
        };
        let mut ring = self.ring.write().unwrap_or_else(PoisonError::into_inner);
        // This hub may have adopted a later one meanwhile.
        Arc::ptr_eq(&ring, &before).then(|| *ring = new.into()).is_some()
    }

    /// Keeps other replicas that share the folder from changing the keys, until it is dropped.
    pub(crate) fn lock(&self) -> Result<std::fs::File> {
        let folder = std::fs::File::open(&self.folder)
            .map_err(|error| Refusal::file(&self.folder, error))?;
        match folder.try_lock() {
            Err(std::fs::TryLockError::WouldBlock) => {
                Err(Kind::Busy
                    .refuse("keys_in_use", "another replica is changing the keys; try again"))
            }
            // Some network file systems cannot lock a folder.
            _ => Ok(folder),
        }
    }

    fn ring(&self) -> Arc<Ring> {
        self.ring.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub(crate) fn statement(&self) -> String {
        self.ring().statement.clone()
    }

    /// Reads the root key for one signature.
    pub(crate) fn root(&self) -> Result<SigningKey> {
        read_key(&self.folder.join("root.pem"))
    }

    /// Signs something for another hub, which needs only this one's DID to check it.
    pub(crate) fn say<T: Claims>(&self, to: &Did, claims: T) -> Result<String> {
        let (ring, iat) = (self.ring(), Utc::now().timestamp());
        let (iss, aud, keys) = (self.did.clone(), to.clone(), ring.statement.clone());
        let said = Said { iss, aud, iat, keys, claims };
        said.sign(&ring.of(Purpose::Requests).0.key).map_err(Refusal::internal)
    }

    /// Every key that the hub has had, oldest first.
    pub(crate) fn listed(&self) -> Vec<Listed> {
        self.ring().listed.clone()
    }

    /// The key that signs.
    pub(crate) fn current(&self, purpose: Purpose) -> Arc<SigningKey> {
        self.ring().of(purpose).0.key.clone()
    }

    pub(crate) fn generation(&self, purpose: Purpose) -> Generation {
        self.ring().of(purpose).0.clone()
    }

    /// The current key, and then the retired ones from the newest on.
    pub(crate) fn generations(&self, purpose: Purpose) -> Vec<Generation> {
        let ring = self.ring();
        let (current, retired) = ring.of(purpose);
        [current].into_iter().chain(retired).cloned().collect()
    }

    /// Whether this is one of the purpose's keys that has not been withdrawn.
    pub(crate) fn counts(&self, purpose: Purpose, key: &str) -> bool {
        let ring = self.ring();
        let (current, retired) = ring.of(purpose);
        [current].into_iter().chain(retired).any(|own| own.key.did().as_str() == key)
    }

    /// The keys whose short-lived tokens count. A retired one can have signed none that is in date
    /// for longer than the longest lifetime.
    pub(crate) fn token_signers(&self, purpose: Purpose) -> Vec<Did> {
        let recent =
            |key: &Generation| key.retired.is_none_or(|at| Utc::now() < at + LONGEST_TOKEN);
        self.generations(purpose).into_iter().filter(recent).map(|g| g.key.did().clone()).collect()
    }

    /// Writes a new key for each purpose. None counts until the ring is adopted.
    pub(crate) fn rotated(&self, purposes: &[Purpose]) -> Result<Ring> {
        let mut listed = self.listed();
        for purpose in Purpose::ALL.into_iter().filter(|purpose| purposes.contains(purpose)) {
            let key = SigningKey::generate().map_err(Refusal::internal)?;
            let new = Listed::new(purpose, self.ring().of(purpose).0.number + 1, &key);
            let path = self.folder.join(file_name(purpose, new.number));
            replace_private(&path, key.to_pem().map_err(Refusal::internal)?.as_bytes())
                .map_err(|error| Refusal::file(&path, error))?;
            for old in listed.iter_mut().filter(|old| old.purpose == purpose) {
                old.retired.get_or_insert(new.created);
            }
            listed.push(new);
        }
        Ring::load(&self.folder, listed)
    }

    /// The ring without a retired key.
    pub(crate) fn without(&self, key: &Did) -> Result<Ring> {
        let mut listed = self.listed();
        let line = listed.iter_mut().find(|line| line.key == *key).ok_or_else(|| {
            Kind::NotFound.refuse("unknown_key", format!("{key} is not in `lazaret key list`"))
        })?;
        if line.retired.is_none() {
            let message =
                format!("it is in use; run `lazaret key rotate {}` first", line.purpose.name());
            return Err(Kind::Usage.refuse("key_in_use", message));
        }
        line.withdrawn.get_or_insert(Utc::now().trunc_subsecs(0));
        Ring::load(&self.folder, listed)
    }

    /// Makes a ring the one in force, on disk and then in memory.
    pub(crate) fn adopt(&self, ring: Ring) -> Result<()> {
        let path = self.folder.join(MANIFEST);
        replace_private(&path, manifest(ring.listed.clone())?.as_bytes())
            .map_err(|error| Refusal::file(&path, error))?;
        for line in ring.listed.iter().filter(|line| line.withdrawn.is_some()) {
            // Nothing reads it any more, and it is gone already unless it was withdrawn just now.
            let _ = std::fs::remove_file(self.folder.join(file_name(line.purpose, line.number)));
        }
        *self.ring.write().unwrap_or_else(PoisonError::into_inner) = Arc::new(ring);
        Ok(())
    }
}

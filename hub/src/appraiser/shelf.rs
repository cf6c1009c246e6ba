//! The collateral that the hub holds: one edition of each item, and never an older one than it had.

use std::collections::BTreeMap;
use std::sync::{PoisonError, RwLock, RwLockReadGuard};
use std::time::Duration;

use chrono::{DateTime, TimeDelta, Utc};
use lazaret_attestation::vendor::{Item, Key, Name};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

use crate::log::Event;
use crate::refusal::{Kind, Refusal, Result};
use crate::store::{Store, StoredCollateral};
use crate::text;

/// What no appraisal has needed for this long is neither refreshed nor warned of.
const IDLE: TimeDelta = TimeDelta::days(60);
/// When an item that only attesters have given was checked with its vendor.
const NEVER: DateTime<Utc> = DateTime::UNIX_EPOCH;
/// Anyone can sign simulated items, so attesters may add only so many, and so large.
const MOST_SIMULATED: usize = 64;
const LARGEST_SIMULATED: usize = 64 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Source {
    Vendor,
    Import,
    Attester,
}

#[derive(Debug, Clone)]
pub(super) struct Held {
    pub(super) item: Item,
    source: Source,
    checked: DateTime<Utc>,
    used: DateTime<Utc>,
}

/// One line of `lazaret collateral list`.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Collateral")]
pub(crate) struct Listed {
    pub(crate) key: String,
    pub(crate) source: Source,
    pub(crate) number: u32,
    pub(crate) issued: DateTime<Utc>,
    pub(crate) expires: DateTime<Utc>,
    pub(crate) status: String,
}

#[derive(Debug)]
pub(super) struct Shelf {
    store: Store,
    held: RwLock<BTreeMap<Key, Held>>,
    changing: Mutex<()>,
}

impl Source {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Vendor => "vendor",
            Self::Import => "import",
            Self::Attester => "attester",
        }
    }
}

impl Held {
    /// Whether `item` takes its place.
    ///
    /// Intel signs each new evaluation long before it holds anyone to it. A partner may send that
    /// early edition, and must not thereby hold every other partner to it.
    fn yields_to(&self, item: &Item, source: Source) -> bool {
        // Another copy of one edition. NVIDIA's differ with each fetch, and none is an attester's.
        let is_copy = (item.number(), item.issued()) == (self.item.number(), self.item.issued());
        if is_copy && source != Source::Attester && !matches!(item.key().name, Name::Nvidia(_)) {
            return *item != self.item;
        }
        match (self.source, source) {
            (Source::Attester, Source::Vendor | Source::Import) => {
                item.is_newer_than(&self.item) || item.issued() > self.item.issued()
            }
            (Source::Vendor | Source::Import, Source::Attester) => {
                item.is_newer_than(&self.item) && item.number() == self.item.number()
            }
            _ => item.is_newer_than(&self.item),
        }
    }

    /// In the last tenth of its life, and at most a month.
    fn is_expiring(&self, now: DateTime<Utc>) -> bool {
        let (issued, expires) = (self.item.issued(), self.item.expires());
        expires - now < ((expires - issued) / 10).min(TimeDelta::days(30))
    }

    pub(super) fn is_due(&self, refresh: Duration, now: DateTime<Utc>) -> bool {
        let waited = |long: Duration| now >= self.checked + long;
        let ending = self.is_expiring(now) && waited(refresh.min(Duration::from_mins(10)));
        now - self.used < IDLE && (ending || (self.item.key().name.can_worsen() && waited(refresh)))
    }

    pub(super) fn listed(&self, now: DateTime<Utc>) -> Listed {
        let status = match () {
            () if now - self.used >= IDLE => "unused",
            () if self.item.expires() < now => "expired",
            () if self.is_expiring(now) => "expiring",
            () => "valid",
        };
        let Self { item, source, .. } = self;
        let (number, issued, expires) = (item.number(), item.issued(), item.expires());
        Listed {
            key: item.key().to_string(),
            source: *source,
            number,
            issued,
            expires,
            status: status.into(),
        }
    }
}

impl Shelf {
    pub(super) async fn open(store: Store) -> Result<Self> {
        let shelf = Self { store, held: RwLock::default(), changing: Mutex::default() };
        shelf.reread().await.map(|()| shelf)
    }

    /// Takes up what other replicas have stored.
    pub(super) async fn reread(&self) -> Result<()> {
        let _turn = self.changing.lock().await;
        self.read().await
    }

    async fn read(&self) -> Result<()> {
        let rows = self.store.collateral().await?;
        let read = move || {
            let (mut held, mut issuers) = (BTreeMap::new(), Vec::new());
            // In the order of their keys, so that an `ask` comes before its product's VCEKs.
            for StoredCollateral { key, file, source, checked, used } in rows {
                let source = [Source::Vendor, Source::Import]
                    .into_iter()
                    .find(|known| known.name() == source);
                let source = source.unwrap_or(Source::Attester);
                match Item::read(&file, &issuers) {
                    Ok(items) => items.into_iter().for_each(|item| {
                        issuers.extend(is_issuer(&item).then(|| item.clone()));
                        held.insert(item.key().clone(), Held { item, source, checked, used });
                    }),
                    Err(reason) => {
                        tracing::warn!(key = ?key, "stored collateral is passed over: {reason}")
                    }
                }
            }
            held
        };
        let held = tokio::task::spawn_blocking(read).await.map_err(Refusal::internal)?;
        *self.held.write().unwrap_or_else(PoisonError::into_inner) = held;
        Ok(())
    }

    pub(super) fn all(&self) -> RwLockReadGuard<'_, BTreeMap<Key, Held>> {
        self.held.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn get(&self, key: &Key) -> Option<Item> {
        self.all().get(key).map(|held| held.item.clone())
    }

    pub(super) fn holds(&self, key: &Key) -> bool {
        self.all().contains_key(key)
    }

    /// Whether its vendor or the operator has given any edition of it.
    pub(super) fn is_confirmed(&self, key: &Key) -> bool {
        self.all().get(key).is_some_and(|held| held.checked != NEVER)
    }

    fn has_room_for_simulated(&self, item: &Item) -> bool {
        let others = self.all().keys().filter(|key| key.simulated && *key != item.key()).count();
        others < MOST_SIMULATED && item.file().len() <= LARGEST_SIMULATED
    }

    /// The certificates that a VCEK may have been issued by.
    pub(super) fn issuers(&self) -> Vec<Item> {
        self.all().values().map(|held| &held.item).filter(|item| is_issuer(item)).cloned().collect()
    }

    /// Keeps an item unless the hub has a newer edition. Returns whether it is new.
    pub(super) async fn offer(&self, item: Item, source: Source) -> Result<bool> {
        let now = Utc::now();
        // Or it would displace the edition that counts today.
        if item.issued() > now + TimeDelta::minutes(5) {
            let message = format!(
                "{} counts only from {}; check this machine's clock",
                item.key(),
                item.issued()
            );
            return Err(Kind::Failed.refuse("collateral_time", message));
        }
        let _turn = self.changing.lock().await;
        if source == Source::Attester && item.key().simulated && !self.has_room_for_simulated(&item)
        {
            return Ok(false);
        }
        let old = self.all().get(item.key()).cloned();
        let (held, entry) = match old {
            Some(old) if !old.yields_to(&item, source) && source != Source::Vendor => {
                return Ok(false);
            }
            Some(old) if !old.yields_to(&item, source) => {
                let source = if old.item == item { source } else { old.source };
                (Held { checked: now, source, ..old }, None)
            }
            old => {
                let (key, number, issued, expires) =
                    (&item.key().to_string(), item.number(), item.issued(), item.expires());
                let event =
                    Event::CollateralStored { key, source: source.name(), number, issued, expires };
                let entry = event.entry_for(None, None, item.key().simulated)?;
                // An attester's newer edition says nothing of what its vendor has.
                let checked = match source {
                    Source::Attester => old.as_ref().map_or(NEVER, |old| old.checked),
                    Source::Vendor | Source::Import => now,
                };
                let used =
                    old.as_ref().filter(|_| source == Source::Vendor).map_or(now, |old| old.used);
                // Nor does it make the hub's own evaluation number a partner's to raise.
                let source =
                    old.filter(|_| source == Source::Attester).map_or(source, |old| old.source);
                (Held { item, source, checked, used }, Some(entry))
            }
        };
        let is_new = entry.is_some();
        self.put(held, entry).await.map(|()| is_new)
    }

    async fn put(&self, held: Held, entry: Option<lazaret_provenance::Entry>) -> Result<()> {
        let Held { item, source, checked, used } = &held;
        let (key, file, source) =
            (item.key().to_string(), item.file().into(), source.name().into());
        let stored = StoredCollateral { key, file, source, checked: *checked, used: *used };
        let old = self.get(item.key()).map(|old| old.file().into());
        if !self.store.put_collateral(stored, old, entry).await? {
            // Another replica was first, perhaps with the very same.
            self.read().await?;
            let overtaken = "another replica has just stored other collateral; try again";
            let is_there = self.get(item.key()).is_some_and(|now| !item.is_newer_than(&now));
            return is_there
                .then_some(())
                .ok_or_else(|| Kind::Busy.refuse("collateral_changed", overtaken));
        }
        self.held.write().unwrap_or_else(PoisonError::into_inner).insert(item.key().clone(), held);
        Ok(())
    }

    /// Notes, to the day, that an appraisal needed these.
    pub(super) async fn touch(&self, keys: &[Key]) -> Result<()> {
        let stale = |key| {
            self.all().get(key).filter(|held| Utc::now() - held.used > TimeDelta::days(1)).cloned()
        };
        for key in keys {
            if stale(key).is_some() {
                let _turn = self.changing.lock().await;
                if let Some(held) = stale(key) {
                    self.put(Held { used: Utc::now(), ..held }, None).await?;
                }
            }
        }
        Ok(())
    }

    pub(super) async fn forget(&self, key: &str) -> Result<()> {
        let _turn = self.changing.lock().await;
        if !self.store.forget_collateral(key, Event::CollateralForgotten { key }.entry()?).await? {
            let message = format!("{} is not in `lazaret collateral list`", text::quote(key));
            return Err(Kind::NotFound.refuse("unknown_collateral", message));
        }
        self.held
            .write()
            .unwrap_or_else(PoisonError::into_inner)
            .retain(|held, _| held.to_string() != key);
        Ok(())
    }
}

pub(super) fn is_issuer(item: &Item) -> bool {
    matches!(item.key().name, Name::AmdIntermediate { .. })
}

//! Agents that partners submit. A partner signs a statement of its code and of all that it asks
//! for, and the operator approves that statement's digest under a risk profile.
//!
//! This keeps the records and the code. `server::hosting` serves what they allow.

mod changes;
mod decisions;
mod grant;
mod listing;
mod loading;
mod manifest;
mod owners;
mod record;
mod review;
mod sharing;
mod shelf;
mod statement;
mod tap;

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use lazaret_identity::Did;
use lazaret_image::Digest;
use lazaret_provenance::Entry;
use serde::Serialize;
use tokio::sync::{Mutex, watch};
use tokio_util::sync::CancellationToken;

pub(crate) use changes::{Change, Line};
pub(crate) use decisions::Rejection;
pub(crate) use grant::{Decision, Grant};
pub(crate) use listing::{Holdings, Listed, State};
pub(crate) use loading::{Load, Loaded};
pub(crate) use manifest::Manifest;
pub(crate) use record::{Record, Step};
pub(crate) use review::Review;
use shelf::Shelf;
pub(crate) use statement::Statement;
pub(crate) use tap::Tap;

use crate::admission::Admission;
use crate::config::Config;
use crate::refusal::{Kind, Refusal, Result};
use crate::state::Folder;
use crate::store::Store;
use crate::text;

/// Where a submitted agent came from, as its card and the log give it.
#[derive(Debug, Serialize)]
pub(crate) struct Origin {
    pub(crate) signer: Did,
    /// Of the statement.
    pub(crate) digest: Digest,
    revision: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    files: Option<Digest>,
    #[serde(skip_serializing_if = "Option::is_none")]
    image: Option<String>,
    #[serde(skip)]
    pub(crate) reaches_private: bool,
    /// Cancelled when the agent stops, but not when a new version takes over from it.
    #[serde(skip)]
    pub(crate) ended: CancellationToken,
}

#[derive(Debug)]
pub(crate) struct Submissions {
    store: Store,
    admission: Arc<Admission>,
    shelf: Shelf,
    /// Held for each change of the records or the shelf.
    turn: Mutex<()>,
    /// Held to read the records, so that older ones never take the place of newer.
    reading: Mutex<()>,
    book: watch::Sender<Book>,
    /// `None` unless the hub is serving.
    reports: watch::Sender<Option<Reports>>,
}

/// Every record, as of one change.
#[derive(Debug, Clone)]
pub(crate) struct Book {
    pub(crate) number: u64,
    pub(crate) records: Arc<Vec<Arc<Record>>>,
}

/// What a serving hub has made of the book.
#[derive(Debug, Default)]
pub(crate) struct Reports {
    /// The number of the book.
    pub(crate) seen: Option<u64>,
    pub(crate) agents: BTreeMap<String, Report>,
}

#[derive(Debug, Clone, Default)]
pub(crate) struct Report {
    pub(crate) serving: Option<Digest>,
    pub(crate) is_loading: bool,
    pub(crate) failure: Option<Refusal>,
}

/// A record as it is to be, with what must be on disk by then.
struct Edit {
    record: Record,
    entry: Option<Entry>,
    code: Option<(Digest, Bytes)>,
}

/// Why a task ends. A caller is not told of the owner's standing.
pub(crate) fn stopped() -> Refusal {
    Kind::Forbidden.refuse("agent_stopped", "the agent has been stopped; ask the hub's operator")
}

impl Book {
    /// The record that holds a name.
    fn holder(&self, name: &str) -> Result<&Arc<Record>> {
        self.held().find(|record| record.name == name).ok_or_else(|| unknown(name))
    }

    fn held(&self) -> impl Iterator<Item = &Arc<Record>> {
        self.records.iter().filter(|record| record.is_held())
    }
}

fn unknown(name: &str) -> Refusal {
    let message =
        format!("there is no submitted agent {}; see `lazaret agent list`", text::quote(name));
    Kind::NotFound.refuse("unknown_agent", message)
}

impl Submissions {
    pub(crate) async fn open(
        folder: &Folder,
        store: Store,
        admission: Arc<Admission>,
    ) -> Result<Arc<Self>> {
        let records = Record::all(&store).await?;
        Ok(Arc::new(Self {
            store,
            admission,
            shelf: Shelf::open(folder.path()),
            turn: Mutex::default(),
            reading: Mutex::default(),
            book: watch::Sender::new(Book { number: 0, records: records.into() }),
            reports: watch::Sender::default(),
        }))
    }

    pub(crate) fn book(&self) -> watch::Receiver<Book> {
        self.book.subscribe()
    }

    fn now(&self) -> Book {
        self.book.borrow().clone()
    }

    /// The names that partners hold.
    pub(crate) fn names(&self) -> Vec<String> {
        self.now().held().map(|record| record.name.clone()).collect()
    }

    /// Refuses a configuration that names an agent which has been approved for a partner. One that
    /// never was gives way, or a partner could keep the hub from starting.
    pub(crate) fn check_names(&self, config: &Config) -> Result<()> {
        for record in self.now().held().filter(|record| record.versions.approved.is_some()) {
            if let Some(written) = config.written_as(&record.name) {
                let Record { name, owner, .. } = &**record;
                let message = format!(
                    "{owner} has submitted an agent `{name}`; choose another name, or take this \
                     line out and run `lazaret agent release {name}`"
                );
                let mistake = config.source.mistake(&["agents", &written.name], message);
                return Err(Refusal { code: "name_taken".into(), ..mistake });
            }
        }
        Ok(())
    }

    /// Refuses a new configuration under which an agent that the old one serves could not load.
    pub(crate) fn check_grants(&self, old: &Config, new: &Config) -> Result<()> {
        for name in old.agents.values().filter(|it| it.submitted.is_some()).map(|it| &it.name) {
            // A clash of names has a check of its own.
            let Some((manifest, grant)) =
                self.granted(name).ok().filter(|_| new.written_as(name).is_none())
            else {
                continue;
            };
            if let Err(refusal) = grant.apply(&manifest, new) {
                let message = format!(
                    "the submitted agent `{name}` would no longer load: {refusal}; if that is meant, \
                     run `lazaret agent stop {name}` first"
                );
                return Err(Kind::Usage.refuse(refusal.code, message));
            }
        }
        Ok(())
    }

    /// What the last approved version asked for, and what it was given.
    pub(crate) fn granted(&self, name: &str) -> Result<(Manifest, Grant)> {
        let record = self.now().holder(name)?.clone();
        let approved = record.versions.approved.as_ref().ok_or_else(|| {
            Kind::Failed.refuse("not_approved", format!("no version of `{name}` has been approved"))
        })?;
        Ok((approved.version.read()?.manifest, approved.grant.clone()))
    }

    pub(crate) fn report(&self, reports: Option<Reports>) {
        self.reports.send_replace(reports);
    }

    /// Returns once a serving hub has stopped whatever the records and the terms no longer allow.
    pub(crate) async fn enforced(&self) {
        self.book.send_modify(|book| book.number += 1);
        self.reported(|_| true).await;
    }

    /// Returns once this agent, or every one, has loaded or failed to.
    pub(crate) async fn loaded(&self, agent: Option<&str>) {
        let waits = |(name, report): (&String, &Report)| {
            report.is_loading && agent.is_none_or(|agent| agent == name)
        };
        self.reported(|reports| !reports.agents.iter().any(waits)).await;
    }

    async fn reported(&self, is_enough: impl Fn(&Reports) -> bool) {
        let number = Some(self.now().number);
        let is_due = |reports: &Reports| reports.seen >= number && is_enough(reports);
        // This holds the sender, so the wait cannot fail.
        let _ = self.reports.subscribe().wait_for(|now| now.as_ref().is_none_or(is_due)).await;
    }

    /// Logs that an agent is not served. The stop itself must not wait for the disk.
    pub(crate) fn log_halt(&self, record: &Record, cause: &str) {
        if let Ok(entry) = record.entry(Step::Halted { cause }) {
            let store = self.store.clone();
            tokio::spawn(async move { store.log(entry).await });
        }
    }

    /// Makes one change at a time, and puts it in force.
    async fn change(
        self: &Arc<Self>,
        edit: impl FnOnce(&Self, &Book) -> Result<Option<Edit>> + Send + 'static,
    ) -> Result<()> {
        let this = self.clone();
        // Apart from the request, so that hanging up cannot leave it stored and not in force.
        let changing = tokio::spawn(async move {
            let _turn = this.turn.lock().await;
            let edition = this.catch_up().await?;
            let Some(Edit { record, entry, code }) = edit(&this, &this.now())? else {
                return Ok(());
            };
            if let Some((version, code)) = code {
                tokio::task::block_in_place(|| this.shelf.put(version, &code))?;
                this.share(&record, version, &code).await?;
            }
            let kept: Vec<_> = record.kept().map(|version| version.digest.to_string()).collect();
            this.store.put_submission(record.stored()?, (edition, &kept), entry).await?;
            match edition {
                Some(_) => this.reread().await?,
                None => this.book.send_modify(|book| {
                    let records = Arc::make_mut(&mut book.records);
                    records.retain(|old| (&old.name, &old.owner) != (&record.name, &record.owner));
                    records.push(record.into());
                }),
            }
            this.store.settled().await;
            this.enforced().await;
            this.sweep().await;
            Ok(())
        });
        changing.await.map_err(Refusal::internal)?
    }

    /// Removes the code that no record needs and no sandbox still uses.
    pub(crate) async fn tidy(&self) {
        let _turn = self.turn.lock().await;
        self.sweep().await;
    }

    async fn sweep(&self) {
        let book = self.now();
        let kept = book.records.iter().flat_map(|record| record.kept()).map(|one| one.digest);
        self.shelf.keep_only(kept.collect()).await;
    }
}

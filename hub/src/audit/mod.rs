//! Repeats the checks that a log says its hub has made, from what an export keeps and at the logged
//! times. It needs no hub and no network.

mod appraisals;
mod callers;

use std::collections::BTreeMap;
use std::path::PathBuf;

use chrono::{DateTime, TimeDelta, Utc};
use lazaret_identity::Did;
use lazaret_identity::vouch::VouchedKeys;
use lazaret_provenance::delegation::{Acknowledgment, OnBehalfOf, Said, Terms};
use lazaret_provenance::receipt::Receipt;
use lazaret_provenance::{Hash, Record};
use serde::Serialize;

use crate::refusal::{Kind, Refusal, Result};

/// The longest that a check may come before the entry that tells of it.
const LAG: TimeDelta = TimeDelta::minutes(1);

/// Why an entry does not hold.
type Check<T = ()> = Result<T, String>;

#[derive(Debug)]
pub(crate) struct Audit {
    hub: Did,
    /// Whether the log is there from its start.
    is_whole: bool,
    /// What later entries may need, as files, so that memory does not grow with the log.
    shelf: tempfile::TempDir,
    pub(crate) tally: Tally,
}

/// How many checks of each kind.
#[derive(Debug, Default, Serialize)]
pub(crate) struct Tally {
    pub(crate) repeated: BTreeMap<&'static str, u64>,
    pub(crate) not_repeated: BTreeMap<&'static str, u64>,
}

fn require(holds: bool, otherwise: &str) -> Check {
    if holds { Ok(()) } else { Err(otherwise.into()) }
}

/// Tries a check that depends on the time at an entry's own, and at the earliest that it was made.
fn around<T, E>(
    time: DateTime<Utc>,
    check: impl Fn(DateTime<Utc>) -> Result<T, E>,
) -> Result<T, E> {
    check(time).or_else(|error| check(time - LAG).map_err(|_| error))
}

impl Audit {
    pub(crate) fn new(hub: Did, is_whole: bool) -> Result<Self> {
        let shelf =
            tempfile::tempdir().map_err(|error| Refusal::file(&std::env::temp_dir(), error))?;
        Ok(Self { hub, is_whole, shelf, tally: Tally::default() })
    }

    fn path(&self, kind: &str, name: Hash) -> PathBuf {
        self.shelf.path().join(format!("{kind}-{name}"))
    }

    fn put(&self, kind: &str, name: Hash, content: &[u8]) -> Result<()> {
        let path = self.path(kind, name);
        std::fs::write(&path, content).map_err(|error| Refusal::file(&path, error))
    }

    pub(crate) fn keep(&self, digest: Hash, content: &[u8]) -> Result<()> {
        self.put("kept", digest, content)
    }

    /// All that an entry keeps in one role. An export that leaves any out proves nothing.
    fn kept(&self, record: &Record, role: &str) -> Check<Vec<Vec<u8>>> {
        let missing = |_| format!("the bundle lacks its {role}; export it with `--deep`");
        let read = |digest| std::fs::read(self.path("kept", digest)).map_err(missing);
        record.kept().remove(role).unwrap_or_default().into_iter().map(read).collect()
    }

    fn repeated(&mut self, what: &'static str) {
        *self.tally.repeated.entry(what).or_default() += 1;
    }

    fn not_repeated(&mut self, why: &'static str) {
        *self.tally.not_repeated.entry(why).or_default() += 1;
    }

    pub(crate) fn check(&mut self, index: u64, record: &Record) -> Result<()> {
        self.repeat(record).map_err(|cause| {
            let message =
                format!("entry {index} ({}) does not hold: {cause}", record.kind().escape_debug());
            Kind::Failed.refuse("check_differs", message)
        })
    }

    fn repeat(&mut self, record: &Record) -> Check {
        let time = record.time().ok_or("it has no time")?;
        if let Some(digest) = record.kept_as("policy") {
            require(
                self.path("kept", digest).exists(),
                "the bundle lacks its policy; export it with `--deep`",
            )?;
        }
        self.cited_appraisal(record)?;
        match record.kind() {
            "hub_started" | "keys_changed" | "restored" => {
                let statement = record.text("keys").unwrap_or_default();
                VouchedKeys::verify(statement, &self.hub).map_err(|error| error.to_string())?;
                self.repeated("key statements");
                Ok(())
            }
            "appraisal" | "agent_appraisal" | "guest_appraisal" => self.appraisal(record, time),
            "partner_admitted" | "token_issued" => self.caller(record, time),
            "admission" => self.caller(record, time).and_then(|()| self.on_behalf_of(record)),
            "acknowledgment" => self.acknowledgment(record),
            "outcome" if record.text("peer/receipt") == Some("verified") => self.receipt(record),
            _ => Ok(()),
        }
    }

    fn on_behalf_of(&mut self, record: &Record) -> Check {
        let Some(token) = record.text("on_behalf_of") else { return Ok(()) };
        let Said { iss, aud, claims, .. } =
            Said::<OnBehalfOf>::open(token).map_err(|it| it.to_string())?;
        let agent = record.text("agent").unwrap_or_default();
        let is_for_it = aud == self.hub && record.text("caller/subject") == Some(iss.as_str());
        require(
            is_for_it && record.get("parent") == Some(claims.parent),
            "its statement is for another task",
        )?;
        let terms: Terms = record.get("terms").ok_or("it has no terms")?;
        if let Some(what) = terms.beyond(&claims.terms, (self.hub.as_str(), agent)) {
            return Err(format!("it has not kept to the {what} that it was given"));
        }
        self.repeated("hubs' statements");
        Ok(())
    }

    fn acknowledgment(&mut self, record: &Record) -> Check {
        let token = record.text("statement").unwrap_or_default();
        let Said { iss, aud, claims, .. } =
            Said::<Acknowledgment>::open(token).map_err(|it| it.to_string())?;
        let is_for_it =
            record.text("hub") == Some(iss.as_str()) && record.text("task") == Some(&claims.task);
        require(is_for_it && aud == self.hub, "its statement is for another task")?;
        self.repeated("hubs' statements");
        Ok(())
    }

    fn receipt(&mut self, record: &Record) -> Check {
        let bytes = self.kept(record, "receipt")?.pop().ok_or("it keeps no receipt")?;
        let hop =
            Receipt::read(&bytes)?.verify(&|_| true).map_err(|failure| failure.to_string())?;
        let asked = hop.asked.as_ref().filter(|said| said.iss == self.hub);
        let is_for_it = asked.map(|said| said.claims.task.as_str()) == record.text("task")
            && record.text("peer/hub") == Some(&hop.name.hub)
            && record.value("peer/result").is_none_or(|it| Some(it) == hop.outcome.value("result"));
        require(is_for_it, "its receipt is for another task or another result")?;
        self.repeated("receipts");
        Ok(())
    }
}

//! What the hub knows of one partner's agent of one name. This is a stored format.

use std::sync::Arc;

use chrono::{DateTime, Utc};
use lazaret_identity::Did;
use lazaret_image::Digest;
use lazaret_provenance::Entry;
use serde::{Deserialize, Serialize};

use super::{Edit, Grant, Statement};
use crate::log::Event;
use crate::refusal::{Kind, Refusal, Result};
use crate::store::{Store, StoredSubmission};

const FORMAT: u32 = 1;

#[derive(Debug, Clone)]
pub(crate) struct Record {
    pub(crate) name: String,
    pub(crate) owner: Did,
    /// That of the last statement that was taken.
    pub(super) revision: u32,
    pub(super) versions: Versions,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Versions {
    v: u32,
    pub(super) pending: Option<Version>,
    /// The last that was, whether or not it may still run.
    pub(super) approved: Option<Approved>,
    /// What was last done that left nothing to run or approve.
    pub(super) closed: Closing,
    /// The operator's words to the owner.
    pub(super) note: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Version {
    /// Of the statement's payload.
    pub(super) digest: Digest,
    pub(super) statement: String,
    pub(crate) submitted: DateTime<Utc>,
    /// Of its archive.
    pub(super) size: u64,
    /// Of its image's files, as they were when they had just been pulled and checked.
    pub(super) tree: Option<Digest>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Approved {
    pub(crate) version: Version,
    pub(super) grant: Grant,
    pub(crate) at: DateTime<Utc>,
    pub(super) service: Service,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Service {
    On,
    /// By the operator, who may approve it again.
    Stopped,
    /// By its owner, so only a new statement can bring it back.
    Replaced,
    /// The same, and its code is gone.
    Withdrawn,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Closing {
    Rejected,
    Withdrawn,
    Stopped,
    Released,
}

/// What a `submission` entry of the log records.
#[derive(Debug, Serialize)]
#[serde(tag = "state", rename_all = "snake_case")]
pub(crate) enum Step<'a> {
    Submitted {
        digest: Digest,
        revision: u32,
        /// The key that signed, which a DID's document may not list for ever.
        key: &'a Did,
        files: Option<Digest>,
        image: Option<&'a str>,
        url: Option<&'a str>,
    },
    Approved {
        digest: Digest,
        #[serde(flatten)]
        grant: &'a Grant,
        granted: Vec<String>,
    },
    Rejected {
        digest: Digest,
    },
    /// The owner has gone back to the version that runs.
    Retracted {
        digest: Digest,
    },
    Withdrawn,
    Stopped,
    Released,
    /// Its code is about to run.
    Loading {
        digest: Digest,
    },
    Halted {
        cause: &'a str,
    },
}

pub(super) fn changed(what: &str) -> Refusal {
    let message =
        format!("its {what} on the hub's disk is not what was submitted; submit it again");
    Kind::Failed.refuse("code_changed", message)
}

impl Version {
    /// Its statement, if that is still what the digest names.
    pub(super) fn read(&self) -> Result<Statement> {
        let read = Statement::read(&self.statement).ok();
        let read = read.filter(|(_, digest)| *digest == self.digest);
        read.map(|(statement, _)| statement).ok_or_else(|| changed("statement"))
    }
}

impl Versions {
    pub(super) fn none(closed: Closing) -> Self {
        Self { v: FORMAT, pending: None, approved: None, closed, note: None }
    }
}

impl Record {
    pub(super) async fn all(store: &Store) -> Result<Vec<Arc<Self>>> {
        Ok(store.submissions().await?.into_iter().filter_map(Self::read).map(Arc::new).collect())
    }

    /// A damaged one keeps its name and its revision, and runs nothing.
    fn read(stored: StoredSubmission) -> Option<Self> {
        let StoredSubmission { name, owner, revision, held, versions } = stored;
        let versions = serde_json::from_str::<Versions>(&versions).ok();
        let versions = versions.filter(|versions| versions.v == FORMAT).unwrap_or_else(|| {
            tracing::error!(agent = name, "a submitted agent's record is damaged");
            Versions::none(if held { Closing::Stopped } else { Closing::Released })
        });
        Some(Self { name, owner: owner.parse().ok()?, revision, versions })
    }

    pub(super) fn stored(&self) -> Result<StoredSubmission> {
        Ok(StoredSubmission {
            name: self.name.clone(),
            owner: self.owner.to_string(),
            revision: self.revision,
            held: self.is_held(),
            versions: serde_json::to_string(&self.versions).map_err(Refusal::internal)?,
        })
    }

    pub(super) fn is_held(&self) -> bool {
        self.versions.closed != Closing::Released
    }

    /// The version that is to be served, for as long as its owner's terms cover it.
    pub(crate) fn in_service(&self) -> Option<&Approved> {
        self.versions.approved.as_ref().filter(|approved| approved.service == Service::On)
    }

    /// The versions whose code is on the shelf.
    pub(super) fn kept(&self) -> impl Iterator<Item = &Version> {
        let approved = self.versions.approved.iter().filter(|it| it.service != Service::Withdrawn);
        approved.map(|approved| &approved.version).chain(&self.versions.pending)
    }

    pub(super) fn entry(&self, step: Step<'_>) -> Result<Entry> {
        Event::Submission { agent: &self.name, signer: self.owner.as_str(), step }.entry()
    }

    /// The change that makes this the record.
    pub(super) fn after(self, step: Step<'_>) -> Result<Option<Edit>> {
        Ok(Some(Edit { entry: Some(self.entry(step)?), record: self, code: None }))
    }
}

//! What the operator does with a submitted agent: approve, reject, stop, and release its name.

use std::sync::Arc;

use chrono::Utc;
use lazaret_image::Digest;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::record::{Approved, Closing, Service, Version, Versions};
use super::{Book, Decision, Edit, Listed, Record, Step, Submissions};
use crate::agents::Residents;
use crate::config::Config;
use crate::refusal::{Kind, Refusal, Result};

const LONGEST_NOTE: usize = 1000;

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Rejection {
    #[schemars(with = "String")]
    pub(crate) digest: Digest,
    pub(crate) note: Option<String>,
}

pub(super) fn no_such_version(name: &str, digest: Digest) -> Refusal {
    let message = format!(
        "`{name}` has no version {digest} to decide on, and its owner may have sent another; \
         look again with `lazaret agent show {name}`"
    );
    Kind::Failed.refuse("digest_mismatch", message)
}

impl Record {
    /// The pending version, or the approved one for another grant, if it has this digest.
    fn take_for_approval(&mut self, digest: Digest) -> Result<Version> {
        let Versions { pending, approved, .. } = &mut self.versions;
        let again = approved.as_ref().filter(|approved| {
            approved.version.digest == digest
                && matches!(approved.service, Service::On | Service::Stopped)
        });
        (pending.take_if(|pending| pending.digest == digest))
            .or(again.map(|approved| approved.version.clone()))
            .ok_or_else(|| no_such_version(&self.name, digest))
    }
}

impl Submissions {
    /// Returns once a serving hub has loaded the agent, or failed to.
    pub(crate) async fn approve(
        self: &Arc<Self>,
        name: &str,
        Decision { digest, grant, afresh }: Decision,
        (config, residents): (Arc<Config>, Arc<Residents>),
    ) -> Result<Listed> {
        let approve = move |this: &Self, mut record: Record| {
            let version = record.take_for_approval(digest)?;
            this.admission.covers(&record.owner, &record.name, version.submitted)?;
            let (asked, earlier) = (version.read()?.manifest, record.versions.approved.take());
            let grant =
                grant.settle(&asked, earlier.as_ref().filter(|_| !afresh).map(|it| &it.grant))?;
            grant.apply(&asked, &config)?;
            if earlier.is_none() {
                check_unused(&record.name, &residents)?;
            }
            let (at, service) = (Utc::now(), Service::On);
            record.versions.approved =
                Some(Approved { version, grant: grant.clone(), at, service });
            record.versions.note = None;
            record.after(Step::Approved {
                digest,
                granted: grant.narrow(&asked).grantable(),
                grant: &grant,
            })
        };
        self.decide(name, approve).await?;
        self.loaded(Some(name)).await;
        Ok(self.listed(self.now().holder(name)?))
    }

    pub(crate) async fn reject(
        self: &Arc<Self>,
        name: &str,
        Rejection { digest, note }: Rejection,
    ) -> Result<Listed> {
        if note.as_ref().is_some_and(|note| note.len() > LONGEST_NOTE) {
            return Err(Refusal::invalid_params(format!(
                "a note has at most {LONGEST_NOTE} bytes"
            )));
        }
        let reject = move |_: &Self, mut record: Record| {
            if record.versions.pending.take_if(|pending| pending.digest == digest).is_none() {
                return Err(no_such_version(&record.name, digest));
            }
            (record.versions.closed, record.versions.note) = (Closing::Rejected, note);
            record.after(Step::Rejected { digest })
        };
        self.decide(name, reject).await
    }

    pub(crate) async fn stop(self: &Arc<Self>, name: &str) -> Result<Listed> {
        let stop = |_: &Self, mut record: Record| {
            let versions = &mut record.versions;
            let Some(approved) = versions.approved.as_mut().filter(|it| it.service == Service::On)
            else {
                return Ok(None);
            };
            (approved.service, versions.closed) = (Service::Stopped, Closing::Stopped);
            record.after(Step::Stopped)
        };
        self.decide(name, stop).await
    }

    /// Stops it, drops its code and its sandboxes, and frees its name for the configuration or another
    /// partner.
    pub(crate) async fn release(
        self: &Arc<Self>,
        name: &str,
        residents: &Arc<Residents>,
    ) -> Result<Listed> {
        self.stop(name).await?;
        // A name that was never approved may be the configuration's by now, with its sandboxes.
        if self.now().holder(name)?.versions.approved.is_some() {
            let own = residents.list().into_iter().filter(|sandbox| sandbox.agent == name);
            for sandbox in own.filter(|sandbox| sandbox.kind != "command") {
                let deleted = residents.delete(&sandbox.name, None).await;
                // One that was running may have gone with the stop.
                if residents.list().iter().any(|left| left.name == sandbox.name) {
                    deleted?;
                }
            }
        }
        let release = |_: &Self, record: Record| {
            Record { versions: Versions::none(Closing::Released), ..record }.after(Step::Released)
        };
        self.decide(name, release).await
    }

    async fn decide(
        self: &Arc<Self>,
        name: &str,
        decide: impl FnOnce(&Self, Record) -> Result<Option<Edit>> + Send + 'static,
    ) -> Result<Listed> {
        let owner = self.now().holder(name)?.owner.clone();
        let wanted = name.to_owned();
        self.change(move |this, book: &Book| decide(this, Record::clone(book.holder(&wanted)?)))
            .await?;
        let book = self.now();
        let record =
            book.records.iter().find(|record| record.name == name && record.owner == owner);
        record.map(|record| self.listed(record)).ok_or_else(|| super::unknown(name))
    }
}

/// A sandbox is saved under its agent's name, so a new holder's code would wake up in it.
fn check_unused(name: &str, residents: &Residents) -> Result<()> {
    if residents.list().iter().all(|sandbox| sandbox.agent != name) {
        return Ok(());
    }
    let message = format!(
        "an earlier agent named `{name}` has left sandboxes, whose data this one would get; \
         remove them with `lazaret sandbox delete`"
    );
    Err(Kind::Failed.refuse("name_in_use", message))
}

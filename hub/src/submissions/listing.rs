//! Where each submitted agent stands, for the operator and for its owner.

use std::collections::BTreeSet;

use lazaret_identity::Did;
use lazaret_image::Digest;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::record::{Closing, Service};
use super::{Record, Submissions};
use crate::refusal::Refusal;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "SubmissionState")]
pub(crate) enum State {
    Pending,
    /// No hub is serving, or it has yet to load this version.
    Approved,
    Running,
    Failed,
    /// Its owner's terms do not cover it.
    Suspended,
    Rejected,
    Withdrawn,
    Stopped,
    Released,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Submission")]
pub(crate) struct Listed {
    pub(crate) name: String,
    #[schemars(with = "String")]
    pub(crate) signer: Did,
    pub(crate) state: State,
    /// That of the last statement.
    pub(crate) revision: u32,
    /// The version that may run, or that the operator has stopped.
    #[schemars(with = "Option<String>")]
    pub(crate) approved: Option<Digest>,
    #[schemars(with = "Option<String>")]
    pub(crate) pending: Option<Digest>,
    /// What that approved version asked for and was not given.
    pub(crate) withheld: BTreeSet<String>,
    pub(crate) note: Option<String>,
    /// Why it has failed or is suspended.
    pub(crate) problem: Option<Problem>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Problem {
    pub(crate) code: String,
    pub(crate) message: String,
}

/// One partner's agents.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Holdings {
    pub(crate) agents: Vec<Listed>,
    /// The bytes of a statement and its archive together.
    pub(crate) largest: u64,
}

impl Listed {
    /// Why a load failed can name the hub's files, hosts and tables, so the owner gets only the code.
    pub(super) fn for_owner(mut self) -> Self {
        if let Some(problem) = self.problem.as_mut().filter(|_| self.state == State::Failed) {
            problem.message =
                "it does not load; see `lazaret agent logs`, or ask the operator".into();
        }
        self
    }
}

impl Submissions {
    pub(crate) fn list(&self) -> Vec<Listed> {
        let mut all: Vec<_> = self.now().records.iter().map(|record| self.listed(record)).collect();
        all.sort_by(|a, b| a.name.cmp(&b.name));
        all
    }

    pub(super) fn listed(&self, record: &Record) -> Listed {
        let (versions, (state, problem)) = (&record.versions, self.state(record));
        let approved = versions.approved.as_ref();
        let approved = approved.filter(|it| matches!(it.service, Service::On | Service::Stopped));
        Listed {
            name: record.name.clone(),
            signer: record.owner.clone(),
            state,
            revision: record.revision,
            approved: approved.map(|approved| approved.version.digest),
            pending: versions.pending.as_ref().map(|pending| pending.digest),
            withheld: approved.map(|approved| approved.grant.withheld.clone()).unwrap_or_default(),
            note: versions.note.clone(),
            problem: problem.map(|why| Problem { code: why.code.into(), message: why.message }),
        }
    }

    fn state(&self, record: &Record) -> (State, Option<Refusal>) {
        let covered = |version: &super::record::Version| {
            self.admission.covers(&record.owner, &record.name, version.submitted)
        };
        let approved = record.in_service().map(|approved| &approved.version);
        let pending = record.versions.pending.as_ref();
        match (approved.map(covered), pending.map(covered)) {
            (Some(Ok(_)), _) => {}
            (_, Some(Ok(_))) => return (State::Pending, None),
            (Some(Err(why)), _) | (_, Some(Err(why))) => return (State::Suspended, Some(why)),
            (None, None) => {
                let state = match record.versions.closed {
                    Closing::Rejected => State::Rejected,
                    Closing::Withdrawn => State::Withdrawn,
                    Closing::Stopped => State::Stopped,
                    Closing::Released => State::Released,
                };
                return (state, None);
            }
        }
        let reports = self.reports.borrow();
        match reports.as_ref().and_then(|reports| reports.agents.get(&record.name)) {
            Some(report) if report.serving == approved.map(|it| it.digest) => {
                (State::Running, None)
            }
            Some(report) if report.failure.is_some() => (State::Failed, report.failure.clone()),
            _ => (State::Approved, None),
        }
    }
}

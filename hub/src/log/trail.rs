//! Dates and salts an event, and ties it to its task.

use std::cell::RefCell;
use std::sync::Arc;

use chrono::{SecondsFormat, Utc};
use lazaret_provenance::delegation::Terms;
use lazaret_provenance::{Entry, Hash, Salt};
use serde::{Deserialize, Serialize};

use super::Event;
use crate::refusal::{Refusal, Result};

#[derive(Serialize)]
struct Envelope<'a, E> {
    v: u32,
    time: String,
    #[serde(flatten)]
    event: &'a E,
    #[serde(skip_serializing_if = "Option::is_none")]
    task: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    parent: Option<Hash>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    simulated: bool,
}

pub(crate) fn new_salt() -> Result<Salt> {
    thread_local! {
        /// Asking for sixteen costs hardly more than asking for one.
        static SPARE: RefCell<Vec<[u8; 16]>> = const { RefCell::new(Vec::new()) };
    }
    SPARE.with_borrow_mut(|spare| {
        loop {
            if let Some(salt) = spare.pop() {
                return Ok(Salt(salt));
            }
            let bytes = lazaret_identity::random::<256>().map_err(Refusal::internal)?;
            spare.extend(bytes.as_chunks::<16>().0);
        }
    })
}

impl Event<'_> {
    pub(crate) fn entry(&self) -> Result<Entry> {
        self.entry_for(None, None, false)
    }

    /// `simulated` marks an entry that rests on simulated hardware.
    pub(crate) fn entry_for(
        &self,
        task: Option<&str>,
        parent: Option<Hash>,
        simulated: bool,
    ) -> Result<Entry> {
        self.count(simulated);
        seal(self, task, parent, simulated)
    }

    /// Every appraisal is logged, whoever made it, so this is where they are counted.
    fn count(&self, simulated: bool) {
        let (of, platform, verdict) = match self {
            Self::Appraisal { platform, verdict, .. } => ("caller", platform, verdict),
            Self::AgentAppraisal { platform, verdict, .. } => ("agent", platform, verdict),
            Self::GuestAppraisal { platform, verdict, .. } => ("guest", platform, verdict),
            _ => return,
        };
        crate::telemetry::metrics::appraised(of, platform, verdict, simulated);
    }
}

/// `event` must name its `kind`.
pub(super) fn seal(
    event: &impl Serialize,
    task: Option<&str>,
    parent: Option<Hash>,
    simulated: bool,
) -> Result<Entry> {
    let time = Utc::now().to_rfc3339_opts(SecondsFormat::Micros, true);
    let envelope = Envelope { v: 1, time, event, task, parent, simulated };
    let text = serde_json::to_string(&envelope).map_err(Refusal::internal)?;
    Ok(Entry { salt: new_salt()?, text })
}

/// Ties a task's later entries to its admission.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Trail {
    pub(crate) task: String,
    pub(crate) admission: Hash,
    pub(crate) salt: Salt,
    /// That of its task on another hub. Neither tells anything of the other.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) peer_salt: Option<Salt>,
    pub(crate) simulated: bool,
    /// Set if it has been handed down, or may hand down in turn.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) terms: Option<Arc<Terms>>,
}

impl Trail {
    pub(crate) fn entry(&self, event: &Event<'_>) -> Result<Entry> {
        event.entry_for(Some(&self.task), Some(self.admission), self.simulated)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_salt_is_given_twice() {
        let salts = (0..100).map(|_| super::new_salt().unwrap().0);
        assert_eq!(salts.collect::<std::collections::HashSet<_>>().len(), 100);
    }
}

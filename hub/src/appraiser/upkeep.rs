//! Refreshes collateral in the background, and warns the operator of what is about to run out.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use chrono::{TimeDelta, Utc};
use lazaret_attestation::Appraisal;
use lazaret_attestation::vendor::Key;
use tokio::time::Instant;

use super::{Appraiser, Case};
use crate::admission::Changes;
use crate::config::Config;
use crate::locked::Locked;
use crate::refusal::Result;

const LOOK: Duration = Duration::from_secs(60);
const REPEAT: Duration = Duration::from_hours(24);
const NOTICE: TimeDelta = TimeDelta::days(14);
const MOST_WARNINGS: usize = 4096;

/// When each warning was last given.
#[derive(Debug, Default)]
pub(super) struct Warned(Mutex<HashMap<String, Instant>>);

impl Warned {
    pub(super) fn give(&self, warning: String) {
        let mut given = self.0.locked();
        given.retain(|_, at| at.elapsed() < REPEAT);
        if given.len() < MOST_WARNINGS && !given.contains_key(&warning) {
            tracing::warn!("{}", crate::text::harmless(&warning));
            given.insert(warning, Instant::now());
        }
    }
}

impl Appraiser {
    /// Runs for as long as it is polled.
    pub(crate) async fn keep_up(self: Arc<Self>, mut changes: Changes) {
        loop {
            let config = changes.borrow_and_update().clone();
            if config.tee.is_some() || config.policies().next().is_some() {
                // The store reports its own failures, and the next round tries again.
                let _ = self.look(&config).await;
            }
            let pause = LOOK.min(config.collateral.refresh.0);
            if matches!(tokio::time::timeout(pause, changes.changed()).await, Ok(Err(_))) {
                return;
            }
        }
    }

    async fn look(self: &Arc<Self>, config: &Config) -> Result<()> {
        let (shelf, vendors, now) = (self.shelf().await?, self.vendors(), Utc::now());
        let fetchable =
            |key: &Key| vendors.as_ref().is_some_and(|vendors| vendors.url(key).is_some());
        let due = |(key, held): (&Key, &super::shelf::Held)| {
            (fetchable(key) && held.is_due(config.collateral.refresh.0, now)).then(|| key.clone())
        };
        let due: Vec<_> = shelf.all().iter().filter_map(due).collect();
        for key in due {
            if let Err(refusal) = self.fetch(&key, None).await {
                let until =
                    shelf.get(&key).map(|item| item.expires().to_string()).unwrap_or_default();
                let cause = refusal.message.split(" asks for a pause").next().unwrap_or_default();
                self.warned.give(format!("{cause}; the hub's copy counts until {until}"));
            }
        }
        for listed in self.list().await?.iter().filter(|listed| listed.status.starts_with("expir"))
        {
            let (key, status, expires) = (&listed.key, &listed.status, listed.expires);
            self.warned.give(format!(
                "the collateral {key} is {status}: it counts until {expires}, and there is no newer"
            ));
        }
        for (name, policy) in config.policies() {
            for deadline in
                policy.deadlines().iter().filter(|it| (now..now + NOTICE).contains(&it.at))
            {
                self.warned.give(format!(
                    "in the policy `{name}`, {} ends at {}",
                    deadline.description, deadline.at
                ));
            }
        }
        Ok(())
    }

    /// Passes on what an accepted appraisal rests on that will not last, such as a grace period.
    pub(super) fn warn_of(&self, case: &Case, appraisal: &Appraisal) {
        for warning in appraisal.warnings() {
            self.warned.give(format!("evidence of {} was accepted, but {warning}", case.partner));
        }
    }
}

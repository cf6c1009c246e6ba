//! Logs what was refused.

use lazaret_broker::{Verdict, Veto};
use tokio_util::sync::DropGuard;

use super::{Aim, Occupants};
use crate::log::{Attempt, Governed};
use crate::refusal::{Kind, Refusal, Result};
use crate::store::Intent;

#[derive(Debug)]
pub(crate) struct Denied {
    pub(crate) veto: Veto,
    /// Its rule and its class, if it got as far as those.
    pub(crate) found: Option<Box<(Option<String>, Governed)>>,
    /// Ends the task once this has been logged, or given up.
    pub(super) ends_task: Option<DropGuard>,
}

impl From<Veto> for Denied {
    fn from(veto: Veto) -> Self {
        Self { veto, found: None, ends_task: None }
    }
}

impl From<Refusal> for Denied {
    fn from(refusal: Refusal) -> Self {
        veto(refusal).into()
    }
}

/// A refusal as an agent meets it. The hub's own faults are no denial.
pub(super) fn veto(Refusal { kind, code, message, .. }: Refusal) -> Veto {
    match kind {
        Kind::Busy | Kind::Internal => Veto::record_failed(),
        Kind::Quota => Veto::new(code, message).with_status(http::StatusCode::TOO_MANY_REQUESTS),
        _ => Veto::new(code, message),
    }
}

impl Denied {
    pub(crate) async fn log(
        &mut self,
        occupants: &Occupants,
        sandbox: Option<&str>,
        (aim, secrets): (&Aim, &[String]),
    ) -> Result<()> {
        let _ends_task = self.ends_task.take();
        let (rule, governed) = self.found.as_ref().map(|found| (&found.0, &found.1)).unzip();
        let attempt = Attempt {
            method: aim.method(),
            url: &aim.url(),
            verdict: Verdict::Deny,
            code: self.veto.code(),
            rule: rule.and_then(Option::as_deref),
            secrets,
            governed,
        };
        occupants.log_denial(sandbox, &attempt).await
    }
}

impl Occupants {
    pub(crate) async fn log_denial(
        &self,
        sandbox: Option<&str>,
        attempt: &Attempt<'_>,
    ) -> Result<()> {
        let refuse = |why| Kind::Forbidden.refuse("not_logged", why);
        if !self.tolerates_denial() {
            return Err(refuse("the sandbox has been denied too often"));
        }
        let tasks = self.all();
        let first = tasks.first().ok_or_else(|| refuse("the sandbox has no live task"))?;
        first.report_denial(attempt);
        let entry = attempt.entry(sandbox, &first.trail, tasks.iter().map(|task| &task.trail))?;
        // With the backlog, which may hold the verdict of the hook that denied it.
        first.governor.commit(Some(Intent::of(entry))).await.map(drop)
    }
}

//! Holds something until an operator has said yes or no.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use chrono::Utc;
use lazaret_provenance::Hash;
use serde_json::{Value, json};

use super::{Governor, Mandate};
use crate::config::Config;
use crate::log::Trail;
use crate::refusal::{Kind, Refusal, Result};
use crate::store::{Approval, Consent, Summary};
use crate::text;

/// How many approvals a task may have that were not spent, so that it cannot wear an operator down.
const MOST_UNSPENT: u32 = 16;
const WEBHOOK_DEADLINE: Duration = Duration::from_secs(15);
const SLOWEST_RETRY: Duration = Duration::from_mins(5);

/// What an operator is asked.
#[derive(Debug)]
pub(super) struct Question {
    /// Of all that an answer covers.
    pub(super) digest: Hash,
    pub(super) summary: Summary,
    pub(super) shown: Value,
}

fn place(id: &str) -> String {
    format!("approval {id}")
}

fn unknown(id: &str) -> Refusal {
    let message = format!("there is no approval {}; see `lazaret approval list`", text::quote(id));
    Kind::NotFound.refuse("unknown_approval", message)
}

impl Governor {
    /// The approval that stands for a question, which is stored now if there is none.
    pub(super) async fn put_to_operator(
        &self,
        config: &Config,
        trail: Option<&Trail>,
        Question { digest, summary, shown }: Question,
    ) -> Result<Approval> {
        let id = hex::encode(lazaret_identity::random::<8>().map_err(Refusal::internal)?);
        let created = Utc::now();
        let sealed = self.secrets.vault.seal(&place(&id), shown.to_string().as_bytes())?;
        let new = Approval {
            id,
            task: trail.map(|trail| trail.task.clone()),
            state: Consent::Pending,
            created,
            expires: created + config.approvals.expires.0,
            note: None,
            summary,
            announced: false,
            trail: trail.cloned(),
        };
        self.store.request_approval(new, digest, sealed, MOST_UNSPENT).await?.ok_or_else(|| {
            let message = format!("{MOST_UNSPENT} approvals have been asked for and not used");
            Kind::Quota.refuse("too_many_approvals", message)
        })
    }

    /// Returns it once it is no longer pending.
    async fn answer_to(&self, id: &str) -> Result<Approval> {
        let mut answered = self.answered.subscribe();
        loop {
            let Ok(approval) = self.store.approval(id).await else {
                // It has been stored, and is there to be answered when the database is back.
                tokio::time::sleep(Duration::from_secs(1)).await;
                continue;
            };
            let approval = approval.ok_or_else(|| unknown(id))?;
            if approval.state != Consent::Pending {
                return Ok(approval);
            }
            match (approval.expires - Utc::now()).to_std() {
                Ok(left) => drop(tokio::time::timeout(left, answered.changed()).await),
                Err(_) => self.store.close_stale_approvals().await?,
            }
        }
    }

    /// Tells the operators of an approval until that has worked, and returns once it is answered.
    pub(super) async fn see_through(&self, config: &Config, approval: &Approval) {
        let Summary { what, reason, .. } = &approval.summary;
        tracing::warn!(approval = approval.id, ?what, ?reason, "an approval is waiting");
        let announce = async {
            let mut pause = Duration::from_secs(1);
            while let Some(url) = config.approvals.webhook.as_ref().filter(|_| !approval.announced)
            {
                let event = json!({ "v": 1, "event": "approval_requested", "approval": approval });
                let credential = config.approvals.credential.as_ref();
                let posted = self.post(config, url, credential, event.to_string().into());
                match tokio::time::timeout(WEBHOOK_DEADLINE, posted).await {
                    Ok(Ok(_)) if self.store.mark_announced(&approval.id).await.is_ok() => break,
                    Ok(Err(cause)) => tracing::warn!("an approval was not announced: {cause}"),
                    _ => tracing::warn!("an approval was not announced in time"),
                }
                tokio::time::sleep(pause).await;
                pause = SLOWEST_RETRY.min(pause * 2);
            }
            std::future::pending::<()>().await;
        };
        tokio::select! {
            _ = self.answer_to(&approval.id) => {}
            () = announce => {}
        }
    }

    pub(crate) async fn answer(
        &self,
        id: &str,
        state: Consent,
        note: Option<String>,
    ) -> Result<Approval> {
        let answer = self.store.answer_approval(id.into(), state, note).await?;
        self.reconsider_approvals();
        match answer.ok_or_else(|| unknown(id))? {
            (approval, true) => Ok(approval),
            (approval, false) => {
                let message = format!(
                    "that approval is {}",
                    json!(approval.state).as_str().unwrap_or_default()
                );
                Err(Kind::Failed.refuse("approval_closed", message))
            }
        }
    }

    /// An approval, and for as long as it is open exactly what it is for.
    pub(crate) async fn show(&self, id: &str) -> Result<(Approval, Option<Value>)> {
        self.store.close_stale_approvals().await?;
        let approval = self.store.approval(id).await?.ok_or_else(|| unknown(id))?;
        let Some(sealed) = self.store.held_request(id).await? else { return Ok((approval, None)) };
        let text = self.secrets.vault.unseal(&place(id), &sealed)?;
        Ok((approval, Some(serde_json::from_slice(&text).map_err(Refusal::internal)?)))
    }
}

impl Approval {
    /// Its id, unless it has been refused.
    pub(super) fn granted(self) -> Result<String> {
        let note = self.note.map(|note| format!(": {note}")).unwrap_or_default();
        let (code, message) = match self.state {
            Consent::Approved | Consent::Spent => return Ok(self.id),
            Consent::Rejected => ("approval_rejected", format!("an operator rejected this{note}")),
            Consent::Pending => (
                "approval_pending",
                format!("{}; see `lazaret approval show {}`", self.summary.reason, self.id),
            ),
            Consent::Expired | Consent::Void => {
                ("approval_expired", "no operator approved this in time".into())
            }
        };
        Err(Kind::Forbidden.refuse(code, message))
    }
}

pub(super) fn used_up() -> Refusal {
    Kind::Forbidden
        .refuse("approval_used", "its approval has just been spent, withdrawn or has expired")
}

impl Mandate {
    /// Waits for a yes, and returns the approval that is then to be spent. The task stays held even
    /// if this is dropped, so the same question asked again finds the same approval.
    pub(super) async fn ask(self: &Arc<Self>, question: Question) -> Result<String> {
        self.has_acted.store(true, Ordering::Relaxed);
        let this = self.clone();
        let asking = tokio::spawn(async move {
            let (config, governor) = (this.rulebook.now(), this.governor.clone());
            let approval = governor.put_to_operator(&config, Some(&this.trail), question).await?;
            let id = approval.id.clone();
            if approval.state == Consent::Pending
                && this.held.send_if_modified(|held| held.insert(id.clone()))
            {
                tokio::spawn(async move {
                    // The tasks above it are waiting too.
                    let (id, since) = (&approval.id, tokio::time::Instant::now());
                    for above in this.lineage().skip(1) {
                        above.held.send_if_modified(|held| held.insert(id.clone()));
                    }
                    this.ended.run_until_cancelled(governor.see_through(&config, &approval)).await;
                    for task in this.lineage() {
                        task.extend_clock(since.elapsed());
                        task.held.send_if_modified(|held| held.remove(id));
                    }
                });
            }
            Ok::<_, Refusal>(id)
        });
        let id = asking.await.map_err(Refusal::internal)??;
        let answer = self.ended.run_until_cancelled(self.governor.answer_to(&id)).await;
        let id = answer.ok_or_else(ended)??.granted()?;
        // A caller can be revoked while its request waits.
        if !self.pass.is_anonymous() {
            let (config, agent) = (self.rulebook.now(), &self.scope.agent);
            let hearing = self.governor.admission.hearing(&config, agent, &self.pass).await?;
            if hearing == crate::admission::Hearing::Nothing {
                return Err(Kind::Forbidden
                    .refuse("caller_revoked", "the task's caller has lost this agent"));
            }
        }
        Ok(id)
    }

    /// The same for something that needs no commit of its own to spend it in.
    pub(super) async fn ask_and_spend(self: &Arc<Self>, question: Question) -> Result<()> {
        let id = self.ask(question).await?;
        self.governor.store.spend_approval(id).await?.then_some(()).ok_or_else(used_up)
    }

    pub(super) fn summary(&self, what: String, code: &str, reason: String) -> Summary {
        Summary {
            agent: Some(self.scope.agent.clone()),
            partner: Some(self.partner().into()),
            what,
            effect: None,
            labels: self.labels().into_iter().collect(),
            code: code.into(),
            reason,
        }
    }
}

pub(super) fn ended() -> Refusal {
    Kind::Forbidden.refuse("task_ended", "the task has ended")
}

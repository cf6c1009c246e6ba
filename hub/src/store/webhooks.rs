//! Tasks' webhooks, and the outbox of notifications that are owed to them.

use chrono::{DateTime, Utc};
use lazaret_provenance::Entry;
use serde::{Deserialize, Serialize};

use super::sql::{self, Db, query};
use super::writer::{Reach, Writing};
use super::{Scope, Store, decode};
use crate::log::Trail;
use crate::refusal::{Kind, Refusal, Result};

const MOST_WEBHOOKS: i64 = 10;

/// A push configuration. It holds the caller's credentials, so it is stored only sealed.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct SealedWebhook {
    pub(crate) id: String,
    pub(crate) sealed: Vec<u8>,
}

/// The oldest notification that one webhook is owed.
#[derive(Debug)]
pub(crate) struct Owed {
    pub(crate) number: i64,
    pub(crate) scope: Scope,
    pub(crate) trail: Trail,
    pub(crate) webhook: SealedWebhook,
    /// The position of the artifact to announce, or else the event itself.
    pub(crate) artifact: Option<u32>,
    pub(crate) event: Option<String>,
    pub(crate) attempts: u32,
}

pub(super) fn too_many() -> Refusal {
    Kind::InvalidParams.refuse(
        "too_many_webhooks",
        format!("a task has at most {MOST_WEBHOOKS} push configurations"),
    )
}

pub(super) async fn has_room(
    db: &mut Db,
    task: &str,
    webhook: &SealedWebhook,
) -> sql::Result<bool> {
    let others = "SELECT count(*) FROM webhooks WHERE task = ? AND id != ?";
    Ok(db.first(query(others, (task, &webhook.id))).await? < Some(MOST_WEBHOOKS))
}

pub(super) async fn insert(db: &mut Db, task: &str, webhook: &SealedWebhook) -> sql::Result<()> {
    let put =
        "INSERT INTO webhooks VALUES (?1, ?2, ?3) ON CONFLICT (task, id) DO UPDATE SET sealed = ?3";
    db.run(query(put, (task, &webhook.id, &webhook.sealed[..]))).await?;
    db.run(query("UPDATE tasks SET has_webhooks = 1 WHERE id = ?", (task,))).await.map(drop)
}

/// Owes the artifacts and then the event to one webhook of a task, or to all of them.
pub(super) async fn enqueue(
    db: &mut Db,
    task: &str,
    only: Option<&str>,
    artifacts: Vec<i64>,
    event: &str,
) -> sql::Result<()> {
    for artifact in artifacts.into_iter().map(Some).chain([None]) {
        let owe = "INSERT INTO outbox (task, webhook, artifact, event, attempts, due_at)
                   SELECT task, id, ?, ?, 0, 0 FROM webhooks WHERE task = ? AND id = coalesce(?, id)";
        db.run(query(owe, (artifact, artifact.is_none().then_some(event), task, only))).await?;
    }
    Ok(())
}

impl Store {
    /// Sets a webhook of a task. If the task has already ended, the webhook is owed that news, once.
    pub(crate) async fn set_webhook(&self, task: String, webhook: SealedWebhook) -> Result<()> {
        let set = self.writer.write(Reach::Cluster, move |Writing { db, .. }| {
            Box::pin(async move {
                // A change, so that another replica cannot end the task between this and the commit.
                let hold = "UPDATE tasks SET has_webhooks = 1 WHERE id = ? RETURNING head, ended";
                let Some((head, ended)) = db.first::<(String, bool)>(query(hold, (&task,))).await?
                else {
                    return Ok(Err(crate::tasks::not_found(&task)));
                };
                if !has_room(db, &task, &webhook).await? {
                    return Ok(Err(too_many()));
                }
                insert(db, &task, &webhook).await?;
                let owed = "SELECT 1 FROM outbox WHERE task = ? AND webhook = ?";
                if ended && db.first::<i64>(query(owed, (&task, &webhook.id))).await?.is_none() {
                    let event = format!("{{\"task\":{head}}}");
                    enqueue(db, &task, Some(&webhook.id), Vec::new(), &event).await?;
                }
                Ok(Ok(()))
            })
        });
        set.await?.inspect(|()| self.queued.notify_one())
    }

    pub(crate) async fn webhooks(&self, task: &str) -> Result<Vec<SealedWebhook>> {
        let rows = query("SELECT id, sealed FROM webhooks WHERE task = ? ORDER BY id", (task,));
        let rows = self.readers.all(rows).await?;
        Ok(rows.into_iter().map(|(id, sealed)| SealedWebhook { id, sealed }).collect())
    }

    /// Deletes a webhook, with whatever it is still owed.
    pub(crate) async fn delete_webhook(&self, task: String, id: String) -> Result<()> {
        let delete = query("DELETE FROM webhooks WHERE task = ? AND id = ?", (task, id));
        self.change_all(Reach::Cluster, vec![delete], None).await.map(drop)
    }

    /// Returns after this hub has queued a notification, or at once if it has since the last call.
    pub(crate) async fn notification_queued(&self) {
        self.queued.notified().await;
    }

    /// Selects the notifications that no other replica is delivering, with this one as `?1`.
    fn deliverable(&self) -> &'static str {
        match self.is_shared() {
            true => "outbox.replica NOT IN (SELECT id FROM replicas WHERE id != ?1)",
            false => "outbox.replica = ?1",
        }
    }

    /// The number, partner and due time of each webhook's oldest notification, soonest first.
    pub(crate) async fn outbox_heads(
        &self,
        most_per_partner: u32,
    ) -> Result<Vec<(i64, String, DateTime<Utc>)>> {
        let heads = format!(
            "SELECT number, partner, due_at FROM (
                 SELECT outbox.number, coalesce(partner, '') AS partner, due_at,
                        row_number() OVER (PARTITION BY partner ORDER BY due_at) AS place
                 FROM outbox JOIN tasks ON tasks.id = outbox.task
                 WHERE outbox.number IN (SELECT min(number) FROM outbox GROUP BY task, webhook) AND {}
             ) AS it WHERE place <= ?2 ORDER BY due_at",
            self.deliverable()
        );
        Ok(self.readers.all(query(heads, (self.replica(), most_per_partner))).await?)
    }

    /// `None` if it is no longer owed, or another replica has taken it first.
    pub(crate) async fn take_owed(&self, number: i64) -> Result<Option<Owed>> {
        if self.is_shared() {
            let take = format!(
                "UPDATE outbox SET replica = ?1 WHERE number IN (
                     SELECT number FROM outbox WHERE number = ?2 AND {} FOR UPDATE SKIP LOCKED
                 )",
                self.deliverable()
            );
            let take = query(take, (self.replica(), number));
            if !self.change_all(Reach::Own, vec![take], None).await? {
                return Ok(None);
            }
        }
        let find = "SELECT owner, agent, trail, webhook, sealed, artifact, event, attempts
                    FROM outbox JOIN tasks ON tasks.id = outbox.task
                         JOIN webhooks ON (webhooks.task, webhooks.id) = (outbox.task, webhook)
                    WHERE outbox.number = ?";
        let row: Option<(_, _, String, _, _, _, _, _)> =
            self.readers.first(query(find, (number,))).await?;
        let Some((owner, agent, trail, id, sealed, artifact, event, attempts)) = row else {
            return Ok(None);
        };
        let (scope, webhook) = (Scope { owner, agent }, SealedWebhook { id, sealed });
        Ok(Some(Owed { number, scope, trail: decode(&trail)?, webhook, artifact, event, attempts }))
    }

    /// Logs an attempt before it is made, and sets the time of the next in case it fails. With no
    /// entry, the attempt is passed over.
    pub(crate) async fn attempt_notification(
        &self,
        number: i64,
        retry_at: DateTime<Utc>,
        entry: Option<Entry>,
    ) -> Result<()> {
        let attempt = "UPDATE outbox SET attempts = attempts + 1, due_at = ? WHERE number = ?";
        let attempt = query(attempt, (retry_at, number));
        let attempt = self.writer.write(Reach::Own, move |Writing { db, entries }| {
            Box::pin(async move { db.run(attempt).await.map(|_| entries.extend(entry)) })
        });
        attempt.await
    }

    /// Removes a notification and, with `rest`, all that its webhook is owed after it.
    pub(crate) async fn settle_notification(&self, number: i64, rest: bool) -> Result<()> {
        let settle = "DELETE FROM outbox WHERE (?2 = 1 OR number = ?1)
                      AND (task, webhook) = (SELECT task, webhook FROM outbox WHERE number = ?1)";
        self.change_all(Reach::Own, vec![query(settle, (number, rest))], None).await.map(drop)
    }
}

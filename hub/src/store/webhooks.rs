//! Tasks' webhooks, and the outbox of notifications that are owed to them.

use chrono::{DateTime, Utc};
use lazaret_provenance::Entry;
use sqlx::SqliteConnection;

use super::{Scope, Store, decode, log, time};
use crate::log::Trail;
use crate::refusal::{Kind, Refusal, Result};

const MOST_WEBHOOKS: i64 = 10;

/// A push configuration. It holds the caller's credentials, so it is stored only sealed.
#[derive(Debug)]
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
    db: &mut SqliteConnection,
    task: &str,
    webhook: Option<&SealedWebhook>,
) -> sqlx::Result<bool> {
    let others = sqlx::query_scalar("SELECT count(*) FROM webhooks WHERE task = ? AND id IS NOT ?");
    let others: i64 =
        others.bind(task).bind(webhook.map(|webhook| &webhook.id)).fetch_one(db).await?;
    Ok(others < MOST_WEBHOOKS)
}

pub(super) async fn insert(
    db: &mut SqliteConnection,
    task: &str,
    webhook: &SealedWebhook,
) -> sqlx::Result<()> {
    let query = sqlx::query(
        "INSERT INTO webhooks VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET sealed = ?3",
    );
    query.bind(task).bind(&webhook.id).bind(&webhook.sealed).execute(&mut *db).await?;
    sqlx::query("UPDATE tasks SET has_webhooks = 1 WHERE id = ?")
        .bind(task)
        .execute(db)
        .await
        .map(drop)
}

/// Owes the artifacts and then the event to one webhook of a task, or to all of them.
pub(super) async fn enqueue(
    db: &mut SqliteConnection,
    task: &str,
    only: Option<&str>,
    artifacts: Vec<i64>,
    event: &str,
) -> sqlx::Result<()> {
    for artifact in artifacts.into_iter().map(Some).chain([None]) {
        sqlx::query(
            "INSERT INTO outbox (task, webhook, artifact, event, attempts, due_at)
             SELECT task, id, ?, ?, 0, 0 FROM webhooks WHERE task = ? AND id = coalesce(?, id)",
        )
        .bind(artifact)
        .bind(artifact.is_none().then_some(event))
        .bind(task)
        .bind(only)
        .execute(&mut *db)
        .await?;
    }
    Ok(())
}

impl Store {
    /// Sets a webhook of a task. If the task has already ended, the webhook is owed that news, once.
    pub(crate) async fn set_webhook(&self, task: String, webhook: SealedWebhook) -> Result<()> {
        let set = self.writer.write(move |db| {
            Box::pin(async move {
                let head = sqlx::query_as("SELECT head, ended FROM tasks WHERE id = ?").bind(&task);
                let Some((head, ended)): Option<(String, bool)> =
                    head.fetch_optional(&mut *db).await?
                else {
                    return Ok(Err(crate::tasks::not_found(&task)));
                };
                if !has_room(db, &task, Some(&webhook)).await? {
                    return Ok(Err(too_many()));
                }
                insert(db, &task, &webhook).await?;
                let owed = sqlx::query("SELECT 1 FROM outbox WHERE task = ? AND webhook = ?");
                if ended && owed.bind(&task).bind(&webhook.id).fetch_all(&mut *db).await?.is_empty()
                {
                    enqueue(
                        db,
                        &task,
                        Some(&webhook.id),
                        Vec::new(),
                        &format!("{{\"task\":{head}}}"),
                    )
                    .await?;
                }
                Ok(Ok(()))
            })
        });
        set.await?.inspect(|()| self.queued.notify_one())
    }

    pub(crate) async fn webhooks(&self, task: &str) -> Result<Vec<SealedWebhook>> {
        let rows =
            sqlx::query_as("SELECT id, sealed FROM webhooks WHERE task = ? ORDER BY id").bind(task);
        Ok(rows
            .fetch_all(&self.readers)
            .await?
            .into_iter()
            .map(|(id, sealed)| SealedWebhook { id, sealed })
            .collect())
    }

    /// Deletes a webhook, with whatever it is still owed.
    pub(crate) async fn delete_webhook(&self, task: String, id: String) -> Result<()> {
        let query =
            sqlx::query("DELETE FROM webhooks WHERE task = ? AND id = ?").bind(task).bind(id);
        self.writer.write(|db| Box::pin(query.execute(db))).await.map(drop)
    }

    /// Returns after the next notification is queued, or at once if one was since the last call.
    pub(crate) async fn notification_queued(&self) {
        self.queued.notified().await;
    }

    /// The number, partner and due time of each webhook's oldest notification, soonest first.
    pub(crate) async fn outbox_heads(
        &self,
        most_per_partner: u32,
    ) -> Result<Vec<(i64, String, DateTime<Utc>)>> {
        let rows: Vec<(i64, String, i64)> = sqlx::query_as(
            "SELECT number, partner, due_at FROM (
                 SELECT outbox.number, coalesce(partner, '') AS partner, due_at,
                        row_number() OVER (PARTITION BY partner ORDER BY due_at) AS place
                 FROM outbox JOIN tasks ON tasks.id = outbox.task
                 WHERE outbox.number IN (SELECT min(number) FROM outbox GROUP BY task, webhook)
             ) WHERE place <= ? ORDER BY due_at",
        )
        .bind(most_per_partner)
        .fetch_all(&self.readers)
        .await?;
        Ok(rows.into_iter().map(|(number, partner, due)| (number, partner, time(due))).collect())
    }

    pub(crate) async fn owed(&self, number: i64) -> Result<Option<Owed>> {
        type Row = (String, String, String, String, Vec<u8>, Option<u32>, Option<String>, u32);
        let row = sqlx::query_as(
            "SELECT owner, agent, trail, webhook, sealed, artifact, event, attempts
             FROM outbox JOIN tasks ON tasks.id = outbox.task
                  JOIN webhooks ON (webhooks.task, webhooks.id) = (outbox.task, webhook)
             WHERE outbox.number = ?",
        );
        let row: Option<Row> = row.bind(number).fetch_optional(&self.readers).await?;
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
        let attempt = self.writer.write(move |db| {
            Box::pin(async move {
                let query = sqlx::query(
                    "UPDATE outbox SET attempts = attempts + 1, due_at = ? WHERE number = ?",
                );
                query.bind(retry_at.timestamp_micros()).bind(number).execute(&mut *db).await?;
                log::append(db, entry.as_slice()).await
            })
        });
        attempt.await
    }

    /// Removes a notification and, with `rest`, all that its webhook is owed after it.
    pub(crate) async fn settle_notification(&self, number: i64, rest: bool) -> Result<()> {
        let query = sqlx::query(
            "DELETE FROM outbox WHERE (?2 OR number = ?1)
             AND (task, webhook) = (SELECT task, webhook FROM outbox WHERE number = ?1)",
        );
        let query = query.bind(number).bind(rest);
        self.writer.write(|db| Box::pin(query.execute(db))).await.map(drop)
    }
}

//! Writes tasks. Each change commits with its log entries and the notifications that it causes.

use std::collections::HashMap;
use std::sync::Arc;

use a2a::{Artifact, Message, StreamResponse, Task, TaskStatus};
use lazaret_provenance::{Entry, Hash};

use super::sql::{self, Db, Query, query};
use super::tasks::{ARTIFACT, MESSAGE, state_name};
use super::webhooks::{self, SealedWebhook};
use super::writer::{Reach, Writing};
use super::{Allowance, HomeKey, Scope, Store, encode, kept, objects, usage};
use crate::agents::Used;
use crate::log::Trail;
use crate::refusal::{Kind, Refusal, Result};

/// An A2A agent's own names for a task and its context.
#[derive(Debug, Clone, Default)]
pub(crate) struct Counterpart {
    pub(crate) task: Option<String>,
    pub(crate) context: Option<String>,
}

/// What comes with a caller's message.
#[derive(Debug)]
pub(crate) struct Arrival {
    pub(crate) scope: Scope,
    /// The message's id and the hash of its content, where retries are recognised.
    pub(crate) identity: Option<(String, Hash)>,
    pub(crate) webhook: Option<SealedWebhook>,
    /// The signed head of its request. That holds a hash of the body, and so is erased with the task.
    pub(crate) signature: Option<Arc<str>>,
    /// The task that sent it.
    pub(crate) parent: Option<String>,
    /// In a cluster, what keeps its context's later tasks coming to this replica.
    pub(crate) home: Option<HomeKey>,
}

/// A task's new status, the messages and artifacts that changed, and the entries that say so.
#[derive(Debug)]
pub(crate) struct Change {
    id: String,
    context: String,
    state: String,
    ended: bool,
    updated_at: i64,
    head: String,
    pub(crate) counterpart: Counterpart,
    waiting: Option<String>,
    used: Option<String>,
    items: Vec<(&'static str, i64, String)>,
    /// By position, the objects that have taken large artifacts' bodies.
    objects: HashMap<i64, String>,
    /// The length that the history goes back to, and the ids of the message and its webhook.
    taken_back: Option<(i64, String, Option<String>)>,
    /// The event for the task's webhooks.
    announcement: Option<Arc<StreamResponse>>,
    entries: Vec<Entry>,
}

pub(crate) fn id_reused() -> Refusal {
    Kind::InvalidParams.refuse(
        "message_id_reused",
        "this messageId was used for other content; give each message its own",
    )
}

impl Change {
    /// Gives `task` this status.
    pub(crate) fn new(task: &Task, status: &TaskStatus, entries: Vec<Entry>) -> Result<Self> {
        let head = Task {
            id: task.id.clone(),
            context_id: task.context_id.clone(),
            status: status.clone(),
            metadata: task.metadata.clone(),
            history: None,
            artifacts: None,
        };
        Ok(Self {
            state: state_name(&status.state)?,
            ended: status.state.is_terminal(),
            updated_at: status.timestamp.unwrap_or_default().timestamp_micros(),
            head: encode(&head)?,
            id: head.id,
            context: head.context_id,
            counterpart: Counterpart::default(),
            waiting: None,
            used: None,
            items: Vec::new(),
            objects: HashMap::new(),
            taken_back: None,
            announcement: None,
            entries,
        })
    }

    pub(crate) fn set_message(&mut self, position: usize, message: &Message) -> Result<()> {
        self.items.push((MESSAGE, position as i64, encode(message)?));
        Ok(())
    }

    pub(crate) fn set_artifact(&mut self, position: usize, artifact: &Artifact) -> Result<()> {
        self.items.push((ARTIFACT, position as i64, encode(artifact)?));
        Ok(())
    }

    /// Lets the task outlive the hub, until its next change.
    pub(crate) fn set_waiting(&mut self, waiting: &impl serde::Serialize) -> Result<()> {
        self.waiting = Some(encode(waiting)?);
        Ok(())
    }

    pub(crate) fn set_used(&mut self, used: Option<Used>) -> Result<()> {
        self.used = used.as_ref().map(encode).transpose()?;
        Ok(())
    }

    pub(crate) fn take_back(
        &mut self,
        history: usize,
        message_id: String,
        webhook: Option<String>,
    ) {
        self.taken_back = Some((history as i64, message_id, webhook));
    }

    pub(crate) fn announce(&mut self, event: &Arc<StreamResponse>) {
        self.announcement = Some(event.clone());
    }

    fn keep_signature(&mut self, arrival: &Arrival) {
        if let Some(head) = &arrival.signature {
            let position = kept::position(&Hash::of(&[head.as_bytes()]));
            self.items.push((kept::SIGNATURE, position, head.to_string()));
        }
    }

    async fn write_parts(&mut self, writing: &mut Writing<'_>, task: i64) -> sql::Result<()> {
        let db = &mut *writing.db;
        for (kind, position, body) in std::mem::take(&mut self.items) {
            let object = self.objects.get(&position).filter(|_| kind == ARTIFACT);
            let row = || (task, kind, position);
            let mut add = query("INSERT INTO task_items VALUES (?, ?, ?, ", row());
            add.push("?, ?) ON CONFLICT DO NOTHING", (&body, object));
            if db.run(add).await? == 0 {
                let this = "WHERE task = ?1 AND kind = ?2 AND position = ?3";
                let old = db.first(query(format!("SELECT object FROM task_items {this}"), row()));
                if let Some(Some::<String>(old)) = old.await? {
                    db.run(objects::discard(&old, &self.id, false)).await?;
                }
                let mut replace = query("UPDATE task_items SET body = ?4, object = ?5 ", row());
                replace.push(this, (body, object));
                db.run(replace).await?;
            }
            if let Some(object) = object {
                db.run(objects::keep(object)).await?;
            }
        }
        if let Some((history, message_id, webhook)) = self.taken_back.take() {
            let messages = "DELETE FROM task_items WHERE task = ? AND kind = ? AND position >= ?";
            for statement in [
                query(messages, (task, MESSAGE, history)),
                query("DELETE FROM message_ids WHERE task = ? AND id = ?", (&self.id, message_id)),
                query("DELETE FROM webhooks WHERE task = ? AND id = ?", (&self.id, webhook)),
            ] {
                db.run(statement).await?;
            }
        }
        writing.entries.append(&mut self.entries);
        Ok(())
    }
}

impl Arrival {
    /// Records the message's id. False if it has been used, and then nothing else may be written.
    async fn claim(&self, db: &mut Db, task: &str) -> sql::Result<bool> {
        let Some((id, content)) = &self.identity else { return Ok(true) };
        let Scope { owner, agent } = &self.scope;
        let mut claim = query("INSERT INTO message_ids ", (owner, agent, id, *content, task));
        match db.is_shared() {
            // Waiting for another replica's claim could deadlock, at a caller's choosing.
            true => {
                let key = Hash::of(&[owner.as_bytes(), agent.as_bytes(), id.as_bytes()]);
                let locked = "SELECT ?, ?, ?, ?, ? WHERE pg_try_advisory_xact_lock(?)";
                claim.push(locked, (kept::position(&key),));
            }
            false => claim.push("VALUES (?, ?, ?, ?, ?)", ()),
        }
        claim.push(" ON CONFLICT DO NOTHING", ());
        Ok(db.run(claim).await? == 1)
    }
}

/// Ends an `UPDATE` so that it is of one replica's live task. Returns that one's number, and whether
/// it has webhooks.
async fn update_live(
    db: &mut Db,
    mut update: Query,
    id_and_replica: (&str, &str),
) -> sql::Result<Option<(i64, bool)>> {
    if db.is_shared() {
        let live = "WHERE id = ? AND ended = 0 AND replica = ? RETURNING number, has_webhooks";
        update.push(live, id_and_replica);
        return db.first(update).await;
    }
    // For SQLite, `RETURNING` costs several times what another statement does.
    let live = "SELECT number, has_webhooks FROM tasks WHERE id = ? AND ended = 0 AND replica = ?";
    let found = db.first(query(live, id_and_replica)).await?;
    if let Some((number, _)) = found {
        update.push("WHERE number = ?", (number,));
        db.run(update).await?;
    }
    Ok(found)
}

/// In PostgreSQL a trigger does this. In SQLite one would have each change's pages copied first.
async fn count_ended(db: &mut Db, number: i64) -> sql::Result<()> {
    let task = query("SELECT owner, agent, state, partner FROM tasks WHERE number = ?", (number,));
    let count = "INSERT INTO task_counts VALUES (?, ?, ?, '', ?, 1)
                 ON CONFLICT DO UPDATE SET tasks = tasks + 1, partner = coalesce(partner, excluded.partner)";
    for row in db.all::<Vec<sql::Value>>(task).await? {
        db.run(query(count, row)).await?;
    }
    Ok(())
}

impl Store {
    pub(crate) async fn create_task(
        &self,
        partner: Option<String>,
        allowances: Vec<Allowance>,
        trail: &Trail,
        mut change: Change,
        arrival: Arrival,
    ) -> Result<()> {
        change.keep_signature(&arrival);
        let (admission, trail, me) = (trail.admission, encode(trail)?, self.replica().to_owned());
        let create = self.writer.write(Reach::cluster_if(!allowances.is_empty()), move |mut writing| {
            Box::pin(async move {
                let (db, Scope { owner, agent }) = (&mut *writing.db, &arrival.scope);
                if let Some((at, ends)) = usage::exceeded(db, &allowances).await? {
                    return Ok(allowances.get(at).map_or(Ok(()), |it| Err(it.refusal(ends))));
                }
                if !arrival.claim(db, &change.id).await? {
                    return Ok(Err(id_reused()));
                }
                usage::count(db, &allowances).await?;
                let Change { id, context, state, ended, updated_at, head, .. } = &change;
                if let Some(parent) = &arrival.parent {
                    let call = "INSERT INTO calls VALUES (?, ?, ?, ?)";
                    db.run(query(call, (parent, id, agent, admission))).await?;
                }
                if let Some(home) = arrival.home {
                    db.run(home.claim(&me)).await?;
                }
                let insert = query(
                    "INSERT INTO tasks (id, agent, owner, partner, context, state, ended, updated_at,
                                        head, trail, replica, has_webhooks)
                     VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, 0)",
                    (id, agent, owner, partner, context, state, *ended, *updated_at, head, trail, me),
                );
                let number = db.insert_numbered(insert).await?;
                if let Some(webhook) = &arrival.webhook {
                    webhooks::insert(db, id, webhook).await?;
                }
                change.write_parts(&mut writing, number).await.map(Ok)
            })
        });
        create.await?
    }

    /// Changes one of this hub's tasks. One that has ended is left as it is, and can only be ended
    /// again.
    pub(crate) async fn update_task(
        &self,
        mut change: Change,
        arrival: Option<Arrival>,
    ) -> Result<()> {
        arrival.iter().for_each(|arrival| change.keep_signature(arrival));
        for (kind, position, body) in &mut change.items {
            if *kind == ARTIFACT && self.objects.takes(body) {
                let put = Box::pin(self.put_body(&change.id, std::mem::take(body)));
                change.objects.insert(*position, put.await?);
            }
        }
        let me = self.replica().to_owned();
        let update = self.writer.write(Reach::Own, move |mut writing| {
            Box::pin(async move {
                let (db, id) = (&mut *writing.db, change.id.clone());
                if let Some(arrival) = &arrival {
                    if let Some(webhook) = &arrival.webhook
                        && !webhooks::has_room(db, &id, webhook).await?
                    {
                        return Ok(Err(webhooks::too_many()));
                    }
                    if !arrival.claim(db, &id).await? {
                        return Ok(Err(id_reused()));
                    }
                    if let Some(webhook) = &arrival.webhook {
                        webhooks::insert(db, &id, webhook).await?;
                    }
                }
                let Change { state, ended, updated_at, head, waiting, used, counterpart, .. } = &change;
                let mut update = query(
                    "UPDATE tasks SET state = ?, ended = ?, updated_at = ?, head = ?, waiting = ?, used = ?, ",
                    (state, *ended, *updated_at, head, waiting.as_ref(), used.as_ref()),
                );
                update.push(
                    "peer_task = coalesce(?, peer_task), peer_context = coalesce(?, peer_context) ",
                    (counterpart.task.as_ref(), counterpart.context.as_ref()),
                );
                let Some((number, has_webhooks)) = update_live(db, update, (&id, &me)).await? else {
                    return Ok(if *ended { Ok(false) } else { Err(crate::tasks::not_found(&id)) });
                };
                if *ended && !db.is_shared() {
                    count_ended(db, number).await?;
                }
                if let Some(event) = change.announcement.as_ref().filter(|_| has_webhooks) {
                    let artifacts =
                        change.items.iter().filter(|item| item.0 == ARTIFACT).map(|item| item.1);
                    webhooks::enqueue(db, &id, None, artifacts.collect(), &encode(&**event)?).await?;
                }
                change.write_parts(&mut writing, number).await.map(|()| Ok(has_webhooks))
            })
        });
        if update.await?? {
            self.queued.notify_one();
        }
        Ok(())
    }

    /// Forgets a task whose first message its agent refused. Only the change's entries are kept.
    pub(crate) async fn discard_task(&self, change: Change) -> Result<()> {
        let discard = self.writer.write(Reach::Own, move |Writing { db, entries }| {
            Box::pin(async move {
                db.run(query("DELETE FROM message_ids WHERE task = ?", (&change.id,))).await?;
                if db.run(query("DELETE FROM tasks WHERE id = ?", (&change.id,))).await? > 0 {
                    entries.extend(change.entries);
                }
                Ok(())
            })
        });
        discard.await
    }
}

//! Reads tasks. A caller's read takes a [`Scope`], so there is no way to ask for somebody else's.

use a2a::{Artifact, Task, TaskState};
use chrono::{DateTime, Utc};
use lazaret_provenance::receipt::Call;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::sql::{self, Query, query};
use super::{Counterpart, Store, decode, encode};
use crate::log::Trail;
use crate::refusal::Result;

pub(super) const MESSAGE: &str = "message";
pub(super) const ARTIFACT: &str = "artifact";
const IN_SCOPE: &str = "FROM tasks WHERE owner = ? AND agent = ?";
/// The `||` keeps it off the owner's index, which has every task that has ended too.
const LIVE_IN_SCOPE: &str = "FROM tasks WHERE ended = 0 AND owner || '' = ? AND agent = ?";
const SUM: &str = "CAST(coalesce(sum(tasks), 0) AS BIGINT)";
/// With more tasks than this, a partner's or agent's latest are sooner found among everybody's.
const FEW_TASKS: i64 = 8192;

/// One caller's tasks on one agent.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Scope {
    pub(crate) owner: String,
    pub(crate) agent: String,
}

/// Which of a task's long parts to read.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Detail {
    /// The most recent messages to read, or `None` for all.
    pub(crate) history: Option<u32>,
    pub(crate) artifacts: bool,
}

impl Detail {
    pub(crate) const ALL: Self = Self { history: None, artifacts: true };
    pub(crate) const NONE: Self = Self { history: Some(0), artifacts: false };
}

#[derive(Debug, Default)]
pub(crate) struct Filter {
    pub(crate) context: Option<String>,
    pub(crate) state: Option<TaskState>,
    pub(crate) updated_since: Option<DateTime<Utc>>,
    /// The [`StoredTask::cursor`] of the last task on the page before.
    pub(crate) after: Option<(i64, String)>,
}

#[derive(Debug)]
pub(crate) struct StoredTask {
    pub(crate) task: Task,
    pub(crate) trail: Trail,
    pub(crate) cursor: (i64, String),
}

#[derive(Debug)]
pub(crate) struct Unfinished {
    pub(crate) id: String,
    pub(crate) scope: Scope,
    pub(crate) counterpart: Counterpart,
    /// What [`super::Change::set_waiting`] was given.
    pub(crate) waiting: Option<String>,
}

/// A task as the operator lists it, with no payload.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub(crate) struct TaskRow {
    /// Later tasks have higher ones.
    pub(crate) number: u64,
    pub(crate) id: String,
    pub(crate) agent: String,
    pub(crate) partner: Option<String>,
    /// Such as `working`, `input_required` or `completed`.
    pub(crate) state: String,
    pub(crate) ended: bool,
    pub(crate) updated: DateTime<Utc>,
    /// The first task of its tree, if that is another. It may be on another hub.
    pub(crate) root: Option<String>,
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct TaskSearch {
    pub(crate) id: Option<String>,
    pub(crate) agent: Option<String>,
    /// Its name or DID, or `provider:NAME`.
    pub(crate) partner: Option<String>,
    /// Only those that have not ended.
    pub(crate) live: bool,
    /// Only those with a lower `number`.
    pub(crate) before: Option<u64>,
    /// 50 by default, and 1,000 at most.
    pub(crate) limit: Option<u32>,
}

pub(super) fn state_name(state: &TaskState) -> sql::Result<String> {
    decode(&encode(state)?)
}

type Row = (i64, i64, String, String);

impl Store {
    /// The agent's own id for one of a caller's tasks.
    pub(crate) async fn counterpart_of(&self, scope: &Scope, id: &str) -> Result<Option<String>> {
        let find = "SELECT peer_task FROM tasks WHERE id = ? AND owner = ? AND agent = ?";
        Ok(self.readers.first(query(find, (id, &scope.owner, &scope.agent))).await?.flatten())
    }

    /// The agent's own id for one of a caller's contexts.
    pub(crate) async fn counterpart_context(
        &self,
        scope: &Scope,
        context: &str,
    ) -> Result<Option<String>> {
        let find = "SELECT peer_context FROM tasks
                    WHERE owner = ? AND agent = ? AND context = ? AND peer_context IS NOT NULL
                    ORDER BY updated_at DESC LIMIT 1";
        Ok(self.readers.first(query(find, (&scope.owner, &scope.agent, context))).await?)
    }

    /// One artifact, for the outbox, whose rows already say whose task it is.
    pub(crate) async fn artifact(&self, task: &str, position: u32) -> Result<Option<Artifact>> {
        let find = "SELECT body, object FROM task_items JOIN tasks ON number = task
                    WHERE id = ? AND kind = ? AND position = ?";
        Ok(self.bodies(query(find, (task, ARTIFACT, position))).await?.pop())
    }

    pub(crate) async fn task(
        &self,
        scope: &Scope,
        id: &str,
        detail: Detail,
    ) -> Result<Option<Task>> {
        let find = "SELECT number, updated_at, head, trail FROM tasks
                    WHERE id = ? AND owner = ? AND agent = ?";
        match self.readers.first(query(find, (id, &scope.owner, &scope.agent))).await? {
            Some(row) => Ok(Some(self.assemble(row, detail).await?.task)),
            None => Ok(None),
        }
    }

    /// Up to `most` tasks without their long parts, the latest to change first, and how many
    /// match in all.
    pub(crate) async fn tasks(
        &self,
        scope: &Scope,
        filter: &Filter,
        most: u32,
    ) -> Result<(Vec<StoredTask>, i64)> {
        let is_live = filter.state.as_ref().is_some_and(|state| !state.is_terminal());
        let matching = |select: &mut Query, from: &str| -> Result<()> {
            select.push(from, (&scope.owner, &scope.agent));
            if let Some(context) = &filter.context {
                select.push(" AND context = ?", (context,));
            }
            if let Some(state) = &filter.state {
                select.push(" AND state = ?", (state_name(state)?,));
            }
            if let Some(since) = filter.updated_since {
                select.push(" AND updated_at >= ?", (since,));
            }
            Ok(())
        };
        let source = if is_live { LIVE_IN_SCOPE } else { IN_SCOPE };
        let mut count = query("SELECT (SELECT count(*) ", ());
        if filter.context.is_none() && filter.updated_since.is_none() {
            // One statement, so that a task which ends meanwhile is counted once.
            matching(&mut count, LIVE_IN_SCOPE)?;
            count.push(&format!(") + (SELECT {SUM} "), ());
            matching(&mut count, "FROM task_counts WHERE owner = ? AND agent = ?")?;
        } else {
            matching(&mut count, source)?;
        }
        count.push(")", ());
        let total = self.readers.first(count).await?.unwrap_or(0);
        if total == 0 {
            return Ok((Vec::new(), 0));
        }
        let mut page = query("SELECT number, updated_at, head, trail ", ());
        matching(&mut page, source)?;
        if let Some((updated_at, id)) = &filter.after {
            page.push(" AND (updated_at, id) < (?, ?)", (*updated_at, id));
        }
        page.push(" ORDER BY updated_at DESC, id DESC LIMIT ?", (most,));
        let mut tasks = Vec::new();
        for row in self.readers.all(page).await? {
            tasks.push(self.assemble(row, Detail::NONE).await?);
        }
        Ok((tasks, total))
    }

    /// The ids of this hub's tasks that have not ended.
    pub(crate) async fn unfinished_ids(&self) -> Result<Vec<String>> {
        let own = query("SELECT id FROM tasks WHERE ended = 0 AND replica = ?", (self.replica(),));
        Ok(self.readers.all(own).await?)
    }

    /// Those of these that are still so.
    pub(crate) async fn unfinished_tasks(&self, ids: &[String]) -> Result<Vec<Unfinished>> {
        let rows = query(
            "SELECT id, owner, agent, peer_task, peer_context, waiting FROM tasks
             WHERE id IN ? AND ended = 0 AND replica = ? ORDER BY number",
            (ids, self.replica()),
        );
        let unfinished = |(id, owner, agent, task, context, waiting)| Unfinished {
            id,
            scope: Scope { owner, agent },
            counterpart: Counterpart { task, context },
            waiting,
        };
        Ok(self.readers.all(rows).await?.into_iter().map(unfinished).collect())
    }

    /// Anybody's task, for the hub itself and its operator.
    pub(crate) async fn any_task(&self, id: &str, detail: Detail) -> Result<StoredTask> {
        let find = query("SELECT number, updated_at, head, trail FROM tasks WHERE id = ?", (id,));
        let row = self.readers.first(find).await?;
        self.assemble(row.ok_or_else(|| crate::tasks::not_found(id))?, detail).await
    }

    /// Anybody's tasks, the latest to start first.
    pub(crate) async fn task_rows(&self, search: &TaskSearch) -> Result<Vec<TaskRow>> {
        let mut rows = query(
            "SELECT number, id, agent, partner, state, updated_at, trail FROM tasks WHERE number < ?",
            (search.before.unwrap_or(u64::MAX).min(i64::MAX as u64),),
        );
        for (column, value) in
            [("id", &search.id), ("agent", &search.agent), ("partner", &search.partner)]
        {
            if let Some(value) = value {
                rows.push(&format!(" AND {column} = ?"), (value,));
            }
        }
        if search.live {
            rows.push(" AND ended = 0", ());
        } else if search.id.is_none() {
            self.narrow_to_scopes(&mut rows, search).await?;
        }
        rows.push(" ORDER BY number DESC LIMIT ?", (search.limit.unwrap_or(50).min(1000),));
        let read = |(number, id, agent, partner, state, updated, trail): (
            _,
            _,
            _,
            _,
            String,
            _,
            String,
        )| {
            let state: TaskState = decode(&encode(&state)?)?;
            let (ended, state) = (state.is_terminal(), crate::tasks::state_word(&state).into());
            let origin = decode::<Trail>(&trail)?.terms.map(|terms| terms.origin.task.clone());
            let root = origin.filter(|origin| *origin != id);
            Ok(TaskRow { number, id, agent, partner, state, ended, updated, root })
        };
        self.readers.all(rows).await?.into_iter().map(read).collect()
    }

    /// No index of tasks starts with their partner or agent, since every write would pay for it. But
    /// `task_counts` names their owners, which one does start with.
    async fn narrow_to_scopes(&self, rows: &mut Query, search: &TaskSearch) -> Result<()> {
        let (column, value) = match (&search.partner, &search.agent) {
            (Some(partner), _) => ("partner", partner),
            (None, Some(agent)) => ("agent", agent),
            (None, None) => return Ok(()),
        };
        let theirs = format!("FROM task_counts WHERE {column} = ?");
        let ended: Option<i64> =
            self.readers.first(query(format!("SELECT {SUM} {theirs}"), (value,))).await?;
        if ended.unwrap_or(0) <= FEW_TASKS {
            let numbers = format!(
                " AND number IN (
                    SELECT number FROM (SELECT DISTINCT owner, agent {theirs}) AS scopes
                    JOIN tasks USING (owner, agent)
                    UNION ALL SELECT number FROM tasks WHERE ended = 0
                )"
            );
            rows.push(&numbers, (value,));
        }
        Ok(())
    }

    /// The tasks that one has started, in order.
    pub(crate) async fn calls(&self, parent: &str) -> Result<Vec<Call>> {
        let rows = query(
            "SELECT task, agent, entry FROM calls WHERE parent = ? ORDER BY rowid",
            (parent,),
        );
        let call = |(task, agent, entry)| Call { task, agent, entry };
        Ok(self.readers.all(rows).await?.into_iter().map(call).collect())
    }

    async fn assemble(&self, row: Row, detail: Detail) -> Result<StoredTask> {
        let (number, updated_at, head, trail) = row;
        let mut task: Task = decode(&head)?;
        task.history = self.items(number, MESSAGE, detail.history).await?;
        task.artifacts = self.items(number, ARTIFACT, (!detail.artifacts).then_some(0)).await?;
        Ok(StoredTask { cursor: (updated_at, task.id.clone()), task, trail: decode(&trail)? })
    }

    /// The last `most` items of one kind, in order.
    async fn items<T: serde::de::DeserializeOwned>(
        &self,
        task: i64,
        kind: &str,
        most: Option<u32>,
    ) -> Result<Option<Vec<T>>> {
        if most == Some(0) {
            return Ok(None);
        }
        let last = "SELECT body, object FROM task_items WHERE task = ? AND kind = ?
                    ORDER BY position DESC LIMIT ?";
        let mut items = self.bodies(query(last, (task, kind, most.unwrap_or(u32::MAX)))).await?;
        items.reverse();
        Ok(Some(items).filter(|items| !items.is_empty()))
    }

    async fn bodies<T: serde::de::DeserializeOwned>(&self, rows: Query) -> Result<Vec<T>> {
        let mut all = Vec::new();
        for (body, object) in self.readers.all::<(String, Option<String>)>(rows).await? {
            all.push(decode(&match object {
                Some(name) => Box::pin(self.objects.get(&name)).await?,
                None => body,
            })?);
        }
        Ok(all)
    }
}

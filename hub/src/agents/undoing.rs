//! Takes a task's reversible writes back, the last first, with its agent's own secrets.

use std::sync::Arc;

use http::{StatusCode, header};
use lazaret_broker::{Broker, Decision, HubError, Rule, Secret, Target, Verdict};
use lazaret_policy::Effect;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Loader;
use super::tools::Toolbox;
use crate::config::{AgentConfig, Undo};
use crate::governance::{Prepared, whole};
use crate::log::{Attempt, Governed, Trail};
use crate::refusal::{Kind, Result};
use crate::secrets::Secrets;
use crate::store::{Fate, Holder, Labels, StoredEffect};
use crate::text;

/// What became of one write.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Undone {
    #[serde(flatten)]
    pub(crate) effect: StoredEffect,
    /// Why it stands.
    pub(crate) failure: Option<String>,
}

/// The hub as an undo's request meets it.
struct Undoer {
    secrets: Secrets,
    trail: Trail,
    /// The task's, since an undo can repeat what the write held.
    labels: Labels,
}

/// Why an undo did not work, and the state that this leaves its write in.
type Failed = (Fate, String);

fn unsent(why: impl ToString) -> Failed {
    (Fate::Answered, why.to_string())
}

impl lazaret_broker::Hub for Undoer {
    async fn record(&self, decision: &Decision) -> Result<(), HubError> {
        Ok(self.log(decision.into(), &self.governed()).await?)
    }

    async fn secret(&self, name: &str) -> Result<Option<Secret>, HubError> {
        Ok(self.secrets.get(name).await?.map(Secret::from))
    }
}

impl Undoer {
    fn governed(&self) -> Governed {
        Governed::plain(Effect::Reversible, self.labels.clone())
    }

    async fn log(&self, attempt: Attempt<'_>, governed: &Governed) -> Result<()> {
        let code = if attempt.verdict == Verdict::Allow { "undo" } else { attempt.code };
        let entry = Attempt { code, governed: Some(governed), ..attempt }.entry(
            None,
            &self.trail,
            [&self.trail].into_iter(),
        )?;
        self.secrets.store.log(entry).await
    }
}

impl Loader<'_> {
    /// Undoes one write, or all that can be. It stops at the first that fails, since earlier ones
    /// may be what that one rests on.
    pub(crate) async fn undo(&self, task: &str, only: Option<u32>) -> Result<Vec<Undone>> {
        let store = &self.hub.store;
        let (trail, owner, ended) =
            store.task_standing(task).await?.ok_or_else(|| crate::tasks::not_found(task))?;
        if !ended {
            return Err(Kind::Failed.refuse("task_not_ended", "the task is still running"));
        }
        let mut effects = store.effects(task).await?;
        // An undo whose outcome is unknown is sent again only when it is asked for by number.
        effects.retain(|effect| match only {
            Some(number) => effect.number == number && matches!(effect.state, Fate::Answered | Fate::UndoUnknown),
            None => effect.state == Fate::Answered,
        } && effect.has_undo);
        if effects.is_empty() {
            let message = format!("there is nothing to undo; see `lazaret task effects {task}`");
            return Err(Kind::Failed.refuse("nothing_to_undo", message));
        }
        let (secrets, labels) =
            (self.hub.secrets.under(self.config)?, store.labels_of(Holder::Task, task).await?);
        let undoer = Arc::new(Undoer { secrets, trail, labels });
        let mut done = Vec::new();
        for effect in effects.into_iter().rev() {
            let (number, trail) = (effect.number, &undoer.trail);
            let agent = self.config.sandboxed(&effect.write.by).ok_or_else(|| {
                let agent = text::quote(&effect.write.by);
                Kind::Failed.refuse("unknown_agent", format!("{agent} is no longer configured"))
            })?;
            let Some(prepared) = self.hub.governor.prepared_undo(task, number).await? else {
                continue;
            };
            if !store.move_effect(trail, number, effect.state, Fate::Undoing).await? {
                return Err(Kind::Failed.refuse("undo_under_way", "that is being undone already"));
            }
            let (state, failure) = match self.send_undo(agent, &owner, prepared, &undoer).await {
                Ok(()) => (Fate::Undone, None),
                Err((state, why)) => (state, Some(why)),
            };
            store.move_effect(trail, number, Fate::Undoing, state).await?;
            done.push(Undone { effect: StoredEffect { state, ..effect }, failure });
            if state != Fate::Undone {
                break;
            }
        }
        Ok(done)
    }

    async fn send_undo(
        &self,
        agent: &AgentConfig,
        owner: &str,
        Prepared { undo: Undo { request, tool, json }, headers }: Prepared,
        undoer: &Arc<Undoer>,
    ) -> Result<(), Failed> {
        if let Some((server, tool)) = tool.as_ref().and_then(|tool| tool.split_once('.')) {
            let toolbox = Toolbox::load(agent, self).await.map_err(unsent)?;
            let (method, url, verdict) = ("CALL", &format!("tool:{server}.{tool}"), Verdict::Allow);
            let credential =
                self.config.mcp.get(server).and_then(|it| it.table.credential.as_ref());
            let attempt = Attempt {
                method,
                url,
                verdict,
                code: "",
                rule: None,
                secrets: &Vec::from_iter(credential.map(|it| it.secret.clone())),
                governed: None,
            };
            let origin = self.config.mcp_origin(server);
            let governed =
                Governed { inside: origin.is_none(), server: origin, ..undoer.governed() };
            undoer.log(attempt, &governed).await.map_err(unsent)?;
            let arguments = json.unwrap_or_else(|| serde_json::json!({}));
            let result =
                toolbox.perform(owner, server, tool, arguments).await.map_err(|failure| {
                    (
                        if failure.maybe_sent { Fate::UndoUnknown } else { Fate::Answered },
                        failure.veto.to_string(),
                    )
                })?;
            let result: serde_json::Value = serde_json::from_slice(&result).unwrap_or_default();
            return match result.get("isError") == Some(&true.into()) {
                true => Err(unsent("the tool reported an error")),
                false => Ok(()),
            };
        }
        let target = Target::parse(&request.unwrap_or_default()).map_err(unsent)?;
        let rule: Rule =
            format!("{} {}/*", target.method(), target.origin()).parse().map_err(unsent)?;
        let keys = super::keys::of(&agent.name, &self.hub.secrets).await.map_err(unsent)?;
        let broker = Broker::with_keys(
            &agent.name,
            vec![rule],
            agent.secrets.clone(),
            self.client.clone(),
            &keys,
        );
        let mut request =
            http::Request::builder().method(target.method()).uri(target.url().as_str());
        let of_body =
            json.is_some().then(|| (header::CONTENT_TYPE.to_string(), "application/json".into()));
        for (name, value) in headers.into_iter().chain(of_body) {
            request = request.header(name, value);
        }
        let body = whole(json.map(|json| json.to_string()).unwrap_or_default().into());
        let request = request.body(body).map_err(unsent)?;
        let reply = broker.map_err(unsent)?.request(request, undoer.clone()).await;
        let code = reply.headers().get("lazaret-code").and_then(|code| code.to_str().ok());
        match (reply.status(), code) {
            (status, None) if status.is_success() => Ok(()),
            (status, None) if status.is_server_error() => {
                Err((Fate::UndoUnknown, format!("the server answered {status}")))
            }
            (status, None) => Err(unsent(format!("the server answered {status}"))),
            (StatusCode::GATEWAY_TIMEOUT, Some(code))
            | (_, Some(code @ ("exchange_failed" | "unreadable_reply"))) => {
                Err((Fate::UndoUnknown, code.into()))
            }
            (_, Some(code)) => Err(unsent(code)),
        }
    }
}

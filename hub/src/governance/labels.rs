//! How labels pass between tasks, contexts, callers and outside stores. None is ever taken away,
//! except from a store by the operator.

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use a2a::Message;
use lazaret_provenance::Entry;
use serde_json::Value;

use super::assess::labels_from;
use super::{Aim, Governor, Mandate, Parent};
use crate::config::Config;
use crate::locked::Locked;
use crate::log::{Event, Trail};
use crate::refusal::{Kind, Refusal, Result};
use crate::store::{Holder, Labels, Scope, Store};
use crate::text;

/// The metadata key under which a message, an artifact or a task lists its labels.
const LABELS_KEY: &str = "urn:lazaret:labels:v1";
/// What stands for a peer's labels that are not defined here, and so may go nowhere.
const UNKNOWN: &str = "(unknown)";

/// The outside stores that labelled work has written to.
#[derive(Debug)]
pub(super) struct Stores {
    labels: Mutex<HashMap<String, Labels>>,
    /// Rises whenever one gains a label.
    version: AtomicU64,
    /// Of any kind. Until then, nothing need be looked up.
    anything_is_labelled: AtomicBool,
    /// Shared by whatever has put a label here that the store may not have yet.
    unstored: tokio::sync::RwLock<()>,
}

impl Stores {
    pub(super) async fn read(store: &Store) -> Result<Self> {
        // Another replica may label something at any moment.
        let anything_is_labelled = (store.is_shared() || store.has_labels().await?).into();
        let (labels, (version, unstored)) = (Self::stored(store).await?.into(), Default::default());
        Ok(Self { labels, version, anything_is_labelled, unstored })
    }

    async fn stored(store: &Store) -> Result<HashMap<String, Labels>> {
        let mut labels = HashMap::<_, Labels>::new();
        for (name, label) in store.labelled(Holder::Store).await? {
            labels.entry(name).or_default().insert(label);
        }
        Ok(labels)
    }

    pub(super) fn anything_is_labelled(&self) -> bool {
        self.anything_is_labelled.load(Ordering::SeqCst)
    }

    pub(super) fn version(&self) -> u64 {
        self.version.load(Ordering::SeqCst)
    }

    pub(super) fn labels_of(&self, store: &str) -> Labels {
        self.labels.locked().get(store).cloned().unwrap_or_default()
    }
}

type Metadata = Option<HashMap<String, Value>>;

/// `None` if what is there is not a list of names.
fn declared(metadata: &Metadata) -> Option<Vec<String>> {
    let listed = metadata.as_ref().and_then(|metadata| metadata.get(LABELS_KEY));
    listed.map_or(Some(Vec::new()), |listed| serde_json::from_value(listed.clone()).ok())
}

fn context_of(owner: &str, context: &str) -> String {
    format!("{owner} {context}")
}

impl Governor {
    /// What a caller's message brings: its own labels, its context's, those of the tasks that it
    /// refers to, the agent's, and any that another hub has `stated`.
    pub(crate) async fn labels_of_message(
        &self,
        config: &Config,
        scope: &Scope,
        message: &Message,
        stated: impl Iterator<Item = &String>,
    ) -> Result<Labels> {
        let wrong = || Refusal::invalid_params(format!("{LABELS_KEY} is a list of labels' names"));
        let mut labels: Labels =
            declared(&message.metadata).ok_or_else(wrong)?.into_iter().collect();
        labels.extend(stated.cloned());
        if let Some(name) = labels.iter().find(|name| !config.labels.contains_key(*name)) {
            let message =
                format!("this hub has no label {}, so it cannot protect it", text::quote(name));
            return Err(Kind::InvalidParams.refuse("unknown_label", message));
        }
        if !config.labels.is_empty() {
            labels.extend(labels_from(config, &Aim::Agent(scope.agent.clone())));
        }
        if self.stores.anything_is_labelled() {
            if let Some(context) = &message.context_id {
                let context = context_of(&scope.owner, context);
                labels.extend(self.store.labels_of(Holder::Context, &context).await?);
            }
            for task in message.reference_task_ids.iter().flatten() {
                labels.extend(self.store.labels_of_task(&scope.owner, task).await?);
            }
        }
        Ok(labels)
    }

    /// Before labelled work writes there.
    pub(super) async fn label_store(
        &self,
        trail: &Trail,
        store: &str,
        labels: &Labels,
    ) -> Result<()> {
        let unstored = self.stores.unstored.read().await;
        self.stores.labels.locked().entry(store.into()).or_default().extend(labels.iter().cloned());
        self.stores.version.fetch_add(1, Ordering::SeqCst);
        let entry = trail.entry(&Event::StoreLabelled { store, labels })?;
        self.store.add_labels(&[(Holder::Store, store)], labels, Some(entry)).await?;
        drop(unstored);
        self.store.settled().await;
        Ok(())
    }

    /// Takes up other replicas' labels. False if none could be taken away, for fear of losing a new one.
    pub(crate) async fn reread_stores(&self) -> Result<bool> {
        let alone = self.stores.unstored.try_write();
        let stored = Stores::stored(&self.store).await?;
        let mut labels = self.stores.labels.locked();
        labels.retain(|_, _| alone.is_err());
        stored.into_iter().for_each(|(name, more)| labels.entry(name).or_default().extend(more));
        self.stores.version.fetch_add(1, Ordering::SeqCst);
        Ok(alone.is_ok())
    }

    pub(crate) async fn clear_store(&self, store: &str) -> Result<()> {
        let entry = Event::StoreLabelled { store, labels: &Labels::new() }.entry()?;
        if !self.store.clear_store_labels(store, entry).await? {
            let message =
                format!("no store {} is labelled; see `lazaret label list`", text::quote(store));
            return Err(Kind::NotFound.refuse("unknown_store", message));
        }
        self.stores.labels.locked().remove(store);
        Ok(())
    }

    /// Whether a task's content may be pushed to a webhook. If it has any label, that is logged.
    pub(crate) async fn disclose_by_push(
        &self,
        config: &Config,
        trail: &Trail,
        url: &url::Url,
    ) -> Result<bool> {
        if !self.stores.anything_is_labelled() {
            return Ok(true);
        }
        let labels = self.store.labels_of(Holder::Task, &trail.task).await?;
        let aim = Aim::parse(&format!("POST {url}")).ok();
        let allows = |name: &String| {
            let sinks = config.labels.get(name).into_iter().flat_map(|label| &label.sinks);
            sinks.into_iter().any(|sink| aim.as_ref().is_some_and(|aim| aim.fits(sink)))
        };
        let (allowed, to) = (labels.iter().all(allows), url.origin().ascii_serialization());
        let event = Event::Disclosure { to: &to, labels: &labels, withheld: !allowed };
        if !labels.is_empty() {
            self.store.log(trail.entry(&event)?).await?;
        }
        Ok(allowed)
    }
}

impl Mandate {
    pub(crate) fn labels(&self) -> Labels {
        self.labels.locked().clone()
    }

    /// The tasks above it get them too, since those hear whatever it says.
    pub(super) fn add_labels(&self, more: &Labels) {
        self.lineage().for_each(|task| task.labels.locked().extend(more.iter().cloned()));
    }

    /// Stores those of its labels that are not yet, for it and for its context.
    pub(crate) async fn keep_labels(&self, source: &str) -> Result<()> {
        let mut kept = self.kept.lock().await;
        let labels: Labels = self.labels().difference(&kept).cloned().collect();
        if labels.is_empty() {
            return Ok(());
        }
        self.governor.stores.anything_is_labelled.store(true, Ordering::SeqCst);
        let context = context_of(&self.scope.owner, &self.context);
        let holders = [(Holder::Task, self.trail.task.as_str()), (Holder::Context, &context)];
        let entry = self.trail.entry(&Event::Labelled { labels: &labels, source })?;
        self.governor.store.add_labels(&holders, &labels, Some(entry)).await?;
        // Now, since output is streamed, and the task may gain more labels or die before its end.
        let telling = self.telling();
        if let Some(entry) = self.disclosure_of(&telling)? {
            self.governor.store.log(entry).await?;
            *self.told.locked() = telling;
        }
        if let Some(Parent { mandate, sandbox, occupants }) = &self.parent {
            let source = format!("agent:{}", self.scope.agent);
            mandate.add_labels(&labels);
            Box::pin(mandate.keep_labels(&source)).await?;
            Box::pin(occupants.taint(sandbox, &labels, &source)).await?;
        }
        kept.extend(labels);
        Ok(())
    }

    /// Takes on what a later message of its caller's brings.
    pub(crate) async fn receive(&self, message: &Message) -> Result<()> {
        let config = self.rulebook.now();
        let labels = self.governor.labels_of_message(&config, &self.scope, message, [].iter());
        self.add_labels(&labels.await?);
        self.parent.iter().for_each(|parent| self.add_labels(&parent.mandate.labels()));
        self.keep_labels("message").await
    }

    /// Takes on the labels that its agent has put on something.
    pub(crate) async fn absorb(&self, metadata: &Metadata) -> Result<()> {
        let names = declared(metadata).unwrap_or_else(|| vec![UNKNOWN.into()]);
        if names.is_empty() {
            return Ok(());
        }
        let config = self.rulebook.now();
        let known = |name| if config.labels.contains_key(&name) { name } else { UNKNOWN.into() };
        self.add_labels(&names.into_iter().map(known).collect());
        self.keep_labels(&format!("agent:{}", self.scope.agent)).await
    }

    /// Lists its labels in some metadata, if it has any.
    pub(crate) fn mark(&self, metadata: &mut Metadata) {
        let labels = self.labels();
        if !labels.is_empty() {
            metadata
                .get_or_insert_default()
                .insert(LABELS_KEY.into(), labels.into_iter().collect());
        }
    }

    /// The label that keeps what its agent says from its caller.
    pub(crate) fn barred_by(&self) -> Option<String> {
        let (labels, caller) = (self.labels(), self.caller());
        if labels.is_empty() || caller.kind == "operator" || self.parent.is_some() {
            return None;
        }
        let config = self.rulebook.now();
        labels
            .into_iter()
            .find(|name| !config.labels.get(name).is_some_and(|it| it.may_answer(caller)))
    }

    /// Its labels, and whether they keep what it says from its caller.
    fn telling(&self) -> (Labels, bool) {
        (self.labels(), self.barred_by().is_some())
    }

    fn disclosure_of(&self, telling: &(Labels, bool)) -> Result<Option<Entry>> {
        let is_news = self.parent.is_none() && !self.is_replay() && *self.told.locked() != *telling;
        let event = Event::Disclosure { to: "caller", labels: &telling.0, withheld: telling.1 };
        is_news.then(|| self.trail.entry(&event)).transpose()
    }

    /// The entry that goes with its answer, unless the log has said as much already.
    pub(crate) fn disclosure(&self) -> Result<Option<Entry>> {
        self.disclosure_of(&self.telling())
    }
}

//! A tree of tasks as people read it, from the log or from receipts.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use lazaret_provenance::Record;
use lazaret_provenance::receipt::{Hop, Summary};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Catalog;
use super::receipts::Story;
use crate::refusal::{Refusal, Result};

/// One task. Its members are those of a receipt's predicate.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "TaskTree")]
pub(crate) struct Node {
    pub(crate) facts: serde_json::Map<String, Value>,
    /// That of a receipt.
    #[schemars(with = "serde_json::Map<String, Value>")]
    pub(crate) summary: Summary,
    pub(crate) calls: Vec<Node>,
}

impl From<&Hop> for Node {
    fn from(hop: &Hop) -> Self {
        let mut facts = hop.predicate.as_object().cloned().unwrap_or_default();
        facts.retain(|name, _| !["summary", "calls", "entries"].contains(&name.as_str()));
        facts.insert("hop".into(), hop.name.hop.clone().into());
        Self {
            facts,
            summary: hop.summary.clone(),
            calls: hop.calls.iter().map(Self::from).collect(),
        }
    }
}

impl Node {
    pub(crate) fn text(&self, name: &str) -> &str {
        self.facts.get(name).and_then(Value::as_str).unwrap_or_default()
    }

    /// Its first sandbox, if it had one.
    pub(crate) fn ran_with(&self) -> Value {
        self.facts.get("sandboxes").and_then(|all| all.get(0)).cloned().unwrap_or_default()
    }
}

impl Catalog {
    /// A task and all that it has started so far.
    pub(crate) async fn tree(self: &Arc<Self>, task: &str) -> Result<Node> {
        self.node(task, self.current().await?.checkpoint.size).await
    }

    fn node<'a>(&'a self, task: &'a str, size: u64) -> BoxFuture<'a, Result<Node>> {
        Box::pin(async move {
            let story = self.story(task, size).await?;
            let mut records: Vec<Record> = story.shown.iter().map(|(it, _)| it.clone()).collect();
            for hash in story.shown.iter().filter_map(|(record, _)| record.text("appraisal")) {
                records
                    .extend(self.first_with(&format!("hash {hash}")).await?.map(|it| it.record()));
            }
            let mut facts = lazaret_provenance::receipt::facts(&self.keys.did, &records);
            let mut calls = Vec::new();
            for call in self.store.calls(task).await? {
                match self.node(&call.task, size).await {
                    // It has started since the log was read.
                    Err(refusal) if refusal.code == "task_not_found" => {}
                    node => calls.push(node?),
                }
            }
            if let Some(outcome) = story.find("outcome")
                && let Some((receipt, _)) = self.peers_receipt(outcome).await?
            {
                calls.push((&receipt.verify(&|_| true).map_err(Refusal::internal)?).into());
            }
            let is_asked =
                story.find("admission").is_some_and(|it| it.value("on_behalf_of").is_some());
            facts.extend(is_asked.then(|| ("acknowledged".into(), story.is_acknowledged.into())));
            let Story { summary, labels, .. } = story;
            facts.insert("labels".into(), labels.into_iter().collect());
            Ok(Node { facts, summary, calls })
        })
    }
}

//! Questions to the log: what an entry can be found by, and the search itself.

use std::collections::HashMap;
use std::sync::Arc;

use chrono::{DateTime, Utc};
use lazaret_provenance::{Hash, Record};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Catalog;
use crate::refusal::Result;
use crate::store::Leaf;

pub(super) const PAGE: u32 = 1000;
const MOST_OWNERS: usize = 2048;

/// What an entry must have all of.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Question {
    pub(crate) task: Option<String>,
    pub(crate) secret: Option<String>,
    pub(crate) host: Option<String>,
    pub(crate) label: Option<String>,
    pub(crate) partner: Option<String>,
    pub(crate) agent: Option<String>,
    pub(crate) outside: bool,
    pub(crate) verdict: Option<String>,
    pub(crate) kind: Option<String>,
    pub(crate) since: Option<DateTime<Utc>>,
    pub(crate) until: Option<DateTime<Utc>>,
    /// The index to start from.
    pub(crate) from: u64,
    /// Only the last so many, up to 1,000, with the newest first.
    pub(crate) latest: Option<u32>,
    /// The index to stop short of.
    pub(crate) before: Option<u64>,
}

/// An entry, with the partner and the agent that its task has.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(from = "Written", into = "Written")]
#[schemars(inline, !from, !into, with = "Written")]
pub(crate) struct Row {
    pub(crate) index: u64,
    pub(crate) record: Record,
    pub(crate) partner: Option<String>,
    pub(crate) agent: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
struct Written {
    index: u64,
    #[schemars(with = "String")]
    hash: Hash,
    partner: Option<String>,
    agent: Option<String>,
    /// `allow`, `deny` or `ask`, whatever word the entry's own kind has for that.
    verdict: Option<String>,
    entry: Value,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Page {
    pub(crate) origin: String,
    pub(crate) rows: Vec<Row>,
    /// Where the next page starts. It is `size` once there is no more. With `latest` it is the next
    /// page's `before`, and 0 once there is no more.
    pub(crate) next: u64,
    pub(crate) size: u64,
}

/// The partners and agents of some recent tasks.
#[derive(Debug, Default)]
pub(super) struct Owners(HashMap<String, [Option<String>; 2]>);

impl Owners {
    /// Only once all of them can be looked up in the index.
    pub(super) fn trim(&mut self) {
        if self.0.len() > MOST_OWNERS {
            self.0.clear();
        }
    }
}

impl From<Written> for Row {
    fn from(Written { index, hash, partner, agent, entry, .. }: Written) -> Self {
        Self { index, record: Record { hash, members: entry }, partner, agent }
    }
}

impl From<Row> for Written {
    fn from(row: Row) -> Self {
        let (verdict, Row { index, record, partner, agent }) = (row.verdict().map(Into::into), row);
        Self { index, hash: record.hash, partner, agent, verdict, entry: record.members }
    }
}

/// A term as the index has it. Two may share a number, so what it finds is looked at again.
pub(super) fn term(text: &str) -> i64 {
    i64::from_be_bytes(Hash::of(&[text.as_bytes()]).0.first_chunk().copied().unwrap_or_default())
}

fn host_of(url: &str) -> Option<String> {
    Some(url::Url::parse(url).ok()?.host_str()?.trim_end_matches('.').to_ascii_lowercase())
}

fn owner(record: &Record) -> [Option<String>; 2] {
    let partner = ["partner", "signer", "issuer"].iter().find_map(|name| record.text(name));
    let caller =
        || record.text("caller/subject").filter(|_| record.text("caller/kind") == Some("did"));
    [partner.or_else(caller), record.text("agent")].map(|name| name.map(String::from))
}

impl Question {
    /// The likeliest to be rare first.
    fn terms(&self) -> Vec<String> {
        let host = self.host.as_ref().map(|host| {
            let alone = || {
                ["{}", "[{}]"]
                    .iter()
                    .find_map(|form| host_of(&format!("http://{}", form.replace("{}", host))))
            };
            host_of(host).or_else(alone).unwrap_or_else(|| host.clone())
        });
        let all = [
            ("task", &self.task),
            ("secret", &self.secret),
            ("host", &host),
            ("label", &self.label),
            ("partner", &self.partner),
            ("agent", &self.agent),
            ("outside", &self.outside.then(String::new)),
            ("verdict", &self.verdict),
            ("kind", &self.kind),
        ];
        all.iter().filter_map(|(name, value)| Some(format!("{name} {}", value.as_ref()?))).collect()
    }

    /// Whether it asks for more than a period.
    pub(crate) fn is_selective(&self) -> bool {
        !self.terms().is_empty()
    }

    pub(super) fn times(&self) -> std::ops::Range<i64> {
        let micros = |time: Option<DateTime<Utc>>| time.map(|time| time.timestamp_micros());
        micros(self.since).unwrap_or(i64::MIN)..micros(self.until).unwrap_or(i64::MAX)
    }
}

impl Row {
    /// Every task that it is about.
    pub(crate) fn tasks(&self) -> Vec<&str> {
        let first = self.record.text("task");
        first
            .into_iter()
            .chain(self.record.texts("tasks").filter(|it| Some(*it) != first))
            .collect()
    }

    /// Where something was sent, or was to be.
    pub(crate) fn destination(&self) -> Option<&str> {
        match self.record.kind() {
            "egress" | "dispatch" => self.record.text("url"),
            "push" => self.record.text("origin"),
            "disclosure" => self.record.text("to"),
            _ => None,
        }
    }

    pub(crate) fn host(&self) -> Option<String> {
        host_of(self.record.text("server").or(self.destination())?)
    }

    pub(crate) fn secrets(&self) -> Vec<&str> {
        let named = self.record.text("name").filter(|_| self.record.kind().starts_with("secret_"));
        self.record.texts("secrets").chain(self.record.text("secret")).chain(named).collect()
    }

    /// `allow`, `deny` or `ask`, whatever word its own kind has for that.
    pub(crate) fn verdict(&self) -> Option<&'static str> {
        let record = &self.record;
        match (record.kind(), record.text("verdict").or(record.text("state"))) {
            ("disclosure", _) if record.is("withheld") => Some("deny"),
            ("admission" | "token_issued" | "dispatch" | "push" | "disclosure", _)
            | (_, Some("allow" | "accept"))
            | ("approval", Some("approved" | "spent")) => Some("allow"),
            ("refusal", _) | (_, Some("deny" | "reject")) => Some("deny"),
            ("approval", Some("rejected" | "expired")) => Some("deny"),
            (_, Some("ask")) | ("approval", Some("pending")) => Some("ask"),
            _ => None,
        }
    }

    /// Whether something left the hub with it.
    pub(crate) fn is_outside(&self) -> bool {
        self.destination().is_some()
            && self.verdict() == Some("allow")
            && !self.record.is("inside")
            && self.record.text("code") != Some("replayed")
    }

    /// It may read no member that [`super::skim`] passes over.
    pub(super) fn each_term(&self, mut take: impl FnMut(&str)) {
        let mut term = String::with_capacity(128);
        let mut add = |name: &str, values: &mut dyn Iterator<Item = &str>| {
            for value in values {
                term.clear();
                term.extend([name, " ", value]);
                take(&term);
            }
        };
        let kind = self.record.kind();
        add("kind", &mut [kind].into_iter());
        add("task", &mut self.tasks().into_iter());
        add("partner", &mut self.partner.as_deref().into_iter());
        add("agent", &mut self.agent.as_deref().into_iter());
        add("host", &mut self.host().as_deref().into_iter());
        add("secret", &mut self.secrets().into_iter());
        add("label", &mut self.record.texts("labels"));
        add("verdict", &mut self.verdict().into_iter());
        add("outside", &mut self.is_outside().then_some("").into_iter());
        // These are the only entries that belong to no task, and that a task's entry names.
        let hash = kind.ends_with("appraisal").then(|| self.record.hash.to_string());
        add("hash", &mut hash.as_deref().into_iter());
    }
}

impl Catalog {
    pub(super) async fn row(&self, index: u64, record: Record, owners: &mut Owners) -> Result<Row> {
        let [mut partner, mut agent] = owner(&record);
        if let Some(task) = record.text("task") {
            if !owners.0.contains_key(task) {
                let known = match record.kind() {
                    "admission" => Some(owner(&record)),
                    _ => self
                        .first_with(&format!("task {task}"))
                        .await?
                        .map(|it| owner(&it.record())),
                };
                owners.0.insert(task.into(), known.unwrap_or_default());
            }
            [partner, agent] = owners.0.get(task).cloned().unwrap_or_default();
        }
        Ok(Row { index, record, partner, agent })
    }

    pub(super) async fn first_with(&self, text: &str) -> Result<Option<Leaf>> {
        let places = self.index().await?.find(&[term(text)], 0..i64::MAX as u64, 1, false).await?;
        Ok(self.store.leaves(places).await?.pop())
    }

    /// One page of the answer, from the log as it is now.
    pub(crate) async fn ask(self: &Arc<Self>, question: &Question) -> Result<Page> {
        let checkpoint = self.current().await?.checkpoint;
        let (found, next) = self.search(question, checkpoint.size).await?;
        let rows = found.into_iter().map(|(row, _)| row).collect();
        Ok(Page { origin: checkpoint.origin, rows, next, size: checkpoint.size })
    }

    /// Each request that a task was denied, with the code.
    pub(crate) async fn denials(self: &Arc<Self>, task: &str) -> Result<Vec<[String; 2]>> {
        let [task, kind, verdict] = [task, "egress", "deny"].map(|text| Some(text.into()));
        let rows = self.ask(&Question { task, kind, verdict, ..Question::default() }).await?.rows;
        let denial = |Row { record, .. }: &Row| {
            let [method, url, code] =
                ["method", "url", "code"].map(|name| record.text(name).unwrap_or_default());
            [format!("{method} {url}"), code.into()]
        };
        Ok(rows.iter().map(denial).collect())
    }

    /// One page from the first `size` entries, and where the next starts.
    pub(super) async fn search(
        &self,
        question: &Question,
        size: u64,
    ) -> Result<(Vec<(Row, Leaf)>, u64)> {
        let (index, terms, times) = (self.index().await?, question.terms(), question.times());
        let around = index.around(times.clone(), size).await?;
        let numbers: Vec<_> = terms.iter().map(|text| term(text)).collect();
        let end = question.before.unwrap_or(size).min(around.end);
        let within = around.start.max(question.from).min(end)..end;
        let (most, backwards) =
            (question.latest.unwrap_or(PAGE).clamp(1, PAGE), question.latest.is_some());
        let places = index.find(&numbers, within, most, backwards).await?;
        let next = match places.get(most as usize - 1) {
            last if backwards => last.copied().unwrap_or(0),
            last => last.map_or(size, |last| last + 1),
        };
        let (mut found, mut owners) = (Vec::new(), Owners::default());
        for leaf in self.store.leaves(places).await? {
            let row = self.row(leaf.index, leaf.record(), &mut owners).await?;
            let (mut missing, time) = (terms.clone(), row.record.time().unwrap_or_default());
            row.each_term(|own| missing.retain(|it| it != own));
            if missing.is_empty() && times.contains(&time.timestamp_micros()) {
                found.push((row, leaf));
            }
        }
        if backwards {
            found.reverse();
        }
        Ok((found, next))
    }
}

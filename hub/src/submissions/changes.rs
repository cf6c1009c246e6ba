//! Sets what a version asks for beside what was last approved, one line for each thing.

use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::manifest::CREDENTIAL;
use super::{Grant, Statement};
use crate::refusal::{Refusal, Result};

/// The lists in which each entry is granted or withheld by itself.
const LISTS: [&str; 4] = ["egress", "tools", "models", "permissions"];

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "ReviewChange")]
pub(crate) enum Change {
    Same,
    Added,
    Removed,
    Changed,
    /// It was asked for before too, and not given.
    Withheld,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "ReviewLine")]
pub(crate) struct Line {
    pub(crate) change: Change,
    pub(crate) key: String,
    pub(crate) value: String,
    /// If it has changed.
    pub(crate) before: Option<String>,
}

/// By key and, in a list, by entry.
type Items = BTreeMap<(String, Option<String>), String>;

/// On one line, with all that a reader could not see spelt out.
fn plain(text: &str) -> String {
    let is_plain = |c: char| matches!(c, ' '..='~') || c.is_alphanumeric();
    let spell = |c: char| if is_plain(c) { c.to_string() } else { c.escape_unicode().to_string() };
    text.chars().map(spell).collect()
}

fn items(statement: &Statement) -> Result<Items> {
    let mut items = Items::new();
    let mut add = |key: String, entry: Option<&str>, value: &toml::Value| {
        let shown = entry.map_or_else(|| serde_json::json!(value).to_string(), String::from);
        items.insert((plain(&key), entry.map(String::from)), plain(&shown));
    };
    for (key, value) in toml::Table::try_from(&statement.manifest).map_err(Refusal::internal)? {
        match &value {
            toml::Value::Array(list) if LISTS.contains(&key.as_str()) && !list.is_empty() => {
                list.iter().for_each(|entry| add(key.clone(), entry.as_str(), entry));
            }
            toml::Value::Table(table) if key != CREDENTIAL => {
                table.iter().for_each(|(name, entry)| add(format!("{key}.{name}"), None, entry));
            }
            _ => add(key, None, &value),
        }
    }
    items.extend(statement.files.map(|files| (("files".into(), None), files.to_string())));
    Ok(items)
}

fn compare<K: Ord>(
    now: &BTreeMap<K, String>,
    before: &BTreeMap<K, String>,
    mut line: impl FnMut(&K, Change, &String, Option<&String>),
) {
    for key in now.keys().chain(before.keys()).collect::<BTreeSet<_>>() {
        match (now.get(key), before.get(key)) {
            (Some(now), Some(before)) if now == before => line(key, Change::Same, now, None),
            (Some(now), Some(before)) => line(key, Change::Changed, now, Some(before)),
            (Some(now), None) => line(key, Change::Added, now, None),
            (None, Some(before)) => line(key, Change::Removed, before, None),
            (None, None) => {}
        }
    }
}

/// All that a statement asks for, and what the last approved one had that it has not.
pub(super) fn of_statements(
    now: &Statement,
    before: Option<(&Statement, &Grant)>,
) -> Result<Vec<Line>> {
    let (old, mut lines) = (before.map(|(old, _)| items(old)).transpose()?, Vec::new());
    compare(&items(now)?, &old.unwrap_or_default(), |(key, entry), change, value, was| {
        let item = entry
            .as_deref()
            .or(key.strip_prefix("secrets."))
            .or((key == CREDENTIAL).then_some(CREDENTIAL));
        let is_withheld =
            before.zip(item).is_some_and(|((_, grant), item)| grant.withheld.contains(item));
        let change = if is_withheld && change == Change::Same { Change::Withheld } else { change };
        lines.push(Line { change, key: key.clone(), value: value.clone(), before: was.cloned() });
    });
    Ok(lines)
}

/// The paths that differ between two inventories.
pub(super) fn of_files(
    now: &BTreeMap<String, String>,
    before: &BTreeMap<String, String>,
) -> Vec<Line> {
    let mut lines = Vec::new();
    compare(now, before, |path, change, value, was| {
        lines.push(Line { change, key: path.clone(), value: value.clone(), before: was.cloned() });
    });
    lines.retain(|line| line.change != Change::Same);
    // New files must not push a change out of sight.
    lines.sort_by_key(|line| (line.change != Change::Changed, line.change != Change::Removed));
    lines
}

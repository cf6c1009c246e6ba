//! An entry as its readers see it. Entries only ever gain members, so none is assumed.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::Hash;

/// The digests of what the hub keeps beside an entry, by their role.
pub type Kept = BTreeMap<String, Vec<Hash>>;

/// The members of one entry.
#[derive(Debug, Clone)]
pub struct Record {
    /// The name by which other entries refer to it.
    pub hash: Hash,
    /// `null` if the entry is not JSON.
    pub members: Value,
}

impl Record {
    /// Reads an entry's text.
    pub fn read(hash: Hash, text: &str) -> Self {
        Self { hash, members: serde_json::from_str(text).unwrap_or_default() }
    }

    /// What it records.
    pub fn kind(&self) -> &str {
        self.text("kind").unwrap_or_default()
    }

    /// When it was made, which is just before it was stored.
    pub fn time(&self) -> Option<DateTime<Utc>> {
        self.get("time")
    }

    /// A member, or one further down by a path such as `caller/subject`. `None` if it is null.
    pub fn value(&self, path: &str) -> Option<&Value> {
        let member = path.split('/').try_fold(&self.members, |value, name| value.get(name));
        member.filter(|value| !value.is_null())
    }

    /// A member that is text.
    pub fn text(&self, path: &str) -> Option<&str> {
        self.value(path)?.as_str()
    }

    /// The texts in a member that is a list.
    pub fn texts(&self, path: &str) -> impl Iterator<Item = &str> + use<'_> {
        self.value(path).and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str)
    }

    /// Whether a member is `true`.
    pub fn is(&self, path: &str) -> bool {
        self.value(path) == Some(&Value::Bool(true))
    }

    /// A member of any type.
    pub fn get<T: DeserializeOwned>(&self, path: &str) -> Option<T> {
        T::deserialize(self.value(path)?).ok()
    }

    /// What is kept beside it.
    pub fn kept(&self) -> Kept {
        self.get("kept").unwrap_or_default()
    }

    /// The first of what is kept in one role.
    pub fn kept_as(&self, role: &str) -> Option<Hash> {
        self.kept().get(role)?.first().copied()
    }

    /// An object with those of these members that it has.
    pub(crate) fn only(&self, names: &[&str]) -> serde_json::Map<String, Value> {
        names.iter().filter_map(|name| Some(((*name).into(), self.value(name)?.clone()))).collect()
    }
}

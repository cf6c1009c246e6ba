//! What a workspace holds, in enough detail to tell what has changed. Times do not count.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Each path in a workspace, with its kind, mode and the digest of its content.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest(BTreeMap<String, String>);

/// One difference between two manifests.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Change {
    /// From the root. Control characters, backslashes and bytes that are not text are escaped.
    pub path: String,
    /// What happened to it.
    pub kind: ChangeKind,
}

/// What happened to a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ChangeKind {
    /// It is new.
    Added,
    /// Its content, kind or mode differs.
    Changed,
    /// It is gone.
    Removed,
}

impl Manifest {
    /// In the order of their paths.
    pub fn changes_since(&self, earlier: &Self) -> Vec<Change> {
        let now = self.0.iter().filter_map(|(path, state)| match earlier.0.get(path) {
            None => Some((path, ChangeKind::Added)),
            Some(before) => (before != state).then_some((path, ChangeKind::Changed)),
        });
        let gone = earlier.0.keys().filter(|path| !self.0.contains_key(*path));
        let all: BTreeMap<_, _> = now.chain(gone.map(|path| (path, ChangeKind::Removed))).collect();
        all.into_iter().map(|(path, kind)| Change { path: path.clone(), kind }).collect()
    }

    pub(super) fn get(&self, path: &[u8]) -> Option<&str> {
        self.0.get(&shown(path)).map(String::as_str)
    }

    pub(super) fn insert(&mut self, path: &[u8], state: String) {
        self.0.insert(shown(path), state);
    }
}

pub(super) fn shown(path: &[u8]) -> String {
    let mut text = String::from("/");
    for chunk in path.utf8_chunks() {
        for character in chunk.valid().chars() {
            match character.is_control() || character == '\\' {
                true => text.extend(character.escape_default()),
                false => text.push(character),
            }
        }
        text.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    text
}

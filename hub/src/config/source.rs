//! Turns a mistake in `lazaret.toml` into a message with its line and the nearest valid name.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use toml::de::{DeTable, Deserializer};

use crate::refusal::{Kind, Refusal, Result};
use crate::text;

/// A TOML file and its text.
#[derive(Debug, Clone, Default)]
pub(crate) struct Source {
    path: PathBuf,
    text: String,
    tables: OnceLock<toml::Table>,
    /// The name and table of a submitted agent, which are read as if the file had them.
    submitted: Option<(String, toml::Table)>,
}

impl Source {
    pub(crate) fn read(path: &Path) -> Result<Self> {
        let text = text::read(path)?.replace("\r\n", "\n").replace('\r', "\n");
        Ok(Self { path: path.into(), text, ..Self::default() })
    }

    pub(super) fn add_submitted(&mut self, name: &str, table: toml::Table) {
        self.submitted = Some((name.into(), table));
    }

    /// The submitted agent's table and the keys below it, if that is where these keys lead.
    fn in_submitted<'a>(&'a self, keys: &'a [&'a str]) -> Option<(&'a toml::Table, &'a [&'a str])> {
        let (name, table) = self.submitted.as_ref()?;
        Some((table, keys.strip_prefix(&["agents", name.as_str()])?))
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn text(&self) -> &str {
        &self.text
    }

    /// The table under these keys, as it was written.
    pub(crate) fn table(&self, keys: &[&str]) -> toml::Table {
        let root = self.tables.get_or_init(|| self.text.parse().unwrap_or_default());
        let (root, keys) = self.in_submitted(keys).unwrap_or((root, keys));
        keys.iter()
            .try_fold(root, |table, key| table.get(*key)?.as_table())
            .cloned()
            .unwrap_or_default()
    }

    pub(crate) fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        let mistake = |error: toml::de::Error| {
            self.mistake_at(error.span().map(|span| span.start), with_nearest(error.message()))
        };
        let root = DeTable::parse(&self.text).map_err(mistake)?;
        let written = || toml::Table::deserialize(Deserializer::from(root.clone()));
        self.tables.get_or_init(|| written().unwrap_or_default());
        T::deserialize(Deserializer::from(root)).map_err(mistake)
    }

    /// A mistake at a key, or at the nearest table above it that the file has.
    pub(crate) fn mistake(&self, keys: &[&str], message: impl Display) -> Refusal {
        if self.in_submitted(keys).is_some() {
            return Kind::Usage.refuse("invalid_manifest", message);
        }
        let root = DeTable::parse(&self.text).ok();
        let (mut table, mut offset) = (root.as_ref().map(|root| root.get_ref()), None);
        for name in keys {
            let mut members = table.into_iter().flatten();
            let Some((key, value)) = members.find(|(key, _)| key.get_ref() == name) else { break };
            (table, offset) = (value.get_ref().as_table(), Some(key.span().start));
        }
        self.mistake_at(offset, message)
    }

    fn mistake_at(&self, offset: Option<usize>, message: impl Display) -> Refusal {
        let path = self.path.display();
        let text = match offset.and_then(|offset| self.text.get(..offset)) {
            Some(before) => {
                let index = before.matches('\n').count();
                let (number, line) = (index + 1, self.text.lines().nth(index).unwrap_or_default());
                // A database's URL may hold its password.
                let line =
                    if line.contains("://") && (line.contains('@') || line.contains("password=")) {
                        "…"
                    } else {
                        line
                    };
                format!("{path}, line {number}: {message}\n  {number} | {line}")
            }
            None => format!("{path}: {message}"),
        };
        Kind::Usage.refuse("invalid_config", text)
    }
}

/// Serde lists the valid names after an unknown one, each in backquotes.
fn with_nearest(message: &str) -> String {
    let what = match message.split(" `").next() {
        Some("unknown field") => "key",
        Some("unknown variant") => "value",
        _ => return message.into(),
    };
    let mut names = message.split('`').skip(1).step_by(2);
    let unknown = names.next().unwrap_or_default();
    let valid: Vec<_> = names.collect();
    let nearest = text::nearest(unknown, valid.iter().copied());
    format!("unknown {what} `{unknown}`; {nearest} (valid: {})", valid.join(", "))
}

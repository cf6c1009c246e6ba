//! An agent's `egress`: each entry allows requests, and may say what they do to the world.

use std::ops::Deref;

use lazaret_broker::Rule;
use lazaret_policy::Effect;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Money;

/// A rule alone, or a table with one.
#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "toml::Value")]
pub(crate) struct Egress(Entry);

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "EgressTable")]
pub(crate) struct Entry {
    pub(crate) rule: Rule,
    pub(crate) effect: Option<Effect>,
    #[serde(default)]
    pub(crate) ask: bool,
    pub(crate) cost: Option<Money>,
    #[schemars(with = "Option<super::schema::WrittenUndo>")]
    pub(crate) undo: Option<Undo>,
}

/// What takes a reversible write back. Its texts may hold placeholders. This is a stored format.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Undo {
    /// A method and a URL,
    pub(crate) request: Option<String>,
    /// or else `SERVER.TOOL`.
    pub(crate) tool: Option<String>,
    /// The request's body, or the tool's arguments.
    pub(crate) json: Option<serde_json::Value>,
}

impl Deref for Egress {
    type Target = Entry;

    fn deref(&self) -> &Entry {
        &self.0
    }
}

impl From<Rule> for Egress {
    fn from(rule: Rule) -> Self {
        Self(Entry { rule, effect: None, ask: false, cost: None, undo: None })
    }
}

impl TryFrom<toml::Value> for Egress {
    type Error = String;

    fn try_from(mut value: toml::Value) -> Result<Self, String> {
        if let Some(line) = value.as_str() {
            return line.parse::<Rule>().map(Self::from).map_err(|error| error.to_string());
        }
        let undo = value.as_table_mut().and_then(|table| table.remove("undo"));
        let entry: Entry = value.try_into().map_err(|error| error.message().to_owned())?;
        let undo = undo.map(|undo| Undo::read(undo, "request", entry.effect)).transpose()?;
        let effect = undo.as_ref().map(|_| Effect::Reversible).or(entry.effect);
        Ok(Self(Entry { undo, effect, ..entry }))
    }
}

impl Undo {
    /// `kind` is `request` or `tool`, whichever is being undone. Text alone is its value.
    pub(crate) fn read(
        value: toml::Value,
        kind: &str,
        effect: Option<Effect>,
    ) -> Result<Self, String> {
        let json = serde_json::to_value(value).map_err(|error| error.to_string())?;
        let json = if json.is_string() { serde_json::json!({ kind: json }) } else { json };
        let undo: Self = serde_json::from_value(json).map_err(|error| format!("undo: {error}"))?;
        if effect.is_some_and(|effect| effect != Effect::Reversible) {
            return Err("only a reversible write has an `undo`; leave out `effect`".into());
        }
        match (kind, &undo.request, &undo.tool) {
            ("request", Some(_), None) | ("tool", None, Some(_)) => {}
            _ => return Err(format!("this `undo` needs a `{kind}`, and may have `json`")),
        }
        crate::governance::check_undo(&undo).map(|()| undo)
    }
}

impl super::Config {
    pub(super) fn check_tool_undos(&self) -> crate::refusal::Result<()> {
        for (name, agent) in &self.agents {
            let mistake = |why| self.source.mistake(&["agents", name, "tools"], why);
            for rule in &agent.tools {
                let undo = rule.undo.clone().map(|undo| Undo::read(undo, "tool", rule.effect));
                let Some(tool) = undo.transpose().map_err(mistake)?.and_then(|undo| undo.tool)
                else {
                    continue;
                };
                if tool.split_once('.').is_none_or(|(server, _)| server != rule.server()) {
                    return Err(mistake(format!(
                        "an undo is a tool of the same server, not `{tool}`"
                    )));
                }
            }
        }
        Ok(())
    }
}

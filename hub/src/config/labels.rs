//! `[labels.NAME]`: where a kind of data comes from, and where it may go.

use lazaret_broker::Rule;
use lazaret_policy::Caller;
use schemars::JsonSchema;
use serde::Deserialize;

use super::Config;
use super::mcp::ToolRule;
use crate::refusal::Result;
use crate::text;

#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct Label {
    pub(crate) sources: Vec<Pattern>,
    pub(crate) sinks: Vec<Pattern>,
    /// The partners that may be answered: DIDs, `provider:NAME`, names, or `*` for any.
    callers: Vec<String>,
    /// Anonymous callers may be too.
    public: bool,
}

/// An egress rule, `tool:SERVER.TOOL` or `agent:NAME`.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(inline, !try_from, with = "String")]
pub(crate) enum Pattern {
    Url(Rule),
    Tool(ToolRule),
    Agent(String),
}

impl TryFrom<String> for Pattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.split_once(':') {
            Some(("tool", tool)) => tool.parse().map(Self::Tool),
            Some(("agent", name)) => Ok(Self::Agent(name.into())),
            Some(("model", _)) => Err("name the label in that model's `labels` instead".into()),
            Some(("tcp", _)) => {
                Err("labelled work cannot use a tunnel, so none is named here".into())
            }
            _ => text.parse().map(Self::Url).map_err(|error| error.to_string()),
        }
    }
}

impl Label {
    pub(crate) fn may_answer(&self, caller: &Caller) -> bool {
        let mut names = [&caller.partner, &caller.partner_name].into_iter().flatten();
        self.public || names.any(|name| self.callers.iter().any(|one| one == "*" || one == name))
    }
}

impl Config {
    pub(super) fn check_labels(&self) -> Result<()> {
        for (name, label) in &self.labels {
            if !text::is_name(name) {
                let message = format!("`{name}` cannot name a label: {}", text::NAME_RULE);
                return Err(self.source.mistake(&["labels", name], message));
            }
            for (key, patterns) in [("sources", &label.sources), ("sinks", &label.sinks)] {
                let unknown = patterns.iter().find_map(|pattern| match pattern {
                    Pattern::Url(_) => None,
                    Pattern::Agent(agent) => self.knows(agent).err(),
                    Pattern::Tool(tool) => self.check_tool(tool).err(),
                });
                if let Some(refusal) = unknown {
                    return Err(self.source.mistake(&["labels", name, key], refusal));
                }
            }
        }
        Ok(())
    }
}

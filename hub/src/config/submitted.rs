//! `[submissions]`, and how a submitted agent's table is held to the checks of a written one.

use lazaret_image::Bounds;
use schemars::JsonSchema;
use serde::Deserialize;

use super::{AgentConfig, Config, Size};
use crate::refusal::{Kind, Result};
use crate::text;

/// Of the temporary folder, where an upload lies only while it is checked or loaded.
const KEPT_FREE: u64 = 16 << 20;

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct SubmissionRules {
    /// All of one partner's uploads, as they were sent.
    pub(crate) quota: Size,
    /// One upload, unpacked.
    size: Size,
    entries: u32,
    /// One image, unpacked.
    image: Size,
    /// How many names one partner may hold.
    pub(crate) names: u16,
    /// Submitted agents that other tables and policies may name.
    pub(super) expected: Vec<String>,
}

impl Default for SubmissionRules {
    fn default() -> Self {
        Self {
            quota: Size(128 << 20),
            size: Size(128 << 20),
            entries: 20_000,
            image: Size(4 << 30),
            names: 16,
            expected: Vec::new(),
        }
    }
}

impl Config {
    pub(crate) fn upload_bounds(&self) -> Bounds {
        let (mut bounds, rules) = (Bounds::default(), &self.submissions);
        (bounds.size, bounds.entries) = (rules.size.0, rules.entries.into());
        bounds.keep_free = KEPT_FREE;
        bounds
    }

    pub(crate) fn submitted_image_bounds(&self) -> Bounds {
        let mut bounds = self.image_bounds();
        bounds.size = self.submissions.image.0;
        bounds
    }

    /// Refuses a name that is neither an agent's nor an expected one.
    pub(crate) fn knows(&self, agent: &str) -> Result<()> {
        match self.submissions.expected.iter().any(|name| name == agent) {
            true => Ok(()),
            false => self.agent(agent).map(drop),
        }
    }

    /// The file's own agent of this name. One that differs only in case would pass for it.
    pub(crate) fn written_as(&self, name: &str) -> Option<&AgentConfig> {
        let mut written = self.agents.values().filter(|agent| agent.submitted.is_none());
        written.find(|agent| agent.name.eq_ignore_ascii_case(name))
    }

    pub(super) fn check_expected(&self) -> Result<()> {
        for name in &self.submissions.expected {
            let cause = match self.written_as(name) {
                Some(_) => "this file has an agent of that name",
                None if !text::is_name(name) => text::NAME_RULE,
                None => continue,
            };
            let message = format!("{} cannot name a submitted agent: {cause}", text::quote(name));
            return Err(self.source.mistake(&["submissions", "expected"], message));
        }
        Ok(())
    }

    /// What is wrong with a table under any configuration. A partner may be told all of it.
    pub(crate) fn check_alone(
        name: &str,
        table: toml::Table,
        permissions: Option<&[String]>,
    ) -> Result<()> {
        let mut config = Self::default();
        let mut agent = config.read_submitted(name, table)?;
        permissions.iter().try_for_each(|declared| config.hold_to(&mut agent, declared))?;
        agent.check(name, &config)
    }

    /// This configuration with only a submitted agent and its interpreters, for loading that.
    pub(crate) fn around(
        &self,
        (name, table): (&str, toml::Table),
        permissions: Option<&[String]>,
        profile: &str,
    ) -> Result<Self> {
        if self.written_as(name).is_some() {
            let message = format!("the configuration has an agent `{name}`; rename one of the two");
            return Err(Kind::Usage.refuse("name_taken", message));
        }
        let mut config = self.clone();
        let mut agent = config.read_submitted(name, table)?;
        config.confine(&mut agent, profile)?;
        permissions.iter().try_for_each(|declared| config.hold_to(&mut agent, declared))?;
        agent.check(name, &config)?;
        agent.tools.iter().try_for_each(|rule| config.check_tool(rule))?;
        config.check_lent(&agent)?;
        let interpreters: Vec<_> = config.interpreters_of(&agent).cloned().collect();
        config.agents.insert(name.into(), agent);
        config.check_confidential()?;
        // The others have been equipped.
        config.agents.retain(|other, _| other == name);
        config.equip_with_models()?;
        config.agents.extend(interpreters.into_iter().map(|it| (it.name.clone(), it)));
        Ok(config)
    }

    fn read_submitted(&mut self, name: &str, table: toml::Table) -> Result<AgentConfig> {
        self.source.add_submitted(name, table.clone());
        let mistake =
            |error: toml::de::Error| self.source.mistake(&["agents", name], error.message());
        let mut agent: AgentConfig = table.try_into().map_err(mistake)?;
        agent.name = name.into();
        Ok(agent)
    }
}

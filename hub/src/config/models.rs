//! `[models.NAME]`: an endpoint that agents may think with, and what that costs.

use std::collections::BTreeMap;

use lazaret_broker::{Rule, SecretBinding};
use schemars::JsonSchema;
use serde::Deserialize;
use url::Url;

use super::{AgentConfig, Config, Money, is_plain};
use crate::refusal::Result;

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Model {
    pub(crate) api: Api,
    url: Option<Url>,
    pub(crate) secret: Option<String>,
    /// By name, which may end in `*`.
    allow: BTreeMap<String, Prices>,
    /// The labels that it may be sent.
    #[serde(default)]
    pub(crate) labels: Vec<String>,
    /// Whether a call may have the provider itself search, fetch or run things.
    #[serde(default)]
    pub(crate) hosted_tools: bool,
    /// What the two variables in the sandbox start with.
    variables: Option<String>,
    #[serde(skip)]
    pub(crate) rules: Vec<Rule>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Api {
    Openai,
    Anthropic,
    Gemini,
}

/// For a million tokens.
#[derive(Debug, Clone, Copy, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Prices {
    pub(crate) input: Money,
    pub(crate) output: Money,
    pub(crate) cache_read: Option<Money>,
    pub(crate) cache_write: Option<Money>,
}

/// What the provider's own SDKs assume.
struct Habits {
    url: &'static str,
    header: &'static str,
    variables: [&'static str; 2],
    paths: &'static [&'static str],
}

impl Api {
    fn habits(self) -> Habits {
        match self {
            Self::Openai => Habits {
                url: "https://api.openai.com/v1",
                header: "authorization",
                variables: ["OPENAI_BASE_URL", "OPENAI_API_KEY"],
                paths: &["chat/completions", "completions", "embeddings", "responses"],
            },
            Self::Anthropic => Habits {
                url: "https://api.anthropic.com",
                header: "x-api-key",
                variables: ["ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY"],
                paths: &["v1/messages"],
            },
            Self::Gemini => Habits {
                url: "https://generativelanguage.googleapis.com",
                header: "x-goog-api-key",
                variables: ["GOOGLE_GEMINI_BASE_URL", "GEMINI_API_KEY"],
                paths: &[
                    "v1beta/models/*:generateContent",
                    "v1beta/models/*:streamGenerateContent",
                    "v1/models/*:generateContent",
                    "v1/models/*:streamGenerateContent",
                ],
            },
        }
    }
}

impl Model {
    fn base(&self) -> &str {
        self.url.as_ref().map_or(self.api.habits().url, |url| url.as_str().trim_end_matches('/'))
    }

    /// Those of the most exact entry that allows this model.
    pub(crate) fn prices(&self, name: &str) -> Option<Prices> {
        let fits = |(pattern, _): &(&String, _)| {
            pattern.strip_suffix('*').is_some_and(|start| name.starts_with(start))
        };
        let widest = || self.allow.iter().filter(fits).max_by_key(|(pattern, _)| pattern.len());
        self.allow.get(name).or_else(|| widest().map(|(_, prices)| prices)).copied()
    }

    /// Gives an agent the rules, handle and variables that its SDK needs.
    fn equip(&self, agent: &mut AgentConfig) -> Result<(), String> {
        let Habits { header, variables, .. } = self.api.habits();
        let [url, key] = match &self.variables {
            Some(start) => ["BASE_URL", "API_KEY"].map(|end| format!("{start}_{end}")),
            None => variables.map(String::from),
        };
        let is_taken =
            |name: &&String| agent.env.contains_key(*name) || agent.secrets.contains_key(*name);
        if let Some(taken) = [&url, &key].into_iter().find(is_taken) {
            return Err(format!("{taken} is set twice; give one model other `variables`"));
        }
        agent.env.insert(url, self.base().into());
        agent.egress.extend(self.rules.iter().cloned().map(Into::into));
        let Some(secret) = &self.secret else {
            // The SDKs will not start without one.
            agent.env.insert(key, "none".into());
            return Ok(());
        };
        let origin = Url::parse(self.base()).map_err(|error| error.to_string())?.origin();
        let hosts = [origin.ascii_serialization()];
        let binding = serde_json::json!({ "secret": secret, "hosts": hosts, "header": header });
        let binding = toml::Value::try_from(binding).map_err(|error| error.to_string())?;
        agent.secrets.insert(key, SecretBinding::deserialize(binding).map_err(|e| e.to_string())?);
        Ok(())
    }
}

impl Config {
    /// After the checks of what each agent's own table says.
    pub(super) fn equip_with_models(&mut self) -> Result<()> {
        let Self { models, agents, labels, source, .. } = self;
        for (name, model) in models.iter_mut() {
            let mistake =
                |key, why: &dyn ToString| source.mistake(&["models", name, key], why.to_string());
            if model.url.as_ref().is_some_and(|url| !is_plain(url)) {
                return Err(mistake("url", &super::PLAIN_URL));
            }
            if model.allow.is_empty() {
                return Err(mistake("allow", &"name at least one model, with its prices"));
            }
            for label in &model.labels {
                super::find(labels, label, "", "labels").map_err(|why| mistake("labels", &why))?;
            }
            let named = model.secret.iter().try_for_each(|name| crate::secrets::check_name(name));
            named.map_err(|why| mistake("secret", &why))?;
            let rule = |path| format!("POST {}/{path}", model.base()).parse::<Rule>();
            let rules: Result<_, _> = model.api.habits().paths.iter().map(rule).collect();
            model.rules = rules.map_err(|why| mistake("url", &why))?;
        }
        for (name, agent) in agents {
            let mut rules = Vec::new();
            for used in agent.models.clone() {
                let mistake = |why: String| source.mistake(&["agents", name, "models"], why);
                let model =
                    super::find(models, &used, "", "models").map_err(|why| mistake(why.message))?;
                if model.rules.iter().any(|rule| rules.contains(rule)) {
                    return Err(mistake(format!("`{used}` has the same endpoint as another")));
                }
                rules.extend(model.rules.iter().cloned());
                model.equip(agent).map_err(mistake)?;
            }
        }
        Ok(())
    }
}

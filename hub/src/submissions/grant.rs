//! What the operator gives to one version: all that it asks for or less, under a profile.

use std::collections::{BTreeMap, BTreeSet};

use lazaret_broker::Rule;
use lazaret_image::Digest;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Manifest;
use super::manifest::CREDENTIAL;
use crate::config::Config;
use crate::config::mcp::ToolRule;
use crate::refusal::{Kind, Result};
use crate::text;

/// This is a stored format, and is in the log.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Grant {
    pub(crate) profile: String,
    /// What was asked for and is not given.
    pub(crate) withheld: BTreeSet<String>,
    /// For each variable, the stored secret.
    pub(crate) secrets: BTreeMap<String, String>,
    pub(crate) allow_private: bool,
    pub(crate) registry_login: bool,
    pub(crate) attestation: Option<String>,
    pub(crate) must_attest: Option<String>,
    pub(crate) tags: Vec<String>,
}

/// An approval as the operator sends it.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Decision {
    #[schemars(with = "String")]
    pub(crate) digest: Digest,
    pub(crate) grant: Grant,
    /// Take over none of the last approval's restrictions.
    pub(crate) afresh: bool,
}

fn wrong<T>(code: &'static str, message: String) -> Result<T> {
    Err(Kind::Usage.refuse(code, message))
}

/// For two egress rules, or two tools.
fn may_overlap(one: &str, other: &str) -> bool {
    match (one.parse::<Rule>(), other.parse(), one.parse::<ToolRule>(), other.parse()) {
        (Ok(one), Ok(other), ..) => one.may_overlap(&other),
        (.., Ok(one), Ok(other)) => one.may_overlap(&other),
        _ => false,
    }
}

impl Grant {
    /// Holds it to what was asked. It takes over the restrictions of `earlier`, so that a flag which
    /// is forgotten widens nothing.
    pub(super) fn settle(mut self, asked: &Manifest, earlier: Option<&Self>) -> Result<Self> {
        let grantable = asked.grantable();
        let usual = |item: String| item.parse::<Rule>().map_or(item, |rule| rule.to_string());
        self.withheld = self.withheld.into_iter().map(usual).collect();
        let wanted = |variable: &String| {
            asked.secrets.contains_key(variable)
                || (variable == CREDENTIAL && asked.credential.is_some())
        };
        let unasked = self.withheld.iter().find(|item| !grantable.contains(item));
        if let Some(item) = unasked.or(self.secrets.keys().find(|variable| !wanted(variable))) {
            let nearest = text::nearest(item, grantable.iter().map(String::as_str));
            return wrong(
                "not_asked",
                format!("it does not ask for {}; {nearest}", text::quote(item)),
            );
        }
        if let Some(variable) = self.secrets.keys().find(|name| self.withheld.contains(*name)) {
            return wrong(
                "invalid_grant",
                format!("{} is both given and withheld", text::quote(variable)),
            );
        }
        if let Some(earlier) = earlier {
            // Also what is not asked for this time, since it may have been spelt another way.
            let stays = |item: &&String| !self.secrets.contains_key(*item);
            self.withheld.extend(earlier.withheld.iter().filter(stays).cloned());
            self.attestation = self.attestation.or(earlier.attestation.clone());
            self.must_attest = self.must_attest.or(earlier.must_attest.clone());
            if self.tags.is_empty() {
                self.tags.clone_from(&earlier.tags);
            }
        }
        for granted in grantable.iter().filter(|item| !self.withheld.contains(*item)) {
            if let Some(withheld) = self.withheld.iter().find(|it| may_overlap(it, granted)) {
                let [granted, withheld] = [granted, withheld].map(|item| text::quote(item));
                let message = format!(
                    "{granted} would allow some of {withheld}, which is withheld; withhold both, or \
                     neither (`--afresh` drops what the last approval withheld)"
                );
                return wrong("invalid_grant", message);
            }
        }
        let is_open = |item: &&String| {
            wanted(item) && !self.withheld.contains(*item) && !self.secrets.contains_key(*item)
        };
        match grantable.iter().find(is_open).map(|variable| text::quote(variable)) {
            None => Ok(self),
            Some(variable) => wrong(
                "secret_undecided",
                format!(
                    "it asks for a secret as {variable}; see where that would go with `lazaret agent \
                     show`, then add `--secret VARIABLE=SECRET` or `--without VARIABLE`"
                ),
            ),
        }
    }

    /// What is left of a manifest, with the operator's choice of secrets.
    pub(super) fn narrow(&self, asked: &Manifest) -> Manifest {
        let mut left = asked.clone();
        left.egress.retain(|rule| !self.withheld.contains(&rule.to_string()));
        left.tools.retain(|tool| !self.withheld.contains(tool));
        left.models.retain(|model| !self.withheld.contains(model));
        left.secrets.retain(|variable, _| self.secrets.contains_key(variable));
        left.credential.take_if(|_| !self.secrets.contains_key(CREDENTIAL));
        for (variable, wanted) in left.wanted_mut() {
            wanted.secret = self.secrets.get(variable).cloned();
        }
        left
    }

    /// The configuration with the agent that this makes of a manifest.
    pub(crate) fn apply(&self, asked: &Manifest, config: &Config) -> Result<Config> {
        let mut table = self.narrow(asked).table()?;
        table.insert("tags".into(), self.tags.clone().into());
        for (key, policy) in
            [("attestation", &self.attestation), ("must_attest", &self.must_attest)]
        {
            table.extend(policy.clone().map(|policy| (key.to_owned(), policy.into())));
        }
        config.around((&asked.name, table), asked.permissions.as_deref(), &self.profile)
    }
}

//! `[budgets]`, and an agent's `budget` and `task_budget`.

use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::num::NonZeroU32;
use std::time::Duration;

use lazaret_policy::Caller;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize, Serializer};

use super::{Config, Size, Span};
use crate::refusal::Result;
use crate::text::quote;

/// Billionths of whatever currency the operator's prices are in.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "f64")]
pub(crate) struct Money(pub(crate) u64);

#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct Budgets {
    /// For each partner by itself, and for all anonymous callers together.
    partner: Budget,
    /// In place of that, by DID, `provider:NAME` or the partner's name.
    partners: BTreeMap<String, Budget>,
}

#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct Budget {
    /// Requests to the hub.
    pub(crate) requests: Caps<Count>,
    /// Tasks that have not ended.
    pub(crate) tasks: Option<NonZeroU32>,
    /// Requests, tools' calls and other actions of agents.
    pub(crate) actions: Caps<Count>,
    /// The URLs, headers and bodies that agents send.
    pub(crate) bytes_out: Caps<Size>,
    /// The sandboxes' processor time, such as `2h/d`. It is counted in microseconds.
    pub(crate) cpu: Caps<Span>,
    /// Rules' `cost` and models' tokens, in the currency of your prices.
    pub(crate) cost: Caps<Money>,
    /// The same action, again and again.
    pub(crate) repeats: Caps<Count>,
    /// The bytes out at which a task is frozen.
    pub(crate) spike: Caps<Size>,
    /// Whether an action past `actions`, `bytes_out` or `cost` is denied or waits for an approval.
    pub(crate) when_spent: WhenSpent,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum WhenSpent {
    #[default]
    Deny,
    Ask,
}

/// So much in each period, or with no period in all.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Cap {
    pub(crate) most: u64,
    pub(crate) per: Option<Duration>,
    pub(crate) written: String,
}

/// One cap or a list of them, all of which hold.
#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "toml::Value", bound = "U: Unit")]
pub(crate) struct Caps<U>(pub(crate) Vec<Cap>, PhantomData<U>);

#[derive(Debug, Clone)]
pub(crate) struct Count;

pub(crate) trait Unit {
    fn amount(text: &str) -> Result<u64, String>;
}

impl Unit for Count {
    fn amount(text: &str) -> Result<u64, String> {
        let count = text.parse::<u32>().map(u64::from);
        count.map_err(|_| format!("{} is not a whole number", quote(text)))
    }
}

impl Unit for Size {
    fn amount(text: &str) -> Result<u64, String> {
        Self::try_from(toml::Value::from(text)).map(|size| size.0)
    }
}

impl Unit for Span {
    fn amount(text: &str) -> Result<u64, String> {
        text.parse().map(|Self(time)| time.as_micros().try_into().unwrap_or(u64::MAX))
    }
}

impl Unit for Money {
    fn amount(text: &str) -> Result<u64, String> {
        let number: f64 =
            text.parse().map_err(|_| format!("{} is not a plain number", quote(text)))?;
        Self::try_from(number).map(|money| money.0)
    }
}

impl TryFrom<f64> for Money {
    type Error = String;

    fn try_from(units: f64) -> Result<Self, String> {
        match (0.0..=1e9).contains(&units) {
            true => Ok(Self((units * 1e9).round() as u64)),
            false => Err(format!("a cost is from 0 to a billion, not {units}")),
        }
    }
}

impl Money {
    pub(crate) fn units(self) -> f64 {
        self.0 as f64 / 1e9
    }
}

impl Serialize for Money {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_f64(self.units())
    }
}

impl<U> Default for Caps<U> {
    fn default() -> Self {
        Self(Vec::new(), PhantomData)
    }
}

impl<U: Unit> TryFrom<toml::Value> for Caps<U> {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        let cap = |value: &toml::Value| {
            let written = value.as_str().map_or_else(|| value.to_string(), String::from);
            let (amount, period) = written.split_once('/').unzip();
            let per = period.map(Span::of_period).transpose()?;
            Ok(Cap { most: U::amount(amount.unwrap_or(&written).trim())?, per, written })
        };
        let listed = value.as_array().map_or(std::slice::from_ref(&value), Vec::as_slice);
        let mut caps = listed.iter().map(cap).collect::<Result<Vec<_>, String>>()?;
        caps.sort_by_key(|cap| cap.per);
        if caps.windows(2).any(|pair| matches!(pair, [a, b] if a.per == b.per)) {
            return Err("two of these have the same period".into());
        }
        Ok(Self(caps, PhantomData))
    }
}

impl Budget {
    pub(crate) fn may_ask(&self) -> bool {
        self.when_spent == WhenSpent::Ask || !self.spike.0.is_empty()
    }

    /// The key that does not fit, and why.
    fn mistake(&self, of_task: bool) -> Option<(&'static str, &'static str)> {
        let breakers = [("repeats", &self.repeats.0), ("spike", &self.spike.0)];
        let rates = [("requests", &self.requests.0)];
        let totals = [
            ("actions", &self.actions.0),
            ("bytes_out", &self.bytes_out.0),
            ("cpu", &self.cpu.0),
            ("cost", &self.cost.0),
        ];
        let (foreign, periodic, home) = match of_task {
            true => (&rates[..], breakers.into(), "it is for a partner or an agent, not a task"),
            false => (&breakers[..], [&rates[..], &totals].concat(), "it is for a `task_budget`"),
        };
        let is_endless = |(_, caps): &&(_, &Vec<Cap>)| caps.iter().any(|cap| cap.per.is_none());
        (foreign.iter().find(|(_, caps)| !caps.is_empty()).map(|(key, _)| (*key, home)))
            .or(self.tasks.filter(|_| of_task).map(|_| ("tasks", home)))
            .or(periodic.iter().find(is_endless).map(|(key, _)| {
                (*key, "it needs a period after a slash, as in \"100/h\" or \"5GiB/7d\"")
            }))
    }
}

impl Budgets {
    pub(crate) fn limits_requests(&self) -> bool {
        self.partners.values().chain([&self.partner]).any(|budget| !budget.requests.0.is_empty())
    }

    /// The operator has none.
    pub(crate) fn of(&self, caller: &Caller) -> Option<&Budget> {
        let names = [&caller.partner, &caller.partner_name].map(Option::as_deref);
        (caller.kind != "operator").then(|| self.of_partner(names))
    }

    /// By its DID, or else by its name.
    pub(crate) fn of_partner(&self, names: [Option<&str>; 2]) -> &Budget {
        let own = names.into_iter().flatten().find_map(|name| self.partners.get(name));
        own.unwrap_or(&self.partner)
    }
}

impl Config {
    pub(super) fn check_budgets(&self) -> Result<()> {
        let mut all = vec![(vec!["budgets", "partner"], &self.budgets.partner, false)];
        for (name, budget) in &self.budgets.partners {
            all.push((vec!["budgets", "partners", name], budget, false));
        }
        for (name, profile) in &self.profiles {
            all.push((vec!["profiles", name, "budget"], &profile.budget, false));
            all.push((vec!["profiles", name, "task_budget"], &profile.task_budget, true));
        }
        for (name, agent) in &self.agents {
            all.push((vec!["agents", name, "budget"], &agent.budget, false));
            all.push((vec!["agents", name, "task_budget"], &agent.task_budget, true));
        }
        for (mut keys, budget, of_task) in all {
            if let Some((key, why)) = budget.mistake(of_task) {
                keys.push(key);
                return Err(self.source.mistake(&keys, format!("`{key}`: {why}")));
            }
        }
        Ok(())
    }
}

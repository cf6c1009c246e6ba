//! What one task hands down to another, and what two hubs sign when they are on either side of that.

use std::collections::{BTreeMap, BTreeSet};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use lazaret_identity::vouch::{Purpose, VouchedKeys};
use lazaret_identity::{Did, Error, SigningKey, json, jws};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Hash;

/// The most tasks from the first to the last, over all hubs.
pub const LONGEST_PATH: usize = 24;

/// Who asked for the first task of a tree.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "they are named as in that task's admission")]
pub struct Origin {
    pub hub: String,
    pub task: String,
    pub kind: String,
    pub authority: String,
    pub subject: String,
}

/// The bounds of a task, and of all that it starts.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Terms {
    /// The same all the way down.
    pub origin: Origin,
    /// Each agent from the first to this task's own, as `HUB/AGENT`.
    pub path: Vec<String>,
    /// The agents that it may call.
    pub scope: BTreeSet<String>,
    /// How many calls may follow one from another below it.
    pub depth: u8,
    /// What another hub has allowed for all of it: `actions`, `bytes_out`, `cpu` in microseconds,
    /// and `cost` in billionths.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub budget: BTreeMap<String, u64>,
    /// How long that hub will wait for it, in milliseconds.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deadline_ms: Option<u64>,
    /// Those that its first message came with.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub labels: BTreeSet<String>,
}

impl Terms {
    /// An agent's name in a path.
    pub fn place(hub: &str, agent: &str) -> String {
        format!("{hub}/{agent}")
    }

    /// The terms of a task that these lead to, for an agent with its own `scope` and `depth`.
    pub fn below(&self, (hub, agent): (&str, &str), scope: &BTreeSet<String>, depth: u8) -> Self {
        Self {
            path: self.path.iter().cloned().chain([Self::place(hub, agent)]).collect(),
            scope: self.scope.intersection(scope).cloned().collect(),
            depth: self.depth.min(depth),
            ..self.clone()
        }
    }

    /// What a task on this agent has taken beyond the terms `above` it, if anything.
    pub fn beyond(&self, above: &Self, (hub, agent): (&str, &str)) -> Option<&'static str> {
        let place = Self::place(hub, agent);
        let follows = self.path.split_last() == Some((&place, &above.path));
        match () {
            () if !above.scope.contains(agent) || !self.scope.is_subset(&above.scope) => {
                Some("scope")
            }
            () if !follows || above.path.contains(&place) => Some("path"),
            () => self.looser_than(above),
        }
    }

    /// The same for all that does not depend on one hub's names for its agents.
    pub(crate) fn looser_than(&self, above: &Self) -> Option<&'static str> {
        let within = |own: Option<&u64>, most: &u64| own.is_some_and(|own| own <= most);
        let checks = [
            ("origin", self.origin == above.origin),
            ("depth", self.depth <= above.depth),
            ("budget", above.budget.iter().all(|(name, most)| within(self.budget.get(name), most))),
            ("deadline", above.deadline_ms.iter().all(|ms| within(self.deadline_ms.as_ref(), ms))),
            ("labels", self.labels.is_superset(&above.labels)),
        ];
        checks.into_iter().find(|(_, holds)| !holds).map(|(what, _)| what)
    }
}

/// Something that one hub says to another. It can be checked with the speaker's DID alone.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Said<T> {
    /// The hub that says it.
    pub iss: Did,
    /// The hub that it is said to.
    pub aud: Did,
    /// When, in seconds since 1970.
    pub iat: i64,
    /// The root's statement of the speaker's keys.
    pub keys: String,
    /// What is said.
    pub claims: T,
}

/// One of the things that hubs say. None passes as another.
pub trait Claims: Serialize + DeserializeOwned {
    /// The `typ` of its JWS.
    const TYP: &str;
}

/// A hub asks another for a task, on behalf of whoever asked it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct OnBehalfOf {
    /// The asking hub's task.
    pub task: String,
    /// Its `dispatch` entry.
    pub parent: Hash,
    /// The agent that is asked, by the other hub's name for it.
    pub agent: String,
    /// Of the message's parts, under the salt that goes with the statement.
    pub request: Hash,
    /// Its `scope` names that agent, and those that it may call in turn.
    pub terms: Terms,
}

/// The asking hub has the receipt, and agrees with it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Acknowledgment {
    /// The other hub's task.
    pub task: String,
    /// The other hub's `outcome` entry.
    pub outcome: Hash,
    /// The digest of the receipt.
    pub receipt: Hash,
    /// The asking hub's `outcome` entry, which names that.
    pub entry: Hash,
}

impl Claims for OnBehalfOf {
    const TYP: &str = "lazaret-on-behalf-of+jwt";
}

impl Claims for Acknowledgment {
    const TYP: &str = "lazaret-acknowledgment+jwt";
}

impl<T: Claims> Said<T> {
    /// Signs it with one of the speaker's keys for requests.
    pub fn sign(&self, key: &SigningKey) -> Result<String, Error> {
        jws::sign(key, T::TYP, self)
    }

    /// Checks that the hub which it names as `iss` has said it. Whether that is the right hub is for
    /// the caller to check.
    pub fn open(token: &str) -> Result<Self, Error> {
        let payload = token.split('.').nth(1).and_then(|part| URL_SAFE_NO_PAD.decode(part).ok());
        let said: Self = json::parse(&payload.ok_or(Error::Token("it is not a JWS".into()))?)?;
        let vouched = VouchedKeys::verify(&said.keys, &said.iss)?;
        jws::verify(token, T::TYP, vouched.keys(Purpose::Requests)).map(|_| said)
    }
}

//! What the store knows of a sandbox that has been saved. This is a stored format.

use std::time::Duration;

use chrono::{DateTime, Utc};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::admission::Pass;
use crate::refusal::{Kind, Result};

const FORMAT: u32 = 1;
/// How many of the hub's own checkpoints a sandbox keeps, beside the operator's.
const AUTOMATIC_OF_WORKSPACE: usize = 4;
const AUTOMATIC_OF_MEMORY: usize = 1;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Record {
    v: u32,
    pub(super) name: String,
    pub(super) agent: String,
    pub(super) tier: String,
    pub(super) saves_memory: bool,
    /// `None` for the operator's, which never have a task.
    pub(super) owner: Option<Owner>,
    /// Its owner's next task goes to it.
    pub(super) at_home: bool,
    /// The operator has made or saved it, or it is an interpreter's, so it outlasts its tasks.
    pub(super) kept: bool,
    pub(super) created: DateTime<Utc>,
    pub(super) used: DateTime<Utc>,
    /// How long it had run when it was last saved.
    pub(super) ran: Duration,
    /// Oldest first.
    pub(super) checkpoints: Vec<Checkpoint>,
    /// The number of the last checkpoint ever made.
    pub(super) made: u32,
    /// The checkpoint that it was last saved to or restored from.
    pub(super) base: Option<u32>,
    /// The same, for as long as no message, command or file has reached it since.
    pub(super) current: Option<u32>,
    /// Its one checkpoint is in its archive.
    pub(super) archived: bool,
    /// The name of that archive in the object store, if it is not in the state folder.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) object: Option<String>,
    /// It is an interpreter's context, and holds what commands have left.
    #[serde(default)]
    pub(super) begun: bool,
}

/// The caller whose tasks a sandbox serves.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Owner {
    /// As the store compares callers.
    pub(crate) key: String,
    pub(crate) partner: Option<String>,
    /// `None` if it serves all of the caller's contexts.
    pub(crate) context: Option<String>,
    /// The admission of its latest task.
    pub(crate) pass: Pass,
}

/// Whose sandbox it is, and for which context if it is not for all of them.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) struct Home {
    agent: String,
    owner: String,
    context: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Checkpoint {
    pub(crate) number: u32,
    pub(crate) created: DateTime<Utc>,
    /// It holds the machine's memory, and not only the workspace.
    pub(crate) memory: bool,
    /// The operator asked for it, so newer ones do not push it out.
    pub(crate) pinned: bool,
    /// The same, for the caller whose context it is.
    #[serde(default)]
    pub(crate) named: bool,
    /// Bytes on disk.
    pub(crate) size: u64,
}

impl Owner {
    pub(super) fn home(&self, agent: &str) -> Home {
        Home { agent: agent.into(), owner: self.key.clone(), context: self.context.clone() }
    }
}

impl Record {
    /// Whether it is a confidential VM, of which nothing is ever saved.
    pub(super) fn is_sealed(&self) -> bool {
        self.tier == lazaret_runtime::Tier::Confidential.to_string()
    }

    pub(super) fn new(name: &str, agent: &str, owner: Option<Owner>, at_home: bool) -> Self {
        let now = Utc::now();
        Self {
            v: FORMAT,
            name: name.into(),
            agent: agent.into(),
            tier: String::new(),
            saves_memory: false,
            kept: owner.is_none(),
            owner,
            at_home,
            created: now,
            used: now,
            ran: Duration::ZERO,
            checkpoints: Vec::new(),
            made: 0,
            base: None,
            current: None,
            archived: false,
            object: None,
            begun: false,
        }
    }

    pub(super) fn read(text: &str) -> Result<Self> {
        serde_json::from_str::<Self>(text).ok().filter(|record| record.v == FORMAT).ok_or_else(
            || Kind::Usage.refuse("unusable_file", "a saved sandbox needs a newer Lazaret"),
        )
    }

    pub(super) fn home(&self) -> Option<Home> {
        self.owner.as_ref().filter(|_| self.at_home).map(|owner| owner.home(&self.agent))
    }

    pub(super) fn checkpoint(&self, number: u32) -> Result<&Checkpoint> {
        self.checkpoints.iter().find(|one| one.number == number).ok_or_else(|| {
            let advice = format!("see `lazaret sandbox checkpoints {}`", self.name);
            Kind::NotFound
                .refuse("unknown_checkpoint", format!("it has no checkpoint {number}; {advice}"))
        })
    }

    /// Makes a new checkpoint the current one, and lets the hub's oldest go.
    pub(super) fn add(&mut self, checkpoint: Checkpoint) {
        let most = if checkpoint.memory { AUTOMATIC_OF_MEMORY } else { AUTOMATIC_OF_WORKSPACE };
        // A pinned one takes the place of the hub's own latest.
        let most = most - usize::from(checkpoint.pinned);
        self.made = checkpoint.number;
        self.stand_at(checkpoint.number);
        self.checkpoints.push(checkpoint);
        let automatic = self.checkpoints.iter().rev().filter(|one| !one.pinned && !one.named);
        let old: Vec<_> = automatic.skip(most).map(|one| one.number).collect();
        self.keep_only(|number| !old.contains(&number));
    }

    pub(super) fn last_named(&self) -> Option<u32> {
        self.checkpoints.iter().rfind(|one| one.named).map(|one| one.number)
    }

    pub(super) fn name(&mut self, number: u32, named: bool) {
        let found = self.checkpoints.iter_mut().find(|one| one.number == number);
        found.into_iter().for_each(|one| one.named = named);
    }

    /// Whether it holds something that only the operator may delete.
    pub(super) fn is_the_operators(&self) -> bool {
        self.archived || self.checkpoints.iter().any(|one| one.pinned)
    }

    pub(super) fn stand_at(&mut self, number: u32) {
        (self.base, self.current) = (Some(number), Some(number));
    }

    pub(super) fn keep_only(&mut self, keep: impl Fn(u32) -> bool) {
        self.checkpoints.retain(|one| keep(one.number));
        self.base = self.base.filter(|number| keep(*number));
        self.current = self.current.filter(|number| keep(*number));
        self.archived &= !self.checkpoints.is_empty();
        self.object.take_if(|_| !self.archived);
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn the_hubs_checkpoints_are_bounded_and_never_push_out_the_operators_or_the_newest() {
        let mut random = SmallRng::seed_from_u64(6);
        let (mut record, mut pinned) = (Record::new("n", "a", None, false), Vec::new());
        for number in 1..300 {
            let (memory, is_pinned) = (random.random_bool(0.2), random.random_bool(0.2));
            pinned.extend(is_pinned.then_some(number));
            let created = record.created;
            record.add(Checkpoint {
                number,
                created,
                memory,
                pinned: is_pinned,
                named: false,
                size: 0,
            });
            assert_eq!(record.current, Some(number));
            assert!(pinned.iter().chain([&number]).all(|one| record.checkpoint(*one).is_ok()));
            let most = if memory { AUTOMATIC_OF_MEMORY } else { AUTOMATIC_OF_WORKSPACE };
            assert!(record.checkpoints.len() <= pinned.len() + most);
        }
    }

    #[test]
    fn a_record_of_another_format_is_refused() {
        let mut record = Record::new("n", "a", None, false);
        assert!(Record::read(&serde_json::to_string(&record).unwrap()).is_ok());
        record.v += 1;
        assert!(Record::read(&serde_json::to_string(&record).unwrap()).is_err());
    }
}

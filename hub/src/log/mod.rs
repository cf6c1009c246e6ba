//! The hub's side of the provenance log: what it records, the sequencer that signs it, and the
//! catalog through which it is read.

mod action;
mod activity;
mod catalog;
mod event;
mod export;
mod lifecycle;
mod query;
mod receipts;
mod sequencer;
mod skim;
mod trail;
mod tree;
pub(crate) mod witness;

pub(crate) use action::{Attempt, Governed};
pub(crate) use activity::{Inside, Place, Seen};
pub(crate) use catalog::{Catalog, Lag};
pub(crate) use event::{Delegation, Event, Peered, Repeatable};
pub(crate) use export::Export;
pub(crate) use lazaret_provenance::Digest;
pub(crate) use lifecycle::{By, Operation, Restored};
pub(crate) use query::{Page, Question, Row};
pub(crate) use receipts::Reader;
pub(crate) use sequencer::Sequencer;
pub(crate) use trail::{Trail, new_salt};
pub(crate) use tree::Node;

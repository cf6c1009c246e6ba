//! ANP's documents: an Agent Description, its OpenRPC interface, and the methods for tasks that
//! the hub gives every agent.

mod description;
mod interface;
mod openrpc;
mod task;

pub use description::{Addresses, Description, Offer, describe};
pub use interface::{Interface, Method, Parameter};
pub use openrpc::{CANCEL, CAPABILITIES, LONGEST_WAIT, POLL, SEND, SUBMIT, USUAL_WAIT, openrpc};
pub use task::{File, Report, State, Submission};

/// Where a domain lists its Agent Descriptions.
pub const DISCOVERY_PATH: &str = ".well-known/agent-descriptions";

/// Why a document or a call's parameters cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Malformed(String);

//! Who is at the console, and what each role may do.

use std::collections::BTreeSet;

use clap::ValueEnum;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::refusal::{Refusal, Result};

pub(super) const LONGEST_NAME: usize = 256;

#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    JsonSchema,
    ValueEnum,
)]
#[serde(rename_all = "lowercase")]
#[schemars(rename = "OperatorRole")]
pub(crate) enum Role {
    /// Sees how things stand, and no payload
    Viewer,
    /// Also searches and exports the log
    Auditor,
    /// Also reads tasks and held requests, and answers approvals
    Approver,
    /// Does all that the console does
    Admin,
}

/// What a route needs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Right {
    See,
    Audit,
    /// It shows a payload or its salt, so each use is logged.
    Read,
    Approve,
    Administer,
    /// No role has it: it takes the state folder.
    Own,
}

/// This is a stored format, in the log.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Operator {
    pub(crate) name: String,
    pub(crate) roles: BTreeSet<Role>,
    /// The OpenID provider that vouches for them, and its name for them. A link has neither.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) issuer: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) subject: Option<String>,
}

impl Role {
    pub(crate) const ALL: [Self; 4] = [Self::Viewer, Self::Auditor, Self::Approver, Self::Admin];

    pub(crate) fn has(self, right: Right) -> bool {
        match right {
            Right::See => true,
            Right::Audit => matches!(self, Self::Auditor | Self::Admin),
            Right::Read | Right::Approve => matches!(self, Self::Approver | Self::Admin),
            Right::Administer => self == Self::Admin,
            Right::Own => false,
        }
    }
}

impl Right {
    pub(super) const OF_ROLES: [Self; 5] =
        [Self::See, Self::Audit, Self::Read, Self::Approve, Self::Administer];

    pub(crate) fn needs(self) -> &'static str {
        match self {
            Self::See => "this needs a role",
            Self::Audit => "this needs the role auditor or admin",
            Self::Read | Self::Approve => "this needs the role approver or admin",
            Self::Administer => "this needs the role admin",
            Self::Own => "no role allows this; use the command line on the hub's machine",
        }
    }
}

impl Operator {
    pub(crate) fn invited(name: String, roles: Vec<Role>) -> Result<Self> {
        if name.trim().is_empty() || name.len() > LONGEST_NAME || roles.is_empty() {
            let message = format!("a link needs a role, and a name of 1 to {LONGEST_NAME} bytes");
            return Err(Refusal::invalid_params(message));
        }
        Ok(Self { name, roles: roles.into_iter().collect(), issuer: None, subject: None })
    }

    pub(crate) fn has(&self, right: Right) -> bool {
        self.roles.iter().any(|role| role.has(right))
    }
}

//! What the log records of a sandbox's life. These shapes are a stored format, so they only ever grow.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Digest;

/// One without `by` is the operator's.
#[derive(Debug, Serialize)]
#[serde(tag = "operation", rename_all = "snake_case")]
pub(crate) enum Operation<'a> {
    Spawn,
    Exec {
        command: Digest,
        stdin: Digest,
    },
    CopyIn {
        path: Digest,
        content: Digest,
    },
    CopyOut {
        path: Digest,
    },
    /// What a copy out found, before the operator gets it.
    CopiedOut {
        path: Digest,
        content: Digest,
    },
    Checkpoint {
        by: By,
        checkpoint: u32,
        memory: bool,
        skipped: bool,
    },
    Pause {
        by: By,
        checkpoint: u32,
    },
    Resume {
        by: By,
        checkpoint: u32,
    },
    /// The checkpoint's memory no longer fits the agent, so only its workspace is restored.
    StaleMemory {
        checkpoint: u32,
    },
    Rollback {
        #[serde(skip_serializing_if = "Option::is_none")]
        by: Option<By>,
        checkpoint: u32,
    },
    Fork {
        #[serde(skip_serializing_if = "Option::is_none")]
        by: Option<By>,
        checkpoint: u32,
    },
    /// The new sandbox of a fork.
    Forked {
        from: &'a str,
        checkpoint: u32,
    },
    Diff {
        from: Option<u32>,
        to: Option<u32>,
    },
    Kill,
    /// It was ended at its age, since it could not be saved.
    Unsaved,
    Archive {
        checkpoint: u32,
    },
    Delete {
        by: By,
        checkpoint: Option<u32>,
    },
}

/// Who or what brought an operation about.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum By {
    Operator,
    /// Every task in the sandbox waits for input.
    Waiting,
    Message,
    Idle,
    Age,
    Shutdown,
    /// Its worker is being drained.
    Drain,
    Expiry,
    Revocation,
    /// The caller whose context it is.
    Caller,
    /// Its partner has needed room for another context.
    Quota,
    /// The task that had called it has ended.
    Parent,
}

/// How much of a checkpoint a sandbox got back.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Restored {
    Memory,
    Workspace,
    /// The workspace, since the memory no longer fits the agent.
    StaleMemory,
}

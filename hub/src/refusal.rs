//! The one error type: a kind that each protocol maps to its own, a stable code, and a message
//! that names the cause and says what to do.

use std::borrow::Cow;
use std::fmt::Display;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// What went wrong, as far as a protocol or an exit status needs to tell.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Kind {
    /// A wrong call or configuration.
    Usage,
    /// A check or a task that failed.
    Failed,
    Unauthenticated,
    Forbidden,
    NotFound,
    TooLarge,
    TooSlow,
    Busy,
    /// A caller has used its share for now.
    Quota,
    Internal,
    NotJson,
    InvalidRequest,
    UnknownMethod,
    InvalidParams,
    TaskNotFound,
    TaskNotCancelable,
    PushNotSupported,
    Unsupported,
    ContentType,
    BadAgent,
    ExtensionRequired,
    Version,
}

#[derive(Debug, Clone, thiserror::Error, Serialize, Deserialize)]
#[error("{message}")]
pub(crate) struct Refusal {
    pub(crate) kind: Kind,
    pub(crate) code: Cow<'static, str>,
    pub(crate) message: String,
    /// The seconds after which the same request may pass, or 0 if that is not known.
    #[serde(default)]
    pub(crate) wait: u32,
}

pub(crate) type Result<T, E = Refusal> = std::result::Result<T, E>;

impl Kind {
    pub(crate) fn refuse(
        self,
        code: impl Into<Cow<'static, str>>,
        message: impl Display,
    ) -> Refusal {
        Refusal { kind: self, code: code.into(), message: message.to_string(), wait: 0 }
    }
}

impl Refusal {
    /// Says how long its cause will last.
    pub(crate) fn lasting(self, left: Duration) -> Self {
        Self { wait: left.as_secs().saturating_add(1).try_into().unwrap_or(u32::MAX), ..self }
    }

    /// The seconds after which to try again, if that can help.
    pub(crate) fn retry_after(&self) -> Option<u32> {
        matches!(self.kind, Kind::Busy | Kind::Quota).then_some(self.wait.max(1))
    }

    /// A fault of the hub's own. The cause goes to the operator, never to the caller.
    pub(crate) fn internal(cause: impl Display) -> Self {
        tracing::error!("{cause}");
        Kind::Internal.refuse("internal", "the hub failed; its operator's log has the cause")
    }

    pub(crate) fn invalid_params(message: impl Display) -> Self {
        Kind::InvalidParams.refuse("invalid_params", message)
    }

    /// A file that the user named, or that the hub keeps, cannot be used.
    pub(crate) fn file(path: &std::path::Path, cause: impl Display) -> Self {
        Kind::Usage.refuse("unusable_file", format!("{}: {cause}", path.display()))
    }
}

impl From<lazaret_runtime::Error> for Refusal {
    fn from(error: lazaret_runtime::Error) -> Self {
        let kind = match error {
            lazaret_runtime::Error::Invalid { .. } => Kind::Usage,
            _ => Kind::Failed,
        };
        kind.refuse(error.code(), error)
    }
}

impl From<lazaret_vfio::Error> for Refusal {
    fn from(error: lazaret_vfio::Error) -> Self {
        Kind::Failed.refuse(error.code(), error)
    }
}

pub(crate) fn store_unavailable() -> Refusal {
    Kind::Busy.refuse("store_unavailable", "the hub cannot use its store; try again later")
}

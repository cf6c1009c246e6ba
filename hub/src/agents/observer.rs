//! What only the operator may see of a sandbox: what its agent prints, and its denials.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use crate::submissions::Tap;
use crate::text::cut;

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Notice {
    Stderr(String),
    Denial(Denial),
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Denial {
    pub(crate) method: String,
    pub(crate) url: String,
    pub(crate) code: String,
    pub(crate) message: Option<String>,
    pub(crate) suggestion: Option<String>,
}

impl Denial {
    pub(super) fn new(
        method: &str,
        url: &str,
        code: &str,
        message: Option<&str>,
        suggestion: Option<&str>,
    ) -> Self {
        let [method, url, code] = [method, url, code].map(cut);
        Self { method, url, code, message: message.map(cut), suggestion: suggestion.map(cut) }
    }
}

#[derive(Debug, Clone)]
pub(crate) enum Observer {
    /// The hub's own standard error.
    Console,
    /// The same, and the owner of a submitted agent where it may hear.
    Tapped(Arc<Tap>),
    /// An author who is watching this one task.
    Author(mpsc::Sender<Notice>),
}

impl Notice {
    pub(crate) fn printed(bytes: &[u8]) -> Self {
        Self::Stderr(String::from_utf8_lossy(bytes).into_owned())
    }
}

impl Observer {
    pub(crate) async fn tell(&self, agent: &str, sandbox: &str, notice: Notice) {
        if let (Self::Tapped(tap), Notice::Stderr(text)) = (self, &notice) {
            tap.hear(agent, sandbox, text).await;
        }
        match (self, notice) {
            // An author who has left no longer needs it.
            (Self::Author(author), notice) => drop(author.send(notice).await),
            (_, Notice::Stderr(text)) => {
                tracing::info!(agent, sandbox, stderr = text.trim_end(), "an agent wrote")
            }
            (_, Notice::Denial(Denial { method, url, code, suggestion, .. })) => {
                tracing::warn!(agent, sandbox, method, url, code, suggestion, "egress denied");
            }
        }
    }

    /// Returns when an author stops watching. Nobody else could finish that task.
    pub(crate) async fn left(&self) {
        match self {
            Self::Author(author) => author.closed().await,
            Self::Console | Self::Tapped(_) => std::future::pending().await,
        }
    }
}

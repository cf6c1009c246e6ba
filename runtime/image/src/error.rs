//! Why an image could not be had.

use std::fmt::Display;
use std::io;
use std::path::Path;

/// Why an image could not be had. Its text includes the fix, where there is one.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The name is malformed, or leads to no image that can run here.
    #[error("{0}")]
    NotFound(String),
    /// The image breaks its format.
    #[error("{0}")]
    Invalid(String),
    /// Some content is not what its digest or size promised.
    #[error("{0}")]
    Mismatch(String),
    /// The image is over one of the [`Bounds`](crate::Bounds).
    #[error("{0}")]
    TooLarge(String),
    /// The registry wants other credentials.
    #[error("{0}")]
    Denied(String),
    /// A request was not made, because the configuration does not allow it.
    #[error("{0}")]
    Forbidden(String),
    /// The registry cannot be reached, or failed.
    #[error("{0}")]
    Unavailable(String),
    /// Something failed on the host.
    #[error("{0}")]
    Host(String),
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// A stable name for this kind of error.
    pub fn code(&self) -> &'static str {
        match self {
            Self::NotFound(_) => "image_not_found",
            Self::Invalid(_) => "image_invalid",
            Self::Mismatch(_) => "image_mismatch",
            Self::TooLarge(_) => "image_too_large",
            Self::Denied(_) => "registry_denied",
            Self::Forbidden(_) => "registry_forbidden",
            Self::Unavailable(_) => "registry_unavailable",
            Self::Host(_) => "image_failed",
        }
    }

    /// A failure to read `what`: one of ours that travelled through a reader, or else damage.
    pub(crate) fn reading(what: impl Display, error: io::Error) -> Self {
        error.downcast().unwrap_or_else(|error| {
            Self::Invalid(format!("{what} cannot be read: {}", quote(error.to_string())))
        })
    }
}

/// Names the file that the system's error is about.
pub(crate) trait At<T> {
    fn at(self, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> At<T> for Result<T, E> {
    fn at(self, path: &Path) -> Result<T> {
        self.map_err(|error| Error::Host(format!("{}: {}", path.display(), error.into())))
    }
}

/// An image's or a registry's words as a message may repeat them: short, and on one line.
pub(crate) fn quote(words: impl AsRef<[u8]>) -> String {
    let words = String::from_utf8_lossy(words.as_ref());
    let start: String =
        words.chars().take(200).map(|c| if c.is_control() { '?' } else { c }).collect();
    format!("`{start}{}`", if words.chars().nth(200).is_some() { "…" } else { "" })
}

//! The same API where no [`crate::Runtime`] can be opened, and so none of these is ever made.

use std::io;
use std::sync::Arc;

use super::{Host, Line};
use crate::{ByteStream, Error, Pool, Spec};

/// An agent that can be sent to workers.
#[derive(Debug)]
pub struct Portable(());

/// What one hub has had a worker make.
#[derive(Debug)]
pub struct Workshop(());

impl Portable {
    pub(crate) fn stage(_: impl Sized, _: Spec) -> Result<Arc<Self>, Error> {
        Err(Error::NeedsLinux)
    }

    /// Fails, for want of Linux.
    pub async fn pool(self: &Arc<Self>, _: Arc<dyn Line>, _: usize) -> Result<Pool, Error> {
        Err(Error::NeedsLinux)
    }

    /// Never.
    pub fn saves_memory(&self) -> bool {
        false
    }
}

impl Workshop {
    pub(crate) fn new(_: impl Sized, _: Host) -> Self {
        Self(())
    }

    /// Fails, for want of Linux.
    pub async fn serve(&self, _: Box<dyn ByteStream>) -> io::Result<()> {
        Err(io::Error::other(Error::NeedsLinux))
    }
}

//! All that a tier does: launch, stop and meter; and, if it can, save and restore memory.

use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use lazaret_guest_protocol::{Failure, Resource};
use lazaret_vfio::Lease;

use crate::{ByteStream, Error, Facts, Usage};

pub(crate) type Pending<'a, T> = Pin<Box<dyn Future<Output = Result<T, Error>> + Send + 'a>>;
pub(crate) type Launching = Pending<'static, Launched>;

/// What one launch is given.
#[derive(Default)]
pub(crate) struct Extras {
    /// GPUs, which it holds until its hypervisor is gone.
    pub(crate) lease: Option<Lease>,
    /// Against whom a worker counts those.
    pub(crate) partner: Option<String>,
    /// On a worker, the key that a confidential VM is to obey.
    pub(crate) hub_key: Option<crate::PublicKey>,
}

/// Makes the sandboxes of one agent.
pub(crate) trait Launcher: Send + Sync {
    /// What is true of each of them. The id is left empty.
    fn facts(&self) -> Facts;

    /// Starts a guest. Dropping the future must leave nothing behind.
    fn launch(self: Arc<Self>, id: &str) -> Launching;

    /// The same, for the tiers that need more.
    fn launch_with(self: Arc<Self>, id: &str, _: Extras) -> Launching {
        self.launch(id)
    }

    /// Turns a guest's report that it could not set itself up into a cause and a fix.
    fn explain(&self, failure: &Failure) -> Error;

    /// How long a launch may take.
    fn patience(&self) -> Duration {
        Duration::from_secs(20)
    }

    fn restorer(self: Arc<Self>) -> Option<Arc<dyn Restorer>> {
        None
    }
}

/// Brings back the machines that a [`Launcher`]'s own have saved.
pub(crate) trait Restorer: Send + Sync {
    /// Changes with anything on the tier's side that a saved machine depends on.
    fn fingerprint(&self) -> &str;

    /// Where snapshots are kept between runs of the hub.
    fn shelf(&self) -> PathBuf;

    /// Its guest has been set up already. Dropping the future must leave nothing behind.
    fn restore(self: Arc<Self>, id: &str, folder: &Path) -> Launching;
}

/// A guest that has been started, and has not been spoken to yet.
pub(crate) struct Launched {
    pub(crate) channel: Box<dyn ByteStream>,
    pub(crate) machine: Arc<dyn Machine>,
}

/// A sandbox seen from outside. Dropping it stops it at once, and cleans up in the background.
pub(crate) trait Machine: Send + Sync {
    /// A limit that it has run into, as measured by the host.
    fn exceeded(&self) -> Option<Resource>;

    /// What it has used, as measured by the host.
    fn usage(&self) -> Usage;

    /// Brings those two up to date, where they are measured elsewhere.
    fn refresh(&self) -> Pending<'_, ()> {
        Box::pin(std::future::ready(Ok(())))
    }

    /// One on a worker keeps this until it has ended.
    fn hold(&self, _: Box<dyn std::any::Any + Send>) {}

    /// Adds what is true of this one alone.
    fn describe(&self, _: &mut Facts) {}

    /// The end of what its hypervisor has printed, for when it does not start.
    fn last_words(&self) -> String {
        String::new()
    }

    fn memory(&self) -> Option<&dyn Memory> {
        None
    }
}

/// A machine that can be saved whole.
pub(crate) trait Memory: Send + Sync {
    /// Writes it to new files in `folder`, and leaves it stopped. Whether or not that works, its
    /// channel is of no further use. Many will be restored from one that is `for_clones`.
    fn save<'a>(&'a self, folder: &'a Path, for_clones: bool) -> Pending<'a, ()>;

    /// Lets it go on, on a new channel.
    fn reconnect(&self) -> Pending<'_, Box<dyn ByteStream>>;
}

//! The devices that the operator lists, and all that can be asked of them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::watch;

use crate::check::Card;
use crate::queue::{Queue, Stock};
use crate::records::{self, Claim, Lock};
use crate::sysfs::Pci;
use crate::{Address, Error, Host, Lease, Listed, Request, Rules};
use crate::{check, custody, listing, waiting};

/// The listed GPUs and their queue. Clones share both. Keep one for the life of the process, since
/// it is what counts quotas.
#[derive(Clone, Debug)]
pub struct Inventory(Arc<Shared>);

#[derive(Debug)]
pub(crate) struct Shared {
    pub(crate) host: Host,
    pub(crate) changes: watch::Sender<()>,
    queue: Mutex<Queue>,
    configuring: Mutex<()>,
}

impl Shared {
    pub(crate) fn queue(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn wake(&self) {
        self.changes.send_replace(());
    }

    pub(crate) fn serve(&self) {
        if self.queue().serve(&self.host) {
            self.wake();
        }
    }
}

impl Inventory {
    /// An empty inventory. It touches nothing.
    pub fn new(host: Host) -> Self {
        let (changes, queue, configuring) = Default::default();
        Self(Arc::new(Shared { host, changes, queue, configuring }))
    }

    /// Replaces the list and the rules, or changes nothing if [`check`] finds a problem. It blocks.
    ///
    /// Listed devices are moved to vfio-pci, and reset if they are new or their holder died. One
    /// that fails at this is quarantined, which is no error here. Those that no living process
    /// lists any more go back to their former drivers, once any lease on them has ended.
    pub fn configure(&self, devices: &[Address], rules: Rules) -> Result<(), Error> {
        let host = &self.0.host;
        let _alone = self.0.configuring.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(problem) = check(host, devices).into_iter().next() {
            return Err(problem);
        }
        if !devices.is_empty() {
            records::make_folder(host)?;
        }
        let mut stock = BTreeMap::new();
        for &address in devices {
            let window = Card::survey(Pci { host, address })?.window;
            stock.insert(address, Stock { window, _listed: Lock::listing(host, address)? });
        }
        {
            let mut queue = self.0.queue();
            (queue.devices, queue.rules) = (stock, rules);
        }

        // With an empty list, nothing has checked the folder yet.
        let trusted = records::check_folder(host).is_ok();
        for gpu in records::recorded(host).into_iter().filter(|_| trusted) {
            if let Err(error) = custody::retire(host, gpu) {
                tracing::warn!(%gpu, %error, "a GPU that is no longer listed was not given back");
            }
        }
        for &gpu in devices {
            if let Err(error) = custody::adopt(host, gpu) {
                tracing::warn!(%gpu, %error, "a GPU is not ready");
            }
        }
        self.0.wake();
        Ok(())
    }

    /// How many GPUs are listed, whatever their state.
    pub fn capacity(&self) -> usize {
        self.0.queue().devices.len()
    }

    /// The largest [`Gpu::window`](crate::Gpu::window) among them, or 0 if there are none.
    pub fn largest_window(&self) -> u64 {
        self.0.queue().devices.values().map(|stock| stock.window).max().unwrap_or_default()
    }

    /// Waits its turn for all of the GPUs at once. Cancelling it leaves nothing held.
    pub async fn lease(&self, request: Request<'_>) -> Result<Lease, Error> {
        waiting::lease(&self.0, request).await
    }

    /// As [`lease`](Self::lease), but `None` where that would wait. It does not jump the queue.
    pub async fn try_lease(&self, request: Request<'_>) -> Result<Option<Lease>, Error> {
        waiting::try_lease(&self.0, request).await
    }

    /// The devices that this inventory lists or that have a record. It needs no
    /// [`configure`](Self::configure), but only the hub's user can read the records.
    pub fn list(&self) -> Vec<Listed> {
        self.known().into_iter().map(|address| listing::describe(&self.0.host, address)).collect()
    }

    /// Resets a device that [`list`](Self::list) shows, and lifts its quarantine if that works. It
    /// blocks.
    pub fn clear(&self, address: Address) -> Result<(), Error> {
        records::check_folder(&self.0.host)?;
        if !self.known().contains(&address) {
            return Err(Error::NotListed(address));
        }
        let claim = Claim::try_new(&self.0.host, address)?;
        custody::clean(&mut claim.ok_or(Error::InUse(address))?)?;
        self.0.wake();
        Ok(())
    }

    fn known(&self) -> BTreeSet<Address> {
        let recorded = records::recorded(&self.0.host);
        self.0.queue().devices.keys().copied().chain(recorded).collect()
    }
}

//! Devices in a tenant's hands.

use std::path::PathBuf;
use std::time::SystemTime;

use crate::custody::{self, Seized};
use crate::records::{Claim, Condition};
use crate::waiting::Ticket;
use crate::{Address, Error, Holder};

/// A leased GPU.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gpu {
    /// The listed function.
    pub address: Address,
    /// What to pass to the guest, the listed function first. The card's audio or USB is left out if
    /// it cannot be reset.
    pub functions: Vec<Function>,
    /// Its IOMMU group, whose node is `/dev/vfio/GROUP`.
    pub group: u32,
    /// The bytes of 64-bit address space that its BARs need: a power of two, and at least 2 MiB.
    pub window: u64,
}

/// One PCI function of a GPU.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Function {
    /// Where it is on the host.
    pub address: Address,
    /// Its node in `/dev/vfio/devices`, where the kernel has those.
    pub cdev: Option<PathBuf>,
}

/// The sole use of some GPUs. Drop it once the hypervisor is gone: that resets and frees them, and
/// blocks meanwhile.
#[derive(Debug)]
pub struct Lease {
    gpus: Vec<Gpu>,
    claims: Vec<Claim>,
    ticket: Ticket,
}

impl Lease {
    /// Resets the claimed devices, since something other than a hub may have used even a clean one,
    /// and records their holder. On failure, names the device that is to blame.
    pub(crate) fn begin(
        ticket: Ticket,
        mut claims: Vec<Claim>,
    ) -> Result<Self, Box<(Ticket, Address, Error)>> {
        let holder = Holder {
            agent: ticket.tenant.agent.clone(),
            partner: ticket.tenant.partner.clone(),
            pid: std::process::id(),
            since: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
        };
        match hand_out(&mut claims, &holder) {
            Ok(gpus) => Ok(Self { gpus, claims, ticket }),
            Err((address, error)) => Err(Box::new((ticket, address, error))),
        }
    }

    /// As many as were asked for, in the order of their addresses.
    pub fn gpus(&self) -> &[Gpu] {
        &self.gpus
    }

    /// Lets the hypervisor's user, and no other, open the devices until the lease ends.
    pub fn give_to(&self, uid: u32) -> Result<(), Error> {
        self.gpus.iter().try_for_each(|gpu| custody::grant(self.ticket.host(), gpu, uid))
    }
}

fn hand_out(claims: &mut [Claim], holder: &Holder) -> Result<Vec<Gpu>, (Address, Error)> {
    // All are seized first, so that waiting for a busy one does not reset the rest over and over.
    let mut all = Vec::new();
    for claim in claims {
        let address = claim.address;
        all.push((address, Seized::new(claim).map_err(|error| (address, error))?));
    }
    let reset = |(address, seized): (Address, Seized<'_>)| {
        seized.reset(Condition::Leased(holder.clone())).map_err(|error| (address, error))
    };
    all.into_iter().map(reset).collect()
}

impl Drop for Lease {
    fn drop(&mut self) {
        for mut claim in self.claims.drain(..) {
            let (gpu, cleaned) = (claim.address, custody::clean(&mut claim));
            // Unlocked first: a reload that drops it from the list then either finds it free, or
            // has already let go of it by the time `retire` looks.
            drop(claim);
            if let Err(error) = cleaned.and_then(|()| custody::retire(self.ticket.host(), gpu)) {
                tracing::warn!(%gpu, %error, "a GPU did not come back cleanly from its lease");
            }
        }
    }
}

//! What is done to a claimed device: taking it from the host, resetting it and giving it back.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::Path;
use std::time::Duration;

use crate::check::Card;
use crate::error::{Error, failed, printable};
use crate::records::{self, Claim, Condition};
use crate::sysfs::Pci;
use crate::{Address, Function, Gpu, Host};

/// A hypervisor that was killed takes a moment to let go. One that takes longer than all these
/// pauses leaves the device dirty, for the next lease to reset.
const PAUSES: u32 = 40;
const PAUSE: Duration = Duration::from_millis(50);

/// A device on VFIO that no other process has open, or can open while this lasts.
pub(crate) struct Seized<'a> {
    claim: &'a mut Claim,
    gpu: Gpu,
    _group: File,
}

impl<'a> Seized<'a> {
    /// Checks the device again, since cards and drivers come and go, and binds it if need be.
    pub(crate) fn new(claim: &'a mut Claim) -> Result<Self, Error> {
        // First, so that even a device that fails the checks is no longer its last tenant's.
        revoke(Pci { host: &claim.host, address: claim.address })?;
        let gpu = take(claim).inspect_err(|error| quarantine(claim, error))?;
        // The kernel allows one opener of a group, and none while a member is in use by its cdev.
        // A cdev that is open but not yet in use does not show: its holder must have been killed.
        let node = claim.host.group_node(gpu.group);
        match File::options().read(true).write(true).open(&node) {
            Ok(_group) => Ok(Self { claim, gpu, _group }),
            Err(cause) if cause.kind() == io::ErrorKind::ResourceBusy => {
                Err(Error::InUse(claim.address))
            }
            Err(cause) => Err(failed("open", &node)(cause)),
        }
    }

    /// Resets every function that a guest gets, and only then records `next`.
    pub(crate) fn reset(self, next: Condition) -> Result<Gpu, Error> {
        let host = &self.claim.host;
        let reset = |function: &Function| Pci { host, address: function.address }.reset();
        let outcome = self.gpu.functions.iter().try_for_each(reset);
        outcome.inspect_err(|error| quarantine(self.claim, error))?;
        self.claim.save(next)?;
        Ok(self.gpu)
    }
}

fn take(claim: &mut Claim) -> Result<Gpu, Error> {
    let host = &claim.host.clone();
    let card = Card::survey(Pci { host, address: claim.address })?;
    for address in card.members {
        let member = Pci { host, address };
        if member.is_on_vfio()? {
            continue;
        }
        // No driver may mean a crash halfway through this, and then the record knows better.
        let binding = member.binding()?;
        if binding.driver.is_some() || !claim.record.former.contains_key(&address) {
            claim.record.former.insert(address, binding);
        }
        let kept = claim.record.is_quarantined().then(|| claim.record.condition.clone());
        claim.save(kept.unwrap_or(Condition::Dirty))?;
        member.bind_to_vfio()?;
    }
    let function = |address| Function { address, cdev: Pci { host, address }.cdev() };
    let functions = card.passed.into_iter().map(function).collect();
    Ok(Gpu { address: claim.address, functions, group: card.group, window: card.window })
}

/// Trouble of this process's own, such as a lack of descriptors, says nothing about the device.
fn quarantine(claim: &mut Claim, error: &Error) {
    if matches!(error, Error::Io { .. }) {
        return;
    }
    tracing::error!(gpu = %claim.address, %error, "a GPU is quarantined");
    if let Err(error) = claim.save(Condition::Quarantined(printable(&error.cause()))) {
        tracing::error!(gpu = %claim.address, %error, "a GPU's quarantine could not be recorded");
    }
}

/// Lets `uid`, and nobody else, open the device.
pub(crate) fn grant(host: &Host, gpu: &Gpu, uid: u32) -> Result<(), Error> {
    let cdevs = gpu.functions.iter().filter_map(|function| function.cdev.clone());
    cdevs.chain([host.group_node(gpu.group)]).try_for_each(|node| set_owner(&node, uid))
}

/// Takes back whichever of the group's nodes exist.
fn revoke(gpu: Pci<'_>) -> Result<(), Error> {
    let (host, Some(group)) = (gpu.host, gpu.group()?) else { return Ok(()) };
    let cdev = |name: String| Pci { host, address: name.parse().ok()? }.cdev();
    let nodes = gpu.group_members()?.into_iter().filter_map(cdev).chain([host.group_node(group)]);
    let uid = rustix::process::geteuid().as_raw();
    nodes.filter(|node| node.exists()).try_for_each(|node| set_owner(&node, uid))
}

fn set_owner(node: &Path, uid: u32) -> Result<(), Error> {
    chown(node, Some(uid), None)
        .and_then(|()| fs::set_permissions(node, Permissions::from_mode(0o600)))
        .map_err(failed("change the owner of", node))
}

/// Leaves the device on VFIO, reset and recorded as clean.
pub(crate) fn clean(claim: &mut Claim) -> Result<(), Error> {
    for _ in 0..PAUSES {
        match Seized::new(claim) {
            Err(Error::InUse(_)) => std::thread::sleep(PAUSE),
            seized => return seized?.reset(Condition::Clean).map(drop),
        }
    }
    Err(Error::InUse(claim.address))
}

/// Makes a listed device ready, unless it is held or quarantined.
pub(crate) fn adopt(host: &Host, address: Address) -> Result<(), Error> {
    let Some(mut claim) = Claim::try_new(host, address)? else { return Ok(()) };
    match claim.record.condition {
        Condition::Quarantined(_) => Ok(()),
        Condition::Clean if (Pci { host, address }).is_on_vfio()? => Ok(()),
        _ => clean(&mut claim),
    }
}

/// Gives a device back to the host, unless it is listed, held or quarantined.
pub(crate) fn retire(host: &Host, address: Address) -> Result<(), Error> {
    if records::is_listed(host, address)? {
        return Ok(());
    }
    let Some(mut claim) = Claim::try_new(host, address)? else { return Ok(()) };
    if claim.record.is_quarantined() {
        return Ok(());
    }
    // After a reboot the card may be gone, or at work for the host again.
    let is_ours = |address| -> Result<bool, Error> {
        let function = Pci { host, address };
        Ok(function.has("vendor") && (function.is_on_vfio()? || function.driver()?.is_none()))
    };
    let as_found = claim.record.condition == Condition::Clean && claim.record.former.is_empty();
    if !as_found && is_ours(address)? {
        clean(&mut claim)?;
    }
    // Last function first, since a GPU's driver may look for its audio.
    for (&address, former) in claim.record.former.iter().rev() {
        if is_ours(address)? {
            Pci { host, address }.restore(former)?;
        }
    }
    claim.forget()
}

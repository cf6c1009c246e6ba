//! Whether the host and each device are fit for passing through. Nothing here changes anything.

use std::collections::BTreeSet;
use std::fs;

use rustix::fs::{Access, access};

use crate::error::{Error, printable};
use crate::sysfs::{Pci, VFIO_PCI, names_in};
use crate::{Address, Host, records};

/// Firmware aligns the window of a PCIe port to this.
const SMALLEST_WINDOW: u64 = 2 << 20;

/// Everything that stands in the way of leasing `devices`. It only reads.
pub fn check(host: &Host, devices: &[Address]) -> Vec<Error> {
    if devices.is_empty() {
        return Vec::new();
    }
    let mut problems = host_problems(host);
    let no_iommu = problems.iter().any(|problem| matches!(problem, Error::NoIommu));
    let mut seen = BTreeSet::new();
    for &address in devices {
        if !seen.insert(address) {
            problems.push(Error::ListedTwice(address));
        } else if let Err(problem) = examine(Pci { host, address }, devices, &mut problems) {
            problems.push(problem);
        }
    }
    problems.retain(|problem| !(no_iommu && matches!(problem, Error::NoGroup(_))));
    problems
}

/// A device that passed the checks, and what goes with it.
pub(crate) struct Card {
    pub(crate) group: u32,
    /// All that must be on VFIO before the group can be used.
    pub(crate) members: Vec<Address>,
    /// Those that can be reset, the listed one first. A guest gets no others.
    pub(crate) passed: Vec<Address>,
    pub(crate) window: u64,
}

impl Card {
    pub(crate) fn survey(gpu: Pci<'_>) -> Result<Self, Error> {
        let mut problems = Vec::new();
        let card = examine(gpu, &[], &mut problems)?;
        problems.into_iter().next().map_or(Ok(card), Err)
    }
}

fn host_problems(host: &Host) -> Vec<Error> {
    let read = |path: &str| fs::read_to_string(host.root.join(path)).unwrap_or_default();
    let names = |path: &str| names_in(&host.root.join(path)).unwrap_or_default();
    let mut problems = Vec::new();

    // On x86, the names of remapped interrupt chips start with "IR-". Where this cannot tell, the
    // kernel still refuses the hypervisor, unless it was told to allow unsafe interrupts.
    let chip = |irq: &String| read(&format!("sys/kernel/irq/{irq}/chip_name"));
    let chips: Vec<_> = names("sys/kernel/irq").iter().map(chip).collect();
    if names("sys/kernel/iommu_groups").is_empty() {
        problems.push(Error::NoIommu);
    } else if chips.iter().any(|chip| chip.trim() == "IO-APIC")
        && !chips.iter().any(|chip| chip.starts_with("IR-"))
    {
        problems.push(Error::NoInterruptRemapping);
    }
    for module in ["vfio_iommu_type1", "iommufd"] {
        if read(&format!("sys/module/{module}/parameters/allow_unsafe_interrupts")).trim() == "Y" {
            problems.push(Error::UnsafeInterrupts { module });
        }
    }
    if read("proc/cmdline").contains("pcie_acs_override=") {
        problems.push(Error::AcsOverride);
    }
    if !host.pci().join("drivers").join(VFIO_PCI).exists() {
        problems.push(Error::NoDriver);
    }
    let probe = host.pci().join("drivers_probe");
    if probe.exists() && access(&probe, Access::WRITE_OK).is_err() {
        problems.push(Error::NotRoot);
    } else if let Err(problem) = records::check_folder(host) {
        problems.push(problem);
    }
    problems
}

/// Adds to `problems` for as long as it can go on, and returns the one that stops it.
fn examine(gpu: Pci<'_>, listed: &[Address], problems: &mut Vec<Error>) -> Result<Card, Error> {
    let Pci { host, address } = gpu;
    // A slip in an address must not cost the host its disks or its network.
    let serves_host = gpu.driver()?.is_some() && !gpu.is_on_vfio()?;
    let kind = match gpu.class()? >> 8 {
        0x01 if serves_host => Some("one of the host's storage controllers"),
        0x02 if serves_host => Some("one of the host's network cards"),
        0x06 => Some("a bridge"),
        _ => None,
    };
    if let Some(kind) = kind {
        return Err(Error::NotAGpu { address, kind });
    }
    if gpu.text("boot_vga")?.is_some_and(|flag| flag != "0") {
        problems.push(Error::BootDisplay(address));
    }
    if gpu.text("sriov_numvfs")?.is_some_and(|count| count != "0") {
        problems.push(Error::HasVirtualFunctions(address));
    }
    problems.extend(gpu.check_reset().err());

    let group = gpu.group()?.ok_or(Error::NoGroup(address))?;
    let (mut members, mut passed, mut others) = (vec![address], vec![address], Vec::new());
    let mut bytes = gpu.bar_bytes()?;
    for name in gpu.group_members()? {
        match name.parse().map(|address| Pci { host, address }) {
            Ok(member) if member.address == address || is_bridge(member)? => {}
            Ok(Pci { address: other, .. }) if listed.contains(&other) => {
                problems.extend((address < other).then_some(Error::SameGroup {
                    address,
                    other,
                    group,
                }));
            }
            Ok(member) if is_companion(member, gpu)? => {
                members.push(member.address);
                match member.check_reset() {
                    Ok(()) => {
                        passed.push(member.address);
                        bytes = bytes.saturating_add(member.bar_bytes()?);
                    }
                    Err(Error::NoReset(_) | Error::WeakReset(_)) => {}
                    Err(other) => return Err(other),
                }
            }
            _ => others.push(printable(&name)),
        }
    }
    if !others.is_empty() {
        problems.push(Error::SharedGroup { address, group, others });
    }
    let window = bytes.max(SMALLEST_WINDOW).checked_next_power_of_two().unwrap_or(1 << 63);
    Ok(Card { group, members, passed, window })
}

/// AMD's processors put an idle host bridge in the group of their root ports.
fn is_bridge(member: Pci<'_>) -> Result<bool, Error> {
    let class = member.class()?;
    Ok(class == 0x0604 || (class == 0x0600 && member.driver()?.is_none()))
}

/// Whether `member` is the card's own audio or USB. Sharing a slot is not enough: so do virtual
/// functions, and the parts of a chipset. As a companion has no companions, only one address can
/// stand for a group, and so a lock on that address is a lock on the group.
fn is_companion(member: Pci<'_>, gpu: Pci<'_>) -> Result<bool, Error> {
    let is_accessory = |class| matches!(class, 0x0401 | 0x0403 | 0x0c03 | 0x0c80);
    Ok(member.address.shares_slot_with(gpu.address)
        && !gpu.is_virtual()
        && is_accessory(member.class()?)
        && !is_accessory(gpu.class()?))
}

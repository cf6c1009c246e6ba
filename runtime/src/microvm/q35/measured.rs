//! Completes a machine's files into a measured guest, and computes what its launch will measure.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use lazaret_boot::Verity;
use lazaret_gate::{Disk, Orders, Platform};
use lazaret_guest_protocol::machine::BEHIND_GATE;
use lazaret_measure::{Boot, snp, tdx};

use super::arguments::Layout;
use super::host;
use crate::error::Context;
use crate::microvm::blueprint::{Blueprint, publish};
use crate::{Confidential, Error, Reference};

/// Nothing that the host could read or type into: no console, no SysRq, and no crash dump in the
/// firmware's variables. Randomness comes from the processor, not from the host's firmware files.
const COMMAND_LINE: &str = "console=null loglevel=0 8250.nr_uarts=0 i8042.nokbd i8042.noaux \
    i8042.nomux i8042.nopnp sysctl.kernel.sysrq=0 efi=noruntime pstore.backend=none panic=-1 \
    oops=panic reboot=t random.trust_cpu=on random.trust_bootloader=off lsm=landlock audit=0 \
    nowatchdog cryptomgr.notests no_timer_check rcupdate.rcu_expedited=1 \
    transparent_hugepage=never sysctl.vm.overcommit_memory=1";
/// SEV-SNP does not measure the ACPI tables, and their AML could read and write private memory. So
/// the kernel takes its processors from the tables, and never starts the interpreter. It then has
/// to look for PCI devices itself.
const NO_AML: &str = " initcall_blacklist=acpi_init pci=lastbus=16";
const REHEARSAL: Duration = Duration::from_secs(120);

pub(super) struct Measured {
    pub(super) reference: Reference,
    pub(super) command_line: String,
    /// Where SEV-SNP's firmware looks for the kernel's hashes.
    pub(super) hashes: Option<u64>,
    /// What it has beyond the blueprint's files, by their names in `/machine`.
    pub(super) files: Vec<(&'static str, PathBuf)>,
}

impl Measured {
    pub(super) fn make(
        tee: &Confidential,
        blueprint: &Blueprint,
        layout: &Layout,
        folder: &Path,
    ) -> Result<Self, Error> {
        let (origin, mut firmware) = host::firmware(tee)?;
        let unmeasurable = |error: lazaret_measure::Error| Error::Blocked {
            cause: format!(
                "the guest cannot be measured with this kernel and {}",
                origin.display()
            ),
            fix: error.to_string(),
        };
        if tee.platform == Platform::Tdx {
            firmware = tdx::without_secure_boot(&firmware).map_err(unmeasurable)?;
        }
        let mut files = Vec::new();
        let mut add = |name, bytes: &[u8]| {
            files.push((name, folder.join(name)));
            publish(&folder.join(name), bytes).trying_to("write the machine's files")
        };
        add("firmware", &firmware)?;

        let mut trees = Vec::new();
        let [image, own] = blueprint.disks.each_ref().map(|disk| {
            let Verity { blocks, root, tree, .. } =
                Verity::of(disk).map_err(io::Error::other).trying_to("hash the machine's disks")?;
            let disk = Disk { blocks, tree: (trees.len() / Verity::BLOCK) as u64, root };
            trees.extend(tree);
            Ok::<_, Error>(disk)
        });
        add("trees", &trees)?;
        let simulated = tee.simulated.then_some(firmware.len());
        let orders =
            Orders { platform: tee.platform, simulated, gpus: layout.gpus, disks: [image?, own?] };
        let no_aml = if tee.platform == Platform::Snp { NO_AML } else { "" };
        let command_line = format!("{COMMAND_LINE}{no_aml} {orders} -- {BEHIND_GATE}");

        let read = |path| fs::read(path).trying_to("read the machine's files");
        let (kernel, initrd) = (read(&blueprint.kernel)?, read(&blueprint.initrd)?);
        let boot = Boot {
            firmware: &firmware,
            kernel: &kernel,
            initrd: &initrd,
            command_line: &command_line,
        };
        let (reference, hashes) = match tee.platform {
            Platform::Snp => {
                let vcpu = tee.vcpu.parse().map_err(|error: lazaret_measure::Error| {
                    Error::invalid("`vcpu` under [confidential] cannot be used", error.to_string())
                })?;
                let measurement = snp::measurement(&boot, layout.cpus.into(), vcpu);
                let (address, table) = snp::hash_table(&boot).map_err(unmeasurable)?;
                add("hashes", &table)?;
                (Reference::Snp(measurement.map_err(unmeasurable)?), Some(address))
            }
            Platform::Tdx => {
                tdx::check_kernel(&kernel).map_err(unmeasurable)?;
                add("smbios", tdx::SMBIOS)?;
                let arguments = layout.rehearsal(&folder.join("firmware").to_string_lossy());
                let tdx::Registers { mrtd, rtmr: [rtmr0, rtmr1, rtmr2] } =
                    tdx::Acpi::rehearse(&host::qemu(tee)?.0, &arguments, REHEARSAL)
                        .and_then(|acpi| tdx::registers(&boot, layout.memory, &acpi))
                        .map_err(unmeasurable)?;
                (Reference::Tdx([mrtd, tee.rtmr0.unwrap_or(rtmr0), rtmr1, rtmr2]), None)
            }
        };
        Ok(Self { reference, command_line, hashes, files })
    }
}

//! QEMU's command line for a machine with a PCI bus.

use std::fmt::Write;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use lazaret_gate::{Platform, PublicKey, SIMULATED_DEBUG, SIMULATED_HOST_DATA};
use lazaret_vfio::Address;

use crate::Confidential;
use crate::microvm::qemu::{EMULATOR, SANDBOX};

/// SMT is allowed, and bit 17 must be one. Debugging and migration are not.
const SNP_POLICY: u32 = 0x3_0000;
/// With it a device reaches only the memory that the guest shares.
const VIRTIO: &str = "disable-legacy=on,iommu_platform=on";
/// Where QEMU finds the quoting service.
pub(super) const QUOTING: &str = "/machine/quoting";

/// What all of one agent's machines have in common. The guest's ACPI tables follow from it alone.
#[derive(Debug)]
pub(super) struct Layout {
    pub(super) memory: u64,
    pub(super) cpus: u8,
    pub(super) io: Option<u64>,
    pub(super) emulation: bool,
    pub(super) gpus: u8,
    /// The bytes of address space to leave for each GPU's BARs.
    pub(super) window: u64,
    pub(super) tee: Option<Confidential>,
}

/// A function of a device, as QEMU is given it.
#[derive(Debug)]
pub(super) enum Passed {
    /// It opens the device's group itself.
    ByAddress(Address),
    /// It inherits the device as this descriptor, and `/dev/iommu` as [`IOMMU`].
    Open(usize),
}

/// The channel is descriptor 3.
pub(super) const IOMMU: usize = 4;

/// What differs from launch to launch.
pub(super) struct Launch<'a> {
    pub(super) command_line: &'a str,
    pub(super) hub_key: PublicKey,
    /// Where the firmware looks for the kernel's hashes.
    pub(super) hashes: Option<u64>,
    /// Each GPU's functions.
    pub(super) gpus: &'a [Vec<Passed>],
}

impl Layout {
    pub(super) fn launch(&self, launch: &Launch<'_>) -> Vec<String> {
        let real = self.tee.as_ref().filter(|tee| !tee.simulated);
        let mut words =
            self.board(self.emulation, "/machine/firmware", "socket,fd=3", real.is_some());
        let mut more = format!("-sandbox {SANDBOX} -kernel /machine/linux -initrd /machine/initrd");
        let throttle =
            self.io.map(|rate| format!(",throttling.bps-read={rate}")).unwrap_or_default();
        for disk in self.disks() {
            let _ = write!(
                more,
                " -drive id={disk},file=/machine/{disk},if=none,format=raw,readonly=on,file.locking=off{throttle}"
            );
        }
        more += &self.tee.as_ref().map_or(" -serial stdio".into(), |tee| tee_words(tee, launch));
        if self.tee.as_ref().is_some_and(|tee| tee.platform == Platform::Tdx) {
            // QEMU's own table, which the firmware measures, would describe the host's processor.
            more += " -smbios file=/machine/smbios";
        }
        if launch.gpus.iter().flatten().any(|function| matches!(function, Passed::Open(_))) {
            let _ = write!(more, " -object iommufd,id=iommu,fd={IOMMU}");
        }
        for (port, functions) in launch.gpus.iter().enumerate() {
            for (number, function) in functions.iter().enumerate() {
                // Given a descriptor and no id, QEMU crashes.
                let device = match function {
                    Passed::ByAddress(address) => format!("host={address}"),
                    Passed::Open(descriptor) => format!("fd={descriptor},iommufd=iommu"),
                };
                let _ = write!(
                    more,
                    " -device vfio-pci,id=gpu{port}f{number},{device},bus=gpu{port},addr=0.{number},multifunction=on,rombar=0"
                );
            }
        }
        words.extend(more.split(' ').chain(["-append", launch.command_line]).map(String::from));
        words
    }

    /// The same board with nothing to boot, for the tables that its firmware will be given.
    pub(super) fn rehearsal(&self, firmware: &str) -> Vec<String> {
        let mut words = self.board(true, firmware, "null", false);
        let drives =
            self.disks().map(|disk| format!("id={disk},driver=null-co,if=none,readonly=on"));
        words.extend(drives.flat_map(|drive| ["-drive".into(), drive]));
        // The tables say which slots are taken.
        let stand_ins = (0..self.gpus).map(|port| format!("pci-testdev,bus=gpu{port},addr=0.0"));
        words.extend(stand_ins.flat_map(|device| ["-device".into(), device]));
        words
    }

    fn disks(&self) -> impl Iterator<Item = &'static str> {
        ["image", "own"].into_iter().chain(self.tee.as_ref().map(|_| "trees"))
    }

    fn board(&self, emulation: bool, firmware: &str, channel: &str, real: bool) -> Vec<String> {
        let Self { memory, cpus, gpus, window, tee, .. } = self;
        let (accelerator, usual, width) = match emulation {
            true => (EMULATOR, "max,la57=off", "phys-bits=46"),
            false => ("kvm,kernel-irqchip=split", "host", "host-phys-bits=on"),
        };
        // TDX measures the ACPI tables, which must come out the same without it.
        let (model, chips) = match tee.as_ref().map(|tee| (tee.platform, &tee.vcpu)) {
            Some((Platform::Snp, vcpu)) => (format!("{vcpu},check=off"), ""),
            Some((Platform::Tdx, _)) => (format!("{usual},vendor=GenuineIntel"), ",pic=off"),
            None => (usual.into(), ""),
        };
        let protected = if real { ",confidential-guest-support=tee" } else { "" };
        let mut words = format!(
            "-nodefaults -no-user-config -display none -no-reboot \
             -machine q35,memory-backend=ram,hpet=off,smm=off,sata=off,smbus=off,vmport=off{chips}{protected} \
             -accel {accelerator} -cpu {model},{width} -smp {cpus} -m {memory}B \
             -object memory-backend-memfd,id=ram,size={memory},share=on \
             -chardev {channel},id=channel -device virtio-serial-pci,max_ports=2,{VIRTIO} \
             -device virtserialport,chardev=channel,nr=1"
        );
        for disk in self.disks() {
            let _ = write!(words, " -device virtio-blk-pci,drive={disk},{VIRTIO}");
        }
        for port in 0..*gpus {
            // Without ACPI, Linux's own hotplug driver finds no card and turns the slot off.
            let _ = write!(
                words,
                " -device pcie-root-port,id=gpu{port},chassis={},hotplug=off,pref64-reserve={window}",
                port + 1
            );
        }
        if *gpus > 0 {
            // Twice, since each window is aligned to its size and other devices come first.
            let hole = 2 * u64::from(*gpus) * window;
            let _ = write!(words, " -global q35-pcihost.pci-hole64-size={hole}");
        }
        let firmware = tee.iter().flat_map(|_| ["-bios", firmware]);
        words.split(' ').chain(firmware).map(String::from).collect()
    }
}

fn tee_words(tee: &Confidential, launch: &Launch<'_>) -> String {
    let named = tee.platform.name_of(&launch.hub_key);
    if tee.simulated {
        // QEMU writes the table itself only for a real launch.
        let hashes = launch.hashes.map(|address| {
            format!(" -device loader,file=/machine/hashes,addr={address:#x},force-raw=on")
        });
        return format!(
            " -fw_cfg name={SIMULATED_HOST_DATA},string={} -fw_cfg name={SIMULATED_DEBUG},string=off{}",
            hex::encode(named),
            hashes.unwrap_or_default()
        );
    }
    let named = STANDARD.encode(named);
    match tee.platform {
        Platform::Snp => format!(
            " -object sev-snp-guest,id=tee,policy={SNP_POLICY:#x},kernel-hashes=on,host-data={named},cbitpos={},reduced-phys-bits=1",
            encryption_bit()
        ),
        Platform::Tdx => {
            let quoting = serde_json::json!({ "type": "unix", "path": QUOTING });
            let object = serde_json::json!({
                "qom-type": "tdx-guest", "id": "tee", "mrconfigid": named, "quote-generation-socket": quoting,
            });
            format!(" -object {object}")
        }
    }
}

/// The bit of an address that marks it encrypted, which QEMU wants to be told.
fn encryption_bit() -> u32 {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::__cpuid;
        const LEAF: u32 = 0x8000_001f;
        if __cpuid(0x8000_0000).eax >= LEAF
            && let bit @ 1.. = __cpuid(LEAF).ebx & 63
        {
            return bit;
        }
    }
    51
}

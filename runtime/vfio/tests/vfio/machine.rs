//! A made-up sysfs. No kernel is behind it, so a write stays in its file and no driver changes.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use lazaret_vfio::{Host, Inventory, Rules, check};
use tempfile::TempDir;

use crate::at;

pub(crate) const A: &str = "0000:41:00.0";
pub(crate) const B: &str = "0000:42:00.0";
pub(crate) const C: &str = "0000:43:00.0";
pub(crate) const D: &str = "0000:44:00.0";
pub(crate) const AUDIO: &str = "0000:41:00.1";
pub(crate) const GPU: u32 = 0x03_0200;

pub(crate) struct Machine {
    pub(crate) host: Host,
    _folder: TempDir,
}

impl Machine {
    /// With `A` to `D` on vfio-pci, alone in groups 1 to 4.
    pub(crate) fn new() -> Self {
        let _folder = tempfile::tempdir().unwrap();
        let host = Host::new(_folder.path(), _folder.path().join("var/gpus"));
        let machine = Self { host, _folder };
        machine.write("sys/bus/pci/drivers_probe", "");
        for (group, address) in (1..).zip([A, B, C, D]) {
            machine.add(address, GPU, group);
        }
        machine
    }

    pub(crate) fn add(&self, address: &str, class: u32, group: u32) {
        self.set(address, "vendor", "0x10de\n");
        self.set(address, "device", "0x2330\n");
        self.set(address, "class", format!("{class:#08x}\n"));
        self.set(address, "config", [0x2330_10de, 0, class << 8].map(u32::to_le_bytes).concat());
        self.set(address, "resource", "0x0 0x0 0x0\n");
        self.set(address, "reset", "");
        self.set(address, "reset_method", "flr bus\n");
        self.set(address, "driver_override", "(null)\n");
        self.write(&format!("sys/kernel/iommu_groups/{group}/devices/{address}"), "");
        self.write(&format!("dev/vfio/{group}"), "");
        let group = self.path(&format!("sys/kernel/iommu_groups/{group}"));
        symlink(group, self.attribute(address, "iommu_group")).unwrap();
        self.bind(address, "vfio-pci");
    }

    pub(crate) fn bind(&self, address: &str, driver: &str) {
        let folder = format!("sys/bus/pci/drivers/{driver}");
        self.write(&format!("{folder}/bind"), "");
        self.write(&format!("{folder}/unbind"), "");
        let _ = fs::remove_file(self.attribute(address, "driver"));
        symlink(self.path(&folder), self.attribute(address, "driver")).unwrap();
    }

    pub(crate) fn path(&self, path: &str) -> PathBuf {
        self.host.root.join(path)
    }

    pub(crate) fn write(&self, path: &str, bytes: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::write(self.path(path), bytes).unwrap();
    }

    pub(crate) fn read(&self, path: &str) -> String {
        fs::read_to_string(self.path(path)).unwrap()
    }

    pub(crate) fn attribute(&self, address: &str, name: &str) -> PathBuf {
        self.path(&format!("sys/bus/pci/devices/{address}/{name}"))
    }

    pub(crate) fn set(&self, address: &str, name: &str, bytes: impl AsRef<[u8]>) {
        self.write(&format!("sys/bus/pci/devices/{address}/{name}"), bytes);
    }

    pub(crate) fn unset(&self, address: &str, name: &str) {
        fs::remove_file(self.attribute(address, name)).unwrap();
    }

    /// Whether it has been reset since this was last asked.
    pub(crate) fn was_reset(&self, address: &str) -> bool {
        let was = fs::read(self.attribute(address, "reset")).unwrap() == b"1";
        self.set(address, "reset", "");
        was
    }

    pub(crate) fn break_reset(&self, address: &str) {
        self.unset(address, "reset");
        fs::create_dir(self.attribute(address, "reset")).unwrap();
    }

    pub(crate) fn mend_reset(&self, address: &str) {
        fs::remove_dir(self.attribute(address, "reset")).unwrap();
        self.set(address, "reset", "");
    }

    pub(crate) fn record(&self, address: &str) -> PathBuf {
        self.host.records.join(format!("{address}.json"))
    }

    /// Locks belong to open files, so two of these are to each other as two processes are.
    pub(crate) fn hub(&self, devices: &[&str], rules: Rules) -> Inventory {
        let inventory = self.onlooker();
        inventory.configure(&devices.iter().map(|d| at(d)).collect::<Vec<_>>(), rules).unwrap();
        inventory
    }

    pub(crate) fn onlooker(&self) -> Inventory {
        Inventory::new(self.host.clone())
    }

    pub(crate) fn problems(&self, devices: &[&str]) -> Vec<&'static str> {
        let devices: Vec<_> = devices.iter().map(|address| at(address)).collect();
        check(&self.host, &devices).iter().map(|problem| problem.code()).collect()
    }
}

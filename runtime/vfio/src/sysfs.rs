//! One PCI function, as the kernel shows it: what it is, which driver has it, and its reset.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::error::{Error, failed, printable};
use crate::{Address, Host};

pub(crate) const VFIO_PCI: &str = "vfio-pci";
/// `IORESOURCE_MEM | IORESOURCE_MEM_64`
const MEMORY_64: u64 = 0x0010_0200;
const BARS: usize = 6;

/// How a function was bound before it was taken.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Binding {
    pub(crate) driver: Option<String>,
    driver_override: Option<String>,
}

#[derive(Clone, Copy)]
pub(crate) struct Pci<'a> {
    pub(crate) host: &'a Host,
    pub(crate) address: Address,
}

impl Pci<'_> {
    fn path(self, name: &str) -> PathBuf {
        self.host.pci().join(format!("devices/{}/{name}", self.address))
    }

    pub(crate) fn has(self, name: &str) -> bool {
        self.path(name).exists()
    }

    /// An attribute, or `None` if this function has no such thing.
    pub(crate) fn text(self, name: &str) -> Result<Option<String>, Error> {
        let path = self.path(name);
        let text = optional(fs::read_to_string(&path)).map_err(failed("read", &path))?;
        Ok(text.map(|text| text.trim().to_owned()))
    }

    pub(crate) fn number(self, name: &str) -> Result<u64, Error> {
        let text = self.text(name)?.ok_or(Error::Missing(self.address))?;
        hex(&text).ok_or_else(|| self.garbled(name))
    }

    fn garbled(self, name: &str) -> Error {
        failed("understand", &self.path(name))(io::ErrorKind::InvalidData.into())
    }

    fn link(self, name: &str) -> Result<Option<String>, Error> {
        let path = self.path(name);
        let target = optional(fs::read_link(&path)).map_err(failed("read", &path))?;
        Ok(target.and_then(|target| Some(printable(&target.file_name()?.to_string_lossy()))))
    }

    /// The class and subclass, without the programming interface.
    pub(crate) fn class(self) -> Result<u64, Error> {
        Ok(self.number("class")? >> 8)
    }

    pub(crate) fn is_virtual(self) -> bool {
        self.has("physfn")
    }

    pub(crate) fn driver(self) -> Result<Option<String>, Error> {
        self.link("driver")
    }

    /// Whether vfio-pci or a vendor's variant of it has the function. Linux 6.1 added `vfio-dev`.
    pub(crate) fn is_on_vfio(self) -> Result<bool, Error> {
        let is_vfio = |driver: String| driver.replace('_', "-").ends_with(VFIO_PCI);
        Ok(self.driver()?.is_some_and(is_vfio) || self.has("vfio-dev"))
    }

    pub(crate) fn group(self) -> Result<Option<u32>, Error> {
        // In its no-IOMMU mode, VFIO makes up groups that isolate nothing.
        if self.text("iommu_group/name")?.is_some_and(|name| name == "vfio-noiommu") {
            return Ok(None);
        }
        Ok(self.link("iommu_group")?.and_then(|name| name.parse().ok()))
    }

    /// The names of all the devices in its group, which need not be PCI functions.
    pub(crate) fn group_members(self) -> Result<Vec<String>, Error> {
        let path = self.path("iommu_group/devices");
        names_in(&path).map_err(failed("read", &path))
    }

    pub(crate) fn cdev(self) -> Option<PathBuf> {
        let name = names_in(&self.path("vfio-dev")).ok()?.pop()?;
        Some(self.host.root.join("dev/vfio/devices").join(name)).filter(|node| node.exists())
    }

    /// The size of its 64-bit BARs together. Each is a power of two, so they pack without gaps.
    pub(crate) fn bar_bytes(self) -> Result<u64, Error> {
        let table = self.text("resource")?.ok_or(Error::Missing(self.address))?;
        let add = |sum: u64, line: &str| {
            let mut fields = line.split_whitespace().map(hex);
            let (start, end, flags) = (fields.next()??, fields.next()??, fields.next()??);
            if flags & MEMORY_64 != MEMORY_64 {
                return Some(sum);
            }
            sum.checked_add(end.checked_sub(start)?.checked_add(1)?)
        };
        table.lines().take(BARS).try_fold(0, add).ok_or_else(|| self.garbled("resource"))
    }

    /// Fails unless the kernel has a reset for it that can be relied on.
    pub(crate) fn check_reset(self) -> Result<(), Error> {
        // Linux 5.15 added the list. The kernel uses the first method on it that applies.
        let methods = self.text("reset_method")?;
        match methods.as_deref().map(|methods| methods.split_whitespace().next()) {
            _ if !self.has("reset") => Err(Error::NoReset(self.address)),
            Some(None) => Err(Error::NoReset(self.address)),
            Some(Some("pm")) => Err(Error::WeakReset(self.address)),
            _ => Ok(()),
        }
    }

    /// Resets the function, and makes sure that it came back as itself.
    pub(crate) fn reset(self) -> Result<(), Error> {
        let fail = |why: String| Error::ResetFailed { address: self.address, why };
        // The kernel answers for these from memory, and for `config` from the device.
        let ids = self.number("vendor")? | self.number("device")? << 16;
        let class = self.number("class")?;
        store(&self.path("reset"), "1").map_err(|cause| fail(cause.to_string()))?;

        let mut header = [0; 12];
        File::open(self.path("config"))
            .and_then(|mut config| config.read_exact(&mut header))
            .map_err(|cause| fail(format!("its configuration cannot be read: {cause}")))?;
        let [v0, v1, d0, d1, .., c0, c1, c2] = header;
        let found_ids = u64::from(u32::from_le_bytes([v0, v1, d0, d1]));
        let found_class = u64::from(u32::from_le_bytes([c0, c1, c2, 0]));
        // A healthy virtual function reads all ones for its ids, just as a dead device does.
        let same = if self.is_virtual() { found_class == class } else { found_ids == ids };
        if same {
            return Ok(());
        }
        let (vendor, device) = (found_ids & 0xffff, found_ids >> 16);
        Err(fail(format!("it now answers as {vendor:04x}:{device:04x}, class {found_class:06x}")))
    }

    pub(crate) fn binding(self) -> Result<Binding, Error> {
        let driver_override = self.text("driver_override")?.filter(|name| name != "(null)");
        Ok(Binding { driver: self.driver()?, driver_override })
    }

    /// Moves it to vfio-pci. An override, unlike a new id, leaves other cards of its model alone.
    pub(crate) fn bind_to_vfio(self) -> Result<(), Error> {
        self.rebind(VFIO_PCI, Some(&self.host.pci().join("drivers_probe")))
            .map_err(|cause| self.not_bound(VFIO_PCI, &cause.to_string()))?;
        if self.is_on_vfio()? { Ok(()) } else { Err(self.not_bound(VFIO_PCI, "it was not taken")) }
    }

    /// Puts it back as it was. No process may have it open, or the kernel would wait for that one.
    pub(crate) fn restore(self, former: &Binding) -> Result<(), Error> {
        let driver = former.driver.as_deref().filter(|name| !name.contains('/'));
        let bind = driver.map(|name| self.host.pci().join("drivers").join(name).join("bind"));
        // A driver that has been unloaded since takes the function when it is next loaded.
        let bind = bind.filter(|bind| bind.exists());
        self.rebind(former.driver_override.as_deref().unwrap_or("\n"), bind.as_deref())
            .map_err(|cause| self.not_bound(driver.unwrap_or("no driver"), &cause.to_string()))
    }

    fn rebind(self, driver_override: &str, bind: Option<&Path>) -> io::Result<()> {
        let name = self.address.to_string();
        store(&self.path("driver_override"), driver_override)?;
        optional(store(&self.path("driver/unbind"), &name))?;
        bind.map_or(Ok(()), |bind| store(bind, &name))
    }

    fn not_bound(self, driver: &str, why: &str) -> Error {
        Error::BindFailed { address: self.address, driver: printable(driver), why: why.into() }
    }
}

fn hex(text: &str) -> Option<u64> {
    u64::from_str_radix(text.strip_prefix("0x")?, 16).ok()
}

fn store(attribute: &Path, text: &str) -> io::Result<()> {
    File::options().write(true).truncate(true).open(attribute)?.write_all(text.as_bytes())
}

/// Tells a file that is not there from one that cannot be read.
pub(crate) fn optional<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

pub(crate) fn names_in(folder: &Path) -> io::Result<Vec<String>> {
    let name = |entry: fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
    let mut names: Vec<_> =
        fs::read_dir(folder)?.map(|entry| entry.map(name)).collect::<Result<_, _>>()?;
    names.sort();
    Ok(names)
}

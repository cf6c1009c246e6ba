//! Chooses the modules that a guest needs, and puts each after those that it depends on.

use std::collections::BTreeSet;
use std::io;
use std::path::Path;

use object::{Object, ObjectSection};

use crate::compression::decompress;
use crate::error::Error;
use crate::package::{self, Contents};

/// The bus, disks, QEMU's channel, Firecracker's channel, and the disks' file system.
const DRIVERS: [&str; 5] =
    ["virtio_mmio", "virtio_blk", "virtio_console", "vmw_vsock_virtio_transport", "squashfs"];

/// For a machine with a PCI bus.
const PCI: [&str; 1] = ["virtio_pci"];
/// For a measured one.
const MEASURED: [&str; 1] = ["dm_verity"];
/// The ways to a report, where the kernel has them. `sev_guest` asks for AES-GCM by name, and a
/// guest has no `modprobe` to answer.
const REPORTS: [&str; 7] =
    ["aes_generic", "ghash_generic", "ctr", "gcm", "configfs", "sev_guest", "tdx_guest"];

/// The names and decompressed contents of modules, in the order of loading.
pub(crate) type Modules = Vec<(String, Vec<u8>)>;

/// Each list follows the one before. The last two are `None` if the kernel lacks a driver.
pub(crate) struct Chosen {
    pub(crate) always: Modules,
    pub(crate) pci: Option<Modules>,
    pub(crate) measured: Option<Modules>,
    /// The TEEs' drivers that give reports through configfs.
    pub(crate) reports: Vec<String>,
}

/// Worth keeping on the first pass, which saves a second one on the usual kernels.
pub(crate) fn is_likely(name: &str) -> bool {
    let parts = ["virtio", "vsock", "squashfs", "dm_", "reed_solomon", "tsm", "gf128"];
    parts.iter().any(|part| name.contains(part)) || REPORTS.contains(&name)
}

pub(crate) fn choose(package: &Path, release: &str, contents: Contents) -> Result<Chosen, Error> {
    let mut choice =
        Choice { package, release, contents, seen: BTreeSet::new(), order: Vec::new() };
    DRIVERS.iter().try_for_each(|driver| choice.add(driver))?;
    let always = std::mem::take(&mut choice.order);
    let pci = choice.if_present(PCI)?;
    let reports = REPORTS.into_iter().filter(|name| choice.contents.listed.contains(*name));
    let wanted: Vec<_> = MEASURED.into_iter().chain(reports).collect();
    let measured = if pci.is_some() { choice.if_present(wanted)? } else { None };
    let Contents { built_in, listed, .. } = &choice.contents;
    let has = |name: &&str| built_in.contains(*name) || listed.contains(*name);
    let through_configfs = ["tsm", "tsm_report"].iter().any(has);
    let reports =
        ["sev_guest", "tdx_guest"].into_iter().filter(|name| through_configfs && has(name));
    Ok(Chosen { always, pci, measured, reports: reports.map(String::from).collect() })
}

struct Choice<'a> {
    package: &'a Path,
    release: &'a str,
    contents: Contents,
    seen: BTreeSet<String>,
    order: Modules,
}

impl Choice<'_> {
    fn if_present(
        &mut self,
        drivers: impl IntoIterator<Item = &'static str>,
    ) -> Result<Option<Modules>, Error> {
        match drivers.into_iter().try_for_each(|driver| self.add(driver)) {
            Err(Error::MissingDriver { .. }) => Ok(None),
            added => added.map(|()| Some(std::mem::take(&mut self.order))),
        }
    }

    fn add(&mut self, name: &str) -> Result<(), Error> {
        if self.contents.built_in.contains(name) || !self.seen.insert(name.to_owned()) {
            return Ok(());
        }
        let mut stored = self.contents.modules.remove(name);
        if stored.is_none() && self.contents.listed.contains(name) {
            stored = package::read(self.package, &|other| other == name)?.modules.remove(name);
        }
        let stored = stored.ok_or_else(|| Error::MissingDriver {
            release: self.release.to_owned(),
            driver: name.to_owned(),
        })?;
        let damaged = |cause: io::Error| Error::DamagedPackage {
            path: self.package.to_owned(),
            cause: io::Error::other(format!("module {name}: {cause}")),
        };
        let module = decompress(&stored).map_err(damaged)?;
        for dependency in dependencies(&module).map_err(damaged)? {
            self.add(&dependency)?;
        }
        self.order.push((name.to_owned(), module));
        Ok(())
    }
}

/// Packages carry no `modules.dep`, which is made on installation, so each module is asked.
fn dependencies(module: &[u8]) -> io::Result<Vec<String>> {
    let elf = object::File::parse(module).map_err(|cause| io::Error::other(cause.to_string()))?;
    let info = elf.section_by_name(".modinfo").and_then(|section| section.data().ok());
    let info = String::from_utf8_lossy(
        info.ok_or_else(|| io::Error::other("it has no .modinfo section"))?,
    );
    let names = info
        .split('\0')
        .filter_map(|field| field.strip_prefix("depends="))
        .flat_map(|list| list.split(','));
    Ok(names.filter(|name| !name.is_empty()).map(|name| name.replace('-', "_")).collect())
}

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

/// Worth keeping on the first pass, which saves a second one on the usual kernels.
pub(crate) fn is_likely(name: &str) -> bool {
    ["virtio", "vsock", "squashfs"].iter().any(|part| name.contains(part))
}

/// The names and decompressed contents of the modules to load, in order.
pub(crate) fn choose(
    package: &Path,
    release: &str,
    contents: Contents,
) -> Result<Vec<(String, Vec<u8>)>, Error> {
    let mut choice =
        Choice { package, release, contents, seen: BTreeSet::new(), order: Vec::new() };
    DRIVERS.iter().try_for_each(|driver| choice.add(driver))?;
    Ok(choice.order)
}

struct Choice<'a> {
    package: &'a Path,
    release: &'a str,
    contents: Contents,
    seen: BTreeSet<String>,
    order: Vec<(String, Vec<u8>)>,
}

impl Choice<'_> {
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

//! Kernel packages, and the kernels and modules in them.

#[path = "../../../../runtime/boot/tests/boot/packages.rs"]
mod packages;

use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use lazaret_boot::{Board, Kernel};

use crate::unpacking::{below, temporary, walk, with_checksums};
use crate::{Parser, Seeds, after};

pub(crate) const PARSERS: &[Parser] = &[(whole_packages, package), (files, one_file)];

/// A package gives one flat folder of plainly named files from which a guest can start, or nothing.
fn prepared(write: impl FnOnce(&Path)) -> Option<()> {
    let (top, source) = (temporary(), temporary());
    let package = source.path().join("kernel.deb");
    write(&package);
    below(top.path(), |home| {
        let folder = home.join("kernel");
        let kernel = Kernel::prepare(&package, &folder);
        for (path, entry) in walk(home) {
            let is_inside = entry.is_file() && path.parent() == Some(&folder);
            assert!(kernel.is_ok() && (path == folder || is_inside), "{path:?}");
            assert!(is_plain(path.file_name().unwrap().to_str().unwrap()), "{path:?}");
        }
        let kernel = kernel.ok()?;
        assert!(is_plain(kernel.release()));
        assert!(fs::read(kernel.vmlinux()).unwrap().starts_with(b"\x7fELF"));
        kernel.initrd_for(Board::Micro, &[("init", b"")]).unwrap();
        Some(())
    })
}

fn is_plain(name: &str) -> bool {
    name.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'/')
}

fn whole_packages() -> Seeds {
    let folder = temporary();
    let path = folder.path().join("kernel.deb");
    let package = |compression| {
        packages::write(&path, compression, &FILES);
        fs::read(&path).unwrap()
    };
    vec![package(""), package("gz")]
}

fn package(input: &[u8]) -> Option<()> {
    prepared(|path| fs::write(path, with_checksums(input)).unwrap())
}

static FILES: LazyLock<packages::Files> = LazyLock::new(|| packages::files("", ""));

/// The kernel in each compression, the list of what is built in, and a module.
fn files() -> Seeds {
    let kernel = |compression| packages::bzimage(compression, &packages::elf("kernel"));
    let kernels = after(0, ["", "gz", "lz4", "xz", "zst"].map(kernel));
    [kernels, after(1, [&FILES[1].1]), after(2, [&FILES[2].1])].concat()
}

/// The first byte says which of a package's files the rest takes the place of.
fn one_file(input: &[u8]) -> Option<()> {
    let ((place, content), mut files) = (input.split_first()?, FILES.clone());
    files.get_mut(usize::from(*place))?.1 = content.into();
    prepared(|path| packages::write(path, "", &files))
}

//! Reads a kernel and chosen modules out of a `.deb`, in one pass and without unpacking it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};

use crate::compression::{read_whole, stream};
use crate::error::{Error, failed};

/// What a package holds. Modules go by their names, with `_` for `-` as in the kernel.
#[derive(Default)]
pub(crate) struct Contents {
    /// Each kernel image, by its release.
    pub(crate) kernels: BTreeMap<String, Vec<u8>>,
    pub(crate) built_in: BTreeSet<String>,
    /// The name of every module in the package.
    pub(crate) listed: BTreeSet<String>,
    /// The modules that were asked for, as they are stored.
    pub(crate) modules: BTreeMap<String, Vec<u8>>,
}

pub(crate) fn read(path: &Path, wanted: &dyn Fn(&str) -> bool) -> Result<Contents, Error> {
    let file = File::open(path).map_err(failed("read", path))?;
    let mut archive = ar::Archive::new(BufReader::new(file));
    if !matches!(archive.next_entry(), Some(Ok(first)) if first.header().identifier() == b"debian-binary")
    {
        return Err(Error::NotAPackage(path.to_owned()));
    }
    let damaged = |cause| Error::DamagedPackage { path: path.to_owned(), cause };
    while let Some(member) = archive.next_entry() {
        let member = member.map_err(damaged)?;
        if member.header().identifier().starts_with(b"data.tar") {
            return stream(member).and_then(|tar| read_data(tar, wanted)).map_err(damaged);
        }
    }
    Err(damaged(io::Error::other("it has no data.tar")))
}

fn read_data(tar: impl Read, wanted: &dyn Fn(&str) -> bool) -> io::Result<Contents> {
    let mut contents = Contents::default();
    let mut archive = tar::Archive::new(tar);
    for entry in archive.entries()? {
        let entry = entry?;
        if !entry.header().entry_type().is_file() {
            continue;
        }
        let path = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        let path = path.trim_start_matches("./").trim_start_matches("usr/");
        if let Some(release) = path.strip_prefix("boot/vmlinuz-") {
            contents.kernels.insert(release.to_owned(), read_whole(entry)?);
            continue;
        }
        let Some((release, file)) =
            path.strip_prefix("lib/modules/").and_then(|rest| rest.split_once('/'))
        else {
            continue;
        };
        if file == "vmlinuz" {
            contents.kernels.insert(release.to_owned(), read_whole(entry)?);
        } else if file == "modules.builtin" {
            contents.built_in.extend(
                String::from_utf8_lossy(&read_whole(entry)?).lines().filter_map(module_name),
            );
        } else if let Some(name) = module_name(file) {
            if wanted(&name) {
                contents.modules.insert(name.clone(), read_whole(entry)?);
            }
            contents.listed.insert(name);
        }
    }
    // The compression's checksum comes after the archive's last entry.
    io::copy(&mut archive.into_inner(), &mut io::sink())?;
    Ok(contents)
}

fn module_name(path: &str) -> Option<String> {
    let (name, suffix) = path.rsplit('/').next()?.split_once('.')?;
    (matches!(suffix, "ko" | "ko.xz" | "ko.zst" | "ko.gz") && is_plain(name))
        .then(|| name.replace('-', "_"))
}

/// Whether a name from a package is safe in a path and on a terminal.
pub(crate) fn is_plain(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+-._~".contains(&byte))
}

/// Ubuntu ships modules apart from their kernel. Finds the package of the same version beside `image`.
pub(crate) fn modules_beside(image: &Path, release: &str) -> Option<PathBuf> {
    let (_, version) = image.file_name()?.to_str()?.split_once('_')?;
    let path = image.with_file_name(format!("linux-modules-{release}_{version}"));
    fs::metadata(&path).is_ok().then_some(path)
}

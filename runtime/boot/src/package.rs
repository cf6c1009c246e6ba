//! Reads a kernel and chosen modules out of a `.deb`, in one pass and without unpacking it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use crate::compression::{read_whole, stream};
use crate::error::{Error, failed};

const START: &[u8; 8] = b"!<arch>\n";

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
    let mut file = BufReader::new(file);
    let mut start = [0; START.len()];
    let begins = file.read_exact(&mut start).is_ok() && start == *START;
    let first = member(&mut file).ok().filter(|(name, _)| begins && name == b"debian-binary");
    let (_, mut size) = first.ok_or_else(|| Error::NotAPackage(path.to_owned()))?;
    let mut find = || loop {
        io::copy(&mut file.by_ref().take(size.next_multiple_of(2)), &mut io::sink())?;
        if file.fill_buf()?.is_empty() {
            return Err(io::Error::other("it has no data.tar"));
        }
        let name;
        (name, size) = member(&mut file)?;
        if name.starts_with(b"data.tar") {
            return read_data(stream(file.by_ref().take(size))?, wanted);
        }
    };
    find().map_err(|cause| Error::DamagedPackage { path: path.to_owned(), cause })
}

/// The name and size in the header of an `ar` archive's member. A package has no long names, for which
/// the `ar` crate would allocate and index unchecked.
fn member(file: &mut impl Read) -> io::Result<(Vec<u8>, u64)> {
    let (mut name, mut unused, mut size, mut end) = ([0; 16], [0; 32], [0; 10], [0; 2]);
    for field in [&mut name[..], &mut unused, &mut size, &mut end] {
        file.read_exact(field)?;
    }
    let size = str::from_utf8(&size).ok().and_then(|digits| digits.trim_end().parse().ok());
    let size = size.filter(|_| end == *b"`\n");
    let name = name.trim_ascii_end();
    let name = name.strip_suffix(b"/").unwrap_or(name).to_vec();
    Ok((name, size.ok_or_else(|| io::Error::other("a member's header is malformed"))?))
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

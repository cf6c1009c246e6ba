//! A writable copy of the root folder, and what it held before a command changed it.

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

/// What every sandbox has for itself, and so is no part of a layer.
pub(crate) const NOT_OF_THE_ROOT: [&str; 7] =
    ["/agent", "/dev", "/in", "/out", "/proc", "/sys", "/tmp"];

/// Copies a file or a tree. The copy is the agent's own.
pub(crate) fn copy(from: &Path, to: &Path) -> io::Result<()> {
    let metadata = from.symlink_metadata()?;
    if metadata.is_symlink() {
        symlink(fs::read_link(from)?, to)?;
    } else if metadata.is_dir() {
        fs::create_dir_all(to)?;
        for entry in fs::read_dir(from)? {
            let name = entry?.file_name();
            copy(&from.join(&name), &to.join(&name))?;
        }
    } else if metadata.is_file() {
        fs::copy(from, to)?;
        File::open(to)?.set_modified(metadata.modified()?)?;
    }
    Ok(())
}

/// Enough of a file's metadata to tell that it has been written to or replaced.
type Stamp = [i64; 6];

#[derive(Default)]
pub(crate) struct Inventory(BTreeMap<PathBuf, Stamp>);

impl Inventory {
    pub(crate) fn take() -> io::Result<Self> {
        let (mut stamps, mut folders) = (BTreeMap::new(), vec![PathBuf::from("/")]);
        while let Some(folder) = folders.pop() {
            for entry in fs::read_dir(folder)? {
                let path = entry?.path();
                if !NOT_OF_THE_ROOT.iter().any(|own| path == Path::new(own)) {
                    let metadata = path.symlink_metadata()?;
                    folders.extend(metadata.is_dir().then(|| path.clone()));
                    stamps.insert(path, stamp(&metadata));
                }
            }
        }
        Ok(Self(stamps))
    }

    pub(crate) fn is_unchanged(&self, path: &Path, now: &Metadata) -> bool {
        self.0.get(path) == Some(&stamp(now))
    }

    /// What is gone from a folder that is still there, under the same name and through no link.
    pub(crate) fn removed(&self) -> impl Iterator<Item = &Path> {
        let is_folder = |path: &Path| path.symlink_metadata().is_ok_and(|found| found.is_dir());
        self.0.keys().map(PathBuf::as_path).filter(move |path| {
            path.symlink_metadata().is_err() && path.ancestors().skip(1).all(is_folder)
        })
    }
}

fn stamp(file: &Metadata) -> Stamp {
    let (inode, size) = (file.ino().cast_signed(), file.size().cast_signed());
    [inode, size, file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()]
}

//! The state folder, `.lazaret/` beside the configuration. One process at a time owns it.

mod keyring;
mod keys;
mod master;
mod storage;
mod vault;

use std::fs::{DirBuilder, File, OpenOptions, Permissions, TryLockError};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

pub(crate) use keyring::{Generation, Keys, Listed, Ring};
pub(crate) use master::{Keeper, MasterKey, Outside};
pub(crate) use storage::Whereabouts;
use tempfile::{NamedTempFile, PersistError};
pub(crate) use vault::Vault;

use crate::refusal::{Refusal, Result};

/// A state folder, whoever owns it just now.
#[derive(Debug)]
pub(crate) struct Folder {
    path: PathBuf,
    handle: File,
    /// Its store has data, so a key that is missing must not be made anew.
    expects_keys: AtomicBool,
}

/// Proof that this process owns the folder. The system releases it when the process ends.
#[derive(Debug)]
pub(crate) struct Lock {
    _held: File,
}

impl Folder {
    const NAME: &str = ".lazaret";

    pub(crate) fn exists_beside(config: &Path) -> bool {
        config.with_file_name(Self::NAME).exists()
    }

    /// Opens the folder beside a configuration file, and makes it if it is new.
    pub(crate) fn beside(config: &Path) -> Result<Self> {
        let path = config.with_file_name(Self::NAME);
        let open = || {
            private_folder(&path)?;
            let handle = File::open(&path)?;
            // The operators' socket has no other guard, so a loosened mode is never left alone.
            if handle.metadata()?.permissions().mode() & 0o077 != 0 {
                handle.set_permissions(Permissions::from_mode(0o700))?;
            }
            std::io::Result::Ok(Self {
                path: path.canonicalize()?,
                handle,
                expects_keys: false.into(),
            })
        };
        open().map_err(|error| Refusal::file(&path, error))
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn expect_keys(&self) {
        self.expects_keys.store(true, Ordering::Relaxed);
    }

    fn may_make_keys(&self) -> bool {
        !self.expects_keys.load(Ordering::Relaxed) && !self.database().exists()
    }

    pub(crate) fn database(&self) -> PathBuf {
        self.path.join("lazaret.db")
    }

    pub(crate) fn log_index(&self) -> PathBuf {
        self.path.join("index.db")
    }

    /// A path to the socket of this name that fits a socket address, however deep the folder is.
    pub(crate) fn socket(&self, name: &str) -> PathBuf {
        use std::os::fd::AsRawFd;
        let plain = self.path.join(name);
        if plain.as_os_str().len() < 100 || !cfg!(target_os = "linux") {
            return plain;
        }
        format!("/proc/self/fd/{}/{name}", self.handle.as_raw_fd()).into()
    }

    /// Takes the folder, unless another process has it.
    pub(crate) fn try_lock(&self) -> Result<Option<Lock>> {
        let path = self.path.join("lock");
        let file = OpenOptions::new().create(true).append(true).open(&path);
        let file = file.map_err(|error| Refusal::file(&path, error))?;
        match file.try_lock() {
            Ok(()) => Ok(Some(Lock { _held: file })),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(Refusal::file(&path, error)),
        }
    }
}

/// Makes a folder, and any that are missing above it, which only its owner can enter.
pub(crate) fn private_folder(path: &Path) -> std::io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Writes a new file that only its owner can read: whole or not at all, and never over another.
pub(crate) fn create_private(path: &Path, content: &[u8]) -> std::io::Result<()> {
    write_private(path, content, |draft| draft.persist_noclobber(path))
}

/// Writes a file that only its owner can read, so that it is either the old one or the new.
pub(crate) fn replace_private(path: &Path, content: &[u8]) -> std::io::Result<()> {
    write_private(path, content, |draft| draft.persist(path))
}

fn write_private(
    path: &Path,
    content: &[u8],
    persist: impl FnOnce(NamedTempFile) -> Result<File, PersistError>,
) -> std::io::Result<()> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
    let folder = folder.unwrap_or(Path::new("."));
    let mut file = NamedTempFile::new_in(folder)?;
    file.write_all(content)?;
    file.as_file().sync_all()?;
    persist(file)?;
    File::open(folder)?.sync_all()
}

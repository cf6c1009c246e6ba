//! Why a kernel or a disk could not be made or read.

use std::io;
use std::path::{Path, PathBuf};

const WHICH_PACKAGE: &str = "`apt-cache depends linux-image-cloud-amd64` names a package that will do, and `apt-get download NAME` fetches it";

/// Why a kernel or a disk could not be made or read. Each message names the cause and the fix.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages describe each case and its fields")]
pub enum Error {
    #[error("cannot {action} {path:?}: {cause}")]
    Io { action: &'static str, path: PathBuf, cause: io::Error },

    #[error("{0:?} is not a Debian or Ubuntu package (.deb); {WHICH_PACKAGE}")]
    NotAPackage(PathBuf),

    #[error("{path:?} is damaged ({cause}); download it again")]
    DamagedPackage { path: PathBuf, cause: io::Error },

    #[error(
        "{0:?} holds no kernel, so it may be a meta package that only depends on one; {WHICH_PACKAGE}"
    )]
    NoKernel(PathBuf),

    #[error("the kernel in {path:?} cannot be used: {why}; {WHICH_PACKAGE}")]
    UnusableKernel { path: PathBuf, why: String },

    #[error(
        "{path:?} holds a kernel without its modules; run `apt-get download linux-modules-{release}` in the same folder"
    )]
    NoModules { path: PathBuf, release: String },

    #[error("kernel {release} lacks the driver {driver:?}, which a guest needs; {WHICH_PACKAGE}")]
    MissingDriver { release: String, driver: String },

    #[error("kernel {release} cannot attest: that takes Linux 6.9 or later, built with {driver:?}")]
    NoReports { release: String, driver: String },

    #[error("{folder:?} is not a usable prepared kernel: {why}; prepare it again")]
    NotPrepared { folder: PathBuf, why: String },

    #[error(
        "{0:?} exists and is not a prepared kernel, so it was left as it is; name a new or empty folder"
    )]
    Occupied(PathBuf),

    #[error(
        "{0:?} is not a file, a folder or a symbolic link, so it cannot go on a disk; remove it"
    )]
    SpecialFile(PathBuf),

    #[error(
        "{disk:?} needs {} MiB, where {} MiB are free and {} MiB must stay so (`images.keep_free`); make room, or run `lazaret image prune`",
        needed.div_ceil(1 << 20), free >> 20, keep_free >> 20
    )]
    NoRoom { disk: PathBuf, needed: u64, free: u64, keep_free: u64 },
}

/// For `map_err`: says what was being done, and to which path.
pub(crate) fn failed(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |cause| Error::Io { action, path: path.to_owned(), cause }
}

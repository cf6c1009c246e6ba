//! A prepared kernel: a folder with the kernel in both forms, its modules, and a manifest of them.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use aws_lc_rs::digest::{SHA256, digest};
use rustix::fs::{CWD, RenameFlags, renameat_with};
use serde::{Deserialize, Serialize};

use crate::disk::parent_of;
use crate::error::{Error, failed};
use crate::initrd::Initrd;
use crate::{bzimage, modules, package};

const MANIFEST: &str = "kernel.json";
const VERSION: u32 = 1;
const CONSOLE: (u32, u32) = (5, 1);
const NULL: (u32, u32) = (1, 3);

/// The kind of machine that a kernel is to boot, which decides its drivers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Board {
    /// A microVM, with no PCI bus.
    Micro,
    /// One with a PCI bus.
    Pci,
    /// One with a PCI bus, dm-verity and a TEE's reports, and with no vsock.
    Measured,
}

/// A guest kernel, taken from a distribution's package.
#[derive(Clone, Debug)]
pub struct Kernel {
    folder: PathBuf,
    manifest: Manifest,
    digest: String,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
struct Manifest {
    version: u32,
    release: String,
    vmlinux: Part,
    vmlinuz: Part,
    /// In the order of loading.
    modules: Vec<Part>,
    /// What [`Board::Pci`] loads after those, if the kernel can drive it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pci: Option<Vec<Part>>,
    /// And [`Board::Measured`] after that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    measured: Option<Vec<Part>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    reports: Vec<String>,
}

#[derive(Deserialize)]
struct Versioned {
    version: u32,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
struct Part {
    name: String,
    size: u64,
    digest: String,
}

impl Kernel {
    /// Makes the folder `into` from a Debian or Ubuntu kernel package, and replaces an older one
    /// there in one step. Ubuntu's `linux-modules` package must lie beside `package`.
    pub fn prepare(package: &Path, into: &Path) -> Result<Kernel, Error> {
        let replaces = holds_a_kernel(into)?;
        let mut contents = package::read(package, &modules::is_likely)?;
        let (release, vmlinuz) =
            contents.kernels.pop_last().ok_or_else(|| Error::NoKernel(package.to_owned()))?;
        let unusable = |why: String| Error::UnusableKernel { path: package.to_owned(), why };
        if !contents.kernels.is_empty() {
            return Err(unusable("the package holds more than one".into()));
        }
        if !package::is_plain(&release) {
            return Err(unusable(format!("its release is named {release:?}")));
        }
        let vmlinux = bzimage::elf(&vmlinuz).map_err(unusable)?;
        let modules = if contents.listed.is_empty() && contents.built_in.is_empty() {
            let other = package::modules_beside(package, &release).ok_or_else(|| {
                Error::NoModules { path: package.to_owned(), release: release.clone() }
            })?;
            modules::choose(&other, &release, package::read(&other, &modules::is_likely)?)?
        } else {
            modules::choose(package, &release, contents)?
        };

        let install = || {
            let parent = parent_of(into);
            fs::create_dir_all(parent)?;
            let draft = tempfile::Builder::new().prefix(".kernel-").tempdir_in(parent)?;
            write_folder(draft.path(), release, &vmlinux, &vmlinuz, &modules)?;
            // After an exchange the draft's name holds the old kernel, which goes with it.
            let flags = if replaces { RenameFlags::EXCHANGE } else { RenameFlags::empty() };
            renameat_with(CWD, draft.path(), CWD, into, flags)?;
            File::open(parent)?.sync_all()
        };
        install().map_err(failed("write", into))?;
        Kernel::open(into)
    }

    /// Opens a folder that [`Kernel::prepare`] made, and checks that no file is missing or cut short.
    pub fn open(folder: &Path) -> Result<Kernel, Error> {
        let unusable = |why: String| Error::NotPrepared { folder: folder.to_owned(), why };
        let text = fs::read(folder.join(MANIFEST))
            .map_err(|cause| unusable(format!("{MANIFEST}: {cause}")))?;
        let malformed = |cause| unusable(format!("{MANIFEST}: {cause}"));
        let Versioned { version } = serde_json::from_slice(&text).map_err(malformed)?;
        if version != VERSION {
            return Err(unusable(format!(
                "its format is version {version}, and this program reads {VERSION}"
            )));
        }
        let manifest: Manifest = serde_json::from_slice(&text).map_err(malformed)?;
        let more = manifest.pci.iter().chain(&manifest.measured).flatten();
        let modules = manifest.modules.iter().chain(more);
        for part in [&manifest.vmlinux, &manifest.vmlinuz].into_iter().chain(modules) {
            let whole =
                || fs::metadata(folder.join(&part.name)).is_ok_and(|file| file.len() == part.size);
            if !package::is_plain(&part.name) || !whole() {
                return Err(unusable(format!("{:?} is missing or has changed", part.name)));
            }
        }
        let folder = std::path::absolute(folder).map_err(failed("find", folder))?;
        Ok(Kernel { folder, manifest, digest: sha256(&text) })
    }

    /// The uncompressed ELF kernel, which every user can read.
    pub fn vmlinux(&self) -> PathBuf {
        self.folder.join(&self.manifest.vmlinux.name)
    }

    /// The compressed kernel, as firmware boots it.
    pub fn vmlinuz(&self) -> Result<Vec<u8>, Error> {
        self.read(&self.manifest.vmlinuz)
    }

    /// Fails unless it can give reports through configfs with `sev_guest`, or with `tdx_guest`.
    pub fn check_reports(&self, driver: &str) -> Result<(), Error> {
        match self.manifest.reports.iter().any(|has| has == driver) {
            true => Ok(()),
            false => {
                Err(Error::NoReports { release: self.release().into(), driver: driver.into() })
            }
        }
    }

    /// What `uname -r` prints in a guest.
    pub fn release(&self) -> &str {
        &self.manifest.release
    }

    /// `sha256:…` of the manifest, which holds the digest of every file.
    pub fn digest(&self) -> &str {
        &self.digest
    }

    /// An initial RAM disk with these files at the top, of which one must be `init`. It also has
    /// `/dev/console`, and the board's `/modules/NN-name.ko`, to be loaded in the order of their names.
    pub fn initrd_for(&self, board: Board, files: &[(&str, &[u8])]) -> Result<Vec<u8>, Error> {
        let Manifest { modules, pci, measured, release, .. } = &self.manifest;
        let more = match board {
            Board::Micro => vec![],
            Board::Pci => vec![(pci, "virtio_pci")],
            Board::Measured => vec![(pci, "virtio_pci"), (measured, "dm_verity")],
        };
        let mut parts: Vec<_> = modules.iter().collect();
        parts.retain(|part| board != Board::Measured || !part.name.contains("vsock"));
        for (group, driver) in more {
            let lacking =
                || Error::MissingDriver { release: release.clone(), driver: driver.into() };
            parts.extend(group.as_ref().ok_or_else(lacking)?);
        }
        let modules = parts.into_iter().map(|part| Ok((&part.name, self.read(part)?)));
        let modules = modules.collect::<Result<Vec<_>, Error>>()?;
        let pack = || {
            let mut initrd = Initrd::default();
            initrd.folder("dev")?;
            initrd.device("dev/console", CONSOLE)?;
            if board == Board::Measured {
                // With no console, a program's start opens this instead.
                initrd.device("dev/null", NULL)?;
            }
            files.iter().try_for_each(|(name, bytes)| initrd.file(name, 0o755, bytes))?;
            initrd.folder("modules")?;
            for (name, module) in &modules {
                initrd.file(&format!("modules/{name}"), 0o644, module)?;
            }
            initrd.finish()
        };
        pack().map_err(failed("make an initial RAM disk from", &self.folder))
    }

    fn read(&self, part: &Part) -> Result<Vec<u8>, Error> {
        let path = self.folder.join(&part.name);
        let bytes = fs::read(&path).map_err(failed("read", &path))?;
        if sha256(&bytes) != part.digest {
            let why =
                format!("{:?} has changed since the kernel was opened or prepared", part.name);
            return Err(Error::NotPrepared { folder: self.folder.clone(), why });
        }
        Ok(bytes)
    }
}

/// Whether `folder` is an earlier kernel. Anything else but an empty folder is someone's data.
fn holds_a_kernel(folder: &Path) -> Result<bool, Error> {
    let names = fs::read_dir(folder)
        .and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect());
    let names: Vec<_> = match names {
        Ok(names) => names,
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(false),
        Err(cause) => return Err(failed("use the folder", folder)(cause)),
    };
    let ours =
        |name: &str| [MANIFEST, "vmlinux", "vmlinuz"].contains(&name) || name.ends_with(".ko");
    if names.is_empty() {
        Ok(false)
    } else if names.iter().any(|name| name == MANIFEST)
        && names.iter().all(|name| ours(&name.to_string_lossy()))
    {
        Ok(true)
    } else {
        Err(Error::Occupied(folder.to_owned()))
    }
}

fn write_folder(
    folder: &Path,
    release: String,
    vmlinux: &[u8],
    vmlinuz: &[u8],
    modules: &modules::Chosen,
) -> io::Result<()> {
    let write = |name: &str, bytes: &[u8]| {
        let mut file = File::create_new(folder.join(name))?;
        file.write_all(bytes)?;
        // Whatever the umask: a hypervisor reads these under an id of its own.
        file.set_permissions(Permissions::from_mode(0o644))?;
        file.sync_all()?;
        io::Result::Ok(Part {
            name: name.to_owned(),
            size: bytes.len() as u64,
            digest: sha256(bytes),
        })
    };
    let mut places = 0..;
    let mut write_all = |modules: &modules::Modules| {
        let numbered = modules.iter().zip(&mut places);
        let parts =
            numbered.map(|((name, bytes), place)| write(&format!("{place:02}-{name}.ko"), bytes));
        parts.collect::<io::Result<Vec<_>>>()
    };
    let manifest = Manifest {
        version: VERSION,
        release,
        vmlinux: write("vmlinux", vmlinux)?,
        vmlinuz: write("vmlinuz", vmlinuz)?,
        modules: write_all(&modules.always)?,
        pci: modules.pci.as_ref().map(&mut write_all).transpose()?,
        measured: modules.measured.as_ref().map(&mut write_all).transpose()?,
        reports: modules.reports.clone(),
    };
    write(MANIFEST, &serde_json::to_vec_pretty(&manifest)?)?;
    fs::set_permissions(folder, Permissions::from_mode(0o755))?;
    File::open(folder)?.sync_all()
}

fn sha256(bytes: &[u8]) -> String {
    format!("sha256:{}", hex::encode(digest(&SHA256, bytes)))
}

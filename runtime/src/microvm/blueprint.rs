//! All that one agent's machines are made of, whichever hypervisor runs them.

use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use aws_lc_rs::digest::{Context as Hasher, SHA256};
use lazaret_boot::{Board, Kernel};
use lazaret_guest_protocol::launch::{Cgroups, Content, Entry, Identity, Plan};
use lazaret_guest_protocol::machine::{self, AGENT, IMAGE, Inner, SENT_CA, Sealed};
use lazaret_guest_protocol::{AGENT_ID, CA_BUNDLE, frame};

use super::Driver;
use crate::contents::Contents;
use crate::error::Context;
use crate::site::{GATE, GUEST};
use crate::{Error, Mode, Platform, Spec, Tier};

const MIB: u64 = 1 << 20;
/// What the guest's kernel needs besides the agent's limit, and a share of that for its tables.
const KERNEL_MEMORY: u64 = 112 * MIB;
const TABLES: u64 = 32;
/// More for a GPU's driver, or for the firmware, the gate and a TEE's bounce buffers.
const LARGE_MACHINE_MEMORY: u64 = 256 * MIB;

/// No reboot, no search for hardware that a microVM lacks, and no pause to test ciphers. Every
/// allocation is granted, so that it is the cgroup which ends a task, and names the limit.
const COMMAND_LINE: &str = "console=ttyS0 quiet panic=-1 lsm=landlock audit=0 nowatchdog \
    i8042.noaux i8042.nomux i8042.nopnp i8042.dumbkbd swiotlb=noforce cryptomgr.notests \
    no_timer_check rcupdate.rcu_expedited=1 transparent_hugepage=never \
    sysctl.vm.overcommit_memory=1";

const KERNEL_FIX: &str = "Prepare one from your distribution's kernel package, for example:\n  \
    apt-get download linux-image-VERSION-cloud-amd64\n  lazaret image kernel linux-image-*.deb";

pub(super) struct Blueprint {
    /// These files are the agent's own links, so replacing a kernel changes no loaded agent. A
    /// measured machine's kernel is the compressed one.
    pub(super) kernel: PathBuf,
    pub(super) initrd: PathBuf,
    /// The image, and then what is the agent's own.
    pub(super) disks: [PathBuf; 2],
    /// In bytes, a whole number of MiB.
    pub(super) memory: u64,
    pub(super) cpus: u8,
    pub(super) io: Option<u64>,
    pub(super) inner: Inner,
    /// The kernel and the image's disk, which are too large to hash at each load.
    origins: [(String, Stamp); 2],
}

/// A file's size, and when it was written.
type Stamp = (u64, i64, i64);

fn stamp(path: &Path) -> io::Result<Stamp> {
    path.metadata().map(|file| (file.len(), file.mtime(), file.mtime_nsec()))
}

impl Blueprint {
    pub(super) fn draw(spec: &Spec, contents: &Contents) -> Result<Self, Error> {
        let no_kernel = |cause: String| Error::Blocked { cause, fix: KERNEL_FIX.into() };
        let folder = spec.microvm.kernel.as_deref();
        let folder = folder.ok_or_else(|| no_kernel("there is no kernel for microVMs".into()))?;
        let kernel = Kernel::open(folder).map_err(|error| no_kernel(error.to_string()))?;
        let image =
            spec.image.as_ref().ok_or_else(|| Error::invalid("it has no image", "Add one."))?;

        let board = match (spec.tier, &spec.gpus) {
            (Tier::Confidential, _) => Board::Measured,
            (_, Some(_)) => Board::Pci,
            (_, None) => Board::Micro,
        };
        if let Some(tee) = spec.confidential.as_ref().filter(|_| board == Board::Measured) {
            let driver = if tee.platform == Platform::Snp { "sev_guest" } else { "tdx_guest" };
            kernel.check_reports(driver).map_err(|error| no_kernel(error.to_string()))?;
        }
        let tree = image.tree.canonicalize().trying_to("make the machine's disks")?;
        let inner = sandbox(spec, contents, tree);
        let mut plan = Vec::new();
        frame::append(&mut plan, &inner).trying_to("describe the machine's sandbox")?;
        let files = [("init", GUEST), (machine::GATE, GATE), (machine::SANDBOX, &plan)];
        let files = files.get(..if board == Board::Measured { 3 } else { 1 }).unwrap_or_default();
        let packed =
            kernel.initrd_for(board, files).map_err(|error| no_kernel(error.to_string()))?;

        let [linux, initrd, root, own] =
            ["linux", "initrd", "image.disk", "own.disk"].map(|name| contents.folder.join(name));
        let write = || {
            lazaret_boot::write_disk_once(&image.tree, &image.disk, 0).map_err(io::Error::other)?;
            share(&image.disk, &root)?;
            match board {
                Board::Measured => publish(&linux, &kernel.vmlinuz().map_err(io::Error::other)?)?,
                _ => share(&kernel.vmlinux(), &linux)?,
            }
            lazaret_boot::write_disk(&contents.own(), &own).map_err(io::Error::other)?;
            publish(&initrd, &packed)?;
            let kernel = (kernel.digest().to_owned(), stamp(&kernel.vmlinux())?);
            io::Result::Ok([kernel, (image.digest.clone(), stamp(&image.disk)?)])
        };
        let limits = spec.limits;
        // A TEE's bounce buffers take 6% of its memory.
        let more = match board {
            Board::Micro => 0,
            _ => LARGE_MACHINE_MEMORY + (limits.memory / 12).min(1024 * MIB),
        };
        Ok(Self {
            origins: write().trying_to("make the machine's disks")?,
            kernel: linux,
            initrd,
            disks: [root, own],
            memory: (limits.memory + limits.memory / TABLES + KERNEL_MEMORY + more)
                .next_multiple_of(2 * MIB),
            cpus: limits.cpus.unwrap_or(1),
            io: limits.io,
            inner,
        })
    }

    /// With a hypervisor's own parameters, and the role of the first process.
    pub(super) fn command_line(more: &str, role: &str) -> String {
        format!("{COMMAND_LINE} {more} -- {role}")
    }

    /// A machine's memory holds parts of its disks, so only the very same bytes will do. It also
    /// holds what its processor could do.
    pub(super) fn fingerprint(&self, driver: &dyn Driver) -> io::Result<String> {
        let cpus = fs::read_to_string("/proc/cpuinfo")?;
        let first = cpus.lines().take_while(|line| !line.is_empty());
        let cpu: Vec<_> =
            first.filter(|l| l.starts_with("model") || l.starts_with("flags")).collect();
        let mut described = Vec::new();
        let machine = (driver.name(), driver.no_boundary(), COMMAND_LINE, self.memory, &self.inner);
        frame::append(&mut described, &(machine, cpu, &self.origins, stamp(driver.program())?))?;

        let (mut hasher, mut buffer) = (Hasher::new(&SHA256), vec![0; 256 << 10]);
        hasher.update(&described);
        let [_, own] = &self.disks;
        for path in [&self.initrd, own] {
            let mut file = File::open(path)?;
            hasher.update(&file.metadata()?.len().to_be_bytes());
            while let length @ 1.. = file.read(&mut buffer)? {
                hasher.update(buffer.get(..length).unwrap_or_default());
            }
        }
        Ok(hex::encode(hasher.finish()))
    }
}

/// The sandbox inside the machine, which finds the host's files on its disks.
fn sandbox(spec: &Spec, contents: &Contents, image: PathBuf) -> Inner {
    let mounted = [(image, IMAGE), (contents.own(), AGENT)];
    let entries = contents.entries.iter().cloned().map(|Entry { path, mut content }| {
        if let Content::Host { source, .. } = &mut content
            && let Some(inside) = mounted.iter().find_map(|(outside, inside)| {
                Some(Path::new(inside).join(source.strip_prefix(outside).ok()?))
            })
        {
            *source = inside;
        }
        Entry { path, content }
    });
    let sealed = (spec.tier == Tier::Confidential)
        .then(|| Sealed { command: spec.command.clone(), folder: spec.folder().into() });
    let authority = sealed.as_ref().map(|_| Entry {
        path: CA_BUNDLE.into(),
        content: Content::Host { source: SENT_CA.into(), optional: false },
    });
    let plan = Plan {
        identity: Identity::Fixed(AGENT_ID),
        cgroups: Cgroups::V2("/cgroup/sandbox".into()),
        entries: entries.chain(authority).collect(),
        disk: spec.limits.disk,
        writable: spec.mode == Mode::Setup,
        open_proc: spec.gpus.is_some(),
    };
    let driver = spec.gpus.as_ref().map(|gpus| machine::Driver {
        command: gpus.driver.clone(),
        devices: gpus.devices.clone(),
    });
    Inner { plan, memory: spec.limits.memory, processes: spec.limits.processes + 1, driver, sealed }
}

/// Writes a file that another user can read, whatever the umask.
pub(super) fn publish(path: &Path, bytes: &[u8]) -> io::Result<()> {
    fs::write(path, bytes)?;
    fs::set_permissions(path, Permissions::from_mode(0o644))
}

/// Gives a file a second name, under which another user can read it but not change it.
pub(super) fn share(from: &Path, to: &Path) -> io::Result<()> {
    let from = from.canonicalize()?;
    if from.metadata()?.permissions().mode() & 0o777 != 0o644 || fs::hard_link(&from, to).is_err() {
        super::memory::copy(&File::open(from)?, &super::memory::create(to)?, u64::MAX)?;
    }
    Ok(())
}

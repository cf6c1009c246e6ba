//! Builds a sandbox's root folder, and lets go of the one that it started in.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString};
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::symlink;
use std::path::Path;

use lazaret_guest_protocol::launch::{Content, Entry, Plan};
use lazaret_guest_protocol::{Failure, HOSTNAME, Step};
use rustix::fs::{CWD, FileType, Mode};
use rustix::io::Errno;
use rustix::mount::{
    self, MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags,
};

use crate::failure::During;

/// The new root is put together over this folder, which every host has.
const STAGE: &str = "/usr";
/// Where something is shown while it is being copied.
const ORIGINAL: &str = "/.original";
const DEVICES: [&str; 6] = ["full", "null", "random", "tty", "urandom", "zero"];
pub(crate) const INERT: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);

/// Room beyond the disk limit, so that going over it can be told from just reaching it.
pub(crate) const DISK_MARGIN: u64 = 64 << 10;

/// Read-only copies of the host's mounts, not yet attached anywhere.
pub(crate) struct Sources {
    /// One for each of the plan's entries.
    entries: Vec<Option<OwnedFd>>,
    devices: Vec<OwnedFd>,
}

impl Sources {
    pub(crate) fn open(plan: &Plan) -> Result<Self, Failure> {
        let devices = DEVICES.iter().map(|name| detach(&Path::new("/dev").join(name), 0));
        let entries = plan.entries.iter().map(|entry| match &entry.content {
            // No agent's mount can be there: this is a hypervisor's device, or a GPU's.
            Content::Host { source, .. } if source.starts_with("/dev") && *source == entry.path => {
                detach(source, 0).map(Some)
            }
            Content::Host { source, optional } => match detach(source, libc::MOUNT_ATTR_NODEV) {
                Err(failure) if *optional && failure.errno == Some(libc::ENOENT) => Ok(None),
                other => other.map(Some),
            },
            Content::Folder | Content::Link(_) => Ok(None),
        });
        Ok(Self {
            devices: devices.collect::<Result<_, _>>()?,
            entries: entries.collect::<Result<_, _>>()?,
        })
    }
}

fn detach(source: &Path, attributes: u64) -> Result<OwnedFd, Failure> {
    let copy = || {
        let flags = OpenTreeFlags::OPEN_TREE_CLONE
            | OpenTreeFlags::OPEN_TREE_CLOEXEC
            | OpenTreeFlags::AT_RECURSIVE
            | OpenTreeFlags::AT_SYMLINK_NOFOLLOW;
        let tree = mount::open_tree(CWD, source, flags)?;
        // Private, or what the host mounts there later would appear inside, and writable.
        let change = libc::mount_attr {
            attr_set: libc::MOUNT_ATTR_RDONLY | libc::MOUNT_ATTR_NOSUID | attributes,
            attr_clr: 0,
            propagation: libc::MS_PRIVATE,
            userns_fd: 0,
        };
        // SAFETY: the descriptor, the empty path and `change` outlive the call, which only reads.
        let result = unsafe {
            libc::syscall(
                libc::SYS_mount_setattr,
                tree.as_raw_fd(),
                c"".as_ptr(),
                libc::AT_EMPTY_PATH | libc::AT_RECURSIVE,
                &change,
                size_of_val(&change),
            )
        };
        if result == 0 { Ok(tree) } else { Err(io::Error::last_os_error()) }
    };
    copy().during(Step::Root, format_args!("mount {}", source.display()))
}

/// Makes the new root the only one.
pub(crate) fn build(plan: &Plan, sources: Sources) -> Result<(), Failure> {
    rustix::process::umask(Mode::from_raw_mode(0o022));
    stage(plan.disk).during(Step::Root, "mount the root folder")?;
    devices(sources.devices).during(Step::Root, "make /dev")?;
    scratch(plan.disk).during(Step::Root, "mount the writable folders")?;
    proc(plan.open_proc).during(Step::Proc, "mount /proc")?;
    pivot().during(Step::Root, "change the root folder")?;

    // From here on, no link in a path can lead back to the host.
    for name in ["/proc/cmdline", "/proc/keys", "/proc/key-users"] {
        match mount::mount_bind("/dev/null", name) {
            Err(Errno::NOENT) => {}
            other => other.during(Step::Root, format_args!("cover {name}"))?,
        }
    }
    for (entry, source) in plan.entries.iter().zip(sources.entries) {
        place(entry, source, plan.writable && entry.path != Path::new("/agent"))
            .during(Step::Root, format_args!("make {}", entry.path.display()))?;
    }
    rustix::system::sethostname(HOSTNAME.as_bytes()).during(Step::Root, "set the host name")?;
    if plan.writable {
        return Ok(());
    }
    mount::mount_remount("/", INERT | MountFlags::BIND | MountFlags::RDONLY, "")
        .during(Step::Root, "make the root folder read-only")
}

fn stage(disk: u64) -> io::Result<()> {
    mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    tmpfs(STAGE, &sized(disk)?)?;
    std::env::set_current_dir(STAGE)?;
    ["dev", "dev/shm", "in", "out", "proc", "tmp"].iter().try_for_each(fs::create_dir)
}

fn devices(sources: Vec<OwnedFd>) -> io::Result<()> {
    for (name, source) in DEVICES.iter().zip(sources) {
        attach(&source, &Path::new("dev").join(name))?;
    }
    symlink("/proc/self/fd", "dev/fd")?;
    symlink("fd/0", "dev/stdin")?;
    symlink("fd/1", "dev/stdout")?;
    symlink("fd/2", "dev/stderr")
}

/// One file system holds all the writable folders, so that one limit covers them.
fn scratch(disk: u64) -> io::Result<()> {
    tmpfs("tmp", &sized(disk)?)?;
    // The last of these covers the file system's own top folder.
    for (part, place) in
        [("tmp/in", "in"), ("tmp/out", "out"), ("tmp/shm", "dev/shm"), ("tmp/tmp", "tmp")]
    {
        fs::create_dir(part)?;
        mount::mount_bind(part, place)?;
    }
    Ok(())
}

fn sized(disk: u64) -> io::Result<CString> {
    let (size, inodes) = (disk + DISK_MARGIN, 4096 + disk / 4096);
    Ok(CString::new(format!("mode=755,size={size},nr_inodes={inodes}"))?)
}

/// The kernel allows this only while the host's `/proc` is in view, and treats access times alike.
fn proc(writable: bool) -> io::Result<()> {
    let host = rustix::fs::statvfs("/proc")?.f_flag.bits();
    let mut flags = INERT | MountFlags::NOEXEC;
    flags.set(MountFlags::RDONLY, !writable);
    flags.set(MountFlags::NOATIME, host & libc::ST_NOATIME != 0);
    flags.set(MountFlags::NODIRATIME, host & libc::ST_NODIRATIME != 0);
    flags.set(MountFlags::STRICTATIME, host & (libc::ST_NOATIME | libc::ST_RELATIME) == 0);
    Ok(mount::mount("proc", "proc", "proc", flags, None)?)
}

fn pivot() -> io::Result<()> {
    rustix::process::pivot_root(".", ".")?;
    mount::unmount(".", UnmountFlags::DETACH)?;
    std::env::set_current_dir("/")
}

fn place(Entry { path, content }: &Entry, source: Option<OwnedFd>, copy: bool) -> io::Result<()> {
    if let Some(parent) = path.parent().filter(|parent| parent.parent().is_some()) {
        fs::create_dir_all(parent)?;
    }
    match (content, source) {
        (Content::Folder, _) => fs::create_dir_all(path),
        // One in `/etc` is there already.
        (Content::Link(_), _) if path.is_symlink() => Ok(()),
        (Content::Link(text), _) => symlink(text, path),
        (Content::Host { .. }, Some(source)) if copy => {
            attach(&source, Path::new(ORIGINAL))?;
            crate::layer::copy(Path::new(ORIGINAL), path)?;
            mount::unmount(ORIGINAL, UnmountFlags::DETACH)?;
            fs::remove_dir(ORIGINAL).or_else(|_| fs::remove_file(ORIGINAL))
        }
        (Content::Host { .. }, Some(source)) => attach(&source, path),
        (Content::Host { .. }, None) => Ok(()),
    }
}

fn attach(source: &OwnedFd, path: &Path) -> io::Result<()> {
    if FileType::from_raw_mode(rustix::fs::fstat(source)?.st_mode).is_dir() {
        fs::create_dir_all(path)?;
    } else if !path.is_file() {
        File::create_new(path)?;
    }
    Ok(mount::move_mount(source, "", CWD, path, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
}

fn tmpfs(path: &str, options: &CStr) -> io::Result<()> {
    Ok(mount::mount("tmpfs", path, "tmpfs", INERT, options)?)
}

//! The guest's first steps under gVisor: the root folder, addresses and user of any other sandbox,
//! made with the calls that gVisor has. Older releases cannot remount, nor bind a tree of mounts.

pub(crate) mod keeper;
mod meter;

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use lazaret_guest_protocol::gvisor::{ASIDE, DEVICES, Interior, ROOT, SPARE};
use lazaret_guest_protocol::{AGENT_ID, Failure, Step, frame};
use rustix::fs::Mode;
use rustix::mount::{self, MountFlags};
use rustix::process::{Resource, Rlimit, Uid};
use rustix::thread::{self, UnshareFlags};

pub(crate) use self::meter::Meter;
use crate::confine::PROCESS_MARGIN;
use crate::failure::During;
use crate::init::{self, Footing};
use crate::namespaces::unshare;
use crate::root::{DISK_MARGIN, INERT};

const NOBODY: u32 = 65534;

pub(crate) fn run() -> io::Result<()> {
    let channel = crate::launch::take_channel()?;
    let interior: Interior = frame::read_blocking(&channel)?;
    let entered = enter(&interior);
    let footing = Footing { gvisor: Some(Meter::new(&interior)), ..Footing::default() };
    init::live(channel.into(), entered, footing)
}

fn enter(interior: &Interior) -> Result<(), Failure> {
    rustix::process::umask(Mode::from_raw_mode(0o022));
    let root = match interior.writable {
        true => copy_root(interior.disk).during(Step::Root, "copy the root folder")?,
        false => ROOT.into(),
    };
    for name in DEVICES {
        mount::mount_bind(Path::new("/dev").join(name), root.join("dev").join(name))
            .during(Step::Root, format_args!("make /dev/{name}"))?;
    }
    scratch(&root, interior.disk).during(Step::Root, "mount the writable folders")?;
    for (path, empty) in &interior.aside {
        bring_in(&root, path, *empty)
            .during(Step::Root, format_args!("make {}", path.display()))?;
    }
    mount::mount(
        "proc",
        root.join("proc"),
        "proc",
        INERT | MountFlags::NOEXEC | MountFlags::RDONLY,
        None,
    )
    .during(Step::Root, "mount /proc")?;
    crate::network::claim_every_address().during(Step::Network, "set up loopback")?;

    let most = Some(u64::from(interior.limits.processes) + PROCESS_MARGIN);
    rustix::process::setrlimit(Resource::Nproc, Rlimit { current: most, maximum: most })
        .during(Step::Confine, "limit processes")?;
    become_agent().during(Step::Identity, "take the agent's user")?;
    // No descriptor leads outside, and the right to change it again is dropped next.
    rustix::process::chroot(&root)
        .and_then(|()| rustix::process::chdir("/"))
        .during(Step::Root, "change the root folder")
}

fn copy_root(disk: u64) -> io::Result<PathBuf> {
    tmpfs(SPARE, disk)?;
    for entry in fs::read_dir(ROOT)? {
        let entry = entry?;
        let (from, to) = (entry.path(), Path::new(SPARE).join(entry.file_name()));
        if entry.file_name() == "agent" {
            fs::create_dir(&to)?;
            mount::mount_bind(from, to)?;
        } else {
            crate::layer::copy(&from, &to)?;
        }
    }
    Ok(SPARE.into())
}

/// One file system holds all the writable folders, so that one limit covers them.
fn scratch(root: &Path, disk: u64) -> io::Result<()> {
    tmpfs("/tmp", disk)?;
    for (part, place) in
        [("/tmp/in", "in"), ("/tmp/out", "out"), ("/tmp/shm", "dev/shm"), ("/tmp/tmp", "tmp")]
    {
        fs::create_dir(part)?;
        mount::mount_bind(part, root.join(place))?;
    }
    Ok(())
}

/// Shows something of the host's in the agent's `/tmp`, which has just covered its place.
fn bring_in(root: &Path, path: &Path, empty: bool) -> io::Result<()> {
    let path = path.strip_prefix("/").unwrap_or(path);
    let (source, place) = (Path::new(ASIDE).join(path), root.join(path));
    let found = match source.symlink_metadata() {
        // It was optional, or the launch would have failed by now.
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        other => other?,
    };
    place.parent().map_or(Ok(()), fs::create_dir_all)?;
    if found.is_symlink() {
        return symlink(fs::read_link(source)?, place);
    } else if found.is_dir() {
        fs::create_dir_all(&place)?;
    } else {
        File::create_new(&place)?;
    }
    if empty { Ok(()) } else { Ok(mount::mount_bind(source, place)?) }
}

fn tmpfs(path: &str, disk: u64) -> io::Result<()> {
    let options = CString::new(format!("mode=755,size={}", disk + DISK_MARGIN))?;
    Ok(mount::mount("tmpfs", path, "tmpfs", INERT, options.as_c_str())?)
}

/// gVisor's root is the agent's user on the host. Going by the agent's id in a namespace, rather
/// than changing to it, leaves the agent the owner of the same files as on the `process` tier.
fn become_agent() -> io::Result<()> {
    // gVisor does not shield PID 1 from signals. Another real and saved id does, and the effective
    // one still lets the guest read the agent's files and kill it.
    let other = Uid::from_raw(NOBODY);
    thread::set_thread_res_uid(other, Uid::ROOT, other)?;
    unshare(UnshareFlags::NEWUSER)?;
    fs::write("/proc/self/uid_map", format!("{AGENT_ID} 0 1"))?;
    fs::write("/proc/self/gid_map", format!("{AGENT_ID} 0 1"))
}

//! Creates a sandbox's namespaces, and becomes PID 1 inside them: on the host for the `process`
//! tier, and within a virtual machine for the others.
//!
//! This is a program apart from the hub because a fork of it is cheap, and has none of the hub's
//! memory, threads or descriptors.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;

use lazaret_guest_protocol::launch::{Cgroups, Identity, Launched, Plan};
use lazaret_guest_protocol::{AGENT_ID, Failure, Step, frame};
use rustix::process::{Gid, Uid};
use rustix::thread::{self, UnshareFlags};

use crate::failure::During;
use crate::init::{self, Footing};
use crate::root::Sources;

const NAMESPACES: libc::c_int = libc::CLONE_NEWUSER
    | libc::CLONE_NEWNS
    | libc::CLONE_NEWPID
    | libc::CLONE_NEWNET
    | libc::CLONE_NEWIPC
    | libc::CLONE_NEWUTS;
const CLONE_INTO_CGROUP: u64 = 1 << 33;

/// The launcher. Returns in it once the guest exists, and in the guest when that is done.
pub(crate) fn run() -> io::Result<()> {
    let channel = take_channel()?;
    // Run from a descriptor, it would be listed by that descriptor's number.
    thread::set_name(c"lazaret-guest")?;
    let plan: Plan = frame::read_blocking(&channel)?;
    // If the host runs out of memory, sandboxes should go before the hub does.
    let _ = fs::write("/proc/self/oom_score_adj", "1000");
    // The guest becomes a sibling, so that the hub can wait for it once the launcher is gone.
    match split(&plan, libc::CLONE_PARENT)? {
        Side::Inside(root) => {
            init::live(channel.into(), root, Footing { is_on_the_host: true, ..Footing::default() })
        }
        Side::Outside(launched, release) => {
            frame::write_blocking(&channel, &launched)?;
            release.map_or(Ok(()), Release::give)
        }
    }
}

/// Which of two processes [`split`] has returned in.
pub(crate) enum Side {
    /// The new one, with how it fared in making its root folder.
    Inside(Result<(), Failure>),
    /// The old one. Unless it failed, the new one waits for the release.
    Outside(Launched, Option<Release>),
}

pub(crate) struct Release(io::PipeWriter);

impl Release {
    pub(crate) fn give(mut self) -> io::Result<()> {
        self.0.write_all(&[0])
    }
}

/// Forks into the sandbox that `plan` describes. The process must have one thread.
pub(crate) fn split(plan: &Plan, flags: libc::c_int) -> io::Result<Side> {
    // Root may be able to reach, from here, folders that it cannot from inside a user namespace.
    let sources = (plan.identity != Identity::Own).then(|| Sources::open(plan).ok()).flatten();
    let (mut released, release) = io::pipe()?;
    let (pid, failure) = match clone(&plan.cgroups, NAMESPACES | flags) {
        Ok(Cloned { pid: 0, .. }) => {
            drop(release);
            released.read_exact(&mut [0])?;
            drop(released);
            return Ok(Side::Inside(enter(plan, sources)));
        }
        Ok(cloned) => (Some(cloned.pid), adopt(&cloned, plan).err()),
        Err(failure) => (None, Some(failure)),
    };
    let release = failure.is_none().then_some(Release(release));
    Ok(Side::Outside(Launched { pid, failure }, release))
}

/// Moves the channel off standard input, and closes whatever else was inherited.
pub(crate) fn take_channel() -> io::Result<UnixStream> {
    // SAFETY: the program has just started, so nothing owns a descriptor above 2.
    checked(unsafe { libc::syscall(libc::SYS_close_range, 3, i32::MAX, 0) })?;
    let channel = io::stdin().as_fd().try_clone_to_owned()?;
    rustix::stdio::dup2_stdin(io::stdout())?;
    Ok(channel.into())
}

struct Cloned {
    /// Zero in the guest.
    pid: i32,
    in_cgroup: bool,
}

fn clone(cgroups: &Cgroups, flags: libc::c_int) -> Result<Cloned, Failure> {
    // Being born in a cgroup is much quicker than being moved there, which waits on a global lock.
    if let Cgroups::V2(folder) = cgroups {
        let folder = File::open(folder).during(Step::Cgroup, "open the cgroup")?;
        // `struct clone_args`, whose first field is the flags and whose last is the cgroup.
        let mut arguments = [0_u64; 11];
        arguments[0] = flags as u64 | CLONE_INTO_CGROUP;
        // A sibling inherits its exit signal, and the kernel refuses one that is named.
        arguments[4] = if flags & libc::CLONE_PARENT == 0 { libc::SIGCHLD as u64 } else { 0 };
        arguments[10] = folder.as_raw_fd() as u64;
        // SAFETY: the arguments are as long as stated. With no stack and no CLONE_VM this is a
        // fork, and the process has one thread, so the child inherits no held lock.
        let pid = unsafe { libc::syscall(libc::SYS_clone3, &arguments, size_of_val(&arguments)) };
        // Containers often refuse `clone3` alone. Any other error will come again below.
        if let Ok(pid) = checked(pid) {
            return Ok(Cloned { pid, in_cgroup: true });
        }
    }
    let flags = (flags | libc::SIGCHLD) as libc::c_ulong;
    // SAFETY: as above, a fork of a process with one thread. The other arguments are all null, so
    // their order, which differs between architectures, does not matter.
    let pid = unsafe { libc::syscall(libc::SYS_clone, flags, 0_usize, 0_usize, 0_usize, 0_usize) };
    let pid = checked(pid).during(Step::Namespaces, "create namespaces")?;
    Ok(Cloned { pid, in_cgroup: false })
}

/// What only a process outside the namespaces can do for the guest.
fn adopt(&Cloned { pid, in_cgroup }: &Cloned, plan: &Plan) -> Result<(), Failure> {
    if let (Cgroups::V2(folder), false) = (&plan.cgroups, in_cgroup) {
        fs::write(folder.join("cgroup.procs"), pid.to_string())
            .during(Step::Cgroup, "join the cgroup")?;
    }
    let write = |file: &str, text: &str| {
        fs::write(format!("/proc/{pid}/{file}"), text)
            .during(Step::Identity, format_args!("write {file}"))
    };
    let (uid, gid) = match plan.identity {
        Identity::Own => {
            write("setgroups", "deny")?;
            (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw())
        }
        Identity::Fixed(id) => (id, id),
        Identity::Unique(base) => (base + pid.unsigned_abs(), base + pid.unsigned_abs()),
    };
    write("uid_map", &format!("{AGENT_ID} {uid} 1"))?;
    write("gid_map", &format!("{AGENT_ID} {gid} 1"))
}

/// The guest's first steps. It keeps its capabilities in the new user namespace throughout,
/// because no id there is root.
fn enter(plan: &Plan, sources: Option<Sources>) -> Result<(), Failure> {
    if let Cgroups::V1(folders) = &plan.cgroups {
        for folder in folders {
            // A thread that moves only itself is spared the global lock.
            fs::write(folder.join("tasks"), "0").during(Step::Cgroup, "join the cgroup")?;
        }
    }
    // SAFETY: only unsharing the descriptor table could harm other threads, and this does not.
    unsafe { thread::unshare_unsafe(UnshareFlags::NEWCGROUP) }
        .during(Step::Namespaces, "create a cgroup namespace")?;
    rustix::process::setsid().during(Step::Identity, "start a session")?;
    let sources = sources.map_or_else(|| Sources::open(plan), Ok)?;

    if plan.identity != Identity::Own {
        thread::set_thread_groups(&[]).during(Step::Identity, "leave root's groups")?;
    }
    let (uid, gid) = (Uid::from_raw(AGENT_ID), Gid::from_raw(AGENT_ID));
    thread::set_thread_res_gid(gid, gid, gid).during(Step::Identity, "take the agent's group")?;
    thread::set_thread_res_uid(uid, uid, uid).during(Step::Identity, "take the agent's user")?;
    crate::root::build(plan, sources)
}

fn checked(result: libc::c_long) -> io::Result<i32> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as i32) }
}

//! Runs `runsc` in the namespaces of a `process` sandbox, as the root of a user namespace of its own.
//!
//! So no part of gVisor has a privilege, a network or a file of the host's beyond the agent's, and
//! all its processes and mounts end with the first.

use std::fs;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::Command;

use lazaret_guest_protocol::gvisor::{RUNSC, SERVED};
use lazaret_guest_protocol::launch::{Launched, Plan};
use lazaret_guest_protocol::{AGENT_ID, Failure, Step, frame};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::mount::{self, MountFlags};
use rustix::process::{DumpableBehavior, Pid, PidfdFlags, Signal, WaitOptions};
use rustix::thread::{self, UnshareFlags};

use crate::failure::During;
use crate::launch::{self, Side};
use crate::namespaces::unshare;

pub(crate) fn run() -> io::Result<()> {
    let channel = launch::take_channel()?;
    thread::set_name(c"lazaret-keeper")?;
    let plan: Plan = frame::read_blocking(&channel)?;
    let keeper = rustix::process::pidfd_open(rustix::process::getpid(), PidfdFlags::empty())?;
    match launch::split(&plan, 0)? {
        Side::Inside(root) => {
            let ready = root.and_then(|()| make_room(&keeper));
            frame::write_blocking(&channel, &ready)?;
            if ready.is_err() {
                return Ok(());
            }
            let mut runsc = Command::new(RUNSC);
            let error =
                runsc.args(std::env::args_os().skip(2)).stdin(OwnedFd::from(channel)).exec();
            Err(io::Error::other(format!(
                "cannot run runsc, which must be statically linked: {error}"
            )))
        }
        Side::Outside(Launched { pid, failure }, release) => {
            match (failure, release) {
                (None, Some(release)) => release.give()?,
                (failure, _) => frame::write_blocking(&channel, &failure.map_or(Ok(()), Err))?,
            }
            drop(channel);
            let wait = |pid| {
                rustix::io::retry_on_intr(|| {
                    rustix::process::waitpid(Some(pid), WaitOptions::empty())
                })
            };
            Ok(pid.and_then(Pid::from_raw).map(wait).transpose().map(drop)?)
        }
    }
}

fn make_room(keeper: &OwnedFd) -> Result<(), Failure> {
    // `runsc` writes to /proc, and may mount its own only where one shows whole.
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    mount::mount_remount("/proc", flags, "")
        .and_then(|()| mount::mount("proc", "/proc", "proc", flags, None))
        .during(Step::Proc, "mount /proc for gVisor")?;
    // It remounts what it serves with this flag alone, which fails if there are others to keep.
    mount::mount_bind_recursive(SERVED, SERVED)
        .and_then(|()| mount::mount_remount(SERVED, MountFlags::BIND | MountFlags::RDONLY, ""))
        .during(Step::Root, "mount the root folder for gVisor")?;
    become_root().during(Step::Namespaces, "create gVisor's user namespace")?;

    // Only now, since a change of user clears it. The keeper may have been killed meanwhile.
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))
        .and_then(|()| {
            rustix::event::poll(
                &mut [PollFd::new(keeper, PollFlags::IN)],
                Some(&Timespec::default()),
            )
        })
        .and_then(|exited| if exited == 0 { Ok(()) } else { Err(rustix::io::Errno::SRCH) })
        .during(Step::Command, "tie gVisor to its keeper")
}

/// From a nested namespace, no mount made so far can be undone or made writable.
fn become_root() -> io::Result<()> {
    // Taking the agent's id may have closed this process's own files in /proc to it.
    rustix::process::set_dumpable_behavior(DumpableBehavior::Dumpable)?;
    unshare(UnshareFlags::NEWUSER | UnshareFlags::NEWNS)?;
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("0 {AGENT_ID} 1"))?;
    fs::write("/proc/self/gid_map", format!("0 {AGENT_ID} 1"))
}

//! Runs a hypervisor for the hub, and kills it when the hub lets go or dies.
//!
//! The kernel's own signal on a parent's death is no use here: a change of user clears it, and it
//! fires whenever the thread that set it retires.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use lazaret_guest_protocol::launch::{Cgroups, Entry, Identity, Plan};
use lazaret_guest_protocol::warden::Job;
use lazaret_guest_protocol::{AGENT_ID, Failure, Step, descriptors, frame};
use rustix::event::{PollFd, PollFlags};
use rustix::process::{Gid, Pid, PidfdFlags, Resource, Rlimit, Signal, Uid, WaitOptions};
use rustix::thread::{self, UnshareFlags};

use crate::failure::During;
use crate::namespaces::unshare;
use crate::root::{self, Sources};

/// Above every number that the program is given.
const OUT_OF_THE_WAY: i32 = 32;

pub(crate) fn run() -> io::Result<()> {
    let hub = crate::launch::take_channel()?;
    thread::set_name(c"lazaret-warden")?;
    // A signal for the hub's terminal must not take the warden before its charge.
    rustix::process::setsid()?;
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    let job: Job = frame::read_blocking(&hub)?;
    let mut charge = match start(job, descriptors::receive(&hub)?) {
        Ok(child) => child,
        Err(failure) => return frame::write_blocking(&hub, &Err::<i32, _>(failure)),
    };
    let pid = Pid::from_child(&charge);
    let watched = rustix::process::pidfd_open(pid, PidfdFlags::empty()).map_err(io::Error::from);
    let watched = watched.and_then(|exit| {
        frame::write_blocking(&hub, &Ok::<_, Failure>(pid.as_raw_pid()))?;
        let mut either = [PollFd::new(&hub, PollFlags::IN), PollFd::new(&exit, PollFlags::IN)];
        Ok(rustix::io::retry_on_intr(|| rustix::event::poll(&mut either, None))?)
    });
    let _ = rustix::process::kill_process_group(pid, Signal::KILL);
    let _ = charge.kill();
    charge.wait()?;
    // What it has started ends with it, but not at once, and the hub takes this exit for the end.
    while rustix::io::retry_on_intr(|| rustix::process::wait(WaitOptions::empty())).is_ok() {}
    watched.map(drop)
}

fn start(job: Job, given: Vec<OwnedFd>) -> Result<Child, Failure> {
    let joins = job
        .cgroups
        .iter()
        .map(|folder| File::options().write(true).open(folder.join("cgroup.procs")));
    let joins = joins.collect::<io::Result<Vec<_>>>().during(Step::Cgroup, "open the cgroup")?;
    let moved = given.iter().map(|given| rustix::io::fcntl_dupfd_cloexec(given, OUT_OF_THE_WAY));
    let moved = moved.collect::<Result<Vec<_>, _>>().during(Step::Command, "pass its files")?;
    if job.apart {
        set_apart().during(Step::Namespaces, "create namespaces")?;
    }

    let mut command = Command::new(&job.program);
    command.args(&job.arguments).env_clear().current_dir("/").process_group(0);
    let confine = move || {
        joins.iter().try_for_each(|mut procs| procs.write_all(b"0"))?;
        // If the host runs out of memory, sandboxes should go before the hub does.
        let _ = std::fs::write("/proc/self/oom_score_adj", "1000");
        if let Some(entries) = &job.shown {
            show_only(entries.clone())?;
        }
        if let Some(bytes) = job.pinned {
            let limit = Rlimit { current: Some(bytes), maximum: Some(bytes) };
            rustix::process::setrlimit(Resource::Memlock, limit)?;
        }
        if let Some((id, groups)) = &job.user {
            let groups: Vec<_> = groups.iter().copied().map(Gid::from_raw).collect();
            let (uid, gid) = (Uid::from_raw(*id), Gid::from_raw(*id));
            thread::set_thread_groups(&groups)?;
            thread::set_thread_res_gid(gid, gid, gid)?;
            thread::set_thread_res_uid(uid, uid, uid)?;
        }
        thread::set_no_new_privs(true)?;
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
        for (number, descriptor) in (0..).zip(&moved) {
            // SAFETY: `given` still holds the low numbers in the parent, so the pipe on which a
            // failure of `execve` is reported has none of them.
            if unsafe { libc::dup2(descriptor.as_raw_fd(), number) } < 0 {
                return Err(io::Error::last_os_error());
            }
        }
        Ok(())
    };
    // SAFETY: the warden has one thread, so the child inherits no held lock and can run any code.
    unsafe { command.pre_exec(confine) };
    let child =
        command.spawn().during(Step::Command, format_args!("run {}", job.program.display()));
    drop(given);
    child
}

fn set_apart() -> io::Result<()> {
    let (user, group) = (rustix::process::geteuid(), rustix::process::getegid());
    if !user.is_root() {
        unshare(UnshareFlags::NEWUSER)?;
        std::fs::write("/proc/self/setgroups", "deny")?;
        std::fs::write("/proc/self/uid_map", format!("{AGENT_ID} {} 1", user.as_raw()))?;
        std::fs::write("/proc/self/gid_map", format!("{AGENT_ID} {} 1", group.as_raw()))?;
    }
    unshare(UnshareFlags::NEWPID | UnshareFlags::NEWNET | UnshareFlags::NEWIPC)
}

/// Gives the program the root folder that a sandbox would get, with next to no room to write.
fn show_only(entries: Vec<Entry>) -> io::Result<()> {
    unshare(UnshareFlags::NEWNS | UnshareFlags::NEWUTS)?;
    let (identity, cgroups) = (Identity::Own, Cgroups::V1(Vec::new()));
    let plan = Plan { identity, cgroups, entries, disk: 0, writable: false, open_proc: false };
    let built = Sources::open(&plan).and_then(|sources| root::build(&plan, sources));
    built.map_err(|failure| io::Error::from_raw_os_error(failure.errno.unwrap_or(libc::EINVAL)))
}

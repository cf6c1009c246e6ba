//! The `process` tier: namespaces, seccomp, Landlock and cgroups on the host's own kernel.
//!
//! The host decides what a sandbox sees and may use. The guest's executable, run as a launcher,
//! does the work in the kernel.

pub(crate) mod blocked;

use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use lazaret_guest_protocol::launch::{self, Plan};
use lazaret_guest_protocol::socket::Socket;
use lazaret_guest_protocol::{Failure, Resource, frame};
use rustix::process::{Pid, Signal};

use crate::contents::Contents;
use crate::error::Context;
use crate::site::{self, Cgroup, Site};
use crate::tier::{Launched, Launcher, Launching, Machine};
use crate::{Error, Facts, Limits, Mode, Spec, Usage};

const LAUNCHER_DEADLINE: Duration = Duration::from_secs(20);

/// One agent, loaded.
struct Agent {
    limits: Limits,
    writable: bool,
    facts: Facts,
    /// Dropped before the site, whose folder it is in.
    contents: Contents,
    site: Arc<Site>,
}

pub(crate) fn launcher(site: Arc<Site>, spec: &Spec) -> Result<Arc<dyn Launcher>, Error> {
    let contents = Contents::gather(spec, &site)?;
    let facts = contents.facts(spec, site.cgroup.enforcement(), site.landlock);
    let (limits, writable) = (spec.limits, spec.mode == Mode::Setup);
    Ok(Arc::new(Agent { limits, writable, facts, contents, site }))
}

impl Launcher for Agent {
    fn facts(&self) -> Facts {
        self.facts.clone()
    }

    fn launch(self: Arc<Self>, id: &str) -> Launching {
        let id = id.to_owned();
        // This runs to its end even if nobody waits, and then its result is dropped and cleans up.
        let launching = tokio::task::spawn_blocking(move || self.launch_blocking(&id));
        Box::pin(async { launching.await.trying_to("launch a sandbox")? })
    }

    fn explain(&self, failure: &Failure) -> Error {
        blocked::explain(failure)
    }
}

impl Agent {
    fn launch_blocking(self: Arc<Self>, id: &str) -> Result<Launched, Error> {
        let mut guest =
            Guest { process: None, cgroup: self.site.cgroup.child(id).without_cpu(), agent: self };
        let Self { contents, limits, writable, site, .. } = &*guest.agent;
        // The guest is a process too.
        let created = guest.cgroup.create(limits.memory, limits.processes + 1);
        created.trying_to("make a sandbox's cgroup")?;
        let plan = Plan {
            open_proc: false,
            identity: site.identity,
            cgroups: guest.cgroup.plan(),
            entries: contents.entries.clone(),
            disk: limits.disk,
            writable: *writable,
        };

        let (channel, guest_end) = UnixStream::pair().trying_to("make a sandbox's channel")?;
        let mut launcher =
            site.executable.start(launch::ARGUMENT, guest_end).map_err(blocked::cannot_execute)?;
        let answer = channel
            .set_read_timeout(Some(LAUNCHER_DEADLINE))
            .and_then(|()| channel.set_write_timeout(Some(LAUNCHER_DEADLINE)))
            .and_then(|()| frame::write_blocking(&channel, &plan))
            .and_then(|()| frame::read_blocking(&channel));
        if answer.is_err() {
            let _ = launcher.kill();
        }
        let status = launcher.wait().trying_to("wait for a sandbox's launcher")?;
        let launch::Launched { pid, failure } =
            answer.map_err(|error| blocked::silent_launcher(status, &error))?;

        // No code of the agent's has run yet, so the launcher's word for the id can be taken.
        guest.process = pid.and_then(Pid::from_raw);
        if let Some(failure) = failure {
            return Err(blocked::explain(&failure));
        }
        let channel = Socket::new(channel).trying_to("watch a sandbox's channel")?;
        Ok(Launched { channel: Box::new(channel), machine: Arc::new(guest) })
    }
}

/// A sandbox's PID 1 and its cgroup.
///
/// If the hub is killed, the guest sees its channel close and exits. `PR_SET_PDEATHSIG` would
/// instead fire whenever the thread that launched it retires.
struct Guest {
    /// A child of the hub, so the id cannot be reused until it is reaped here.
    process: Option<Pid>,
    cgroup: Cgroup,
    agent: Arc<Agent>,
}

impl Machine for Guest {
    fn exceeded(&self) -> Option<Resource> {
        self.cgroup.exceeded()
    }

    fn usage(&self) -> Usage {
        site::measure(self.process.map(Pid::as_raw_pid), &self.cgroup)
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        let (process, cgroup) = (self.process.take(), self.cgroup.clone());
        // The end of PID 1 is the end of every process in its namespace.
        if let Some(process) = process {
            let _ = rustix::process::kill_process(process, Signal::KILL);
        }
        self.agent.site.reaper.queue().push(move || {
            if let Some(process) = process {
                site::reap(process);
            }
            cgroup.remove();
        });
    }
}

//! The `gvisor` tier: the agent's system calls go to gVisor's kernel, and never to the host's.
//!
//! A warden starts a keeper, which makes a `process` sandbox's namespaces and runs `runsc` in them.
//! That starts the guest, with the channel as its standard input.

mod bundle;
mod runsc;

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use lazaret_guest_protocol::gvisor::{Interior, KEEPER};
use lazaret_guest_protocol::launch::{Cgroups, Plan};
use lazaret_guest_protocol::warden::Job;
use lazaret_guest_protocol::{Failure, Resource, Sampled, frame};

use self::bundle::{BUNDLE, Bundle};
use self::runsc::Runsc;
use crate::contents::Contents;
use crate::error::Context;
use crate::process::blocked;
use crate::site::{Charge, Site};
use crate::tier::{Launched, Launcher, Launching, Machine};
use crate::{Error, Facts, Limits, Mode, Spec, Usage};

const KEEPER_DEADLINE: Duration = Duration::from_secs(20);
/// For the state that `runsc` keeps in its own `/tmp`.
const STATE_BYTES: u64 = 1 << 20;

/// What the cgroup allows gVisor beyond the agent's limits, which the guest holds from inside.
const OWN_MEMORY: u64 = 96 << 20;
const MEMORY_FOR_A_PROCESS: u64 = 512 << 10;
const OWN_THREADS: u32 = 512;
/// On the ptrace platform, a process has a thread for each of gVisor's threads that has run it.
const THREADS_FOR_A_PROCESS: u32 = 32;

/// One agent, loaded.
struct Agent {
    plan: Plan,
    interior: Interior,
    runsc: Runsc,
    facts: Facts,
    /// Dropped before the site, whose folder it is in.
    _contents: Contents,
    site: Arc<Site>,
}

pub(crate) fn launcher(site: Arc<Site>, spec: &Spec) -> Result<Arc<dyn Launcher>, Error> {
    let runsc = Runsc::find(spec)?;
    let contents = Contents::gather(spec, &site)?;
    let Bundle { entries, aside } =
        Bundle::write(&contents, &runsc.path).trying_to("write gVisor's bundle")?;
    // The warden has joined the cgroup by then.
    let cgroups = Cgroups::V1(Vec::new());
    let plan = Plan {
        identity: site.identity,
        cgroups,
        entries,
        disk: STATE_BYTES,
        writable: false,
        open_proc: false,
    };
    let Limits { memory, processes, disk, .. } = spec.limits;
    let interior = Interior {
        disk,
        limits: Sampled { memory, processes },
        writable: spec.mode == Mode::Setup,
        aside,
    };
    let facts = Facts {
        hypervisor: Some(runsc.version.clone()),
        ..contents.facts(spec, site.cgroup.enforcement(), false)
    };
    Ok(Arc::new(Agent { plan, interior, runsc, facts, _contents: contents, site }))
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
        Error::Launch(format!("under {}, its guest {}", self.runsc.version, failure.detail))
    }
}

impl Agent {
    fn launch_blocking(self: Arc<Self>, id: &str) -> Result<Launched, Error> {
        let Sampled { memory, processes } = self.interior.limits;
        let bytes = memory.saturating_add(OWN_MEMORY + u64::from(processes) * MEMORY_FOR_A_PROCESS);
        let threads = processes
            .saturating_mul(THREADS_FOR_A_PROCESS)
            .saturating_add(OWN_THREADS)
            .min(1 << 22);
        let mut charge = Charge::new(self.site.clone(), id, bytes, threads)?;

        let mut arguments = vec![KEEPER.to_owned()];
        arguments.extend(self.runsc.flags.iter().cloned());
        arguments.extend(["--root=/tmp", "run", "--bundle", BUNDLE, id].map(String::from));
        // The warden is the guest's executable too.
        let job = Job { program: "/proc/self/exe".into(), arguments, ..Job::default() };
        let (channel, guest_end) = UnixStream::pair().trying_to("make a sandbox's channel")?;
        charge.run(job, Some(guest_end.as_fd()), &[])?;
        drop(guest_end);

        let greet = || -> io::Result<Result<(), Failure>> {
            channel.set_read_timeout(Some(KEEPER_DEADLINE))?;
            channel.set_write_timeout(Some(KEEPER_DEADLINE))?;
            frame::write_blocking(&channel, &self.plan)?;
            let ready: Result<(), Failure> = frame::read_blocking(&channel)?;
            if ready.is_ok() {
                frame::write_blocking(&channel, &self.interior)?;
            }
            Ok(ready)
        };
        let silent = |error| {
            let words = format!("gVisor did not start ({error})\n{}", charge.last_words());
            Error::Launch(words.trim_end().into())
        };
        greet().map_err(silent)?.map_err(|failure| blocked::explain(&failure))?;
        let channel = channel
            .set_nonblocking(true)
            .and_then(|()| tokio::net::UnixStream::from_std(channel))
            .trying_to("watch a sandbox's channel")?;
        Ok(Launched {
            channel: Box::new(channel),
            machine: Arc::new(Sentry { charge, _agent: self }),
        })
    }
}

/// One `runsc`, with every process that it starts.
struct Sentry {
    charge: Charge,
    _agent: Arc<Agent>,
}

impl Machine for Sentry {
    fn exceeded(&self) -> Option<Resource> {
        self.charge.cgroup.exceeded()
    }

    fn usage(&self) -> Usage {
        self.charge.usage()
    }

    fn last_words(&self) -> String {
        self.charge.last_words()
    }
}

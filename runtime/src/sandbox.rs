//! A sandbox that is ready for work, and what can be said of it in the log.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use lazaret_guest_protocol::mux::Stream;
use serde::{Deserialize, Serialize};

use crate::session::Session;
use crate::{Attested, Egress, Error, Input, Outcome, Printed, Run, Server, Stdin, Tier};

/// What the host knows of a sandbox. None of it rests on the guest's word.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Facts {
    /// A random name, never used again.
    pub id: String,
    /// Its boundary.
    pub tier: Tier,
    /// `sha256:` and the hex digest of the command and of everything at `/agent` and `/lazaret`.
    pub code_digest: String,
    /// The digest of the rest of its root folder, or `unmeasured` where that is the host's.
    pub root: String,
    /// How its memory and process limits are held.
    pub enforcement: Enforcement,
    /// Whether Landlock confines the agent as well.
    pub landlock: bool,
    /// The name and version of what runs it, on the tiers that need a program for that.
    pub hypervisor: Option<String>,
    /// Why that program must not be counted on as a boundary here, if there is a reason.
    pub no_boundary: Option<&'static str>,
    /// The PCI address of each GPU that it has.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub gpus: Vec<String>,
    /// The worker that runs it, if the hub does not. All else here but its id, its tier, its code,
    /// its root and what it has proved is then that worker's word.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub worker: Option<String>,
    /// What a confidential VM has proved.
    #[serde(skip)]
    pub attested: Option<Arc<Attested>>,
}

/// How memory and process limits are held.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Enforcement {
    /// By the kernel, with cgroup v1.
    CgroupV1,
    /// By the kernel, with cgroup v2.
    CgroupV2,
    /// By the guest, which samples them: the memory limit is approximate.
    Sampled,
}

impl fmt::Display for Enforcement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::CgroupV1 => "cgroup-v1",
            Self::CgroupV2 => "cgroup-v2",
            Self::Sampled => "sampled",
        })
    }
}

/// A sandbox that no task has touched. It has no egress yet. Dropping it destroys it.
pub struct Sandbox {
    pub(crate) facts: Facts,
    pub(crate) inside: Inside,
    pub(crate) machine: std::sync::Weak<dyn crate::tier::Machine>,
}

pub(crate) enum Inside {
    Command(Session, Stream),
    Server(Server),
}

impl Sandbox {
    /// What the host knows of this sandbox.
    pub fn facts(&self) -> &Facts {
        &self.facts
    }

    /// Has a sandbox on a worker keep something until it ends, however it is used.
    pub fn hold(&self, thing: impl std::any::Any + Send) {
        if let Some(machine) = self.machine.upgrade() {
            machine.hold(Box::new(thing));
        }
    }

    /// Binds a task to a sandbox in [`Mode::Command`](crate::Mode::Command). The time limit counts from here.
    ///
    /// Must be called within a Tokio runtime.
    pub fn run(self, input: Input, egress: Arc<dyn Egress>) -> Run {
        self.start(input, None, egress)
    }

    /// Runs the command of a sandbox in [`Mode::Setup`](crate::Mode::Setup). If it exits with 0,
    /// `layer` is then an uncompressed OCI layer of what it changed in the root folder.
    pub fn set_up(self, layer: PathBuf, egress: Arc<dyn Egress>) -> Run {
        self.start(Input::default(), Some(layer), egress)
    }

    fn start(self, input: Input, layer: Option<PathBuf>, egress: Arc<dyn Egress>) -> Run {
        let Inside::Command(session, control) = self.inside else {
            return Run::ended(Outcome::Fault("it holds a server".into()));
        };
        // A `process` sandbox has used next to nothing so far, and its task should not wait.
        if self.facts.tier != Tier::Process {
            session.meter.count_from_now();
        }
        Run::start(session, control, input, layer, egress)
    }

    /// Takes over the input and output of a command with `prestart`, which gets no task.
    pub fn pipe(self, egress: Arc<dyn Egress>) -> Result<(Stdin, Printed), Error> {
        match self.inside {
            Inside::Command(session, control) => Ok(crate::piped::start(session, control, egress)),
            Inside::Server(_) => Err(Error::Launch("it holds a server, and not a command".into())),
        }
    }

    /// Puts a sandbox to use for as long as the result lives. From here on its connections go to
    /// `egress`, which must itself refuse them while there is no live task.
    ///
    /// A command never gets a task this way: its sandbox is kept for [`Server::exec`] and files.
    pub fn serve(self, egress: Arc<dyn Egress>) -> Result<Server, Error> {
        let server = match self.inside {
            Inside::Server(server) => server,
            Inside::Command(session, control) => Server::start(session, control),
        };
        server.bind(egress);
        Ok(server)
    }

    pub(crate) fn is_alive(&self) -> bool {
        match &self.inside {
            Inside::Command(session, _) => session.is_alive(),
            Inside::Server(server) => server.is_alive(),
        }
    }
}

impl fmt::Debug for Sandbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sandbox").field("facts", &self.facts).finish_non_exhaustive()
    }
}

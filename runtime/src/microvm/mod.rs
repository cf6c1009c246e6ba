//! The `microvm` tier: a virtual machine with no network device and two read-only disks, inside
//! which the agent runs as it would on the `process` tier. Firecracker or QEMU runs it.
//!
//! [`q35`] has the larger machine that GPUs and the `confidential` tier need.

mod blueprint;
mod clock;
mod filters;
mod firecracker;
mod greeting;
mod memory;
pub(crate) mod q35;
mod qemu;
mod qmp;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use lazaret_guest_protocol::machine::Inner;
use lazaret_guest_protocol::{Failure, Resource};
use tokio::net::UnixStream;

use self::blueprint::Blueprint;
use crate::contents::Contents;
use crate::error::Context;
use crate::site::{Charge, Site};
use crate::tier::{Launched, Launcher, Launching, Machine, Memory, Pending, Restorer};
use crate::{ByteStream, Enforcement, Error, Facts, Hypervisor, Spec, Tier, Usage};

/// Long enough for a loaded host that emulates its processors. A failure is noticed sooner.
const PATIENCE: Duration = Duration::from_secs(120);
const HYPERVISOR_THREADS: u32 = 256;
const HYPERVISOR_MEMORY: u64 = 256 << 20;
const LOOK: Duration = Duration::from_millis(20);

/// One hypervisor, as this host has it.
trait Driver: Send + Sync {
    /// Its name and version.
    fn name(&self) -> &str;

    /// The program, whose change spoils a snapshot.
    fn program(&self) -> &Path;

    fn no_boundary(&self) -> Option<&'static str>;

    /// Runs the program. It may block briefly.
    fn spawn(
        &self,
        charge: &mut Charge,
        blueprint: &Blueprint,
        from: Option<&Path>,
    ) -> Result<Box<dyn Controls>, Error>;
}

/// The means to one running hypervisor.
trait Controls: Send + Sync {
    /// Boots the machine, or restores the one that it was spawned from.
    fn start<'a>(&'a self, blueprint: &'a Blueprint) -> Pending<'a, ()>;

    /// A new stream on which the machine has answered a knock.
    fn dial(&self) -> Pending<'_, UnixStream>;

    /// Stops the machine and writes it to `folder`.
    fn save<'a>(&'a self, folder: &'a Path, for_clones: bool) -> Pending<'a, ()>;

    fn go_on(&self) -> Pending<'_, ()>;
}

/// One agent, loaded.
struct Agent {
    driver: Box<dyn Driver>,
    blueprint: Blueprint,
    facts: Facts,
    fingerprint: String,
    /// Dropped before the site, whose folder it is in.
    _contents: Contents,
    site: Arc<Site>,
}

pub(crate) fn launcher(site: Arc<Site>, spec: &Spec) -> Result<Arc<dyn Launcher>, Error> {
    if !cfg!(target_arch = "x86_64") {
        let cause = format!("the `{}` tier needs an x86-64 host", spec.tier);
        return Err(Error::Blocked { cause, fix: "Use `gvisor` on this one.".into() });
    }
    if spec.tier == Tier::Confidential || spec.gpus.is_some() {
        return q35::launcher(site, spec);
    }
    let driver: Box<dyn Driver> = match spec.microvm.hypervisor {
        Hypervisor::Firecracker => Box::new(firecracker::Firecracker::find(&spec.microvm, &site)?),
        Hypervisor::Qemu => Box::new(qemu::Qemu::find(spec, &site)?),
    };
    let contents = Contents::gather(spec, &site)?;
    let blueprint = Blueprint::draw(spec, &contents)?;
    let fingerprint = blueprint.fingerprint(&*driver).trying_to("read the machine's files")?;
    let facts = Facts {
        hypervisor: Some(driver.name().into()),
        no_boundary: driver.no_boundary(),
        ..contents.facts(spec, Enforcement::CgroupV2, true)
    };
    if let Some(reason) = facts.no_boundary {
        tracing::warn!("these virtual machines are no security boundary: {reason}");
    }
    Ok(Arc::new(Agent { driver, blueprint, facts, fingerprint, _contents: contents, site }))
}

impl Launcher for Agent {
    fn facts(&self) -> Facts {
        self.facts.clone()
    }

    fn launch(self: Arc<Self>, id: &str) -> Launching {
        Box::pin(self.start(id.into(), None))
    }

    fn explain(&self, failure: &Failure) -> Error {
        explain(failure)
    }

    fn patience(&self) -> Duration {
        PATIENCE
    }

    fn restorer(self: Arc<Self>) -> Option<Arc<dyn Restorer>> {
        Some(self)
    }
}

impl Restorer for Agent {
    fn fingerprint(&self) -> &str {
        &self.fingerprint
    }

    fn shelf(&self) -> PathBuf {
        self.site.state_dir.join("snapshots")
    }

    fn restore(self: Arc<Self>, id: &str, folder: &Path) -> Launching {
        Box::pin(self.start(id.into(), Some(folder.into())))
    }
}

impl Agent {
    async fn start(self: Arc<Self>, id: String, from: Option<PathBuf>) -> Result<Launched, Error> {
        let cold = from.is_none();
        // This runs to its end even if nobody waits, and then its result is dropped and cleans up.
        let spawning = tokio::task::spawn_blocking(move || {
            let mut charge = charge_for(&self.site, &id, &self.blueprint)?;
            let controls = self.driver.spawn(&mut charge, &self.blueprint, from.as_deref())?;
            Ok::<_, Error>(Vm { controls, charge, agent: self })
        });
        let vm = spawning.await.trying_to("start a hypervisor")??;
        let blueprint = &vm.agent.blueprint;
        let starting = async {
            vm.controls.start(blueprint).await?;
            vm.connect(cold.then_some(&blueprint.inner)).await
        };
        let channel = vm.watched(starting).await?;
        Ok(Launched { channel, machine: Arc::new(vm) })
    }
}

struct Vm {
    controls: Box<dyn Controls>,
    charge: Charge,
    agent: Arc<Agent>,
}

impl Vm {
    async fn connect(&self, sandbox: Option<&Inner>) -> Result<Box<dyn ByteStream>, Error> {
        let mut channel = self.controls.dial().await?;
        match greeting::greet(&mut channel, sandbox).await.trying_to("greet the machine")? {
            Ok(()) => Ok(Box::new(channel)),
            Err(failure) => Err(explain(&failure)),
        }
    }

    async fn watched<T>(&self, work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        watched(&self.charge, self.agent.driver.name(), work).await
    }
}

/// The most memory that a hypervisor may take. Saving a machine, or reading a snapshot, takes as
/// much again for a while, and a TEE's private memory is apart from what it shares.
fn host_memory(blueprint: &Blueprint) -> u64 {
    2 * blueprint.memory + HYPERVISOR_MEMORY
}

/// The cgroup for one hypervisor, which has yet to be run in it.
fn charge_for(site: &Arc<Site>, id: &str, blueprint: &Blueprint) -> Result<Charge, Error> {
    let charge = Charge::new(site.clone(), id, host_memory(blueprint), HYPERVISOR_THREADS)?;
    // Half a processor more is for its devices.
    let share = 100 * u32::from(blueprint.cpus) + 50;
    charge.cgroup.limit_cpu(share).trying_to("limit a hypervisor's processor time")?;
    Ok(charge)
}

fn explain(failure: &Failure) -> Error {
    Error::Launch(format!("in its virtual machine, {}", failure.detail))
}

/// Gives up on `work` when the hypervisor exits, with what it said as the reason.
async fn watched<T>(
    charge: &Charge,
    name: &str,
    work: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    let exited = || async {
        while !charge.has_exited() {
            tokio::time::sleep(LOOK).await;
        }
    };
    let failure = tokio::select! {
        done = work => match done {
            // A broken socket is more often the sign of an exit than its cause.
            Err(error @ Error::Io { .. }) => {
                tokio::time::timeout(10 * LOOK, exited()).await.err().map(|_| error)
            }
            other => return other,
        },
        () = exited() => None,
    };
    let stopped =
        || Error::Launch(format!("{name} stopped\n{}", charge.last_words()).trim_end().into());
    Err(failure.unwrap_or_else(stopped))
}

impl Machine for Vm {
    fn exceeded(&self) -> Option<Resource> {
        self.charge.cgroup.exceeded().filter(|resource| *resource == Resource::Memory)
    }

    fn usage(&self) -> Usage {
        self.charge.usage()
    }

    fn last_words(&self) -> String {
        self.charge.last_words()
    }

    fn memory(&self) -> Option<&dyn Memory> {
        Some(self)
    }
}

impl Memory for Vm {
    fn save<'a>(&'a self, folder: &'a Path, for_clones: bool) -> Pending<'a, ()> {
        // At the least, a disk can be expected to take this many bytes a second.
        let patience = PATIENCE + Duration::from_secs(self.agent.blueprint.memory / (16 << 20));
        Box::pin(self.watched(async move {
            tokio::time::timeout(patience, self.controls.save(folder, for_clones))
                .await
                .trying_to("save a machine")?
        }))
    }

    fn reconnect(&self) -> Pending<'_, Box<dyn ByteStream>> {
        Box::pin(self.watched(async {
            self.controls.go_on().await?;
            self.connect(None).await
        }))
    }
}

/// The first line that a program prints for `--version`.
fn version_of(program: &Path) -> Result<String, Error> {
    let output = std::process::Command::new(program).arg("--version").env_clear().output();
    let output = output.trying_to(format_args!("run {}", program.display()))?;
    Ok(crate::outcome::printable(
        String::from_utf8_lossy(&output.stdout).lines().next().unwrap_or_default(),
    ))
}

/// Fails unless the hub can open `/dev/kvm`. That it works is only shown by booting a guest.
fn check_kvm() -> Result<std::fs::Metadata, Error> {
    let opened = std::fs::File::options().read(true).write(true).open("/dev/kvm");
    opened.and_then(|kvm| kvm.metadata()).map_err(|error| Error::Blocked {
        cause: format!("/dev/kvm cannot be opened: {error}"),
        fix: match error.kind() {
            std::io::ErrorKind::PermissionDenied => "Add the hub's user to the group `kvm`.",
            _ => {
                "Turn virtualization on in the firmware, or nested virtualization in the cloud.\n\
                  Without it, use tier = \"gvisor\"."
            }
        }
        .into(),
    })
}

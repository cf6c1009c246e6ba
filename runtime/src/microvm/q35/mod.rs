//! QEMU's `q35` machine, for what a microVM lacks: a PCI bus to pass GPUs through, and the firmware
//! that SEV-SNP and TDX measure. It is confined as the small one is, and is never saved.

mod arguments;
mod attesting;
mod devices;
pub(crate) mod host;
mod measured;

use std::fs;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream as Socket;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use lazaret_gate::{Platform, PublicKey};
use lazaret_guest_protocol::launch::Entry;
use lazaret_guest_protocol::machine::OVER_SERIAL;
use lazaret_guest_protocol::warden::Job;
use lazaret_guest_protocol::{Failure, Resource};
use lazaret_vfio::Lease;

use self::arguments::{Launch, Layout, Passed, QUOTING};
pub(crate) use self::attesting::Guard;
use self::devices::Devices;
use self::measured::Measured;
use super::blueprint::Blueprint;
use super::qemu::{self, show};
use super::{PATIENCE, charge_for, explain, greeting, host_memory, watched};
use crate::contents::{self, Contents};
use crate::error::Context;
use crate::site::{Charge, Queue, Site, find_program};
use crate::tier::{Extras, Launched, Launcher, Launching, Machine};
use crate::{
    Attested, Built, ByteStream, Confidential, Enforcement, Error, Facts, Spec, Tier, Usage,
};

/// At the least, a guest can be expected to verify this many bytes of disk in a second.
const VERIFYING: u64 = 8 << 20;
/// Mapping and resetting a large GPU is slow, and so is its driver's start.
const FOR_A_GPU: Duration = Duration::from_secs(120);

/// One agent's machine, whether or not this host can run it.
struct Design {
    blueprint: Blueprint,
    layout: Layout,
    measured: Option<Measured>,
    contents: Contents,
}

impl Design {
    fn draw(site: &Site, spec: &Spec) -> Result<Self, Error> {
        let tee = tee_of(spec)?;
        let contents = Contents::gather(spec, site)?;
        let blueprint = Blueprint::draw(spec, &contents)?;
        let gpus = spec.gpus.as_ref();
        let layout = Layout {
            memory: blueprint.memory,
            cpus: blueprint.cpus,
            io: blueprint.io,
            emulation: tee.map_or(spec.microvm.emulation, |tee| tee.emulation),
            gpus: gpus.map_or(0, |gpus| gpus.count),
            window: gpus.map_or(0, |gpus| {
                gpus.inventory.largest_window().max(gpus.window.next_power_of_two())
            }),
            tee: tee.cloned(),
        };
        let measured = tee.map(|tee| Measured::make(tee, &blueprint, &layout, &contents.folder));
        Ok(Self { measured: measured.transpose()?, blueprint, layout, contents })
    }

    /// By their names in `/machine`.
    fn files(&self) -> impl Iterator<Item = (&'static str, &PathBuf)> {
        let Blueprint { kernel, initrd, disks: [image, own], .. } = &self.blueprint;
        let more = self.measured.iter().flat_map(|measured| &measured.files);
        [("linux", kernel), ("initrd", initrd), ("image", image), ("own", own)]
            .into_iter()
            .chain(more.map(|(name, path)| (*name, path)))
    }

    fn arguments(&self, hub_key: PublicKey, gpus: &[Vec<Passed>]) -> Vec<String> {
        let (command_line, hashes) = match &self.measured {
            Some(measured) => (measured.command_line.clone(), measured.hashes),
            None => (Blueprint::command_line("reboot=t", OVER_SERIAL), None),
        };
        self.layout.launch(&Launch { command_line: &command_line, hub_key, hashes, gpus })
    }
}

fn tee_of(spec: &Spec) -> Result<Option<&Confidential>, Error> {
    match (spec.tier, &spec.confidential) {
        (Tier::Confidential, None) => Err(Error::invalid(
            "the `confidential` tier has no platform",
            r#"Add a [confidential] table with platform = "snp" or "tdx"."#,
        )),
        (Tier::Confidential, Some(tee)) if tee.emulation && !tee.simulated => Err(Error::invalid(
            "an emulated processor has no TEE",
            "Remove `emulation`, or add simulated = true.",
        )),
        (Tier::Confidential, tee) => Ok(tee.as_ref()),
        _ => Ok(None),
    }
}

pub(crate) fn build(site: &Site, spec: &Spec, into: Option<&Path>) -> Result<Built, Error> {
    let design = Design::draw(site, spec)?;
    let Some(Measured { reference, command_line, .. }) = &design.measured else {
        let problem = format!("nothing is measured on the `{}` tier", spec.tier);
        return Err(Error::invalid(problem, r#"Use tier = "confidential"."#));
    };
    if let Some(folder) = into {
        let copy = |(name, path): (&str, &PathBuf)| fs::copy(path, folder.join(name)).map(drop);
        design.files().try_for_each(copy).trying_to(format_args!("write {}", folder.display()))?;
    }
    let gpus =
        (1..=usize::from(design.layout.gpus)).map(|n| vec![Passed::Open(arguments::IOMMU + n)]);
    Ok(Built {
        reference: *reference,
        code_digest: design.contents.facts(spec, Enforcement::CgroupV2, true).code_digest,
        command_line: command_line.clone(),
        arguments: design.arguments([0; 32], &gpus.collect::<Vec<_>>()),
    })
}

/// One agent, loaded.
struct Agent {
    program: PathBuf,
    name: String,
    shown: Vec<Entry>,
    /// Those that may open the devices among what is shown.
    groups: Vec<u32>,
    guard: Option<Guard>,
    facts: Facts,
    patience: Duration,
    /// Dropped before the site, whose folder its files are in.
    design: Design,
    site: Arc<Site>,
}

pub(super) fn launcher(site: Arc<Site>, spec: &Spec) -> Result<Arc<dyn Launcher>, Error> {
    let tee = tee_of(spec)?;
    let (program, name) = match tee {
        Some(tee) => match host::lacks(tee).into_iter().next() {
            Some((_, error)) => return Err(error),
            None => host::qemu(tee)?,
        },
        None => {
            let written = spec.gpus.as_ref().and_then(|gpus| gpus.program.as_deref());
            let program = find_program("qemu-system-x86_64", written, qemu::INSTALL)?;
            (program.clone(), qemu::name_of(&program)?)
        }
    };
    let design = Design::draw(&site, spec)?;
    let mut shown = contents::for_program(&program, spec, &site)?;
    shown.extend(design.files().map(|(name, source)| show(&format!("/machine/{name}"), source)));

    let mut needed = Vec::new();
    if !design.layout.emulation {
        super::check_kvm()?;
        needed.push(("/dev/kvm", Path::new("/dev/kvm")));
    }
    needed.extend(tee.filter(|tee| !tee.simulated).map(|tee| match tee.platform {
        Platform::Snp => (host::SEV, Path::new(host::SEV)),
        Platform::Tdx => (QUOTING, tee.quoting.as_path()),
    }));
    let mut groups = Vec::new();
    for (place, path) in needed {
        let found = path.canonicalize().and_then(|real| Ok((real.metadata()?, real)));
        let (metadata, real) = found.trying_to(format_args!("find {}", path.display()))?;
        groups.extend(qemu::group_for(&path.to_string_lossy(), &metadata)?);
        shown.push(show(place, &real));
    }

    let mut patience = PATIENCE + FOR_A_GPU * u32::from(design.layout.gpus);
    if let Some(tee) = tee {
        let disks = design.blueprint.disks.iter().flat_map(fs::metadata).map(|disk| disk.len());
        let rate = design.layout.io.unwrap_or(VERIFYING).min(VERIFYING);
        patience += Duration::from_secs(disks.sum::<u64>() / rate);
        patience = tee.startup.unwrap_or(patience);
    }
    let guarded = design.measured.as_ref().filter(|_| !spec.is_relayed);
    let guard = guarded.map(|measured| Guard::of(spec, measured.reference)).transpose()?;
    let facts = Facts {
        hypervisor: Some(name.clone()),
        no_boundary: design.layout.emulation.then_some("software emulation"),
        ..design.contents.facts(spec, Enforcement::CgroupV2, true)
    };
    if let Some(reason) = facts.no_boundary {
        tracing::warn!("these virtual machines are no security boundary: {reason}");
    }
    if tee.is_some_and(|tee| tee.simulated) {
        tracing::warn!("these confidential VMs are simulated: their host can read them");
    }
    Ok(Arc::new(Agent { program, name, shown, groups, guard, facts, patience, design, site }))
}

impl Launcher for Agent {
    fn facts(&self) -> Facts {
        self.facts.clone()
    }

    fn launch(self: Arc<Self>, id: &str) -> Launching {
        self.launch_with(id, Extras::default())
    }

    fn launch_with(self: Arc<Self>, id: &str, Extras { lease, hub_key, .. }: Extras) -> Launching {
        let held = Held { lease, cleaner: self.site.reaper.queue().clone() };
        Box::pin(self.start(id.into(), held, hub_key))
    }

    fn explain(&self, failure: &Failure) -> Error {
        explain(failure)
    }

    fn patience(&self) -> Duration {
        self.patience
    }
}

impl Agent {
    async fn start(
        self: Arc<Self>,
        id: String,
        held: Held,
        relayed: Option<PublicKey>,
    ) -> Result<Launched, Error> {
        let key = self.guard.as_ref().map(|guard| guard.examiner.key());
        let (hub_key, name) =
            (key.as_ref().map(|key| key.public()).or(relayed).unwrap_or_default(), id.clone());
        // This runs to its end even if nobody waits, and then its result is dropped and cleans up.
        let spawning = tokio::task::spawn_blocking(move || self.spawn(&name, held, hub_key));
        let (mut vm, port) = spawning.await.trying_to("start a hypervisor")??;
        let agent = &vm.agent;
        let opening = async {
            let mut port = qemu::watch(port).trying_to("watch a machine's channel")?;
            greeting::knock(&mut port).await.trying_to("reach the machine")?;
            if let Some((guard, key)) = agent.guard.as_ref().zip(key) {
                let (channel, attested) = guard.admit(port, &id, key).await?;
                return Ok((channel, Some(attested)));
            }
            // The hub that it is relayed to challenges it.
            if agent.design.measured.is_some() {
                return Ok((Box::new(port) as Box<dyn ByteStream>, None));
            }
            let greeted = greeting::greet(&mut port, Some(&agent.design.blueprint.inner)).await;
            greeted.trying_to("greet the machine")?.map_err(|failure| explain(&failure))?;
            Ok((Box::new(port) as Box<dyn ByteStream>, None))
        };
        let (channel, attested) = watched(&vm.charge, &agent.name, opening).await?;
        vm.attested = attested;
        Ok(Launched { channel, machine: Arc::new(vm) })
    }

    fn spawn(
        self: Arc<Self>,
        id: &str,
        held: Held,
        hub_key: PublicKey,
    ) -> Result<(Vm, Socket), Error> {
        let Layout { tee, gpus, .. } = &self.design.layout;
        let mut charge = charge_for(&self.site, id, &self.design.blueprint)?;
        let devices = held.lease.as_ref().map(|lease| Devices::of(lease, charge.id, tee.is_some()));
        let Devices { passed, shown, open } = devices.transpose()?.unwrap_or_default();
        let (port, theirs) = Socket::pair().trying_to("make a machine's channel")?;
        let job = Job {
            program: self.program.clone(),
            arguments: self.design.arguments(hub_key, &passed),
            apart: true,
            shown: Some(self.shown.iter().cloned().chain(shown).collect()),
            user: charge.id.map(|id| (id, self.groups.clone())),
            pinned: (*gpus > 0).then(|| devices::pinnable(host_memory(&self.design.blueprint))),
            ..Job::default()
        };
        let given: Vec<_> =
            [theirs.as_fd()].into_iter().chain(open.iter().map(AsFd::as_fd)).collect();
        charge.run(job, None, &given)?;
        Ok((Vm { charge, held, attested: None, agent: self }, port))
    }
}

/// Gives GPUs back away from the async threads, after whatever was queued for cleaning before.
struct Held {
    lease: Option<Lease>,
    cleaner: Queue,
}

impl Drop for Held {
    fn drop(&mut self) {
        if let Some(lease) = self.lease.take() {
            self.cleaner.push(move || drop(lease));
        }
    }
}

struct Vm {
    /// First, so that the hypervisor is gone before its GPUs are reset.
    charge: Charge,
    held: Held,
    attested: Option<Arc<Attested>>,
    agent: Arc<Agent>,
}

impl Machine for Vm {
    fn exceeded(&self) -> Option<Resource> {
        self.charge.cgroup.exceeded().filter(|resource| *resource == Resource::Memory)
    }

    fn usage(&self) -> Usage {
        self.charge.usage()
    }

    fn describe(&self, facts: &mut Facts) {
        let gpus = self.held.lease.iter().flat_map(Lease::gpus);
        facts.gpus = gpus.map(|gpu| gpu.address.to_string()).collect();
        facts.attested.clone_from(&self.attested);
    }

    fn last_words(&self) -> String {
        self.charge.last_words()
    }
}

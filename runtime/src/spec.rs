//! What an agent asks of its sandboxes, and the checks on that which hold for every tier.

use std::any::Any;
use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use lazaret_guest_protocol::DEFAULT_PATH;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Confidential, Error, Gpus};

const MIN_MEMORY: u64 = 8 << 20;
const MAX_BYTES: u64 = 1 << 50;
const MAX_PROCESSES: u32 = 1 << 20;
const MAX_CPUS: u8 = 32;
const MIN_IO: u64 = 64 << 10;
const MAX_EGRESS_PORTS: usize = 256;

/// Where a sandbox has what [`Spec::add_tools`] gives it.
pub const TOOLS_FOLDER: &str = "/lazaret";
/// What that adds to `PATH`.
pub(crate) const TOOLS_ON_PATH: &str = ":/lazaret/bin";

/// The boundary around a sandbox.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Tier {
    /// Namespaces, seccomp, Landlock and cgroups, on the host's kernel.
    #[default]
    Process,
    /// gVisor, a kernel in user space.
    Gvisor,
    /// A virtual machine, with a `process` sandbox inside it.
    Microvm,
    /// An attested, encrypted virtual machine, with a `process` sandbox inside it.
    Confidential,
}

impl Tier {
    /// Whether it boots a virtual machine.
    pub fn is_vm(self) -> bool {
        matches!(self, Self::Microvm | Self::Confidential)
    }
}

impl fmt::Display for Tier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Process => "process",
            Self::Gvisor => "gvisor",
            Self::Microvm => "microvm",
            Self::Confidential => "confidential",
        })
    }
}

/// How the command is used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Mode {
    /// It does one task and exits: see [`Sandbox::run`](crate::Sandbox::run).
    Command {
        /// Start it while the sandbox is still in the pool, to wait on standard input.
        prestart: bool,
    },
    /// It starts early and listens on `$PORT`: see [`Sandbox::serve`](crate::Sandbox::serve).
    Server,
    /// It runs once, with a writable copy of the root folder that counts as `disk` and `memory`:
    /// see [`Sandbox::set_up`](crate::Sandbox::set_up).
    Setup,
}

/// An unpacked image.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Root {
    /// What the log calls it.
    pub digest: String,
    /// Its files, which anybody may read and nobody changes.
    pub tree: PathBuf,
    /// Where to keep the disk that a virtual machine reads them from. It is made if missing.
    pub disk: PathBuf,
    /// Kept for as long as any pool or sandbox uses these.
    pub hold: Option<Arc<dyn Any + Send + Sync>>,
}

impl Root {
    /// One that nothing has to hold in place.
    pub fn new(
        digest: impl Into<String>,
        tree: impl Into<PathBuf>,
        disk: impl Into<PathBuf>,
    ) -> Self {
        Self { digest: digest.into(), tree: tree.into(), disk: disk.into(), hold: None }
    }
}

/// What runs a virtual machine.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Hypervisor {
    /// Firecracker 1.16, under its jailer.
    #[default]
    Firecracker,
    /// QEMU's `microvm` machine.
    Qemu,
}

/// How this host gives the `microvm` tier.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Microvm {
    /// Which hypervisor.
    pub hypervisor: Hypervisor,
    /// Its executable, if not the one on `PATH`.
    pub program: Option<PathBuf>,
    /// Firecracker's jailer, if not the one on `PATH`.
    pub jailer: Option<PathBuf>,
    /// A folder that `lazaret image kernel` has made.
    pub kernel: Option<PathBuf>,
    /// Have QEMU emulate the processor instead of using KVM. That is no security boundary.
    pub emulation: bool,
    /// Refuse a Firecracker that runs without a seccomp filter. True by default.
    pub seccomp: bool,
}

impl Default for Microvm {
    fn default() -> Self {
        let (hypervisor, program, jailer, kernel) = Default::default();
        Self { hypervisor, program, jailer, kernel, emulation: false, seccomp: true }
    }
}

/// How this host gives the `gvisor` tier.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Gvisor {
    /// `runsc`, if not the one on `PATH`.
    pub program: Option<PathBuf>,
    /// How it intercepts system calls, if not in its default way.
    pub platform: Option<String>,
}

/// What one sandbox may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Limits {
    /// Time from binding a task to its end; for a server, the time it may take to accept a
    /// connection. 60 s by default.
    pub timeout: Duration,
    /// Bytes of memory, files in the writable folders included. 512 MiB by default.
    pub memory: u64,
    /// Processes and threads at once. 128 by default.
    pub processes: u32,
    /// New processes within ten seconds. Threads do not count. 50,000 by default.
    pub forks: u32,
    /// Bytes in `/tmp`, `/in`, `/out` and `/dev/shm` together. 256 MiB by default.
    pub disk: u64,
    /// Bytes of a command's standard output and returned files together. 16 MiB by default.
    pub output: u64,
    /// A virtual machine's processors. One by default.
    pub cpus: Option<u8>,
    /// Bytes a second that a virtual machine may read from each disk. No limit by default.
    pub io: Option<u64>,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(60),
            memory: 512 << 20,
            processes: 128,
            forks: 50_000,
            disk: 256 << 20,
            output: 16 << 20,
            cpus: None,
            io: None,
        }
    }
}

/// An agent's sandboxes. Start from [`Spec::new`] and set the fields that differ.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Spec {
    /// The boundary. One that is not available is an error, never replaced by another.
    pub tier: Tier,
    /// How the command is used.
    pub mode: Mode,
    /// The program and its arguments.
    pub command: Vec<String>,
    /// Variables that add to, or replace, the sandbox's own.
    pub env: BTreeMap<String, String>,
    /// The root folder. Without one, the sandbox sees the host's `/usr`.
    pub image: Option<Root>,
    /// The working folder, if not `/agent` or, without `files`, `/tmp`.
    pub workdir: Option<String>,
    /// A folder that is copied when the pool is made, and shown read-only at `/agent`.
    pub files: Option<PathBuf>,
    /// Absolute paths on the host, shown read-only at the same place.
    pub mounts: Vec<PathBuf>,
    /// Files and folders of the hub that never show, even under `files` or a mount. The state
    /// folder is always one.
    pub hidden: Vec<PathBuf>,
    /// What each sandbox may use.
    pub limits: Limits,
    /// The only certificate authority that programs in the sandbox trust, in PEM.
    pub ca_certificate: String,
    /// Ports besides 80 and 443 on which connections lead to the [`Egress`](crate::Egress).
    pub egress_ports: Vec<u16>,
    /// On `microvm`, boot once and restore each sandbox from a snapshot. True by default.
    pub snapshot: bool,
    /// For the `microvm` tier.
    pub microvm: Microvm,
    /// For the `gvisor` tier.
    pub gvisor: Gvisor,
    /// For the `confidential` tier.
    pub confidential: Option<Confidential>,
    /// Devices to pass through. A sandbox that has them is launched only when it is asked for.
    pub gpus: Option<Gpus>,
    pub(crate) tools: Option<BTreeMap<String, String>>,
    /// It is launched for a hub elsewhere, which appraises its confidential VMs.
    pub(crate) is_relayed: bool,
}

impl Spec {
    /// A command on the `process` tier, with the default limits.
    pub fn new(command: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            tier: Tier::default(),
            mode: Mode::Command { prestart: false },
            command: command.into_iter().map(Into::into).collect(),
            env: BTreeMap::new(),
            image: None,
            workdir: None,
            files: None,
            mounts: Vec::new(),
            hidden: Vec::new(),
            limits: Limits::default(),
            ca_certificate: String::new(),
            egress_ports: Vec::new(),
            snapshot: true,
            microvm: Microvm::default(),
            gvisor: Gvisor::default(),
            confidential: None,
            gpus: None,
            tools: None,
            is_relayed: false,
        }
    }

    /// Shows these texts read-only, each at its path below [`TOOLS_FOLDER`], and puts the `tool`
    /// command on `PATH`. All of it counts as the agent's code.
    pub fn add_tools(&mut self, files: BTreeMap<String, String>) {
        if self.tools.is_none() {
            let path = self.env.entry("PATH".into()).or_insert_with(|| DEFAULT_PATH.into());
            path.push_str(TOOLS_ON_PATH);
        }
        self.tools.get_or_insert_default().extend(files);
    }

    /// Where the command starts.
    pub(crate) fn folder(&self) -> &str {
        self.workdir.as_deref().unwrap_or(if self.files.is_some() { "/agent" } else { "/tmp" })
    }

    /// Every port that leads to the host, in order.
    pub(crate) fn ports(&self) -> Vec<u16> {
        let mut ports = [&[80, 443], self.egress_ports.as_slice()].concat();
        ports.sort_unstable();
        ports.dedup();
        ports
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        let require = |holds: bool, problem: &str, fix: &str| match holds {
            true => Ok(()),
            false => Err(Error::invalid(problem, fix)),
        };
        require(
            self.command.first().is_some_and(|program| !program.is_empty()),
            "`command` names no program",
            r#"Write it like this: command = ["python3", "/agent/main.py"]"#,
        )?;
        require(
            !self.command.iter().chain(self.env.values()).any(|text| text.contains('\0')),
            "`command` or `env` holds a NUL character",
            "Remove it.",
        )?;
        for name in self.env.keys() {
            require(
                !name.is_empty() && !name.contains(['=', '\0']),
                &format!("{name:?} in `env` cannot be the name of a variable"),
                "Use a name that is not empty and has no `=`.",
            )?;
        }
        let is_below = |path: &String| path.split('/').all(|part| !matches!(part, "" | "." | ".."));
        require(
            self.tools.iter().flat_map(BTreeMap::keys).all(is_below),
            "a file of the tools has a path that leaves their folder",
            "Use relative paths without `..`.",
        )?;
        require(
            self.mode != Mode::Server || !self.env.contains_key("PORT"),
            "`env` sets PORT, which the sandbox chooses for a server",
            "Remove it, and listen on $PORT.",
        )?;
        require(
            !self.egress_ports.contains(&0) && self.ports().len() <= MAX_EGRESS_PORTS,
            "the egress rules name port 0, or too many ports",
            &format!("Use at most {MAX_EGRESS_PORTS} different ports, from 1 to 65535."),
        )?;
        require(
            self.folder().starts_with('/') && !self.folder().contains('\0'),
            "the working folder is not a full path",
            "Write it from /.",
        )?;
        require(
            self.image.is_some() || (!self.tier.is_vm() && self.mode != Mode::Setup),
            match self.tier {
                Tier::Confidential => "the `confidential` tier needs an `image`",
                _ => "the `microvm` tier and `setup` need an `image`",
            },
            r#"Add one, such as: image = "python:3.13-slim""#,
        )?;
        require(
            self.image.is_none() || self.mounts.is_empty(),
            "`mounts` cannot be used with an `image`, which must run alike on every tier",
            "Put what the agent needs in `files`, or install it with `setup`.",
        )?;
        let Limits { timeout, memory, processes, forks, disk, output, cpus, io } = self.limits;
        require(
            self.tier.is_vm() || (cpus.is_none() && io.is_none()),
            &format!("the `{}` tier cannot hold `limits.cpus` or `limits.io`", self.tier),
            r#"Remove them, or use tier = "microvm"."#,
        )?;
        for (name, holds, range) in [
            ("timeout", !timeout.is_zero(), "above zero"),
            ("memory", (MIN_MEMORY..=MAX_BYTES).contains(&memory), "from 8 MiB to 1 PiB"),
            ("processes", (1..=MAX_PROCESSES).contains(&processes), "from 1 to 1048576"),
            ("forks", forks > 0, "above zero"),
            ("disk", (4096..=MAX_BYTES).contains(&disk), "from 4 KiB to 1 PiB"),
            ("output", (1..=MAX_BYTES).contains(&output), "from 1 byte to 1 PiB"),
            ("cpus", cpus.is_none_or(|cpus| (1..=MAX_CPUS).contains(&cpus)), "from 1 to 32"),
            ("io", io.is_none_or(|io| (MIN_IO..=MAX_BYTES).contains(&io)), "from 64 KiB to 1 PiB"),
        ] {
            let problem = format!("`limits.{name}` is out of range");
            require(holds, &problem, &format!("Choose a value {range}."))?;
        }
        self.gpus.iter().try_for_each(|gpus| gpus.validate(self.tier))
    }
}

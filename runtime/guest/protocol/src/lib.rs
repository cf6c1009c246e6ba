//! What a host and the guest in a sandbox say to each other, over one byte stream.
//!
//! 1. The host sends [`VERSION`] and a [`Setup`]; the guest answers with its own [`VERSION`] and
//!    a `Result<(), Failure>`. Each is one [`frame`].
//! 2. From then on the stream carries a [`mux`]. Each of its streams opens with a [`Purpose`].
//! 3. On the control stream the host sends [`Request`]s and the guest sends [`Event`]s.
//!
//! A virtual machine that has been saved gets a new byte stream, which starts at step 2.
//!
//! Variants are encoded by position: add new ones at the end, and raise [`VERSION`].

pub mod activity;
#[cfg(target_os = "linux")]
pub mod channel;
#[cfg(target_os = "linux")]
pub mod descriptors;
pub mod files;
pub mod frame;
pub mod gvisor;
pub mod interpreter;
pub mod launch;
pub mod machine;
pub mod mux;
#[cfg(target_os = "linux")]
pub mod socket;
pub mod warden;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// The version of this protocol. Both sides must have the same.
pub const VERSION: u32 = 3;

/// The most payload that one [`Request`] or [`Event`] carries.
pub const CHUNK: usize = 32 * 1024;

/// Standard error past this many bytes of one command is dropped.
pub const MOST_STDERR: u64 = 1 << 20;

/// The time over which [`Setup::forks`] counts, in seconds.
pub const FORK_WINDOW: usize = 10;

/// The most egress connections that a guest keeps open. Further ones wait their turn.
pub const EGRESS_STREAMS: usize = 128;

/// The user and group id of the agent, as seen inside a sandbox.
pub const AGENT_ID: u32 = 1000;

/// The agent's `PATH`, unless its environment sets another.
pub const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

/// Where the sandbox keeps the only certificate authority that its programs trust.
pub const CA_BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";

/// The variables that name that file in every sandbox.
pub const CA_VARIABLES: [&str; 10] = [
    "AWS_CA_BUNDLE",
    "CARGO_HTTP_CAINFO",
    "CURL_CA_BUNDLE",
    "DENO_CERT",
    "GIT_SSL_CAINFO",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    "NODE_EXTRA_CA_CERTS",
    "PIP_CERT",
    "REQUESTS_CA_BUNDLE",
    "SSL_CERT_FILE",
];

/// The name of every sandbox, as its programs see it.
pub const HOSTNAME: &str = "sandbox";

/// Everything that a guest needs before its first task. It holds nothing of any task or caller.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Setup {
    /// The program and its arguments.
    pub command: Vec<String>,
    /// Variables that add to, or replace, those that the guest sets.
    pub env: Vec<(String, String)>,
    /// The command's working folder.
    pub folder: String,
    /// When the command starts.
    pub start: Start,
    /// Whether the command may change the root folder, for [`files::Selection::Changes`].
    pub writable_root: bool,
    /// The ports on which connections lead to the host.
    pub egress_ports: Vec<u16>,
    /// The most bytes that the writable folders may hold.
    pub disk: u64,
    /// The most standard error worth sending.
    pub stderr: u64,
    /// Limits that the guest must watch because the host cannot.
    pub sampled: Option<Sampled>,
    /// Whether the kernel has Landlock, in which case failing to use it is an error.
    pub landlock: bool,
    /// The most processes that may be started within [`FORK_WINDOW`].
    pub forks: u32,
}

/// When a guest starts its command.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Start {
    /// On [`Request::Start`].
    OnRequest,
    /// At once.
    Early,
    /// At once, with `PORT` set.
    Server,
}

/// Limits that a guest enforces by looking at its processes from time to time.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Sampled {
    /// Bytes of memory.
    pub memory: u64,
    /// Processes and threads.
    pub processes: u32,
}

/// Why a sandbox could not be made.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    /// The kind of work that failed.
    pub step: Step,
    /// The system's error number, if there was one.
    pub errno: Option<i32>,
    /// What was tried, and the error in words.
    pub detail: String,
}

/// The steps of making a sandbox, as far as a host tells their failures apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Step {
    /// Creating namespaces.
    Namespaces,
    /// Mapping and taking the agent's ids.
    Identity,
    /// Joining control groups.
    Cgroup,
    /// Building the root folder.
    Root,
    /// Mounting `/proc`.
    Proc,
    /// Setting up loopback and its listeners.
    Network,
    /// Giving up privileges.
    Confine,
    /// Preparing the command.
    Command,
    /// Bringing a virtual machine up, or back.
    Machine,
    /// Tracing the command.
    Trace,
}

/// The first frame of each stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Purpose {
    /// From the host, once on each channel: requests and events.
    Control,
    /// From the host: a connection to the server's port. The guest sends one `()` frame when the
    /// server has accepted, and raw bytes follow.
    Server,
    /// From the guest: a connection that a program made to the proxy.
    Proxy,
    /// From the guest: a connection that a program made to this port.
    Port(u16),
    /// From the host: one more command beside the agent's. Its words follow as a `Vec<String>`,
    /// then [`Request::Stdin`]s up to [`Request::Start`]. Closing the stream kills it.
    Exec,
    /// From the host: a [`files::Selection`], which the guest answers with [`files::Piece`]s.
    Export,
    /// From the host: a folder's path and [`files::Piece`]s, and from the guest a last one.
    Import,
    /// From the host: start a program that starts early. One `()` frame says that it now waits.
    Settle,
    /// From the host: stop the agent's processes until [`Self::Thaw`] or a new channel, and report
    /// what they have done. One `()` frame answers.
    Freeze,
    /// From the host: let them go on. One `()` frame answers.
    Thaw,
    /// From the guest: an [`activity::Activity`]. One `()` frame answers.
    Activity,
}

/// From the host, on the control stream. Closing that stream closes standard input.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Create this file in `/in`.
    File(String),
    /// Append to the file last created.
    Data(Bytes),
    /// `/in` is complete.
    Start,
    /// Bytes for standard input.
    Stdin(Bytes),
    /// No task will come: keep the sandbox as it is, for as long as the host wants it.
    Hold,
    /// The value of `TRACEPARENT`, for a command that has not started yet.
    Trace(String),
}

/// From the guest, on the control stream.
#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    /// Bytes from standard output.
    Stdout(Bytes),
    /// Bytes from standard error.
    Stderr(Bytes),
    /// A file from `/out`. [`Event::Data`] follows until `size` bytes have been sent.
    File {
        /// Its path below `/out`.
        name: String,
        /// Its length in bytes.
        size: u64,
    },
    /// Part of the file last announced.
    Data(Bytes),
    /// The last event: none of the agent's processes is left.
    Ended(End),
}

/// How a command ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum End {
    /// With this exit code.
    Exited(u8),
    /// By this signal.
    Signalled(u8),
    /// It used too much of this.
    Exceeded(Resource),
    /// The guest could not do its part.
    Failed(String),
    /// One of its processes made the system call of this name.
    Forbidden(String),
    /// It started more processes than [`Setup::forks`].
    ForkStorm,
}

/// What is metered inside a sandbox, or by its tier.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Resource {
    /// Memory.
    Memory,
    /// Processes and threads.
    Processes,
    /// Space in the writable folders.
    Disk,
}

//! The command line. Results go to standard output and all else to standard error. The exit
//! status is 0 for success, 1 for a refusal or a failed check, and 2 for a wrong call or file.

mod agent;
mod approval;
mod attest;
mod backup;
mod call;
mod cluster;
mod collateral;
mod credential;
mod demo;
mod discover;
mod doctor;
mod drawing;
mod gpu;
mod guest;
mod image;
mod key;
mod log;
mod mcp;
mod measure;
mod operate;
mod output;
mod partners;
mod policy;
mod receipt;
mod sandbox;
mod secret;
mod setup;
mod task;
mod transcript;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, Parser, Subcommand};
use tracing::Level;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use output::Output;

use crate::refusal::{Kind, Result};

/// Admits other companies' agents, and runs agent code that it does not trust.
#[derive(Debug, Parser)]
#[command(name = "lazaret", version, after_help = "New here? Run `lazaret demo`.")]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print the result as JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Show the whole story on a real hub in a temporary folder
    Demo,
    /// Write a configuration and example agents
    Init {
        /// The folder to write them in
        dir: PathBuf,
    },
    /// Serve the agents of a configuration
    Serve(ConfigFile),
    /// Have a serving hub read its configuration, agents' files and certificates again
    Reload(ConfigFile),
    /// Run sandboxes for a cluster's hubs or, at a hub, admit, list, drain and revoke workers
    Worker(cluster::Worker),
    /// See a cluster's replicas
    #[command(subcommand)]
    Replica(cluster::Replica),
    /// Write all that the hub stores to one file, while it serves
    Backup(backup::Backup),
    /// Fill an empty store from a backup
    Restore(backup::Restore),
    /// Move a stopped hub's store from SQLite to the PostgreSQL that `database` names
    Migrate(ConfigFile),
    /// Run one task with the agent's real sandbox and rules, and show its errors and denials
    Run(operate::Run),
    /// Try each tier for real, and say how to fix what fails
    Doctor(doctor::Doctor),
    /// Submit an agent to a hub, or review and approve those that partners have submitted
    #[command(subcommand)]
    Agent(agent::Agent),
    /// Pull, load, list and prune images, prepare the kernel for VMs, and build measured guests
    #[command(subcommand)]
    Image(image::Image),
    /// List the GPUs that are passed through, and lift a quarantine
    #[command(subcommand)]
    Gpu(gpu::Gpu),
    /// List, enter, pause, fork, roll back and archive sandboxes
    #[command(subcommand)]
    Sandbox(sandbox::Sandbox),
    /// See what waits for an operator, and approve or reject it
    #[command(subcommand)]
    Approval(approval::Approval),
    /// Show a task's tree, list and undo its writes, replay it or erase it
    #[command(subcommand)]
    Task(task::Task),
    /// See where labelled data has gone
    #[command(subcommand)]
    Label(task::Label),
    /// Report what each partner has used of each agent
    Usage(task::Usage),
    /// Make a partner's identity
    #[command(subcommand)]
    Id(setup::Id),
    /// Admit, list, revoke and erase partners
    #[command(subcommand)]
    Partner(partners::Partner),
    /// Trust, list and revoke partners' own issuers of credentials
    #[command(subcommand)]
    Issuer(partners::Issuer),
    /// Issue, inspect, verify and revoke credentials
    #[command(subcommand)]
    Credential(credential::Credential),
    /// Keep the list in which an issuer revokes its credentials
    #[command(subcommand)]
    StatusList(credential::StatusListCommand),
    /// Print a bearer token for stock A2A and MCP clients
    Token(call::Token),
    /// Send a task to an agent and stream the answer
    Call(call::Call),
    /// Run a local proxy that signs and attests for any A2A or MCP client
    Connect(call::Connect),
    /// List a domain's ANP and A2A agents, and how far each is verified
    Discover(discover::Discover),
    /// List, rotate and withdraw the hub's keys, and move its master key
    #[command(subcommand)]
    Key(key::Key),
    /// Store, list and remove secrets for the broker
    #[command(subcommand)]
    Secret(secret::Secret),
    /// Explain and test what the rules and policies decide
    #[command(subcommand)]
    Policy(policy::Policy),
    /// List and pin the tools of MCP servers
    #[command(subcommand)]
    Mcp(mcp::Mcp),
    /// Collect and verify attestation evidence
    #[command(subcommand)]
    Attest(attest::Attest),
    /// List, fetch, export and import the vendors' collateral
    #[command(subcommand)]
    Collateral(collateral::Collateral),
    /// Export, query and verify the provenance log
    #[command(subcommand)]
    Log(log::Log),
    /// Get and verify the signed receipts of tasks
    #[command(subcommand)]
    Receipt(receipt::Receipt),
    /// List the partners' routes and A2A's methods, for tests
    #[command(hide = true)]
    Routes,
    /// Time admission against one signature check, for the benchmarks
    #[command(hide = true)]
    MeasureAdmission(measure::Measure),
    /// Time the log's appends, proofs and queries, for the benchmarks
    #[command(hide = true)]
    MeasureLog(log::Measure),
}

#[derive(Debug, Args)]
struct ConfigFile {
    /// The hub's configuration
    #[arg(long, value_name = "FILE", default_value = "lazaret.toml")]
    config: PathBuf,
}

pub(crate) async fn main() -> ExitCode {
    let Cli { command, json } = Cli::parse();
    let is_worker = matches!(&command, Command::Worker(worker) if worker.serves());
    let flush =
        start_tracing(is_worker || matches!(command, Command::Serve(_) | Command::Connect(_)));
    let outcome = run(command, Output { json }).await;
    drop(flush);
    let Err(refusal) = outcome else { return ExitCode::SUCCESS };
    output::note(format!("error[{}]: {refusal}", refusal.code));
    if refusal.code == crate::cluster::FENCED {
        output::note(format!("cannot start again: {}", start_again()));
    }
    ExitCode::from(if refusal.kind == Kind::Usage { 2 } else { 1 })
}

/// Becomes a new run of the same command, so that nothing of this one's tasks lives on.
fn start_again() -> std::io::Error {
    use std::os::unix::process::CommandExt;
    output::note("starting again");
    match std::env::current_exe() {
        Ok(program) => std::process::Command::new(program).args(std::env::args_os().skip(1)).exec(),
        Err(error) => error,
    }
}

async fn run(command: Command, output: Output) -> Result<()> {
    match command {
        Command::Demo => demo::run(output).await,
        Command::Init { dir } => setup::init(&dir, output),
        Command::Serve(file) => operate::serve(&file.config, output).await,
        Command::Reload(file) => operate::reload(&file, output).await,
        Command::Worker(command) => command.run(output).await,
        Command::Replica(command) => command.run(output).await,
        Command::Backup(command) => command.run(output).await,
        Command::Restore(command) => command.run(output).await,
        Command::Migrate(file) => backup::migrate(&file, output).await,
        Command::Connect(command) => command.run(output).await,
        Command::Routes => output::json(&crate::protocols::inventory()),
        Command::Run(command) => command.run(output).await,
        Command::Doctor(command) => command.run(output).await,
        Command::Agent(command) => command.run(output).await,
        Command::Image(command) => command.run(output).await,
        Command::Gpu(command) => command.run(output),
        Command::Sandbox(command) => command.run(output).await,
        Command::Approval(command) => command.run(output).await,
        Command::Task(command) => command.run(output).await,
        Command::Label(command) => command.run(output).await,
        Command::Usage(command) => command.run(output).await,
        Command::Id(command) => command.run(output),
        Command::Partner(command) => command.run(output).await,
        Command::Issuer(command) => command.run(output).await,
        Command::Credential(command) => command.run(output).await,
        Command::StatusList(command) => command.run(output),
        Command::MeasureAdmission(command) => command.run().await,
        Command::Token(command) => command.run(output).await,
        Command::Call(command) => command.run(output).await,
        Command::Discover(command) => command.run(output).await,
        Command::Key(command) => command.run(output).await,
        Command::Secret(command) => command.run(output).await,
        Command::Policy(command) => command.run(output).await,
        Command::Mcp(command) => command.run(output).await,
        Command::Attest(command) => command.run(output),
        Command::Collateral(command) => command.run(output).await,
        Command::Log(command) => command.run(output).await,
        Command::Receipt(command) => command.run(output).await,
        Command::MeasureLog(command) => command.run().await,
    }
}

/// Only Lazaret's own crates are heard: a library could print a header or a statement's values.
fn start_tracing(serving: bool) -> WorkerGuard {
    // A thread of its own writes, so that a slow terminal or pipe cannot stall the hub.
    let (writer, flush) =
        NonBlockingBuilder::default().buffered_lines_limit(1024).finish(std::io::stderr());
    let targets =
        Targets::new().with_target("lazaret", if serving { Level::INFO } else { Level::WARN });
    let lines = tracing_subscriber::fmt::layer().with_target(false).with_writer(writer);
    tracing_subscriber::registry().with(lines).with(targets).init();
    flush
}

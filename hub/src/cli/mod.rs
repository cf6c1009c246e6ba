//! The command line. Results go to standard output and all else to standard error. The exit
//! status is 0 for success, 1 for a refusal or a failed check, and 2 for a wrong call or file.

mod access;
mod agent;
mod approval;
mod asking;
mod attest;
mod backup;
mod call;
mod cluster;
mod collateral;
mod config;
mod connect;
mod console;
mod credential;
mod demo;
mod discover;
mod doctor;
mod drawing;
mod gpu;
mod guest;
mod help;
mod image;
mod key;
mod label;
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
mod standing;
mod task;
mod transcript;
mod usage;
mod waiting;
mod watching;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::builder::styling::AnsiColor;
use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand, ValueEnum};
use tracing::Level;

use output::Output;

use crate::refusal::{Kind, Result};
use crate::telemetry::lines::{self, Format};

/// Admits other companies' agents, and runs agent code that it does not trust.
#[derive(Debug, Parser)]
#[command(name = "lazaret", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print the result as JSON
    #[arg(long, global = true)]
    json: bool,
    /// The form of the log on standard error
    #[arg(long, global = true, hide_short_help = true, help_heading = "Logging")]
    #[arg(value_enum, value_name = "FORMAT", env = "LAZARET_LOG_FORMAT", default_value = "text")]
    log_format: Format,
    /// The least that is logged [default: info for a server, and otherwise warn]
    #[arg(long, global = true, hide_short_help = true, help_heading = "Logging")]
    #[arg(value_enum, value_name = "LEVEL", env = "LAZARET_LOG_LEVEL")]
    log_level: Option<LogLevel>,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
enum LogLevel {
    Error,
    Warn,
    Info,
    Debug,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Show the whole story on a real hub in a temporary folder
    Demo,
    /// Write a configuration and example agents
    Init {
        /// The folder to write them in
        #[arg(default_value = ".")]
        dir: PathBuf,
    },
    /// Serve the agents of a configuration
    Serve(ConfigFile),
    /// Have a serving hub read its configuration, agents' files and certificates again
    Reload(ConfigFile),
    /// Check a configuration, or print its schema
    #[command(subcommand)]
    Config(config::Configuration),
    /// Print a link that signs in to a serving hub's web console, once
    Console(console::Console),
    /// Show how a serving hub stands
    Status(ConfigFile),
    /// Print a serving hub's metrics, in Prometheus's text format
    Metrics(ConfigFile),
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
    /// See the hub's agents, submit one to a hub, or approve those that partners have submitted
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
    /// List and watch tasks, draw their trees, undo their writes, replay or erase them
    #[command(subcommand)]
    Task(task::Task),
    /// See where labelled data has gone
    #[command(subcommand)]
    Label(label::Label),
    /// Report what each partner has used of each agent
    Usage(usage::Usage),
    /// Make a partner's identity
    #[command(subcommand)]
    Id(setup::Id),
    /// Admit, list, show, revoke and erase partners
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
    Connect(connect::Connect),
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
    /// Print the OpenAPI document of the operator's API
    Openapi,
    /// Print a script that completes commands and options in a shell
    Completions { shell: clap_complete::Shell },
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
    let words: Vec<_> = std::env::args_os().skip(1).map(|it| it.to_string_lossy().into()).collect();
    let matches = help::with_examples(Cli::command(), "", &words).get_matches();
    let Cli { command, json, log_format, log_level } =
        Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let is_worker = matches!(&command, Command::Worker(worker) if worker.serves());
    let is_server = is_worker || matches!(command, Command::Serve(_) | Command::Connect(_));
    let level = match log_level.unwrap_or(if is_server { LogLevel::Info } else { LogLevel::Warn }) {
        LogLevel::Error => Level::ERROR,
        LogLevel::Warn => Level::WARN,
        LogLevel::Info => Level::INFO,
        LogLevel::Debug => Level::DEBUG,
    };
    let flush = lines::start(log_format, level);
    let Err(refusal) = run(command, Output { json }).await else { return ExitCode::SUCCESS };
    let is_fenced = refusal.code == crate::cluster::FENCED;
    if is_server && log_format == Format::Json {
        tracing::error!(code = &*refusal.code, starts_again = is_fenced, "{refusal}");
        drop(flush);
    } else {
        drop(flush);
        output::coded(AnsiColor::Red, "error", &refusal.code, &refusal);
        is_fenced.then(|| output::note("starting again"));
    }
    if is_fenced {
        output::note(format!("cannot start again: {}", start_again()));
    }
    ExitCode::from(if refusal.kind == Kind::Usage { 2 } else { 1 })
}

/// Becomes a new run of the same command, so that nothing of this one's tasks lives on.
fn start_again() -> std::io::Error {
    use std::os::unix::process::CommandExt;
    match std::env::current_exe() {
        Ok(program) => {
            // An upgrade may have replaced the file.
            let program = if program.exists() { program } else { "/proc/self/exe".into() };
            std::process::Command::new(program).args(std::env::args_os().skip(1)).exec()
        }
        Err(error) => error,
    }
}

async fn run(command: Command, output: Output) -> Result<()> {
    let _waiting = match &command {
        Command::Backup(_) => waiting::start("backing up"),
        Command::Restore(_) => waiting::start("restoring"),
        Command::Migrate(_) => waiting::start("migrating"),
        Command::Doctor(_) => waiting::start("trying each tier"),
        Command::Discover(_) => waiting::start("discovering"),
        Command::Serve(_) => waiting::start("loading the agents"),
        _ => None,
    };
    match command {
        Command::Config(command) => command.run(output),
        Command::Console(command) => command.run(output).await,
        Command::Status(hub) => standing::status(&hub, output).await,
        Command::Metrics(hub) => standing::metrics(&hub).await,
        Command::Openapi => output::json(&crate::operator::openapi::document()),
        Command::Completions { shell } => help::completions(shell),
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

//! Lazaret: the hub that admits other companies' agents, and runs code that it does not trust.
//!
//! A request goes one way: `protocols`, `admission`, `tasks`, a sandbox and its broker, with each
//! step written to `store` and `log` first.

#![forbid(unsafe_code)]
// Proving that the futures of a task are `Send` goes deeper than the default allows.
#![recursion_limit = "256"]

mod admission;
mod agents;
mod appraiser;
mod audit;
mod backup;
mod cli;
mod cluster;
mod config;
mod console;
mod dids;
mod discovery;
mod governance;
mod hub;
mod images;
mod legacy;
mod locked;
mod log;
mod mutual;
mod operator;
mod partner;
mod peer;
mod protocols;
mod providers;
mod push;
mod refusal;
mod resolver;
mod retention;
mod rotation;
mod secrets;
mod server;
mod sse;
mod state;
mod store;
mod submissions;
mod tasks;
mod telemetry;
mod text;
mod worker;

const VERSION: &str = env!("CARGO_PKG_VERSION");

#[tokio::main]
async fn main() -> std::process::ExitCode {
    cli::main().await
}

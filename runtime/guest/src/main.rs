//! The first process in every sandbox.
//!
//! It sets the sandbox up, gives up every privilege, and then runs the agent's command and carries
//! its input, output and connections over the channel. When the channel closes it exits, and the
//! kernel ends everything else in the sandbox.
//!
//! The same executable makes that sandbox (`launch`, `machine`, `gvisor`), and tidies up after a
//! hub that is killed (`warden`, `janitor`). Under the name `tool` it is the agent's way to call one,
//! and under the name `interpreter` it is an agent that runs its caller's code.

#[cfg(target_os = "linux")]
mod children;
#[cfg(target_os = "linux")]
mod command;
#[cfg(target_os = "linux")]
mod confine;
#[cfg(target_os = "linux")]
mod control;
#[cfg(target_os = "linux")]
mod driver;
#[cfg(target_os = "linux")]
mod exec;
#[cfg(target_os = "linux")]
mod export;
#[cfg(target_os = "linux")]
mod failure;
#[cfg(target_os = "linux")]
mod gvisor;
#[cfg(target_os = "linux")]
mod import;
#[cfg(target_os = "linux")]
mod init;
#[cfg(target_os = "linux")]
mod interpreter;
#[cfg(target_os = "linux")]
mod janitor;
#[cfg(target_os = "linux")]
mod launch;
#[cfg(target_os = "linux")]
mod layer;
#[cfg(target_os = "linux")]
mod machine;
#[cfg(target_os = "linux")]
mod meter;
#[cfg(target_os = "linux")]
mod namespaces;
#[cfg(target_os = "linux")]
mod network;
#[cfg(target_os = "linux")]
mod outbox;
#[cfg(target_os = "linux")]
mod resolver;
#[cfg(target_os = "linux")]
mod root;
#[cfg(target_os = "linux")]
mod seccomp;
#[cfg(target_os = "linux")]
mod task;
#[cfg(target_os = "linux")]
mod tool;
#[cfg(target_os = "linux")]
mod tunnel;
#[cfg(target_os = "linux")]
mod warden;
#[cfg(target_os = "linux")]
mod watch;

use std::io;
use std::process::ExitCode;

fn main() -> ExitCode {
    #[cfg(target_os = "linux")]
    match std::env::args_os().next().map(std::path::PathBuf::from) {
        Some(name) if name.ends_with("tool") => return tool::run(),
        Some(name) if name.ends_with("interpreter") => return interpreter::run(),
        _ => {}
    }
    match std::env::args().nth(1).and_then(|role| play(&role)) {
        Some(Ok(())) => ExitCode::SUCCESS,
        Some(Err(error)) => {
            eprintln!("lazaret-guest: {error}");
            ExitCode::FAILURE
        }
        None => {
            eprintln!("This program is part of a Lazaret sandbox, and is started by the hub.");
            ExitCode::from(2)
        }
    }
}

#[cfg(target_os = "linux")]
fn play(role: &str) -> Option<io::Result<()>> {
    use lazaret_guest_protocol as protocol;
    Some(match role {
        protocol::launch::ARGUMENT => launch::run(),
        protocol::launch::IN_GVISOR => gvisor::run(),
        protocol::launch::PROBE => io::copy(&mut io::stdin(), &mut io::stdout()).map(drop),
        protocol::gvisor::KEEPER => gvisor::keeper::run(),
        protocol::machine::OVER_VSOCK => machine::run(|| machine::live(machine::Door::vsock)),
        protocol::machine::OVER_SERIAL => machine::run(|| machine::live(machine::Door::serial)),
        protocol::machine::BEHIND_GATE => machine::run(machine::live_behind_gate),
        protocol::warden::WARDEN => warden::run(),
        protocol::warden::JANITOR => janitor::run(),
        _ => return None,
    })
}

#[cfg(not(target_os = "linux"))]
fn play(_: &str) -> Option<io::Result<()>> {
    None
}

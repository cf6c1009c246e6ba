//! Runs an operator's command beside the agent's, confined in the same way.

use std::io;

use lazaret_guest_protocol::mux::Stream;
use lazaret_guest_protocol::{End, Event, MOST_STDERR, Request, frame};
use rustix::process::{Pid, Signal};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::pipe;
use tokio::sync::Notify;

use crate::command::{Command, Pipes};
use crate::control::{Host, Outlet, forward};
use crate::init::Guest;

/// What the command leaves in the background goes on, unless the host gives up on it.
pub(crate) async fn run(guest: &Guest, stream: Stream) -> io::Result<()> {
    let (mut from_host, stream) = tokio::io::split(stream);
    let mut host = Host { stream, later: None };
    let words: Vec<String> = frame::read(&mut from_host).await?;
    // All of it first: were the command slow to read, the host's leaving would go unnoticed.
    let mut input = Vec::new();
    while let Request::Stdin(bytes) = frame::read(&mut from_host).await? {
        input.extend_from_slice(&bytes);
    }
    let Command { pid, trigger, pipes: Pipes { stdin, stdout, stderr } } =
        match Command::prepare(&words, &guest.setup, guest.ports, &guest.watch) {
            Ok(command) => command,
            Err(failure) => return host.send(&Event::Ended(End::Failed(failure.detail))).await,
        };
    let exiting = guest.reaper.watch(pid);
    let mut stdin = pipe::Sender::from_owned_fd(stdin.into())?;
    let outlets = Outlet::pair(stdout, stderr, MOST_STDERR + 1)?;
    trigger.pull("");
    guest.watch.start();

    let over = Notify::new();
    let supervising = async {
        let feeding = async {
            let _ = stdin.write_all(&input).await;
            drop(stdin);
            std::future::pending().await
        };
        let end = tokio::select! {
            end = exiting => end,
            never = feeding => never,
            _ = from_host.read_u8() => return Err(io::ErrorKind::BrokenPipe.into()),
        };
        over.notify_one();
        Ok(end)
    };
    match tokio::try_join!(forward(outlets, &mut host, &over, None), supervising) {
        Ok(((), end)) => {
            guest.watch.before_answer().await;
            host.send(&Event::Ended(end)).await
        }
        Err(error) => {
            if let Some(group) = Pid::from_raw(pid) {
                let _ = rustix::process::kill_process_group(group, Signal::KILL);
            }
            Err(error)
        }
    }
}

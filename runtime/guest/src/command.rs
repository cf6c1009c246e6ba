//! A process of the agent's. The first is forked and confined ahead of time, so that all a task has
//! to wait for is `execve`.
#![allow(unsafe_code)]

use std::ffi::OsString;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process;
use std::time::Duration;

use lazaret_guest_protocol::{
    CA_BUNDLE, CA_VARIABLES, DEFAULT_PATH, Failure, Setup, Start, Step, descriptors, frame,
};
use rustix::process::{Pid, Signal, WaitOptions};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};

use crate::failure::During;
use crate::network::Ports;
use crate::watch::Watch;

const PROXY_VARIABLES: [&str; 4] = ["HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"];

/// What a shell exits with when it cannot run a command.
const CANNOT_RUN: i32 = 127;
const CHILD_DEADLINE: Duration = Duration::from_secs(10);

/// A process that waits to become the agent's command.
pub(crate) struct Command {
    pub(crate) pid: i32,
    pub(crate) trigger: Trigger,
    pub(crate) pipes: Pipes,
}

pub(crate) struct Pipes {
    pub(crate) stdin: PipeWriter,
    pub(crate) stdout: PipeReader,
    pub(crate) stderr: PipeReader,
}

pub(crate) struct Trigger(UnixStream);

impl Trigger {
    /// Starts the command. If its process has died, reaping it says how.
    pub(crate) fn pull(mut self, traceparent: &str) {
        let length = u8::try_from(traceparent.len()).unwrap_or(0);
        let word: Vec<_> =
            [length].into_iter().chain(traceparent.bytes().take(length.into())).collect();
        let _ = self.0.write_all(&word);
    }

    /// In the child: waits to be pulled.
    fn wait(parent: &mut UnixStream) -> io::Result<Option<OsString>> {
        let mut length = [0];
        parent.read_exact(&mut length)?;
        let mut traceparent = vec![0; u8::from_be_bytes(length).into()];
        parent.read_exact(&mut traceparent)?;
        Ok(Some(OsString::from_vec(traceparent)).filter(|it| !it.is_empty()))
    }
}

impl Command {
    /// Must be called while the guest has one thread.
    pub(crate) fn prepare(
        words: &[String],
        setup: &Setup,
        ports: Ports,
        watch: &Watch,
    ) -> Result<Self, Failure> {
        let traced = !watch.is_sampled();
        let pipe = || io::pipe().during(Step::Command, "make a pipe");
        let ((input, stdin), (stdout, output), (stderr, errors)) = (pipe()?, pipe()?, pipe()?);
        let (trigger, mut parent) = UnixStream::pair().during(Step::Command, "make a socket")?;

        // SAFETY: there is one thread, so the child inherits no held lock and can run any code.
        let pid = unsafe { libc::fork() };
        if pid < 0 {
            return Err(io::Error::last_os_error()).during(Step::Command, "fork");
        }
        if pid == 0 {
            let mut program = program(words, setup, ports);
            let ready = dup2_stdin(input)
                .and_then(|()| dup2_stdout(output))
                .and_then(|()| dup2_stderr(errors))
                .map(|()| close_all_but(&parent))
                .and_then(|()| rustix::process::setsid())
                // An image may name one in `/tmp`, which starts empty.
                .map(|_| drop(std::fs::create_dir_all(&setup.folder)))
                .and_then(|()| rustix::process::chdir(&setup.folder))
                .during(Step::Command, format_args!("start in {}", setup.folder))
                .and_then(|()| crate::confine::agent(setup, traced));
            if frame::write_blocking(&parent, &ready.as_ref().map(drop)).is_ok()
                && let Ok(listener) = ready
                && listener.is_none_or(|it| descriptors::send(&parent, &[it.as_fd()]).is_ok())
                && let Ok(traceparent) = Trigger::wait(&mut parent)
            {
                let error = program.envs(traceparent.map(|it| ("TRACEPARENT", it))).exec();
                eprintln!("cannot run {}: {error}", program.get_program().display());
            }
            process::exit(CANNOT_RUN);
        }

        drop(parent);
        let child =
            Pid::from_raw(pid).ok_or(io::ErrorKind::InvalidData).during(Step::Command, "fork")?;
        if let Err(failure) = adopt(child, &trigger, watch) {
            let _ = rustix::process::kill_process(child, Signal::KILL);
            // It would count against the limit on processes until then.
            let _ = rustix::process::waitpid(Some(child), WaitOptions::empty());
            return Err(failure);
        }
        Ok(Self { pid, trigger: Trigger(trigger), pipes: Pipes { stdin, stdout, stderr } })
    }
}

/// Waits until the child is confined, and has it watched.
fn adopt(child: Pid, socket: &UnixStream, watch: &Watch) -> Result<(), Failure> {
    // An agent that is already running can stop the child, and the guest must not wait for it.
    let answer = socket.set_read_timeout(Some(CHILD_DEADLINE));
    let ready = answer.and_then(|()| frame::read_blocking::<Result<(), Failure>>(socket));
    ready.during(Step::Command, "prepare the command")??;
    let sent = watch.is_sampled().then(|| descriptors::receive(socket)).transpose();
    let listener = sent.during(Step::Command, "prepare the command")?.into_iter().flatten().next();
    watch.adopt(child, listener).during(Step::Trace, "trace the command")
}

/// They would close on `execve`, but a command may never start, and a serial port that it held
/// could not be opened for a later channel.
fn close_all_but(kept: &UnixStream) {
    for (first, last) in [(3, kept.as_raw_fd() - 1), (kept.as_raw_fd() + 1, i32::MAX)] {
        // SAFETY: the child ends in `execve` or `exit`, so the owners of these are never dropped.
        unsafe { libc::syscall(libc::SYS_close_range, first, last, 0) };
    }
}

fn program(words: &[String], setup: &Setup, ports: Ports) -> process::Command {
    let mut words = words.iter();
    let mut program = process::Command::new(words.next().map_or("", String::as_str));
    let proxy = format!("http://127.0.0.1:{}", ports.proxy);
    program
        .args(words)
        .env_clear()
        .envs([("PATH", DEFAULT_PATH), ("HOME", "/tmp"), ("USER", "agent")])
        // LANG would have every program load a dozen locale files as it starts.
        .env("LC_CTYPE", "C.UTF-8")
        // Python holds back what it prints to a pipe, which would defeat streaming.
        .env("PYTHONUNBUFFERED", "1")
        .envs(PROXY_VARIABLES.map(|name| (name, &proxy)))
        .envs(CA_VARIABLES.map(|name| (name, CA_BUNDLE)))
        .envs(setup.env.iter().map(|(name, value)| (name, value)));
    if setup.start == Start::Server {
        program.env("PORT", ports.server.to_string());
    }
    program
}

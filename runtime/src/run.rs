//! One task in a command's sandbox: sends the input, and holds what comes back to the limits.

use std::collections::HashSet;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use lazaret_guest_protocol::files::Selection;
use lazaret_guest_protocol::interpreter::is_name;
use lazaret_guest_protocol::mux::Stream;
use lazaret_guest_protocol::{self as protocol, CHUNK, MOST_STDERR, Request, frame};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::sync::{Notify, mpsc, oneshot, watch};
use tokio::time::{Instant, sleep};

use crate::egress::Counted;
use crate::input::chunks;
use crate::outcome::printable;
use crate::session::{Session, next_event};
use crate::usage::Meter;
use crate::{Egress, Input, Limit, Limits, Outcome, Usage, files};

const MAX_FILES: usize = 1024;
const QUEUED_EVENTS: usize = 64;
const KILL: i32 = 9;
const LAST_WORD: Duration = Duration::from_millis(500);

/// How long a sandbox that has finished is kept, so that the hub can answer its caller before the
/// kernel spends time on taking it down.
const TEARDOWN_DELAY: Duration = Duration::from_millis(5);

/// Something that came out of a sandbox.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// Bytes from standard output, cut at no particular place.
    Stdout(Bytes),
    /// Bytes from standard error, for the operator only. A command's first MiB is kept.
    Stderr(Bytes),
    /// A regular file that the command left in `/out`.
    File {
        /// Its path below `/out`: relative, with no `..` and no control character.
        name: String,
        /// Its content.
        bytes: Bytes,
    },
    /// The last event.
    Ended(Outcome),
}

/// A running task. Its limits hold whether or not it is polled. Dropping it destroys the sandbox.
#[derive(Debug)]
pub struct Run {
    events: mpsc::Receiver<Event>,
    outcome: Option<oneshot::Receiver<Outcome>>,
    meter: Option<Arc<Meter>>,
    clock_stopped: watch::Sender<bool>,
    halted: Arc<Notify>,
}

impl Run {
    /// The next event; `None` after [`Event::Ended`]. Cancelling this loses nothing.
    pub async fn next(&mut self) -> Option<Event> {
        if let Some(event) = self.events.recv().await {
            return Some(event);
        }
        let outcome = self.outcome.as_mut()?.await;
        self.outcome = None;
        Some(Event::Ended(outcome.unwrap_or_else(|_| Outcome::Fault("the hub stopped".into()))))
    }

    /// Ends the task, if it has not ended, and drops its events. Unlike dropping the run, this gives
    /// the guest a moment for its last report.
    pub async fn halt(&mut self) {
        self.halted.notify_one();
        while self.next().await.is_some() {}
    }

    /// What its sandbox has used so far, or in all once it has ended.
    pub fn usage(&self) -> Option<Usage> {
        self.meter.as_ref().map(|meter| meter.read())
    }

    /// Stops the clock of its time limit, or starts it again. The command runs on meanwhile.
    pub fn stop_clock(&self, stopped: bool) {
        self.clock_stopped.send_if_modified(|was| std::mem::replace(was, stopped) != stopped);
    }

    /// One more command in a sandbox that goes on. Dropping it kills only that command.
    pub(crate) fn beside(
        mut stream: Counted,
        command: Vec<String>,
        stdin: Bytes,
        limits: Limits,
        ended: impl Future<Output = Outcome> + Send + 'static,
    ) -> Self {
        let (sender, events) = mpsc::channel(QUEUED_EVENTS);
        let (report, reported) = oneshot::channel();
        let halted = Arc::new(Notify::new());
        let halting = halted.clone();
        tokio::spawn(async move {
            let running = async {
                // If the stream is broken, reading says so.
                let _ = frame::write(&mut stream, &command).await;
                let _ =
                    feed(&mut stream, chunks(stdin).map(Request::Stdin).chain([Request::Start]))
                        .await;
                relay(&mut stream, &limits, &sender).await
            };
            let mut ended = std::pin::pin!(ended);
            let outcome = tokio::select! {
                biased;
                () = sender.closed() => return,
                () = halting.notified() => Outcome::Killed,
                () = sleep(limits.timeout) => Outcome::LimitExceeded(Limit::Time(limits.timeout)),
                outcome = &mut ended => return drop(report.send(outcome)),
                Ok(outcome) | Err(outcome) = running => outcome,
            };
            // A command that dies by force may have gone down with its sandbox, which knows why.
            let outcome = match outcome {
                Outcome::Fault(_) | Outcome::Signalled(KILL) => {
                    tokio::time::timeout(LAST_WORD, ended).await.unwrap_or(outcome)
                }
                _ => outcome,
            };
            let _ = report.send(outcome);
        });
        Self {
            events,
            outcome: Some(reported),
            meter: None,
            clock_stopped: Default::default(),
            halted,
        }
    }

    pub(crate) fn ended(outcome: Outcome) -> Self {
        let (report, reported) = oneshot::channel();
        let _ = report.send(outcome);
        Self {
            events: mpsc::channel(1).1,
            outcome: Some(reported),
            meter: None,
            clock_stopped: Default::default(),
            halted: Arc::default(),
        }
    }

    pub(crate) fn start(
        session: Session,
        control: Stream,
        input: Input,
        layer: Option<PathBuf>,
        egress: Arc<dyn Egress>,
    ) -> Self {
        let limits = session.terms.limits;
        if let Err(outcome) = input.check(&limits) {
            return Self::ended(outcome);
        }
        let (sender, events) = mpsc::channel(QUEUED_EVENTS);
        let (report, reported) = oneshot::channel();
        let (clock_stopped, clock) = watch::channel(false);
        let deadline = run_down(limits.timeout, clock);
        let meter = Some(session.meter.clone());
        let halted = Arc::new(Notify::new());
        let halting = halted.clone();
        session.gate.bind(egress);

        tokio::spawn(async move {
            let (mut from_guest, mut to_guest) = tokio::io::split(control);
            let feeding = async {
                // A command may end without reading its input; the events tell how it went.
                let _ = feed(&mut to_guest, input.into_requests()).await;
                let _ = to_guest.shutdown().await;
                std::future::pending().await
            };
            let working = async {
                let outcome = relay(&mut from_guest, &limits, &sender).await?;
                if let (Some(layer), Outcome::Exited(0)) = (layer, &outcome) {
                    session.gate.close();
                    files::export(&session.opener, Selection::Changes, Some(&layer), &limits)
                        .await
                        .map_err(|error| Outcome::Fault(error.to_string()))?;
                }
                Ok(outcome)
            };
            let outcome = tokio::select! {
                biased;
                () = sender.closed() => return,
                () = halting.notified() => Outcome::Killed,
                () = deadline => Outcome::LimitExceeded(Limit::Time(limits.timeout)),
                outcome = session.watch() => outcome,
                never = feeding => never,
                Ok(outcome) | Err(outcome) = working => outcome,
            };
            let outcome = session.wind_up(outcome).await;
            session.meter.stop();
            let finished = matches!(outcome, Outcome::Exited(_)).then_some(session);
            let _ = report.send(outcome);
            drop(sender);
            if finished.is_some() {
                sleep(TEARDOWN_DELAY).await;
            }
        });
        Self { events, outcome: Some(reported), meter, clock_stopped, halted }
    }
}

/// Returns once the clock has run for this long.
async fn run_down(mut left: Duration, mut stopped: watch::Receiver<bool>) {
    while stopped.wait_for(|stopped| !stopped).await.is_ok() {
        let since = Instant::now();
        let stops = async { stopped.wait_for(|stopped| *stopped).await.is_ok() };
        match tokio::time::timeout(left, stops).await {
            Ok(true) => left = left.saturating_sub(since.elapsed()),
            _ => return,
        }
    }
}

/// Sends the input. A small one takes one write, and so wakes the guest once.
async fn feed(
    to_guest: &mut (impl AsyncWrite + Unpin),
    requests: impl Iterator<Item = Request>,
) -> io::Result<()> {
    let mut buffer = Vec::new();
    for request in requests {
        frame::append(&mut buffer, &request)?;
        if buffer.len() >= CHUNK {
            to_guest.write_all(&buffer).await?;
            buffer.clear();
        }
    }
    to_guest.write_all(&buffer).await
}

/// Passes events on until the guest reports the end, or (the error) the host ends the task.
async fn relay(
    from_guest: &mut (impl AsyncRead + Unpin),
    limits: &Limits,
    events: &mpsc::Sender<Event>,
) -> Result<Outcome, Outcome> {
    let too_much = || Outcome::LimitExceeded(Limit::Output(limits.output));
    let mut allowance = limits.output;
    let mut stderr = 0;
    let mut names = HashSet::new();
    loop {
        let event = match next_event(from_guest).await? {
            protocol::Event::Stdout(bytes) if !bytes.is_empty() => {
                allowance = allowance.checked_sub(bytes.len() as u64).ok_or_else(too_much)?;
                Event::Stdout(bytes)
            }
            protocol::Event::Stderr(bytes) if !bytes.is_empty() && stderr <= MOST_STDERR => {
                let room = (MOST_STDERR - stderr) as usize;
                stderr += bytes.len() as u64;
                Event::Stderr(match bytes.get(..room) {
                    Some(kept) if stderr > MOST_STDERR => {
                        [kept, b"\n[standard error was cut at 1 MiB]\n"].concat().into()
                    }
                    _ => bytes,
                })
            }
            protocol::Event::File { name, size } => {
                allowance = allowance.checked_sub(size).ok_or_else(too_much)?;
                if names.len() == MAX_FILES {
                    return Err(Outcome::LimitExceeded(Limit::OutputFiles(MAX_FILES)));
                }
                if !is_name(&name) || !names.insert(name.clone()) {
                    let name = printable(&name);
                    return Err(Outcome::Fault(format!("a file in /out cannot be named `{name}`")));
                }
                Event::File { name, bytes: receive_file(from_guest, size).await? }
            }
            protocol::Event::Ended(end) => return Ok(Outcome::reported(end, limits)),
            _ => return Err(Outcome::violation("an event out of turn")),
        };
        // With nobody listening, the task is about to be dropped.
        let _ = events.send(event).await;
    }
}

async fn receive_file(
    from_guest: &mut (impl AsyncRead + Unpin),
    size: u64,
) -> Result<Bytes, Outcome> {
    let mut content = Vec::new();
    while (content.len() as u64) < size {
        match next_event(from_guest).await? {
            protocol::Event::Data(bytes) if !bytes.is_empty() => content.extend_from_slice(&bytes),
            _ => break,
        }
    }
    if content.len() as u64 != size {
        return Err(Outcome::violation("a file of another size than it announced"));
    }
    Ok(content.into())
}

//! Sees the command through: feeds it, forwards what it prints, and reports how it ended.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use lazaret_guest_protocol::mux::Stream;
use lazaret_guest_protocol::{End, Event, Request, Resource, Start, frame};
use tokio::io::{AsyncRead, AsyncWriteExt};
use tokio::net::unix::pipe;
use tokio::sync::{Notify, mpsc};
use tokio::time::sleep;

use crate::command::Pipes;
use crate::control::{Host, Outlet, forward};
use crate::init::Guest;
use crate::outbox;

const BUSY_SAMPLING: Duration = Duration::from_millis(10);
/// For what may live a long time: a server, or a command that has no task.
const IDLE_SAMPLING: Duration = Duration::from_millis(100);

/// Returns only when the sandbox is of no use, and the guest should exit.
pub(crate) async fn run(
    guest: &Guest,
    mut controls: mpsc::Receiver<Stream>,
    Pipes { stdin, stdout, stderr }: Pipes,
    exiting: impl Future<Output = End>,
) -> io::Result<()> {
    let control = controls.recv().await.ok_or(io::ErrorKind::BrokenPipe)?;
    let (from_host, stream) = tokio::io::split(control);
    let mut host = Host { stream, later: Some(controls) };
    let stdin = pipe::Sender::from_owned_fd(stdin.into())?;
    let outlets = Outlet::pair(stdout, stderr, guest.setup.stderr)?;

    let progress = Progress::default();
    guest.start_if_early();
    let supervising = async {
        let end = tokio::select! {
            biased;
            Err(error) = feed(guest, from_host, stdin, &progress) => match error.kind() {
                io::ErrorKind::StorageFull => End::Exceeded(Resource::Disk),
                _ => End::Failed(format!("cannot write to /in: {error}")),
            },
            // A command that ran into a limit often exits before a sample has shown it.
            end = exiting => guest.exceeded().map_or(end, End::Exceeded),
            resource = sample(guest, &progress) => End::Exceeded(resource),
        };
        guest.reaper.kill_all(&guest.watch);
        let end = guest.watch.verdict().unwrap_or(end);
        progress.over.notify_one();
        match (guest.setup.start, progress.stage.get(), &end) {
            // Leaving tells the pool not to hand this sandbox out.
            (Start::OnRequest, Stage::Unbound, End::Signalled(_)) => {
                Err(io::ErrorKind::BrokenPipe.into())
            }
            _ => Ok(end),
        }
    };
    let forwarding = forward(outlets, &mut host, &progress.over, Some(&guest.watch));
    let ((), mut end) = tokio::try_join!(forwarding, supervising)?;

    guest.watch.close();
    let has_outbox = guest.setup.start != Start::Server
        && progress.stage.get() != Stage::Held
        && matches!(end, End::Exited(_));
    let sending = async { if has_outbox { outbox::send(&mut host).await } else { Ok(()) } };
    if let ((), Err(error)) = tokio::join!(guest.watch.report(), sending) {
        end = End::Failed(format!("cannot read /out: {error}"));
    }
    // The last events may still be on their way, so it is the host that hangs up.
    loop {
        host.send(&Event::Ended(end.clone())).await?;
        host.replaced().await?;
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Unbound,
    Working,
    Held,
}

#[derive(Default)]
struct Progress {
    stage: Cell<Stage>,
    starting: Notify,
    /// Fires once none of the agent's processes is left.
    over: Notify,
}

impl Progress {
    fn reach(&self, stage: Stage) {
        self.stage.set(stage);
        self.starting.notify_one();
    }
}

async fn feed(
    guest: &Guest,
    mut from_host: impl AsyncRead + Unpin,
    mut stdin: pipe::Sender,
    progress: &Progress,
) -> io::Result<()> {
    let (mut file, mut delivery, mut traceparent) = (None, None, String::new());
    while let Ok(request) = frame::read(&mut from_host).await {
        match request {
            Request::File(name) => {
                let path = Path::new("/in").join(name);
                delivery.get_or_insert_with(|| guest.watch.delivery()).include(&path);
                // Only a new file will do: an early command could have put a link or a pipe there.
                file = Some(File::create_new(path)?);
            }
            Request::Data(bytes) => {
                file.as_mut().ok_or(io::ErrorKind::InvalidInput)?.write_all(&bytes)?;
            }
            Request::Trace(value) => traceparent = value,
            Request::Start => {
                file = None;
                guest.start(&traceparent);
                // After the start, so that the look at `/in` does not delay it. A traced program
                // runs only once the guest has got to it.
                delivery = None;
                progress.reach(Stage::Working);
            }
            Request::Stdin(bytes) => {
                if progress.stage.get() == Stage::Unbound {
                    guest.watch.set_piped();
                }
                // A command is free to close its input unread.
                let _ = stdin.write_all(&bytes).await;
            }
            Request::Hold => {
                progress.reach(Stage::Held);
                // A command that started early would take the end of its input for a task.
                if guest.setup.start == Start::Early {
                    std::future::pending::<()>().await;
                }
                break;
            }
        }
    }
    Ok(())
}

async fn sample(guest: &Guest, progress: &Progress) -> Resource {
    if guest.setup.start == Start::OnRequest {
        progress.starting.notified().await;
    }
    loop {
        let busy = progress.stage.get() == Stage::Working;
        tokio::select! {
            () = sleep(if busy { BUSY_SAMPLING } else { IDLE_SAMPLING }) => {}
            () = progress.starting.notified() => continue,
        }
        if let Some(resource) = guest.exceeded() {
            return resource;
        }
    }
}

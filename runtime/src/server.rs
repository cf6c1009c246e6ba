//! A sandbox that lives across tasks: the host can connect to its server, run more commands in it,
//! copy files, and save it.

use std::fmt;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use lazaret_guest_protocol::files::Selection;
use lazaret_guest_protocol::mux::{MAX_STREAMS, Opener, Stream};
use lazaret_guest_protocol::{self as protocol, CHUNK, Purpose, Request, frame};
use tokio::sync::{
    Mutex, Notify, OwnedRwLockReadGuard, OwnedRwLockWriteGuard, OwnedSemaphorePermit, RwLock,
    Semaphore, mpsc, oneshot, watch,
};
use tokio::time::timeout;

use crate::egress::{self, Counted, Gate};
use crate::saved::Saving;
use crate::session::{Session, Terms, next_event};
use crate::usage::Meter;
use crate::{
    ByteStream, Egress, Error, Event, Limit, Limits, Manifest, Outcome, Run, Saved, Usage, files,
};

/// What egress leaves of a channel's streams, less a margin for those that are being closed.
const MAX_CONNECTIONS: usize = MAX_STREAMS - egress::MAX_OPEN - 64;
const QUEUED_OUTPUT: usize = 64;

/// A running server. Share it with an `Arc`; dropping it destroys the sandbox.
pub struct Server {
    terms: Terms,
    gate: Arc<Gate>,
    meter: Arc<Meter>,
    /// Empty while the sandbox is being saved.
    opener: watch::Receiver<Option<Opener>>,
    room: Arc<Semaphore>,
    output: Mutex<mpsc::Receiver<Event>>,
    outcome: watch::Receiver<Option<Outcome>>,
    saves: mpsc::Sender<Save>,
    killed: Arc<Notify>,
    /// A save would cut a command or a copy short, or catch it halfway.
    turns: Arc<RwLock<()>>,
}

type Save = (PathBuf, OwnedRwLockWriteGuard<()>, oneshot::Sender<Result<Saved, Error>>);

impl Server {
    /// Opens a connection to the server's port.
    ///
    /// Waits until the server listens and fewer than 256 connections are open, for at most
    /// [`Limits::timeout`]. Fails with [`Error::Unreachable`] then, or when the sandbox ends.
    pub async fn connect(&self) -> Result<Box<dyn ByteStream>, Error> {
        self.while_alive(async {
            loop {
                let (opener, room) = self.place().await;
                if let Ok(mut stream) = opener.open(Purpose::Server).await
                    && frame::read::<()>(&mut stream).await.is_ok()
                {
                    return Ok(Box::new(Counted { stream, driver: None, _room: room }) as _);
                }
                // The sandbox is being saved, or else it is ending and its end has the reason.
                tokio::time::sleep(std::time::Duration::from_millis(20)).await;
            }
        })
        .await
    }

    /// The next [`Event::Stdout`] or [`Event::Stderr`], for the operator; `None` once the sandbox
    /// has ended. Output that is not collected in time is dropped, so it never stalls the server.
    pub async fn output(&self) -> Option<Event> {
        self.output.lock().await.recv().await
    }

    /// Waits for the sandbox to end, and says why it did.
    pub fn ended(&self) -> impl Future<Output = Outcome> + Send + use<> {
        let mut outcome = self.outcome.clone();
        async move {
            let outcome =
                outcome.wait_for(Option::is_some).await.ok().and_then(|seen| seen.clone());
            outcome.unwrap_or(Outcome::Killed)
        }
    }

    /// Ends the sandbox for everybody who shares it.
    pub fn kill(&self) {
        self.killed.notify_one();
    }

    /// What the sandbox has used since it was launched or restored.
    pub fn usage(&self) -> Option<Usage> {
        Some(self.meter.read())
    }

    /// Runs a command beside the agent's, confined in the same way and within the same limits.
    /// Dropping the run before its end kills the command.
    pub async fn exec(&self, command: Vec<String>, stdin: Bytes) -> Result<Run, Error> {
        let length: usize = command.iter().map(|word| word.len() + 3).sum();
        if command.is_empty() || length > CHUNK || command.iter().any(|word| word.contains('\0')) {
            let fix = "Name a program, in at most 32 KiB and with no NUL character.";
            return Err(Error::invalid("this command cannot be run", fix));
        }
        self.while_alive(async {
            let (turn, opener, room) = self.turn().await;
            let broke =
                |_| Error::Unreachable(Outcome::Fault("the channel to its guest broke".into()));
            let stream = opener.open(Purpose::Exec).await.map_err(broke)?;
            let stream = Counted { stream, driver: None, _room: room };
            let ending = self.ended();
            let ended = async move {
                let _turn = turn;
                ending.await
            };
            Ok(Run::beside(stream, command, stdin, self.terms.limits, ended))
        })
        .await
    }

    /// Writes a file or folder of the sandbox as a tar archive of files, folders and symbolic
    /// links. Each name in it starts with the last component of `path`.
    pub async fn export(&self, path: &str, tar: &Path) -> Result<(), Error> {
        if !path.starts_with('/') || Path::new(path).file_name().is_none() {
            return Err(Error::Files(format!("{path:?} is not the full path of a file or folder")));
        }
        self.read(Selection::Path(path.into()), Some(tar)).await.map(drop)
    }

    /// Unpacks a tar archive into a folder that the agent can write to.
    pub async fn import(&self, folder: &str, tar: &Path) -> Result<(), Error> {
        if !folder.starts_with('/') {
            return Err(Error::Files(format!("{folder:?} is not the full path of a folder")));
        }
        self.while_alive(async {
            let (_turn, opener, _room) = self.turn().await;
            files::import(&opener, folder, tar).await
        })
        .await
    }

    /// What `/tmp`, `/in`, `/out` and `/dev/shm` hold now.
    pub async fn manifest(&self) -> Result<Manifest, Error> {
        self.read(Selection::Workspace, None).await
    }

    /// Writes the sandbox to a new folder: its workspace, and its memory where the tier can. It
    /// stands still meanwhile and then goes on, but saving memory resets its connections. It
    /// first waits for commands and copies that are under way.
    pub async fn save(&self, folder: &Path) -> Result<Saved, Error> {
        let (answer, answered) = oneshot::channel();
        let turn = self.while_alive(async { Ok(self.turns.clone().write_owned().await) }).await?;
        let _ = self.saves.send((folder.into(), turn, answer)).await;
        match answered.await {
            Ok(saved) => saved,
            Err(_) => Err(Error::Unreachable(self.ended().await)),
        }
    }

    async fn read(&self, selection: Selection, tar: Option<&Path>) -> Result<Manifest, Error> {
        self.while_alive(async {
            let (_turn, opener, _room) = self.turn().await;
            files::export(&opener, selection, tar, &self.terms.limits).await
        })
        .await
    }

    async fn turn(&self) -> (OwnedRwLockReadGuard<()>, Opener, OwnedSemaphorePermit) {
        let turn = self.turns.clone().read_owned().await;
        let (opener, room) = self.place().await;
        (turn, opener, room)
    }

    /// Waits for room on a channel, and for ever if the sandbox ends first.
    async fn place(&self) -> (Opener, OwnedSemaphorePermit) {
        let room = self.room.clone().acquire_owned().await.ok();
        let opener =
            self.opener.clone().wait_for(Option::is_some).await.ok().and_then(|o| o.clone());
        match opener.zip(room) {
            Some(place) => place,
            None => std::future::pending().await,
        }
    }

    async fn while_alive<T>(
        &self,
        work: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let limit = self.terms.limits.timeout;
        let late = |_| Error::Unreachable(Outcome::LimitExceeded(Limit::Time(limit)));
        tokio::select! {
            biased;
            outcome = self.ended() => Err(Error::Unreachable(outcome)),
            done = timeout(limit, work) => done.map_err(late)?,
        }
    }

    pub(crate) fn start(mut session: Session, control: Stream) -> Self {
        let (printed, output) = mpsc::channel(QUEUED_OUTPUT);
        let (report, outcome) = watch::channel(None);
        let (current, opener) = watch::channel(Some(session.opener.clone()));
        let ((saves, asked), killed) = (mpsc::channel(1), Arc::new(Notify::new()));
        let server = Self {
            terms: session.terms.clone(),
            gate: session.gate.clone(),
            meter: session.meter.clone(),
            opener,
            room: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
            output: Mutex::new(output),
            outcome,
            saves,
            killed: killed.clone(),
            turns: Arc::default(),
        };
        tokio::spawn(async move {
            let outcome = tokio::select! {
                () = report.closed() => return,
                () = killed.notified() => Outcome::Killed,
                outcome = keep(&mut session, control, &printed, &current, asked) => outcome,
            };
            let outcome = session.wind_up(outcome).await;
            drop(session);
            report.send_replace(Some(outcome));
        });
        server
    }

    pub(crate) fn bind(&self, egress: Arc<dyn Egress>) {
        self.gate.bind(egress);
    }

    pub(crate) fn is_alive(&self) -> bool {
        self.outcome.borrow().is_none()
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("outcome", &*self.outcome.borrow()).finish_non_exhaustive()
    }
}

/// Relays output and carries out saves, until the sandbox ends. A save is done here so that a
/// caller who stops waiting cannot leave the sandbox standing still.
async fn keep(
    session: &mut Session,
    control: Stream,
    printed: &mpsc::Sender<Event>,
    current: &watch::Sender<Option<Opener>>,
    mut asked: mpsc::Receiver<Save>,
) -> Outcome {
    let limits = session.terms.limits;
    let mut relaying = pin!(relay(control, &limits, Some(printed)));
    loop {
        let (folder, _turn, answer) = tokio::select! {
            outcome = session.watch() => return outcome,
            outcome = &mut relaying => return outcome,
            Some(save) = asked.recv() => save,
        };
        current.send_replace(None);
        let (saved, going_on) = save(session, &folder).await;
        let _ = answer.send(saved);
        match going_on {
            Ok(Some(control)) => relaying.set(relay(control, &limits, Some(printed))),
            Ok(None) => {}
            Err(error) => return Outcome::Fault(format!("it did not go on after a save: {error}")),
        }
        current.send_replace(Some(session.opener.clone()));
    }
}

/// How the save went, and apart from that whether the sandbox goes on, perhaps on a new channel.
async fn save(
    session: &mut Session,
    folder: &Path,
) -> (Result<Saved, Error>, Result<Option<Stream>, Error>) {
    let Terms { limits, patience, fingerprint, .. } = session.terms.clone();
    let late = || Error::Files("the sandbox took too long to be saved".into());
    let exporting = async {
        let saving = Saving::begin(folder)?;
        session.order(Purpose::Freeze).await?;
        let tar = saving.workspace();
        let files = files::export(&session.opener, Selection::Workspace, tar.as_deref(), &limits);
        files.await.map(|files| (saving, files))
    };
    let exported =
        timeout(patience + limits.timeout, exporting).await.unwrap_or_else(|_| Err(late()));

    let machine = session.machine.clone();
    let (written, going_on) = match machine.memory().filter(|_| exported.is_ok()) {
        Some(memory) => {
            session.hang_up();
            let written = timeout(patience + limits.timeout, memory.save(folder, false));
            let written = written.await.unwrap_or_else(|_| Err(late()));
            let reconnecting = async {
                session.go_on(memory.reconnect().await?);
                session.control().await.map(Some)
            };
            (written, timeout(patience, reconnecting).await)
        }
        None => (
            Ok(()),
            timeout(patience, session.order(Purpose::Thaw)).await.map(|t| t.map(|()| None)),
        ),
    };
    let saved = match written.and(exported) {
        Ok((saving, files)) => saving.finish(fingerprint.as_deref().map(Into::into), files).await,
        Err(error) => Err(error),
    };
    (saved, going_on.unwrap_or_else(|_| Err(late())))
}

/// Passes on what a lasting sandbox prints, if anybody listens, until it ends.
pub(crate) async fn relay(
    mut control: Stream,
    limits: &Limits,
    output: Option<&mpsc::Sender<Event>>,
) -> Outcome {
    // If the channel is broken, reading says so.
    let _ = frame::write(&mut control, &Request::Hold).await;
    loop {
        let event = match next_event(&mut control).await {
            Ok(protocol::Event::Stdout(bytes)) if !bytes.is_empty() => Event::Stdout(bytes),
            Ok(protocol::Event::Stderr(bytes)) if !bytes.is_empty() => Event::Stderr(bytes),
            Ok(protocol::Event::Ended(end)) => return Outcome::reported(end, limits),
            Ok(_) => return Outcome::violation("an event out of turn"),
            Err(outcome) => return outcome,
        };
        let _ = output.map(|output| output.try_send(event));
    }
}

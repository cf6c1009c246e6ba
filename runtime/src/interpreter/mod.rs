//! The host's side of a code interpreter: a [`Server`] that runs its caller's code.
//!
//! That code has all the rights of the program that answers, so every answer is held to the limits.

use std::collections::{BTreeMap, HashSet};
use std::io;

use bytes::Bytes;
pub use lazaret_guest_protocol::interpreter::{Done, Program, is_name};
use lazaret_guest_protocol::interpreter::{FOLDER, HOME, MOST_FILES, Order, Reply};
use lazaret_guest_protocol::{DEFAULT_PATH, frame};
use tokio::io::{AsyncRead, AsyncWriteExt, BufReader, BufWriter};
use tokio::sync::{mpsc, oneshot};

use crate::input::chunks;
use crate::{ByteStream, Error, Mode, Outcome, Server, Spec, TOOLS_FOLDER};

const QUEUED: usize = 16;
const PROGRAMS: [(&str, &str); 4] = [
    ("kernel.py", include_str!("kernel.py")),
    ("lazaret_variables.py", include_str!("lazaret_variables.py")),
    ("lazaret_figures.py", include_str!("lazaret_figures.py")),
    ("require.cjs", include_str!("require.cjs")),
];

/// One command.
#[derive(Clone, Debug)]
pub struct Job {
    /// What to run.
    pub program: Program,
    /// Files to write first. Their names must pass [`is_name`].
    pub files: Vec<(String, Bytes)>,
    /// Files to send back even if they do not change.
    pub fetch: Vec<String>,
    /// The most bytes of output and files.
    pub output: u64,
}

/// Something that came of a command.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum News {
    /// Bytes from standard output.
    Stdout(Bytes),
    /// Bytes from standard error.
    Stderr(Bytes),
    /// A file that is new or changed.
    File(String, Bytes),
    /// One that there was no room for.
    LeftOut(String),
    /// One that is gone.
    Removed(String),
    /// The last news.
    Done(Done),
}

/// A command that is under way. Dropping it stops the command.
#[derive(Debug)]
pub struct Execution {
    news: mpsc::Receiver<Result<News, Outcome>>,
    stop: Option<oneshot::Sender<()>>,
}

/// Makes an agent's sandboxes interpreters, whatever its command was.
pub fn furnish(spec: &mut Spec) {
    spec.command = vec![format!("{TOOLS_FOLDER}/bin/interpreter")];
    (spec.mode, spec.workdir) = (Mode::Server, Some(HOME.into()));
    let folder = FOLDER.trim_start_matches(TOOLS_FOLDER).trim_start_matches('/');
    let files = PROGRAMS.map(|(name, text)| (format!("{folder}/{name}"), text.to_owned()));
    spec.add_tools(BTreeMap::from(files));

    let path = spec.env.entry("PATH".into()).or_insert_with(|| DEFAULT_PATH.into());
    path.insert_str(0, &format!("{HOME}/.local/bin:"));
    let path = spec.env.entry("PYTHONPATH".into()).or_default();
    path.extend([if path.is_empty() { "" } else { ":" }, FOLDER]);
    // Packages go to the home folder, and an image's is read-only.
    spec.env.insert("HOME".into(), HOME.into());
    spec.env.insert("LAZARET_MEMORY".into(), spec.limits.memory.to_string());
    for (name, value) in [
        ("MPLBACKEND", "module://lazaret_figures"),
        ("NPM_CONFIG_UPDATE_NOTIFIER", "false"),
        // It cannot touch the system's, and would otherwise refuse the user's folder too.
        ("PIP_BREAK_SYSTEM_PACKAGES", "1"),
        ("PIP_DISABLE_PIP_VERSION_CHECK", "1"),
        ("PIP_NO_CACHE_DIR", "1"),
        // A module that is corrected within a second would otherwise run as it was.
        ("PYTHONDONTWRITEBYTECODE", "1"),
        ("TMPDIR", "/tmp/.tmp"),
    ] {
        spec.env.entry(name.into()).or_insert_with(|| value.into());
    }
}

/// Returns once no command is running. With `variables`, Python's are then in the workspace.
pub async fn settle(server: &Server, variables: bool) -> Result<(), Error> {
    let mut execution = Execution::over(server.connect().await?, vec![Order::Settle(variables)], 0);
    loop {
        if let News::Done(_) = execution.next().await.map_err(Error::Unreachable)? {
            return Ok(());
        }
    }
}

impl Execution {
    /// Starts a command, once any earlier one has ended.
    pub async fn start(server: &Server, job: Job) -> Result<Self, Error> {
        let Job { program, files, fetch, output } = job;
        let files = files.into_iter().flat_map(|(name, bytes)| {
            [Order::File(name)].into_iter().chain(chunks(bytes).map(Order::Data))
        });
        let orders = files.chain(fetch.into_iter().map(Order::Fetch));
        let orders = orders.chain([Order::Run(program, output)]).collect();
        Ok(Self::over(server.connect().await?, orders, output))
    }

    fn over(stream: Box<dyn ByteStream>, orders: Vec<Order>, output: u64) -> Self {
        let ((sender, news), (stop, stopped)) = (mpsc::channel(QUEUED), oneshot::channel());
        tokio::spawn(async move {
            let (from_guest, to_guest) = tokio::io::split(stream);
            let ordering = async {
                let mut to_guest = BufWriter::new(to_guest);
                for order in orders {
                    frame::write(&mut to_guest, &order).await?;
                }
                to_guest.flush().await?;
                let _ = stopped.await;
                to_guest.write_u8(0).await?;
                to_guest.flush().await
            };
            let ordering = async {
                // If the connection is broken, reading says so.
                let _: io::Result<()> = ordering.await;
                std::future::pending().await
            };
            tokio::select! {
                biased;
                () = sender.closed() => {}
                never = ordering => never,
                heard = listen(BufReader::new(from_guest), output, &sender) => {
                    let _ = sender.send(heard.map(News::Done)).await;
                }
            }
        });
        Self { news, stop: Some(stop) }
    }

    /// An error means that the interpreter is of no further use. Cancelling this loses nothing.
    pub async fn next(&mut self) -> Result<News, Outcome> {
        self.news.recv().await.unwrap_or(Err(Outcome::Killed))
    }

    /// Interrupts the command, and kills it if it goes on. Its news still come.
    pub fn stop(&mut self) {
        self.stop = None;
    }
}

async fn reply(from_guest: &mut (impl AsyncRead + Unpin)) -> Result<Reply, Outcome> {
    frame::read(from_guest).await.map_err(|error| match error.kind() {
        io::ErrorKind::InvalidData => Outcome::violation(error),
        _ => Outcome::Fault("its interpreter stopped answering".into()),
    })
}

async fn listen(
    mut from_guest: impl AsyncRead + Unpin,
    mut room: u64,
    news: &mpsc::Sender<Result<News, Outcome>>,
) -> Result<Done, Outcome> {
    let mut spend = |bytes: u64| {
        room = room.checked_sub(bytes).ok_or_else(|| Outcome::violation("too much output"))?;
        Ok::<_, Outcome>(())
    };
    let mut names = HashSet::new();
    let mut check = |name: &str| {
        let is_fit = is_name(name) && names.len() < 2 * MOST_FILES && names.insert(name.to_owned());
        is_fit.then_some(()).ok_or_else(|| Outcome::violation("too many files, or a wrong name"))
    };
    loop {
        let item = match reply(&mut from_guest).await? {
            Reply::Stdout(bytes) if !bytes.is_empty() => {
                spend(bytes.len() as u64).map(|()| News::Stdout(bytes))?
            }
            Reply::Stderr(bytes) if !bytes.is_empty() => {
                spend(bytes.len() as u64).map(|()| News::Stderr(bytes))?
            }
            Reply::File(name, size) => {
                check(&name).and_then(|()| spend(size))?;
                let mut content = Vec::new();
                while (content.len() as u64) < size {
                    match reply(&mut from_guest).await? {
                        Reply::Data(bytes) if !bytes.is_empty() => content.extend(bytes),
                        _ => break,
                    }
                }
                if content.len() as u64 != size {
                    return Err(Outcome::violation("a file of another size than it announced"));
                }
                News::File(name, content.into())
            }
            Reply::LeftOut(name) => check(&name).map(|()| News::LeftOut(name))?,
            Reply::Removed(name) => check(&name).map(|()| News::Removed(name))?,
            Reply::Done(done) => return Ok(done),
            _ => return Err(Outcome::violation("a reply out of turn")),
        };
        // With nobody listening, this is about to be dropped.
        let _ = news.send(Ok(item)).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn heard(replies: Vec<Reply>) -> Result<Done, Outcome> {
        let mut bytes = Vec::new();
        for reply in replies.iter().chain([&Reply::Done(Done::default())]) {
            frame::append(&mut bytes, reply).unwrap();
        }
        listen(bytes.as_slice(), 10, &mpsc::channel(1024).0).await
    }

    #[tokio::test]
    async fn an_interpreter_that_lies_is_held_to_the_limits() {
        let (file, data) =
            (|name: &str, size| Reply::File(name.into(), size), Bytes::from("12345"));
        let fair = vec![Reply::Stdout(data.clone()), file("a/b", 5), Reply::Data(data.clone())];
        assert_eq!(heard(fair).await, Ok(Done::default()));
        for lie in [
            vec![Reply::Stdout(data.clone()), Reply::Stderr("123456".into())],
            vec![Reply::Stdout("123456".into()), Reply::Stdout(data.clone())],
            vec![Reply::Stdout(Bytes::new())],
            vec![file("big", 11), Reply::Data("12345678901".into())],
            vec![file("short", 4), Reply::Data(data.clone())],
            vec![file("../up", 0)],
            vec![file("/root", 0)],
            vec![Reply::Removed("a\x1b[2J".into())],
            vec![file("twice", 0), file("twice", 0)],
            (0..=2 * MOST_FILES).map(|number| Reply::LeftOut(number.to_string())).collect(),
            vec![Reply::Data(data)],
        ] {
            let told = format!("{lie:?}");
            assert!(matches!(heard(lie).await, Err(Outcome::Fault(_))), "{told}");
        }
    }
}

//! The hub's side of the programs that outlast it by just enough to tidy up.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Child;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use lazaret_guest_protocol::launch::Identity;
use lazaret_guest_protocol::warden::{JANITOR, Job, Leftovers, WARDEN};
use lazaret_guest_protocol::{Failure, descriptors, frame};
use tokio::net::unix::pipe;
use tokio::task::JoinHandle;

use super::{Cgroup, Executable, Site};
use crate::error::Context;
use crate::outcome::printable;
use crate::{Error, Usage};

const WARDEN_DEADLINE: Duration = Duration::from_secs(20);
const LAST_BYTES: usize = 4096;
const LAST_LINES: usize = 12;
/// How long a program that never stops printing is left waiting after each read.
const PRINTING_PAUSE: Duration = Duration::from_millis(5);

/// Removes a site's folder and cgroup if the hub is killed.
#[derive(Debug)]
pub(super) struct Janitor {
    process: Child,
    _line: UnixStream,
}

impl Janitor {
    pub(super) fn start(
        executable: &Executable,
        cgroup: &Cgroup,
        folder: &Path,
    ) -> io::Result<Self> {
        let (line, theirs) = UnixStream::pair()?;
        let cgroups = cgroup.folders().into_iter().cloned().collect();
        frame::write_blocking(&line, &Leftovers { cgroups, folder: folder.into() })?;
        Ok(Self { process: executable.start(JANITOR, theirs)?, _line: line })
    }

    pub(super) fn dismiss(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// One hypervisor under a warden, with a folder and a cgroup of its own. Dropping it kills the
/// program and removes both.
pub(crate) struct Charge {
    pub(crate) folder: PathBuf,
    pub(crate) cgroup: Cgroup,
    /// A user and group id that nothing else has, if the hub has any to give.
    pub(crate) id: Option<u32>,
    /// Known once it runs.
    pub(crate) pid: Option<i32>,
    warden: Option<Child>,
    line: UnixStream,
    printed: Arc<Printed>,
    reader: Option<JoinHandle<()>>,
    site: Arc<Site>,
}

impl Charge {
    /// Makes room for a program that may have this many bytes and threads. It blocks briefly.
    pub(crate) fn new(site: Arc<Site>, id: &str, bytes: u64, threads: u32) -> Result<Self, Error> {
        let (line, theirs) = UnixStream::pair().trying_to("make a warden's channel")?;
        let warden = site.executable.start(WARDEN, theirs).trying_to("start a warden")?;
        let charge = Self {
            folder: site.folder.join(id),
            cgroup: site.cgroup.child(id),
            id: match site.identity {
                Identity::Own => None,
                Identity::Fixed(id) => Some(id),
                Identity::Unique(base) => Some(base + warden.id()),
            },
            pid: None,
            warden: Some(warden),
            line,
            printed: Arc::default(),
            reader: None,
            site,
        };
        DirBuilder::new()
            .mode(0o700)
            .create(&charge.folder)
            .trying_to("make a sandbox's folder")?;
        charge.cgroup.create(bytes, threads).trying_to("make a sandbox's cgroup")?;
        Ok(charge)
    }

    /// Starts the program in the cgroup, with `stdin` or none, and `others` as descriptors from 3
    /// on. It blocks briefly, and must be called where there is a Tokio runtime.
    pub(crate) fn run(
        &mut self,
        job: Job,
        stdin: Option<BorrowedFd<'_>>,
        others: &[BorrowedFd<'_>],
    ) -> Result<(), Error> {
        let job = Job { cgroups: self.cgroup.folders().into_iter().cloned().collect(), ..job };
        let ask = || -> io::Result<(Result<i32, Failure>, pipe::Receiver)> {
            let (null, (output, printing)) = (File::open("/dev/null")?, io::pipe()?);
            let standard = [stdin.unwrap_or(null.as_fd()), printing.as_fd(), printing.as_fd()];
            self.line.set_read_timeout(Some(WARDEN_DEADLINE))?;
            frame::write_blocking(&self.line, &job)?;
            descriptors::send(&self.line, &[&standard, others].concat())?;
            let answer = frame::read_blocking(&self.line)?;
            self.line.set_nonblocking(true)?;
            Ok((answer, pipe::Receiver::from_owned_fd(output.into())?))
        };
        let (answer, output) = ask().trying_to(format_args!("run {}", job.program.display()))?;
        self.pid = Some(answer.map_err(|failure| Error::Launch(failure.detail))?);
        self.printed.output.get_or_init(|| output);
        self.reader = Some(tokio::spawn(self.printed.clone().keep_up()));
        Ok(())
    }

    pub(crate) fn has_exited(&self) -> bool {
        self.pid.is_some() && matches!((&self.line).read(&mut [0]), Ok(0))
    }

    pub(crate) fn usage(&self) -> Usage {
        // Once the warden has reaped it, the id may be another process's.
        super::measure(self.pid.filter(|_| !self.has_exited()), &self.cgroup)
    }

    /// The last lines that it has printed, fit for a terminal.
    pub(crate) fn last_words(&self) -> String {
        // All that a pipe can hold.
        for _ in 0..16 {
            self.printed.take_in(|output, buffer| Ok(rustix::io::read(output, buffer)?));
        }
        let last = self.printed.last.lock().unwrap_or_else(PoisonError::into_inner);
        let text = String::from_utf8_lossy(&last);
        let lines: Vec<_> =
            text.lines().map(str::trim).filter(|l| !l.is_empty()).map(printable).collect();
        lines.get(lines.len().saturating_sub(LAST_LINES)..).unwrap_or_default().join("\n")
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        let _ = self.line.shutdown(std::net::Shutdown::Both);
        self.reader.iter().for_each(JoinHandle::abort);
        let (warden, cgroup, folder) =
            (self.warden.take(), self.cgroup.clone(), self.folder.clone());
        self.site.reaper.queue().push(move || {
            warden.iter().map(rustix::process::Pid::from_child).for_each(super::reap);
            cgroup.remove();
            let _ = fs::remove_dir_all(folder);
        });
    }
}

/// The end of a program's output, which may be a guest's console.
#[derive(Default)]
struct Printed {
    output: std::sync::OnceLock<pipe::Receiver>,
    last: Mutex<Vec<u8>>,
}

impl Printed {
    async fn keep_up(self: Arc<Self>) {
        let Some(output) = self.output.get() else { return };
        while output.readable().await.is_ok() && self.take_in(pipe::Receiver::try_read) {
            tokio::time::sleep(PRINTING_PAUSE).await;
        }
    }

    /// False once the output has ended.
    fn take_in(&self, read: impl Fn(&pipe::Receiver, &mut [u8]) -> io::Result<usize>) -> bool {
        let mut last = self.last.lock().unwrap_or_else(PoisonError::into_inner);
        let mut buffer = [0; LAST_BYTES];
        let Some(Ok(length)) = self.output.get().map(|output| read(output, &mut buffer)) else {
            return true;
        };
        last.extend(buffer.iter().take(length));
        let excess = last.len().saturating_sub(LAST_BYTES);
        last.drain(..excess);
        length > 0
    }
}

/// The real path of the program that was `written` in the configuration, or is on `PATH`.
pub(crate) fn find_program(
    name: &str,
    written: Option<&Path>,
    fix: &str,
) -> Result<PathBuf, Error> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let on_path = std::env::split_paths(&path).filter(|f| f.is_absolute()).map(|f| f.join(name));
    let candidates: Vec<_> = written.map_or_else(|| on_path.collect(), |path| vec![path.into()]);
    let is_program =
        |path: &PathBuf| path.metadata().is_ok_and(|m| m.is_file() && m.mode() & 0o111 != 0);
    candidates.iter().flat_map(fs::canonicalize).find(is_program).ok_or_else(|| Error::Blocked {
        cause: match written {
            Some(path) => format!("{} is not an executable file", path.display()),
            None => format!("`{name}` is not on PATH"),
        },
        fix: fix.into(),
    })
}

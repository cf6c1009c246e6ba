//! Runs tasks in real sandboxes.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use lazaret_runtime::{
    ByteStream, Egress, Event, Input, Outcome, Pool, Run, Runtime, Sandbox, Spec, Via,
};
use tempfile::TempDir;

pub(crate) use crate::host::*;
pub(crate) use crate::rig::*;

/// A runtime, with its state in a folder that only its user can enter.
pub(crate) struct Hub {
    pub(crate) runtime: Runtime,
    pub(crate) home: TempDir,
}

impl Hub {
    pub(crate) fn new() -> Self {
        let home = private_folder("/tmp");
        let runtime = Runtime::open(&home.path().join("site/state")).unwrap();
        set_mode(&home.path().join("site"), 0o755);
        Self { runtime, home }
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    pub(crate) fn watch(&self) -> Watch {
        Watch::new(std::process::id(), &self.path("site/state"), &marker())
    }

    /// Writes a file that anybody who reaches it may read and run.
    pub(crate) fn write(&self, name: &str, text: &str) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, text).unwrap();
        path.ancestors().take_while(|p| *p != self.home.path()).for_each(|p| set_mode(p, 0o755));
        path
    }

    pub(crate) async fn pool(&self, spec: Spec, size: usize) -> Pool {
        self.runtime.pool(spec, size).await.unwrap_or_else(|error| panic!("{error}"))
    }

    /// The one launch with which a pool proves its agent. The pool goes before it makes another.
    pub(crate) async fn sandbox(&self, spec: Spec) -> Sandbox {
        self.pool(spec, 1).await.take().await.unwrap()
    }

    pub(crate) async fn start(&self, spec: Spec) -> Run {
        self.sandbox(spec).await.run(Input::default(), Arc::new(NoEgress))
    }

    pub(crate) async fn refusal(&self, spec: Spec) -> String {
        self.runtime.pool(spec, 0).await.unwrap_err().to_string()
    }

    pub(crate) async fn run(&self, spec: Spec) -> Transcript {
        self.run_with(spec, Input::default(), Arc::new(NoEgress)).await
    }

    pub(crate) async fn run_with(
        &self,
        spec: Spec,
        input: Input,
        egress: Arc<dyn Egress>,
    ) -> Transcript {
        finish(self.sandbox(spec).await.run(input, egress)).await
    }
}

/// Runs one task on a hub of its own.
pub(crate) async fn run(spec: Spec) -> Transcript {
    let hub = Hub::new();
    let transcript = hub.run(spec).await;
    hub.runtime.close().await;
    transcript
}

pub(crate) async fn start(pool: &Pool) -> Run {
    pool.take().await.unwrap().run(Input::default(), Arc::new(NoEgress))
}

pub(crate) struct NoEgress;

impl Egress for NoEgress {
    fn connect(&self, _: Via, _: Box<dyn ByteStream>) {}
}

pub(crate) fn command(words: &[&str]) -> Spec {
    let mut spec = Spec::new(words.iter().copied());
    rig().apply(&mut spec);
    spec
}

pub(crate) fn shell(script: &str) -> Spec {
    command(&["sh", "-c", script])
}

pub(crate) fn python(script: &str) -> Spec {
    command(&["/usr/bin/python3", "-c", script])
}

#[derive(Debug)]
pub(crate) struct Transcript {
    pub(crate) stdout: String,
    pub(crate) stderr: String,
    pub(crate) files: BTreeMap<String, Bytes>,
    pub(crate) outcome: Outcome,
}

impl Transcript {
    /// The standard output of a task that must have succeeded.
    #[track_caller]
    pub(crate) fn success(&self) -> &str {
        assert_eq!(self.outcome, Outcome::Exited(0), "{}{}", self.stdout, self.stderr);
        self.stdout.trim_end()
    }
}

pub(crate) async fn finish(mut run: Run) -> Transcript {
    let (mut stdout, mut stderr, mut files) = (Vec::new(), Vec::new(), BTreeMap::new());
    loop {
        match run.next().await.expect("a run ends with its outcome") {
            Event::Stdout(bytes) => stdout.extend_from_slice(&bytes),
            Event::Stderr(bytes) => stderr.extend_from_slice(&bytes),
            Event::File { name, bytes } => drop(files.insert(name, bytes)),
            Event::Ended(outcome) => {
                assert_eq!(run.next().await, None);
                let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
                return Transcript { stdout: text(&stdout), stderr: text(&stderr), files, outcome };
            }
            other => panic!("{other:?}"),
        }
    }
}

pub(crate) fn private_folder(parent: &str) -> TempDir {
    let folder = tempfile::tempdir_in(parent).unwrap();
    set_mode(folder.path(), 0o700);
    folder
}

pub(crate) fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

pub(crate) fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// Whether the test must be skipped because `have` is false. In CI nothing may be.
#[track_caller]
pub(crate) fn skip_unless(have: bool, what: &str) -> bool {
    if !have {
        assert!(std::env::var_os("CI").is_none(), "this test needs {what}");
        let line = format!("SKIPPED: {} needs {what}\n", std::panic::Location::caller());
        std::io::stderr().write_all(line.as_bytes()).unwrap();
    }
    !have
}

#[track_caller]
pub(crate) fn lacks(program: &str) -> bool {
    skip_unless(Path::new("/usr/bin").join(program).exists(), program)
}

pub(crate) async fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + rig().patience(60);
    while !holds() {
        assert!(Instant::now() < deadline, "it never came true that {what}");
        tokio::time::sleep(rig().patience(5) / 1000).await;
    }
}

/// Gives a prestarted command longer and longer alone, until `attempt` finds that it was enough.
/// From outside, nothing shows how far a command that has no task has come.
pub(crate) async fn with_a_head_start(mut attempt: impl AsyncFnMut(Duration) -> bool) {
    let mut head_start = rig().patience(1) / 4;
    while !attempt(head_start).await {
        assert!(head_start < rig().patience(30), "the command never got ahead of its task");
        head_start *= 4;
    }
}

//! This test program run again as a child process: as another user, in namespaces, or to be killed.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use lazaret_runtime::{Mode, Runtime, diagnose};
use tempfile::TempDir;

use crate::harness::{command, eventually, is_root, private_folder, set_mode, start};

const ORDINARY_USER: u32 = 54321;

/// What the role `hub` prints once both its sandboxes are up.
pub(crate) const AT_WORK: &str = "the hub is at work";

/// A copy of this program that any user can run.
pub(crate) struct Program {
    pub(crate) path: PathBuf,
    _folder: TempDir,
}

impl Program {
    pub(crate) fn copy() -> Self {
        let folder = private_folder("/tmp");
        set_mode(folder.path(), 0o755);
        let path = folder.path().join("suite");
        // A file that this process wrote could still be open in a child that another test forks.
        let mut install = Command::new("install");
        assert!(
            install.arg(std::env::current_exe().unwrap()).arg(&path).status().unwrap().success()
        );
        Self { path, _folder: folder }
    }
}

/// Makes `command` run as an ordinary user, if this process is not one.
pub(crate) fn unprivileged(command: &mut Command) -> &mut Command {
    if is_root() {
        command.uid(ORDINARY_USER).gid(ORDINARY_USER).env("PATH", "/usr/bin:/bin");
    }
    command.current_dir("/")
}

/// The arguments that make this program play one of the roles below.
pub(crate) fn role(name: &str) -> [String; 4] {
    [format!("child::{name}"), "--exact".into(), "--ignored".into(), "--nocapture".into()]
}

pub(crate) fn output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{text}");
    text
}

#[tokio::test]
#[ignore = "a role that other tests run in a child process"]
async fn doctor() {
    let state = private_folder("/tmp");
    for check in diagnose(state.path()).await {
        let fix = check.fix.unwrap_or_default();
        println!("{} {:?}: {}\n{fix}", check.name, check.status, check.detail);
    }
    let launched = async { Runtime::open(state.path())?.pool(command(&["true"]), 0).await };
    match launched.await {
        Ok(_) => println!("launched"),
        Err(error) => println!("{}: {error}", error.code()),
    }
}

/// Has one sandbox at work and one warm, both running `sleep`, until it is killed.
#[tokio::test]
#[ignore = "a role that other tests run in a child process"]
async fn hub() {
    let (Ok(state), Ok(marker)) = (std::env::var("STATE"), std::env::var("MARKER")) else { return };
    let mut spec = command(&["sleep", &marker]);
    spec.mode = Mode::Command { prestart: true };
    spec.limits.timeout *= 2;
    let pool = Runtime::open(state.as_ref()).unwrap().pool(spec, 1).await.unwrap();
    let mut run = start(&pool).await;
    eventually("the pool is full", || pool.ready() == 1).await;
    println!("{AT_WORK}");
    run.next().await;
}

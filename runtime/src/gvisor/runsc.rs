//! The operator's `runsc`: which release it is, and how to call it.

use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use crate::outcome::printable;
use crate::site::find_program;
use crate::{Error, Spec};

const FIX: &str = "Install gVisor (`apt-get install runsc`, or see gvisor.dev), or give the path of its `runsc` in the configuration.";
const PLATFORMS: [&str; 2] = ["systrap", "ptrace"];
const ANSWER_DEADLINE: Duration = Duration::from_secs(20);
const LONGEST_ANSWER: u64 = 1 << 20;

pub(super) struct Runsc {
    pub(super) path: PathBuf,
    /// Its name and release.
    pub(super) version: String,
    pub(super) flags: Vec<String>,
}

impl Runsc {
    pub(super) fn find(spec: &Spec) -> Result<Self, Error> {
        let platform = spec.gvisor.platform.as_deref();
        if let Some(other) = platform.filter(|name| !PLATFORMS.contains(name)) {
            return Err(Error::invalid(
                format!("gVisor's platform {other:?} is not one that sandboxes can use"),
                "Use \"systrap\" or \"ptrace\". On a host with KVM, use the microvm tier.",
            ));
        }
        let path = find_program("runsc", spec.gvisor.program.as_deref(), FIX)?;
        let unusable = |why: String| Error::Blocked {
            cause: format!("{} is not gVisor's runsc ({why})", path.display()),
            fix: FIX.into(),
        };
        let ask = |question| ask(&path, question).map_err(|error| unusable(error.to_string()));
        let answer = ask("--version")?;
        let release = answer.lines().find_map(|line| line.strip_prefix("runsc version "));
        let version = format!(
            "runsc {}",
            printable(release.ok_or_else(|| unusable("it gives no version".into()))?)
        );

        // Its user, cgroup and network namespace are made for it, and its root is never written to.
        let mut flags = Vec::from(
            ["--rootless", "--ignore-cgroups", "--network=none", "--overlay2=none"]
                .map(String::from),
        );
        flags.extend(platform.map(|name| format!("--platform={name}")));
        if !spec.mounts.is_empty() {
            // Otherwise it holds on to what it has seen of files that the host may change.
            flags.push("--file-access=shared".into());
        }
        // A package's version need not be a date, so its age is told by what it can do.
        if ask("flags")?.contains("-directfs") {
            // The kernel that the agent talks to then opens no file of the host's itself.
            flags.push("--directfs=false".into());
        } else {
            tracing::warn!(
                "{version} is so old that `ls` and `stat` of coreutils 9 can fail in it; install a newer one"
            );
        }
        Ok(Self { path, version, flags })
    }
}

fn ask(program: &Path, question: &str) -> io::Result<String> {
    let (ours, theirs) = UnixStream::pair()?;
    ours.set_read_timeout(Some(ANSWER_DEADLINE))?;
    let theirs = OwnedFd::from(theirs);
    let mut child = Command::new(program)
        .arg(question)
        .env_clear()
        .stdin(Stdio::null())
        .stderr(theirs.try_clone()?)
        .stdout(theirs)
        .spawn()?;
    let mut answer = Vec::new();
    let read = ours.take(LONGEST_ANSWER).read_to_end(&mut answer);
    let _ = child.kill();
    child.wait()?;
    read.map(|_| String::from_utf8_lossy(&answer).into_owned())
}

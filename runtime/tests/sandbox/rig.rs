//! The tier that this run of the suite is for, and what it starts from.
//!
//! `LAZARET_TEST_TIER` names the tier, and `interop-tests/tiers/prepare` builds the rest.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use lazaret_runtime::{Hypervisor, Root, Spec, Tier};

/// Overrides where the output of `interop-tests/tiers/prepare` is looked for.
pub(crate) const FIXTURES: &str = "LAZARET_TEST_FIXTURES";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rig {
    Process,
    Image,
    Gvisor,
    GvisorImage,
    Qemu,
    Firecracker,
    Confidential,
}

pub(crate) fn rig() -> Rig {
    match std::env::var("LAZARET_TEST_TIER").as_deref().unwrap_or("process") {
        "process" => Rig::Process,
        "image" => Rig::Image,
        "gvisor" => Rig::Gvisor,
        "gvisor-image" => Rig::GvisorImage,
        "qemu" => Rig::Qemu,
        "firecracker" => Rig::Firecracker,
        "confidential" => Rig::Confidential,
        other => {
            panic!("LAZARET_TEST_TIER is {other:?}; interop-tests/tiers/suite lists the tiers")
        }
    }
}

impl Rig {
    pub(crate) fn tier(self) -> Tier {
        match self {
            Self::Process | Self::Image => Tier::Process,
            Self::Gvisor | Self::GvisorImage => Tier::Gvisor,
            Self::Qemu | Self::Firecracker => Tier::Microvm,
            Self::Confidential => Tier::Confidential,
        }
    }

    /// Whether the root is an image, which rules `mounts` out.
    pub(crate) fn has_image(self) -> bool {
        !matches!(self, Self::Process | Self::Gvisor)
    }

    /// Whether the agent's processes are the host's too, and so show in its `/proc`.
    pub(crate) fn shares_the_kernel(self) -> bool {
        self.tier() == Tier::Process
    }

    pub(crate) fn is_gvisor(self) -> bool {
        self.tier() == Tier::Gvisor
    }

    pub(crate) fn is_vm(self) -> bool {
        self.tier().is_vm()
    }

    /// Stretches a time that must be long enough for some work on the process tier.
    pub(crate) fn patience(self, seconds: u64) -> Duration {
        let factor = match self {
            Self::Process | Self::Image => 1,
            Self::Gvisor | Self::GvisorImage => 2,
            Self::Qemu => 4,
            Self::Firecracker | Self::Confidential => 10,
        };
        Duration::from_secs(seconds * factor)
    }

    pub(crate) fn apply(self, spec: &mut Spec) {
        spec.tier = self.tier();
        spec.limits.timeout = self.patience(spec.limits.timeout.as_secs());
        spec.image = self.has_image().then(test_root);
        if self.is_vm() {
            // Most tests launch once, so a template would only cost them a second boot.
            spec.snapshot = false;
            spec.limits.memory = 192 << 20;
            spec.microvm.kernel = Some(fixture("kernel"));
        }
        match self {
            Self::Qemu => {
                (spec.microvm.hypervisor, spec.microvm.emulation) = (Hypervisor::Qemu, true)
            }
            Self::Firecracker => spec.microvm.seccomp = firecracker_has_a_filter(),
            Self::Confidential => spec.confidential = Some(crate::confidential::settings()),
            _ => {}
        }
    }
}

/// Whether the test must be left out, being about something that this tier does not have.
#[track_caller]
pub(crate) fn only_where(applies: bool, what: &str) -> bool {
    if !applies {
        let (test, rig) = (std::panic::Location::caller(), rig());
        let line = format!("NOT FOR {rig:?}: {test} is about {what}\n");
        std::io::stderr().write_all(line.as_bytes()).unwrap();
    }
    !applies
}

#[track_caller]
pub(crate) fn has_no_mounts() -> bool {
    only_where(!rig().has_image(), "`mounts`")
}

#[track_caller]
pub(crate) fn is_sealed() -> bool {
    only_where(rig() != Rig::Confidential, "entering, copying or saving a sandbox")
}

#[track_caller]
pub(crate) fn is_another_tier() -> bool {
    only_where(rig() == Rig::Process, "the process tier on the host's root")
}

pub(crate) fn fixtures() -> PathBuf {
    let variable = |name| std::env::var_os(name).map(PathBuf::from);
    variable(FIXTURES).unwrap_or_else(|| {
        let cache = variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")));
        cache.unwrap_or_default().join("lazaret/tiers")
    })
}

/// For a test that needs the test root even on a tier that does not.
#[track_caller]
pub(crate) fn lacks_the_test_root() -> bool {
    crate::harness::skip_unless(
        fixtures().join("root.disk").exists(),
        "a run of interop-tests/tiers/prepare",
    )
}

pub(crate) fn fixture(name: &str) -> PathBuf {
    let path = fixtures().join(name);
    assert!(path.exists(), "{} is missing: run interop-tests/tiers/prepare", path.display());
    path
}

pub(crate) fn test_root() -> Root {
    Root::new(format!("sha256:{}", "7e57".repeat(16)), fixture("root"), fixture("root.disk"))
}

/// A build that has none holds a program which, after the check for x32, only returns ALLOW.
fn firecracker_has_a_filter() -> bool {
    static ANSWER: std::sync::OnceLock<bool> = std::sync::OnceLock::new();
    *ANSWER.get_or_init(|| {
        let path = std::env::var_os("PATH").unwrap_or_default();
        let mut places = std::env::split_paths(&path).map(|folder| folder.join("firecracker"));
        let program = places.find(|path| Path::is_file(path)).expect("firecracker is on PATH");
        let (mut grep, empty) =
            (std::process::Command::new("grep"), r"\x15\0\0\x01\xff{4}\x06\0{5}\xff\x7f");
        !grep.env("LC_ALL", "C").args(["-qaP", empty]).arg(program).status().unwrap().success()
    })
}

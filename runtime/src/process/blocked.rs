//! Works out why a host refuses to make sandboxes, and says how to allow exactly that.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::{fs, io};

use lazaret_guest_protocol::{Failure, Step};

use crate::Error;

const NAMESPACES: [&str; 7] = ["user", "mnt", "pid", "net", "ipc", "uts", "cgroup"];

const APPARMOR_FIX: &str = "Allow them for this program alone:
  lazaret doctor --print apparmor | sudo tee /etc/apparmor.d/lazaret
  sudo apparmor_parser -r /etc/apparmor.d/lazaret";

const SECCOMP_FIX: &str = "Start the container with Lazaret's profile:
  docker run --rm IMAGE lazaret doctor --print seccomp > lazaret-seccomp.json
  docker run --security-opt seccomp=lazaret-seccomp.json --security-opt systempaths=unconfined IMAGE
On Kubernetes, use that file as a Localhost seccompProfile.
In a systemd service, remove RestrictNamespaces= and allow @mount in SystemCallFilter=.";

const MASKED_PROC_FIX: &str = "Leave /proc uncovered:
  Docker:      --security-opt systempaths=unconfined
  Podman:      --security-opt 'unmask=/proc/*'
  Kubernetes:  securityContext.procMount: Unmasked, with hostUsers: false
  systemd:     remove ProtectKernelTunables=, ProtectKernelLogs=, ProtectHostname= and ProcSubset=";

const CONFINED_FIX: &str = "In a container, add: --security-opt apparmor=unconfined
Otherwise add the rules `userns,`, `mount,`, `umount,` and `pivot_root,` to that profile.";

pub(crate) fn explain(failure: &Failure) -> Error {
    let setting = |path: &str| {
        let text = fs::read(format!("/proc/{path}")).unwrap_or_default();
        String::from_utf8_lossy(&text).trim().to_owned()
    };
    match diagnose(failure, setting) {
        Some((cause, fix)) => {
            Error::Blocked { cause: format!("{cause} ({})", failure.detail), fix }
        }
        None => Error::Launch(failure.detail.clone()),
    }
}

/// The launcher ended without an answer.
pub(crate) fn silent_launcher(status: ExitStatus, error: &io::Error) -> Error {
    if status.signal() == Some(libc::SIGSYS) {
        let cause = "a seccomp filter around the hub kills whatever creates namespaces".into();
        return Error::Blocked { cause, fix: SECCOMP_FIX.into() };
    }
    Error::Launch(format!("its launcher gave no answer ({error}; {status})"))
}

pub(crate) fn cannot_execute(error: io::Error) -> Error {
    let forbidden = fs::read_to_string("/proc/sys/vm/memfd_noexec").is_ok_and(|n| n.trim() == "2");
    if forbidden && error.kind() == io::ErrorKind::PermissionDenied {
        let cause = "vm.memfd_noexec is 2, which forbids running the guest from memory".into();
        return Error::Blocked { cause, fix: sysctl_fix("vm.memfd_noexec", 1) };
    }
    Error::Io { action: "run the sandbox's guest".into(), error }
}

/// The cause and the fix. `setting` reads a file under `/proc`, and gives "" for a missing one.
fn diagnose(failure: &Failure, setting: impl Fn(&str) -> String) -> Option<(String, String)> {
    let found = |cause: &str, fix: &str| Some((cause.to_owned(), fix.to_owned()));
    let (step, errno) = (failure.step, failure.errno?);
    if (step, errno) == (Step::Namespaces, libc::ENOSPC) {
        let zero = NAMESPACES
            .iter()
            .find(|kind| setting(&format!("sys/user/max_{kind}_namespaces")) == "0");
        let name = format!("user.max_{}_namespaces", zero.unwrap_or(&"user"));
        let state = if zero.is_some() { "is 0" } else { "or a limit like it has been reached" };
        return found(&format!("the sysctl {name} {state}"), &sysctl_fix(&name, 65536));
    }
    if (step, errno) == (Step::Namespaces, libc::EINVAL) {
        let fix = "Use a kernel with CONFIG_USER_NS, CONFIG_PID_NS and CONFIG_NET_NS.";
        return found("this kernel lacks a kind of namespace", fix);
    }
    if ![libc::EPERM, libc::EACCES, libc::ENOSYS].contains(&errno)
        || matches!(step, Step::Cgroup | Step::Command)
    {
        return None;
    }

    let status = setting("self/status");
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
    let capabilities = field("CapEff:").and_then(|hex| u64::from_str_radix(hex, 16).ok());
    let has_sys_admin = capabilities.is_some_and(|set| set & 1 << 21 != 0);
    let profile = setting("self/attr/apparmor/current");

    if step == Step::Namespaces
        && !has_sys_admin
        && setting("sys/kernel/unprivileged_userns_clone") == "0"
    {
        let name = "kernel.unprivileged_userns_clone";
        return found(&format!("the sysctl {name} is 0"), &sysctl_fix(name, 1));
    }
    // Ubuntu lets the namespace be created and then denies every capability in it, so this can
    // show at any step.
    if !has_sys_admin
        && setting("sys/kernel/apparmor_restrict_unprivileged_userns") == "1"
        && matches!(profile.as_str(), "unconfined" | "")
    {
        return found("AppArmor keeps user namespaces from programs with no profile", APPARMOR_FIX);
    }
    if (step, errno) == (Step::Proc, libc::EPERM) {
        let cause = "parts of /proc are masked here, so the kernel gives a sandbox none of its own";
        return found(cause, MASKED_PROC_FIX);
    }
    if errno == libc::EACCES && profile.ends_with("(enforce)") {
        return found(&format!("the AppArmor profile {profile} forbids sandboxes"), CONFINED_FIX);
    }
    if errno != libc::EACCES && step != Step::Identity && field("Seccomp:") == Some("2") {
        let cause = "a seccomp filter around the hub, such as a container's, forbids sandboxes";
        return found(cause, SECCOMP_FIX);
    }
    match step {
        Step::Namespaces => found(
            "the kernel refuses user namespaces, as it does in a chroot or when SELinux says so",
            "Run the hub outside any chroot, and look for a denial in the audit log.",
        ),
        Step::Identity if rustix::process::geteuid().is_root() => found(
            "the hub is root but may not change users, which it must so that agents are not root",
            "Run it as an ordinary user, or leave it CAP_SETUID and CAP_SETGID.",
        ),
        _ => None,
    }
}

fn sysctl_fix(name: &str, value: u32) -> String {
    format!(
        "Change it, now and for later boots:\n  \
         echo '{name} = {value}' | sudo tee -a /etc/sysctl.d/60-lazaret.conf\n  \
         sudo sysctl -p /etc/sysctl.d/60-lazaret.conf"
    )
}

/// These causes need a kernel or a setting that a test cannot give itself.
#[cfg(test)]
mod tests {
    use super::*;

    const RESTRICTED: (&str, &str) = ("sys/kernel/apparmor_restrict_unprivileged_userns", "1");
    const PROFILE: &str = "self/attr/apparmor/current";

    fn fix(step: Step, errno: i32, settings: &[(&str, &str)]) -> Option<String> {
        let failure = Failure { step, errno: Some(errno), detail: String::new() };
        let setting = |path: &str| {
            settings.iter().find(|(name, _)| *name == path).map_or("", |(_, value)| value).into()
        };
        diagnose(&failure, setting).map(|(_, fix)| fix)
    }

    #[test]
    fn ubuntus_restriction_is_recognised_at_any_step() {
        let settings = [RESTRICTED, (PROFILE, "unconfined")];
        for (step, errno) in [
            (Step::Namespaces, libc::EACCES),
            (Step::Namespaces, libc::EPERM),
            (Step::Identity, libc::EPERM),
            (Step::Root, libc::EACCES),
        ] {
            assert_eq!(fix(step, errno, &settings).unwrap(), APPARMOR_FIX);
        }
        assert_eq!(fix(Step::Root, libc::ENOENT, &settings), None);
    }

    #[test]
    fn an_installed_profile_is_not_asked_for_again() {
        let settings = [RESTRICTED, (PROFILE, "lazaret (unconfined)")];
        assert_eq!(fix(Step::Root, libc::EACCES, &settings), None);
    }

    #[test]
    fn a_container_on_ubuntu_is_told_about_the_container() {
        let settings =
            [RESTRICTED, (PROFILE, "docker-default (enforce)"), ("self/status", "Seccomp:\t2")];
        assert_eq!(fix(Step::Namespaces, libc::EPERM, &settings).unwrap(), SECCOMP_FIX);
        assert_eq!(fix(Step::Root, libc::EACCES, &settings).unwrap(), CONFINED_FIX);
    }

    #[test]
    fn debians_switch_is_named() {
        let settings = [("sys/kernel/unprivileged_userns_clone", "0")];
        let fix = fix(Step::Namespaces, libc::EPERM, &settings).unwrap();
        assert!(fix.contains("kernel.unprivileged_userns_clone = 1"), "{fix}");
    }
}

//! What differs when root runs the hub, and the whole suite again as an ordinary user.

use std::os::unix::fs::chown;
use std::process::Command;

use lazaret_runtime::Enforcement;

use crate::child::{Program, output, role, unprivileged};
use crate::harness::*;

#[test]
fn the_suite_passes_for_an_ordinary_user() {
    if only_where(rig() != Rig::Firecracker, "tiers that need no root")
        || only_where(rig() != Rig::Confidential, "programs that can be moved out of root's cache")
        || skip_unless(is_root(), "root")
    {
        return;
    }
    let program = Program::copy();
    let mut suite = Command::new(&program.path);
    suite.args(["--skip", "as_root::", "--skip", "blocked::"]).stderr(std::io::stderr());
    if rig().is_vm() {
        // The hub's user makes no difference inside a machine, and each test has to boot one.
        suite.args(["not_root_on_the_host", "input_arrives", "kill_9", "leaves_nothing"]);
    }
    unprivileged(&mut suite);
    if fixtures().join("root.disk").exists() {
        // Root's cache may be closed to others. Links cost nothing where they can be made.
        let folder = program.path.parent().unwrap();
        let copy = r#"cp -al "$@" . 2>/dev/null || cp -af "$@" ."#;
        let parts = ["kernel", "root", "root.disk"].map(fixture);
        output(Command::new("sh").args(["-c", copy, "-"]).args(parts).current_dir(folder));
        suite.env(FIXTURES, folder);
        let programs = fixtures().with_file_name("programs");
        if programs.exists() {
            output(Command::new("sh").args(["-c", copy, "-"]).arg(programs).current_dir(folder));
            suite.env("PATH", format!("{}/programs/bin:/usr/bin:/bin", folder.display()));
        }
    }
    let report = output(&mut suite);
    assert!(
        report.contains("test isolation::the_agent_is_not_root_on_the_host ... ok"),
        "{report}"
    );
}

#[tokio::test]
async fn roots_limits_are_held_by_cgroups() {
    let cgroups = rustix::fs::access("/sys/fs/cgroup", rustix::fs::Access::WRITE_OK).is_ok();
    let v1 = std::path::Path::new("/sys/fs/cgroup/memory").exists();
    let own = std::fs::read_to_string("/proc/self/cgroup").unwrap();
    let divisible = v1 || own == "0::/\n" || own.contains("lazaret-hub");
    if skip_unless(is_root() && cgroups && divisible, "root and a cgroup of its own") {
        return;
    }
    let enforcement = Hub::new().sandbox(shell("true")).await.facts().enforcement;
    // A microVM's limits are held inside it.
    let v1 = v1 && !rig().is_vm();
    assert_eq!(enforcement, if v1 { Enforcement::CgroupV1 } else { Enforcement::CgroupV2 });
}

#[tokio::test]
async fn a_mount_in_another_users_home_works_and_keeps_its_modes() {
    if has_no_mounts() || skip_unless(is_root(), "root") {
        return;
    }
    let hub = Hub::new();
    hub.write("alice/tools/open", "open");
    set_mode(&hub.write("alice/tools/closed", "closed"), 0o660);
    chown(hub.path("alice"), Some(4321), Some(4321)).unwrap();
    set_mode(&hub.path("alice"), 0o700);
    let tools = hub.path("alice/tools");
    let mut spec = shell(&format!("cat {}/*", tools.display()));
    spec.mounts = vec![tools.clone()];
    let task = hub.run(spec.clone()).await;
    assert_eq!(task.stdout, "open");
    assert!(task.stderr.contains("closed: Permission denied"), "{task:?}");

    set_mode(&tools, 0o700);
    let refusal = hub.refusal(spec).await;
    assert!(refusal.contains(&format!("chmod o+rX {}", tools.display())), "{refusal}");
}

#[tokio::test]
async fn hiding_a_file_does_not_open_the_closed_folder_around_it() {
    if has_no_mounts() || skip_unless(is_root(), "root") {
        return;
    }
    let hub = Hub::new();
    hub.write("data/private/other.key", "secret");
    let hidden = hub.write("data/private/tls.key", "secret");
    set_mode(&hub.path("data/private"), 0o700);
    let mut spec = shell(&format!("find {} -type f", hub.path("data").display()));
    (spec.mounts, spec.hidden) = (vec![hub.path("data")], vec![hidden]);
    assert_eq!(hub.run(spec).await.success(), "");
}

#[test]
fn root_with_no_other_user_to_be_is_refused() {
    if is_another_tier() || skip_unless(is_root(), "root") || lacks("unshare") {
        return;
    }
    for mapping in ["--map-user=0", "--map-user=1000"] {
        let mut unshare = Command::new("unshare");
        unshare.args([mapping, "--map-group=0"]).arg(std::env::current_exe().unwrap());
        let report = output(unshare.args(role("doctor")));
        assert!(report.contains("sandbox_blocked: the hub is the host's root"), "{report}");
    }
}

#[test]
fn sandboxes_start_on_unusual_hosts() {
    if is_another_tier() || skip_unless(is_root(), "root") || lacks("unshare") || lacks("setpriv") {
        return;
    }
    for script in [
        r#"mount -o remount,bind,noatime /proc && exec "$@""#,
        r#"mount -o remount,bind,strictatime,nodiratime /proc && exec "$@""#,
        // As root is in a container.
        r#"exec setpriv --bounding-set -sys_admin "$@""#,
    ] {
        let mut unshare = Command::new("unshare");
        unshare.args(["--mount", "sh", "-c", script, "-"]).arg(std::env::current_exe().unwrap());
        let report = output(unshare.args(role("doctor")));
        assert!(report.contains("process tier Ok"), "{script}: {report}");
    }
}

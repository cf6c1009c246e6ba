//! What only virtual machines have: a hypervisor to confine, snapshots, and limits of their own.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::time::Instant;

use lazaret_runtime::{Mode, Outcome, Root, Spec};

use crate::harness::*;

#[track_caller]
fn is_no_machine() -> bool {
    only_where(rig().tier() == lazaret_runtime::Tier::Microvm, "microVMs")
}

fn snapshots(hub: &Hub) -> Vec<PathBuf> {
    let shelf = fs::read_dir(hub.path("site/state/snapshots")).unwrap();
    shelf.map(|entry| entry.unwrap().path()).collect()
}

async fn nothing_is_left(hub: Hub) {
    let footprint = footprint(&hub.path("site/state"));
    hub.runtime.close().await;
    eventually("all is removed", || footprint.iter().all(|path| !path.exists())).await;
    assert!(!has_mounts_in(hub.home.path()));
}

#[tokio::test]
async fn the_hypervisor_is_confined_and_the_machine_has_only_what_it_was_given() {
    if is_no_machine() || skip_unless(is_root(), "root") {
        return;
    }
    let hub = Hub::new();
    let mut spec = shell(
        "nproc; grep -c ' vd[a-z]$' /proc/partitions; ls /proc/bus/pci | grep -vc devices; sleep 1000",
    );
    spec.limits.cpus = Some(2);
    let (filtered, sandbox) = (spec.microvm.seccomp, hub.sandbox(spec).await);
    let marked = rig() == Rig::Qemu || !filtered;
    assert_eq!(sandbox.facts().no_boundary.is_some(), marked);
    let (mut run, mut said) =
        (sandbox.run(Default::default(), std::sync::Arc::new(NoEgress)), Vec::new());
    while said.len() < 6 {
        match run.next().await.unwrap() {
            lazaret_runtime::Event::Stdout(bytes) => said.extend(bytes),
            other => panic!("{other:?}"),
        }
    }
    assert_eq!(String::from_utf8(said).unwrap(), "2\n2\n0\n");

    let hypervisor = hub.watch().until(1).await[0][1];
    for field in ["Uid", "Gid", "Groups"] {
        assert!(
            status(hypervisor, field).unwrap().split_whitespace().all(|id| id != "0"),
            "{field}"
        );
    }
    assert_eq!(status(hypervisor, "CapEff").unwrap(), "0".repeat(16));
    assert_eq!(status(hypervisor, "Seccomp").unwrap(), "2");
    for kind in ["ipc", "net", "pid"] {
        let namespace = |pid: &str| fs::read_link(format!("/proc/{pid}/ns/{kind}")).unwrap();
        assert_ne!(namespace(&hypervisor.to_string()), namespace("self"));
    }
    assert!(fs::read_to_string(format!("/proc/{hypervisor}/cgroup")).unwrap().contains("lazaret-"));
    let root = PathBuf::from(format!("/proc/{hypervisor}/root"));
    assert!(
        !root.join(hub.home.path().strip_prefix("/").unwrap()).exists()
            && !root.join("etc/passwd").exists()
    );
    assert_eq!((root.metadata().unwrap().uid(), root.metadata().unwrap().mode() & 0o22), (0, 0));
    let quotas = footprint(&hub.path("site/state"))
        .into_iter()
        .flat_map(|place| fs::read_dir(place).unwrap());
    let quotas = quotas.flat_map(|child| {
        ["cpu.max", "cpu.cfs_quota_us"]
            .map(|file| fs::read_to_string(child.as_ref().unwrap().path().join(file)))
    });
    assert!(quotas.flatten().any(|quota| quota.starts_with("250000")));
}

#[tokio::test]
async fn the_kernel_can_patch_code_that_another_processor_is_running() {
    if is_no_machine() {
        return;
    }
    // The kernel rewrites its packet path whenever the last socket stops, or the first starts, to
    // ask for timestamps. It does the like at each boot.
    let script = "
import os, socket, time
SO_TIMESTAMP = 29
if os.fork() == 0:
    os.sched_setaffinity(0, {1})
    busy = socket.socket(type=socket.SOCK_DGRAM)
    busy.bind(('127.0.0.1', 0))
    busy.connect(busy.getsockname())
    while True: busy.send(b'x'); busy.recv(1)
os.sched_setaffinity(0, {0})
for _ in range(300):
    with socket.socket(type=socket.SOCK_DGRAM) as asking:
        asking.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMP, 1)
        time.sleep(0.002)
    time.sleep(0.002)
print('alive')";
    let mut spec = python(script);
    spec.limits.cpus = Some(2);
    assert_eq!(run(spec).await.success(), "alive");
}

#[tokio::test]
async fn a_snapshot_is_kept_until_something_that_it_depends_on_changes() {
    if is_no_machine() {
        return;
    }
    let (hub, outside) = (Hub::new(), private_folder("/tmp"));
    set_mode(outside.path(), 0o755);
    let mut spec = shell("cat /proc/sys/kernel/random/boot_id >/tmp/boot; cat - /tmp/boot");
    (spec.mode, spec.snapshot, spec.limits.memory) =
        (Mode::Command { prestart: true }, true, 32 << 20);
    let boot = async |spec: &Spec| hub.run(spec.clone()).await.success().to_owned();
    let first = boot(&spec).await;
    assert_eq!(boot(&spec).await, first);

    // No clone can write to the memory that the next one starts from.
    if rig() == Rig::Qemu && is_root() {
        let _clone = hub.sandbox(spec.clone()).await;
        let hypervisor = hub.watch().until(1).await[0][1];
        let memory = File::options().write(true).open(format!("/proc/{hypervisor}/fd/6")).unwrap();
        assert!(memory.write_all_at(b"x", 0).is_err());
    }
    let state = snapshots(&hub).remove(0).join("state");
    assert_eq!(
        (state.metadata().unwrap().mode() & 0o22, state.metadata().unwrap().uid()),
        (0, rustix::process::geteuid().as_raw())
    );

    fs::remove_file(&state).unwrap();
    fs::write(state, "damaged").unwrap();
    assert_ne!(boot(&spec).await, first);
    assert_eq!(snapshots(&hub).len(), 1);

    spec.image.as_mut().unwrap().digest = "sha256:another".into();
    hub.pool(spec.clone(), 0).await;
    assert_eq!(snapshots(&hub).len(), 2);

    let name = if rig() == Rig::Qemu { "qemu-system-x86_64" } else { "firecracker" };
    let upgraded = outside.path().join("bin").join(name);
    // QEMU looks for its modules and firmware beside its own folder.
    let script = r#"old=$(command -v "$0") && install -D "$old" "$1" && [ "$0" = firecracker ] ||
        for part in lib/x86_64-linux-gnu share/qemu share/seabios; do
            case $old in
                /usr/bin/*) ln -sfn "/usr/${part%/*}" "${1%/bin/*}/${part%/*}" ;;
                *) mkdir -p "${1%/bin/*}/$part" && cp -r "${old%/bin/*}/$part/." "${1%/bin/*}/$part" ;;
            esac || exit
        done"#;
    crate::child::output(
        std::process::Command::new("sh").args(["-c", script, name]).arg(&upgraded),
    );
    spec.microvm.program = Some(upgraded);
    hub.pool(spec.clone(), 0).await;
    assert_eq!(snapshots(&hub).len(), 3);

    let kernel = spec.microvm.kernel.replace(hub.path("kernel")).unwrap();
    crate::child::output(
        std::process::Command::new("cp").arg("-r").args([&kernel, &hub.path("kernel")]),
    );
    // The padding in an ELF file's identification.
    let vmlinux = File::options().write(true).open(hub.path("kernel/vmlinux")).unwrap();
    vmlinux.write_all_at(&[1], 15).unwrap();
    hub.pool(spec, 0).await;
    assert_eq!(snapshots(&hub).len(), 4);
}

#[tokio::test]
async fn a_server_that_does_not_start_is_not_saved_and_shows_why() {
    if is_no_machine() {
        return;
    }
    let hub = Hub::new();
    let mut spec = shell("echo bad flag >&2; exit 2");
    (spec.mode, spec.snapshot) = (Mode::Server, true);
    let server = hub.sandbox(spec).await.serve(std::sync::Arc::new(NoEgress)).unwrap();
    assert_eq!(server.output().await, Some(lazaret_runtime::Event::Stderr("bad flag\n".into())));
    assert_eq!((server.ended().await, snapshots(&hub)), (Outcome::Exited(2), Vec::new()));
}

#[tokio::test]
async fn reading_the_disk_is_held_to_its_rate() {
    if is_no_machine() {
        return;
    }
    let hub = Hub::new();
    let mut seed = 1_u32;
    let noise = (0..12 << 20).map(|_| {
        seed = seed.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        (seed >> 24) as u8
    });
    fs::write(hub.write("code/noise", ""), noise.collect::<Vec<_>>()).unwrap();
    let mut spec = shell("cat noise >/dev/null");
    (spec.files, spec.limits.io) = (Some(hub.path("code")), Some(1 << 20));
    let sandbox = hub.sandbox(spec).await;
    let start = Instant::now();
    finish(sandbox.run(Default::default(), std::sync::Arc::new(NoEgress))).await.success();
    // A slow host can only make this longer.
    assert!(start.elapsed().as_secs() >= 10, "{:?}", start.elapsed());
}

#[tokio::test]
async fn a_failure_at_each_step_is_named_and_leaves_nothing() {
    if is_no_machine() {
        return;
    }
    let (hub, outside) = (Hub::new(), private_folder("/tmp"));
    let refusal = async |change: &dyn Fn(&mut Spec)| {
        let mut spec = shell("true");
        change(&mut spec);
        hub.refusal(spec).await
    };
    // A hypervisor's own user must be able to run it.
    set_mode(outside.path(), 0o755);
    let program = |name: &str, script: &str| {
        let (text, path) = (
            format!("#!/bin/sh\n[ $1 = --version ] && exec echo Firecracker v1.16.1\n{script}\n"),
            outside.path().join(name),
        );
        crate::child::output(
            std::process::Command::new("install").args([&hub.write(name, &text), &path]),
        );
        move |spec: &mut Spec| match rig() {
            Rig::Qemu => spec.microvm.program = Some(path.clone()),
            _ => spec.microvm.jailer = Some(path.clone()),
        }
    };
    let mut named = vec![
        (refusal(&|spec| spec.image = None).await, "need an `image`"),
        (refusal(&|spec| spec.microvm.kernel = None).await, "lazaret image kernel"),
        (
            refusal(&|spec| spec.microvm.program = Some("/absent".into())).await,
            "/absent is not an executable",
        ),
        (
            refusal(&program("exits", "printf 'no \\033[31mroom\\n' >&2; exit 1")).await,
            "stopped\nno ?[31mroom",
        ),
        (refusal(&|spec| spec.workdir = Some("/absent".into())).await, "cannot start in /absent"),
    ];
    let damaged = hub.write("damaged.disk", &"x".repeat(8192));
    let with_it =
        |spec: &mut Spec| spec.image = Some(Root::new("sha256:0", test_root().tree, &damaged));
    named.push((refusal(&with_it).await, "cannot mount /dev/vda"));
    if rig() == Rig::Qemu {
        named.push((
            refusal(&program("floods", "yes & exec cat /dev/zero >&3")).await,
            "cannot start QEMU's machine",
        ));
        let garbage = "echo '{\"id\":1,\"return\":{}}' >&3; exec cat /dev/urandom >&4";
        named.push((refusal(&program("babbles", garbage)).await, "cannot reach the machine"));
    } else if !shell("true").microvm.seccomp {
        named.push((refusal(&|spec| spec.microvm.seccomp = true).await, "no seccomp filter"));
    }
    for (refusal, words) in named {
        assert!(refusal.contains(words), "{refusal}");
    }
    nothing_is_left(hub).await;
}

#[tokio::test]
async fn a_commands_machine_goes_on_after_each_save() {
    if is_no_machine() {
        return;
    }
    let hub = Hub::new();
    let mut spec = shell("true");
    spec.limits.memory = 16 << 20;
    let server = hub.sandbox(spec).await.serve(std::sync::Arc::new(NoEgress)).unwrap();
    // The first save must wait for this, and not cut it short.
    let command = ["sh", "-c", "sleep 1; echo done"].map(String::from);
    let running = server.exec(command.into(), "".into()).await.unwrap();
    for name in ["one", "two"] {
        server.save(&hub.path(name)).await.unwrap();
    }
    assert_eq!(finish(running).await.success(), "done");
    server.manifest().await.unwrap();
}

#[tokio::test]
async fn an_images_etc_cannot_fill_the_disk() {
    let hub = Hub::new();
    let large = hub.write("tree/etc/large", "");
    File::options().write(true).open(large).unwrap().set_len(257 << 20).unwrap();
    let mut spec = shell("true");
    spec.image = Some(Root::new("sha256:0", hub.path("tree"), hub.path("disk")));
    let refusal = hub.refusal(spec).await;
    assert!(refusal.contains("/etc: the image's holds more than 256 MiB"), "{refusal}");
}

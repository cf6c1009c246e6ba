//! What can be done with a sandbox that lasts: more commands, files, saving and restoring.

use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use lazaret_runtime::{
    ChangeKind, Error, Input, Limit, Mode, Outcome, Pool, Sandbox, Saved, Server,
};
use tokio::io::AsyncReadExt;

use crate::harness::*;

/// Tells each connection its number, and what was in `/tmp/note` when the program started.
const COUNTER: &str = "
import os, socket
note = open('/tmp/note').read() if os.path.exists('/tmp/note') else 'none'
server = socket.create_server(('127.0.0.1', int(os.environ['PORT'])))
for count in range(1, 1000):
    with server.accept()[0] as connection:
        if connection.recv(1): connection.sendall(f'{count} {note}'.encode())";

/// Less to write each time that a machine is saved.
const SMALL: u64 = 48 << 20;

fn held(sandbox: Sandbox) -> Server {
    sandbox.serve(Arc::new(NoEgress)).unwrap()
}

async fn exec(server: &Server, script: &str, stdin: &'static str) -> Transcript {
    finish(server.exec(["sh", "-c", script].map(String::from).into(), stdin.into()).await.unwrap())
        .await
}

async fn sh(server: &Server, script: &str) -> String {
    exec(server, script, "").await.success().into()
}

async fn count(server: &Server) -> (u32, String) {
    let (mut stream, mut answer) = (server.connect().await.unwrap(), String::new());
    tokio::io::AsyncWriteExt::write_all(&mut stream, b"?").await.unwrap();
    stream.read_to_string(&mut answer).await.unwrap();
    let (count, note) = answer.split_once(' ').unwrap();
    (count.parse().unwrap(), note.into())
}

fn names(tar: &Path) -> Vec<String> {
    let mut archive = tar::Archive::new(File::open(tar).unwrap());
    archive
        .entries()
        .unwrap()
        .map(|entry| entry.unwrap().path().unwrap().display().to_string())
        .collect()
}

async fn counter_pool(hub: &Hub) -> Pool {
    let mut spec = python(COUNTER);
    (spec.mode, spec.snapshot, spec.limits.memory) = (Mode::Server, true, SMALL);
    hub.pool(spec, 0).await
}

#[tokio::test]
async fn an_operators_command_is_confined_and_bounded_as_the_agents_is() {
    if is_sealed() {
        return;
    }
    let hub = Hub::new();
    let mut spec = shell("touch /tmp/started");
    spec.limits.output = 1000;
    let server = held(hub.sandbox(spec).await);
    let task = exec(&server, "cat; id -u; touch /usr/x; exit 3", "in ").await;
    assert_eq!((task.stdout.as_str(), &task.outcome), ("in 1000\n", &Outcome::Exited(3)));
    assert!(task.stderr.contains("/usr/x"), "{task:?}");

    // What it leaves in the background goes on, and does not keep it from ending.
    let background = sh(&server, "sleep 1000 & echo $!").await;
    let flood = exec(&server, "echo $$ >/tmp/flood; while :; do echo words; done", "").await;
    assert_eq!(flood.outcome, Outcome::LimitExceeded(Limit::Output(1000)));
    let script = format!(
        "while [ -e /proc/$(cat /tmp/flood) ]; do sleep 0.1; done; cat /proc/{background}/comm; cd /tmp; ls"
    );
    assert_eq!(sh(&server, &script).await, "sleep\nflood");

    let running = server.exec(vec!["sleep".into(), "1000".into()], "".into()).await.unwrap();
    server.kill();
    assert_eq!(finish(running).await.outcome, Outcome::Killed);
    assert_eq!(server.ended().await, Outcome::Killed);
}

#[tokio::test]
async fn files_are_copied_both_ways_and_only_into_the_workspace() {
    if is_sealed() {
        return;
    }
    let hub = Hub::new();
    let mut spec = shell("true");
    spec.limits.disk = 4 << 20;
    let (server, tar) = (held(hub.sandbox(spec).await), hub.path("files.tar"));
    let script = "mkdir -p /tmp/a/b; cd /tmp/a; seq 30000 >b/long; ln -s /etc link; mkfifo pipe";
    sh(&server, script).await;
    server.export("/tmp/a", &tar).await.unwrap();
    assert_eq!(names(&tar), ["a", "a/b", "a/b/long", "a/link"]);
    server.import("/out/new", &tar).await.unwrap();
    assert_eq!(sh(&server, "cd /out/new/a; tail -1 b/long; readlink link").await, "30000\n/etc");

    let refusal = server.import("/usr", &tar).await.unwrap_err().to_string();
    assert!(refusal.contains("cannot write /usr/a"), "{refusal}");
    let refusal = server.export("/tmp/absent", &tar).await.unwrap_err().to_string();
    assert!(refusal.contains("/tmp/absent: No such file") && !tar.exists(), "{refusal}");

    // A save that fails leaves no folder, and the sandbox at work.
    sh(&server, "truncate -s 1G /tmp/sparse; (while sleep 0.05; do touch /tmp/tick; done) >/dev/null 2>&1 &").await;
    let refusal = server.save(&hub.path("saved")).await.unwrap_err().to_string();
    assert!(refusal.contains("limits.disk") && !hub.path("saved").exists(), "{refusal}");
    sh(&server, "rm -f /tmp/tick; until [ -e /tmp/tick ]; do sleep 0.05; done").await;
}

#[tokio::test]
async fn files_survive_five_pauses_and_so_does_memory_where_the_tier_has_it() {
    if is_sealed() || lacks("python3") {
        return;
    }
    let hub = Hub::new();
    let pool = counter_pool(&hub).await;
    assert_eq!(pool.saves_memory(), rig().is_vm());
    let mut server = held(pool.take().await.unwrap());
    let odd = r"cd /tmp; printf kept >note; seq 50000 >/out/long; ln /out/long /out/twin; ln -s note link
                mkdir shut; echo x >shut/x; chmod 0 shut/x shut; touch /dev/shm/empty $(printf '/in/\377\033')";
    sh(&server, odd).await;
    let (first, _) = count(&server).await;
    for cycle in 1..=5 {
        sh(&server, &format!("echo {cycle} >>/tmp/cycles")).await;
        let (before, folder) = (server.manifest().await.unwrap(), hub.path("paused"));
        server.save(&folder).await.unwrap();
        drop(server);
        let saved = Saved::open(&folder).unwrap();
        assert_eq!((saved.has_memory(), saved.manifest()), (rig().is_vm(), &before));
        server = held(pool.restore(&saved).await.unwrap());
        fs::remove_dir_all(folder).unwrap();
        assert_eq!(server.manifest().await.unwrap(), before);
        let expected = if rig().is_vm() { (first + cycle, "none") } else { (1, "kept") };
        assert_eq!(count(&server).await, (expected.0, expected.1.into()));
    }
    let script =
        "xargs </tmp/cycles; find /out/twin -printf '%n\\n'; find /tmp/shut -prune -printf %m";
    assert_eq!(sh(&server, script).await, "1 2 3 4 5\n2\n0");
}

#[tokio::test]
async fn a_fork_and_its_original_go_their_own_ways() {
    if is_sealed() || lacks("python3") {
        return;
    }
    let hub = Hub::new();
    let pool = counter_pool(&hub).await;
    let original = held(pool.take().await.unwrap());
    sh(&original, "cd /tmp; printf both >note; touch gone mode same").await;
    let (first, _) = count(&original).await;
    let saved = original.save(&hub.path("one")).await.unwrap();
    let fork = held(pool.restore(&saved).await.unwrap());
    sh(&fork, "cd /tmp; printf fork >note; rm gone; chmod +x mode; touch same 'a\nb'").await;

    let changes = fork.manifest().await.unwrap().changes_since(saved.manifest());
    let changes: Vec<_> =
        changes.iter().map(|change| (change.path.as_str(), change.kind)).collect();
    let [added, changed, removed] = [ChangeKind::Added, ChangeKind::Changed, ChangeKind::Removed];
    assert_eq!(
        changes,
        [
            (r"/tmp/a\nb", added),
            ("/tmp/gone", removed),
            ("/tmp/mode", changed),
            ("/tmp/note", changed)
        ]
    );
    // The original is paused and resumed in place each time, and must still take connections.
    for (turn, name) in (1..).zip(["two", "three"]) {
        assert_eq!(count(&original).await.0, first + turn);
        assert_eq!(original.save(&hub.path(name)).await.unwrap().manifest(), saved.manifest());
    }
    assert_eq!(count(&original).await.0, first + 3);

    let mut changed = python(COUNTER);
    (changed.mode, changed.limits.memory) = (Mode::Server, SMALL);
    changed.env.insert("NEW".into(), "1".into());
    let changed = hub.pool(changed, 0).await;
    assert_eq!(matches!(changed.restore(&saved).await, Err(Error::Stale)), rig().is_vm());
    assert_eq!(
        count(&held(changed.restore_files(&saved).await.unwrap())).await,
        (1, "both".into())
    );
}

#[tokio::test]
async fn two_clones_give_different_random_bytes_and_a_correct_date() {
    let hub = Hub::new();
    let mut spec = shell("echo early; cat; od -An -N16 -tx8 /dev/urandom; date +%s");
    (spec.mode, spec.snapshot) = (Mode::Command { prestart: true }, true);
    spec.limits.memory = SMALL;
    let pool = hub.pool(spec, 0).await;
    let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
    // A clock that went on from the snapshot must be too far behind to pass.
    let taken = now();
    eventually("the snapshot is old", || !rig().is_vm() || now() > taken + 3).await;

    let mut random = Vec::new();
    for _ in 0..2 {
        let before = now();
        let task = finish(start(&pool).await).await;
        let [early, bytes, date] = task.success().lines().collect::<Vec<_>>()[..] else {
            panic!("{task:?}")
        };
        assert_eq!(early, "early");
        assert!((before - 1..=now() + 1).contains(&date.parse().unwrap()), "{date} after {before}");
        random.push(bytes.to_owned());
    }
    assert_ne!(random[0], random[1]);
}

#[tokio::test]
async fn usage_is_measured_from_outside() {
    if lacks("python3") {
        return;
    }
    let script = "import time\nheld = b'x' * (64 << 20)\nstart = time.process_time()\nwhile time.process_time() < start + 0.5: pass";
    let hub = Hub::new();
    let mut run = hub.start(python(script)).await;
    while run.next().await.is_some() {}
    let usage = run.usage().unwrap();
    // An emulated processor is charged for time that the host gave to others.
    assert!(usage.cpu.as_millis() >= 100 && usage.peak_memory >= 64 << 20, "{usage:?}");
    assert!(usage.peak_memory < 1 << 30 && (usage.read > Some(0) || !is_root()), "{usage:?}");
}

#[tokio::test]
async fn a_setup_gives_what_it_changed_as_a_layer() {
    if lacks_the_test_root() {
        return;
    }
    let hub = Hub::new();
    let mut spec = shell(
        "mkdir /opt-new; echo 1 >/opt-new/file; ln /opt-new/file /opt-new/twin; rm /usr/bin/seq
         echo >>/etc/hosts; touch /tmp/x /out/x; ! touch /agent/x",
    );
    (spec.mode, spec.image, spec.files) =
        (Mode::Setup, Some(test_root()), hub.write("code/main", "").parent().map(Into::into));
    (spec.limits.disk, spec.limits.memory) = (400 << 20, 512 << 20);
    let layer = hub.path("layer.tar");
    finish(hub.sandbox(spec).await.set_up(layer.clone(), Arc::new(NoEgress))).await.success();
    assert_eq!(
        names(&layer),
        ["usr/bin/.wh.seq", "etc/hosts", "opt-new", "opt-new/file", "opt-new/twin", "usr/bin"]
    );
    assert!(test_root().tree.join("usr/bin/seq").exists());
}

#[tokio::test]
async fn a_launch_that_is_cut_short_at_any_step_leaves_nothing() {
    let hub = Hub::new();
    let mut spec = shell("true");
    (spec.snapshot, spec.limits.memory) = (true, SMALL);
    let (pool, state) = (hub.pool(spec, 0).await, hub.path("site/state"));
    let inside = || {
        let places =
            footprint(&state).into_iter().flat_map(|place| fs::read_dir(place).unwrap().flatten());
        places.filter(|entry| entry.path().is_dir()).count()
    };
    // All that a pool keeps for itself is one folder.
    eventually("the first sandbox is gone", || inside() == 1).await;
    // Each attempt is polled once more than the last, until one gets through.
    for steps in (1..).scan(0, |steps, _| {
        *steps += 1 + *steps / 4;
        Some(*steps)
    }) {
        let (mut launch, mut left) = (Box::pin(pool.take()), steps);
        let launched = std::future::poll_fn(|context| match launch.as_mut().poll(context) {
            std::task::Poll::Pending if left > 1 => {
                left -= 1;
                std::task::Poll::Pending
            }
            other => std::task::Poll::Ready(other),
        });
        let std::task::Poll::Ready(sandbox) = launched.await else { continue };
        finish(sandbox.unwrap().run(Input::default(), Arc::new(NoEgress))).await.success();
        break;
    }
    // A cgroup cannot be removed while it holds a process.
    eventually("nothing is left", || inside() == 1).await;
    assert!(!has_mounts_in(hub.home.path()));
}

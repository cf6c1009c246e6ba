//! The pool, and what is left on the host when sandboxes, runtimes and hubs end.

use std::collections::HashSet;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use lazaret_runtime::{Mode, Outcome, Runtime, Status, diagnose};
use rustix::process::{Pid, Signal, kill_process};

use crate::child::{AT_WORK, output, role};
use crate::harness::*;

/// Signals the guest or, where that is no process of the host's, all that the warden has started.
fn signal(sandbox: &[i32], signal: Signal) {
    let send = |pid: &i32| kill_process(Pid::from_raw(*pid).unwrap(), signal);
    if rig().shares_the_kernel() {
        send(&sandbox[0]).unwrap();
    } else {
        // Some may go with the first.
        assert!(sandbox[1..].iter().flat_map(send).count() > 0);
    }
}

fn prestarted(marker: &str) -> lazaret_runtime::Spec {
    let mut spec = command(&["sleep", marker]);
    spec.mode = Mode::Command { prestart: true };
    spec
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pool_refills_and_serves_more_than_it_holds() {
    let hub = Hub::new();
    let (size, tasks) = if rig().is_vm() { (2, 3) } else { (3, 12) };
    let pool = hub.pool(shell("echo ran"), size).await;
    eventually("the pool is full", || pool.ready() == size).await;
    let (mut ids, mut runs) = (HashSet::new(), Vec::new());
    if !rig().is_vm() {
        let apart = pool.launch().await.unwrap();
        assert_eq!(pool.ready(), size);
        ids.insert(apart.facts().id.clone());
        runs.push(apart.run(Default::default(), std::sync::Arc::new(NoEgress)));
    }
    for _ in 0..tasks {
        let sandbox = pool.take().await.unwrap();
        assert!(ids.insert(sandbox.facts().id.clone()));
        runs.push(sandbox.run(Default::default(), std::sync::Arc::new(NoEgress)));
    }
    for run in runs {
        assert_eq!(finish(run).await.success(), "ran");
    }
    eventually("the pool is full again", || pool.ready() == size).await;
}

#[tokio::test]
async fn a_dead_warm_sandbox_is_skipped_and_replaced() {
    let hub = Hub::new();
    let watch = hub.watch();
    let mut spec = shell(&format!("sleep {} & cat; echo ran", watch.marker));
    spec.mode = Mode::Command { prestart: true };
    let pool = hub.pool(spec, 1).await;
    eventually("the pool is full", || pool.ready() == 1).await;
    signal(&watch.until(1).await[0], Signal::KILL);
    eventually("the pool has noticed", || pool.ready() == 0).await;
    assert_eq!(finish(start(&pool).await).await.success(), "ran");
    eventually("the pool is full again", || pool.ready() == 1).await;
}

#[tokio::test]
async fn a_guest_that_dies_faults_its_task() {
    let hub = Hub::new();
    let watch = hub.watch();
    let run = hub.start(command(&["sleep", &watch.marker])).await;
    signal(&watch.until(1).await[0], Signal::KILL);
    assert!(matches!(finish(run).await.outcome, Outcome::Fault(_)));
}

#[tokio::test]
async fn dropping_a_run_a_pool_and_the_runtime_leaves_nothing() {
    let hub = Hub::new();
    let watch = hub.watch();
    let pool = hub.pool(prestarted(&watch.marker), 2).await;
    let run = start(&pool).await;
    eventually("the pool is full", || pool.ready() == 2).await;
    let sandboxes = watch.until(3).await;
    let footprint = footprint(&hub.path("site/state"));
    // Stopped, a guest cannot leave by itself.
    sandboxes.iter().for_each(|sandbox| signal(sandbox, Signal::STOP));

    drop(run);
    watch.until(2).await;
    drop(pool);
    hub.runtime.close().await;
    assert!(sandboxes.iter().all(|sandbox| status(sandbox[0], "State").is_none()));
    assert!(!sandboxes.concat().into_iter().any(is_running), "{sandboxes:?}");
    assert!(!has_mounts_in(hub.home.path()));
    assert!(footprint.iter().all(|path| !path.exists()), "{footprint:?}");
}

#[tokio::test]
async fn after_kill_9_nothing_is_left() {
    let (state, marker) = (private_folder("/tmp"), marker());
    let mut hub = Command::new(std::env::current_exe().unwrap())
        .args(role("hub"))
        .env("STATE", state.path())
        .env("MARKER", &marker)
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(hub.stdout.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().contains(AT_WORK)));
    let watch = Watch::new(hub.id(), state.path(), &marker);
    let processes = watch.until(2).await.concat();
    let footprint = footprint(state.path());

    // Neither a second runtime of the folder nor one of a copy of it touches a live hub.
    let copy = private_folder("/tmp");
    let folders = r#"find sandboxes -maxdepth 2 -name cgroups -exec cp -a --parents {} "$1" ';'"#;
    output(
        Command::new("sh").args(["-c", folders, "-"]).arg(copy.path()).current_dir(state.path()),
    );
    assert_eq!(crate::host::footprint(copy.path()).len(), footprint.len());
    let open = async |state: &Path| Runtime::open(state).unwrap().close().await;
    open(state.path()).await;
    open(copy.path()).await;
    assert_eq!(watch.sandboxes().len(), 2);

    hub.kill().unwrap();
    hub.wait().unwrap();
    until_gone(&processes).await;
    assert!(!has_mounts_in(state.path()));

    eventually("the janitor has tidied up", || footprint.iter().all(|path| !path.exists())).await;
}

#[test]
fn a_sandbox_outlives_the_thread_that_launched_it() {
    let tokio = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .thread_keep_alive(std::time::Duration::from_millis(1))
        .build()
        .unwrap();
    assert_eq!(tokio.block_on(run(shell("sleep 0.3; echo alive"))).success(), "alive");
}

#[tokio::test]
async fn the_guest_is_small() {
    if only_where(rig().shares_the_kernel(), "the guest as a process of the host") {
        return;
    }
    let (hub, marker) = (Hub::new(), marker());
    let _pool = hub.pool(prestarted(&marker), 1).await;
    let resident = status(parent(sleeper(&marker).await), "VmRSS").unwrap();
    assert!(resident.trim_end_matches(" kB").parse::<u32>().unwrap() < 2048, "{resident}");
}

#[tokio::test]
async fn the_diagnosis_calls_a_sampled_limit_approximate() {
    if is_another_tier() {
        return;
    }
    let hub = Hub::new();
    let facts = hub.sandbox(shell("true")).await.facts().clone();
    let checks = diagnose(&hub.path("site/state")).await;
    assert_eq!((checks[0].name, checks[0].status), ("process tier", Status::Ok));
    let sampled = facts.enforcement == lazaret_runtime::Enforcement::Sampled;
    assert_eq!(checks[1].detail.contains("approximate"), sampled);
    assert_eq!(checks[1].status, if sampled { Status::Warning } else { Status::Ok });
}

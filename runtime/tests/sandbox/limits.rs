//! Each limit ends the task and is named. Every workload here ends by itself if its limit fails.

use std::sync::Arc;

use lazaret_runtime::{Input, Limit, Outcome};

use crate::harness::*;

const MIB: u64 = 1 << 20;

#[track_caller]
fn assert_stopped(task: &Transcript, limit: Limit, words: &str) {
    assert_eq!(task.outcome, Outcome::LimitExceeded(limit), "{}", task.stderr);
    assert!(task.outcome.to_string().contains(words), "{}", task.outcome);
}

#[tokio::test]
async fn time_holds_even_if_nobody_polls_the_run() {
    let (hub, limit) = (Hub::new(), rig().patience(2));
    let watch = hub.watch();
    let mut spec = shell(&format!("trap '' TERM; sleep {}", watch.marker));
    spec.limits.timeout = limit;
    let run = hub.start(spec).await;
    until_gone(&watch.until(1).await.concat()).await;
    assert_stopped(&finish(run).await, Limit::Time(limit), &format!("time limit of {limit:?}"));
}

#[tokio::test]
async fn memory_holds_for_private_and_shared_pages_and_for_children() {
    if lacks("python3") {
        return;
    }
    for script in [
        "held = b'x' * (256 << 20)",
        "held = mmap.mmap(-1, 256 << 20)\nfor _ in range(256): held.write(b'x' * (1 << 20))",
        "if os.fork() == 0: held = b'x' * (256 << 20)",
        "os.fork(); os.fork(); held = b'x' * (40 << 20)",
        "import ctypes, threading
def hold(): time.sleep(0.3); held = b'x' * (256 << 20); time.sleep(wait); os._exit(0)
threading.Thread(target=hold).start(); ctypes.CDLL(None).pthread_exit(None)",
    ] {
        let wait = rig().patience(20).as_secs();
        let mut spec =
            python(&format!("import mmap, os, time; wait = {wait}\n{script}\ntime.sleep(wait)"));
        spec.limits.memory = 64 * MIB;
        assert_stopped(&run(spec).await, Limit::Memory(64 * MIB), "memory limit of 64 MiB");
    }
}

#[tokio::test]
async fn pages_that_forks_share_count_once() {
    if lacks("python3") {
        return;
    }
    let script = "import os, time; held = b'x' * (40 << 20); os.fork(); os.fork(); time.sleep(0.5)";
    let mut spec = python(script);
    spec.limits.memory = 128 * MIB;
    run(spec).await.success();
}

#[tokio::test]
async fn node_starts_under_a_small_memory_limit() {
    if lacks("node") {
        return;
    }
    let mut spec = command(&["node", "-p", "6 * 7"]);
    spec.limits.memory = 128 * MIB;
    assert_eq!(run(spec).await.success(), "42");
}

#[tokio::test]
async fn processes_hold() {
    let mut spec = shell("i=0; while [ $i -lt 100 ]; do sleep 60 & i=$((i + 1)); echo $i; done");
    spec.limits.processes = 16;
    let task = run(spec).await;
    assert_stopped(&task, Limit::Processes(16), "process limit of 16");
    assert!(task.stdout.lines().count() < 16 + 8, "{}", task.stdout);

    let mut within = shell("sleep 0.2 & sleep 0.2 & wait");
    within.limits.processes = 3;
    run(within).await.success();
}

#[tokio::test]
async fn disk_holds_across_the_writable_folders() {
    let hub = Hub::new();
    let limited = |script| {
        let mut spec = shell(script);
        spec.limits.disk = 4 * MIB;
        spec
    };
    for script in [
        "head -c 32M /dev/zero >/tmp/x",
        "for f in /tmp /in /out /dev/shm; do head -c 1200K /dev/zero >$f/x; done; sleep 20",
        "seq 20000 | xargs touch 2>/dev/null",
    ] {
        assert_stopped(
            &hub.run(limited(script)).await,
            Limit::Disk(4 * MIB),
            "disk limit of 4 MiB",
        );
    }
    // The kernel refuses the space; the guest only names the limit.
    let task = hub.run(limited("fallocate -l 32M /tmp/x")).await;
    assert!(task.stderr.contains("No space left"), "{task:?}");
    hub.run(limited("head -c 4M /dev/zero >/tmp/x")).await.success();

    let input = Input { files: vec![("big".into(), vec![0; 5 << 20].into())], ..Input::default() };
    let task = hub.run_with(limited("true"), input, Arc::new(NoEgress)).await;
    assert_stopped(&task, Limit::Disk(4 * MIB), "limits.disk");
}

#[tokio::test]
async fn output_holds_for_standard_output_and_files_together() {
    let limited = |script| {
        let mut spec = shell(script);
        spec.limits.output = MIB;
        run(spec)
    };
    for script in [
        "head -c 32M /dev/zero",
        "head -c 600K /dev/zero | tee /out/x",
        "truncate -s 64M /out/sparse",
    ] {
        let task = limited(script).await;
        assert_stopped(&task, Limit::Output(MIB), "output limit of 1 MiB");
        assert!(task.stdout.len() as u64 <= MIB && task.files.is_empty());
    }
    assert_eq!(limited("head -c 1M /dev/zero").await.success().len() as u64, MIB);
    let many = limited("cd /out; seq 1025 | xargs touch").await;
    assert_stopped(&many, Limit::OutputFiles(1024), "1024 files");
}

#[tokio::test]
async fn standard_error_is_cut_and_the_task_goes_on() {
    let task = run(shell("head -c 8M /dev/zero >&2; echo done")).await;
    assert_eq!(task.success(), "done");
    assert_eq!(task.stderr.split_at(1 << 20).1, "\n[standard error was cut at 1 MiB]\n");
}

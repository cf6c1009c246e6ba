//! What a command is given, and what comes back from it.

use std::sync::Arc;

use bytes::Bytes;
use lazaret_runtime::{Event, Input, Mode, Outcome};

use crate::harness::*;

fn input(stdin: impl Into<Bytes>) -> Input {
    Input { stdin: stdin.into(), ..Input::default() }
}

#[tokio::test]
async fn input_arrives_and_output_returns() {
    let binary: Bytes = (0..8_000_000_u32).map(|n| (n % 251) as u8).collect();
    let input = Input {
        stdin: "text ".into(),
        message: "{}".into(),
        files: vec![("big one".into(), binary.clone()), ("empty".into(), Bytes::new())],
        ..Input::default()
    };
    let mut spec = shell(
        "cat - /in/message.json; echo $WHO >/dev/stderr; mkdir -p /out/a/b
         cp '/in/big one' /out/a/b/big; cp /in/empty /out; chmod 0 /out/a/b/big /out/a /out",
    );
    spec.env.insert("WHO".into(), "operator".into());
    let task = Hub::new().run_with(spec, input, Arc::new(NoEgress)).await;
    assert_eq!((task.success(), task.stderr.as_str()), ("text {}", "operator\n"));
    assert_eq!(task.files.keys().collect::<Vec<_>>(), ["a/b/big", "empty"]);
    assert!(task.files["a/b/big"] == binary && task.files["empty"].is_empty());
}

#[tokio::test]
async fn input_larger_than_any_buffer_flows_both_ways_or_is_left_unread() {
    let (hub, text) = (Hub::new(), "0123456789".repeat(400_000));
    let echoed = hub.run_with(command(&["cat"]), input(text.clone()), Arc::new(NoEgress)).await;
    assert!(echoed.success() == text);
    let unread = hub.run_with(shell("echo done"), input(text), Arc::new(NoEgress)).await;
    assert_eq!(unread.success(), "done");
}

#[tokio::test]
async fn output_streams_before_the_command_ends() {
    let hub = Hub::new();
    let mut run = hub.start(shell(&format!("echo early; sleep {}", marker()))).await;
    assert_eq!(run.next().await, Some(Event::Stdout("early\n".into())));
}

#[tokio::test]
async fn the_exit_code_or_signal_is_reported() {
    assert_eq!(run(shell("exit 3")).await.outcome, Outcome::Exited(3));
    assert_eq!(run(shell("kill -TERM $$")).await.outcome, Outcome::Signalled(15));
}

#[tokio::test]
async fn a_background_child_does_not_hold_the_task_open() {
    let hub = Hub::new();
    let watch = hub.watch();
    let script = format!("setsid sleep {} & (true &); sleep 0.1; echo done", watch.marker);
    assert_eq!(hub.run(shell(&script)).await.success(), "done");
    if rig().shares_the_kernel() {
        assert!(sleepers(&watch.marker).is_empty());
    }
    watch.until(0).await;
}

#[tokio::test]
async fn only_regular_files_return() {
    let script = "cd /out; ln -s /etc/passwd link; ln -s /etc folder; mkfifo pipe; echo >plain";
    let task = run(shell(script)).await;
    task.success();
    assert_eq!(task.files.keys().collect::<Vec<_>>(), ["plain"]);
}

#[tokio::test]
async fn input_files_cannot_be_placed_elsewhere() {
    let hub = Hub::new();
    for names in [&["../out/x"][..], &["/tmp/x"], &["message.json"], &[""], &["twice", "twice"]] {
        let files = names.iter().map(|name| (name.to_string(), Bytes::new())).collect();
        let input = Input { files, ..Input::default() };
        let task = hub.run_with(shell("true"), input, Arc::new(NoEgress)).await;
        assert!(task.outcome.to_string().contains("cannot be named"), "{names:?}: {task:?}");
    }
}

#[tokio::test]
async fn prestart_runs_before_the_task_and_time_counts_from_binding() {
    let hub = Hub::new();
    let mut spec = shell("test -e /in/message.json || echo loaded; cat - /in/message.json");
    spec.mode = Mode::Command { prestart: true };
    spec.limits.timeout = rig().patience(2);
    with_a_head_start(async |head_start| {
        let sandbox = hub.sandbox(spec.clone()).await;
        // The whole of the time limit passes before there is a task.
        tokio::time::sleep(rig().patience(2) + head_start).await;
        let input = Input { message: "{}".into(), ..input("task ") };
        finish(sandbox.run(input, Arc::new(NoEgress))).await.success() == "loaded\ntask {}"
    })
    .await;
}

#[tokio::test]
async fn a_prestarted_command_that_fails_early_tells_its_task_why() {
    let mut spec = shell("echo no such module >&2; exit 4");
    spec.mode = Mode::Command { prestart: true };
    let task = run(spec).await;
    assert_eq!((task.outcome, task.stderr.as_str()), (Outcome::Exited(4), "no such module\n"));
}

#[tokio::test]
async fn python_can_use_threads_processes_and_shared_memory() {
    if lacks("python3") {
        return;
    }
    let script = "
import getpass, multiprocessing, os, socket, tempfile
with multiprocessing.Pool(2) as pool: print(sum(pool.map(abs, [-1, -2])))
os.mkdir('/tmp/a'); open('/tmp/x', 'w').close(); os.rename('/tmp/x', '/tmp/a/x')
print(getpass.getuser(), socket.gethostname(), os.getcwd(), 'é')";
    assert_eq!(run(python(script)).await.success(), "3\nagent sandbox /tmp é");
}

//! The host's side of the channel, against a guest that says whatever it likes.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use lazaret_guest_protocol::mux::{self, Opener, Stream};
use lazaret_guest_protocol::{
    End, Event as Said, Failure, Purpose, Resource, Setup, VERSION, frame,
};
use tokio::io::{AsyncWriteExt, DuplexStream};
use tokio::sync::mpsc;
use tokio::time::sleep;

use crate::template::Template;
use crate::tier::{Launched, Launcher, Launching, Machine};
use crate::*;

/// A tier whose one guest is played by the test.
struct Stage {
    channel: Mutex<Option<DuplexStream>>,
    stopped: AtomicBool,
    out_of_memory: AtomicBool,
    connections: Mutex<Vec<(Via, Box<dyn ByteStream>)>>,
    reports: Mutex<Vec<Activity>>,
    alerts: Mutex<Vec<Alert>>,
}

impl Launcher for Stage {
    fn facts(&self) -> Facts {
        let (id, code_digest, root) = Default::default();
        let enforcement = Enforcement::Sampled;
        let (tier, landlock, hypervisor, no_boundary) = Default::default();
        let (gpus, attested) = Default::default();
        Facts {
            id,
            tier,
            code_digest,
            root,
            enforcement,
            landlock,
            hypervisor,
            no_boundary,
            gpus,
            attested,
            worker: None,
        }
    }

    fn launch(self: Arc<Self>, _: &str) -> Launching {
        let channel = Box::new(self.channel.lock().unwrap().take().unwrap());
        Box::pin(async { Ok(Launched { channel, machine: Arc::new(Puppet(self)) }) })
    }

    fn explain(&self, failure: &Failure) -> Error {
        Error::Launch(failure.detail.clone())
    }
}

impl Egress for Stage {
    fn connect(&self, via: Via, stream: Box<dyn ByteStream>) {
        self.connections.lock().unwrap().push((via, stream));
    }

    fn observe(&self, activity: Activity) {
        self.reports.lock().unwrap().push(activity);
    }

    fn alert(&self, alert: Alert) {
        self.alerts.lock().unwrap().push(alert);
    }
}

struct Puppet(Arc<Stage>);

impl Machine for Puppet {
    fn exceeded(&self) -> Option<Resource> {
        self.0.out_of_memory.load(Ordering::SeqCst).then_some(Resource::Memory)
    }

    fn usage(&self) -> Usage {
        Usage::default()
    }
}

impl Drop for Puppet {
    fn drop(&mut self) {
        self.0.stopped.store(true, Ordering::SeqCst);
    }
}

fn frames<T: serde::Serialize>(messages: impl IntoIterator<Item = T>) -> Vec<u8> {
    let mut bytes = Vec::new();
    messages.into_iter().for_each(|message| frame::append(&mut bytes, &message).unwrap());
    bytes
}

fn greeting() -> Vec<u8> {
    [frames([VERSION]), frames([Ok::<(), Failure>(())])].concat()
}

async fn launch(greeting: &[u8]) -> (Arc<Stage>, DuplexStream, Result<Sandbox, Error>) {
    let (host, mut guest) = tokio::io::duplex(1 << 16);
    let (stopped, out_of_memory, connections, reports, alerts) = Default::default();
    let channel = Mutex::new(Some(host));
    let stage = Arc::new(Stage { channel, stopped, out_of_memory, connections, reports, alerts });
    let mut spec = Spec::new(["agent"]);
    spec.limits.output = 1000;
    guest.write_all(greeting).await.unwrap();
    let sandbox = Template::new(spec, stage.clone()).launch(None).await;
    frame::read::<u32>(&mut guest).await.unwrap();
    frame::read::<Setup>(&mut guest).await.unwrap();
    (stage, guest, sandbox)
}

async fn connect() -> (Arc<Stage>, Sandbox, Opener, Stream) {
    let (stage, guest, sandbox) = launch(&greeting()).await;
    let (sender, mut streams) = mpsc::unbounded_channel();
    let accept = move |stream| drop(sender.send(stream));
    let (opener, driver) = mux::start(guest, mux::Mode::Server, accept);
    tokio::spawn(driver);
    (stage, sandbox.unwrap(), opener, streams.recv().await.unwrap())
}

/// The outcome and the bytes delivered before it. The sandbox must have been stopped by then.
async fn finish(stage: &Stage, mut run: Run) -> (Outcome, usize) {
    let mut delivered = 0;
    loop {
        match run.next().await.unwrap() {
            Event::Stdout(bytes) | Event::Stderr(bytes) | Event::File { bytes, .. } => {
                delivered += bytes.len();
            }
            Event::Ended(outcome) => {
                sleep(Duration::from_millis(10)).await;
                assert!(stage.stopped.load(Ordering::SeqCst));
                return (outcome, delivered);
            }
        }
    }
}

async fn hear(bytes: Vec<u8>) -> (Outcome, usize) {
    let (stage, sandbox, _opener, mut control) = connect().await;
    let run = sandbox.run(Input::default(), stage.clone());
    let _ = control.write_all(&bytes).await;
    finish(&stage, run).await
}

fn file(name: &str, size: u64) -> Said {
    Said::File { name: name.into(), size }
}

#[tokio::test(start_paused = true)]
async fn a_bad_or_missing_greeting_fails_the_launch() {
    for (greeting, words) in [
        (Vec::new(), "not ready after"),
        (vec![0xff; 64], "a frame of 4294967295 bytes"),
        (frames([VERSION + 1]), "speaks version"),
    ] {
        let (stage, _guest, sandbox) = launch(&greeting).await;
        let error = sandbox.unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
        assert!(stage.stopped.load(Ordering::SeqCst));
    }
}

#[tokio::test(start_paused = true)]
async fn noise_on_the_channel_ends_only_that_task() {
    let mut state = 0x9e37_79b9_7f4a_7c15_u64;
    let mut random = move || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 56) as u8
    };
    for round in 0..200 {
        let (stage, mut guest, sandbox) = launch(&greeting()).await;
        let run = sandbox.unwrap().run(Input::default(), stage.clone());
        for _ in 0..50 {
            // Mostly headers that yamux can parse, so that the noise gets past its first check.
            let (kind, flags, stream, length) =
                (random() % 3, random() % 16, random() % 6, random() % 9);
            let version = u8::from(round % 10 == 0);
            let mut noise = vec![version, kind, 0, flags, 0, 0, 0, stream, 0, 0, 0, length];
            noise.extend((0..length).filter(|_| kind == 0).map(|_| random()));
            let _ = guest.write_all(&noise).await;
        }
        let (outcome, _) = finish(&stage, run).await;
        assert!(matches!(outcome, Outcome::Fault(_) | Outcome::LimitExceeded(Limit::Time(_))));
    }
}

#[tokio::test(start_paused = true)]
async fn events_that_break_the_protocol_are_faults() {
    let data = |size| Said::Data(vec![0; size].into());
    let mut cases = vec![
        u32::MAX.to_le_bytes().to_vec(),
        vec![1, 0, 0, 0, 99],
        frames([data(1)]),
        frames([Said::Stdout(Bytes::new())]),
        frames([file("a", 1), data(2)]),
        frames([file("a", 2), data(1), Said::Ended(End::Exited(0))]),
        frames([file("a", 0), file("a", 0)]),
    ];
    let long = "a/".repeat(600) + "a";
    let names = ["", "/etc/passwd", "../a", "a/../../b", "a//b", "a\0", "a\x1b[2J", &long];
    cases.extend(names.map(|name| frames([file(name, 0)])));
    for case in cases {
        let (outcome, delivered) = hear(case.clone()).await;
        assert!(matches!(outcome, Outcome::Fault(_)) && delivered == 0, "{case:?}: {outcome}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_host_holds_time_and_output_by_itself() {
    let stopped = |limit| Outcome::LimitExceeded(limit);
    assert_eq!(hear(Vec::new()).await, (stopped(Limit::Time(Duration::from_secs(60))), 0));
    assert_eq!(hear(frames([file("a", u64::MAX)])).await, (stopped(Limit::Output(1000)), 0));
    let flood = frames((0..9).map(|_| Said::Stdout(vec![0; 400].into())));
    assert_eq!(hear(flood).await, (stopped(Limit::Output(1000)), 800));
}

#[tokio::test(start_paused = true)]
async fn a_flood_of_standard_error_is_cut_off() {
    let (stage, sandbox, _opener, mut control) = connect().await;
    let run = sandbox.run(Input::default(), stage.clone());
    let flood = frames((0..100).map(|_| Said::Stderr(vec![0; 30_000].into())));
    let (_, (outcome, delivered)) = tokio::join!(control.write_all(&flood), finish(&stage, run));
    assert!(matches!(outcome, Outcome::Fault(_)) && delivered < (1 << 20) + 100, "{delivered}");
}

#[tokio::test(start_paused = true)]
async fn a_guests_words_are_made_printable_and_never_outrank_the_meter() {
    let (outcome, _) = hear(frames([Said::Ended(End::Failed("\x1b".repeat(9000)))])).await;
    assert_eq!(outcome, Outcome::Fault("?".repeat(300)));

    let (stage, sandbox, _opener, mut control) = connect().await;
    stage.out_of_memory.store(true, Ordering::SeqCst);
    frame::write(&mut control, &Said::Ended(End::Exited(0))).await.unwrap();
    let (outcome, _) = finish(&stage, sandbox.run(Input::default(), stage.clone())).await;
    assert_eq!(outcome, Outcome::LimitExceeded(Limit::Memory(512 << 20)));
}

#[tokio::test(start_paused = true)]
async fn streams_are_refused_before_binding_on_other_ports_and_past_the_bound() {
    let (stage, sandbox, opener, _control) = connect().await;
    let mut kept = Vec::new();
    let mut open = async |purpose, count| {
        for _ in 0..count {
            kept.push(opener.open(purpose).await.unwrap());
        }
        sleep(Duration::from_millis(10)).await;
        stage.connections.lock().unwrap().len()
    };
    assert_eq!(open(Purpose::Proxy, 1).await, 0);
    let _run = sandbox.run(Input::default(), stage.clone());
    for purpose in [Purpose::Port(22), Purpose::Control, Purpose::Server] {
        assert_eq!(open(purpose, 1).await, 0);
    }
    assert_eq!(open(Purpose::Port(443), 240).await, egress::MAX_OPEN);
    assert!(stage.connections.lock().unwrap().iter().all(|(via, _)| *via == Via::Port(443)));
}

/// Whether the host takes it.
async fn report(opener: &Opener, activity: &Activity) -> bool {
    let mut stream = opener.open(Purpose::Activity).await.unwrap();
    frame::write(&mut stream, activity).await.is_ok()
        && frame::read::<()>(&mut stream).await.is_ok()
}

#[tokio::test(start_paused = true)]
async fn reports_are_held_to_their_bounds_before_binding_and_after() {
    let (stage, sandbox, opener, _control) = connect().await;
    let flood = |round: u32| {
        let path = |number| format!("{round}\x1b{number}{}", "x".repeat(300));
        let program =
            |number| Program { path: path(number), called: None, arguments: None, count: u64::MAX };
        let files = (0..300).map(|number| (path(number), FileChange::Created)).collect();
        let programs = (0..300).map(program).collect();
        Activity { programs, files, forks: u64::MAX, ..Activity::default() }
    };
    for round in 0..10 {
        assert!(report(&opener, &flood(round)).await);
    }
    let _run = sandbox.run(Input::default(), stage.clone());
    assert!(report(&opener, &flood(0)).await);
    let files = [("x".repeat(1 << 20), FileChange::Created)].into();
    assert!(!report(&opener, &Activity { files, ..Activity::default() }).await);

    let reports = stage.reports.lock().unwrap();
    let left_out: Vec<_> = reports.iter().map(|it| it.files_left_out).collect();
    assert_eq!(left_out, [3000 - 256, 300 - 256]);
    for Activity { programs, files, .. } in reports.iter() {
        assert_eq!((programs.len(), files.len()), (128, 256));
        let mut names = programs.iter().map(|it| &it.path).chain(files.keys());
        assert!(names.all(|name| name.len() <= 255 && !name.contains('\x1b')));
    }
}

#[tokio::test(start_paused = true)]
async fn the_host_reads_one_report_at_a_time_and_waits_for_none_for_ever() {
    let (_stage, _sandbox, opener, _control) = connect().await;
    let _stalled = opener.open(Purpose::Activity).await.unwrap();
    sleep(Duration::from_millis(10)).await;
    assert!(!report(&opener, &Activity::default()).await);
    sleep(Duration::from_secs(11)).await;
    assert!(report(&opener, &Activity::default()).await);
}

#[tokio::test(start_paused = true)]
async fn an_alert_holds_no_text_of_the_guests_and_is_not_lost_to_the_meter() {
    let (outcome, _) = hear(frames([Said::Ended(End::Forbidden("a secret".into()))])).await;
    assert_eq!(outcome, Outcome::Forbidden("unknown".into()));

    let (stage, sandbox, _opener, mut control) = connect().await;
    stage.out_of_memory.store(true, Ordering::SeqCst);
    frame::write(&mut control, &Said::Ended(End::Forbidden("mount".into()))).await.unwrap();
    finish(&stage, sandbox.run(Input::default(), stage.clone())).await;
    let outcome = Outcome::Forbidden("mount".into());
    let expected = Alert { code: "forbidden_call", outcome, guest_reported: true };
    assert_eq!(*stage.alerts.lock().unwrap(), [expected]);
}

//! A sandbox on a worker, as the hub sees it. What it has used rests on that worker's word.

use std::any::Any;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use lazaret_guest_protocol::{Resource, frame};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinHandle;

use super::launcher::Remote;
use super::wire::{self, Ask, Reading, Stream};
use super::{Line, tree};
use crate::tier::{Launcher, Machine, Memory, Pending};
use crate::{Attested, ByteStream, Error, Facts, Usage, saved};

/// With these, no worker can report more processor time than a machine can have used.
const MOST_CORES: u32 = 1024;
const HEAD_START: Duration = Duration::from_secs(1);

/// What a saved machine may take beyond twice its agent's memory.
const SLACK: u64 = 1 << 30;

pub(super) struct Distant {
    launcher: Arc<Remote>,
    id: String,
    gpus: Vec<String>,
    attested: Option<Arc<Attested>>,
    reading: watch::Receiver<Reading>,
    asks: mpsc::Sender<oneshot::Sender<()>>,
    /// It has the stream that keeps the machine alive.
    reader: JoinHandle<()>,
    held: Mutex<Vec<Box<dyn Any + Send>>>,
}

pub(super) async fn channel(line: &dyn Line, machine: &str) -> Result<Stream, Error> {
    let mut stream = wire::ask(line, &Ask::Channel { machine: machine.into() }).await?;
    wire::answer::<()>(line, &mut stream).await.map(|()| stream)
}

impl Distant {
    pub(super) fn new(
        launcher: Arc<Remote>,
        id: String,
        mut control: Stream,
        gpus: Vec<String>,
        attested: Option<Arc<Attested>>,
    ) -> Self {
        let (report, reading) = watch::channel(Reading::default());
        let (asks, mut asked) = mpsc::channel::<oneshot::Sender<()>>(1);
        let since = Instant::now();
        let reader = tokio::spawn(async move {
            while let Some(done) = asked.recv().await
                && frame::write(&mut control, &()).await.is_ok()
                && let Ok(mut reading) = frame::read::<Reading>(&mut control).await
            {
                reading.usage.cpu =
                    reading.usage.cpu.min((since.elapsed() + HEAD_START) * MOST_CORES);
                report.send_replace(reading);
                let _ = done.send(());
            }
        });
        Self { launcher, id, gpus, attested, reading, asks, reader, held: Mutex::default() }
    }
}

impl Drop for Distant {
    fn drop(&mut self) {
        self.reader.abort();
    }
}

impl Machine for Distant {
    fn exceeded(&self) -> Option<Resource> {
        self.reading.borrow().exceeded
    }

    /// As of the last reading. It asks for another, for whoever looks next.
    fn usage(&self) -> Usage {
        let _ = self.asks.try_send(oneshot::channel().0);
        self.reading.borrow().usage
    }

    fn refresh(&self) -> Pending<'_, ()> {
        Box::pin(async {
            let (done, read) = oneshot::channel();
            let _ = self.asks.send(done).await;
            read.await.map_err(|_| wire::lost(&*self.launcher.line))
        })
    }

    fn describe(&self, facts: &mut Facts) {
        facts.gpus.clone_from(&self.gpus);
        facts.attested.clone_from(&self.attested);
    }

    fn memory(&self) -> Option<&dyn Memory> {
        self.launcher.clone().restorer().map(|_| self as &dyn Memory)
    }

    fn hold(&self, thing: Box<dyn Any + Send>) {
        self.held.lock().unwrap_or_else(PoisonError::into_inner).push(thing);
    }
}

impl Memory for Distant {
    fn save<'a>(&'a self, folder: &'a Path, for_clones: bool) -> Pending<'a, ()> {
        Box::pin(async move {
            let line = &*self.launcher.line;
            let mut stream =
                wire::ask(line, &Ask::Save { machine: self.id.clone(), for_clones }).await?;
            wire::answer::<()>(line, &mut stream).await?;
            let (folder, most) =
                (folder.to_owned(), 2 * self.launcher.agent.spec.limits.memory + SLACK);
            let unpack = move |from: &mut dyn std::io::Read| {
                tree::unpack_memory(from, &folder, most, saved::OWN_FILES)
            };
            tree::read(stream, unpack).await?.1
        })
    }

    fn reconnect(&self) -> Pending<'_, Box<dyn ByteStream>> {
        Box::pin(channel(&*self.launcher.line, &self.id))
    }
}

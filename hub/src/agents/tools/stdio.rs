//! One message on each line, to and from a server that runs in a sandbox.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use lazaret_runtime::{Event, Printed, Stdin};
use rmcp::RoleClient;
use rmcp::model::{ClientJsonRpcMessage, ServerJsonRpcMessage};
use rmcp::transport::Transport;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::fault::{Fault, Trouble};
use super::incoming::{self, Incoming};
use crate::agents::{Gateway, Notice, Observer, Sandboxes, bound_to};
use crate::store::Store;
use crate::text::keep_last_words;

const QUEUED: usize = 16;

/// A server's sandbox, which is destroyed when this is dropped.
#[derive(Debug)]
pub(super) struct Process {
    pub(super) gateway: Arc<Gateway>,
    shared: Arc<Shared>,
    pump: AbortOnDropHandle<()>,
}

#[derive(Debug, Default)]
struct Shared {
    in_handshake: AtomicBool,
    ended: OnceLock<Fault>,
}

pub(super) struct Lines {
    shared: Arc<Shared>,
    outgoing: mpsc::Sender<Vec<u8>>,
    answers: mpsc::Receiver<ServerJsonRpcMessage>,
}

struct Reader {
    gateway: Arc<Gateway>,
    shared: Arc<Shared>,
    replies: mpsc::Sender<Vec<u8>>,
    answers: mpsc::Sender<ServerJsonRpcMessage>,
    largest: usize,
    /// Bytes since its last answer, so that endless notifications count like an endless line.
    unanswered: usize,
    line: Vec<u8>,
    last_words: Vec<u8>,
}

impl Process {
    /// Its way out stays closed until somebody visits it.
    pub(super) async fn start(
        sandboxes: &Sandboxes,
        store: &Store,
        largest: usize,
    ) -> Result<(Self, Lines), Fault> {
        let (sandbox, gateway) = sandboxes.take(None, Observer::Console).await?;
        store.log(bound_to(sandbox.facts()).entry_for(None, None, sandboxes.simulated)?).await?;
        let piped = sandbox.pipe(gateway.egress());
        let (stdin, printed) = piped.map_err(|error| Trouble::Unreachable.because(error))?;
        let ((outgoing, queued), (answered, answers)) = (mpsc::channel(QUEUED), mpsc::channel(1));
        let shared = Arc::<Shared>::default();
        let mut reader = Reader {
            gateway: gateway.clone(),
            shared: shared.clone(),
            replies: outgoing.clone(),
            answers: answered,
            largest,
            unanswered: 0,
            line: Vec::new(),
            last_words: Vec::new(),
        };
        let pump = AbortOnDropHandle::new(tokio::spawn(async move {
            let fault = tokio::select! {
                fault = reader.read(printed) => fault,
                never = write(stdin, queued) => never,
            };
            // Before the reader goes, which is what wakes those who wait for an answer.
            let _ = reader.shared.ended.set(fault);
        }));
        Ok((Self { gateway, shared: shared.clone(), pump }, Lines { shared, outgoing, answers }))
    }

    /// Why it has ended, if it has by itself.
    pub(super) fn ended(&self) -> Option<Fault> {
        self.shared.ended.get().cloned()
    }

    pub(super) fn kill(&self) {
        self.pump.abort();
    }
}

/// If the input breaks, the output says why.
async fn write(mut stdin: Stdin, mut queued: mpsc::Receiver<Vec<u8>>) -> Fault {
    while let Some(mut line) = queued.recv().await {
        line.push(b'\n');
        let _ = stdin.write(&line).await;
    }
    std::future::pending().await
}

impl Reader {
    async fn read(&mut self, mut printed: Printed) -> Fault {
        loop {
            match printed.next().await {
                Ok(Event::Stdout(bytes)) => {
                    if let Err(fault) = self.take(&bytes).await {
                        return fault;
                    }
                }
                Ok(Event::Stderr(bytes)) => self.aside(&bytes).await,
                Ok(_) => {}
                Err(outcome) => {
                    let words = format!("{outcome}\n{}", String::from_utf8_lossy(&self.last_words));
                    return Trouble::Unreachable.because(words.trim_end());
                }
            }
        }
    }

    async fn take(&mut self, bytes: &[u8]) -> Result<(), Fault> {
        for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
            self.unanswered += piece.len();
            if self.unanswered > self.largest {
                return Err(Trouble::TooLarge.because(format!("over {} bytes", self.largest)));
            }
            self.line.extend_from_slice(piece);
            if !piece.ends_with(b"\n") {
                continue;
            }
            let line = std::mem::take(&mut self.line);
            // MCP forbids anything else here, yet many servers print a banner.
            if !line.trim_ascii_start().starts_with(b"{") {
                self.aside(&line).await;
                continue;
            }
            match incoming::read(&line, self.shared.in_handshake.load(Ordering::Relaxed))? {
                Incoming::Answer(answer) => {
                    self.unanswered = 0;
                    let _ = self.answers.send(*answer).await;
                }
                // One that asks faster than it reads goes without.
                Incoming::Reply(reply) => drop(self.replies.try_send(reply.to_string().into())),
                Incoming::Notification => {}
            }
        }
        Ok(())
    }

    async fn aside(&mut self, bytes: &[u8]) {
        keep_last_words(&mut self.last_words, bytes);
        self.gateway.tell(Notice::printed(bytes)).await;
    }
}

impl Transport<RoleClient> for Lines {
    type Error = Fault;

    fn send(
        &mut self,
        message: ClientJsonRpcMessage,
    ) -> impl Future<Output = Result<(), Fault>> + Send + 'static {
        self.shared.in_handshake.store(incoming::is_handshake(&message), Ordering::Relaxed);
        let outgoing = self.outgoing.clone();
        async move {
            let line =
                serde_json::to_vec(&message).map_err(|error| Trouble::Invalid.because(error));
            let ended = |_| Trouble::Unreachable.because("it has ended").unsent();
            outgoing.send(line?).await.map_err(ended)
        }
    }

    async fn receive(&mut self) -> Option<ServerJsonRpcMessage> {
        self.answers.recv().await
    }

    async fn close(&mut self) -> Result<(), Fault> {
        Ok(())
    }
}

//! Writes a task's recording as its replies go by. They have been scrubbed, so it holds no secret.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::time::Duration;

use bytes::Bytes;
use http::Response;
use lazaret_broker::{Body, Form};
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::{Answer, Asked, END, Ended, Exchange, FORMAT, Last, Tape, place};
use crate::governance::pump::{self, Tap};
use crate::governance::{Denied, Mandate, Request};
use crate::refusal::{Refusal, Result};
use crate::store::Store;

/// For one task's requests and replies together, all of which a replay holds in memory.
const LARGEST: usize = 64 << 20;
const ROW_OVERHEAD: usize = 512;
/// How long a task's end waits for the replies that are still being written.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Debug, Default)]
pub(crate) struct Recorder {
    /// The last number that has been given, and the last that an earlier attempt had.
    last: AtomicU32,
    before: AtomicU32,
    size: AtomicUsize,
    writing: TaskTracker,
    /// Some reply is missing, so a replay will stop there.
    has_gaps: std::sync::atomic::AtomicBool,
}

/// One action. Dropping it stores what is known by then.
pub(in crate::governance) struct Take {
    task: Arc<Mandate>,
    recorder: Arc<Recorder>,
    number: u32,
    /// `None` if the recording was full.
    exchange: Option<Exchange>,
    body: Vec<u8>,
    _writing: TaskTrackerToken,
}

impl Recorder {
    /// That of a task which an earlier hub began.
    pub(crate) async fn resume(store: &Store, task: &str) -> Result<Self> {
        let (last, size) = store.recorded_so_far(task).await?;
        Ok(Self { last: last.into(), size: (size as usize).into(), ..Self::default() })
    }

    pub(in crate::governance) fn start_again(&self) {
        self.before.store(self.last.load(Relaxed), Relaxed);
    }

    fn has_room_for(&self, bytes: usize) -> bool {
        let add = |size: usize| Some(size + bytes).filter(|size| *size <= LARGEST);
        self.size.fetch_update(Relaxed, Relaxed, add).is_ok()
    }

    pub(in crate::governance) fn begin(
        self: &Arc<Self>,
        task: &Arc<Mandate>,
        request: &Request,
    ) -> Take {
        let asked = Asked::of(request);
        let fits = self.has_room_for(ROW_OVERHEAD + asked.line.len() + asked.start.len());
        let answer =
            if request.aim.form() == Form::Http { Answer::None } else { Answer::NotRecorded };
        Take {
            task: task.clone(),
            recorder: self.clone(),
            number: self.last.fetch_add(1, Relaxed) + 1,
            exchange: fits.then_some(Exchange { asked, answer }),
            body: Vec::new(),
            _writing: self.writing.token(),
        }
    }
}

impl Take {
    fn set(&mut self, answer: Answer) {
        if let Some(exchange) = &mut self.exchange {
            exchange.answer = answer;
        }
    }

    pub(in crate::governance) fn record(
        mut self,
        outcome: Result<Response<Body>, Denied>,
    ) -> Result<Response<Body>, Denied> {
        match (outcome, self.exchange.as_ref().map(|exchange| &exchange.answer)) {
            (Err(denied), _) => {
                let (status, veto) = (denied.veto.status().as_u16(), &denied.veto);
                self.set(Answer::Veto {
                    status,
                    code: veto.code().into(),
                    message: veto.message().into(),
                });
                Err(denied)
            }
            (Ok(reply), Some(Answer::None)) => {
                let headers = reply.headers().iter();
                let headers: Vec<(String, Vec<u8>)> = headers
                    .map(|(name, value)| (name.to_string(), value.as_bytes().into()))
                    .collect();
                let size = headers.iter().map(|(name, value)| name.len() + 4 * value.len()).sum();
                self.set(match self.recorder.has_room_for(size) {
                    true => {
                        Answer::Reply { status: reply.status().as_u16(), headers, is_whole: false }
                    }
                    false => Answer::NotRecorded,
                });
                Ok(reply.map(|body| pump::through(self, body)))
            }
            (Ok(reply), _) => Ok(reply),
        }
    }
}

impl Tap for Take {
    fn piece(&mut self, chunk: Bytes) -> Bytes {
        if matches!(self.exchange, Some(Exchange { answer: Answer::Reply { .. }, .. })) {
            if self.recorder.has_room_for(chunk.len()) {
                self.body.extend_from_slice(&chunk);
            } else {
                self.recorder.size.fetch_sub(std::mem::take(&mut self.body).len(), Relaxed);
                self.set(Answer::NotRecorded);
            }
        }
        chunk
    }

    fn wants_more(&self) -> bool {
        false
    }

    fn end(mut self, whole: bool) -> Bytes {
        if let Some(Exchange { answer: Answer::Reply { is_whole, .. }, .. }) = &mut self.exchange {
            *is_whole = whole;
        }
        Bytes::new()
    }
}

impl Drop for Take {
    fn drop(&mut self) {
        let answer = self.exchange.as_ref().map(|exchange| &exchange.answer);
        self.recorder
            .has_gaps
            .fetch_or(matches!(answer, None | Some(Answer::NotRecorded)), Relaxed);
        let Some(Ok(mut row)) = self.exchange.take().map(|it| serde_json::to_vec(&it)) else {
            return;
        };
        row.push(b'\n');
        row.append(&mut self.body);
        let (task, number, recorder) = (self.task.clone(), self.number, self.recorder.clone());
        let writing = recorder.writing.token();
        // A replay says so if a row is missing, and the store reports its own failures.
        self.task.governor.settling.spawn(async move {
            recorder.has_gaps.fetch_or(task.write(number, &row).await.is_err(), Relaxed);
            drop(writing);
        });
    }
}

impl Mandate {
    async fn write(&self, number: u32, row: &[u8]) -> Result<()> {
        let (task, governor) = (&self.trail.task, &self.governor);
        let sealed = governor.secrets.vault.seal(&place(task, number), row)?;
        governor.store.record(task.clone(), number, sealed).await
    }

    /// Completes its recording, if it has one.
    pub(crate) async fn record_end(&self, ended: impl FnOnce() -> Ended) -> Result<()> {
        let Some(Tape::Recording(recorder)) = &self.tape else { return Ok(()) };
        recorder.writing.close();
        let is_written = tokio::time::timeout(PATIENCE, recorder.writing.wait()).await.is_ok();
        let actions = recorder.before.load(Relaxed) + 1..=recorder.last.load(Relaxed);
        let last = Last { v: FORMAT, actions, labels: self.labels(), ended: ended() };
        let stored = self.write(END, &serde_json::to_vec(&last).map_err(Refusal::internal)?).await;
        let is_complete = is_written && stored.is_ok() && !recorder.has_gaps.load(Relaxed);
        crate::telemetry::metrics::recorded(is_complete);
        stored
    }
}

//! A thread for the slow part of taking sandboxes down, which works with or without Tokio.

use std::io;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, PidfdFlags, WaitOptions};

const EXIT_DEADLINE: Timespec = Timespec { tv_sec: 10, tv_nsec: 0 };

type Job = Box<dyn FnOnce() + Send>;

#[derive(Debug)]
pub(crate) struct Reaper {
    queue: Queue,
    thread: Option<JoinHandle<()>>,
}

/// Holds at most one job for each sandbox and snapshot that has been made.
#[derive(Clone, Debug)]
pub(crate) struct Queue(mpsc::Sender<Option<Job>>);

impl Reaper {
    pub(crate) fn start() -> io::Result<Self> {
        let (sender, jobs) = mpsc::channel::<Option<Job>>();
        let work = move || jobs.into_iter().map_while(|job| job).for_each(|job| job());
        let thread = thread::Builder::new().name("sandbox-reaper".into()).spawn(work)?;
        Ok(Self { queue: Queue(sender), thread: Some(thread) })
    }

    pub(crate) fn queue(&self) -> &Queue {
        &self.queue
    }

    /// Waits for the jobs queued so far, and takes no more.
    pub(crate) fn finish(&mut self) {
        let _ = self.queue.0.send(None);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

impl Queue {
    pub(crate) fn push(&self, job: impl FnOnce() + Send + 'static) {
        let _ = self.0.send(Some(Box::new(job)));
    }
}

/// A process that is stuck in the kernel is given up on, or it would hold up all other cleaning.
pub(crate) fn reap(pid: Pid) {
    let stuck = rustix::process::pidfd_open(pid, PidfdFlags::empty()).is_ok_and(|exit| {
        let mut exit = [PollFd::new(&exit, PollFlags::IN)];
        retry_on_intr(|| rustix::event::poll(&mut exit, Some(&EXIT_DEADLINE))) == Ok(0)
    });
    if stuck {
        tracing::warn!(pid = pid.as_raw_pid(), "a killed sandbox has not exited");
    } else {
        let _ = retry_on_intr(|| rustix::process::waitpid(Some(pid), WaitOptions::empty()));
    }
}

//! Sees what the agent does, reports it to the host, and ends an agent that goes too far.
//!
//! A report goes out each second in which something happened, and before anything that the host
//! could take for the end of a task. The host has it by then, so it can log the two in order.

mod files;
mod forks;
mod programs;
mod sampling;
mod trace;

use std::collections::HashSet;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use lazaret_guest_protocol::activity::Activity;
use lazaret_guest_protocol::mux::Opener;
use lazaret_guest_protocol::{End, Purpose, Setup, frame};
use rustix::process::{Pid, Signal, WaitStatus};
use tokio::sync::{Notify, watch};
use tokio::time::sleep;

use self::files::Files;
use self::forks::Forks;
use self::sampling::Sampler;
use self::trace::Stop;
use crate::children;

const REPORTING: Duration = Duration::from_secs(1);
/// Regular reports take at most one part in this many of the guest's time.
const REPORTING_SHARE: u32 = 20;
const SAMPLING: Duration = Duration::from_millis(25);

pub(crate) struct Watch {
    state: Mutex<State>,
    /// The channel that reports go out on.
    pub(crate) opener: watch::Sender<Option<Opener>>,
    /// Held until the host has answered, so that nothing overtakes a report that is on its way. It has
    /// the number of the last look of which the host has heard all.
    sending: tokio::sync::Mutex<u64>,
    started: Notify,
    piped: AtomicBool,
}

struct State {
    unreported: Activity,
    /// How many looks have been taken for a report.
    looks: u64,
    files: Files,
    forks: Forks,
    /// Where the kernel lets nothing be traced.
    sampler: Option<Sampler>,
    /// Why the agent has been killed.
    verdict: Option<End>,
    is_frozen: bool,
    /// The threads that have taken the guest's signal to stop, and have yet to.
    freezing: HashSet<Pid>,
}

/// Marks files as the host's doing, until it is dropped.
pub(crate) struct Delivery<'a>(&'a Watch);

impl Watch {
    /// What the writable folders hold now is nobody's doing.
    pub(crate) fn new(setup: &Setup, has_own_kernel: bool) -> Self {
        let state = State {
            unreported: Activity::default(),
            looks: 0,
            files: Files::new(setup.writable_root, has_own_kernel),
            forks: Forks::new(setup.forks),
            sampler: None,
            verdict: None,
            is_frozen: false,
            freezing: HashSet::new(),
        };
        let (opener, sending, started, piped) = Default::default();
        Self { state: Mutex::new(state), opener, sending, started, piped }
    }

    pub(crate) fn is_sampled(&self) -> bool {
        self.state().sampler.is_some()
    }

    pub(crate) fn fall_back_to_sampling(&self) {
        self.state().sampler = Some(Sampler::new());
    }

    /// Takes on a process that has yet to start its program. `listener` is its filter's, if the
    /// sandbox is sampled.
    pub(crate) fn adopt(&self, process: Pid, listener: Option<OwnedFd>) -> io::Result<()> {
        match self.state().sampler.as_mut().zip(listener) {
            Some((sampler, listener)) => sampler.listen_to(listener),
            None => trace::seize(process)?,
        }
        Ok(())
    }

    /// Until a program has started, there is nothing to wake up for.
    pub(crate) fn start(&self) {
        self.started.notify_one();
    }

    /// Sees to a traced process that has stopped.
    pub(crate) fn stopped(&self, process: Pid, status: WaitStatus) {
        let (mut state, stop) = (self.state(), Stop::of(process, status));
        match stop {
            Stop::Started => state.unreported.add_program(programs::describe(process)),
            Stop::Forked => state.count_forks(1),
            Stop::Forbidden(call) => state.condemn(End::Forbidden(call.into())),
            Stop::Signalled(libc::SIGSTOP) if trace::is_signalled_by_the_guest(process) => {
                state.freezing.insert(process);
            }
            Stop::Signalled(_) => drop(state.freezing.remove(&process)),
            // gVisor loses a SIGCONT that comes while a traced process is taking a SIGSTOP.
            Stop::Suspended if state.freezing.remove(&process) && !state.is_frozen => {
                let _ = rustix::process::kill_process(process, Signal::CONT);
            }
            Stop::Suspended | Stop::Other => {}
        }
        if state.verdict.is_none() {
            stop.resume(process);
        } else {
            let _ = rustix::process::kill_process(process, Signal::KILL);
        }
    }

    /// Stops all of the agent's processes.
    pub(crate) fn freeze(&self) {
        self.state().is_frozen = true;
        children::signal_all(Signal::STOP);
    }

    pub(crate) fn thaw(&self) {
        self.state().is_frozen = false;
        children::signal_all(Signal::CONT);
    }

    /// Looks at the processes, where they are not traced.
    pub(crate) fn sample(&self) {
        let state = &mut *self.state();
        let Some(sampler) = &mut state.sampler else { return };
        sampler.new_programs().for_each(|program| state.unreported.add_program(program));
        let (forks, call) = (sampler.new_processes(), sampler.forbidden_call());
        if let Some(call) = call {
            state.condemn(End::Forbidden(call.into()));
        }
        state.count_forks(forks);
    }

    pub(crate) fn verdict(&self) -> Option<End> {
        self.state().verdict.clone()
    }

    /// The host talks to the command over its standard input and output.
    pub(crate) fn set_piped(&self) {
        self.piped.store(true, Ordering::Relaxed);
    }

    pub(crate) fn is_piped(&self) -> bool {
        self.piped.load(Ordering::Relaxed)
    }

    pub(crate) fn delivery(&self) -> Delivery<'_> {
        self.state().files.deliveries += 1;
        Delivery(self)
    }

    /// The last look at the files, once none of the agent's processes is left.
    pub(crate) fn close(&self) {
        let state = &mut *self.state();
        state.files.look_everywhere(&mut state.unreported);
    }

    /// Returns once the host has all that there is to tell, or has turned it down.
    pub(crate) async fn report(&self) {
        self.report_unless_after(u64::MAX).await;
    }

    /// A look that is later than `earlier`, and has been reported, leaves nothing to do.
    async fn report_unless_after(&self, earlier: u64) {
        let mut reported = self.sending.lock().await;
        if *reported > earlier {
            return;
        }
        self.sample();
        let (look, activity) = {
            let state = &mut *self.state();
            state.looks += 1;
            state.files.look(&mut state.unreported);
            if state.unreported.is_empty() {
                *reported = state.looks;
                return;
            }
            let (sampled, blind) = (state.sampler.is_some(), state.files.is_blind());
            (state.looks, Activity { sampled, blind, ..std::mem::take(&mut state.unreported) })
        };
        let mut unsent = Unsent(self, Some(activity));
        let Some(opener) = self.opener.borrow().clone() else { return };
        if let (Ok(mut stream), Some(activity)) = (opener.open(Purpose::Activity).await, &unsent.1)
            && frame::write(&mut stream, activity).await.is_ok()
            && frame::read::<()>(&mut stream).await.is_ok()
        {
            (unsent.1, *reported) = (None, look);
        }
    }

    /// Must come before an answer goes to the host. An agent that has been killed gives none, not
    /// even a closed connection: the host is to hear the reason instead.
    pub(crate) async fn before_answer(&self) {
        self.answer_after(u64::MAX).await;
    }

    /// The same for one of a server's answers, which has been read. Those that are ready together
    /// share one look.
    pub(crate) async fn before_one_of_many_answers(&self) {
        let earlier = self.state().looks;
        tokio::task::yield_now().await;
        self.answer_after(earlier).await;
    }

    async fn answer_after(&self, earlier: u64) {
        self.report_unless_after(earlier).await;
        if self.verdict().is_some() {
            std::future::pending().await
        }
    }

    /// Never returns.
    pub(crate) async fn run(&self) {
        self.started.notified().await;
        let sampling = async {
            while self.is_sampled() {
                sleep(SAMPLING).await;
                self.sample();
            }
        };
        let reporting = async {
            loop {
                let cost = self.state().files.last_cost();
                sleep(REPORTING.max(cost * REPORTING_SHARE)).await;
                self.report().await;
            }
        };
        tokio::join!(sampling, reporting);
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn count_forks(&mut self, count: u32) {
        self.unreported.forks += u64::from(count);
        if self.forks.is_a_storm(count, Instant::now()) {
            self.condemn(End::ForkStorm);
        }
    }

    /// The command dies with all the rest, and its end then carries the verdict.
    fn condemn(&mut self, verdict: End) {
        self.verdict.get_or_insert(verdict);
        children::signal_all(Signal::KILL);
    }
}

/// Puts a report back if the host has not taken it.
struct Unsent<'a>(&'a Watch, Option<Activity>);

impl Drop for Unsent<'_> {
    fn drop(&mut self) {
        if let Some(earlier) = self.1.take() {
            let unreported = &mut self.0.state().unreported;
            let later = std::mem::replace(unreported, earlier);
            unreported.merge(later);
        }
    }
}

impl Delivery<'_> {
    /// Must come before the host's file is written.
    pub(crate) fn include(&self, path: &Path) {
        self.0.state().files.delivered.extend(path.ancestors().map(Into::into));
    }
}

impl Drop for Delivery<'_> {
    fn drop(&mut self) {
        let state = &mut *self.0.state();
        if !state.files.delivered.is_empty() {
            state.files.look(&mut state.unreported);
        }
        state.files.deliveries -= 1;
        if state.files.deliveries == 0 {
            state.files.delivered.clear();
        }
    }
}

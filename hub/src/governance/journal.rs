//! Gathers what one machine's guest reports into log entries.
//!
//! A guest may report as often as it likes. An entry is made only when a task comes or goes, so that
//! it names exactly those that were there, or once a report has waited for a while. It needs no
//! commit of its own, and is stored no later than the outcome of any task that it names.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use lazaret_provenance::{Entry, Hash};
use lazaret_runtime::Activity;
use tokio::time::Instant;

use super::{Governor, Mandate, Occupants};
use crate::locked::Locked;
use crate::log::{Inside, Place, Seen, new_salt};
use crate::refusal::Result;

const GATHERING: Duration = Duration::from_secs(2);
/// Each entry has room for this many programs, and as many files.
const NAMES_IN_ANY_ENTRY: usize = 16;
/// The log is for good, so beyond those a sandbox has this many in an hour.
const NAMES_PER_HOUR: usize = 8192;

#[derive(Debug)]
pub(crate) struct Journal {
    pub(super) governor: Arc<Governor>,
    pub(super) of: Source,
    pub(super) occupants: Occupants,
    pages: Mutex<Pages>,
}

/// The sandbox that a journal is about.
#[derive(Debug)]
pub(crate) struct Source {
    pub(crate) sandbox: String,
    pub(crate) agent: String,
    /// What its entries name as their parent when it has no task.
    pub(crate) parent: Option<Hash>,
    pub(crate) simulated: bool,
}

#[derive(Debug, Default)]
pub(super) struct Pages {
    unlogged: Activity,
    has_timer: bool,
    /// When the hour began, and the names that have been spent in it.
    spent: Option<(Instant, usize)>,
}

impl Journal {
    pub(crate) fn open(governor: &Arc<Governor>, of: Source, occupants: &Occupants) -> Arc<Self> {
        let (governor, pages) = (governor.clone(), Mutex::default());
        let journal = Arc::new(Self { governor, of, occupants: occupants.clone(), pages });
        occupants.keep(&journal);
        journal
    }

    pub(crate) fn is_simulated(&self) -> bool {
        self.of.simulated
    }

    pub(crate) fn observe(self: &Arc<Self>, activity: Activity) {
        let mut pages = self.pages.locked();
        pages.unlogged.merge(activity);
        if !std::mem::replace(&mut pages.has_timer, true) {
            let journal = Arc::downgrade(self);
            tokio::spawn(async move {
                tokio::time::sleep(GATHERING).await;
                journal.upgrade().inspect(|journal| journal.turn_page().has_timer = false);
            });
        }
    }

    /// What is not in the log yet, for a task that has the sandbox to itself and is about to commit.
    pub(crate) fn take(&self) -> Option<Entry> {
        self.entry_for(&mut self.pages.locked(), &self.occupants.all())
    }

    /// Stores all that has been reported.
    pub(crate) async fn flush(&self) -> Result<()> {
        drop(self.turn_page());
        self.governor.flush().await
    }

    /// Puts what has been reported into the next commit. While the result is held, nothing more is.
    pub(super) fn turn_page(&self) -> MutexGuard<'_, Pages> {
        let mut pages = self.pages.locked();
        if !pages.unlogged.is_empty() {
            let tasks = self.occupants.all();
            self.entry_for(&mut pages, &tasks)
                .into_iter()
                .for_each(|entry| self.queue(entry, &tasks));
        }
        pages
    }

    pub(super) fn queue(&self, entry: Entry, tasks: &[Arc<Mandate>]) {
        self.governor.enter_in_books(|books| books.backlog.entries.push(entry));
        // Such a task stores the backlog before its outcome.
        tasks.iter().for_each(|task| task.has_acted.store(true, Ordering::Relaxed));
    }

    pub(super) fn place<'a>(
        &'a self,
        tasks: &'a [Arc<Mandate>],
        guest_reported: bool,
    ) -> Place<'a> {
        let mut names = Vec::new();
        // A task is in an MCP server's sandbox once for each call that it has under way.
        for task in tasks.iter().map(|task| task.trail.task.as_str()) {
            names.extend((!names.contains(&task)).then_some(task));
        }
        Place { sandbox: &self.of.sandbox, agent: &self.of.agent, tasks: names, guest_reported }
    }

    /// An entry that belongs to the oldest of `tasks`.
    pub(super) fn seal(&self, event: &Inside<'_>, tasks: &[Arc<Mandate>]) -> Result<Entry> {
        let simulated = self.of.simulated || tasks.iter().any(|task| task.trail.simulated);
        match tasks.first().map(|task| &task.trail) {
            Some(trail) => event.entry(Some(&trail.task), Some(trail.admission), simulated),
            None => event.entry(None, self.of.parent, simulated),
        }
    }

    fn entry_for(&self, pages: &mut Pages, tasks: &[Arc<Mandate>]) -> Option<Entry> {
        let activity = pages.tear_off()?;
        let entry =
            tasks.first().map_or_else(new_salt, |task| Ok(task.trail.salt)).and_then(|salt| {
                let seen =
                    Seen::of(&activity, &salt, self.occupants.may_be_labelled(&self.governor));
                self.seal(&Inside::Activity { place: self.place(tasks, true), seen }, tasks)
            });
        let sandbox = &self.of.sandbox;
        entry.inspect_err(|refusal| tracing::error!(sandbox, "cannot log activity: {refusal}")).ok()
    }
}

impl Drop for Journal {
    fn drop(&mut self) {
        drop(self.turn_page());
    }
}

impl Pages {
    /// What is unlogged, with as many of its names as there is room for.
    fn tear_off(&mut self) -> Option<Activity> {
        let mut activity = Some(std::mem::take(&mut self.unlogged)).filter(|it| !it.is_empty())?;
        self.spent.take_if(|(since, _)| since.elapsed() > Duration::from_hours(1));
        let (_, spent) = self.spent.get_or_insert((Instant::now(), 0));
        let mut room_for = |wanted: usize| {
            let extra = wanted.saturating_sub(NAMES_IN_ANY_ENTRY).min(NAMES_PER_HOUR - *spent);
            *spent += extra;
            NAMES_IN_ANY_ENTRY + extra
        };
        activity.keep_at_most(room_for(activity.programs.len()), room_for(activity.files.len()));
        Some(activity)
    }
}

#[cfg(test)]
mod tests {
    use lazaret_runtime::FileChange;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_sandbox_that_never_stops_gets_few_names_until_the_hour_is_over() {
        let mut pages = Pages::default();
        let mut next = || {
            (0..200)
                .for_each(|name| pages.unlogged.add_file(&name.to_string(), FileChange::Created));
            let activity = pages.tear_off().unwrap();
            (activity.files.len(), activity.files_left_out)
        };
        let logged: usize = (0..100).map(|_| next().0).sum();
        assert_eq!((logged, next()), (100 * NAMES_IN_ANY_ENTRY + NAMES_PER_HOUR, (16, 184)));
        tokio::time::advance(Duration::from_mins(61)).await;
        assert_eq!(next(), (200, 0));
    }
}

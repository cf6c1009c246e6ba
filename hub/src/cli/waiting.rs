//! Shows on a terminal that a command is still at work, until it has something to say.

use std::io::IsTerminal;
use std::sync::Mutex;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use tokio_util::task::AbortOnDropHandle;

use crate::images::progress::BARS;
use crate::locked::Locked;

/// Work that is done sooner shows nothing.
const DELAY: Duration = Duration::from_millis(700);
const TICK: Duration = Duration::from_millis(120);

static STATE: Mutex<State> = Mutex::new(State::Quiet);

enum State {
    Quiet,
    Due,
    Shown(ProgressBar),
}

/// Ends the spinner when it is dropped.
pub(super) struct Waiting(#[expect(dead_code, reason = "it is held")] AbortOnDropHandle<()>);

/// `None` off a terminal, and if a spinner is already due.
pub(super) fn start(doing: &'static str) -> Option<Waiting> {
    let mut state = STATE.locked();
    if !std::io::stderr().is_terminal() || !matches!(*state, State::Quiet) {
        return None;
    }
    *state = State::Due;
    let show = async move {
        tokio::time::sleep(DELAY).await;
        let mut state = STATE.locked();
        if matches!(*state, State::Due) {
            let style = ProgressStyle::with_template("{spinner} {msg} {elapsed}");
            let style = style.unwrap_or_else(|_| ProgressStyle::default_spinner());
            let spinner = ProgressBar::new_spinner().with_style(style).with_elapsed(DELAY);
            let spinner = BARS.add(spinner.with_message(doing));
            spinner.enable_steady_tick(TICK);
            *state = State::Shown(spinner);
        }
    };
    Some(Waiting(AbortOnDropHandle::new(tokio::spawn(show))))
}

/// Makes way for output.
pub(super) fn stop() {
    let mut state = STATE.locked();
    if let State::Shown(spinner) = std::mem::replace(&mut *state, State::Quiet) {
        spinner.finish_and_clear();
        BARS.remove(&spinner);
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        stop();
    }
}

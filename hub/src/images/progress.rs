//! A progress bar on standard error, where that is a terminal.

use std::fmt::Display;
use std::sync::{Arc, LazyLock, OnceLock};

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use lazaret_image::{Progress, Stage, Watcher};

use crate::text::harmless;

/// Several agents are loaded at once.
pub(crate) static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// Appears with the first progress, and goes when it is dropped.
pub(super) struct Bar {
    name: String,
    shown: Arc<OnceLock<ProgressBar>>,
}

impl Bar {
    pub(super) fn new(name: impl Display) -> Self {
        Self { name: harmless(&name.to_string()), shown: Arc::default() }
    }

    pub(super) fn watcher(&self) -> Watcher {
        let (name, shown) = (self.name.clone(), self.shown.clone());
        Arc::new(move |Progress { stage, done, total, .. }| {
            let verb = if stage == Stage::Downloading { "downloading" } else { "unpacking" };
            let bar = shown.get_or_init(|| {
                let template = "{prefix:11} [{bar:24}] {bytes:>10}/{total_bytes:10} {wide_msg}";
                let style = ProgressStyle::with_template(template)
                    .unwrap_or_else(|_| ProgressStyle::default_bar())
                    .progress_chars("=> ");
                BARS.add(ProgressBar::new(total).with_style(style).with_message(name.clone()))
            });
            if bar.prefix() != verb {
                bar.set_length(total);
                bar.set_position(done);
                bar.set_prefix(verb);
            }
            bar.set_position(done);
        })
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        if let Some(bar) = self.shown.get() {
            bar.finish_and_clear();
            BARS.remove(bar);
        }
    }
}

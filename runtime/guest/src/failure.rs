//! Says which step of making a sandbox failed, so that the host can name the cause.

use std::fmt::Display;
use std::io;

use lazaret_guest_protocol::{Failure, Step};

pub(crate) trait During<T> {
    /// `action` completes the words "cannot …".
    fn during(self, step: Step, action: impl Display) -> Result<T, Failure>;
}

impl<T, E: Into<io::Error>> During<T> for Result<T, E> {
    fn during(self, step: Step, action: impl Display) -> Result<T, Failure> {
        self.map_err(|error| {
            let error = error.into();
            let detail = format!("cannot {action}: {error}");
            Failure { step, errno: error.raw_os_error(), detail }
        })
    }
}

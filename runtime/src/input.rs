//! What a command is given, and the requests that carry it to the guest.

use std::collections::HashSet;

use bytes::Bytes;
use lazaret_guest_protocol::interpreter::is_name;
use lazaret_guest_protocol::{CHUNK, Request};

use crate::outcome::printable;
use crate::{Limit, Limits, Outcome};

const MESSAGE_FILE: &str = "message.json";

/// What a command is given.
#[derive(Clone, Debug, Default)]
pub struct Input {
    /// Its standard input.
    pub stdin: Bytes,
    /// The content of `/in/message.json`.
    pub message: Bytes,
    /// Files for `/in`. Names must differ and pass [`Input::is_file_name`], or the task faults.
    pub files: Vec<(String, Bytes)>,
    /// Its `TRACEPARENT` variable, unless it has been started early.
    pub traceparent: Option<String>,
}

impl Input {
    /// Whether a file in `/in` can have this name: 1 to 255 bytes, no `/` or control character,
    /// and none of `.`, `..` and `message.json`.
    pub fn is_file_name(name: &str) -> bool {
        is_name(name) && !name.contains('/') && name != MESSAGE_FILE
    }

    pub(crate) fn check(&self, limits: &Limits) -> Result<(), Outcome> {
        let mut names = HashSet::new();
        let mut size = self.message.len() as u64;
        for (name, bytes) in &self.files {
            if !Self::is_file_name(name) || !names.insert(name) {
                let name = printable(name);
                return Err(Outcome::Fault(format!("an input file cannot be named `{name}`")));
            }
            size += bytes.len() as u64;
        }
        if size > limits.disk {
            return Err(Outcome::LimitExceeded(Limit::Disk(limits.disk)));
        }
        Ok(())
    }

    pub(crate) fn into_requests(self) -> impl Iterator<Item = Request> {
        let files = [(MESSAGE_FILE.to_owned(), self.message)].into_iter().chain(self.files);
        files
            .flat_map(|(name, bytes)| {
                [Request::File(name)].into_iter().chain(chunks(bytes).map(Request::Data))
            })
            .chain(self.traceparent.map(Request::Trace))
            .chain([Request::Start])
            .chain(chunks(self.stdin).map(Request::Stdin))
    }
}

pub(crate) fn chunks(mut bytes: Bytes) -> impl Iterator<Item = Bytes> {
    std::iter::from_fn(move || (!bytes.is_empty()).then(|| bytes.split_to(bytes.len().min(CHUNK))))
}

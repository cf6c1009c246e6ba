//! Sandboxes on another machine.
//!
//! A worker only launches, stops, meters and saves, as any tier does, and passes the guest's channel
//! on. The session, and for a confidential VM its appraisal and its TLS, stay with the hub. Who the
//! worker is, and which one to use, is for the caller to settle.

mod launcher;
mod machine;
mod portable;
mod tree;
mod wire;
mod workshop;

use std::io;
use std::pin::Pin;

pub use portable::Portable;
pub use workshop::{Host, Workshop};

use crate::ByteStream;

/// The way to one worker.
pub trait Line: Send + Sync {
    /// What the log and errors call it.
    fn worker(&self) -> &str;

    /// A new stream, whose other end goes to [`Workshop::serve`]. All end if the worker is lost.
    fn open(&self) -> Opening<'_>;
}

/// What [`Line::open`] returns.
pub type Opening<'a> = Pin<Box<dyn Future<Output = io::Result<Box<dyn ByteStream>>> + Send + 'a>>;
